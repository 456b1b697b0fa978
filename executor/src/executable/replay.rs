//! Turns runs of thunks into graphs, which a device replays with one call.
//!
//! A graph's addresses are fixed. So a small input or output has a mirror in the arena, which each
//! execution copies, and a thunk that touches a large one is launched outside any graph.

use std::sync::Arc;
use std::time::Duration;

use stream_executor_sdk as sdk;

use super::lanes::{self, Footprint, MOST_LANES, Placement};
use super::launch::Launch;
use super::verify::{Effects, Outcome, Verifier};
use crate::plugin::RawPlan;
use crate::program::{Node, Program, Role};
use crate::runtime::allocator::Block;
use crate::runtime::capture::Recorder;
use crate::runtime::order::Claim;
use crate::runtime::timing::{benchmark, fastest};
use crate::{Device, Error, Result};

/// Fewer thunks are launched as quickly one by one.
pub(super) const LEAST_THUNKS: usize = 3;
/// Making a graph takes more than linear time. The device starts on one while the next is launched.
const MOST_THUNKS: usize = 2048;
/// Copying this much takes about as long as one launch outside a graph.
const BYTES_FOR_A_LAUNCH: usize = 1 << 20;
/// Another thread can spoil a capture, as by waiting for the whole device.
const ATTEMPTS: usize = 3;
/// A graph that takes longer needs few runs to be timed well.
const LONG: Duration = Duration::from_millis(20);

/// The launches of one thunk.
#[derive(Clone)]
pub(super) struct Unit<'a> {
    pub position: usize,
    pub launches: Vec<Launch>,
    /// If it can be in a graph.
    pub footprint: Option<Footprint>,
    /// Empty unless it can be in a graph.
    pub effects: Effects<'a>,
}

impl Unit<'_> {
    /// Whether it uses state, whose contents a timed run would spoil.
    fn has_state(&self) -> bool {
        self.effects.views.iter().any(|view| view.state.is_some())
    }
}

