//! Something that queued work uses, and that must outlive that work.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::{Mutex, ReentrantMutex};
use smallvec::SmallVec;

use super::member::Members;
use super::{Member, Queue, Use, in_callback, refuse_misuse};
use crate::plugin::is_forked;
use crate::{Error, Result};

type Contents = Box<dyn Any + Send + Sync>;

#[derive(Default)]
struct Uses {
    write: Option<Use>,
    /// The last read on each stream since that write.
    reads: SmallVec<[Use; 4]>,
}

impl Uses {
    /// What must be over before a read, or a write.
    fn conflicts(&self, writes: bool) -> impl Iterator<Item = &Use> {
        self.write.iter().chain(self.reads.iter().filter(move |_| writes))
    }
}

/// Owns memory, plans or an event, and knows which submissions use them.
pub(crate) struct Resource {
    uses: Mutex<Uses>,
    contents: Option<Contents>,
    retired: Arc<Retired>,
    /// What a submission that claims this resource runs collectives with.
    pub member: Option<Arc<Member>>,
    /// Whether it is another framework's memory, which may not be written.
    pub is_read_only: bool,
    /// Whether another resource may cover the same memory.
    pub is_foreign: bool,
}

impl Resource {
    pub fn new(contents: impl Any + Send + Sync, retired: &Arc<Retired>) -> Arc<Self> {
        Arc::new(Self::holding(contents, retired))
    }

    pub fn foreign(
        owner: impl Any + Send + Sync,
        is_read_only: bool,
        retired: &Arc<Retired>,
    ) -> Arc<Self> {
        let mut resource = Self::holding(owner, retired);
        (resource.is_foreign, resource.is_read_only) = (true, is_read_only);
        Arc::new(resource)
    }

    /// Each of a member's collectives claims this, so they run one after another.
    pub fn of_member(member: Arc<Member>, retired: &Arc<Retired>) -> Arc<Self> {
        let mut resource = Self::holding(member.clone(), retired);
        resource.member = Some(member);
        Arc::new(resource)
    }

    fn holding(contents: impl Any + Send + Sync, retired: &Arc<Retired>) -> Self {
        let (uses, contents) = (Mutex::default(), Some(Box::new(contents) as Contents));
        Self {
            uses,
            contents,
            retired: retired.clone(),
            member: None,
            is_read_only: false,
            is_foreign: false,
        }
    }

    pub fn contents<T: Any>(&self) -> Option<&T> {
        self.contents.as_ref()?.downcast_ref()
    }

    /// Blocks until the host may read the resource, or write it.
    pub fn wait(&self, writes: bool) -> Result<()> {
        refuse_misuse()?;
        let pending: SmallVec<[Use; 5]> = self.uses.lock().conflicts(writes).cloned().collect();
        pending.iter().for_each(Use::finish);
        self.retired.sweep();
        if writes { Ok(()) } else { pending.iter().try_for_each(Use::outcome) }
    }

    /// Notes that the host has replaced the contents, whatever became of the last write.
    pub fn forget_finished_write(&self) {
        self.uses.lock().write.take_if(|write| write.is_finished());
    }
}

impl Drop for Resource {
    fn drop(&mut self) {
        if is_forked() {
            return std::mem::forget((self.contents.take(), self.retired.clone()));
        }
        let uses = self.uses.get_mut().conflicts(true);
        let pending: Vec<_> =
            uses.filter(|submission| !submission.is_finished()).cloned().collect();
        if (in_callback() || !pending.is_empty())
            && let Some(contents) = self.contents.take()
        {
            self.retired.entries.lock().push((pending, contents));
        }
    }
}

/// The contents of dropped resources that queued work may still use.
#[derive(Default)]
pub(crate) struct Retired {
    entries: Mutex<Vec<(Vec<Use>, Contents)>>,
    /// Held while entries are out of the list, so that `drain` can wait for those too.
    freeing: ReentrantMutex<()>,
    freed: AtomicUsize,
}

impl Retired {
    /// Drops `contents` at the next sweep.
    pub fn defer(&self, contents: impl Any + Send + Sync) {
        self.entries.lock().push((Vec::new(), Box::new(contents)));
    }

