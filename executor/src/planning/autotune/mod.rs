//! Chooses an algorithm for each operation: the one on disk, else the fastest with a right answer,
//! else the library's first.

mod trial;

use std::cmp::Reverse;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use stream_executor_sdk::cache;
use trial::Trial;

use crate::base::parallel;
use crate::planning::lowered::{Menu, Recipe, Search, log_passed_over};
use crate::reference::SpotCheck;
use crate::{Descriptor, Device, Error, Library, Result};

/// With fewer multiplications than this, any algorithm takes about as long as its launch.
const LEAST_WORK: usize = 1 << 18;
/// The operations whose candidates are compiled together. No trial runs meanwhile.
const AT_ONCE: usize = 8;

/// A candidate's workspace may take one part in this many of the device's memory.
const WORKSPACE_SHARE: u64 = 64;

/// An operation to plan.
pub(crate) struct Request<'a> {
    pub library: &'a Library,
    pub descriptor: Descriptor,
    /// How often an execution runs it.
    pub uses: usize,
}

/// A request whose first choice has been built, and is yet to be warmed up.
struct Started<'a> {
    request: &'a Request<'a>,
    menu: Menu<'a>,
    search: Search,
    /// Its multiplications, if it is worth tuning.
    work: Option<usize>,
    /// The algorithm that the disk cache has for it.
    choice: Option<String>,
}

/// A request with its choice so far.
struct Planned<'a> {
    request: &'a Request<'a>,
    recipe: Recipe,
    /// If it is yet to be tuned, its algorithms, and its work in an execution.
    open: Option<(Menu<'a>, usize)>,
}

/// A recipe for each request, or the index of the first that has none, and why.
pub(crate) fn plan_all<'a>(
    device: &Device,
    requests: &'a [Request<'a>],
) -> Result<Vec<Recipe>, (usize, Error)> {
    let (options, done, first_failed) =
        (device.options(), AtomicUsize::new(0), AtomicUsize::new(usize::MAX));
    let indexed: Vec<_> = requests.iter().enumerate().collect();
    let outcomes = parallel::map(&indexed, |&(index, request)| {
        (index < first_failed.load(Relaxed)).then(|| {
            let started =
                request.start().inspect_err(|_| _ = first_failed.fetch_min(index, Relaxed));
            options.report("building plans", done.fetch_add(1, Relaxed) + 1, requests.len());
            started.map_err(|error| (index, error))
        })
    });
    let started = outcomes.into_iter().flatten().collect::<Result<Vec<_>, _>>()?;
    // Every plan is built before any is launched, so a library can compile all their kernels at once.
    let mut planned = Vec::new();
    for (index, started) in started.into_iter().enumerate() {
        options.report("compiling and warming up", index, requests.len());
        planned.push(started.finish().map_err(|error| (index, error))?);
    }

    let mut open: Vec<_> = planned.iter_mut().filter(|planned| planned.open.is_some()).collect();
    open.sort_by_key(|planned| Reverse(planned.open.as_ref().map(|(_, work)| *work)));
    let (start, total) = (Instant::now(), open.len());
    // Once another replica has failed, the host is only waiting to be told.
    let has_time = || {
        start.elapsed() < options.tuning_budget
            && device.member().is_none_or(|it| it.check().is_ok())
    };
    for (number, batch) in open.chunks_mut(AT_ONCE).enumerate() {
        if !has_time() {
            let left = total - number * AT_ONCE;
            tracing::info!("{left} of {total} operations are left untuned; a later start goes on");
            break;
        }
        options.report("tuning", number * AT_ONCE, total);
        tune(batch, &has_time);
    }
    Ok(planned.into_iter().map(|planned| planned.recipe).collect())
}

impl<'a> Request<'a> {
    /// Where its choice is kept, if the library can say when that goes stale.
    fn cached(&self) -> Option<cache::Entry> {
        let (library, info) = (self.library, self.library.device.info());
        let owner = (library.device.platform(), library.kind(), library.provider());
        let version = library.raw.version.as_ref()?;
        Some(cache::Entry::new((owner, &info.name, &info.target, version, &self.descriptor)))
    }

    fn start(&'a self) -> Result<Started<'a>> {
        let (mut menu, options) =
            (Menu::new(self.library, &self.descriptor)?, self.library.device.options());
        let work = SpotCheck::work(&self.descriptor).filter(|&work| {
            work >= LEAST_WORK && !options.is_deterministic && menu.worth_timing().count() > 1
        });
        let choice = work.and_then(|_| String::from_utf8(self.cached()?.read()?).ok());
        menu.algorithms.sort_by_key(|algorithm| Some(&algorithm.name) != choice.as_ref());
        let search = menu.start()?;
        Ok(Started { request: self, menu, search, work, choice })
    }
}

impl<'a> Started<'a> {
    fn finish(self) -> Result<Planned<'a>> {
        let Self { request, menu, search, work, choice } = self;
        let recipe = menu.finish(search)?;
        let may_tune = !request.library.device.options().tuning_budget.is_zero();
        let is_open = may_tune && Some(&recipe.algorithm) != choice.as_ref();
        let open = work.filter(|_| is_open).map(|work| (menu, work.saturating_mul(request.uses)));
        Ok(Planned { request, recipe, open })
    }
}

