//! A platform that does queued work only when something waits for it, with a flaw to choose.
//!
//! It has no threads, so wrongly ordered work shows at every run.

use std::collections::VecDeque;
use std::ffi::CStr;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, ReentrantMutex};
use stream_executor_sdk::{
    Device, DeviceInfo, Direction, Event, HostCall, Launch, Memory, Platform, Plugin, Registrar,
    Result, Space, Stream,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Lazy {
    Correct,
    IgnoresWait,
    LaunchWaits,
    LaunchJumpsTheQueue,
}

impl Plugin for Lazy {
    const NAME: &'static CStr = c"lazy";

    fn register(&self, registrar: &mut Registrar<'_>) -> Result<()> {
        registrar.platform("lazy", -1, *self);
        Ok(())
    }
}

impl Platform for Lazy {
    type Device = Self;

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        Ok(vec![DeviceInfo::new("lazy", "host", 1 << 30)])
    }

    fn open(&self, _: usize) -> Result<Self> {
        Ok(*self)
    }
}

impl Device for Lazy {
    type Stream = LazyStream;

    fn allocate(&self, _: Space, bytes: usize) -> Result<Memory> {
        // Work that runs too late must still find its memory, so none is ever freed.
        let spare = Box::leak(vec![0u8; bytes + stream_executor_sdk::ALIGNMENT].into_boxed_slice());
        let start = spare.as_ptr().align_offset(stream_executor_sdk::ALIGNMENT);
        // SAFETY: the range is aligned, zeroed and used by nothing else.
        Ok(unsafe { Memory::new(ptr::NonNull::from(&mut spare[start..]).cast(), bytes, ()) })
    }

    fn create_stream(&self) -> Result<LazyStream> {
        Ok(LazyStream { queue: Arc::default(), flaw: *self })
    }

    fn create_event(&self, _: bool) -> Result<LazyEvent> {
        Ok(LazyEvent::default())
    }
}

type Work = Box<dyn FnOnce() -> Result<()> + Send>;

#[derive(Default)]
struct Queue {
    work: VecDeque<Work>,
    enqueued: usize,
    done: usize,
}

/// The first `count` pieces of work of a queue.
#[derive(Clone, Default)]
struct Point {
    queue: Arc<Mutex<Queue>>,
    count: usize,
}

impl Point {
    fn is_reached(&self) -> bool {
        self.queue.lock().done >= self.count
    }

    fn reach(&self) -> Result<()> {
        // One thread works at a time, and follows a wait into the other queue itself.
        static WORKER: ReentrantMutex<()> = ReentrantMutex::new(());
        let _worker = WORKER.lock();
        while !self.is_reached() {
            let work = self.queue.lock().work.pop_front().expect("streams wait in a circle");
            let outcome = work();
            self.queue.lock().done += 1;
            outcome?;
        }
        Ok(())
    }
}

pub struct LazyStream {
    queue: Arc<Mutex<Queue>>,
    flaw: Lazy,
}

impl LazyStream {
    fn push(&self, work: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        let mut queue = self.queue.lock();
        queue.work.push_back(Box::new(work));
        queue.enqueued += 1;
        Ok(())
    }

    fn now(&self) -> Point {
        Point { queue: self.queue.clone(), count: self.queue.lock().enqueued }
    }
}

impl Stream for LazyStream {
    type Event = LazyEvent;

    unsafe fn copy(&self, _: Direction, to: *mut u8, from: *const u8, bytes: usize) -> Result<()> {
        let (to, from) = (to as usize, from as usize);
        self.push(move || {
            // SAFETY: the caller keeps both ranges valid.
            unsafe { ptr::copy(from as *const u8, to as *mut u8, bytes) };
            Ok(())
        })
    }

    unsafe fn zero(&self, to: *mut u8, bytes: usize) -> Result<()> {
        let to = to as usize;
        self.push(move || {
            // SAFETY: the caller keeps the range valid.
            unsafe { ptr::write_bytes(to as *mut u8, 0, bytes) };
            Ok(())
        })
    }

    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        let launch = *launch;
        // SAFETY: it runs once, and the caller keeps the plan and its arguments valid until then.
        let run = move || unsafe { launch.run(ptr::null_mut()) };
        match self.flaw {
            Lazy::LaunchWaits => self.synchronize().and_then(|()| run()),
            Lazy::LaunchJumpsTheQueue => run(),
            _ => self.push(run),
        }
    }

    unsafe fn call_host(&self, call: HostCall) -> Result<()> {
        self.push(move || {
            // SAFETY: it runs once, and the caller keeps its data valid until then.
            unsafe { call.run() };
            Ok(())
        })
    }

    fn record(&self, event: &LazyEvent) -> Result<()> {
        *event.0.lock() = self.now();
        Ok(())
    }

    fn wait(&self, event: &LazyEvent) -> Result<()> {
        let point = event.point();
        if self.flaw == Lazy::IgnoresWait { Ok(()) } else { self.push(move || point.reach()) }
    }

    fn synchronize(&self) -> Result<()> {
        self.now().reach()
    }
}

#[derive(Default)]
pub struct LazyEvent(Mutex<Point>);

impl LazyEvent {
    fn point(&self) -> Point {
        self.0.lock().clone()
    }
}

impl Event for LazyEvent {
    fn is_done(&self) -> Result<bool> {
        Ok(self.point().is_reached())
    }

    fn synchronize(&self) -> Result<()> {
        self.point().reach()
    }

    fn elapsed_since(&self, _: &Self) -> Result<Duration> {
        Ok(Duration::ZERO)
    }
}
