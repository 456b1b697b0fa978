//! Runs the candidates for one op on memory of its own, to check and to time them.

use std::sync::Arc;
use std::time::Duration;

use stream_executor_sdk::{self as sdk, ALIGNMENT, Direction, Operand, Space};

use crate::planning::bump::{Bump, aligned};
use crate::planning::lowered::LoweredOp;
use crate::plugin::{RawPlan, RawStream};
use crate::reference::SpotCheck;
use crate::runtime::allocator::Block;
use crate::runtime::capture::Recorder;
use crate::runtime::order::Claim;
use crate::runtime::timing::{benchmark, fastest};
use crate::{Descriptor, Device, Result};

/// The launches that are timed as one. Each has its own copy of the constants, since in a real
/// program those have left the cache by the time that they are needed again.
const REPEATS: usize = 8;
/// A larger constant does not stay in a cache, so one copy of it is enough.
const MAX_COPIED_BYTES: usize = 32 << 20;
/// Writing this much empties the last cache of any GPU.
const FLUSH_BYTES: usize = 128 << 20;
/// One launch that takes this long can be timed alone.
const LONG_LAUNCH: Duration = Duration::from_micros(500);
/// How often each close candidate is timed.
const ROUNDS: usize = 5;

pub(super) struct Trial<'a> {
    device: &'a Device,
    descriptor: &'a Descriptor,
    check: &'a SpotCheck,
    memory: Block,
    /// Where each operand lies in `memory`.
    places: Vec<Place>,
    /// Memory of `scratch_bytes`, which is as much as any candidate needs.
    scratch: Block,
    scratch_bytes: usize,
    /// The candidates that gave a right answer.
    accepted: Vec<Candidate>,
    /// Each of the others, with the reason.
    rejected: Vec<String>,
    has_failed: bool,
}

/// Where the copies of an operand lie.
#[derive(Clone, Copy)]
struct Place {
    offset: usize,
    /// The distance from one copy to the next, or 0 if there is only one.
    pitch: usize,
}

struct Candidate {
    lowered: LoweredOp,
    /// For each operand, the candidate's own form of it, if it has one.
    prepared: Vec<Option<Block>>,
}

pub(super) struct TrialResult {
    pub fastest: LoweredOp,
    /// Whether a candidate could not be run or timed.
    pub has_failed: bool,
}

impl<'a> Trial<'a> {
    pub fn new(
        device: &'a Device,
        descriptor: &'a Descriptor,
        check: &'a SpotCheck,
    ) -> Result<Self> {
        let mut memory = Bump::default();
        let mut own_places = Vec::new();
        for operand in &descriptor.operands {
            let start = operand.byte_range().start % ALIGNMENT;
            let bytes = aligned(start + operand.byte_range().len());
            let pitch = if operand.constant && bytes <= MAX_COPIED_BYTES { bytes } else { 0 };
            let offset = memory.take(bytes.max(REPEATS * pitch)).saturating_add(start);
            own_places.push(Place { offset, pitch });
        }
        let place = |operand: &Operand| own_places[operand.same_as.unwrap_or(operand.index)];
        let trial = Self {
            device,
            descriptor,
            check,
            memory: device.open.allocate(Space::Device, memory.bytes)?,
            places: descriptor.operands.iter().map(place).collect(),
            scratch: device.open.allocate(Space::Device, 0)?,
            scratch_bytes: 0,
            accepted: Vec::new(),
            rejected: Vec::new(),
            has_failed: false,
        };
        trial.fill_inputs()?;
        Ok(trial)
    }

    /// The address of one copy of an operand.
    fn address(&self, operand: usize, copy: usize) -> usize {
        let Place { offset, pitch } = self.places[operand];
        self.memory.address + offset + copy * pitch
    }

    fn fill_inputs(&self) -> Result<()> {
        self.device.open.run_now(&mut [Claim::write(&self.memory.resource)], |stream| {
            for operand in self.descriptor.operands.iter().filter(|it| !it.is_written()) {
                let first = self.address(operand.index, 0);
                let bytes = operand.byte_range().len();
                // SAFETY: the operand lies in the claimed block, and the pattern outlives `run_now`.
                unsafe { stream.repeat(first, bytes, self.check.pattern(operand)) }?;
                let copies = if self.places[operand.index].pitch == 0 { 1 } else { REPEATS };
                for copy in 1..copies {
                    let to = self.address(operand.index, copy);
                    // SAFETY: the copies lie side by side in the claimed block.
                    unsafe { stream.copy(Direction::OnDevice, to, first, bytes) }?;
                }
            }
            Ok(())
        })
    }

    /// Runs a candidate, and accepts it for timing if its answer is right.
    pub fn check(&mut self, lowered: LoweredOp) {
        let algorithm = lowered.algorithm.clone();
        let reason = match self.try_check(lowered) {
            Ok(None) => return,
            Ok(Some(difference)) => difference,
            Err(error) => {
                self.has_failed = true;
                error.to_string()
            }
        };
        self.rejected.push(format!("{algorithm}: {reason}"));
    }

    /// Says how the candidate's answer is wrong, if it is.
    fn try_check(&mut self, lowered: LoweredOp) -> Result<Option<String>> {
        let device = &self.device.open;
        if lowered.scratch_bytes > self.scratch_bytes {
            self.scratch = device.allocate(Space::Device, lowered.scratch_bytes)?;
            self.scratch_bytes = lowered.scratch_bytes;
        }
        let mut prepared = vec![None; self.places.len()];
        for preparation in &lowered.preparations {
            let source = self.memory.at(self.places[preparation.operand].offset);
            // SAFETY: `new` has laid the operand's whole view out at that offset.
            prepared[preparation.operand] = Some(unsafe { preparation.run(device, source) }?);
        }
        let candidate = Candidate { lowered, prepared };
        let difference = self.check.difference(self.sample_result(&candidate)?);
        if difference.is_none() {
            self.accepted.push(candidate);
        }
        Ok(difference)
    }

