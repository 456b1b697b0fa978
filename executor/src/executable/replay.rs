//! Turns runs of thunks into graphs, which a device replays with one call.

use std::sync::Arc;
use std::time::Duration;

use stream_executor_sdk as sdk;

use super::bound::BoundThunk;
use super::launch::Launch;
use super::verify::{Outcome, Verifier};
use crate::base::headroom::Headroom;
use crate::compiler::schedule::{self, MAX_LANES, Placement};
use crate::plugin::{RawEvent, RawPlan, RawStream};
use crate::runtime::allocator::Block;
use crate::runtime::capture::Recorder;
use crate::runtime::order::Claim;
use crate::runtime::timing::{benchmark, fastest};
use crate::{Device, Error, Result};

/// Fewer thunks are launched as quickly one by one.
pub(super) const MIN_THUNKS: usize = 3;
/// Making a graph takes more than linear time. The device starts on one while the next is launched.
const MAX_THUNKS: usize = 2048;
/// Another thread can spoil a capture, as by waiting for the whole device.
const ATTEMPTS: usize = 3;
/// A graph that takes longer needs few runs to be timed well.
const LONG_GRAPH: Duration = Duration::from_millis(20);

/// Makes the graphs of one program.
pub(super) struct Replayer<'a> {
    device: &'a Device,
    arena: &'a Block,
    recorder: Option<Recorder>,
    has_given_up: bool,
    pub graphs: Vec<Arc<RawPlan>>,
    /// The positions of the thunks that are in one.
    pub captured: Vec<usize>,
}

impl<'a> Replayer<'a> {
    pub fn new(device: &'a Device, arena: &'a Block, is_wanted: bool) -> Self {
        Self {
            device,
            arena,
            recorder: None,
            has_given_up: !is_wanted,
            graphs: Vec::new(),
            captured: Vec::new(),
        }
    }

