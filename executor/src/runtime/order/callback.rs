//! Host code that runs in stream order.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use stream_executor_sdk as sdk;

use super::Use;
use super::retired::PendingCallback;
use crate::plugin::is_forked;
use crate::{Error, Result};

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is running a host callback. Its stream is stalled meanwhile, so waiting for
/// a device would hang, and the vendors forbid any call.
pub(crate) fn in_callback() -> bool {
    IN_CALLBACK.get()
}

/// Fails where no device may be used: in a host callback, and after a `fork`.
pub(crate) fn refuse_misuse() -> Result<()> {
    if is_forked() {
        return Err(Error::Forked);
    }
    if in_callback() {
        return Err(Error::InHostCallback);
    }
    Ok(())
}

/// What a host callback calls.
pub(crate) enum HostFunction {
    Once(Box<dyn FnOnce() + Send>),
    /// A function that many submissions share. Its error fails the stream, and it is skipped on a
    /// stream that has failed.
    Shared(Arc<dyn Fn() -> Result<()> + Send + Sync>),
}

/// A function that has been enqueued, and has not started.
pub(super) struct Task {
    pub function: HostFunction,
    pub submission: Use,
    pub pending: Option<PendingCallback>,
}

impl Task {
    fn run(self) {
        let Self { function, submission, pending: _pending } = self;
        let caught = sdk::Error::catch(|| {
            Ok(match function {
                HostFunction::Once(function) => {
                    function();
                    Ok(())
                }
                HostFunction::Shared(_) if submission.outcome().is_err() => Ok(()),
                HostFunction::Shared(function) => function(),
            })
        });
        let timeline = &submission.timeline;
        let outcome = caught.unwrap_or_else(|panic| {
            let message = match panic {
                sdk::Error::Panicked(message) => message,
                other => other.to_string(),
            };
            Err(timeline.error(sdk::Error::Failed(format!("a host callback panicked: {message}"))))
        });
        if let Err(error) = outcome {
            timeline.note_failed_callback(submission.number, error);
        }
    }
}

/// What a platform's host call points to.
#[derive(Default)]
pub(super) struct Callback {
    task: Mutex<Option<Task>>,
    has_returned: AtomicBool,
}

impl Callback {
    /// Takes the task away, unless it has started.
    pub fn cancel(&self) -> Option<Task> {
        self.task.lock().take()
    }

    /// # Safety
    /// `this` points to a `Callback` that lives until this has set its `has_returned`.
    pub unsafe extern "C" fn run(this: *mut c_void) {
        // SAFETY: the callback lives until the store below, which is its last use here.
        let this = unsafe { &*this.cast::<Self>() };
        // A platform that runs work at once may be inside an outer callback.
        let outer = IN_CALLBACK.replace(true);
        if let Some(task) = this.cancel() {
            task.run();
        }
        IN_CALLBACK.set(outer);
        this.has_returned.store(true, Ordering::Release);
    }
}

/// The callbacks of one stream, the oldest first. They are reused, and freed only with the list.
#[derive(Default)]
pub(super) struct Callbacks(VecDeque<Arc<Callback>>);

impl Callbacks {
    /// A callback that will run `task`.
    pub fn push(&mut self, task: Task) -> Arc<Callback> {
        let returned = self.0.pop_front_if(|oldest| oldest.has_returned.load(Ordering::Acquire));
        let callback = returned.unwrap_or_default();
        callback.has_returned.store(false, Ordering::Relaxed);
        *callback.task.lock() = Some(task);
        self.0.push_back(callback.clone());
        callback
    }

    /// Takes away the tasks that have not started.
    pub fn cancel(&self) -> Vec<Task> {
        self.0.iter().filter_map(|callback| callback.cancel()).collect()
    }
}
