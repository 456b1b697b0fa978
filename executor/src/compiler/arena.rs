//! Lays temporaries out in one allocation, sharing memory between those that never live at once.

use std::collections::{BTreeMap, BTreeSet};

use crate::planning::lowered::aligned;

/// Memory that is needed from the start of thunk `first` to the end of thunk `last`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lifetime {
    pub bytes: usize,
    pub first: usize,
    pub last: usize,
}

/// The offset of each lifetime, and the size of the arena. A size that overflows saturates.
type Plan = (Vec<usize>, usize);

/// The smaller of two layouts, both found in about linear time.
pub(crate) fn lay_out(lifetimes: &[Lifetime]) -> Plan {
    let in_order = in_program_order(lifetimes);
    largest_first(lifetimes).filter(|(_, size)| *size < in_order.1).unwrap_or(in_order)
}

/// Like [`lay_out`], but where that costs little, the memory of a small buffer rests before it is
/// used again. Thunks that share memory cannot run side by side, and only small ones gain by that.
pub(crate) fn lay_out_for_branches(lifetimes: &[Lifetime]) -> Plan {
    const REST: usize = 8;
    const NEGLIGIBLE_BYTES: usize = 1 << 20;
    let tight = lay_out(lifetimes);
    let small = tight.1.max(NEGLIGIBLE_BYTES) / (2 * REST);
    let rest = |&it: &Lifetime| Lifetime {
        last: it.last + if it.bytes <= small { REST } else { 0 },
        ..it
    };
    let loose = lay_out(&lifetimes.iter().map(rest).collect::<Vec<_>>());
    if loose.1 <= tight.1.saturating_add(tight.1 / 10).max(NEGLIGIBLE_BYTES) {
        loose
    } else {
        tight
    }
}

/// Gives each, from the largest down, the lowest offset that is free for its whole life. That
/// leaves few holes, but it gives up on a program in which a great many live at once.
fn largest_first(lifetimes: &[Lifetime]) -> Option<Plan> {
    let size = |index: usize| aligned(lifetimes[index].bytes);
    let mut order: Vec<_> = (0..lifetimes.len()).filter(|&index| size(index) > 0).collect();
    order.sort_by_key(|&index| lifetimes[index].first);
    let (mut neighbours, mut alive) = (vec![Vec::new(); lifetimes.len()], Vec::<usize>::new());
    let mut pairs_left = (1usize << 20) + 12 * order.len();
    for &index in &order {
        alive.retain(|&other| lifetimes[other].last >= lifetimes[index].first);
        pairs_left = pairs_left.checked_sub(alive.len())?;
        // Each pair is noted with the one that is placed second.
        for &other in &alive {
            let (earlier, later) =
                if size(other) >= size(index) { (other, index) } else { (index, other) };
            neighbours[later].push(earlier);
        }
        alive.push(index);
    }

    order.sort_by_key(|&index| std::cmp::Reverse(size(index)));
    let (mut offsets, mut peak) = (vec![0usize; lifetimes.len()], 0);
    for index in order {
        neighbours[index].sort_unstable_by_key(|&other| offsets[other]);
        let mut offset = 0usize;
        for &other in &neighbours[index] {
            if offsets[other] < offset.saturating_add(size(index)) {
                offset = offset.max(offsets[other].saturating_add(size(other)));
            }
        }
        offsets[index] = offset;
        peak = offset.saturating_add(size(index)).max(peak);
    }
    Some((offsets, peak))
}

/// One pass gives each the smallest gap that fits.
fn in_program_order(lifetimes: &[Lifetime]) -> Plan {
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
            let plans = [in_program_order(&lifetimes), largest_first(&lifetimes).unwrap(), lay_out_for_branches(&lifetimes)];
            for (offsets, size) in plans {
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
        assert_eq!(lay_out(&chain).1, 2048);
    }
}
