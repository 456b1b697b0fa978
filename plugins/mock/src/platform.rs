//! The mock's devices: host memory, and streams that do their work at once or defer it.

use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use stream_executor_sdk::{
    Device, DeviceInfo, Direction, Error, Event, HostCall, Launch, Memory, Platform, Result, Space,
    Stream,
};

use crate::CallKind;
use crate::queue::{Point, Queue, Work};
use crate::script::{Live, Script};

pub(crate) struct ScriptedPlatform {
    pub devices: Vec<DeviceInfo>,
    pub defers_work: bool,
    pub script: Arc<Script>,
}

impl Platform for ScriptedPlatform {
    type Device = ScriptedDevice;

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        self.script.call(CallKind::ListDevices, "", 0)?;
        Ok(self.devices.clone())
    }

    fn open(&self, ordinal: usize) -> Result<ScriptedDevice> {
        if ordinal >= self.devices.len() {
            return Err(Error::Absent(format!("there is no device {ordinal}")));
        }
        let script = self.script.create(CallKind::OpenDevice, "", 0)?;
        Ok(ScriptedDevice { script, defers_work: self.defers_work })
    }
}

pub(crate) struct ScriptedDevice {
    script: Live,
    defers_work: bool,
}

/// Records that memory is freed.
struct Allocation {
    script: Live,
    bytes: usize,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // Freeing has no way to fail.
        _ = self.script.call(CallKind::Free, "", self.bytes);
    }
}

impl Device for ScriptedDevice {
    type Stream = ScriptedStream;

    fn allocate(&self, _: Space, bytes: usize) -> Result<Memory> {
        let script = self.script.create(CallKind::Allocate, "", bytes)?;
        Ok(Memory::host(bytes)?.with_guard(Allocation { script, bytes }))
    }

    fn create_stream(&self) -> Result<ScriptedStream> {
        let script = self.script.create(CallKind::CreateStream, "", 0)?;
        let queue = self.defers_work.then(|| script.create_queue());
        Ok(ScriptedStream { script, queue })
    }

    fn create_event(&self, _timed: bool) -> Result<ScriptedEvent> {
        let script = self.script.create(CallKind::CreateEvent, "", 0)?;
        let time = Arc::new(Mutex::new(Instant::now()));
        Ok(ScriptedEvent { script, time, point: Mutex::default() })
    }
}

pub(crate) struct ScriptedStream {
    script: Live,
    /// `None` if it does its work at once.
    queue: Option<Arc<Queue>>,
}

impl ScriptedStream {
    /// Has `work` done once, in stream order.
    fn enqueue(&self, work: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        let Some(queue) = &self.queue else { return work() };
        queue.push(Work::Run(Box::new(work)));
        Ok(())
    }
}

impl Stream for ScriptedStream {
    type Event = ScriptedEvent;

    unsafe fn copy(&self, _: Direction, to: *mut u8, from: *const u8, bytes: usize) -> Result<()> {
        self.script.call(CallKind::Copy, "", bytes)?;
        let to = to.expose_provenance();
        let from = from.expose_provenance();
        self.enqueue(move || {
            let to = ptr::with_exposed_provenance_mut::<u8>(to);
            // SAFETY: all the mock's memory is the host's, and both ranges are valid until now.
            unsafe { to.copy_from_nonoverlapping(ptr::with_exposed_provenance(from), bytes) };
            Ok(())
        })
    }

    unsafe fn zero(&self, to: *mut u8, bytes: usize) -> Result<()> {
        self.script.call(CallKind::Zero, "", bytes)?;
        let to = to.expose_provenance();
        self.enqueue(move || {
            // SAFETY: all the mock's memory is the host's, and the range is valid until now.
            unsafe { ptr::with_exposed_provenance_mut::<u8>(to).write_bytes(0, bytes) };
            Ok(())
        })
    }

    /// The plan records the call, since only it knows its op.
    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        let launch = *launch;
        // SAFETY: it runs once, after all earlier work, and its plan and arguments are valid until then.
        self.enqueue(move || unsafe { launch.run(ptr::null_mut()) })
    }

    unsafe fn call_host(&self, call: HostCall) -> Result<()> {
        self.script.call(CallKind::CallHost, "", 0)?;
        self.enqueue(move || {
            // SAFETY: it runs once, after all earlier work, and its data is valid until then.
            unsafe { call.run() };
            Ok(())
        })
    }

    fn record(&self, event: &ScriptedEvent) -> Result<()> {
        self.script.call(CallKind::Record, "", 0)?;
        let time = event.time.clone();
        self.enqueue(move || {
            *time.lock() = Instant::now();
            Ok(())
        })?;
        *event.point.lock() = self.queue.as_ref().map(Queue::end);
        Ok(())
    }

    fn wait(&self, event: &ScriptedEvent) -> Result<()> {
        self.script.call(CallKind::Wait, "", 0)?;
        if let Some(queue) = &self.queue
            && let Some(point) = event.point()
        {
            queue.push(Work::Wait(point));
        }
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        let called = self.script.call(CallKind::Synchronize, "", 0);
        let Some(queue) = &self.queue else { return called };
        // Even a failed call promises that no work is left to touch memory.
        if let Err(error) = &called {
            queue.fail(error.clone());
        }
        called.and(queue.end().reach())
    }
}

impl Drop for ScriptedStream {
    fn drop(&mut self) {
        if let Some(queue) = &self.queue {
            _ = queue.end().reach();
        }
    }
}

pub(crate) struct ScriptedEvent {
    script: Live,
    time: Arc<Mutex<Instant>>,
    /// Where it was last recorded, if that stream defers its work.
    point: Mutex<Option<Point>>,
}

impl ScriptedEvent {
    fn point(&self) -> Option<Point> {
        self.point.lock().clone()
    }
}

impl Event for ScriptedEvent {
    fn is_done(&self) -> Result<bool> {
        self.script.call(CallKind::Query, "", 0)?;
        self.point().map_or(Ok(true), |point| point.is_reached())
    }

    fn synchronize(&self) -> Result<()> {
        self.script.call(CallKind::Synchronize, "", 0)?;
        self.point().map_or(Ok(()), |point| point.reach())
    }

    fn elapsed_since(&self, start: &Self) -> Result<Duration> {
        let start = *start.time.lock();
        Ok(self.time.lock().duration_since(start))
    }
}
