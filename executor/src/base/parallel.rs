//! Runs work on other threads. Each logs to the `tracing` subscriber of the thread that starts it.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use parking_lot::Mutex;

use crate::{Error, Result};

/// With more threads, the vendors' compilers mostly wait for each other's locks, and each of them
/// holds much memory.
const MAX_THREADS: usize = 16;
/// The vendors' compilers recurse deeply, and expect the stack of a main thread.
const STACK_BYTES: usize = 8 << 20;

/// Starts a thread that is never joined, for work that may hang.
pub(crate) fn detach(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    let log = tracing::dispatcher::get_default(Clone::clone);
    let thread = thread::Builder::new().name(name.to_owned()).stack_size(STACK_BYTES);
    let started = thread.spawn(move || tracing::dispatcher::with_default(&log, body));
    started.map(drop).map_err(|error| Error::DeviceFailure {
        subject: "starting a thread".to_owned(),
        reason: format!("{error}; raise the limit on processes"),
        is_lost: false,
    })
}

/// Applies `work` to each item on as many threads as there are cores, and gives the results in the
/// order of the items.
pub(crate) fn map<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    if let [only] = items {
        return vec![work(only)];
    }
    let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
    map_on_threads("se-planner", cores.min(MAX_THREADS), items, work)
}

/// Like [`map`], on at most `threads` threads of this `name`. The calling thread is one of them, so
/// the work gets done even if no other thread can be started.
pub(crate) fn map_on_threads<T: Sync, R: Send>(
    name: &str,
    threads: usize,
    items: &[T],
    work: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    let next_index = AtomicUsize::new(0);
    let results = Mutex::new(Vec::new());
    let work_until_done = || {
        loop {
            let index = next_index.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(index) else { break };
            let result = work(item);
            results.lock().push((index, result));
        }
    };
    let log = tracing::dispatcher::get_default(Clone::clone);
    thread::scope(|scope| {
        for _ in 1..threads.min(items.len()) {
            let worker = thread::Builder::new().name(name.to_owned()).stack_size(STACK_BYTES);
            _ = worker
                .spawn_scoped(scope, || tracing::dispatcher::with_default(&log, work_until_done));
        }
        work_until_done();
    });
    let mut results = results.into_inner();
    results.sort_unstable_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
