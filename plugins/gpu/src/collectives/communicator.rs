//! A communicator, and the thread that ends it.
//!
//! A collective whose peer is gone spins on the GPU for ever, and all that waits for that GPU waits
//! with it. So each is enqueued between two writes to a word of pinned memory, which is odd while
//! one runs. A watchdog reads that word, which needs no call into the runtime, and aborts the
//! communicator if it stays odd for too long.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use stream_executor_sdk::{Error, Membership, Result};

use super::api::{Config, IN_PROGRESS, Nccl, UniqueId};
use crate::ffi::{Handle, narrow};
use crate::{Context, Owned, RuntimeApi};

const JOIN: &str = "ncclCommInitRankConfig";
const WATCH_PERIOD: Duration = Duration::from_millis(10);
/// How long a drop waits for the last data to leave. A peer may hold that up, so after this the
/// watchdog goes on alone.
const FAREWELL: Duration = Duration::from_secs(3);

pub(super) struct Communicator {
    shared: Arc<Shared>,
    watchdog: Option<JoinHandle<()>>,
}

struct Shared {
    nccl: &'static Nccl,
    handle: usize,
    /// Held during calls on the handle. There are none once there is a `failure`.
    turn: Mutex<()>,
    failure: OnceLock<Error>,
    marker: Owned,
    /// What the marker will hold when all that is enqueued is done.
    enqueued: AtomicU8,
    timeout: Duration,
    stage: Mutex<Stage>,
    changed: Condvar,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Open,
    Closing,
    Closed,
}

impl Communicator {
    /// Starts to join. The GPU is current.
    pub fn join(context: Context, nccl: &'static Nccl, place: &Membership) -> Result<Self> {
        // It overrides our configuration.
        if std::env::var_os("NCCL_COMM_BLOCKING").is_some_and(|value| value == "1") {
            let reason = "a blocking communicator cannot time out; unset NCCL_COMM_BLOCKING";
            return Err(Error::Unavailable(reason.to_owned()));
        }
        let (rank, size) = (narrow(place.rank, nccl.name)?, narrow(place.size, nccl.name)?);
        let marker = allocate_marker(context)?;
        let (mut handle, mut config) = (ptr::null_mut(), Config::NON_BLOCKING);
        // SAFETY: the marker is a fresh, aligned word of the host's. The call copies the configuration.
        let status = unsafe {
            marker.get().cast::<u32>().write(0);
            let (id, config) = (UniqueId(place.id), (&raw mut config).cast());
            nccl.api.ncclCommInitRankConfig(&mut handle, size, id, rank, config)
        };
        nccl.check(JOIN, status)?;
        let shared = Arc::new(Shared {
            nccl,
            handle: handle.expose_provenance(),
            turn: Mutex::default(),
            failure: OnceLock::new(),
            marker,
            enqueued: AtomicU8::new(0),
            timeout: place.timeout,
            stage: Mutex::new(Stage::Open),
            changed: Condvar::new(),
        });
        let watched = shared.clone();
        let watchdog = thread::Builder::new().name("se-watchdog".to_owned());
        let watchdog = watchdog.spawn(move || watched.watch()).map_err(|error| {
            shared.end(true);
            Error::Failed(format!("cannot start a thread: {error}; raise the limit on processes"))
        })?;
        Ok(Self { shared, watchdog: Some(watchdog) })
    }

    /// Waits until every replica has joined.
    pub fn wait_for_all(&self) -> Result<()> {
        self.shared.call(JOIN, |_| IN_PROGRESS)
    }

    /// Enqueues the collective that `launch` starts on the handle that it is given.
    ///
    /// # Safety
    /// The communicator's GPU is current, and the stream is on it.
    pub unsafe fn enqueue(
        &self,
        stream: Handle,
        call: &str,
        launch: impl FnOnce(Handle) -> c_int,
    ) -> Result<()> {
        let Shared { nccl, marker, enqueued, .. } = &*self.shared;
        let mark = || {
            let value = enqueued.fetch_add(1, Relaxed).wrapping_add(1);
            // SAFETY: the caller's promise, and plans keep the marker until their work is done.
            unsafe { (nccl.write_marker)(stream, marker.get(), value) }
        };
        self.check()?;
        let outcome = mark().and_then(|()| self.shared.call(call, launch)).and_then(|()| mark());
        outcome.map_err(|error| {
            let error = self.fail(error);
            // Until the abort, the library's own thread may still launch on this stream and memory.
            self.close();
            error
        })
    }

    /// Has the watchdog end it. Says whether that is done.
    fn close(&self) -> bool {
        let mut stage = self.shared.stage.lock();
        if *stage == Stage::Open {
            *stage = Stage::Closing;
            self.shared.changed.notify_all();
        }
        self.shared.changed.wait_while_for(&mut stage, |stage| *stage != Stage::Closed, FAREWELL);
        *stage == Stage::Closed
    }

