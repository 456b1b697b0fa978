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
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct Communicator {
    shared: Arc<Shared>,
    watchdog: Option<JoinHandle<()>>,
}

struct Shared {
    nccl: &'static Nccl,
    handle: usize,
    /// Held during each call on the handle. No call starts once there is a `failure`.
    call_lock: Mutex<()>,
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
    /// Starts to join the group, without waiting for the other replicas. The GPU is current.
    pub fn join(context: Context, nccl: &'static Nccl, membership: &Membership) -> Result<Self> {
        // This variable overrides the configuration that is passed below.
        if std::env::var_os("NCCL_COMM_BLOCKING").is_some_and(|value| value == "1") {
            let reason = "a blocking communicator cannot time out; unset NCCL_COMM_BLOCKING";
            return Err(Error::Unavailable(reason.to_owned()));
        }
        let rank = narrow(membership.rank, nccl.name)?;
        let size = narrow(membership.size, nccl.name)?;
        let marker = allocate_marker(context)?;
        let mut handle = ptr::null_mut();
        let mut config = Config::NON_BLOCKING;
        // SAFETY: the marker is a fresh, aligned word of the host's. The call copies the
        // configuration.
        let status = unsafe {
            marker.get().cast::<u32>().write(0);
            let id = UniqueId(membership.id);
            let config = (&raw mut config).cast();
            nccl.api.ncclCommInitRankConfig(&mut handle, size, id, rank, config)
        };
        nccl.check(JOIN, status)?;
        let shared = Arc::new(Shared {
            nccl,
            handle: handle.expose_provenance(),
            call_lock: Mutex::default(),
            failure: OnceLock::new(),
            marker,
            enqueued: AtomicU8::new(0),
            timeout: membership.timeout,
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
            // SAFETY: the stream's GPU is current, and plans keep the marker until their work is
            // done.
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

    /// Has the watchdog end the communicator. Says whether it did so within [`CLOSE_TIMEOUT`].
    fn close(&self) -> bool {
        let mut stage = self.shared.stage.lock();
        if *stage == Stage::Open {
            *stage = Stage::Closing;
            self.shared.changed.notify_all();
        }
        self.shared.changed.wait_while_for(
            &mut stage,
            |stage| *stage != Stage::Closed,
            CLOSE_TIMEOUT,
        );
        *stage == Stage::Closed
    }

    pub fn check(&self) -> Result<()> {
        self.shared.check()
    }

    /// Has the watchdog abort the communicator, and gives its first failure.
    pub fn fail(&self, error: Error) -> Error {
        self.shared.fail(error)
    }
}

/// A word of pinned memory in which the host sees the GPU's writes at once.
fn allocate_marker(context: Context) -> Result<Owned> {
    let api = context.api();
    let flags = RuntimeApi::PORTABLE | RuntimeApi::MAPPED;
    // SAFETY: the call only writes the address, and `Owned` makes the GPU current.
    let allocate = |out| unsafe { api.allocate_host(out, size_of::<u32>(), flags) };
    // SAFETY: `Owned` frees what was allocated, once.
    let free = |memory| unsafe { api.free_host(memory) };
    Owned::new(context, allocate, free)
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.close() {
            // The watchdog has nothing left to do, and must not be freeing the marker when the
            // process exits.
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
        let name = self.nccl.name;
        let timeout = self.timeout;
        Error::Timeout(format!("{name}: {what} still waited for another replica after {timeout:?}"))
    }

    /// The status of the calls made so far. Asking for it changes it, so the caller holds
    /// `call_lock`.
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
        self.call_lock.try_lock().map(|_guard| self.status())
    }

    /// Makes a call, and waits while the library finishes it on a thread of its own.
    fn call(&self, name: &str, call: impl FnOnce(Handle) -> c_int) -> Result<()> {
        let _guard = self.call_lock.lock();
        let start = Instant::now();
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

    /// The watchdog's thread. It watches the marker until a failure or a close, and then ends the
    /// communicator.
    fn watch(&self) {
        // SAFETY: the word lives as long as `self`, and only the GPU writes it.
        let marker = unsafe { AtomicU32::from_ptr(self.marker.get().cast()) };
        let mut seen = 0;
        let mut since = Instant::now();
        let mut stage = self.stage.lock();
        while *stage == Stage::Open && self.failure.get().is_none() {
            self.changed.wait_for(&mut stage, WATCH_PERIOD);
            let now = marker.load(Relaxed);
            let is_stalled = now == seen && !now.is_multiple_of(2);
            seen = now;
            if !is_stalled {
                since = Instant::now();
            } else if let Some(status) = self.status_if_idle()
                && let Err(error) = self.nccl.check("a collective", status)
            {
                self.fail(error);
            } else if since.elapsed() > self.timeout {
                self.fail(self.timed_out("a collective"));
            }
        }
        drop(stage);
        // SAFETY: `Shared::call` passes the live handle, and holds the lock on calls.
        let finalize = |handle| unsafe { self.nccl.api.ncclCommFinalize(handle) };
        let finish = || self.marker.context().enter(|| self.call("ncclCommFinalize", finalize));
        // A communicator that is dropped while it still joins has nothing to send.
        let is_healthy = self.check().is_ok() && self.status_if_idle() == Some(0);
        let is_finalized = is_healthy && finish().is_ok();
        self.end(!is_finalized);
        *self.stage.lock() = Stage::Closed;
        self.changed.notify_all();
    }

    /// Destroys or aborts the communicator. Only destroying sends what is still buffered, and only
    /// aborting never waits for a peer.
    fn end(&self, aborts: bool) {
        // A launch can block on a full queue, which nothing but the abort will ever empty.
        let _guard = self.call_lock.try_lock_for(Duration::from_secs(1));
        let nccl = self.nccl;
        let handle = self.handle();
        // SAFETY: this is the handle's one end, and no call on it starts after a failure or a drop.
        let ended = self.marker.context().enter_regardless(|| unsafe {
            if aborts {
                nccl.check("ncclCommAbort", nccl.api.ncclCommAbort(handle))
            } else {
                nccl.check("ncclCommDestroy", nccl.api.ncclCommDestroy(handle))
            }
        });
        if let Err(error) = ended {
            tracing::debug!("while ending a communicator: {error}");
        }
    }
}
