//! A point in a stream that the host, or another stream, can wait for.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;

use crate::base::parallel;
use crate::plugin::RawEvent;
use crate::runtime::order::{Claim, Resource, Use, refuse_misuse};
use crate::{Device, Result, Stream};

/// The work that a stream had been given when [`Stream::record`] was called.
///
/// It is also a [`Future`] of that work's outcome, for any async runtime.
pub struct Event {
    raw: Arc<RawEvent>,
    /// Keeps the event for the streams that have yet to reach it.
    resource: Arc<Resource>,
    submission: Use,
    device: Device,
    /// Whom to wake, once a thread is waiting for the work.
    waker: Option<Arc<Mutex<Waker>>>,
}

impl Stream {
    /// An event that stands for the work enqueued so far.
    pub fn record(&self) -> Result<Event> {
        refuse_misuse()?;
        let device = &self.device().open;
        let raw = Arc::new(device.raw.create_event(true).map_err(|error| device.error(error))?);
        let resource = Resource::new(raw.clone(), &device.retired);
        let mut claims = [Claim::write(&resource)];
        let submitted = self.queue().submit(&mut claims, |stream| stream.record(&raw));
        let submission = self.sweep_on_error(submitted)?;
        self.sweep_on_error(self.queue().keep_fence(&submission))?;
        Ok(Event { raw, resource, submission, device: self.device().clone(), waker: None })
    }

    /// Makes later work on this stream wait for `event`. The host does not wait.
    pub fn wait(&self, event: &Event) -> Result<()> {
        self.device().check_owns(&event.device, || "the event".to_owned())?;
        self.submit(&mut [Claim::read(&event.resource)], |_| Ok(()))
    }
}

impl Event {
    /// Whether the work is done. Fails if the work did.
    pub fn is_done(&self) -> Result<bool> {
        refuse_misuse()?;
        let done = self.submission.poll();
        self.device.open.retired.sweep();
        self.submission.outcome().map(|()| done)
    }

    /// Blocks until the work is done.
    pub fn synchronize(&self) -> Result<()> {
        self.resource.wait_to_read()
    }

    /// Waits for both events, and gives the time between them on the device's clock.
    pub fn elapsed_since(&self, start: &Self) -> Result<Duration> {
        self.device.check_owns(&start.device, || "the event".to_owned())?;
        start.synchronize()?;
        self.synchronize()?;
        self.raw.elapsed_since(&start.raw).map_err(|error| self.device.open.error(error))
    }
}

impl Future for Event {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        // The waker is in place before the work is looked at, so its end cannot be missed.
        if let Some(waker) = &self.waker {
            waker.lock().clone_from(context.waker());
        }
        if self.is_done()? {
            return Poll::Ready(Ok(()));
        }
        if self.waker.is_none() {
            // A host callback would come after the stream's later work, and a failed stream skips it.
            let waker = Arc::new(Mutex::new(context.waker().clone()));
            let shared = waker.clone();
            let submission = self.submission.clone();
            let device = self.device.clone();
            parallel::detach("se-event", move || {
                submission.finish();
                // The task that is woken may expect its own handles to be the device's last.
                drop(submission);
                drop(device);
                let waker = shared.lock().clone();
                waker.wake();
            })?;
            self.waker = Some(waker);
        }
        Poll::Pending
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Event").field(&self.device.name()).finish()
    }
}