    /// Runs a candidate once, and gives the elements of its result that the check looks at.
    fn sample_result(&self, candidate: &Candidate) -> Result<Vec<u8>> {
        let mut operands = self.descriptor.operands.iter();
        let Some(out) = operands.find(|operand| operand.is_written()) else {
            return Ok(Vec::new());
        };
        let start = self.address(out.index, 0);
        let size = out.dtype.size();
        let mut found = self.device.host_buffer::<u8>(self.check.offsets.len() * size)?;
        let mut claims = [Claim::write(&self.memory.resource), Claim::write(&found.block.resource)];
        // SAFETY: every range lies in memory that this holds, and `run_now` returns after the work.
        self.device.open.run_now(&mut claims, |stream| unsafe {
            // A result that is never written keeps this pattern, which is not the right answer.
            stream.repeat(start, out.byte_range().len(), self.check.pattern(out))?;
            self.launch(stream, candidate, 1)?;
            for (spot, offset) in self.check.offsets.iter().enumerate() {
                let to = found.block.address + spot * size;
                stream.copy(Direction::ToHost, to, start + offset * size, size)?;
            }
            Ok(())
        })?;
        Ok(found.as_mut_slice()?.to_vec())
    }

    /// # Safety
    /// `self` and the candidate outlive the work, and nothing else uses their memory meanwhile.
    unsafe fn launch(
        &self,
        stream: &RawStream,
        candidate: &Candidate,
        repeats: usize,
    ) -> sdk::Result<()> {
        for copy in 0..repeats {
            let operand = |index: usize| match &candidate.prepared[index] {
                Some(block) => block.address,
                None => self.address(index, copy),
            };
            // SAFETY: the trial's memory holds each operand and the scratch memory, and the caller
            // keeps it for this work alone.
            unsafe { candidate.lowered.enqueue(stream, operand, self.scratch.address) }?;
        }
        Ok(())
    }

    pub fn has_right_answer(&self) -> bool {
        !self.accepted.is_empty()
    }

    /// The fastest candidate with a right answer, if any had one.
    pub fn finish(mut self) -> Option<TrialResult> {
        if !self.has_right_answer() {
            return None;
        }
        let descriptor = self.descriptor;
        for reason in &self.rejected {
            tracing::warn!("for {descriptor}, rejected {reason}");
        }
        // A first choice that is wrong has to go, even if the timing fails.
        let index = self.time_candidates().unwrap_or_else(|error| {
            tracing::warn!("cannot time the algorithms for {descriptor}: {error}");
            self.has_failed = true;
            0
        });
        let fastest = self.accepted.swap_remove(index).lowered;
        Some(TrialResult { fastest, has_failed: self.has_failed })
    }

    /// The index of the fastest accepted candidate.
    fn time_candidates(&self) -> Result<usize> {
        let device = &self.device.open;
        let count = self.accepted.len();
        if count < 2 {
            return Ok(0);
        }
        let claims = &mut [Claim::write(&self.memory.resource)];
        // SAFETY: the memory is claimed, and `benchmark` returns after the work.
        let launch = |stream: &RawStream, index: usize, repeats| unsafe {
            self.launch(stream, &self.accepted[index], repeats)
        };

        // One rough time of each rules the slow ones out.
        let launch_once = |stream: &RawStream, index| launch(stream, index, 1);
        let rough = benchmark(device, claims, count, 1, |_| Ok(()), launch_once)?;
        let best = rough[fastest(&rough)];
        let is_close = |&index: &usize| rough[index] <= 2 * best + LONG_LAUNCH;
        let close: Vec<_> = (0..count).filter(is_close).collect();
        let repeats = if best < LONG_LAUNCH { REPEATS } else { 1 };

        let graphs = self.graphs(&close, repeats);
        let flush = graphs.as_ref().and_then(|_| device.allocate(Space::Device, FLUSH_BYTES).ok());
        let flush_cache = |stream: &RawStream| match &flush {
            // SAFETY: the block has this size, and outlives `benchmark`.
            Some(block) => unsafe { stream.zero(block.address, FLUSH_BYTES) },
            None => Ok(()),
        };
        let work = |stream: &RawStream, place: usize| match &graphs {
            // SAFETY: the graph names only the trial's memory and candidates, which outlive it.
            Some(graphs) => unsafe { stream.launch(graphs[place].execute, std::iter::empty()) },
            None => launch(stream, close[place], repeats),
        };
        let times = benchmark(device, claims, close.len(), ROUNDS, flush_cache, work)?;

        let results = close.iter().zip(&times).map(|(&index, time)| {
            format!("{} {:.1?}", self.accepted[index].lowered.algorithm, *time / repeats as u32)
        });
        tracing::debug!("timed {}: {}", self.descriptor, results.collect::<Vec<_>>().join(", "));
        Ok(close[fastest(&times)])
    }

    /// A graph of each of these candidates, if all can be captured. Without one, a short kernel's
    /// time is that of its launch on the host.
    fn graphs(&self, indices: &[usize], repeats: usize) -> Option<Vec<Arc<RawPlan>>> {
        if !self.accepted.iter().all(|candidate| candidate.lowered.is_capturable()) {
            return None;
        }
        let recorder = Recorder::new(&self.device.open, 1).ok()?;
        let capture = |&index: &usize| {
            // SAFETY: a capture runs nothing.
            recorder.capture(|lanes, _| unsafe {
                self.launch(&lanes[0], &self.accepted[index], repeats)
            })
        };
        indices.iter().map(capture).collect::<sdk::Result<_>>().ok()
    }
}
