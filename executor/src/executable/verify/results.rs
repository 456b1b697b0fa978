//! Which results of a segment are compared, and which parts of them.

use std::collections::HashSet;
use std::ops::Range;

use super::propagate;
use crate::executable::bound::BoundThunk;
use crate::executable::bound::BoundView;
use crate::executable::variation::Variation;

/// A large result is sampled in windows of this size, so the check's cost does not grow with it.
const WINDOW_BYTES: usize = 8 << 10;
/// The windows that the results of a segment share.
const TOTAL_WINDOWS: usize = 128;
/// One at each end of a result, where a launch of the wrong size shows.
const MIN_WINDOWS: usize = 2;

/// A written view that is still needed after its segment.
pub(super) struct Sampled<'a> {
    pub view: &'a BoundView<'a>,
    /// Of the last thunk that writes it.
    pub position: usize,
    pub variation: Variation,
    /// The bytes that are compared, counted from its first element.
    pub windows: Vec<Range<usize>>,
}

impl Sampled<'_> {
    pub fn sample_bytes(&self) -> usize {
        self.windows.iter().map(Range::len).sum()
    }
}

/// The results of a segment, in the order of their thunks.
pub(super) fn of<'a>(thunks: &'a [BoundThunk<'a>]) -> Vec<Sampled<'a>> {
    let last_index = thunks.last().map_or(0, |thunk| thunk.effects.index);
    let variations = propagate::variations(thunks);
    let mut seen = HashSet::new();
    let mut results = Vec::new();
    for thunk in thunks.iter().rev() {
        for view in thunk.effects.views.iter().filter(|view| view.operand.is_written()) {
            let variation = variations[&view.buffer];
            if view.live_until > last_index && seen.insert((view.buffer, &view.operand.layout)) {
                let position = thunk.position;
                results.push(Sampled { view, position, variation, windows: Vec::new() });
            }
        }
    }
    results.reverse();
    let count = (TOTAL_WINDOWS / results.len().max(1)).max(MIN_WINDOWS);
    for result in &mut results {
        result.windows =
            windows(result.view.range().len(), result.view.operand.dtype.size(), count);
    }
    results
}

/// All of `bytes`, or `count` evenly spaced windows of whole elements, which include both ends.
fn windows(bytes: usize, element_bytes: usize, count: usize) -> Vec<Range<usize>> {
    if bytes <= count * WINDOW_BYTES {
        return std::iter::once(0..bytes).collect();
    }
    let last_start = (bytes - WINDOW_BYTES) / element_bytes;
    let starts = (0..count).map(|index| last_start * index / (count - 1) * element_bytes);
    starts.map(|start| start..start + WINDOW_BYTES).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_windows_of_a_large_result_take_in_both_ends_and_whole_elements() {
        let bytes = (1 << 34) + 24;
        let windows = windows(bytes, 8, 7);
        assert_eq!((windows[0].start, windows[6].end), (0, bytes));
        assert!(windows.iter().all(|window| window.start % 8 == 0 && window.len() == WINDOW_BYTES));
    }
}
