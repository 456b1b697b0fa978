//! What the executor has to do with the interpreter: the GIL, exceptions, logs and Ctrl-C.
//!
//! The executor is never called with the GIL held. Any of its calls may release a framework's array,
//! which takes the GIL, while another thread waits for that call to end.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::prelude::*;
use stream_executor::{Error, Result};
use stream_executor_onnxruntime::dispatch_to;
use tracing::{Dispatch, Level};

struct LogLine {
    /// A level of Python's `logging`.
    level: u8,
    text: String,
}

/// The lines that wait for a thread which holds the GIL. The executor's own threads never take it.
static PENDING_LINES: Mutex<Vec<LogLine>> = Mutex::new(Vec::new());

static DISPATCH: LazyLock<Dispatch> = LazyLock::new(|| {
    let sink = |level, text: &str| {
        let level = match level {
            Level::ERROR => 40,
            Level::WARN => 30,
            Level::INFO => 20,
            Level::DEBUG | Level::TRACE => 10,
        };
        PENDING_LINES.lock().push(LogLine { level, text: text.to_owned() });
    };
    dispatch_to(Arc::new(sink), Level::DEBUG)
});

fn flush_log(py: Python<'_>) -> PyResult<()> {
    let lines = std::mem::take(&mut *PENDING_LINES.lock());
    for LogLine { level, text } in lines {
        let logger = py.import("logging")?.call_method1("getLogger", ("stream_executor",))?;
        logger.call_method1("log", (level, "%s", text))?;
    }
    Ok(())
}

/// The exception of the class that has the error's code.
pub fn exception(py: Python<'_>, error: &Error) -> PyErr {
    let errors = py.import("stream_executor.errors");
    let made =
        errors.and_then(|it| it.call_method1("_from_code", (error.code(), error.to_string())));
    made.map_or_else(|failure| failure, PyErr::from_value)
}

/// Why a call that an [`Interrupt`] watches has failed.
pub enum Failure {
    Executor(Error),
    /// A signal's handler has raised this exception.
    Raised(PyErr),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Executor(error)
    }
}

/// Calls the executor without the GIL, and then logs what that has logged.
pub fn detached<T: Send>(py: Python<'_>, body: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    interruptible(py, || Ok(body()?))
}

/// Like [`detached`], for a body that a signal's handler may stop.
pub fn interruptible<T: Send>(
    py: Python<'_>,
    body: impl FnOnce() -> Result<T, Failure> + Send,
) -> PyResult<T> {
    let outcome = py.detach(|| tracing::dispatcher::with_default(&DISPATCH, body));
    flush_log(py)?;
    outcome.map_err(|failure| match failure {
        Failure::Executor(error) => exception(py, &error),
        Failure::Raised(raised) => raised,
    })
}

/// An object of the executor's, which is dropped without the GIL.
pub struct DropDetached<T: Send>(ManuallyDrop<T>);

impl<T: Send> DropDetached<T> {
    pub fn new(object: T) -> Self {
        Self(ManuallyDrop::new(object))
    }
}

impl<T: Send> Deref for DropDetached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Send> Drop for DropDetached<T> {
    fn drop(&mut self) {
        let object = &mut self.0;
        // An interpreter that is shutting down cannot be attached to. The object is then leaked, since
        // dropping it could release arrays of that interpreter.
        // SAFETY: the object is not used again.
        Python::try_attach(|py| py.detach(|| unsafe { ManuallyDrop::drop(object) }));
    }
}

/// Lets a signal's handler stop an initialize by raising an exception, as Ctrl-C's does.
#[derive(Default)]
pub struct Interrupt {
    raised: Mutex<Option<PyErr>>,
}

thread_local! {
    /// When this thread next looks for signals, if Python has called it and it is being watched.
    static NEXT_CHECK: Cell<Option<Instant>> = const { Cell::new(None) };
}

impl Interrupt {
    /// Taking the GIL may wait for another thread's turn, so it is done no more often than this.
    const PERIOD: Duration = Duration::from_millis(50);

    /// Whether a handler has raised an exception. Only the thread that Python has called runs handlers.
    pub fn is_raised(&self) -> bool {
        if NEXT_CHECK.get().is_some_and(|time| time <= Instant::now()) {
            if let Some(Err(raised)) = Python::try_attach(|py| py.check_signals()) {
                *self.raised.lock() = Some(raised);
            }
            NEXT_CHECK.set(Some(Instant::now() + Self::PERIOD));
        }
        self.raised.lock().is_some()
    }

    /// Refuses a call from a signal's handler, which would wait for the call that it has interrupted.
    pub fn refuse_handler() -> Result<()> {
        match NEXT_CHECK.get() {
            Some(_) => Err(Error::argument(
                "a signal's handler",
                "cannot run a model while one initializes",
            )),
            None => Ok(()),
        }
    }

    /// Runs `body`, during which this thread looks for signals. An exception of theirs comes first.
    pub fn watch<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T, Failure> {
        struct Unwatch;
        impl Drop for Unwatch {
            fn drop(&mut self) {
                NEXT_CHECK.set(None);
            }
        }

        NEXT_CHECK.set(Some(Instant::now()));
        let _unwatch = Unwatch;
        let outcome = body();
        match self.raised.lock().take() {
            Some(raised) => Err(Failure::Raised(raised)),
            None => Ok(outcome?),
        }
    }
}
