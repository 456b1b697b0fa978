//! What a submission is about to read and write, and the earlier uses that it has to wait for.

use std::sync::Arc;

use super::resource::Uses;
use super::{LastUses, Member, Resource, Use};
use crate::{Error, Result};

/// A resource that a submission is about to read or write.
pub(crate) struct Claim {
    resource: Arc<Resource>,
    reads: bool,
    writes: bool,
}

impl Claim {
    pub fn read(resource: &Arc<Resource>) -> Self {
        Self { resource: resource.clone(), reads: true, writes: false }
    }

    /// For work that does not depend on the old contents.
    pub fn write(resource: &Arc<Resource>) -> Self {
        Self { resource: resource.clone(), reads: false, writes: true }
    }

    /// For work that reads the old contents, or keeps some of them.
    pub fn update(resource: &Arc<Resource>) -> Self {
        Self { resource: resource.clone(), reads: true, writes: true }
    }
}

/// The uses on other streams that a submission has to wait for.
#[derive(Default)]
pub(super) struct Conflicts {
    pub all: LastUses,
    /// The writes whose results it reads.
    pub inputs: LastUses,
}

/// The claims of one submission, in the order of their resources' addresses. Locking resources in
/// that order cannot deadlock.
pub(super) struct Claims<'a>(&'a [Claim]);

impl<'a> Claims<'a> {
    pub fn new(claims: &'a mut [Claim]) -> Self {
        claims.sort_unstable_by_key(|claim| Arc::as_ptr(&claim.resource));
        Self(claims)
    }

    /// The replicas whose collectives the submission runs.
    pub fn members(&self) -> impl Iterator<Item = &Arc<Member>> {
        self.0.iter().filter_map(|claim| claim.resource.member.as_ref())
    }

    /// Notes `submission` as the latest use of each resource, all in one step, so that no two
    /// submissions can wait for each other. After an error nothing has been noted.
    pub fn note(&self, submission: &Use) -> Result<Conflicts> {
        if self.0.iter().any(|claim| claim.writes && claim.resource.is_read_only) {
            return Err(Error::argument("a buffer", "is read-only; write to a copy of it"));
        }
        let mut locked = Locked::new(self.0);
        let mut conflicts = Conflicts::default();
        let is_pending_elsewhere =
            |earlier: &Use| !earlier.shares_stream(submission) && !earlier.is_finished();
        for access in locked.accesses() {
            for earlier in access.uses.conflicts(access.writes) {
                if is_pending_elsewhere(earlier) {
                    conflicts.all.add(earlier);
                }
            }
            if access.reads
                && let Some(write) = &access.uses.write
            {
                if is_pending_elsewhere(write) {
                    conflicts.inputs.add(write);
                }
                // Another thread may mark the write as failed and finished at any time. Asking for
                // the outcome after `is_finished` means that one of the two checks sees that.
                write.outcome()?;
            }
        }
        for access in locked.accesses() {
            access.uses.note(submission, access.writes);
        }
        Ok(conflicts)
    }

    /// Forgets the uses of the written resources that the submission now waits for on the device.
    pub fn forget(&self, awaited: &LastUses) {
        for claim in self.0.iter().filter(|claim| claim.writes) {
            claim.resource.uses.lock().others.retain(|earlier| !awaited.covers(earlier));
        }
    }
}

/// Sorted claims whose resources are locked. Guards would need a list of their own, and a
/// submission may not allocate.
struct Locked<'a>(&'a [Claim]);

/// What all the claims on one resource do with it.
struct Access<'a> {
    uses: &'a mut Uses,
    reads: bool,
    writes: bool,
}

fn by_resource(claims: &[Claim]) -> impl Iterator<Item = &[Claim]> {
    claims.chunk_by(|a, b| Arc::ptr_eq(&a.resource, &b.resource))
}

impl<'a> Locked<'a> {
    fn new(claims: &'a [Claim]) -> Self {
        for group in by_resource(claims) {
            std::mem::forget(group[0].resource.uses.lock());
        }
        Self(claims)
    }

    fn accesses(&mut self) -> impl Iterator<Item = Access<'_>> {
        by_resource(self.0).map(|group| Access {
            // SAFETY: `new` locked it, each resource comes once, and `self` is borrowed mutably.
            uses: unsafe { &mut *group[0].resource.uses.data_ptr() },
            reads: group.iter().any(|claim| claim.reads),
            writes: group.iter().any(|claim| claim.writes),
        })
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        for group in by_resource(self.0) {
            // SAFETY: `new` locked it on this thread, and forgot the guard.
            unsafe { group[0].resource.uses.force_unlock() }
        }
    }
}
