//! How far a stream has come, and how the host waits for one of its submissions.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::{Condvar, Mutex};
use smallvec::SmallVec;
use stream_executor_sdk as sdk;

use super::Retired;
use super::callback::Callbacks;
use super::dependency::{CallbackFailure, Dependencies, Dependency};
use super::fences::{Fence, Fences};
use super::retired::PendingCallback;
use crate::plugin::RawStream;
use crate::{Error, Result};

/// How long a fence stays where it was recorded.
#[derive(Clone, Copy, PartialEq, Eq)]
enum FenceLifetime {
    /// Until its event is needed for a later fence.
    UntilNeeded,
    /// Until the device has passed it.
    UntilPassed,
}

/// The progress of one stream. It outlives the stream while some resource remembers a use on it.
///
/// No plugin is called while one of its locks is held.
pub(super) struct Timeline {
    device: String,
    /// Submissions up to this one have been handed to the platform.
    enqueued: AtomicU64,
    /// Submissions up to this one no longer touch memory.
    finished: AtomicU64,
    /// Submissions up to this one are known to have given their results.
    succeeded: AtomicU64,
    /// No submission before this one has blocking work that is still pending.
    first_blocking: AtomicU64,
    /// The last submission with blocking work.
    last_blocking: AtomicU64,
    failure: OnceLock<Arc<Error>>,
    callback_failure: Arc<OnceLock<CallbackFailure>>,
    dependencies: Mutex<Dependencies>,
    pub callbacks: Mutex<Callbacks>,
    /// `None` once the stream is gone, and so is all its work.
    fences: Mutex<Option<Fences>>,
    /// Is notified, under the lock of `fences`, when `enqueued` goes up.
    has_enqueued: Condvar,
    retired: Weak<Retired>,
}

impl Timeline {
    pub fn new(stream: &Arc<RawStream>, retired: &Arc<Retired>) -> sdk::Result<Self> {
        Ok(Self {
            device: stream.device.name.clone(),
            enqueued: AtomicU64::new(0),
            finished: AtomicU64::new(0),
            succeeded: AtomicU64::new(0),
            first_blocking: AtomicU64::new(0),
            last_blocking: AtomicU64::new(0),
            failure: OnceLock::new(),
            callback_failure: Arc::default(),
            dependencies: Mutex::default(),
            callbacks: Mutex::default(),
            fences: Mutex::new(Some(Fences::new(stream.clone())?)),
            has_enqueued: Condvar::new(),
            retired: Arc::downgrade(retired),
        })
    }

    /// Lets go of the stream, once all its work has finished.
    pub fn close(&self) {
        let fences = self.fences.lock().take();
        self.cancel_callbacks();
        drop(fences);
    }

    pub fn enqueued(&self) -> u64 {
        self.enqueued.load(SeqCst)
    }

    pub fn is_idle(&self) -> bool {
        self.finished.load(SeqCst) >= self.enqueued()
    }

    /// Whether blocking work may be pending.
    pub fn may_block(&self) -> bool {
        self.last_blocking.load(SeqCst) > self.finished.load(SeqCst)
    }

    pub fn note_enqueued(&self, number: u64) {
        let _fences = self.fences.lock();
        self.enqueued.store(number, SeqCst);
        self.has_enqueued.notify_all();
    }

    /// Prepares for the blocking work of the submission `number`, which is about to be enqueued.
    pub fn note_blocking(&self, number: u64) -> Result<()> {
        if !self.may_block() {
            self.first_blocking.store(number, SeqCst);
        }
        self.last_blocking.store(number, SeqCst);
        self.keep_fence(number - 1)
    }

    /// Makes the newest submission, `number`, fail if `dependency` does.
    pub fn depend_on(&self, dependency: &Dependency, number: u64) {
        self.dependencies.lock().add(dependency, number);
    }

    /// What the plugin reported about this stream's device.
    pub fn error(&self, error: sdk::Error) -> Error {
        Error::from_plugin(&self.device, error)
    }

    pub fn health(&self) -> Result<()> {
        match self.failure.get() {
            Some(cause) => Err(Error::StreamFailed { cause: cause.clone() }),
            None => Ok(()),
        }
    }

