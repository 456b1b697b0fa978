//! Sets of addresses.

use std::ops::Range;

use stream_executor_sdk::ALIGNMENT;

/// The fewest sorted ranges of whole aligned blocks that cover `ranges`.
pub(super) fn merge(ranges: impl Iterator<Item = Range<usize>>) -> Vec<Range<usize>> {
    let widen = |range: Range<usize>| {
        range.start / ALIGNMENT * ALIGNMENT..range.end.next_multiple_of(ALIGNMENT)
    };
    let mut sorted: Vec<_> = ranges.filter(|range| !range.is_empty()).map(widen).collect();
    sorted.sort_unstable_by_key(|range| range.start);
    let mut merged = Vec::<Range<usize>>::new();
    for range in sorted {
        match merged.last_mut() {
            Some(last) if range.start <= last.end => last.end = last.end.max(range.end),
            _ => merged.push(range),
        }
    }
    merged
}