    /// Frees what is known to be unused, without asking the device.
    pub fn sweep(&self) {
        self.free(Use::is_finished);
    }

    /// Frees what the device is done with.
    pub fn poll(&self) {
        self.free(Use::poll);
    }

    /// How many entries any thread has freed so far.
    pub fn freed(&self) -> usize {
        self.freed.load(Ordering::Relaxed)
    }

    /// Waits until everything is freed.
    pub fn drain(&self) {
        let _turn = self.freeing.lock();
        self.free(|submission| {
            submission.finish();
            true
        });
    }

    fn free(&self, is_over: impl Fn(&Use) -> bool) {
        let Some(_turn) = self.freeing.try_lock().filter(|_| !is_forked()) else { return };
        // Contents are dropped outside the list's lock, because they may hold resources themselves.
        let mut entries = std::mem::take(&mut *self.entries.lock());
        let over: Vec<_> = entries.extract_if(.., |(uses, _)| uses.iter().all(&is_over)).collect();
        // The rest go back first, in case a host's destructor panics.
        self.entries.lock().append(&mut entries);
        let count = over.len();
        drop(over);
        self.freed.fetch_add(count, Ordering::Relaxed);
    }
}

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

    pub fn update(resource: &Arc<Resource>) -> Self {
        Self { resource: resource.clone(), reads: true, writes: true }
    }
}

/// Claims whose resources are locked, so that ordering, enqueueing and noting are one step.
pub(super) struct Held<'a>(&'a [Claim]);

pub(super) fn hold(claims: &mut [Claim]) -> Held<'_> {
    // Locking in the order of addresses cannot deadlock.
    claims.sort_unstable_by_key(|claim| Arc::as_ptr(&claim.resource));
    let held = Held(claims);
    // Guards would need a list of their own, and a submission may not allocate.
    held.groups().for_each(|group| std::mem::forget(group[0].resource.uses.lock()));
    held
}

impl<'a> Held<'a> {
    /// The claims on each resource.
    fn groups(&self) -> impl Iterator<Item = &'a [Claim]> + use<'a> {
        self.0.chunk_by(|a, b| Arc::ptr_eq(&a.resource, &b.resource))
    }

    /// Each resource's uses, and whether it is read and written.
    fn uses(&mut self) -> impl Iterator<Item = (&mut Uses, bool, bool)> {
        self.groups().map(|group| {
            // SAFETY: `hold` locked it, each resource comes once, and `self` is borrowed mutably.
            let uses = unsafe { &mut *group[0].resource.uses.data_ptr() };
            (uses, group.iter().any(|claim| claim.reads), group.iter().any(|claim| claim.writes))
        })
    }

    /// Orders `queue` behind the earlier uses, and gives the members that its work then depends on.
    pub fn precede(&mut self, queue: &Queue) -> Result<Members> {
        if self.0.iter().any(|claim| claim.writes && claim.resource.is_read_only) {
            return Err(Error::argument("a buffer", "is read-only; write to a copy of it"));
        }
        let mut members: Members =
            self.0.iter().filter_map(|c| c.resource.member.clone()).collect();
        for (uses, reads, writes) in self.uses() {
            let check_write = || uses.write.iter().filter(|_| reads).try_for_each(Use::outcome);
            check_write()?;
            if let Some(write) = uses.write.as_ref().filter(|_| reads) {
                write.add_members(&mut members);
            }
            uses.conflicts(writes).try_for_each(|earlier| earlier.precede(queue))?;
            // Another thread may have seen the write fail meanwhile, and then there was no wait.
            check_write()?;
        }
        Ok(members)
    }

    pub fn note(&mut self, submission: &Use) {
        for (uses, _, writes) in self.uses() {
            if writes {
                uses.write = Some(submission.clone());
                uses.reads.clear();
            } else {
                uses.reads.retain(|read| !read.shares_stream(submission) && !read.is_finished());
                uses.reads.push(submission.clone());
            }
        }
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        for group in self.groups() {
            // SAFETY: `hold` locked it on this thread, and forgot the guard.
            unsafe { group[0].resource.uses.force_unlock() }
        }
    }
}
