//! Sends `tracing` events to a host's own logger.

use std::io::{self, Write};
use std::sync::Arc;

use parking_lot::RwLock;
use stream_executor::Result;
use stream_executor_sdk::ffi::c_string;
use tracing::{Dispatch, Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;

use crate::api::{self, Handle, Status, api};

/// Takes the text of each event. The Python package has one too.
pub type LogSink = Arc<dyn Fn(Level, &str) + Send + Sync>;

/// A subscriber that gives `sink` the events of `max_level` and those that matter more.
pub fn dispatch_to(sink: LogSink, max_level: Level) -> Dispatch {
    let format = tracing_subscriber::fmt().with_target(false).with_level(false).without_time();
    format.with_max_level(max_level).with_writer(Writer { sink, level: Level::INFO }).into()
}

/// The subscriber writes each event with one call.
struct Writer {
    sink: LogSink,
    level: Level,
}

impl Write for Writer {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        (self.sink)(self.level, String::from_utf8_lossy(line).trim());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl MakeWriter<'_> for Writer {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        Self { sink: self.sink.clone(), level: self.level }
    }

    fn make_writer_for(&self, metadata: &Metadata<'_>) -> Self {
        Self { level: *metadata.level(), ..self.make_writer() }
    }
}

/// An `OrtLogger`.
struct Logger(Handle);

// SAFETY: any thread may log.
unsafe impl Send for Logger {}
// SAFETY: any thread may log.
unsafe impl Sync for Logger {}

impl Logger {
    fn write(&self, level: Level, text: &str) {
        let severity = match level {
            Level::ERROR => api::ORT_LOGGING_LEVEL_ERROR,
            Level::WARN => api::ORT_LOGGING_LEVEL_WARNING,
            Level::INFO => api::ORT_LOGGING_LEVEL_INFO,
            Level::DEBUG | Level::TRACE => api::ORT_LOGGING_LEVEL_VERBOSE,
        };
        let text = c_string(text);
        let place = c"stream-executor".as_ptr();
        // SAFETY: the logger is alive, and the strings outlive the call. A line that cannot be
        // written costs only that line.
        _ = unsafe {
            api::check(api().Logger_LogMessage(
                self.0,
                severity,
                text.as_ptr(),
                place,
                0,
                c"".as_ptr(),
            ))
        };
    }
}

/// Where the events of one factory or one session go.
#[derive(Clone)]
pub(crate) struct Log {
    dispatch: Dispatch,
    /// `None` once it is closed. A thread of ours may outlive ONNX Runtime's logger.
    logger: Arc<RwLock<Option<Logger>>>,
}

impl Log {
    /// # Safety
    /// `logger` is an `OrtLogger` that lives until [`Self::close`] is called.
    pub unsafe fn new(logger: Handle) -> Result<Self> {
        // SAFETY: the logger is alive.
        let severity =
            unsafe { api::get(|out| api().Logger_GetLoggingSeverityLevel(logger, out)) }?;
        let max_level = match severity {
            api::ORT_LOGGING_LEVEL_VERBOSE => Level::DEBUG,
            api::ORT_LOGGING_LEVEL_INFO => Level::INFO,
            _ => Level::WARN,
        };
        let logger = Arc::new(RwLock::new(Some(Logger(logger))));
        let shared = logger.clone();
        let sink = move |level, text: &str| {
            if let Some(logger) = &*shared.read() {
                logger.write(level, text);
            }
        };
        Ok(Self { dispatch: dispatch_to(Arc::new(sink), max_level), logger })
    }

    pub fn close(&self) {
        *self.logger.write() = None;
    }

    /// Runs `body` with its events sent here.
    pub fn scope<T>(&self, body: impl FnOnce() -> T) -> T {
        tracing::dispatcher::with_default(&self.dispatch, body)
    }

    /// Runs the body of a callback that returns a status, with its events sent here.
    pub fn callback(&self, body: impl FnOnce() -> Result<()>) -> Status {
        api::to_status(|| self.scope(body))
    }
}
