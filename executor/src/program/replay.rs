//! Turns runs of thunks into graphs, which a device replays with one call.
//!
//! A graph's addresses are fixed. So a small input or output has a mirror in the arena, which each
//! execution copies, and a thunk that touches a large one is launched outside any graph.

use std::sync::Arc;
use std::time::Duration;

use stream_executor_sdk as sdk;

use super::lanes::{self, Footprint, MOST_LANES, Placement};
use super::launch::Launch;
use super::{Node, Program, Role};
use crate::graph::{Recorder, race, winner};
use crate::memory::Block;
use crate::order::Claim;
use crate::plugin::RawPlan;
use crate::{Device, Result};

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
pub(super) struct Unit {
    pub position: usize,
    pub launches: Vec<Launch>,
    /// If it can be in a graph.
    pub footprint: Option<Footprint>,
    /// Whether it uses state, which nothing may touch before the first execution.
    pub has_state: bool,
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
    pub fn launches(&mut self, units: &[Unit]) -> Result<Vec<Launch>> {
        let mut launches = Vec::new();
        let runs = units.chunk_by(|a, b| a.footprint.is_some() && b.footprint.is_some());
        for run in runs.flat_map(|run| run.chunks(MOST_THUNKS)) {
            match if run.len() < LEAST_THUNKS { None } else { self.best_graph(run)? } {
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

    /// The thunks in a row, or side by side if that is seen to be faster.
    fn best_graph(&mut self, run: &[Unit]) -> Result<Option<Arc<RawPlan>>> {
        let in_a_row: Vec<_> =
            run.iter().map(|_| Placement { lane: 0, after: Vec::new() }).collect();
        let Some(straight) = self.graph(run, &in_a_row) else { return Ok(None) };
        if run.iter().any(|unit| unit.has_state) {
            return Ok(Some(straight));
        }
        // This also leaves the first execution nothing to set up.
        let first = self.time(&[&straight], 1)?[0];
        if first >= self.device.options().tuning_budget / 10 {
            return Ok(Some(straight));
        }
        let placements =
            lanes::place(&run.iter().flat_map(|unit| &unit.footprint).collect::<Vec<_>>());
        let has_branches = placements.iter().any(|placement| placement.lane > 0);
        let Some(branched) = has_branches.then(|| self.graph(run, &placements)).flatten() else {
            return Ok(Some(straight));
        };
        let times = self.time(&[&straight, &branched], if first < LONG { 5 } else { 2 })?;
        tracing::debug!(
            "a graph takes {:.1?} in a row, and {:.1?} with branches",
            times[0],
            times[1]
        );
        Ok(Some(if winner(&times) == 0 { straight } else { branched }))
    }

    /// Runs graphs that touch only constants and the arena, whose contents do not matter yet.
    fn time(&self, graphs: &[&RawPlan], rounds: usize) -> Result<Vec<Duration>> {
        let claims = &mut [Claim::write(&self.arena.resource)];
        // SAFETY: the program holds all that was captured, and `race` returns after the work.
        race(
            &self.device.open,
            claims,
            graphs.len(),
            rounds,
            |_| Ok(()),
            |stream, index| unsafe { stream.launch(graphs[index].execute, std::iter::empty()) },
        )
    }

    fn graph(&mut self, run: &[Unit], placements: &[Placement]) -> Option<Arc<RawPlan>> {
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

    fn capture(&mut self, run: &[Unit], placements: &[Placement]) -> sdk::Result<Arc<RawPlan>> {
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
