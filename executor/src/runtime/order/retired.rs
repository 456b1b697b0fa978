//! The contents of dropped resources that queued work may still use.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::{Mutex, ReentrantMutex};

use super::{LastUses, Resource, Use, in_callback};
use crate::plugin::{RawEvent, is_forked};
use crate::runtime::allocator::{Allocation, Block};

/// The most entries whose freeing is postponed for a pending callback. Without a bound, a host that
/// always has one pending would never free anything.
const MAX_POSTPONED: usize = 256;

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
        self.uses.iter().any(Use::has_failed)
    }

    fn allocation(&self) -> Option<&Allocation> {
        self.contents.downcast_ref()
    }

    /// Has the entry's memory really freed, as it must be after a failed use. A vendor's wait can
    /// fail without having waited, while its free does wait for the device.
    pub fn keep_out_of_pool(&self) {
        if let Some(allocation) = self.allocation() {
            allocation.keep_out_of_pool();
        }
    }

    /// Whether dropping the contents may have the platform free memory or unload code.
    fn needs_real_free(&self) -> bool {
        match self.allocation() {
            Some(allocation) => self.has_failed() || !allocation.would_be_pooled(),
            None => !self.contents.is::<Arc<RawEvent>>() && !self.contents.is::<()>(),
        }
    }

    /// Drops the contents, whose uses have finished.
    pub fn free(self) {
        if self.has_failed() {
            self.keep_out_of_pool();
        }
    }
}

/// Counts as one of a device's pending host callbacks until it is dropped.
pub(super) struct PendingCallback(Arc<AtomicUsize>);

impl Drop for PendingCallback {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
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
    /// Whether the platform's free waits for all the device's streams, as a GPU's does.
    free_waits_for_device: bool,
    pending_callbacks: Arc<AtomicUsize>,
}

impl Retired {
    pub fn new(free_waits_for_device: bool) -> Self {
        Self { free_waits_for_device, ..Self::default() }
    }

    pub(super) fn count_callback(&self) -> PendingCallback {
        self.pending_callbacks.fetch_add(1, Ordering::SeqCst);
        PendingCallback(self.pending_callbacks.clone())
    }

    /// Whether freeing memory now would wait for a host callback, which may be waiting for the host.
    pub fn free_may_block(&self) -> bool {
        self.free_waits_for_device && self.pending_callbacks.load(Ordering::SeqCst) > 0
    }

    /// Whether a finished entry has to stay until the pending callbacks have returned.
    pub(super) fn postpones(&self, entry: &Entry) -> bool {
        self.free_may_block() && entry.needs_real_free()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.lock().is_empty()
    }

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
        if is_forked() {
            return;
        }
        self.free_finished(MAX_POSTPONED);
    }

    /// Like [`Self::sweep`], even if freeing waits for a host callback.
    pub fn sweep_all(&self) {
        let _turn = self.freeing.lock();
        self.free_finished(0);
    }

    /// Frees the finished entries. Those that are postponed stay, if they are at most `max_postponed`.
    fn free_finished(&self, max_postponed: usize) {
        if in_callback() {
            return;
        }
        // Nothing is dropped under a list's lock, because it may hold resources itself.
        let deferred = std::mem::take(&mut *self.deferred.lock());
        drop(deferred);
        let Some(_turn) = self.freeing.try_lock() else { return };
        let finished: Vec<_> =
            self.entries.lock().extract_if(.., |entry| entry.is_finished()).collect();
        let mut count = finished.len();
        let mut postponed = Vec::new();
        // Each entry is judged after the one before is freed, which may have filled the pool.
        for entry in finished {
            if self.postpones(&entry) {
                postponed.push(entry);
            } else {
                entry.free();
            }
        }
        if postponed.len() > max_postponed {
            postponed.into_iter().for_each(Entry::free);
        } else if !postponed.is_empty() {
            count -= postponed.len();
            self.entries.lock().append(&mut postponed);
        }
        self.freed.fetch_add(count, Ordering::Relaxed);
    }

    /// Frees what the device is done with.
    pub fn poll(&self) {
        for submission in self.last_uses(|_| true).iter() {
            submission.poll();
        }
        self.sweep();
    }

    /// Waits for the uses that `awaits` accepts, and frees all that is then unused.
    pub fn drain(&self, awaits: impl Fn(&Use) -> bool) {
        self.last_uses(awaits).iter().for_each(Use::finish);
        self.sweep_all();
    }

    /// Of the uses that `accepts`, the last on each stream.
    fn last_uses(&self, accepts: impl Fn(&Use) -> bool) -> LastUses {
        let mut last = LastUses::default();
        for entry in self.entries.lock().iter() {
            for submission in entry.uses.iter().filter(|submission| accepts(submission)) {
                last.add(submission);
            }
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
