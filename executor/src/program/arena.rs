//! Lays temporaries out in one allocation, sharing memory between those that never live at once.

use std::collections::{BTreeMap, BTreeSet};

use crate::recipe::aligned;

/// Memory that is needed from the start of thunk `first` to the end of thunk `last`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lifetime {
    pub bytes: usize,
    pub first: usize,
    pub last: usize,
}

/// The offset of each lifetime, and the size of the arena. A size that overflows saturates.
///
/// One pass in program order gives each the smallest gap that fits, so the time is `n log n`.
pub(super) fn lay_out(lifetimes: &[Lifetime]) -> (Vec<usize>, usize) {
    let size = |index: usize| aligned(lifetimes[index].bytes);
    let mut starts: Vec<_> = (0..lifetimes.len()).filter(|&index| size(index) > 0).collect();
    let mut ends = starts.clone();
    starts.sort_by_key(|&index| (lifetimes[index].first, std::cmp::Reverse(size(index))));
    ends.sort_by_key(|&index| lifetimes[index].last);

    let (mut offsets, mut gaps, mut peak) = (vec![0; lifetimes.len()], Gaps::default(), 0);
    let mut ends = ends.into_iter().peekable();
    for index in starts {
        while let Some(dead) = ends.next_if(|&old| lifetimes[old].last < lifetimes[index].first) {
            gaps.release(offsets[dead], size(dead));
        }
        offsets[index] = gaps.take(size(index));
        peak = peak.max(gaps.top);
        if peak == usize::MAX {
            break;
        }
    }
    (offsets, peak)
}

/// The free ranges below `top`. No two touch, and none touches `top`.
#[derive(Default)]
struct Gaps {
    size_at: BTreeMap<usize, usize>,
    by_size: BTreeSet<(usize, usize)>,
    top: usize,
}

impl Gaps {
    fn take(&mut self, size: usize) -> usize {
        let Some(&(room, offset)) = self.by_size.range((size, 0)..).next() else {
            let offset = self.top;
            self.top = offset.saturating_add(size);
            return offset;
        };
        self.remove(offset);
        if room > size {
            self.insert(offset + size, room - size);
        }
        offset
    }

    fn release(&mut self, mut start: usize, size: usize) {
        let end = start + size + self.remove(start + size);
        if let Some((&before, &room)) = self.size_at.range(..start).next_back()
            && before + room == start
        {
            start -= self.remove(before);
        }
        if end == self.top { self.top = start } else { self.insert(start, end - start) }
    }

    fn insert(&mut self, offset: usize, size: usize) {
        self.size_at.insert(offset, size);
        self.by_size.insert((size, offset));
    }

    /// Removes the gap at `offset`, if there is one, and gives its size.
    fn remove(&mut self, offset: usize) -> usize {
        let size = self.size_at.remove(&offset).unwrap_or(0);
        self.by_size.remove(&(size, offset));
        size
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn what_lives_at_once_never_overlaps(
            items in prop::collection::vec((0..3000usize, 0..30usize, 0..8usize), 0..60)
        ) {
            let lifetimes: Vec<_> = (items.into_iter())
                .map(|(bytes, first, length)| Lifetime { bytes, first, last: first + length })
                .collect();
            let (offsets, size) = lay_out(&lifetimes);
            let placed: Vec<_> = lifetimes.iter().zip(offsets).filter(|(l, _)| l.bytes > 0).collect();
            for (i, &(a, at)) in placed.iter().enumerate() {
                prop_assert!(at % 256 == 0 && at + a.bytes <= size);
                for &(b, other) in &placed[..i] {
                    let apart_in_time = a.last < b.first || b.last < a.first;
                    prop_assert!(apart_in_time || at + a.bytes <= other || other + b.bytes <= at);
                }
            }
        }
    }

    #[test]
    fn a_chain_needs_two_slots_however_long_it_is() {
        let chain: Vec<_> =
            (0..50_000).map(|i| Lifetime { bytes: 1024, first: i, last: i + 1 }).collect();
        assert_eq!(lay_out(&chain).1, 2048);
    }
}