/// Why a candidate takes no part.
enum Absence {
    /// It would be the same at any other start.
    Lasting,
    /// It lacked time or memory, or something failed. A choice made without it is not kept.
    Passing,
}

fn tune(batch: &mut [&mut Planned<'_>], has_time: &(dyn Fn() -> bool + Sync)) {
    let mut jobs = Vec::new();
    for (index, planned) in batch.iter().enumerate() {
        let Some((menu, _)) = &planned.open else { continue };
        // A faster plan is no use if the program then does not fit.
        let memory = planned.request.library.device.memory_stats().limit;
        let room = planned.recipe.scratch_bytes.max((memory / WORKSPACE_SHARE) as usize);
        let others = menu.worth_timing().filter(|name| *name != planned.recipe.algorithm);
        jobs.extend(others.map(|name| (index, menu, name, room)));
    }
    let built = parallel::map(&jobs, |&(index, menu, name, room)| {
        let outcome = match has_time().then(|| menu.build(name)) {
            Some(Ok(recipe)) if recipe.scratch_bytes <= room => Ok(recipe),
            Some(Ok(_) | Err(Error::Unsupported { .. })) => Err(Absence::Lasting),
            Some(Err(error)) => {
                log_passed_over(name, menu.descriptor, &error);
                Err(Absence::Passing)
            }
            None => Err(Absence::Passing),
        };
        (index, outcome)
    });

    let mut built = built.into_iter().peekable();
    for (index, planned) in batch.iter_mut().enumerate() {
        let own: Vec<_> = std::iter::from_fn(|| built.next_if(|job| job.0 == index)).collect();
        let is_complete = !own.iter().any(|(_, outcome)| matches!(outcome, Err(Absence::Passing)));
        let rivals = own.into_iter().filter_map(|(_, outcome)| outcome.ok()).collect();
        let (descriptor, first) = (&planned.request.descriptor, planned.recipe.algorithm.clone());
        match planned.hold_trial(rivals) {
            Ok(Verdict::Final) if is_complete => {
                let choice = planned.recipe.algorithm.as_bytes();
                planned.request.cached().inspect(|entry| entry.write(choice));
            }
            Ok(Verdict::Final | Verdict::ForNow) => {}
            Ok(Verdict::NoneRight) => tracing::warn!(
                "no algorithm gave an answer that can be trusted for {descriptor}; using the \
                 library's first choice, {first}"
            ),
            Err(error) => tracing::warn!("cannot tune {descriptor}, so using {first}: {error}"),
        }
    }
}

enum Verdict {
    Final,
    /// Something failed, or only a last resort was right. The next start tries, and warns, again.
    ForNow,
    NoneRight,
}

impl Planned<'_> {
    /// Takes the fastest with a right answer, of its recipe and `rivals`.
    fn hold_trial(&mut self, mut rivals: Vec<Recipe>) -> Result<Verdict> {
        let Request { library, descriptor, .. } = self.request;
        let (Some((menu, _)), Some(check)) = (&self.open, SpotCheck::new(descriptor)) else {
            return Ok(Verdict::ForNow);
        };
        let mut trial = Trial::new(&library.device, descriptor, &check)?;
        let (mut rejected, mut has_failed) = (Vec::new(), false);
        let mut enter = |trial: &mut Trial<'_>, recipe: &Recipe| {
            let entered = trial.enter(recipe).inspect_err(|_| has_failed = true);
            let reason = entered.unwrap_or_else(|error| Some(error.to_string()));
            rejected.extend(reason.iter().map(|reason| format!("{}: {reason}", recipe.algorithm)));
            reason.is_none()
        };
        let keeps_first = enter(&mut trial, &self.recipe);
        rivals.retain(|recipe| enter(&mut trial, recipe));
        if !keeps_first && rivals.is_empty() {
            let last_resorts = menu.algorithms.iter().filter(|algorithm| algorithm.is_last_resort);
            let mut built = last_resorts.filter_map(|algorithm| menu.build(&algorithm.name).ok());
            let Some(right) = built.find(|recipe| enter(&mut trial, recipe)) else {
                return Ok(Verdict::NoneRight);
            };
            rivals.push(right);
        }
        rejected.iter().for_each(|reason| tracing::warn!("for {descriptor}, rejected {reason}"));

        // A first choice that is wrong has to go, even if the timing fails.
        let place = trial.fastest().unwrap_or_else(|error| {
            tracing::warn!("cannot time the algorithms for {descriptor}: {error}");
            has_failed = true;
            0
        });
        if let Some(rival) = place.checked_sub(keeps_first.into()) {
            self.recipe = rivals.swap_remove(rival);
            // The trial has launched it.
            self.recipe.warm_up = None;
        }
        let is_final = !has_failed && menu.worth_timing().any(|name| name == self.recipe.algorithm);
        Ok(if is_final { Verdict::Final } else { Verdict::ForNow })
    }
}
