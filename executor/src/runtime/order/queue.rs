//! The one way to put work on a stream.

use std::sync::Arc;

use parking_lot::Mutex;
use stream_executor_sdk as sdk;

use super::callback::{Callback, Task};
use super::claim::{Claims, Conflicts};
use super::dependency::Dependency;
use super::timeline::Timeline;
use super::{Claim, HostFunction, Retired, Use, refuse_misuse};
use crate::Result;
use crate::plugin::{RawStream, is_forked};

/// A stream and its timeline. Dropping it waits for its work.
pub(crate) struct Queue {
    stream: Arc<RawStream>,
    timeline: Arc<Timeline>,
    /// Held during a submission, so that submissions are enqueued in the order of their numbers.
    submitting: Mutex<()>,
}

/// Tells the threads that wait for a submission to be enqueued, however enqueueing it ends.
struct Enqueueing<'a>(&'a Use);

impl Drop for Enqueueing<'_> {
    fn drop(&mut self) {
        self.0.timeline.note_enqueued(self.0.number);
    }
}

impl Queue {
    pub fn new(stream: RawStream, retired: &Arc<Retired>) -> sdk::Result<Self> {
        let stream = Arc::new(stream);
        let timeline = Arc::new(Timeline::new(&stream, retired)?);
        Ok(Self { stream, timeline, submitting: Mutex::default() })
    }

    pub fn raw(&self) -> &RawStream {
        &self.stream
    }

    pub fn has_failed(&self) -> bool {
        self.timeline.health().is_err()
    }

    /// Whether `submission` is one of this stream's.
    pub fn owns(&self, submission: &Use) -> bool {
        Arc::ptr_eq(&self.timeline, &submission.timeline)
    }

    /// Orders the work that `enqueue` puts on the stream after earlier uses of `claims`, and
    /// notes it as their latest use. It allocates nothing, but for an event when more blocking
    /// work is pending than ever before.
    pub fn submit(
        &self,
        claims: &mut [Claim],
        enqueue: impl FnOnce(&RawStream) -> sdk::Result<()>,
    ) -> Result<Use> {
        self.submit_with(claims, |_| enqueue(&self.stream).map_err(|e| self.timeline.error(e)))
    }

    /// Like [`Self::submit`], for a call of `function` between the work of `before` and `after`.
    pub fn submit_callback(
        &self,
        claims: &mut [Claim],
        before: impl FnOnce(&RawStream) -> sdk::Result<()>,
        function: HostFunction,
        after: impl FnOnce(&RawStream) -> sdk::Result<()>,
    ) -> Result<Use> {
        // A function that is refused is dropped here, after the queue's lock has been released.
        let mut function = Some(function);
        self.submit_with(claims, |submission| {
            self.timeline.note_blocking(submission.number)?;
            let enqueued = before(&self.stream).and_then(|()| {
                if let Some(function) = function.take() {
                    let pending = self.timeline.count_callback();
                    self.call_host(Task { function, submission: submission.clone(), pending })?;
                }
                after(&self.stream)
            });
            enqueued.map_err(|error| self.timeline.error(error))
        })
    }

    fn call_host(&self, task: Task) -> sdk::Result<()> {
        let callback = self.timeline.callbacks.lock().push(task);
        let data = Arc::as_ptr(&callback).cast_mut().cast();
        // SAFETY: the timeline keeps the callback, and this queue keeps the timeline until the
        // stream's work has finished.
        let outcome = unsafe { self.stream.call_host(Callback::run, data) };
        if outcome.is_err()
            && let Some(task) = callback.cancel()
        {
            self.timeline.drop_later(task);
        }
        outcome
    }

    fn submit_with(
        &self,
        claims: &mut [Claim],
        enqueue: impl FnOnce(&Use) -> Result<()>,
    ) -> Result<Use> {
        refuse_misuse()?;
        let _turn = self.submitting.lock();
        self.timeline.health()?;
        let number = self.timeline.enqueued() + 1;
        let submission = Use { timeline: self.timeline.clone(), number };
        let claims = Claims::new(claims);
        let conflicts = claims.note(&submission)?;

        // The resources now name this submission, so any failure has to fail the stream. Part of
        // the work may be queued even then, and must not be seen to succeed.
        let enqueueing = Enqueueing(&submission);
        self.order(&submission, &claims, &conflicts)
            .and_then(|()| enqueue(&submission))
            .map_err(|error| self.timeline.fail(error))?;
        drop(enqueueing);
        Ok(submission)
    }

    /// Puts ahead of `submission` the fence that it needs, and its waits for other streams.
    fn order(&self, submission: &Use, claims: &Claims<'_>, conflicts: &Conflicts) -> Result<()> {
        for member in claims.members() {
            self.timeline.depend_on(&Dependency::Collectives(member.clone()), submission.number);
            self.timeline.note_blocking(submission.number)?;
        }
        if conflicts.all.is_empty() {
            return Ok(());
        }
        for earlier in conflicts.all.iter() {
            let Some(fence) = earlier.fence()? else { continue };
            // The fence may also cover work after `earlier`, so the whole stream counts.
            if earlier.timeline.may_block() {
                self.timeline.note_blocking(submission.number)?;
            }
            self.stream.wait(&fence.event).map_err(|error| self.timeline.error(error))?;
        }
        claims.forget(&conflicts.all);
        conflicts.inputs.iter().try_for_each(|input| submission.depend_on(input))
    }

    /// Records a fence after `submission`, so that another stream can soon wait for just that.
    pub fn record_fence(&self, submission: &Use) -> Result<()> {
        submission.fence().map(drop)
    }

    /// Like [`Self::record_fence`], but the fence stays however much work follows it.
    pub fn keep_fence(&self, submission: &Use) -> Result<()> {
        self.timeline.keep_fence(submission.number)
    }

    pub fn synchronize(&self) -> Result<()> {
        refuse_misuse()?;
        let earlier = self.timeline.health();
        let outcome = self.timeline.synchronize(&self.stream);
        if self.has_failed() {
            self.timeline.cancel_callbacks();
        }
        earlier.and(outcome).and_then(|()| self.timeline.health())
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if is_forked() {
            return;
        }
        if !self.timeline.is_idle() {
            // A failure stays on the timeline, for whoever reads what this stream wrote.
            _ = self.timeline.synchronize(&self.stream);
        }
        self.timeline.close();
    }
}
