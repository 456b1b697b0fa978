//! Spreads thunks over a few streams, so that those that share no memory run side by side.

use std::ops::Range;

pub(super) const MOST_LANES: usize = 4;
/// A thunk is taken to depend on all that lie this far before it, which keeps the time linear.
const WINDOW: usize = 24;

/// The addresses that a thunk touches, and whether it writes each range.
pub(super) type Footprint = Vec<(Range<usize>, bool)>;

#[derive(Debug)]
pub(super) struct Placement {
    pub lane: usize,
    /// The thunks on other lanes that it first waits for.
    pub after: Vec<usize>,
}

fn conflict(a: &Footprint, b: &Footprint) -> bool {
    let overlap = |a: &Range<usize>, b: &Range<usize>| a.start.max(b.start) < a.end.min(b.end);
    a.iter().any(|(a, writes)| b.iter().any(|(b, also)| (*writes || *also) && overlap(a, b)))
}

pub(super) fn place(footprints: &[&Footprint]) -> Vec<Placement> {
    /// For each lane, how many of the first thunks include all of its own that are known to be done.
    type Clock = [usize; MOST_LANES];
    let (mut placements, mut clocks) = (Vec::<Placement>::new(), Vec::<Clock>::new());
    let (mut now, mut old) = ([Clock::default(); MOST_LANES], Clock::default());
    for (index, footprint) in footprints.iter().enumerate() {
        let recent = index.saturating_sub(WINDOW);
        if let Some(leaving) = recent.checked_sub(1) {
            old[placements[leaving].lane] = recent;
        }
        let mut needs = old;
        for earlier in (recent..index).filter(|&earlier| conflict(footprint, footprints[earlier])) {
            needs[placements[earlier].lane] = earlier + 1;
        }

        // A lane is free if it has nothing to do that this thunk would not wait for anyway.
        let follows = |lane: usize| {
            needs.iter().any(|&need| need > 0 && clocks[need - 1][lane] >= now[lane][lane])
        };
        // HIP recurses for ever over side lanes that have waited for each other, so each of those
        // waits only for lower ones.
        let allowed = (0..MOST_LANES).filter(|&lane| {
            lane == 0 || (lane + 1..MOST_LANES).all(|higher| needs[higher] <= now[lane][higher])
        });
        let free = allowed.clone().find(|&lane| now[lane][lane] == 0 || follows(lane));
        let lane = free.or_else(|| allowed.min_by_key(|&lane| now[lane][lane])).unwrap_or(0);

        let (clock, mut after) = (&mut now[lane], Vec::new());
        let mut latest_first: Vec<_> = needs.into_iter().enumerate().collect();
        latest_first.sort_by_key(|&(_, need)| std::cmp::Reverse(need));
        for (other, need) in latest_first {
            if clock[other] < need {
                after.push(need - 1);
                *clock = std::array::from_fn(|lane| clock[lane].max(clocks[need - 1][lane]));
            }
        }
        clock[lane] = index + 1;
        clocks.push(*clock);
        placements.push(Placement { lane, after });
    }
    placements
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Each thunk reads the first byte and writes the second.
    fn placed(thunks: &[(usize, usize)]) -> (Vec<Footprint>, Vec<Placement>) {
        let footprint =
            |&(from, to): &(usize, usize)| vec![(from..from + 1, false), (to..to + 1, true)];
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
                for earlier in (0..index).filter(|&it| conflict(&footprints[it], &footprints[index])) {
                    prop_assert!(own >> earlier & 1 == 1);
                }
                prop_assert!(*lane == 0 || after.iter().all(|&it| placements[it].lane < *lane));
                ancestors.push(own);
            }
        }
    }
}
