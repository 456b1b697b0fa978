//! A stream is a bounded queue and the thread that works through it.

use std::collections::VecDeque;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use stream_executor_sdk::{Direction, Error, Event, HostCall, Launch, Result, Stream};

use crate::memory::Address;
use crate::threads::{spawn, spin_until};

/// The queue is allocated once, so enqueueing blocks when it holds this many.
const CAPACITY: usize = 2048;
/// Up to this size, a copy takes less time than handing it to the stream's thread does.
const MAX_IMMEDIATE_BYTES: usize = 256 << 10;

#[allow(clippy::large_enum_variant, reason = "boxing a launch would allocate at each one")]
enum Work {
    Launch(Launch),
    Copy { to: Address, from: Address, bytes: usize },
    Zero { to: Address, bytes: usize },
    Host(HostCall),
    Wait(Point),
    Stamp(Arc<Mutex<Option<Instant>>>),
    Stop,
}

#[derive(Default)]
struct Queue {
    state: Mutex<State>,
    /// The number of items ever enqueued. It changes under the lock, and is read without it.
    enqueued: AtomicU64,
    has_work: Condvar,
    progressed: Condvar,
}

#[derive(Default)]
struct State {
    items: VecDeque<Work>,
    /// The number of items that have been run or skipped.
    done: u64,
    /// The smallest `done` that some thread waits for. Waking that thread any sooner would take a
    /// core from the work.
    awaited: Option<u64>,
    /// The first failure. Later items are skipped.
    failure: Option<Failure>,
}

struct Failure {
    /// The number of the item that failed, from 1.
    item: u64,
    error: Error,
}

impl State {
    /// Fails if one of the first `count` items did.
    fn outcome(&self, count: u64) -> Result<()> {
        match &self.failure {
            Some(Failure { item, error }) if *item <= count => Err(error.clone()),
            _ => Ok(()),
        }
    }
}

impl Queue {
    fn push(&self, work: Work) -> u64 {
        let mut state = self.state.lock();
        while state.items.len() == CAPACITY {
            let half_empty = state.done + CAPACITY as u64 / 2;
            self.wait_for(&mut state, half_empty);
        }
        state.items.push_back(work);
        self.has_work.notify_one();
        self.enqueued.fetch_add(1, Relaxed) + 1
    }

    fn wait_for(&self, state: &mut MutexGuard<'_, State>, count: u64) {
        while state.done < count {
            state.awaited = Some(state.awaited.map_or(count, |awaited| awaited.min(count)));
            self.progressed.wait(state);
        }
    }

    fn serve(&self) {
        let mut state = self.state.lock();
        loop {
            let number = state.done + 1;
            if state.items.is_empty() {
                MutexGuard::unlocked(&mut state, || {
                    spin_until(|| self.enqueued.load(Relaxed) >= number)
                });
                self.has_work.wait_while(&mut state, |state| state.items.is_empty());
            }
            match state.items.pop_front() {
                None | Some(Work::Stop) => return,
                // Whatever follows a wait counts as ordered behind it, even on a failed stream.
                Some(work) if state.failure.is_none() || matches!(work, Work::Wait(_)) => {
                    // SAFETY: each item is run once, in order, and whoever enqueued it keeps what
                    // it names valid until then.
                    if let Err(error) = MutexGuard::unlocked(&mut state, || unsafe { run(work) }) {
                        state.failure.get_or_insert(Failure { item: number, error });
                    }
                }
                Some(_) => {}
            }
            state.done = number;
            if state.awaited.take_if(|awaited| *awaited <= number).is_some() {
                self.progressed.notify_all();
            }
        }
    }
}

/// # Safety
/// The promises made when the work was enqueued still hold.
unsafe fn run(work: Work) -> Result<()> {
    // SAFETY: whoever enqueued the work keeps its memory, plan or data valid until now, and the
    // ranges of a copy do not overlap.
    unsafe {
        match work {
            Work::Launch(launch) => launch.run(ptr::null_mut())?,
            Work::Copy { to, from, bytes } => {
                to.get::<u8>().copy_from_nonoverlapping(from.get(), bytes)
            }
            Work::Zero { to, bytes } => to.get::<u8>().write_bytes(0, bytes),
            Work::Host(call) => call.run(),
            Work::Wait(point) => point.wait()?,
            Work::Stamp(time) => *time.lock() = Some(Instant::now()),
            Work::Stop => {}
        }
    }
    Ok(())
}

