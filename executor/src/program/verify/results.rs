//! Which results of a segment are compared, and which parts of them.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::{Repeatability, View};
use crate::program::replay::Unit;

/// A large result is sampled in windows of this size, so the check's cost does not grow with it.
const WINDOW_BYTES: usize = 8 << 10;
/// The windows that the results of a segment share.
const TOTAL_WINDOWS: usize = 128;
/// One at each end of a result, where a launch of the wrong size shows.
const MIN_WINDOWS: usize = 2;

/// A written view that is still needed after its segment.
pub(super) struct Sampled<'a> {
    pub view: &'a View<'a>,
    /// Of the last thunk that writes it.
    pub position: usize,
    pub repeatability: Repeatability,
    /// The bytes that are compared, counted from its first element.
    pub windows: Vec<Range<usize>>,
}

impl Sampled<'_> {
    pub fn sample_bytes(&self) -> usize {
        self.windows.iter().map(Range::len).sum()
    }
}

/// The results of a segment that two right runs agree on.
pub(super) fn of<'a>(units: &'a [Unit<'a>]) -> Vec<Sampled<'a>> {
    let last_index = units.last().map_or(0, |unit| unit.effects.index);
    let repeatabilities = repeatabilities(units);
    let mut seen = HashSet::new();
    let mut results = Vec::new();
    for unit in units.iter().rev() {
        for view in unit.effects.views.iter().filter(|view| view.operand.is_written()) {
            let repeatability = repeatabilities[&view.buffer];
            if view.live_until > last_index
                && repeatability != Repeatability::Arbitrary
                && seen.insert((view.buffer, &view.operand.layout))
            {
                let position = unit.position;
                results.push(Sampled { view, position, repeatability, windows: Vec::new() });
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

/// How repeatable each buffer that the segment writes is at its end.
fn repeatabilities(units: &[Unit<'_>]) -> HashMap<usize, Repeatability> {
    let mut buffers = HashMap::new();
    for unit in units {
        let views = &unit.effects.views;
        let inherited = views.iter().filter_map(|view| buffers.get(&view.buffer).copied());
        let worst = inherited.fold(unit.effects.repeatability, Ord::max);
        for view in views.iter().filter(|view| view.operand.is_written()) {
            // The last bit of a float can decide an index, and so a whole row of a later thunk.
            let is_amplified = worst != Repeatability::Exact && view.operand.dtype.is_integer();
            buffers
                .insert(view.buffer, if is_amplified { Repeatability::Arbitrary } else { worst });
        }
    }
    buffers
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
    use crate::DType::{F32, I32};
    use crate::program::verify::Effects;
    use crate::{Descriptor, Layout};

    /// The results of a chain in which each thunk reads the buffer of the one before it.
    fn repeatability_along(chain: &[(crate::DType, Repeatability)]) -> Vec<Repeatability> {
        let descriptor = |&(dtype, _): &(_, _)| {
            let out = Layout::dense(dtype, [4]);
            Descriptor::new("map").read("x", Layout::dense(F32, [4])).write("out", out)
        };
        let descriptors: Vec<_> = chain.iter().map(descriptor).collect();
        let mut units = Vec::new();
        for (index, descriptor) in descriptors.iter().enumerate() {
            let views = descriptor.operands.iter().map(|operand| View {
                operand,
                buffer: index + operand.index,
                address: 0,
                is_state: false,
                live_until: usize::MAX,
            });
            let repeatability = chain[index].1;
            let effects = Effects { index, views: views.collect(), scratch: 0..0, repeatability };
            units.push(Unit { position: index, launches: Vec::new(), footprint: None, effects });
        }
        of(&units).iter().map(|result| result.repeatability).collect()
    }

    #[test]
    fn rounding_noise_is_inherited_and_nothing_is_compared_once_it_decides_an_index() {
        use Repeatability::{Approximate, Exact};
        let chain = [(I32, Exact), (F32, Approximate), (F32, Exact), (I32, Exact), (F32, Exact)];
        assert_eq!(repeatability_along(&chain), [Exact, Approximate, Approximate]);
    }

    #[test]
    fn the_windows_of_a_large_result_take_in_both_ends_and_whole_elements() {
        let bytes = (1 << 34) + 24;
        let windows = windows(bytes, 8, 7);
        assert_eq!((windows[0].start, windows[6].end), (0, bytes));
        assert!(windows.iter().all(|window| window.start % 8 == 0 && window.len() == WINDOW_BYTES));
    }
}