impl Program {
    /// Whether each buffer is an input or an output that gets a mirror.
    pub(super) fn mirrors(&self, nodes: &[(usize, &Node)]) -> Vec<bool> {
        let (mut uses, mut can_mirror) =
            (vec![0usize; self.buffers.len()], vec![None; self.buffers.len()]);
        for (index, (_, node)) in nodes.iter().enumerate() {
            for (operand, &buffer) in node.descriptor.operands.iter().zip(&node.buffers) {
                let spec = &self.buffers[buffer];
                uses[buffer] += 1;
                // A mirror would overwrite the elements of an output that the program leaves alone.
                // And after the last graph, a copy costs no less than the last thunk's own launch.
                can_mirror[buffer].get_or_insert_with(|| match spec.role {
                    Role::Output => {
                        spec.is_replaced_by(operand)
                            && node.host.is_none()
                            && index + 1 < nodes.len()
                    }
                    role => role == Role::Input,
                });
            }
        }
        (self.buffers.iter().zip(uses).zip(can_mirror))
            .map(|((spec, uses), can)| {
                can == Some(true) && spec.bytes() <= uses * BYTES_FOR_A_LAUNCH
            })
            .collect()
    }
}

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
        let (graphs, captured) = (Vec::new(), Vec::new());
        Self { device, arena, recorder: None, has_given_up: !is_wanted, graphs, captured }
    }

    /// Launches that do the work of `units`.
    pub fn launches(&mut self, units: &[Unit<'_>]) -> Result<Vec<Launch>> {
        let mut launches = Vec::new();
        let runs = units.chunk_by(|a, b| a.footprint.is_some() && b.footprint.is_some());
        for run in runs.flat_map(|run| run.chunks(MOST_THUNKS)) {
            match if run.len() < LEAST_THUNKS { None } else { self.checked_graph(run)? } {
                Some(graph) => {
                    launches.push(Launch::Plan { entry: graph.execute, arguments: Box::default() });
                    self.graphs.push(graph);
                    self.captured.extend(run.iter().map(|unit| unit.position));
                }
                None => launches.extend(run.iter().flat_map(|unit| &unit.launches).cloned()),
            }
        }
        Ok(launches)
    }

    /// A graph whose replay gives the answer of the launches: the thunks in a row, or side by side
    /// if that is seen to be faster.
    fn checked_graph(&mut self, run: &[Unit<'_>]) -> Result<Option<Arc<RawPlan>>> {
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
        if !run.iter().any(Unit::has_state)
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

    /// For a graph that got the result of the thunk at `position` wrong.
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
        run: &[Unit<'_>],
        straight: &RawPlan,
    ) -> Result<Option<Arc<RawPlan>>> {
        // This also leaves the first execution nothing to set up.
        let first = self.time(&[straight], 1)?[0];
        if first >= self.device.options().tuning_budget / 10 {
            return Ok(None);
        }
        let placements =
            lanes::place(&run.iter().flat_map(|unit| &unit.footprint).collect::<Vec<_>>());
        let has_branches = placements.iter().any(|placement| placement.lane > 0);
        let Some(branched) = has_branches.then(|| self.graph(run, &placements)).flatten() else {
            return Ok(None);
        };
        let times = self.time(&[straight, &branched], if first < LONG { 5 } else { 2 })?;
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
        benchmark(
            &self.device.open,
            claims,
            graphs.len(),
            rounds,
            |_| Ok(()),
            |stream, index| unsafe { stream.launch(graphs[index].execute, std::iter::empty()) },
        )
    }

    fn graph(&mut self, run: &[Unit<'_>], placements: &[Placement]) -> Option<Arc<RawPlan>> {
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

    fn capture(&mut self, run: &[Unit<'_>], placements: &[Placement]) -> sdk::Result<Arc<RawPlan>> {
        let idle = self.recorder.take();
        let mut recorder = idle.map_or_else(|| Recorder::new(&self.device.open, MOST_LANES), Ok)?;
        let used = placements.iter().map(|placement| placement.lane + 1).max().unwrap_or(1);
        // The first event forks and joins the lanes. Each thunk that is waited for has one more.
        let mut awaited: Vec<_> = placements.iter().flat_map(|it| &it.after).copied().collect();
        awaited.sort_unstable();
        awaited.dedup();
        recorder.renew_events(1 + awaited.len())?;

        let graph = recorder.capture(|lanes, events| {
            let event_of =
                |index| awaited.binary_search(&index).ok().map(|place| &events[1 + place]);
            let order = |first: usize, then: usize| {
                lanes[first].record(&events[0]).and_then(|()| lanes[then].wait(&events[0]))
            };
            (1..used).try_for_each(|lane| order(0, lane))?;
            for (index, (unit, Placement { lane, after })) in run.iter().zip(placements).enumerate()
            {
                let lane = &lanes[*lane];
                after
                    .iter()
                    .filter_map(|&other| event_of(other))
                    .try_for_each(|it| lane.wait(it))?;
                // SAFETY: nothing runs now, and whoever replays the graph holds all that it names.
                unit.launches.iter().try_for_each(|launch| unsafe { launch.enqueue(lane, &[]) })?;
                event_of(index).map_or(Ok(()), |event| lane.record(event))?;
            }
            (1..used).try_for_each(|lane| order(lane, 0))
        })?;
        self.recorder = Some(recorder);
        Ok(graph)
    }
}

fn warn_unchecked(run: &[Unit<'_>], reason: &str) {
    let position = run.first().map_or(0, |unit| unit.position);
    tracing::warn!(
        "the graph that starts at thunk {position} goes unchecked, since {reason}; if answers are \
         wrong, turn graphs off (`--no-graphs`)"
    );
}

fn in_a_row(run: &[Unit<'_>]) -> Vec<Placement> {
    run.iter().map(|_| Placement { lane: 0, after: Vec::new() }).collect()
}
