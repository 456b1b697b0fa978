//! Lays temporaries out in one allocation, sharing memory between those that never live at once.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::planning::bump::aligned;

/// With branches, the memory of a small buffer is not used again for this many thunks.
const REST_THUNKS: usize = 8;
/// An arena of this size is not worth making smaller.
const NEGLIGIBLE_BYTES: usize = 1 << 20;
/// [`largest_first`] looks at this many pairs of lifetimes that overlap, and more for each lifetime.
const MAX_PAIRS: usize = 1 << 20;
const MAX_PAIRS_PER_LIFETIME: usize = 12;

/// Memory that is needed from the start of thunk `first` to the end of thunk `last`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lifetime {
    pub bytes: usize,
    pub first: usize,
    pub last: usize,
}

pub(super) struct ArenaLayout {
    /// The offset of each lifetime.
    pub offsets: Vec<usize>,
    /// The size of the arena. It saturates if it overflows.
    pub bytes: usize,
}

/// The smaller of two layouts, both found in about linear time.
pub(super) fn lay_out(lifetimes: &[Lifetime]) -> ArenaLayout {
    let in_order = in_program_order(lifetimes);
    largest_first(lifetimes).filter(|layout| layout.bytes < in_order.bytes).unwrap_or(in_order)
}

/// Like [`lay_out`], but where that costs little, the memory of a small buffer rests before it is
/// used again. Thunks that share memory cannot run side by side, and only small ones gain by that.
pub(super) fn lay_out_for_branches(lifetimes: &[Lifetime]) -> ArenaLayout {
    let tight = lay_out(lifetimes);
    let small_bytes = tight.bytes.max(NEGLIGIBLE_BYTES) / (2 * REST_THUNKS);
    let mut extended = lifetimes.to_vec();
    for lifetime in extended.iter_mut().filter(|lifetime| lifetime.bytes <= small_bytes) {
        lifetime.last += REST_THUNKS;
    }
    let loose = lay_out(&extended);
    let affordable_bytes = tight.bytes.saturating_add(tight.bytes / 10).max(NEGLIGIBLE_BYTES);
    if loose.bytes <= affordable_bytes { loose } else { tight }
}

/// Gives each lifetime, from the largest down, the lowest offset that is free throughout. That
/// leaves few holes, but it gives up on a program in which a great many live at once.
fn largest_first(lifetimes: &[Lifetime]) -> Option<ArenaLayout> {
    let size = |index: usize| aligned(lifetimes[index].bytes);
    let mut order: Vec<_> = (0..lifetimes.len()).filter(|&index| size(index) > 0).collect();
    order.sort_by_key(|&index| lifetimes[index].first);
    // For each lifetime, those that overlap it in time and are placed before it.
    let mut neighbours = vec![Vec::new(); lifetimes.len()];
    let mut alive = Vec::<usize>::new();
    let mut pairs_left = MAX_PAIRS + MAX_PAIRS_PER_LIFETIME * order.len();
    for &index in &order {
        alive.retain(|&other| lifetimes[other].last >= lifetimes[index].first);
        pairs_left = pairs_left.checked_sub(alive.len())?;
        for &other in &alive {
            if size(other) >= size(index) {
                neighbours[index].push(other);
            } else {
                neighbours[other].push(index);
            }
        }
        alive.push(index);
    }

    order.sort_by_key(|&index| Reverse(size(index)));
    let mut offsets = vec![0usize; lifetimes.len()];
    let mut bytes = 0;
    for index in order {
        neighbours[index].sort_unstable_by_key(|&other| offsets[other]);
        let mut offset = 0usize;
        for &other in &neighbours[index] {
            if offsets[other] < offset.saturating_add(size(index)) {
                offset = offset.max(offsets[other].saturating_add(size(other)));
            }
        }
        offsets[index] = offset;
        bytes = offset.saturating_add(size(index)).max(bytes);
    }
    Some(ArenaLayout { offsets, bytes })
}

/// Gives each lifetime, in the order in which they start, the smallest gap that fits.
fn in_program_order(lifetimes: &[Lifetime]) -> ArenaLayout {
    let size = |index: usize| aligned(lifetimes[index].bytes);
    let mut starts: Vec<_> = (0..lifetimes.len()).filter(|&index| size(index) > 0).collect();
    let mut ends = starts.clone();
    starts.sort_by_key(|&index| (lifetimes[index].first, Reverse(size(index))));
    ends.sort_by_key(|&index| lifetimes[index].last);

    let mut offsets = vec![0; lifetimes.len()];
    let mut bytes = 0;
    let mut gaps = Gaps::default();
    let mut ends = ends.into_iter().peekable();
    for index in starts {
        while let Some(dead) = ends.next_if(|&old| lifetimes[old].last < lifetimes[index].first) {
            gaps.release(offsets[dead], size(dead));
        }
        offsets[index] = gaps.take(size(index));
        bytes = bytes.max(gaps.top);
        if bytes == usize::MAX {
            break;
        }
    }
    ArenaLayout { offsets, bytes }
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
            let plans = [in_program_order(&lifetimes), largest_first(&lifetimes).unwrap(), lay_out_for_branches(&lifetimes)];
            for ArenaLayout { offsets, bytes: size } in plans {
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
    }

    #[test]
    fn a_chain_needs_two_slots_however_long_it_is() {
        let chain: Vec<_> =
            (0..50_000).map(|i| Lifetime { bytes: 1024, first: i, last: i + 1 }).collect();
        assert_eq!(lay_out(&chain).bytes, 2048);
    }
}
