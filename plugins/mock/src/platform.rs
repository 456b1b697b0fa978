//! The mock's devices: host memory, and streams that do their work at once.

use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use stream_executor_sdk::{
    Device, DeviceInfo, Direction, Error, Event, HostCall, Launch, Memory, Platform, Result, Space,
    Stream,
};

use crate::CallKind;
use crate::script::{Live, Script};

pub(crate) struct Scripted {
    pub devices: Vec<DeviceInfo>,
    pub script: Arc<Script>,
}

impl Platform for Scripted {
    type Device = ScriptedDevice;

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        self.script.call(CallKind::ListDevices, "", 0).map(|()| self.devices.clone())
    }

    fn open(&self, ordinal: usize) -> Result<ScriptedDevice> {
        self.devices
            .get(ordinal)
            .ok_or_else(|| Error::Absent(format!("there is no device {ordinal}")))?;
        self.script.create(CallKind::OpenDevice, "", 0).map(ScriptedDevice)
    }
}

pub(crate) struct ScriptedDevice(Live);

/// Records that memory is freed.
struct Allocation(Live, usize);

impl Drop for Allocation {
    fn drop(&mut self) {
        // Freeing has no way to fail.
        _ = self.0.call(CallKind::Free, "", self.1);
    }
}

impl Device for ScriptedDevice {
    type Stream = ScriptedStream;

    fn allocate(&self, _: Space, bytes: usize) -> Result<Memory> {
        let live = self.0.create(CallKind::Allocate, "", bytes)?;
        Ok(Memory::host(bytes)?.with_guard(Allocation(live, bytes)))
    }

    fn create_stream(&self) -> Result<ScriptedStream> {
        self.0.create(CallKind::CreateStream, "", 0).map(ScriptedStream)
    }

    fn create_event(&self, _timed: bool) -> Result<ScriptedEvent> {
        Ok(ScriptedEvent(self.0.create(CallKind::CreateEvent, "", 0)?, Mutex::new(Instant::now())))
    }
}

pub(crate) struct ScriptedStream(Live);

impl Stream for ScriptedStream {
    type Event = ScriptedEvent;

    unsafe fn copy(&self, _: Direction, to: *mut u8, from: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise. All of the mock's memory is the host's.
        self.0
            .call(CallKind::Copy, "", bytes)
            .map(|()| unsafe { to.copy_from_nonoverlapping(from, bytes) })
    }

    unsafe fn zero(&self, to: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: as above.
        self.0.call(CallKind::Zero, "", bytes).map(|()| unsafe { to.write_bytes(0, bytes) })
    }

    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        // SAFETY: all earlier work is done. The plan records the call, since only it knows its op.
        unsafe { launch.run(ptr::null_mut()) }
    }

    unsafe fn call_host(&self, call: HostCall) -> Result<()> {
        // SAFETY: all earlier work is done.
        self.0.call(CallKind::CallHost, "", 0).map(|()| unsafe { call.run() })
    }

    fn record(&self, event: &ScriptedEvent) -> Result<()> {
        self.0.call(CallKind::Record, "", 0).map(|()| *event.1.lock() = Instant::now())
    }

    fn wait(&self, _: &ScriptedEvent) -> Result<()> {
        self.0.call(CallKind::Wait, "", 0)
    }

    fn synchronize(&self) -> Result<()> {
        self.0.call(CallKind::Synchronize, "", 0)
    }
}

pub(crate) struct ScriptedEvent(Live, Mutex<Instant>);

impl Event for ScriptedEvent {
    fn is_done(&self) -> Result<bool> {
        self.0.call(CallKind::Query, "", 0).map(|()| true)
    }

    fn synchronize(&self) -> Result<()> {
        self.0.call(CallKind::Synchronize, "", 0)
    }

    fn elapsed_since(&self, start: &Self) -> Result<Duration> {
        let start = *start.1.lock();
        Ok(self.1.lock().duration_since(start))
    }
}
