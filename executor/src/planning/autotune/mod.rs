//! Replaces an op's first algorithm with the fastest one that gives a right answer, and keeps that
//! choice on disk.

mod neighbours;
mod trial;

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Instant;

use stream_executor_sdk::cache;
use trial::Trial;

use super::candidates::{Candidates, log_passed_over};
use super::lowered::LoweredOp;
use crate::base::parallel;
use crate::reference::SpotCheck;
use crate::{Device, Error, Result};

/// With fewer multiplications than this, any algorithm takes about as long as its launch.
const MIN_WORK: usize = 1 << 18;
/// The number of ops whose candidates are compiled together. No trial runs meanwhile.
const BATCH_SIZE: usize = 8;
/// A candidate's workspace may take one part in this many of the device's memory.
const WORKSPACE_SHARE: u64 = 64;

/// What is known of an op that is worth tuning.
pub(super) struct Tunable {
    /// Its multiplications.
    work: usize,
    /// The algorithm that the disk cache has for it, or that it borrows from a neighbouring shape.
    pub stored: Option<String>,
}

impl Tunable {
    /// `None` if the op is small, has no rival algorithms, or has to be deterministic.
    pub fn of(candidates: &Candidates) -> Option<Self> {
        let work = SpotCheck::work(&candidates.descriptor)?;
        let is_deterministic = candidates.library.device.options().is_deterministic;
        if work < MIN_WORK || is_deterministic || candidates.worth_timing().count() < 2 {
            return None;
        }
        let stored = cache_entry(candidates).and_then(|entry| entry.read());
        let mut stored = stored.and_then(|name| String::from_utf8(name).ok());
        if let Some(algorithm) = &stored {
            neighbours::remember(candidates, work, algorithm);
        } else if candidates.library.device.options().borrows_tuning {
            stored = neighbours::nearest(candidates, work);
        }
        Some(Self { work, stored })
    }
}

/// Where an op's choice is kept, if its library can say when that goes stale.
fn cache_entry(candidates: &Candidates) -> Option<cache::Entry> {
    let library = &candidates.library;
    let info = library.device.info();
    let owner = (library.device.platform(), library.kind(), library.provider());
    let mut version = library.raw.version.clone()?;
    if !library.device.options().allows_winograd {
        version += ", without Winograd's method";
    }
    Some(cache::Entry::new((owner, &info.name, &info.target, version, &candidates.descriptor)))
}

/// The algorithm that an op has for now.
pub(super) struct Choice {
    pub lowered: Arc<LoweredOp>,
    /// The number of thunks that use the op.
    pub uses: usize,
    /// The op's multiplications, if it is worth tuning.
    work: usize,
    /// The op's algorithms, if it is yet to be tuned.
    untuned: Option<Box<Candidates>>,
}

impl Choice {
    pub fn new(lowered: LoweredOp, candidates: Candidates, tunable: Option<Tunable>) -> Self {
        let options = candidates.library.device.options();
        let may_tune = !options.tuning_budget.is_zero() && !options.borrows_tuning;
        let is_stored = |tunable: &Tunable| tunable.stored.as_ref() == Some(&lowered.algorithm);
        let tunable = tunable.filter(|tunable| may_tune && !is_stored(tunable));
        Self {
            lowered: Arc::new(lowered),
            uses: 0,
            work: tunable.as_ref().map_or(0, |tunable| tunable.work),
            untuned: tunable.map(|_| Box::new(candidates)),
        }
    }
}

/// An op that is being tuned, and where its choice goes.
struct TuningJob<'a> {
    candidates: Box<Candidates>,
    work: usize,
    chosen: &'a mut Arc<LoweredOp>,
}

/// Tunes the ops that are in use, from the most work down, while the budget lasts.
pub(super) fn tune<'a>(device: &Device, choices: impl Iterator<Item = &'a mut Choice>) {
    let mut choices: Vec<_> = choices.filter(|choice| choice.uses > 0).collect();
    choices.sort_by_key(|choice| Reverse(choice.work.saturating_mul(choice.uses)));
    let mut jobs = Vec::new();
    for choice in choices {
        if let Some(candidates) = choice.untuned.take() {
            jobs.push(TuningJob { candidates, work: choice.work, chosen: &mut choice.lowered });
        }
    }

    let start = Instant::now();
    let has_time = || {
        // Once another replica has failed, the host is only waiting to be told.
        let has_group_failed = device.member().is_some_and(|member| member.check().is_err());
        let is_cancelled = device.options().check_cancelled().is_err();
        start.elapsed() < device.options().tuning_budget && !has_group_failed && !is_cancelled
    };
    let total = jobs.len();
    for (number, batch) in jobs.chunks_mut(BATCH_SIZE).enumerate() {
        let done = number * BATCH_SIZE;
        if !has_time() {
            let left = total - done;
            tracing::info!("{left} of {total} operations are left untuned; a later start goes on");
            break;
        }
        device.options().report("tuning", done, total);
        let rivals = build_rivals(batch, &has_time);
        for (job, rivals) in batch.iter_mut().zip(rivals) {
            job.decide(rivals);
        }
    }
}

