//! How far a stream has come, and the one way to put work on it.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use smallvec::SmallVec;
use stream_executor_sdk as sdk;

use super::member::Members;
use super::{Callback, Claim, Member, refuse_misuse, resource};
use crate::plugin::{RawEvent, RawStream};
use crate::{Error, Result};

/// Events are made with the stream and reused in turn, so that submitting never creates one.
const FENCES: usize = 8;

/// A member, and the last submission that depends on its collectives.
type Watched = (Arc<Member>, u64);

/// The progress of one stream. It outlives the stream while some resource remembers a use on it.
pub(super) struct Timeline {
    device: String,
    /// The number of the last submission. It goes up only after the work is enqueued.
    submitted: AtomicU64,
    /// Submissions up to this one no longer touch memory.
    finished: AtomicU64,
    /// Submissions up to this one are known to have given their results.
    succeeded: AtomicU64,
    failure: OnceLock<Arc<Error>>,
    watched: Mutex<SmallVec<[Watched; 4]>>,
    /// `None` once the stream is gone, and so is all its work.
    fences: Mutex<Option<Fences>>,
}

struct Fences {
    stream: Arc<RawStream>,
    /// Each event and the last submission ahead of it, the oldest first.
    marks: Vec<(Arc<RawEvent>, u64)>,
}

impl Timeline {
    /// Makes the stream stay failed, and gives the error to return.
    pub fn fail(&self, error: sdk::Error) -> Error {
        self.fail_with(Error::from_plugin(&self.device, error))
    }

    fn fail_with(&self, error: Error) -> Error {
        // The other replicas would wait for collectives that this stream will now skip.
        let watched = self.watched.lock().clone();
        let error = watched.iter().fold(error, |error, (member, _)| member.abort(error));
        self.failure.get_or_init(|| Arc::new(error.clone()));
        error
    }

    /// Numbers a submission that has been enqueued.
    fn number(&self, members: Members) -> u64 {
        if members.is_empty() {
            return self.submitted.fetch_add(1, SeqCst) + 1;
        }
        // No thread may see it finished before it sees what it depends on.
        let mut watched = self.watched.lock();
        let number = self.submitted.fetch_add(1, SeqCst) + 1;
        for member in members {
            watched.retain(|(known, _)| !Arc::ptr_eq(known, &member));
            watched.push((member, number));
        }
        number
    }

    fn health(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |cause| Err(Error::StreamFailed { cause: cause.clone() }))
    }

    /// Notes that the device has passed submission `number`. Fails if a collective did not succeed.
    fn advance(&self, number: u64) -> Result<()> {
        let watched = self.watched.lock().clone();
        let checked = watched.iter().try_for_each(|(member, _)| member.check());
        let checked = checked.map_err(|error| self.fail_with(error));
        if self.failure.get().is_none() {
            self.succeeded.fetch_max(number, SeqCst);
        }
        // ThreadSanitizer does not see `fetch_max`, and this is what orders a free after the work.
        _ = self.finished.fetch_update(SeqCst, SeqCst, |old| Some(old.max(number)));
        if !watched.is_empty() {
            self.watched.lock().retain(|(_, last)| *last > number);
        }
        checked
    }

    fn synchronize(&self, stream: &RawStream) -> Result<()> {
        let number = self.submitted.load(SeqCst);
        let outcome = stream.synchronize().map_err(|error| self.fail(error));
        outcome.and(self.advance(number))
    }

    /// The first event behind submission `number`, recorded now if there is none.
    fn fence<'a>(
        &self,
        fences: &'a mut Fences,
        number: u64,
    ) -> sdk::Result<&'a (Arc<RawEvent>, u64)> {
        let Fences { stream, marks } = fences;
        if marks[FENCES - 1].1 < number {
            let last = self.submitted.load(SeqCst);
            stream.record(&marks[0].0)?;
            marks[0].1 = last;
            marks.rotate_left(1);
        }
        Ok(&marks[marks.partition_point(|mark| mark.1 < number)])
    }
}

/// One submission on one stream.
#[derive(Clone)]
pub(crate) struct Use {
    timeline: Arc<Timeline>,
    number: u64,
}

