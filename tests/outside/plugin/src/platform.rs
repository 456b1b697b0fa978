//! The least that a platform needs: one device in the host's memory, which works at once.

use std::ptr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use stream_executor_sdk::{
    Device, DeviceInfo, Direction, Error, Event, HostCall, Launch, Memory, Platform, Result, Space,
    Stream,
};

pub struct Abacus;

impl Platform for Abacus {
    type Device = AbacusDevice;

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        Ok(vec![DeviceInfo::new("Abacus", "beads", 1 << 30)])
    }

    fn open(&self, ordinal: usize) -> Result<AbacusDevice> {
        match ordinal {
            0 => Ok(AbacusDevice),
            _ => Err(Error::Absent("there is only one abacus".to_owned())),
        }
    }
}

pub struct AbacusDevice;

impl Device for AbacusDevice {
    type Stream = AbacusStream;

    fn allocate(&self, _: Space, bytes: usize) -> Result<Memory> {
        Memory::host(bytes)
    }

    fn create_stream(&self) -> Result<AbacusStream> {
        Ok(AbacusStream)
    }

    fn create_event(&self, _timed: bool) -> Result<AbacusEvent> {
        Ok(AbacusEvent(Mutex::new(Instant::now())))
    }
}

/// Its work is done when the call returns, so there is never anything to wait for.
pub struct AbacusStream;

impl Stream for AbacusStream {
    type Event = AbacusEvent;

    unsafe fn copy(&self, _: Direction, to: *mut u8, from: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: the ranges are valid and apart, and every space is the host's memory.
        unsafe { to.copy_from_nonoverlapping(from, bytes) };
        Ok(())
    }

    unsafe fn zero(&self, to: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: the range is valid, and in the host's memory.
        unsafe { to.write_bytes(0, bytes) };
        Ok(())
    }

    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        // SAFETY: all earlier work is done, and this platform's plans use no stream.
        unsafe { launch.run(ptr::null_mut()) }
    }

    unsafe fn call_host(&self, call: HostCall) -> Result<()> {
        // SAFETY: all earlier work is done.
        unsafe { call.run() };
        Ok(())
    }

    fn record(&self, event: &AbacusEvent) -> Result<()> {
        *event.0.lock().unwrap() = Instant::now();
        Ok(())
    }

    fn wait(&self, _: &AbacusEvent) -> Result<()> {
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}

/// When it was last recorded.
pub struct AbacusEvent(Mutex<Instant>);

impl Event for AbacusEvent {
    fn is_done(&self) -> Result<bool> {
        Ok(true)
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn elapsed_since(&self, start: &Self) -> Result<Duration> {
        let start = *start.0.lock().unwrap();
        Ok(self.0.lock().unwrap().duration_since(start))
    }
}
