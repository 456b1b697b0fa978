//! Runs work on other threads, which log where the thread that starts them does.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use parking_lot::Mutex;

use crate::{Error, Result};

/// Past this, compilers mostly wait for each other's locks, and each holds much memory.
const MOST_THREADS: usize = 16;
/// Compilers recurse deeply, and expect the stack of a main thread.
const STACK_BYTES: usize = 8 << 20;

/// Starts a thread that nothing waits for, since it may be stuck.
pub(crate) fn detach(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    let log = tracing::dispatcher::get_default(Clone::clone);
    let thread = thread::Builder::new().name(name.to_owned()).stack_size(STACK_BYTES);
    let started = thread.spawn(move || tracing::dispatcher::with_default(&log, body));
    started.map(drop).map_err(|error| Error::DeviceFailure {
        subject: "starting a thread".to_owned(),
        reason: format!("{error}; raise the limit on processes"),
    })
}

/// `work` of each item, in their order. This thread takes part, so it is done even if no other starts.
pub(crate) fn map<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    if let [only] = items {
        return vec![work(only)];
    }
    let (next, results) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
    let log = tracing::dispatcher::get_default(Clone::clone);
    let take_part = || {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        for (index, item) in indices.map_while(|index| Some((index, items.get(index)?))) {
            let result = work(item);
            results.lock().push((index, result));
        }
    };
    let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
    thread::scope(|scope| {
        for _ in 1..cores.min(MOST_THREADS).min(items.len()) {
            let helper = thread::Builder::new().name("se-planner".to_owned());
            _ = (helper.stack_size(STACK_BYTES))
                .spawn_scoped(scope, || tracing::dispatcher::with_default(&log, take_part));
        }
        take_part();
    });
    let mut results = results.into_inner();
    results.sort_unstable_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
