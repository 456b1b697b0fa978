//! Spreads the tasks of one plan over the cores.
//!
//! A thunk often takes less time than waking a thread does, and comes from a stream's thread, which
//! a general pool would put to sleep while its own workers ran. Here the caller works too, the
//! others spin for a moment between thunks, and nothing is allocated.

use std::any::Any;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Arc, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use stream_executor_sdk::{Error, Result};

/// Spins until `ready`, or until sleeping is the cheaper way to wait. Says which.
pub(crate) fn spin_until(ready: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while start.elapsed() < Duration::from_micros(200) {
        for _ in 0..32 {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        // With more threads than cores, the one that is waited for may need this core.
        thread::yield_now();
    }
    false
}

pub(crate) fn spawn(
    name: &str,
    body: impl FnOnce() + Send + 'static,
) -> Result<thread::JoinHandle<()>> {
    thread::Builder::new().name(name.to_owned()).spawn(body).map_err(|error| {
        Error::Failed(format!("cannot start a thread: {error}; raise the limit on processes"))
    })
}

/// The tasks that one thread starts on. Neighbouring tasks use neighbouring memory, so a run of them
/// finds more in the thread's own caches than every other one would.
#[derive(Default)]
#[repr(align(128))]
struct Share {
    next: AtomicUsize,
    end: usize,
}

impl Share {
    fn take(&self) -> Option<usize> {
        // Only reading a share that is used up leaves its cache line to everyone.
        let is_left = self.next.load(Relaxed) < self.end;
        is_left.then(|| self.next.fetch_add(1, Relaxed)).filter(|&task| task < self.end)
    }
}

struct Job<'a> {
    task: &'a (dyn Fn(usize, usize) + Sync),
    /// One for each thread that was woken for it.
    shares: &'a [Share],
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Job<'_> {
    fn work(&self, worker: usize) {
        // Its own share, then what is left of the others'.
        let (before, own) = self.shares.split_at(worker % self.shares.len());
        let tasks = own.iter().chain(before).flat_map(|share| std::iter::from_fn(|| share.take()));
        let work = AssertUnwindSafe(|| tasks.for_each(|task| (self.task)(task, worker)));
        if let Err(payload) = panic::catch_unwind(work) {
            *self.panic.lock() = Some(payload);
        }
    }
}

#[derive(Default)]
struct Board {
    /// Goes up with each job.
    round: AtomicUsize,
    /// The current job, or null.
    job: AtomicPtr<Job<'static>>,
    /// The workers that may be looking at `job`.
    busy: AtomicUsize,
}

pub(crate) struct Threads {
    board: Arc<Board>,
    workers: Vec<Thread>,
    /// Streams take turns, since each job uses every core. Waiting for a `parking_lot` lock can
    /// allocate.
    turn: std::sync::Mutex<Vec<Share>>,
}

impl Threads {
    /// The workers live as long as the process.
    pub fn start(count: usize) -> Result<Self> {
        let board = Arc::<Board>::default();
        let workers = (1..count).map(|worker| {
            let board = board.clone();
            Ok(spawn("se-cpu-worker", move || serve(&board, worker))?.thread().clone())
        });
        let turn =
            std::sync::Mutex::new(std::iter::repeat_with(Share::default).take(count).collect());
        Ok(Self { workers: workers.collect::<Result<_>>()?, board, turn })
    }

    /// The number of threads that work on a job, its caller included.
    pub fn count(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `task(index, worker)` for each index below `count`. No two calls that run at once have
    /// the same `worker`, which is below [`Self::count`].
    pub fn run(&self, count: usize, task: &(dyn Fn(usize, usize) + Sync)) {
        if count <= 1 || self.workers.is_empty() {
            return (0..count).for_each(|index| task(index, 0));
        }
        // Each job sets its shares anew, so one that panicked leaves nothing wrong.
        let mut turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let threads = self.count().min(count);
        let start = |index: usize| index * (count / threads) + index.min(count % threads);
        for (index, share) in turn[..threads].iter_mut().enumerate() {
            *share = Share { next: start(index).into(), end: start(index + 1) };
        }
        let job = Job { task, shares: &turn[..threads], panic: Mutex::new(None) };
        self.board.job.store(ptr::from_ref(&job).cast_mut().cast(), SeqCst);
        self.board.round.fetch_add(1, SeqCst);
        self.workers.iter().take(count - 1).for_each(Thread::unpark);
        job.work(0);
        self.board.job.store(ptr::null_mut(), SeqCst);
        while !spin_until(|| self.board.busy.load(SeqCst) == 0) {}
        if let Some(payload) = job.panic.into_inner() {
            panic::resume_unwind(payload);
        }
    }

    /// Calls `task(range, worker)` for ranges that cover `0..items`, where an item costs about as
    /// much as moving `cost` elements.
    pub fn split(&self, items: usize, cost: usize, task: &(dyn Fn(Range<usize>, usize) + Sync)) {
        /// Less work than this is not worth sharing.
        const LEAST: usize = 8192;
        let size = items.div_ceil(4 * self.count()).max(LEAST.div_ceil(cost.max(1)));
        self.run(items.div_ceil(size), &|index, worker| {
            task(index * size..items.min((index + 1) * size), worker);
        });
    }
}

fn serve(board: &Board, worker: usize) {
    let mut seen = 0;
    loop {
        while !spin_until(|| board.round.load(SeqCst) != seen) {
            thread::park();
        }
        seen = board.round.load(SeqCst);
        board.busy.fetch_add(1, SeqCst);
        // SAFETY: `run` clears the pointer and then waits for `busy` to be 0, so a job that is seen
        // after the increment lives until the decrement.
        if let Some(job) = unsafe { board.job.load(SeqCst).as_ref() } {
            job.work(worker);
        }
        board.busy.fetch_sub(1, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_even_after_one_has_panicked() {
        let threads = Threads::start(3).unwrap();
        let panicking = || threads.run(64, &|index, _| assert_ne!(index, 40));
        assert!(panic::catch_unwind(AssertUnwindSafe(panicking)).is_err());
        for items in [0, 1, 7, 1000] {
            let runs: Vec<_> = (0..items).map(|_| AtomicUsize::new(0)).collect();
            threads.split(items, 4096, &|range, _| {
                range.for_each(|i| _ = runs[i].fetch_add(1, SeqCst))
            });
            assert!(runs.iter().all(|count| count.load(SeqCst) == 1));
        }
    }
}
