//! The contents of dropped resources that queued work may still use.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::{Mutex, ReentrantMutex};

use super::{LastUses, Resource, Use, in_callback};
use crate::plugin::is_forked;
use crate::runtime::allocator::{Allocation, Block};

pub(super) type Contents = Box<dyn Any + Send + Sync>;

pub(super) struct Entry {
    pub uses: LastUses,
    pub contents: Contents,
}

impl Entry {
    pub fn is_finished(&self) -> bool {
        self.uses.iter().all(Use::is_finished)
    }

    fn has_failed(&self) -> bool {
        self.uses.iter().any(|submission| submission.outcome().is_err())
    }

    fn allocation(&self) -> Option<&Allocation> {
        self.contents.downcast_ref()
    }

    /// Drops the contents, whose uses have finished.
    pub fn free(self) {
        // A vendor's wait can fail without having waited. Its own free does wait for the device.
        if self.has_failed()
            && let Some(allocation) = self.allocation()
        {
            allocation.keep_out_of_pool();
        }
    }
}

/// What one device has yet to free.
#[derive(Default)]
pub(crate) struct Retired {
    entries: Mutex<Vec<Entry>>,
    /// What no queued work uses, but could not be dropped where it was.
    deferred: Mutex<Vec<Box<dyn Send>>>,
    /// Held while finished entries are being freed, so that `drain` can wait for those too.
    freeing: ReentrantMutex<()>,
    freed: AtomicUsize,
}

impl Retired {
    pub(super) fn push(&self, entry: Entry) {
        self.entries.lock().push(entry);
    }

    /// Drops `value` at the next sweep.
    pub fn defer(&self, value: impl Send + 'static) {
        self.deferred.lock().push(Box::new(value));
    }

    /// How many entries any thread has freed so far.
    pub fn freed(&self) -> usize {
        self.freed.load(Ordering::Relaxed)
    }

    /// Frees what is known to be unused, without asking the device.
    pub fn sweep(&self) {
        if is_forked() || in_callback() {
            return;
        }
        // Nothing is dropped under a list's lock, because it may hold resources itself.
        let deferred = std::mem::take(&mut *self.deferred.lock());
        drop(deferred);
        let Some(_turn) = self.freeing.try_lock() else { return };
        let finished: Vec<_> =
            self.entries.lock().extract_if(.., |entry| entry.is_finished()).collect();
        let count = finished.len();
        finished.into_iter().for_each(Entry::free);
        self.freed.fetch_add(count, Ordering::Relaxed);
    }

    /// Frees what the device is done with.
    pub fn poll(&self) {
        for submission in self.last_uses().iter() {
            submission.poll();
        }
        self.sweep();
    }

    /// Waits for the uses that `awaits` accepts, and frees what is then unused.
    pub fn drain(&self, awaits: impl Fn(&Use) -> bool) {
        for submission in self.last_uses().iter() {
            if awaits(submission) {
                submission.finish();
            }
        }
        let _turn = self.freeing.lock();
        self.sweep();
    }

    fn last_uses(&self) -> LastUses {
        let mut last = LastUses::default();
        for entry in self.entries.lock().iter() {
            entry.uses.iter().for_each(|submission| last.add(submission));
        }
        last
    }

    /// Takes over the memory of a dropped buffer for one of `bytes`, if `accepts` each use of it that
    /// is pending. The block's first use has to be a write.
    pub fn reuse(self: &Arc<Self>, bytes: usize, accepts: impl Fn(&Use) -> bool) -> Option<Block> {
        let serves = |entry: &Entry| {
            entry.allocation().is_some_and(|allocation| allocation.serves(bytes))
                && entry.uses.iter().all(|earlier| earlier.is_finished() || accepts(earlier))
                && !entry.has_failed()
        };
        let mut entries = self.entries.lock();
        let index = entries.iter().rposition(serves)?;
        let address = entries[index].allocation()?.reuse();
        let entry = entries.remove(index);
        Some(Block { resource: Resource::reviving(entry, self), address })
    }
}
