//! Something that queued work uses, and that must outlive that work.

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;

use super::retired::{Contents, Entry};
use super::{LastUses, Member, Retired, Use, in_callback, refuse_misuse};
use crate::Result;
use crate::plugin::is_forked;

#[derive(Clone, Default)]
pub(super) struct Uses {
    /// The last write.
    pub write: Option<Use>,
    /// The reads since that write, and earlier uses that it is not yet ordered after.
    pub others: LastUses,
    /// Whether a use that has been forgotten had failed.
    has_failed: bool,
}

impl Uses {
    fn all(&self) -> impl Iterator<Item = &Use> {
        self.write.iter().chain(self.others.iter())
    }

    fn remember_failure(&mut self) {
        let has_failed = self.all().any(Use::has_failed);
        self.has_failed |= has_failed;
    }

    /// What must be over before a read, or before a write.
    pub fn conflicts(&self, writes: bool) -> impl Iterator<Item = &Use> {
        let others = writes.then(|| self.others.iter());
        self.write.iter().chain(others.into_iter().flatten())
    }

    pub fn note(&mut self, submission: &Use, writes: bool) {
        self.remember_failure();
        if !writes {
            self.others.retain(|earlier| !earlier.is_finished());
            self.others.add(submission);
            return;
        }
        let still_counts =
            |earlier: &Use| !earlier.shares_stream(submission) && !earlier.is_finished();
        self.others.retain(still_counts);
        match &mut self.write {
            Some(write) if write.shares_stream(submission) => write.number = submission.number,
            write => {
                if let Some(replaced) = write.replace(submission.clone()).filter(still_counts) {
                    self.others.add(&replaced);
                }
            }
        }
    }
}

/// Owns memory, plans or an event, and knows which submissions use them.
pub(crate) struct Resource {
    pub(super) uses: Mutex<Uses>,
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
        Arc::new(Self::holding(Box::new(contents), retired))
    }

    pub fn foreign(
        owner: impl Any + Send + Sync,
        is_read_only: bool,
        retired: &Arc<Retired>,
    ) -> Arc<Self> {
        let mut resource = Self::holding(Box::new(owner), retired);
        resource.is_foreign = true;
        resource.is_read_only = is_read_only;
        Arc::new(resource)
    }

    /// Each of a member's collectives claims this, so they run one after another.
    pub fn of_member(member: Arc<Member>, retired: &Arc<Retired>) -> Arc<Self> {
        let mut resource = Self::holding(Box::new(member.clone()), retired);
        resource.member = Some(member);
        Arc::new(resource)
    }

    /// Takes over the contents of a dropped resource. Its first use has to be a write, which then
    /// comes after the work that still uses them.
    pub(super) fn reviving(entry: Entry, retired: &Arc<Retired>) -> Arc<Self> {
        let mut resource = Self::holding(entry.contents, retired);
        resource.uses.get_mut().others = entry.uses;
        Arc::new(resource)
    }

    fn holding(contents: Contents, retired: &Arc<Retired>) -> Self {
        Self {
            uses: Mutex::default(),
            contents: Some(contents),
            retired: retired.clone(),
            member: None,
            is_read_only: false,
            is_foreign: false,
        }
    }

    pub fn contents<T: Any>(&self) -> Option<&T> {
        self.contents.as_ref()?.downcast_ref()
    }

    /// Blocks until the last write is over, and fails if that did.
    pub fn wait_to_read(&self) -> Result<()> {
        refuse_misuse()?;
        let write = self.uses.lock().write.clone();
        write.iter().for_each(Use::finish);
        self.retired.sweep();
        write.map_or(Ok(()), |write| write.outcome())
    }

    /// Blocks until every use is over, however it ends.
    pub fn wait_to_write(&self) -> Result<()> {
        refuse_misuse()?;
        let uses = self.uses.lock().clone();
        uses.all().for_each(Use::finish);
        self.retired.sweep();
        Ok(())
    }

    /// Asks the device about the last write, so that its stream learns of a failure.
    pub fn poll_write(&self) {
        if refuse_misuse().is_err() {
            return;
        }
        let write = self.uses.lock().write.clone();
        if let Some(write) = write {
            write.poll();
            self.retired.sweep();
        }
    }

    /// Notes that the host has replaced the contents, whatever became of the last write.
    pub fn forget_finished_write(&self) {
        let mut uses = self.uses.lock();
        uses.remember_failure();
        uses.write.take_if(|write| write.is_finished());
    }
}

impl Drop for Resource {
    fn drop(&mut self) {
        let Some(contents) = self.contents.take() else { return };
        if is_forked() {
            std::mem::forget(contents);
            std::mem::forget(self.retired.clone());
            return;
        }
        let Uses { write, others: mut uses, has_failed } = std::mem::take(self.uses.get_mut());
        if let Some(write) = &write {
            uses.add(write);
        }
        let entry = Entry { uses, contents };
        if has_failed {
            entry.keep_out_of_pool();
        }
        if in_callback() || !entry.is_finished() || self.retired.postpones(&entry) {
            self.retired.push(entry);
        } else {
            entry.free();
        }
    }
}