/// The candidates that challenge an op's first choice.
#[derive(Default)]
struct Rivals {
    built: Vec<LoweredOp>,
    /// Whether one is missing that another start may have, as for want of time or memory.
    is_incomplete: bool,
}

/// The rivals of each op, built side by side.
fn build_rivals(batch: &[TuningJob<'_>], has_time: &(dyn Fn() -> bool + Sync)) -> Vec<Rivals> {
    let mut builds = Vec::new();
    for (index, job) in batch.iter().enumerate() {
        let names = job.candidates.worth_timing();
        let others = names.filter(|name| *name != job.chosen.algorithm);
        builds.extend(others.map(|name| (index, name)));
    }
    let outcomes = parallel::map(&builds, |&(index, name)| {
        has_time().then(|| batch[index].candidates.build(name))
    });

    let mut all: Vec<_> = batch.iter().map(|_| Rivals::default()).collect();
    for ((index, name), outcome) in builds.into_iter().zip(outcomes) {
        let job = &batch[index];
        let rivals = &mut all[index];
        match outcome {
            Some(Ok(rival)) if job.has_room_for(&rival) => rivals.built.push(rival),
            Some(Ok(_) | Err(Error::Unsupported { .. })) => {}
            Some(Err(error)) => {
                log_passed_over(name, &job.candidates.descriptor, &error);
                rivals.is_incomplete = true;
            }
            None => rivals.is_incomplete = true,
        }
    }
    all
}

/// How the tuning of an op ended.
enum Verdict {
    /// The fastest right candidate was chosen.
    Final,
    /// Something failed, or only a last resort was right. The next start tries, and warns, again.
    Provisional,
    /// No candidate gave a right answer.
    NoneRight,
}

impl TuningJob<'_> {
    /// A faster plan is no use if its workspace keeps the program from fitting.
    fn has_room_for(&self, rival: &LoweredOp) -> bool {
        let memory = self.candidates.library.device.memory_stats().limit;
        let share = (memory / WORKSPACE_SHARE) as usize;
        rival.scratch_bytes <= self.chosen.scratch_bytes.max(share)
    }

    /// Chooses among the first choice and its rivals, and stores a choice that will last.
    fn decide(&mut self, rivals: Rivals) {
        let verdict = self.check_and_time(rivals.built);
        let descriptor = &self.candidates.descriptor;
        let chosen = &self.chosen.algorithm;
        if matches!(verdict, Ok(Verdict::Final)) {
            neighbours::remember(&self.candidates, self.work, chosen);
        }
        match verdict {
            Ok(Verdict::Final) if !rivals.is_incomplete => {
                if let Some(entry) = cache_entry(&self.candidates) {
                    entry.write(chosen.as_bytes());
                }
            }
            Ok(Verdict::Final | Verdict::Provisional) => {}
            Ok(Verdict::NoneRight) => tracing::warn!(
                "no algorithm gave an answer that can be trusted for {descriptor}; using the \
                 library's first choice, {chosen}"
            ),
            Err(error) => tracing::warn!("cannot tune {descriptor}, so using {chosen}: {error}"),
        }
    }

    fn check_and_time(&mut self, rivals: Vec<LoweredOp>) -> Result<Verdict> {
        let candidates = &self.candidates;
        let descriptor = &candidates.descriptor;
        let Some(check) = SpotCheck::new(descriptor) else { return Ok(Verdict::Provisional) };
        let mut trial = Trial::new(&candidates.library.device, descriptor, &check)?;
        trial.check(LoweredOp::clone(self.chosen));
        for rival in rivals {
            trial.check(rival);
        }
        for algorithm in candidates.algorithms.iter().filter(|it| it.is_last_resort) {
            if !trial.has_right_answer()
                && let Ok(last_resort) = candidates.build(&algorithm.name)
            {
                trial.check(last_resort);
            }
        }

        let Some(result) = trial.finish() else { return Ok(Verdict::NoneRight) };
        let is_last_resort = candidates.worth_timing().all(|name| name != result.fastest.algorithm);
        // The trial has launched the fastest, which has warmed it up.
        *self.chosen = Arc::new(LoweredOp { warm_up: None, ..result.fastest });
        Ok(if result.has_failed || is_last_resort { Verdict::Provisional } else { Verdict::Final })
    }
}
