//! A plugin's platforms, devices, memory, streams and events.

use std::ffi::c_void;
use std::path::Path;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use stream_executor_abi::{self as abi, Growable, Handle};
use stream_executor_sdk::export::{c_path, receive_diagnosis};
use stream_executor_sdk::{DeviceInfo, Diagnosis, Direction, Result, Space, ffi};

use super::{Entry, Object, RawPlan, Shared, call, object, receive};

pub(crate) struct RawPlatform {
    pub name: String,
    pub plugin: String,
    table: Shared<abi::Platform>,
    _object: Shared<Object>,
}

impl RawPlatform {
    /// # Safety
    /// `item` is a platform that a plugin has handed over.
    pub(super) unsafe fn adopt(item: *const c_void, plugin: &str) -> Arc<Self> {
        // SAFETY: the caller's promise.
        let table = unsafe { abi::Platform::read(item.cast()) };
        Arc::new(Self {
            // SAFETY: as above.
            name: unsafe { ffi::string(table.name) },
            plugin: plugin.to_owned(),
            table: Shared(table),
            _object: object(table.this, table.release),
        })
    }

    pub fn priority(&self) -> i32 {
        self.table.priority
    }

    pub fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let mut devices = Vec::new();
        // SAFETY: see the parent module.
        unsafe {
            let mut put = |item: *const c_void| devices.push(ffi::device_info(item.cast()));
            call!(self.table, list_devices(self.table.this, ffi::sink(&mut put)))?;
        }
        Ok(devices)
    }

    pub fn diagnose(&self, root: Option<&Path>) -> Result<Diagnosis> {
        if self.table.diagnose.is_none() {
            return Ok(Diagnosis::default());
        }
        // SAFETY: see the parent module.
        unsafe {
            receive_diagnosis(root, |examination| {
                call!(self.table, diagnose(self.table.this, examination))
            })
        }
    }

    pub fn capture(&self, root: Option<&Path>, folder: &Path) -> Result<()> {
        if self.table.capture.is_none() {
            return Ok(());
        }
        let (root, folder) = (root.map(c_path), c_path(folder));
        let root = root.as_ref().map_or(ptr::null(), |root| root.as_ptr());
        // SAFETY: see the parent module.
        unsafe { call!(self.table, capture(self.table.this, root, folder.as_ptr())) }
    }

    pub fn open(self: &Arc<Self>, ordinal: usize) -> Result<Arc<RawDevice>> {
        let adopt = |table: abi::Device| RawDevice {
            name: format!("{}:{ordinal}", self.name),
            table: Shared(table),
            _object: object(table.this, table.release),
            platform: self.clone(),
        };
        // SAFETY: see the parent module.
        unsafe { receive(|sink| call!(self.table, open(self.table.this, ordinal, sink)), adopt) }
            .map(Arc::new)
    }
}

pub(crate) struct RawDevice {
    /// As in `rocm:0`.
    pub name: String,
    table: Shared<abi::Device>,
    _object: Shared<Object>,
    pub platform: Arc<RawPlatform>,
}

impl RawDevice {
    pub fn allocate(self: &Arc<Self>, space: Space, bytes: usize) -> Result<RawMemory> {
        let (table, mut handle, mut address) = (&self.table, ptr::null_mut(), ptr::null_mut());
        // SAFETY: see the parent module.
        unsafe {
            call!(table, allocate(table.this, space as i32, bytes, &mut handle, &mut address))
        }?;
        Ok(RawMemory {
            address: Shared(address),
            _object: object(handle, table.release_memory),
            _device: self.clone(),
        })
    }

    pub fn create_stream(self: &Arc<Self>) -> Result<RawStream> {
        let mut handle = ptr::null_mut();
        // SAFETY: see the parent module.
        unsafe { call!(self.table, create_stream(self.table.this, &mut handle)) }?;
        Ok(self.stream(handle, Box::new(())))
    }

    /// # Safety
    /// `native` is a stream of this device, which outlives the result.
    pub unsafe fn adopt_stream(
        self: &Arc<Self>,
        native: Handle,
        owner: Owner,
    ) -> Result<RawStream> {
        let mut handle = ptr::null_mut();
        // SAFETY: the caller's promise.
        unsafe { call!(self.table, adopt_stream(self.table.this, native, &mut handle)) }?;
        Ok(self.stream(handle, owner))
    }

    fn stream(self: &Arc<Self>, handle: Handle, _owner: Owner) -> RawStream {
        RawStream {
            object: object(handle, self.table.release_stream),
            _owner,
            device: self.clone(),
        }
    }