impl Use {
    pub fn shares_stream(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.timeline, &other.timeline)
    }

    /// Whether it is already known to be over.
    pub fn is_finished(&self) -> bool {
        self.timeline.finished.load(SeqCst) >= self.number
    }

    /// Fails if the stream failed before this submission was seen to succeed.
    pub fn outcome(&self) -> Result<()> {
        if self.timeline.succeeded.load(SeqCst) >= self.number {
            Ok(())
        } else {
            self.timeline.health()
        }
    }

    /// Asks the device whether it is over.
    pub fn poll(&self) -> bool {
        let timeline = &self.timeline;
        if !self.is_finished()
            && let Some(fences) = &mut *timeline.fences.lock()
        {
            let fence = timeline.fence(fences, self.number);
            match fence.and_then(|(event, number)| Ok(event.is_done()?.then_some(*number))) {
                Ok(Some(number)) => drop(timeline.advance(number)),
                Ok(None) => {}
                Err(error) => drop(timeline.fail(error)),
            }
        }
        self.is_finished()
    }

    /// Blocks until it is over, whether it succeeds or not.
    pub fn finish(&self) {
        let timeline = &self.timeline;
        if self.is_finished() {
            return;
        }
        let (stream, fence) = match &mut *timeline.fences.lock() {
            Some(fences) => (fences.stream.clone(), timeline.fence(fences, self.number).cloned()),
            None => return,
        };
        match fence.and_then(|(event, number)| event.synchronize().map(|()| number)) {
            Ok(number) => drop(timeline.advance(number)),
            Err(error) => {
                timeline.fail(error);
                // Only this call promises that a failed stream has let go of its memory.
                _ = timeline.synchronize(&stream);
            }
        }
    }

    /// Adds the members whose collectives may yet spoil its result.
    pub(super) fn add_members(&self, members: &mut Members) {
        if !self.is_finished() {
            for (member, _) in self.timeline.watched.lock().iter() {
                if !members.iter().any(|known| Arc::ptr_eq(known, member)) {
                    members.push(member.clone());
                }
            }
        }
    }

    /// Makes later work on `queue` wait for it, on the device.
    pub(super) fn precede(&self, queue: &Queue) -> Result<()> {
        if Arc::ptr_eq(&self.timeline, &queue.timeline) || self.is_finished() {
            return Ok(());
        }
        let event = match &mut *self.timeline.fences.lock() {
            Some(fences) => self.timeline.fence(fences, self.number).map(|fence| fence.0.clone()),
            None => return Ok(()),
        };
        let event = event.map_err(|error| self.timeline.fail(error))?;
        queue.stream.wait(&event).map_err(|error| queue.timeline.fail(error))
    }
}

/// A stream and its timeline. Dropping it waits for its work.
pub(crate) struct Queue {
    stream: Arc<RawStream>,
    timeline: Arc<Timeline>,
    callbacks: Mutex<VecDeque<Arc<Callback>>>,
}

impl Queue {
    pub fn new(stream: RawStream) -> sdk::Result<Self> {
        let stream = Arc::new(stream);
        let device = &stream.device;
        let marks = (0..FENCES).map(|_| Ok((Arc::new(device.create_event(false)?), 0)));
        let fences = Fences { stream: stream.clone(), marks: marks.collect::<sdk::Result<_>>()? };
        let timeline = Arc::new(Timeline {
            device: device.name.clone(),
            submitted: AtomicU64::new(0),
            finished: AtomicU64::new(0),
            succeeded: AtomicU64::new(0),
            failure: OnceLock::new(),
            watched: Mutex::default(),
            fences: Mutex::new(Some(fences)),
        });
        Ok(Self { stream, timeline, callbacks: Mutex::default() })
    }

    pub fn raw(&self) -> &RawStream {
        &self.stream
    }

    pub fn has_failed(&self) -> bool {
        self.timeline.failure.get().is_some()
    }

    /// Orders the work that `enqueue` puts on the stream behind earlier uses of `claims`, and
    /// notes it as their latest use. It allocates nothing.
    pub fn submit(
        &self,
        claims: &mut [Claim],
        enqueue: impl FnOnce(&RawStream) -> sdk::Result<()>,
    ) -> Result<Use> {
        refuse_misuse()?;
        self.timeline.health()?;
        let mut held = resource::hold(claims);
        let members = held.precede(self)?;
        let outcome = enqueue(&self.stream);
        // Part of the work may be queued even after a failure, and must not be seen to succeed.
        let outcome = outcome.map_err(|error| {
            let error = Error::from_plugin(&self.timeline.device, error);
            self.timeline.fail_with(members.iter().fold(error, |error, member| member.abort(error)))
        });
        let this = Use { timeline: self.timeline.clone(), number: self.timeline.number(members) };
        held.note(&this);
        outcome.map(|()| this)
    }

    /// Enqueues a host function.
    pub fn call_host(&self, function: impl FnOnce() + Send + 'static) -> Result<()> {
        let callback = Arc::new(Callback::new(function, self.timeline.clone()));
        let data = Arc::as_ptr(&callback).cast_mut().cast();
        let enqueue = |stream: &RawStream| {
            let mut pending = self.callbacks.lock();
            while pending.pop_front_if(|earlier| earlier.has_returned()).is_some() {}
            pending.push_back(callback);
            drop(pending);
            // SAFETY: the list keeps the callback until it has returned, or the stream has ended.
            unsafe { stream.call_host(Callback::run, data) }
        };
        self.submit(&mut [], enqueue).map(drop)
    }

    /// Records an event behind `submission`, so that another stream can later wait for just that.
    pub fn mark(&self, submission: &Use) -> Result<()> {
        let mut fences = self.timeline.fences.lock();
        let Some(fences) = &mut *fences else { return Ok(()) };
        self.timeline.fence(fences, submission.number).map(drop).map_err(|e| self.timeline.fail(e))
    }

    pub fn synchronize(&self) -> Result<()> {
        refuse_misuse()?;
        let earlier = self.timeline.health();
        let outcome = self.timeline.synchronize(&self.stream);
        if self.has_failed() {
            // A failed stream skips its callbacks, and whoever waits on what they hold must see that.
            let skipped: Vec<_> =
                self.callbacks.lock().iter().filter_map(|callback| callback.cancel()).collect();
            drop(skipped);
        }
        earlier.and(outcome).and_then(|()| self.timeline.health())
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if crate::plugin::is_forked() {
            return;
        }
        if self.timeline.finished.load(SeqCst) < self.timeline.submitted.load(SeqCst) {
            // A failure stays on the timeline, for whoever reads what this stream wrote.
            _ = self.timeline.synchronize(&self.stream);
        }
        *self.timeline.fences.lock() = None;
    }
}
