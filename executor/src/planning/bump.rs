//! Divides one allocation into aligned ranges.

use stream_executor_sdk::ALIGNMENT;

/// Hands out ranges one after another. Sizes saturate, so an allocation that is too large is
/// refused when it is made.
#[derive(Default)]
pub(crate) struct Bump {
    /// The size of all the ranges so far.
    pub bytes: usize,
}

impl Bump {
    /// The offset of a new range of `bytes`.
    pub fn take(&mut self, bytes: usize) -> usize {
        let start = self.bytes;
        self.bytes = start.saturating_add(aligned(bytes));
        start
    }
}

/// `bytes`, rounded up to the alignment of a buffer.
pub(crate) fn aligned(bytes: usize) -> usize {
    bytes.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX)
}
