//! Runs one step of all local replicas at once, and never waits for ever for one of them.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::Replicas;
use crate::base::parallel::detach;
use crate::runtime::order::Group;
use crate::{Error, Result};

/// Lets a thread that gives up at the same timeout clean up, and say why.
pub(super) const GRACE: Duration = Duration::from_secs(1);

pub(super) struct Phase<'a> {
    pub replicas: &'a Replicas,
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
        let (work, (sender, receiver)) = (Arc::new(work), mpsc::channel());
        let mut results: Vec<_> = items.iter().map(|_| None).collect();
        for (index, item) in items.into_iter().enumerate() {
            let (work, sender) = (work.clone(), sender.clone());
            detach("se-replica", move || {
                _ = sender.send((index, catch_unwind(AssertUnwindSafe(move || work(item)))))
            })
            .map_err(|error| group.abort(error))?;
        }
        drop(sender);

        let (mut failure, mut panic, mut next) = (None, None, receiver.recv().ok());
        let deadline = Instant::now() + replicas.timeout + GRACE;
        while let Some((index, outcome)) = next {
            // A host's own thunk may panic. The others are released before that goes on.
            let outcome = outcome.unwrap_or_else(|payload| {
                panic.get_or_insert(payload);
                Err(Error::argument("a thunk of the host's", "panicked"))
            });
            match outcome {
                Ok(result) => results[index] = Some(result),
                Err(error) => {
                    failure = Some(group.abort(error.of_replica(replicas.ranks().start + index)))
                }
            }
            next = receiver.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok();
        }
        if let Some(payload) = panic {
            resume_unwind(payload);
        }
        failure.map_or(Ok(()), Err)?;
        let late = |index: usize| Error::Timeout {
            subject: format!(
                "replica {} on {}",
                replicas.ranks().start + index,
                replicas.devices[index].name()
            ),
            reason: format!("it was still {doing} {:?} after another was done", replicas.timeout),
        };
        match results.iter().position(Option::is_none) {
            Some(index) => Err(group.abort(late(index))),
            None => Ok(results.into_iter().flatten().collect()),
        }
    }
}
