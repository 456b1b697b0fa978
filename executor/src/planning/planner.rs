//! Plans many ops together, so that equal ones share a plan and a library can batch its compiling.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use indexmap::IndexMap;

use super::autotune::{self, Choice, Tunable};
use super::candidates::{Candidates, Search};
use super::library::Library;
use super::lowered::LoweredOp;
use crate::base::headroom::Headroom;
use crate::base::parallel;
use crate::{Descriptor, Device, Error, Kind, Result};

/// An op that a [`Planner`] has been asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RequestId(usize);

/// What it means if a library does not support an op.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    /// Planning has failed.
    Required,
    /// The caller has another way, so the other ops are still planned.
    Optional,
}

/// The request that stopped the planning, and why.
pub(crate) struct Failure {
    pub request: RequestId,
    pub error: Error,
}

pub(crate) struct Planner {
    device: Device,
    requests: IndexMap<(Kind, Descriptor), Request>,
    /// The outcome of each request that has been built. Those come first among the requests.
    outcomes: Vec<Result<Choice>>,
}

struct Request {
    library: Library,
    need: Need,
}

/// A request whose first candidate has been built, but not warmed up.
struct Started {
    candidates: Candidates,
    search: Search,
    tunable: Option<Tunable>,
}

impl Planner {
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), requests: IndexMap::new(), outcomes: Vec::new() }
    }

    /// Asks for a plan of a valid `descriptor`. Equal descriptors get the same id.
    pub fn request(&mut self, library: &Library, descriptor: Descriptor, need: Need) -> RequestId {
        let entry = self.requests.entry((library.kind().clone(), descriptor));
        let id = RequestId(entry.index());
        let request = entry.or_insert_with(|| Request { library: library.clone(), need });
        if need == Need::Required {
            request.need = need;
        }
        id
    }

    /// Builds and warms up the first working algorithm of each request since the last call.
    pub fn build(&mut self) -> Result<(), Failure> {
        // Every plan is built before any is launched, so a library can compile all of them at once.
        let started = self.start_all()?;
        let total = started.len();
        for (done, started) in started.into_iter().enumerate() {
            self.device.options().report("compiling and warming up", done, total);
            let outcome = self
                .device
                .options()
                .check_cancelled()
                .and(started)
                .and_then(|started| started.finish());
            let outcome = self.unless_fatal(self.outcomes.len(), outcome)?;
            self.outcomes.push(outcome);
        }
        Ok(())
    }

    fn start_all(&self) -> Result<Vec<Result<Box<Started>>>, Failure> {
        let pending: Vec<_> = (self.outcomes.len()..self.requests.len()).collect();
        let headroom = Headroom::new(pending.len());
        let done = AtomicUsize::new(0);
        let first_failed = AtomicUsize::new(usize::MAX);
        let outcomes = parallel::map(&pending, |&index| {
            // Requests before a failed one go on, so that the same failure is always reported.
            if index > first_failed.load(Relaxed) {
                return None;
            }
            let ((_, descriptor), request) = self.requests.get_index(index)?;
            let may_start = headroom.check(index).and(self.device.options().check_cancelled());
            let started = may_start.and_then(|()| start(&request.library, descriptor));
            let started = self.unless_fatal(index, started);
            if started.is_err() {
                first_failed.fetch_min(index, Relaxed);
            }
            let done = done.fetch_add(1, Relaxed) + 1;
            self.device.options().report("building plans", done, pending.len());
            Some(started.map_err(Box::new))
        });
        outcomes.into_iter().flatten().collect::<Result<_, _>>().map_err(|failure| *failure)
    }

    /// Passes an outcome on, unless it is a failure that stops all planning.
    fn unless_fatal<T>(&self, index: usize, outcome: Result<T>) -> Result<Result<T>, Failure> {
        match outcome {
            Err(Error::Unsupported { .. }) if self.requests[index].need == Need::Optional => {
                Ok(outcome)
            }
            Err(error) => Err(Failure { request: RequestId(index), error }),
            Ok(_) => Ok(outcome),
        }
    }

    /// Tunes the built requests among `launches`, which lists each once for each thunk that uses it.
    pub fn tune(&mut self, launches: impl IntoIterator<Item = RequestId>) -> Result<()> {
        for RequestId(index) in launches {
            if let Ok(choice) = &mut self.outcomes[index] {
                choice.uses += 1;
            }
        }
        autotune::tune(&self.device, self.outcomes.iter_mut().flatten());
        self.device.options().check_cancelled()
    }

    /// The present choice for a built request, or why its library refused it.
    pub fn lowered(&self, request: RequestId) -> Result<Arc<LoweredOp>> {
        match &self.outcomes[request.0] {
            Ok(choice) => Ok(choice.lowered.clone()),
            Err(refusal) => Err(refusal.clone()),
        }
    }
}

fn start(library: &Library, descriptor: &Descriptor) -> Result<Box<Started>> {
    let mut candidates = Candidates::new(library, descriptor.clone())?;
    let tunable = Tunable::of(&candidates);
    if let Some(stored) = tunable.as_ref().and_then(|tunable| tunable.stored.as_ref()) {
        candidates.algorithms.sort_by_key(|algorithm| algorithm.name != *stored);
    }
    let search = candidates.start()?;
    Ok(Box::new(Started { candidates, search, tunable }))
}

impl Started {
    fn finish(self) -> Result<Choice> {
        let lowered = self.candidates.finish(self.search)?;
        Ok(Choice::new(lowered, self.candidates, self.tunable))
    }
}
