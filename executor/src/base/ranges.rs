//! Ranges of addresses.

use std::ops::Range;

/// Whether two ranges have an address in common. An empty range overlaps none.
pub(crate) fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}