    pub fn check(&self) -> Result<()> {
        self.shared.check()
    }

    /// Has the watchdog abort it, and gives the first failure.
    pub fn fail(&self, error: Error) -> Error {
        self.shared.fail(error)
    }
}

/// A word of pinned memory in which the host sees the GPU's writes at once.
fn allocate_marker(context: Context) -> Result<Owned> {
    let api = context.api();
    let flags = RuntimeApi::PORTABLE | RuntimeApi::MAPPED;
    // SAFETY: it only writes the address, and `Owned` makes the GPU current.
    let allocate = |out| unsafe { api.allocate_host(out, size_of::<u32>(), flags) };
    // SAFETY: `Owned` frees what was allocated, once.
    let free = |memory| unsafe { api.free_host(memory) };
    Owned::new(context, allocate, free)
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.close() {
            // It has nothing left to do, and must not be freeing the marker when the process exits.
            _ = self.watchdog.take().map(JoinHandle::join);
        }
    }
}

impl Shared {
    fn handle(&self) -> Handle {
        ptr::with_exposed_provenance_mut(self.handle)
    }

    fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    fn fail(&self, error: Error) -> Error {
        self.failure.get_or_init(|| error).clone()
    }

    fn timed_out(&self, what: &str) -> Error {
        let (name, timeout) = (self.nccl.name, self.timeout);
        Error::Timeout(format!("{name}: {what} still waited for another replica after {timeout:?}"))
    }

    /// The state of the calls made so far. Asking changes it, so the caller has the turn.
    fn status(&self) -> c_int {
        let mut status = 0;
        // SAFETY: the handle lives until the watchdog ends it.
        match unsafe { self.nccl.api.ncclCommGetAsyncError(self.handle(), &mut status) } {
            0 => status,
            failure => failure,
        }
    }

    /// `None` while another thread is in a call, which watches the state itself.
    fn status_if_idle(&self) -> Option<c_int> {
        self.turn.try_lock().map(|_turn| self.status())
    }

    /// Makes a call, and waits while the library finishes it on a thread of its own.
    fn call(&self, name: &str, call: impl FnOnce(Handle) -> c_int) -> Result<()> {
        let (_turn, start) = (self.turn.lock(), Instant::now());
        self.check()?;
        let mut status = call(self.handle());
        while status == IN_PROGRESS {
            match start.elapsed() {
                waited if waited > self.timeout => return Err(self.fail(self.timed_out(name))),
                waited if waited > WATCH_PERIOD => thread::sleep(Duration::from_millis(1)),
                _ => thread::yield_now(),
            }
            self.check()?;
            status = self.status();
        }
        self.nccl.check(name, status).map_err(|error| self.fail(error))
    }

    fn watch(&self) {
        // SAFETY: the word lives as long as `self`, and only the GPU writes it.
        let marker = unsafe { AtomicU32::from_ptr(self.marker.get().cast()) };
        let (mut seen, mut since) = (0, Instant::now());
        let mut stage = self.stage.lock();
        while *stage == Stage::Open && self.failure.get().is_none() {
            self.changed.wait_for(&mut stage, WATCH_PERIOD);
            let now = marker.load(Relaxed);
            if std::mem::replace(&mut seen, now) != now || now.is_multiple_of(2) {
                since = Instant::now();
            } else if let Some(Err(error)) =
                self.status_if_idle().map(|status| self.nccl.check("a collective", status))
            {
                self.fail(error);
            } else if since.elapsed() > self.timeout {
                self.fail(self.timed_out("a collective"));
            }
        }
        drop(stage);
        // SAFETY: see `call`.
        let finalize = |handle| unsafe { self.nccl.api.ncclCommFinalize(handle) };
        let finish = || self.marker.context().enter(|| self.call("ncclCommFinalize", finalize));
        // One that is dropped while it still joins has nothing to send.
        self.end(self.check().is_err() || self.status_if_idle() != Some(0) || finish().is_err());
        *self.stage.lock() = Stage::Closed;
        self.changed.notify_all();
    }

    /// Only destroying sends what is still buffered, and only aborting never waits for a peer.
    fn end(&self, aborts: bool) {
        // A launch can block on a full queue, which nothing but the abort will ever empty.
        let _turn = self.turn.try_lock_for(Duration::from_secs(1));
        let (nccl, handle) = (self.nccl, self.handle());
        // SAFETY: this is the handle's one end, and no call on it starts after a failure or a drop.
        let ended = self.marker.context().enter_regardless(|| unsafe {
            match aborts {
                true => nccl.check("ncclCommAbort", nccl.api.ncclCommAbort(handle)),
                false => nccl.check("ncclCommDestroy", nccl.api.ncclCommDestroy(handle)),
            }
        });
        if let Err(error) = ended {
            tracing::debug!("while ending a communicator: {error}");
        }
    }
}
