//! Spreads the thunks of a graph over a few streams, called lanes, so that thunks which share no
//! memory run side by side.

use std::cmp::Reverse;
use std::ops::Range;

use crate::base::ranges::overlap;

pub(crate) const MAX_LANES: usize = 4;
/// A thunk is taken to depend on all that lie this far before it, which keeps the time linear.
const WINDOW: usize = 24;

/// The memory that a thunk touches.
#[derive(Clone, Debug, Default)]
pub(crate) struct Footprint {
    pub reads: Vec<Range<usize>>,
    pub writes: Vec<Range<usize>>,
}

impl Footprint {
    /// Whether either writes what the other touches.
    fn conflicts_with(&self, other: &Self) -> bool {
        any_overlap(&self.writes, &other.writes)
            || any_overlap(&self.writes, &other.reads)
            || any_overlap(&self.reads, &other.writes)
    }
}

fn any_overlap(first: &[Range<usize>], second: &[Range<usize>]) -> bool {
    first.iter().any(|a| second.iter().any(|b| overlap(a, b)))
}

#[derive(Debug, Default)]
pub(crate) struct Placement {
    pub lane: usize,
    /// The thunks on other lanes that it first waits for.
    pub after: Vec<usize>,
}

/// A vector clock. An entry of `n` stands for all thunks on that lane with an index below `n`.
type Clock = [usize; MAX_LANES];

/// A lane for each thunk, and the waits that keep conflicting thunks in their order.
pub(crate) fn place(footprints: &[&Footprint]) -> Vec<Placement> {
    let mut scheduler = Scheduler::default();
    // The thunks that have left the window.
    let mut old = Clock::default();
    for (index, footprint) in footprints.iter().enumerate() {
        let window_start = index.saturating_sub(WINDOW);
        if let Some(leaving) = window_start.checked_sub(1) {
            old[scheduler.placements[leaving].lane] = window_start;
        }
        let mut needs = old;
        for (earlier, other) in (window_start..).zip(&footprints[window_start..index]) {
            if footprint.conflicts_with(other) {
                needs[scheduler.placements[earlier].lane] = earlier + 1;
            }
        }
        scheduler.add(scheduler.choose_lane(&needs), &needs);
    }
    scheduler.placements
}

#[derive(Default)]
struct Scheduler {
    placements: Vec<Placement>,
    /// For each thunk, what is done once it is.
    thunk_clocks: Vec<Clock>,
    /// For each lane, what is done once its latest thunk is.
    lane_clocks: [Clock; MAX_LANES],
}

impl Scheduler {
    /// The lane for a thunk that has to follow `needs`: the first free one, else the one that has
    /// gone longest without new work.
    fn choose_lane(&self, needs: &Clock) -> usize {
        let queued = |lane: usize| self.lane_clocks[lane][lane];
        // A lane is free if it has nothing to do that the thunk would not wait for anyway.
        let is_free = |lane: usize| {
            let covers =
                |&need: &usize| need > 0 && self.thunk_clocks[need - 1][lane] >= queued(lane);
            queued(lane) == 0 || needs.iter().any(covers)
        };
        // HIP recurses for ever over side lanes that have waited for each other, so each of those
        // waits only for lower ones.
        let is_allowed = |&lane: &usize| {
            let has_seen = |higher: usize| needs[higher] <= self.lane_clocks[lane][higher];
            lane == 0 || (lane + 1..MAX_LANES).all(has_seen)
        };
        let allowed = (0..MAX_LANES).filter(is_allowed);
        let free = allowed.clone().find(|&lane| is_free(lane));
        free.or_else(|| allowed.min_by_key(|&lane| queued(lane))).unwrap_or(0)
    }

    /// Puts the next thunk on `lane`, after waits for what that lane has not seen of `needs`.
    fn add(&mut self, lane: usize, needs: &Clock) {
        let clock = &mut self.lane_clocks[lane];
        let mut after = Vec::new();
        // A wait for a late thunk often covers the earlier ones.
        let mut latest_first: Vec<_> = (0..MAX_LANES).collect();
        latest_first.sort_by_key(|&other| Reverse(needs[other]));
        for other in latest_first {
            if clock[other] < needs[other] {
                let awaited = needs[other] - 1;
                after.push(awaited);
                for (own, &seen) in clock.iter_mut().zip(&self.thunk_clocks[awaited]) {
                    *own = seen.max(*own);
                }
            }
        }
        clock[lane] = self.placements.len() + 1;
        self.thunk_clocks.push(*clock);
        self.placements.push(Placement { lane, after });
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Each thunk reads the first byte and writes the second.
    fn placed(thunks: &[(usize, usize)]) -> (Vec<Footprint>, Vec<Placement>) {
        let byte = |at: usize| Vec::from_iter(std::iter::once(at..at + 1));
        let footprint = |&(from, to): &_| Footprint { reads: byte(from), writes: byte(to) };
        let footprints: Vec<_> = thunks.iter().map(footprint).collect();
        let placements = place(&footprints.iter().collect::<Vec<_>>());
        (footprints, placements)
    }

    #[test]
    fn a_branch_takes_a_second_lane_until_it_is_joined() {
        let (_, placements) = placed(&[(0, 1), (1, 2), (1, 3), (3, 4), (4, 2), (2, 5)]);
        assert_eq!(placements.iter().map(|it| it.lane).collect::<Vec<_>>(), [0, 0, 1, 1, 0, 0]);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn thunks_that_conflict_keep_their_order_and_side_lanes_form_no_cycle(
            thunks in prop::collection::vec((0..40usize, 0..40usize), 0..120)
        ) {
            let (footprints, placements) = placed(&thunks);
            let mut ancestors = Vec::<u128>::new();
            for (index, Placement { lane, after }) in placements.iter().enumerate() {
                let previous = placements[..index].iter().rposition(|other| other.lane == *lane);
                let own = after.iter().chain(&previous).fold(0, |all, &it| all | ancestors[it] | 1 << it);
                for earlier in (0..index).filter(|&it| footprints[it].conflicts_with(&footprints[index])) {
                    prop_assert!(own >> earlier & 1 == 1);
                }
                prop_assert!(*lane == 0 || after.iter().all(|&it| placements[it].lane < *lane));
                ancestors.push(own);
            }
        }
    }
}
