//! A platform whose plans do nothing, so that all the time of a launch is the executor's.

use std::ffi::CStr;
use std::time::Duration;

use stream_executor_sdk::{
    Descriptor, Device, DeviceInfo, Direction, Event, Factory, HostCall, Kind, Launch, Library,
    Memory, NativeStream, Plan, Platform, Plugin, Registrar, Result, Space, Stream,
};

pub struct Idle;

impl Plugin for Idle {
    const NAME: &'static CStr = c"idle";

    fn register(&self, registrar: &mut Registrar<'_>) -> Result<()> {
        registrar.platform("idle", -1, Self);
        registrar.factory("idle", &Kind::BLAS, "idle", Self);
        Ok(())
    }
}

impl Platform for Idle {
    type Device = Self;

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        Ok(vec![DeviceInfo::new("Idle", "none", 1 << 30)])
    }

    fn open(&self, _: usize) -> Result<Self> {
        Ok(Self)
    }
}

impl Device for Idle {
    type Stream = Self;

    fn allocate(&self, _: Space, bytes: usize) -> Result<Memory> {
        Memory::host(bytes)
    }

    fn create_stream(&self) -> Result<Self> {
        Ok(Self)
    }

    fn create_event(&self, _: bool) -> Result<Self> {
        Ok(Self)
    }
}

impl Stream for Idle {
    type Event = Self;

    unsafe fn copy(&self, _: Direction, _: *mut u8, _: *const u8, _: usize) -> Result<()> {
        Ok(())
    }

    unsafe fn zero(&self, _: *mut u8, _: usize) -> Result<()> {
        Ok(())
    }

    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        // SAFETY: all earlier work is done.
        unsafe { launch.run(NativeStream::default()) }
    }

    unsafe fn call_host(&self, call: HostCall) -> Result<()> {
        // SAFETY: this stream does its work at once, so all earlier work is done.
        unsafe { call.run() };
        Ok(())
    }

    fn record(&self, _: &Self) -> Result<()> {
        Ok(())
    }

    fn wait(&self, _: &Self) -> Result<()> {
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}

impl Event for Idle {
    fn is_done(&self) -> Result<bool> {
        Ok(true)
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn elapsed_since(&self, _: &Self) -> Result<Duration> {
        Ok(Duration::ZERO)
    }
}

impl Factory for Idle {
    fn open(&self, _: usize) -> Result<Box<dyn Library>> {
        Ok(Box::new(Self))
    }
}

impl Library for Idle {
    fn plan(&self, _: &Descriptor, _: &str) -> Result<Box<dyn Plan>> {
        Ok(Box::new(Self))
    }
}

impl Plan for Idle {
    unsafe fn execute(&self, _: NativeStream, _: &[*mut u8]) -> Result<()> {
        Ok(())
    }
}
