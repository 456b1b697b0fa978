//! The memory that a segment touches, as ranges of addresses that each lie in one allocation.

use std::collections::BTreeMap;
use std::ops::Range;

use stream_executor_sdk::ALIGNMENT;

use crate::executable::bound::BoundThunk;

/// Whole aligned blocks, which is what the arena's buffers take.
pub(super) fn in_arena(thunks: &[BoundThunk<'_>]) -> Vec<Range<usize>> {
    let views = thunks.iter().flat_map(|thunk| &thunk.effects.views);
    let operands = views.filter(|view| view.state.is_none()).map(|view| view.range());
    let scratch = thunks.iter().map(|thunk| thunk.effects.scratch.clone());
    let widen = |range: Range<usize>| {
        range.start / ALIGNMENT * ALIGNMENT..range.end.next_multiple_of(ALIGNMENT)
    };
    merge(operands.chain(scratch).filter(|range| !range.is_empty()).map(widen).collect())
}

/// Two state buffers may be neighbours, but one copy may not span both.
pub(super) fn in_state(thunks: &[BoundThunk<'_>]) -> Vec<Range<usize>> {
    let views = thunks.iter().flat_map(|thunk| &thunk.effects.views);
    let mut by_buffer = BTreeMap::<usize, Vec<Range<usize>>>::new();
    for view in views.filter(|view| view.state.is_some()) {
        by_buffer.entry(view.buffer).or_default().push(view.range());
    }
    by_buffer.into_values().flat_map(merge).collect()
}

/// The fewest sorted ranges that cover `ranges`.
fn merge(mut ranges: Vec<Range<usize>>) -> Vec<Range<usize>> {
    ranges.sort_unstable_by_key(|range| range.start);
    let mut merged = Vec::<Range<usize>>::new();
    for range in ranges {
        match merged.last_mut() {
            Some(last) if range.start <= last.end => last.end = last.end.max(range.end),
            _ => merged.push(range),
        }
    }
    merged
}