/// A point in a stream: the end of the first `count` items of its queue.
#[derive(Clone)]
struct Point {
    queue: Arc<Queue>,
    count: u64,
}

impl Point {
    fn is_done(&self) -> Result<bool> {
        let state = self.queue.state.lock();
        state.outcome(self.count).map(|()| state.done >= self.count)
    }

    fn wait(&self) -> Result<()> {
        let mut state = self.queue.state.lock();
        self.queue.wait_for(&mut state, self.count);
        state.outcome(self.count)
    }
}

pub(crate) struct CpuStream {
    queue: Arc<Queue>,
    thread: Option<JoinHandle<()>>,
}

impl CpuStream {
    pub fn start() -> Result<Self> {
        let queue = Arc::<Queue>::default();
        queue.state.lock().items.reserve_exact(CAPACITY);
        let served = queue.clone();
        Ok(Self { queue, thread: Some(spawn("se-cpu-stream", move || served.serve())?) })
    }

    fn push(&self, work: Work) -> Result<()> {
        self.queue.push(work);
        Ok(())
    }

    fn now(&self) -> Point {
        Point { queue: self.queue.clone(), count: self.queue.enqueued.load(Relaxed) }
    }
}

impl Stream for CpuStream {
    type Event = CpuEvent;

    unsafe fn copy(&self, _: Direction, to: *mut u8, from: *const u8, bytes: usize) -> Result<()> {
        let work = Work::Copy { to: Address::new(to), from: Address::new(from.cast_mut()), bytes };
        if bytes <= MAX_IMMEDIATE_BYTES {
            let state = self.queue.state.lock();
            if state.failure.is_none() && state.done == self.queue.enqueued.load(Relaxed) {
                // SAFETY: all earlier work has ended, and the lock holds later work back.
                return unsafe { run(work) };
            }
        }
        self.push(work)
    }

    unsafe fn zero(&self, to: *mut u8, bytes: usize) -> Result<()> {
        self.push(Work::Zero { to: Address::new(to), bytes })
    }

    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        self.push(Work::Launch(*launch))
    }

    unsafe fn call_host(&self, call: HostCall) -> Result<()> {
        self.push(Work::Host(call))
    }

    fn record(&self, event: &CpuEvent) -> Result<()> {
        if let Some(time) = &event.time {
            self.queue.push(Work::Stamp(time.clone()));
        }
        *event.point.lock() = Some(self.now());
        Ok(())
    }

    fn wait(&self, event: &CpuEvent) -> Result<()> {
        match event.point() {
            // A wait for work that has failed is enqueued, so that this stream fails too.
            Some(point) if !matches!(point.is_done(), Ok(true)) => self.push(Work::Wait(point)),
            _ => Ok(()),
        }
    }

    fn synchronize(&self) -> Result<()> {
        self.now().wait()
    }
}

impl Drop for CpuStream {
    fn drop(&mut self) {
        self.queue.push(Work::Stop);
        // Plans and host calls never unwind, so there is no panic to pass on.
        _ = self.thread.take().map(JoinHandle::join);
    }
}

pub(crate) struct CpuEvent {
    point: Mutex<Option<Point>>,
    time: Option<Arc<Mutex<Option<Instant>>>>,
}

impl CpuEvent {
    pub fn new(timed: bool) -> Self {
        Self { point: Mutex::default(), time: timed.then(Arc::default) }
    }

    fn point(&self) -> Option<Point> {
        self.point.lock().clone()
    }
}

impl Event for CpuEvent {
    fn is_done(&self) -> Result<bool> {
        self.point().map_or(Ok(true), |point| point.is_done())
    }

    fn synchronize(&self) -> Result<()> {
        self.point().map_or(Ok(()), |point| point.wait())
    }

    fn elapsed_since(&self, start: &Self) -> Result<Duration> {
        let time = |event: &Self| *event.time.as_ref()?.lock();
        let elapsed = time(self).zip(time(start)).map(|(end, start)| end.duration_since(start));
        elapsed.ok_or_else(|| Error::Failed("an event has no time yet".to_owned()))
    }
}