    pub fn create_event(self: &Arc<Self>, timed: bool) -> Result<RawEvent> {
        let mut handle = ptr::null_mut();
        // SAFETY: see the parent module.
        unsafe { call!(self.table, create_event(self.table.this, timed.into(), &mut handle)) }?;
        Ok(RawEvent { object: object(handle, self.table.release_event), device: self.clone() })
    }
}

pub(crate) struct RawMemory {
    address: Shared<Handle>,
    _object: Shared<Object>,
    _device: Arc<RawDevice>,
}

impl RawMemory {
    pub fn address(&self) -> usize {
        self.address.expose_provenance()
    }
}

/// Addresses are numbers in the executor, which only hands them back to the plugin.
fn pointer(address: usize) -> Handle {
    ptr::with_exposed_provenance_mut(address)
}

/// For each unsafe method: what it is given belongs to this device and is valid, and stays so,
/// untouched by other work, until the stream has passed it.
/// What keeps a foreign stream valid.
type Owner = Box<dyn Send + Sync>;

pub(crate) struct RawStream {
    object: Shared<Object>,
    _owner: Owner,
    pub device: Arc<RawDevice>,
}

impl RawStream {
    pub unsafe fn copy(&self, way: Direction, to: usize, from: usize, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        let (to, from) = (pointer(to), pointer(from));
        // SAFETY: the caller's promise.
        unsafe { call!(self.device.table, copy(self.object.handle, way as i32, to, from, bytes)) }
    }

    /// Enqueues copies that repeat `pattern`, which is not empty, over `bytes`.
    pub unsafe fn repeat(&self, to: usize, bytes: usize, pattern: &[u8]) -> Result<()> {
        let mut filled = pattern.len().min(bytes);
        // SAFETY: the caller's promise, which covers the pattern.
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
        // SAFETY: the caller's promise.
        unsafe { call!(self.device.table, zero(self.object.handle, pointer(to), bytes)) }
    }

    pub unsafe fn launch(
        &self,
        entry: Entry,
        addresses: impl Iterator<Item = usize>,
    ) -> Result<()> {
        let (mut arguments, mut count) = ([ptr::null_mut(); abi::MAX_ARGUMENTS], 0);
        for (argument, address) in arguments.iter_mut().zip(addresses) {
            *argument = pointer(address);
            count += 1;
        }
        let (stream, (run, this)) = (self.object.handle, *entry.0);
        // SAFETY: the caller's promise.
        unsafe { call!(self.device.table, launch(stream, run, this, arguments.as_ptr(), count)) }
    }

    pub unsafe fn call_host(&self, function: abi::HostFunction, data: Handle) -> Result<()> {
        // SAFETY: the caller's promise.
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
        // SAFETY: see the parent module.
        unsafe { call!(self.device.table, synchronize(self.object.handle)) }
    }

    pub fn native(&self) -> Result<Handle> {
        let mut native = ptr::null_mut();
        // SAFETY: see the parent module.
        unsafe { call!(self.device.table, native_stream(self.object.handle, &mut native)) }
            .map(|()| native)
    }

    pub fn begin_capture(&self) -> Result<()> {
        // SAFETY: see the parent module.
        unsafe { call!(self.device.table, begin_capture(self.object.handle)) }
    }

    pub fn end_capture(&self) -> Result<RawPlan> {
        // SAFETY: see the parent module.
        unsafe {
            receive(
                |sink| call!(self.device.table, end_capture(self.object.handle, sink)),
                |plan| RawPlan::adopt(plan, &[], self.device.clone()),
            )?
        }
    }
}

pub(crate) struct RawEvent {
    object: Shared<Object>,
    pub device: Arc<RawDevice>,
}

impl RawEvent {
    fn handle_on(&self, device: &Arc<RawDevice>) -> Result<Handle> {
        if Arc::ptr_eq(&self.device, device) {
            return Ok(self.object.handle);
        }
        Err(stream_executor_sdk::Error::Unsupported("the event is another device's".to_owned()))
    }

    pub fn is_done(&self) -> Result<bool> {
        let mut done = 0;
        // SAFETY: see the parent module.
        unsafe { call!(self.device.table, query_event(self.object.handle, &mut done)) }?;
        Ok(done != 0)
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: see the parent module.
        unsafe { call!(self.device.table, synchronize_event(self.object.handle)) }
    }

    pub fn elapsed_since(&self, start: &Self) -> Result<Duration> {
        let (start, mut seconds) = (start.handle_on(&self.device)?, 0.0);
        // SAFETY: both are this device's.
        unsafe { call!(self.device.table, elapsed(start, self.object.handle, &mut seconds)) }?;
        Ok(Duration::try_from_secs_f64(seconds).unwrap_or_default())
    }
}
