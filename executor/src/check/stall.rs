//! Stalls a stream in a host callback, so that work which fails to wait for it has time to overtake.
//!
//! A stall always times out, because on a correct platform the host may be waiting for the stalled
//! stream. No other callback is used to end it, because CUDA runs the callbacks of all streams on
//! one thread.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use crate::{Result, Stream};

/// A host callback that returns when this is dropped, or after a timeout.
pub(super) struct Stall {
    over: Arc<AtomicBool>,
    /// Dropping the sender wakes the callback.
    _release: mpsc::Sender<()>,
}

impl Stall {
    /// A short stall, for a case that waits until it ends. Its length decides only how surely a
    /// fault is seen.
    pub fn briefly(stream: &Stream) -> Result<Self> {
        Self::new(stream, Duration::from_millis(100))
    }

    /// A long stall, for a case in which nothing should wait for the stream.
    pub fn until_dropped(stream: &Stream) -> Result<Self> {
        Self::new(stream, Duration::from_secs(10))
    }

    fn new(stream: &Stream, timeout: Duration) -> Result<Self> {
        let (_release, released) = mpsc::channel();
        let over = Arc::new(AtomicBool::new(false));
        let host = thread::current().id();
        let stall = Self { over: over.clone(), _release };
        stream.call_host(move || {
            // A platform may run the callback on the thread that enqueues it. Blocking that thread
            // would only waste time, since it can enqueue nothing meanwhile.
            if thread::current().id() != host {
                _ = released.recv_timeout(timeout);
            }
            over.store(true, SeqCst);
        })?;
        Ok(stall)
    }

    /// Whether the callback has returned, so that the stream can go on.
    pub fn is_over(&self) -> bool {
        self.over.load(SeqCst)
    }
}
