//! Host code that runs in stream order.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use stream_executor_sdk as sdk;

use super::timeline::Timeline;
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
    match (in_callback(), crate::plugin::is_forked()) {
        (_, true) => Err(Error::Forked),
        (true, _) => Err(Error::InHostCallback),
        _ => Ok(()),
    }
}

type Function = Box<dyn FnOnce() + Send>;

pub(crate) struct Callback {
    function: Mutex<Option<Function>>,
    timeline: Arc<Timeline>,
    has_returned: AtomicBool,
}

impl Callback {
    pub(super) fn new(function: impl FnOnce() + Send + 'static, timeline: Arc<Timeline>) -> Self {
        Self {
            function: Mutex::new(Some(Box::new(function))),
            timeline,
            has_returned: AtomicBool::new(false),
        }
    }

    pub(super) fn has_returned(&self) -> bool {
        self.has_returned.load(Ordering::Acquire)
    }

    /// Takes the function away, unless it has started.
    pub(super) fn cancel(&self) -> Option<Function> {
        self.function.lock().take()
    }

    /// # Safety
    /// `this` points to a `Callback` that lives until it [has returned](Self::has_returned).
    pub(super) unsafe extern "C" fn run(this: *mut c_void) {
        // SAFETY: the caller's promise.
        let this = unsafe { &*this.cast::<Self>() };
        // A platform that runs work at once may be inside an outer callback.
        let outer = IN_CALLBACK.replace(true);
        let function = this.function.lock().take();
        let outcome = sdk::Error::catch(|| {
            function.into_iter().for_each(|function| function());
            Ok(())
        });
        IN_CALLBACK.set(outer);
        if let Err(sdk::Error::Panicked(message)) = outcome {
            this.timeline.fail(sdk::Error::Failed(format!("a host callback panicked: {message}")));
        }
        this.has_returned.store(true, Ordering::Release);
    }
}