    /// Makes the stream stay failed, and gives the error to return.
    pub fn fail(&self, error: Error) -> Error {
        let is_device_lost = error.is_device_lost();
        // The other replicas would wait for collectives that this stream will now skip.
        let dependencies = self.dependencies.lock().clone();
        let error = dependencies.abort_groups(error);
        // Host ops are skipped from here on, which other streams have to learn of first.
        let number = self.succeeded.load(SeqCst) + 1;
        self.callback_failure.get_or_init(|| CallbackFailure { number, error: error.clone() });
        self.failure.get_or_init(|| Arc::new(error.clone()));
        if is_device_lost {
            self.cancel_callbacks();
        }
        error
    }

    /// Fails the stream because the platform says that queued work failed. It skips the rest.
    fn fail_on_device(&self, error: sdk::Error) -> Error {
        let error = self.fail(self.error(error));
        self.cancel_callbacks();
        error
    }

    pub fn note_failed_callback(&self, number: u64, error: Error) {
        self.callback_failure.get_or_init(|| CallbackFailure { number, error: error.clone() });
        self.fail(error);
    }

    /// Has the callbacks that have not started dropped at the next sweep. A skipped one may hold its
    /// own stream, or a channel that the host waits on.
    pub fn cancel_callbacks(&self) {
        let tasks = self.callbacks.lock().cancel();
        if !tasks.is_empty() {
            self.drop_later(tasks);
        }
    }

    /// Counts a host callback as pending on the device, until the result is dropped.
    pub fn count_callback(&self) -> Option<PendingCallback> {
        self.retired.upgrade().map(|retired| retired.count_callback())
    }

    /// Drops `value` at the next sweep, where the host's destructors find no lock held.
    pub fn drop_later(&self, value: impl Send + 'static) {
        if let Some(retired) = self.retired.upgrade() {
            retired.defer(value);
        }
    }

    /// Notes that the device has passed the submission `number`. Fails if a dependency has.
    fn advance(&self, number: u64) -> Result<()> {
        let dependencies = self.dependencies.lock().clone();
        let checked = dependencies.check().map_err(|error| self.fail(error));
        if self.failure.get().is_none() {
            self.succeeded.fetch_max(number, SeqCst);
        }
        // ThreadSanitizer does not see `fetch_max`, and this is what orders a free after the work.
        _ = self.finished.fetch_update(SeqCst, SeqCst, |old| Some(old.max(number)));
        self.dependencies.lock().pass(number);
        if let Some(fences) = &mut *self.fences.lock() {
            fences.pass(number);
        }
        checked
    }

    /// Blocks until all the work enqueued so far has let go of its memory, even if it fails.
    pub fn synchronize(&self, stream: &RawStream) -> Result<()> {
        let number = self.enqueued();
        let outcome = stream.synchronize().map_err(|error| self.fail_on_device(error));
        outcome.and(self.advance(number))
    }

    fn stream(&self) -> Option<Arc<RawStream>> {
        self.fences.lock().as_ref().map(|fences| fences.stream.clone())
    }

    /// Asks the device about the oldest fence, and says whether it has passed that.
    fn poll_oldest_fence(&self) -> Result<bool> {
        let oldest = self.fences.lock().as_ref().and_then(|fences| fences.oldest().cloned());
        let Some(Fence { event, number, .. }) = oldest else { return Ok(false) };
        let is_done = event.is_done().map_err(|error| self.fail_on_device(error))?;
        if is_done {
            // A failure stays on the timeline.
            _ = self.advance(number);
        }
        Ok(is_done)
    }

    /// Records a fence after all that has been enqueued.
    fn record_fence(&self) -> Result<()> {
        let Some(stream) = self.stream() else { return Ok(()) };
        let take_event = || self.fences.lock().as_mut().and_then(Fences::take_event);
        let mut event = take_event();
        if event.is_none() && self.poll_oldest_fence()? {
            event = take_event();
        }
        let fail = |error| self.fail(self.error(error));
        let event = match event {
            Some(event) => event,
            None => Arc::new(stream.device.create_event(false).map_err(fail)?),
        };
        let number = self.enqueued();
        stream.record(&event).map_err(fail)?;
        if let Some(fences) = &mut *self.fences.lock() {
            fences.add(event, number);
        }
        Ok(())
    }

    /// The first fence after the submission `number`, which is recorded now if there is none. A
    /// submission that is known to have finished has none.
    fn find_fence(&self, number: u64, lifetime: FenceLifetime) -> Result<Option<Fence>> {
        loop {
            let mut guard = self.fences.lock();
            // Another thread may have claimed its resources, and still be enqueueing it.
            self.has_enqueued.wait_while(&mut guard, |_| self.enqueued() < number);
            let Some(fences) = &mut *guard else { return Ok(None) };
            if self.finished.load(SeqCst) >= number {
                return Ok(None);
            }
            if let Some(fence) = fences.first_after(number) {
                fence.is_kept |= lifetime == FenceLifetime::UntilPassed;
                return Ok(Some(fence.clone()));
            }
            drop(guard);
            self.record_fence()?;
        }
    }

