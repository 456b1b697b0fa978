//! A plugin's streams and events.

use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use stream_executor_abi::{self as abi, Handle};
use stream_executor_sdk::{Direction, Error, Result, ffi};

use super::library::Function;
use super::{Entry, Object, RawDevice, RawPlan, Shared, call, receive};

/// Addresses are numbers in the executor, which only hands them back to the plugin.
fn pointer(address: usize) -> Handle {
    ptr::with_exposed_provenance_mut(address)
}

/// What keeps a foreign stream valid.
pub(super) type Owner = Box<dyn Send + Sync>;

/// For each unsafe method: what it is given belongs to this device and is valid, and stays so,
/// untouched by other work, until the stream has passed it.
pub(crate) struct RawStream {
    pub(super) object: Shared<Object>,
    pub(super) _owner: Owner,
    pub device: Arc<RawDevice>,
}

impl RawStream {
    pub unsafe fn copy(&self, way: Direction, to: usize, from: usize, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        let to = pointer(to);
        let from = pointer(from);
        // SAFETY: both ranges lie where `way` says, and stay valid until the copy is done.
        unsafe { call!(self.device.table, copy(self.object.handle, way as i32, to, from, bytes)) }
    }

    /// Enqueues copies that repeat `pattern`, which is not empty, over `bytes`.
    pub unsafe fn repeat(&self, to: usize, bytes: usize, pattern: &[u8]) -> Result<()> {
        let mut filled = pattern.len().min(bytes);
        // SAFETY: the pattern and the range stay valid until the copy is done.
        unsafe {
            self.copy(Direction::ToDevice, to, pattern.as_ptr().expose_provenance(), filled)
        }?;
        while filled < bytes {
            // SAFETY: each copy takes from what is filled, and writes past it within `bytes`.
            unsafe { self.copy(Direction::OnDevice, to + filled, to, filled.min(bytes - filled)) }?;
            filled *= 2;
        }
        Ok(())
    }

    pub unsafe fn zero(&self, to: usize, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the range is this device's, and stays valid until the fill is done.
        unsafe { call!(self.device.table, zero(self.object.handle, pointer(to), bytes)) }
    }

    pub unsafe fn launch(
        &self,
        entry: Entry,
        addresses: impl Iterator<Item = usize>,
    ) -> Result<()> {
        let mut arguments = [ptr::null_mut(); abi::MAX_ARGUMENTS];
        let mut count = 0;
        for (argument, address) in arguments.iter_mut().zip(addresses) {
            *argument = pointer(address);
            count += 1;
        }
        let stream = self.object.handle;
        let Function { run, this } = *entry.0;
        // SAFETY: the plan and the memory of its arguments stay valid until the work is done.
        unsafe { call!(self.device.table, launch(stream, run, this, arguments.as_ptr(), count)) }
    }

    pub unsafe fn call_host(&self, function: abi::HostFunction, data: Handle) -> Result<()> {
        // SAFETY: `data` stays valid until the function has been called with it.
        unsafe { call!(self.device.table, call_host(self.object.handle, function, data)) }
    }

    pub fn record(&self, event: &RawEvent) -> Result<()> {
        let event = event.handle_on(&self.device)?;
        // SAFETY: both are this device's.
        unsafe { call!(self.device.table, record(self.object.handle, event)) }
    }

    pub fn wait(&self, event: &RawEvent) -> Result<()> {
        let is_peer = Arc::ptr_eq(&self.device.platform, &event.device.platform);
        let event = event.handle_on(if is_peer { &event.device } else { &self.device })?;
        // SAFETY: both are this platform's.
        unsafe { call!(self.device.table, wait(self.object.handle, event)) }
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { call!(self.device.table, synchronize(self.object.handle)) }
    }

    pub fn native(&self) -> Result<Handle> {
        let mut native = ptr::null_mut();
        // SAFETY: the stream is live, and `native` can be written.
        unsafe { call!(self.device.table, native_stream(self.object.handle, &mut native)) }
            .map(|()| native)
    }

    pub fn begin_capture(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { call!(self.device.table, begin_capture(self.object.handle)) }
    }

    pub fn end_capture(&self) -> Result<RawPlan> {
        // SAFETY: the stream is live, and this call hands over a plan's table.
        unsafe {
            receive(
                |sink| call!(self.device.table, end_capture(self.object.handle, sink)),
                |plan| RawPlan::adopt(plan, &[], self.device.clone()),
            )?
        }
    }
}

pub(crate) struct RawEvent {
    pub(super) object: Shared<Object>,
    pub device: Arc<RawDevice>,
}

impl RawEvent {
    fn handle_on(&self, device: &Arc<RawDevice>) -> Result<Handle> {
        if Arc::ptr_eq(&self.device, device) {
            return Ok(self.object.handle);
        }
        Err(Error::Unsupported("the event is another device's".to_owned()))
    }

    pub fn is_done(&self) -> Result<bool> {
        let mut done = 0;
        // SAFETY: the event is live, and `done` can be written.
        unsafe { call!(self.device.table, query_event(self.object.handle, &mut done)) }?;
        Ok(done != 0)
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is live.
        unsafe { call!(self.device.table, synchronize_event(self.object.handle)) }
    }

    pub fn elapsed_since(&self, start: &Self) -> Result<Duration> {
        let start = start.handle_on(&self.device)?;
        let mut seconds = 0.0;
        // SAFETY: both are this device's.
        unsafe { call!(self.device.table, elapsed(start, self.object.handle, &mut seconds)) }?;
        Ok(Duration::try_from_secs_f64(seconds).unwrap_or_default())
    }
}
