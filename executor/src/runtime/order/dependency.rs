//! Failures that spoil a submission's result although the device reports none.

use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;

use super::Member;
use crate::{Error, Result};

/// The first host callback of a stream that failed, or that may have been skipped.
pub(super) struct CallbackFailure {
    /// The submission that it was part of.
    pub number: u64,
    pub error: Error,
}

#[derive(Clone)]
pub(super) enum Dependency {
    /// The collectives of a replica.
    Collectives(Arc<Member>),
    /// The host callbacks of another stream, up to its submission `number`.
    Callbacks { failure: Arc<OnceLock<CallbackFailure>>, number: u64 },
}

impl Dependency {
    fn check(&self) -> Result<()> {
        match self {
            Self::Collectives(member) => member.check(),
            Self::Callbacks { failure, number } => match failure.get() {
                Some(failure) if failure.number <= *number => Err(failure.error.clone()),
                Some(_) | None => Ok(()),
            },
        }
    }

    /// Makes this cover `other` too, if both are on the same replica or stream.
    fn merge(&mut self, other: &Self) -> bool {
        match (self, other) {
            (Self::Collectives(member), Self::Collectives(other)) => Arc::ptr_eq(member, other),
            (
                Self::Callbacks { failure, number },
                Self::Callbacks { failure: other_failure, number: other_number },
            ) if Arc::ptr_eq(failure, other_failure) => {
                *number = (*number).max(*other_number);
                true
            }
            _ => false,
        }
    }
}

#[derive(Clone)]
struct Watch {
    dependency: Dependency,
    /// The last submission that depends on it.
    until: u64,
}

/// What the pending work of one stream depends on.
#[derive(Clone, Default)]
pub(super) struct Dependencies(SmallVec<[Watch; 4]>);

impl Dependencies {
    pub fn iter(&self) -> impl Iterator<Item = &Dependency> {
        self.0.iter().map(|watch| &watch.dependency)
    }

    /// Notes that the stream's newest submission, `number`, depends on `dependency`.
    pub fn add(&mut self, dependency: &Dependency, number: u64) {
        for watch in &mut self.0 {
            if watch.dependency.merge(dependency) {
                watch.until = number;
                return;
            }
        }
        self.0.push(Watch { dependency: dependency.clone(), until: number });
    }

    /// Fails if one of them has failed.
    pub fn check(&self) -> Result<()> {
        self.iter().try_for_each(Dependency::check)
    }

    /// Forgets those that no submission after `number` depends on.
    pub fn pass(&mut self, number: u64) {
        self.0.retain(|watch| watch.until > number);
    }

    /// Aborts each replica's group because of `error`, and gives the failure that came first.
    pub fn abort_groups(&self, mut error: Error) -> Error {
        for dependency in self.iter() {
            if let Dependency::Collectives(member) = dependency {
                error = member.abort(error);
            }
        }
        error
    }
}
