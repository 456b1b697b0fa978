//! Holds a graph's replay against its thunks launched one by one.
//!
//! Some runtimes accept a graph and then replay it wrongly. The check runs on made-up inputs in the
//! arena, whose contents do not matter before the first execution, and in any state, whose contents
//! it puts back. It compares what later thunks and the host will read.

mod backup;
mod compare;
mod inputs;
mod propagate;
mod ranges;
mod results;

use std::time::{Duration, Instant};

use stream_executor_sdk::{self as sdk, Direction};

use super::bound::BoundThunk;
use crate::Result;
use crate::plugin::{RawPlan, RawStream};
use crate::runtime::allocator::Block;
use crate::runtime::device::OpenDevice;
use crate::runtime::order::Claim;
use backup::StateBackup;
use compare::{Sample, Verdict};
use inputs::Inputs;
use results::Sampled;

/// Each round has other inputs, so a replay that repeats an earlier one's results shows.
const ROUNDS: usize = 2;
/// A check that has taken this long starts no further round.
const MAX_TIME: Duration = Duration::from_millis(500);
/// The further eager runs that measure how much a result varies by itself, while it looks wrong.
const MAX_NOISE_RUNS: usize = 3;

/// What the check of a graph found.
pub(super) enum Outcome {
    Passed,
    /// The replay gets the result of the thunk at this position wrong.
    Mismatch {
        position: usize,
    },
    /// Every result varies too much between eager runs to be compared.
    Unchecked,
}

/// The check of the graphs of one segment of a program.
pub(super) struct Verifier<'a> {
    device: &'a OpenDevice,
    arena: &'a Block,
    thunks: &'a [BoundThunk<'a>],
    backup: StateBackup,
    inputs: Inputs,
    results: Vec<Sampled<'a>>,
}

impl<'a> Verifier<'a> {
    /// `thunks` touch no port. Fails if there is no memory for a copy of the state that they touch.
    pub fn new(
        device: &'a OpenDevice,
        arena: &'a Block,
        thunks: &'a [BoundThunk<'a>],
    ) -> Result<Self> {
        let backup = StateBackup::new(device, thunks)?;
        let inputs = Inputs::of(thunks);
        Ok(Self { device, arena, thunks, backup, inputs, results: results::of(thunks) })
    }

    /// # Safety
    /// `graph` was captured from the thunks, and all memory and plans that they name are alive.
    pub unsafe fn check(&self, graph: &RawPlan) -> Result<Outcome> {
        if self.results.is_empty() {
            tracing::info!("a graph needs no check, since nothing reads its results");
            return Ok(Outcome::Passed);
        }
        let start = Instant::now();
        let mut is_compared = vec![false; self.results.len()];
        for round in 0..ROUNDS {
            // SAFETY: this function asks the same of its caller.
            let verdicts = unsafe { self.judge_round(graph, round) }?;
            for (index, verdict) in verdicts.into_iter().enumerate() {
                let position = self.results[index].position;
                match verdict {
                    Verdict::Right => is_compared[index] = true,
                    Verdict::Wrong => return Ok(Outcome::Mismatch { position }),
                    Verdict::Unknown => tracing::info!(
                        "a graph's result at thunk {position} is not compared in round {round}, \
                         since it varies too much by itself"
                    ),
                }
            }
            if start.elapsed() >= MAX_TIME {
                break;
            }
        }
        Ok(if is_compared.contains(&true) { Outcome::Passed } else { Outcome::Unchecked })
    }

    /// A verdict on each result, for the inputs of `round`.
    ///
    /// # Safety
    /// As for [`Self::check`].
    unsafe fn judge_round(&self, graph: &RawPlan, round: usize) -> Result<Vec<Verdict>> {
        let replay = |stream: &RawStream| {
            // SAFETY: what the graph names is alive. `run` claims the arena and the state, which are
            // all that it writes, and returns after the work.
            unsafe { stream.launch(graph.execute, std::iter::empty()) }
        };
        let launch_each = |stream: &RawStream| {
            let mut launches = self.thunks.iter().flat_map(|thunk| &thunk.launches);
            // SAFETY: no launch names a port, and what they name is alive. `run` claims the arena
            // and the state, which are all that they write, and returns after the work.
            launches.try_for_each(|launch| unsafe { launch.enqueue(stream, &[]) })
        };
        let replayed = self.run(round, replay)?;
        let eager = self.run(round, launch_each)?;
        let mut repeats = Vec::<Vec<Sample>>::new();
        loop {
            let judge = |(index, result)| {
                let repeats: Vec<_> = repeats.iter().map(|samples| &samples[index]).collect();
                compare::judge(result, &replayed[index], &eager[index], &repeats)
            };
            let verdicts: Vec<_> = self.results.iter().enumerate().map(judge).collect();
            if !verdicts.contains(&Verdict::Wrong) || repeats.len() == MAX_NOISE_RUNS {
                return Ok(verdicts);
            }
            repeats.push(self.run(round, launch_each)?);
        }
    }

    /// Runs `work` on the inputs of `round`, and gives a sample of each result.
    fn run(
        &self,
        round: usize,
        work: impl FnOnce(&RawStream) -> sdk::Result<()>,
    ) -> Result<Vec<Sample>> {
        let mut samples: Vec<Sample> =
            self.results.iter().map(|result| vec![0; result.sample_bytes()]).collect();
        let mut claims = vec![Claim::write(&self.arena.resource)];
        claims.extend(self.backup.claims());
        // A failure that leaves the state whole stays out of the submission, or the state's other
        // programs could no longer read it.
        let mut outcome = Ok(());
        self.device.run_now(&mut claims, |stream| {
            let fill_run_and_sample = || {
                // SAFETY: the arena and the state are claimed, and the inputs outlive `run_now`.
                unsafe { self.inputs.enqueue(stream, round) }?;
                work(stream)?;
                // SAFETY: the arena and the state are claimed. Each sample has its result's size,
                // and is not touched until `run_now` has returned.
                unsafe { self.enqueue_samples(stream, &mut samples) }
            };
            // SAFETY: `claims` has those of the backup.
            outcome = unsafe { self.backup.around(stream, fill_run_and_sample) }?;
            Ok(())
        })?;
        outcome.map_err(|error| self.device.error(error))?;
        Ok(samples)
    }

    /// # Safety
    /// The results are claimed. Each sample has room for its result's windows, and is left alone
    /// until the copies are done.
    unsafe fn enqueue_samples(
        &self,
        stream: &RawStream,
        samples: &mut [Sample],
    ) -> sdk::Result<()> {
        for (result, sample) in self.results.iter().zip(samples) {
            let mut to = sample.as_mut_ptr().expose_provenance();
            for window in &result.windows {
                let from = result.view.address + window.start;
                // SAFETY: the window lies in the claimed result, and the sample has room for it.
                unsafe { stream.copy(Direction::ToHost, to, from, window.len()) }?;
                to += window.len();
            }
        }
        Ok(())
    }
}
