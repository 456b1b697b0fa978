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

/// Spins until `ready`, or until sleeping becomes the cheaper way to wait. Gives whether it is
/// ready.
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

/// The tasks that one thread starts on. Neighbouring tasks use neighbouring memory, so a run of
/// them finds more in the thread's own caches than every other one would.
#[derive(Default)]
#[repr(align(128))]
struct TaskRange {
    next: AtomicUsize,
    end: usize,
}

impl TaskRange {
    fn take(&self) -> Option<usize> {
        // A range that is used up is only read, so that its cache line stays shared between the
        // cores.
        if self.next.load(Relaxed) >= self.end {
            return None;
        }
        let task = self.next.fetch_add(1, Relaxed);
        if task < self.end { Some(task) } else { None }
    }
}

struct Job<'a> {
    task: &'a (dyn Fn(usize, usize) + Sync),
    /// A range of tasks for each thread that was woken for this job.
    ranges: &'a [TaskRange],
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Job<'_> {
    fn work(&self, worker: usize) {
        // A worker takes its own range first, and then steals what is left of the others'.
        let (before, own) = self.ranges.split_at(worker % self.ranges.len());
        let tasks = own.iter().chain(before).flat_map(|range| std::iter::from_fn(|| range.take()));
        let work = AssertUnwindSafe(|| tasks.for_each(|task| (self.task)(task, worker)));
        if let Err(payload) = panic::catch_unwind(work) {
            *self.panic.lock() = Some(payload);
        }
    }
}

/// What the caller of a job shares with the workers.
#[derive(Default)]
struct Shared {
    /// The number of jobs that have been started.
    round: AtomicUsize,
    /// The current job, or null.
    job: AtomicPtr<Job<'static>>,
    /// The workers that may be looking at `job`.
    busy: AtomicUsize,
}

pub(crate) struct Threads {
    shared: Arc<Shared>,
    workers: Vec<Thread>,
    /// The current job's ranges. The lock makes streams take turns, since each job uses every core.
    /// It is not from `parking_lot`, because waiting for one of those can allocate.
    ranges: std::sync::Mutex<Vec<TaskRange>>,
}

impl Threads {
    /// The workers live as long as the process.
    pub fn start(count: usize) -> Result<Self> {
        let shared = Arc::<Shared>::default();
        let workers = (1..count).map(|worker| {
            let shared = shared.clone();
            Ok(spawn("se-cpu-worker", move || serve(&shared, worker))?.thread().clone())
        });
        let ranges =
            std::sync::Mutex::new(std::iter::repeat_with(TaskRange::default).take(count).collect());
        Ok(Self { workers: workers.collect::<Result<_>>()?, shared, ranges })
    }

    /// The number of threads that work on a job, its caller included.
    pub fn count(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `task(index, worker)` for each index below `count`. No two calls that run at once have
    /// the same `worker`, which is below [`Self::count`].
    pub fn run(&self, count: usize, task: &(dyn Fn(usize, usize) + Sync)) {
        if count <= 1 || self.workers.is_empty() {
            for index in 0..count {
                task(index, 0);
            }
            return;
        }
        // Each job sets its ranges anew, so one that panicked leaves nothing wrong.
        let mut ranges = self.ranges.lock().unwrap_or_else(PoisonError::into_inner);
        let threads = self.count().min(count);
        let start = |index: usize| index * (count / threads) + index.min(count % threads);
        for (index, range) in ranges[..threads].iter_mut().enumerate() {
            *range = TaskRange { next: start(index).into(), end: start(index + 1) };
        }
        let job = Job { task, ranges: &ranges[..threads], panic: Mutex::new(None) };
        self.shared.job.store(ptr::from_ref(&job).cast_mut().cast(), SeqCst);
        self.shared.round.fetch_add(1, SeqCst);
        for worker in self.workers.iter().take(count - 1) {
            worker.unpark();
        }
        job.work(0);
        self.shared.job.store(ptr::null_mut(), SeqCst);
        while !spin_until(|| self.shared.busy.load(SeqCst) == 0) {}
        if let Some(payload) = job.panic.into_inner() {
            panic::resume_unwind(payload);
        }
    }

    /// Calls `task(range, worker)` for ranges that cover `0..items`, where an item costs about as
    /// much as moving `cost` elements.
    pub fn split(&self, items: usize, cost: usize, task: &(dyn Fn(Range<usize>, usize) + Sync)) {
        /// Less work than this is not worth sharing.
        const MIN_COST: usize = 8192;
        let size = items.div_ceil(4 * self.count()).max(MIN_COST.div_ceil(cost.max(1)));
        self.run(items.div_ceil(size), &|index, worker| {
            task(index * size..items.min((index + 1) * size), worker);
        });
    }
}

fn serve(shared: &Shared, worker: usize) {
    let mut seen = 0;
    loop {
        while !spin_until(|| shared.round.load(SeqCst) != seen) {
            thread::park();
        }
        seen = shared.round.load(SeqCst);
        shared.busy.fetch_add(1, SeqCst);
        // SAFETY: `run` clears the pointer and then waits for `busy` to be 0, so a job that is seen
        // after the increment lives until the decrement.
        if let Some(job) = unsafe { shared.job.load(SeqCst).as_ref() } {
            job.work(worker);
        }
        shared.busy.fetch_sub(1, SeqCst);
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
