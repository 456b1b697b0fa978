//! Keeps a stream from going on, so that work which fails to wait for it has time to overtake.
//!
//! A hold always gives up in the end, since a correct platform makes the host wait for it, and it
//! needs no other callback to end it, since CUDA runs the callbacks of all streams on one thread.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use crate::{Result, Stream};

/// A host callback that returns when this is dropped, or when its patience is over.
pub(super) struct Hold {
    over: Arc<AtomicBool>,
    _release: mpsc::Sender<()>,
}

impl Hold {
    /// For a case that waits the hold out. The time decides only how surely a fault is seen.
    pub fn briefly(stream: &Stream) -> Result<Self> {
        Self::new(stream, Duration::from_millis(100))
    }

    /// For a case in which nothing should wait for the stream.
    pub fn until_dropped(stream: &Stream) -> Result<Self> {
        Self::new(stream, Duration::from_secs(10))
    }

    fn new(stream: &Stream, patience: Duration) -> Result<Self> {
        let (_release, released) = mpsc::channel();
        let (over, host) = (Arc::new(AtomicBool::new(false)), thread::current().id());
        let hold = Self { over: over.clone(), _release };
        stream.call_host(move || {
            // Where the host's own thread does the work, nothing can happen meanwhile.
            if thread::current().id() != host {
                _ = released.recv_timeout(patience);
            }
            over.store(true, SeqCst);
        })?;
        Ok(hold)
    }

    /// Whether the stream has passed it.
    pub fn is_over(&self) -> bool {
        self.over.load(SeqCst)
    }
}
