//! Holds a graph's replay against its thunks launched one by one.
//!
//! Some runtimes accept a graph and then replay it wrongly. The check runs on made-up inputs in the
//! arena, whose contents do not matter before the first execution, and on a substitute for any
//! state. It compares what later thunks and the host will read.

mod compare;
mod inputs;
mod ranges;
mod results;
mod substitute;

use std::ops::Range;

use stream_executor_sdk::{self as sdk, Direction, Operand};

use super::replay::Unit;
use crate::Result;
use crate::device::OpenDevice;
use crate::order::Claim;
use crate::plugin::{RawPlan, RawStream};
use crate::recipe::Recipe;
use compare::Sample;
use inputs::Inputs;
use results::Sampled;
pub(super) use substitute::StateSubstitute;

/// Each round has other inputs, so a replay that repeats an earlier one's results shows.
const ROUNDS: usize = 2;
/// The further eager runs that measure how much a result varies by itself, after a mismatch.
const NOISE_RUNS: usize = 3;

/// What one thunk does to the arena and the state.
#[derive(Clone, Default)]
pub(super) struct Effects<'a> {
    /// The thunk's place among those that run.
    pub index: usize,
    pub views: Vec<View<'a>>,
    pub scratch: Range<usize>,
    pub repeatability: Repeatability,
}

/// An operand in the arena or in the state. It is not empty.
#[derive(Clone)]
pub(super) struct View<'a> {
    pub operand: &'a Operand,
    pub buffer: usize,
    /// Of its first element.
    pub address: usize,
    pub is_state: bool,
    /// The [`Effects::index`] until which its buffer keeps its contents.
    pub live_until: usize,
}

impl View<'_> {
    fn range(&self) -> Range<usize> {
        self.address..self.address + self.operand.byte_range().len()
    }
}

/// How alike two runs on the same inputs are, from the most alike to the least.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Repeatability {
    /// They give the same bits.
    #[default]
    Exact,
    /// They differ by rounding, as when atomics add partial sums in any order.
    Approximate,
    /// They may differ by any amount.
    Arbitrary,
}

impl Repeatability {
    pub fn of(op: &str, recipe: &Recipe) -> Self {
        if recipe.steps.iter().all(|step| step.plan.is_reproducible) {
            Self::Exact
        } else if op == "scatter" {
            // Among equal indices, any row may win.
            Self::Arbitrary
        } else {
            Self::Approximate
        }
    }
}

/// The check of the graphs of one segment of a program.
pub(super) struct Verifier<'a> {
    device: &'a OpenDevice,
    units: &'a [Unit<'a>],
    inputs: Inputs,
    results: Vec<Sampled<'a>>,
}

impl<'a> Verifier<'a> {
    /// `units` touch no state and no port.
    pub fn new(device: &'a OpenDevice, units: &'a [Unit<'a>]) -> Self {
        Self { device, units, inputs: Inputs::of(units), results: results::of(units) }
    }

    /// The position of a thunk whose result `graph` gets wrong, if there is one.
    ///
    /// # Safety
    /// `graph` was captured from the units. All memory that they name is alive, and `claims` cover
    /// what they write.
    pub unsafe fn find_mismatch(
        &self,
        graph: &RawPlan,
        claims: &mut [Claim],
    ) -> Result<Option<usize>> {
        if self.results.is_empty() {
            return Ok(None);
        }
        // SAFETY: the caller's promise, and `run` returns after the work.
        let replay =
            |stream: &RawStream| unsafe { stream.launch(graph.execute, std::iter::empty()) };
        let launch_each = |stream: &RawStream| {
            let mut launches = self.units.iter().flat_map(|unit| &unit.launches);
            // SAFETY: the caller's promise, no launch names a port, and `run` returns after the work.
            launches.try_for_each(|launch| unsafe { launch.enqueue(stream, &[]) })
        };
        for round in 0..ROUNDS {
            let replayed = self.run(claims, round, replay)?;
            let eager = self.run(claims, round, launch_each)?;
            if replayed == eager {
                continue;
            }
            let repeats = (0..NOISE_RUNS).map(|_| self.run(claims, round, launch_each));
            let repeats = repeats.collect::<Result<Vec<_>>>()?;
            for (index, result) in self.results.iter().enumerate() {
                let repeats: Vec<_> = repeats.iter().map(|samples| &samples[index]).collect();
                if compare::is_wrong(result, &replayed[index], &eager[index], &repeats) {
                    return Ok(Some(result.position));
                }
            }
        }
        Ok(None)
    }

    /// Runs `work` on the inputs of `round`, and gives a sample of each result.
    fn run(
        &self,
        claims: &mut [Claim],
        round: usize,
        work: impl FnOnce(&RawStream) -> sdk::Result<()>,
    ) -> Result<Vec<Sample>> {
        let mut samples: Vec<Sample> =
            self.results.iter().map(|result| vec![0; result.sample_bytes()]).collect();
        self.device.run_now(claims, |stream| {
            // SAFETY: the inputs lie in the claimed memory, and outlive `run_now`.
            unsafe { self.inputs.enqueue(stream, round) }?;
            work(stream)?;
            for (result, sample) in self.results.iter().zip(&mut samples) {
                let mut to = sample.as_mut_ptr().expose_provenance();
                for window in &result.windows {
                    let from = result.view.address + window.start;
                    // SAFETY: the window lies in the claimed memory. The sample has room for all of
                    // the windows, and is not touched until `run_now` has returned.
                    unsafe { stream.copy(Direction::ToHost, to, from, window.len()) }?;
                    to += window.len();
                }
            }
            Ok(())
        })?;
        Ok(samples)
    }
}