    /// Launches that do the work of `thunks`: a graph for each run of them that can have one.
    pub fn launches(
        &mut self,
        thunks: &[BoundThunk<'_>],
        headroom: Headroom,
    ) -> Result<Vec<Launch>> {
        let mut launches = Vec::new();
        let runs = thunks.chunk_by(|a, b| a.footprint.is_some() && b.footprint.is_some());
        for run in runs.flat_map(|run| run.chunks(MAX_THUNKS)) {
            let graph = if run.len() < MIN_THUNKS { None } else { self.checked_graph(run)? };
            if let Some(graph) = graph {
                launches.push(Launch::Plan { entry: graph.execute, arguments: Box::default() });
                self.graphs.push(graph);
                self.captured.extend(run.iter().map(|thunk| thunk.position));
                continue;
            }
            for launch in run.iter().flat_map(|thunk| &thunk.launches) {
                headroom.check(launches.len())?;
                launches.push(launch.clone());
            }
        }
        Ok(launches)
    }

    /// A graph whose replay gives the answer of the launches: the thunks in a row, or side by side
    /// if that is seen to be faster.
    fn checked_graph(&mut self, run: &[BoundThunk<'_>]) -> Result<Option<Arc<RawPlan>>> {
        let Some(straight) = self.graph(run, &in_a_row(run)) else { return Ok(None) };
        let verifier = match Verifier::new(&self.device.open, self.arena, run) {
            Err(error @ Error::OutOfMemory { .. }) => {
                warn_unchecked(run, &format!("there is no room for a copy of its state: {error}"));
                return Ok(Some(straight));
            }
            other => other?,
        };
        let find_mismatch = |graph: &RawPlan| -> Result<Option<usize>> {
            // SAFETY: each graph here is captured from `run`, whose plans and memory the program
            // holds.
            match unsafe { verifier.check(graph) }? {
                Outcome::Passed => Ok(None),
                Outcome::Mismatch { position } => Ok(Some(position)),
                Outcome::Unchecked => {
                    warn_unchecked(run, "its results vary too much from one run to the next");
                    Ok(None)
                }
            }
        };
        if !run.iter().any(BoundThunk::has_state)
            && let Some(branched) = self.faster_with_branches(run, &straight)?
        {
            match find_mismatch(&branched)? {
                None => return Ok(Some(branched)),
                Some(position) => tracing::warn!(
                    "dropping a graph with branches, since on {} its replay differs from the same \
                     thunks launched one by one, at thunk {position}; update the vendor's runtime",
                    self.device.name()
                ),
            }
        }
        if let Some(position) = find_mismatch(&straight)? {
            self.warn_and_stop_making_graphs(position);
            return Ok(None);
        }
        Ok(Some(straight))
    }

    /// Reports a graph that got the result of the thunk at `position` wrong.
    fn warn_and_stop_making_graphs(&mut self, position: usize) {
        tracing::warn!(
            "dropping a graph, since on {} its replay differs from the same thunks launched one by \
             one, at thunk {position}; update the vendor's runtime, or turn graphs off \
             (`--no-graphs`)",
            self.device.name()
        );
        self.has_given_up = true;
    }

    /// A graph with independent thunks side by side, if it beats `straight`.
    fn faster_with_branches(
        &mut self,
        run: &[BoundThunk<'_>],
        straight: &RawPlan,
    ) -> Result<Option<Arc<RawPlan>>> {
        // Timing the straight graph also leaves the first execution nothing to set up.
        let first = self.time(&[straight], 1)?[0];
        if first >= self.device.options().tuning_budget / 10 {
            return Ok(None);
        }
        let placements =
            schedule::place(&run.iter().flat_map(|thunk| &thunk.footprint).collect::<Vec<_>>());
        let has_branches = placements.iter().any(|placement| placement.lane > 0);
        let Some(branched) = has_branches.then(|| self.graph(run, &placements)).flatten() else {
            return Ok(None);
        };
        let times = self.time(&[straight, &branched], if first < LONG_GRAPH { 5 } else { 2 })?;
        tracing::debug!(
            "a graph takes {:.1?} in a row, and {:.1?} with branches",
            times[0],
            times[1]
        );
        Ok((fastest(&times) == 1).then_some(branched))
    }

    /// Runs graphs that touch only constants and the arena, whose contents do not matter yet.
    fn time(&self, graphs: &[&RawPlan], rounds: usize) -> Result<Vec<Duration>> {
        let claims = &mut [Claim::write(&self.arena.resource)];
        // SAFETY: the program holds all that was captured, and `benchmark` returns after the work.
        let replay = |stream: &RawStream, index: usize| unsafe {
            stream.launch(graphs[index].execute, std::iter::empty())
        };
        benchmark(&self.device.open, claims, graphs.len(), rounds, |_| Ok(()), replay)
    }

    /// Captures `run`, or warns and stops making graphs.
    fn graph(&mut self, run: &[BoundThunk<'_>], placements: &[Placement]) -> Option<Arc<RawPlan>> {
        for attempt in 1..=ATTEMPTS {
            if self.has_given_up {
                break;
            }
            match self.capture(run, placements) {
                Ok(graph) => return Some(graph),
                Err(error) if attempt == ATTEMPTS => {
                    let error = self.device.open.error(error);
                    tracing::warn!(
                        "launching thunks one by one, since no graph can be made: {error}"
                    );
                    self.has_given_up = true;
                }
                Err(error) => tracing::debug!("capturing again: {error}"),
            }
        }
        None
    }

    fn capture(
        &mut self,
        run: &[BoundThunk<'_>],
        placements: &[Placement],
    ) -> sdk::Result<Arc<RawPlan>> {
        let idle = self.recorder.take();
        let mut recorder = idle.map_or_else(|| Recorder::new(&self.device.open, MAX_LANES), Ok)?;
        let mut awaited: Vec<_> = placements.iter().flat_map(|it| &it.after).copied().collect();
        awaited.sort_unstable();
        awaited.dedup();
        recorder.renew_events(1 + awaited.len())?;
        let graph = recorder.capture(|lanes, events| {
            let events = Events { fork: &events[0], awaited: &awaited, of_awaited: &events[1..] };
            enqueue_on_lanes(run, placements, lanes, &events)
        })?;
        self.recorder = Some(recorder);
        Ok(graph)
    }
}

/// The events that order the lanes of a capture.
struct Events<'a> {
    /// Forks the lanes from the first, and joins them to it.
    fork: &'a RawEvent,
    /// The indices of the thunks that another lane waits for, in order.
    awaited: &'a [usize],
    /// An event for each of those.
    of_awaited: &'a [RawEvent],
}

impl Events<'_> {
    /// The event that follows the thunk with this index, if another lane waits for it.
    fn after(&self, thunk: usize) -> Option<&RawEvent> {
        self.awaited.binary_search(&thunk).ok().map(|place| &self.of_awaited[place])
    }
}

/// Puts the thunks on `lanes`, the first of which is capturing.
fn enqueue_on_lanes(
    run: &[BoundThunk<'_>],
    placements: &[Placement],
    lanes: &[RawStream],
    events: &Events<'_>,
) -> sdk::Result<()> {
    let used = placements.iter().map(|placement| placement.lane + 1).max().unwrap_or(1);
    let side_lanes = &lanes[1..used];
    for side in side_lanes {
        lanes[0].record(events.fork)?;
        side.wait(events.fork)?;
    }
    for (index, (thunk, placement)) in run.iter().zip(placements).enumerate() {
        let lane = &lanes[placement.lane];
        for event in placement.after.iter().filter_map(|&other| events.after(other)) {
            lane.wait(event)?;
        }
        for launch in &thunk.launches {
            // SAFETY: a capture runs nothing, and whoever replays the graph holds all that it names.
            unsafe { launch.enqueue(lane, &[]) }?;
        }
        if let Some(event) = events.after(index) {
            lane.record(event)?;
        }
    }
    for side in side_lanes {
        side.record(events.fork)?;
        lanes[0].wait(events.fork)?;
    }
    Ok(())
}

fn warn_unchecked(run: &[BoundThunk<'_>], reason: &str) {
    let position = run.first().map_or(0, |thunk| thunk.position);
    tracing::warn!(
        "the graph that starts at thunk {position} goes unchecked, since {reason}; if answers are \
         wrong, turn graphs off (`--no-graphs`)"
    );
}

fn in_a_row(run: &[BoundThunk<'_>]) -> Vec<Placement> {
    run.iter().map(|_| Placement::default()).collect()
}