    /// Keeps a fence right after the newest submission, `number`, until the device has passed it.
    pub fn keep_fence(&self, number: u64) -> Result<()> {
        self.find_fence(number, FenceLifetime::UntilPassed).map(drop)
    }
}

/// One submission on one stream.
#[derive(Clone)]
pub(crate) struct Use {
    pub(super) timeline: Arc<Timeline>,
    pub(super) number: u64,
}

impl Use {
    pub(super) fn shares_stream(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.timeline, &other.timeline)
    }

    /// Whether it is already known to be over.
    pub fn is_finished(&self) -> bool {
        self.timeline.finished.load(SeqCst) >= self.number
    }

    /// Whether waiting for it may be waiting for blocking work.
    pub fn may_block(&self) -> bool {
        let timeline = &self.timeline;
        !self.is_finished()
            && timeline.may_block()
            && timeline.first_blocking.load(SeqCst) <= self.number
    }

    /// Fails if the stream failed before this submission was seen to succeed.
    pub fn outcome(&self) -> Result<()> {
        if self.timeline.succeeded.load(SeqCst) >= self.number {
            return Ok(());
        }
        self.timeline.health()
    }

    /// Whether [`Self::outcome`] is an error.
    pub fn has_failed(&self) -> bool {
        self.timeline.failure.get().is_some() && self.outcome().is_err()
    }

    /// The fence to wait for, unless it is known to be over.
    pub(super) fn fence(&self) -> Result<Option<Fence>> {
        self.timeline.find_fence(self.number, FenceLifetime::UntilNeeded)
    }

    /// Asks the device whether it is over. A failure stays on the timeline.
    pub fn poll(&self) -> bool {
        let is_enqueued = self.timeline.enqueued() >= self.number;
        if is_enqueued && !self.is_finished() && self.fence().is_ok() {
            while !self.is_finished() && matches!(self.timeline.poll_oldest_fence(), Ok(true)) {}
        }
        self.is_finished()
    }

    /// Blocks until it is over. A failure stays on the timeline.
    pub fn finish(&self) {
        if self.is_finished() || self.wait_for_fence().is_ok() {
            return;
        }
        // Only this call promises that a failed stream has let go of its memory.
        if let Some(stream) = self.timeline.stream() {
            _ = self.timeline.synchronize(&stream);
        }
    }

    fn wait_for_fence(&self) -> Result<()> {
        if let Some(fence) = self.fence()? {
            fence.event.synchronize().map_err(|error| self.timeline.fail_on_device(error))?;
            _ = self.timeline.advance(fence.number);
        }
        Ok(())
    }

    /// Makes this, the newest submission of its stream, fail with whatever spoils the result of
    /// `input`, which it reads. Fails if `input` is already known to have failed.
    pub(super) fn depend_on(&self, input: &Self) -> Result<()> {
        let source = &input.timeline;
        if !input.is_finished() {
            let inherited = source.dependencies.lock().clone();
            for dependency in inherited.iter() {
                self.timeline.depend_on(dependency, self.number);
            }
        }
        if input.may_block() {
            let failure = source.callback_failure.clone();
            let callbacks = Dependency::Callbacks { failure, number: input.number };
            self.timeline.depend_on(&callbacks, self.number);
        }
        input.outcome()
    }
}

/// Of some uses, the last on each stream. Once that is over, so are the others.
#[derive(Clone, Default)]
pub(crate) struct LastUses(SmallVec<[Use; 8]>);

impl LastUses {
    pub fn iter(&self) -> impl Iterator<Item = &Use> {
        self.0.iter()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn add(&mut self, new: &Use) {
        match self.0.iter_mut().find(|known| known.shares_stream(new)) {
            Some(known) => known.number = known.number.max(new.number),
            None => self.0.push(new.clone()),
        }
    }

    /// Whether `other` is over once these are.
    pub(super) fn covers(&self, other: &Use) -> bool {
        self.iter().any(|known| known.shares_stream(other) && known.number >= other.number)
    }

    pub(super) fn retain(&mut self, keeps: impl Fn(&Use) -> bool) {
        self.0.retain(|known| keeps(known));
    }
}
