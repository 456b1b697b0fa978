//! Runs one phase of initializing on all replicas of this process at once, with a timeout.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::Replicas;
use crate::base::parallel::detach;
use crate::runtime::order::Group;
use crate::{Error, Result};

/// Added to a timeout when waiting for a thread that has the same timeout. That thread then has the
/// time to clean up, and to report its own, more exact error.
pub(super) const GRACE: Duration = Duration::from_secs(1);

pub(super) struct Phase<'a> {
    pub replicas: &'a Replicas,
    /// What the replicas do in this phase, for an error, as in `joining the group`.
    pub doing: &'a str,
    pub group: &'a Group,
}

impl Phase<'_> {
    /// Gives each replica's result, or aborts the group and gives the first failure. Once one
    /// replica is done, the others have the timeout to follow.
    pub fn run<T: Send + 'static, R: Send + 'static>(
        self,
        items: Vec<T>,
        work: impl Fn(T) -> Result<R> + Send + Sync + 'static,
    ) -> Result<Vec<R>> {
        let Self { replicas, doing, group } = self;
        let work = Arc::new(work);
        let (sender, receiver) = mpsc::channel();
        let mut results: Vec<_> = items.iter().map(|_| None).collect();
        for (index, item) in items.into_iter().enumerate() {
            let work = work.clone();
            let sender = sender.clone();
            detach("se-replica", move || {
                let outcome = catch_unwind(AssertUnwindSafe(move || work(item)));
                _ = sender.send((index, outcome));
            })
            .map_err(|error| group.abort(error))?;
        }
        drop(sender);

        let mut failure = None;
        let mut panic = None;
        let mut next = receiver.recv().ok();
        let deadline = Instant::now() + replicas.timeout + GRACE;
        while let Some((index, outcome)) = next {
            // A host's own thunk may panic. Aborting the group releases the other replicas, and the
            // panic resumes once they have ended.
            let outcome = outcome.unwrap_or_else(|payload| {
                panic.get_or_insert(payload);
                Err(Error::argument("a thunk of the host's", "panicked"))
            });
            match outcome {
                Ok(result) => results[index] = Some(result),
                Err(error) => {
                    let rank = replicas.ranks().start + index;
                    failure = Some(group.abort(error.of_replica(rank)));
                }
            }
            next = receiver.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok();
        }
        if let Some(payload) = panic {
            resume_unwind(payload);
        }
        if let Some(error) = failure {
            return Err(error);
        }
        if let Some(late) = results.iter().position(Option::is_none) {
            let rank = replicas.ranks().start + late;
            return Err(group.abort(Error::Timeout {
                subject: format!("replica {rank} on {}", replicas.devices[late].name()),
                reason: format!(
                    "it was still {doing} {:?} after another was done",
                    replicas.timeout
                ),
            }));
        }
        Ok(results.into_iter().flatten().collect())
    }
}
