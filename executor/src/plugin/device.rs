//! A plugin's platforms, devices and memory.

use std::ffi::c_void;
use std::path::Path;
use std::ptr;
use std::sync::Arc;

use stream_executor_abi::{self as abi, Growable, Handle};
use stream_executor_sdk::export::{c_path, receive_diagnosis};
use stream_executor_sdk::{DeviceInfo, Diagnosis, Result, Space, ffi};

use super::stream::Owner;
use super::{Object, RawEvent, RawStream, Shared, call, object, receive};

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
        // SAFETY: `item` points to a platform's table, which opens with its size.
        let table = unsafe { abi::Platform::read(item.cast()) };
        Arc::new(Self {
            // SAFETY: the name is a C string while the table is being handed over.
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
        // SAFETY: the platform is live, and this call puts the descriptions of devices.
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
        // SAFETY: the platform is live, and the examination outlives the call.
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
        let folder = c_path(folder);
        let root = root.map(c_path);
        let root = root.as_ref().map_or(ptr::null(), |root| root.as_ptr());
        // SAFETY: the platform is live, and both paths are C strings that outlive the call.
        unsafe { call!(self.table, capture(self.table.this, root, folder.as_ptr())) }
    }

    pub fn open(self: &Arc<Self>, ordinal: usize) -> Result<Arc<RawDevice>> {
        let adopt = |table: abi::Device| RawDevice {
            name: format!("{}:{ordinal}", self.name),
            table: Shared(table),
            _object: object(table.this, table.release),
            platform: self.clone(),
        };
        // SAFETY: the platform is live, and this call puts a device's table.
        unsafe { receive(|sink| call!(self.table, open(self.table.this, ordinal, sink)), adopt) }
            .map(Arc::new)
    }
}

pub(crate) struct RawDevice {
    /// As in `rocm:0`.
    pub name: String,
    pub(super) table: Shared<abi::Device>,
    _object: Shared<Object>,
    pub platform: Arc<RawPlatform>,
}

impl RawDevice {
    pub fn allocate(self: &Arc<Self>, space: Space, bytes: usize) -> Result<RawMemory> {
        let table = &self.table;
        let mut handle = ptr::null_mut();
        let mut address = ptr::null_mut();
        // SAFETY: the device is live, and `handle` and `address` can be written.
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
        // SAFETY: the device is live, and `handle` can be written.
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
        // SAFETY: the device is live, `native` is one of its streams, and `handle` can be written.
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
        // SAFETY: the device is live, and `handle` can be written.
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
