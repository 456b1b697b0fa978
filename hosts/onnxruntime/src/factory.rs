//! Offers our devices to ONNX Runtime, and makes the objects that it asks for.

use std::ffi::CStr;
use std::ptr;

use stream_executor::{Error, Result};
use stream_executor_sdk::ffi::c_string;

use crate::api::{self, FactoryTable, Flag, Handle, Status, Text, api};
use crate::log::Log;
use crate::machine::{Listed, Machine, Place};
use crate::memory::{Allocator, Transfer};
use crate::options::ProviderOptions;
use crate::provider::Provider;

const NAME: &CStr = c"StreamExecutorExecutionProvider";
/// The key under which a device's metadata has our name for it, such as `rocm:0`.
const DEVICE_KEY: &str = "device";

#[repr(C)]
pub(crate) struct Factory {
    table: FactoryTable,
    machine: &'static Machine,
    log: Log,
}

impl Factory {
    /// # Safety
    /// `logger` is an `OrtLogger` that outlives the factory.
    pub unsafe fn new(logger: Handle) -> Result<Self> {
        let table = FactoryTable {
            version: api::VERSION,
            GetName: Some(name),
            GetVendor: Some(vendor),
            GetSupportedDevices: Some(list_devices),
            CreateEp: Some(create_provider),
            ReleaseEp: Some(release::<Provider>),
            GetVendorId: Some(vendor_id),
            GetVersion: Some(version),
            CreateAllocator: Some(create_allocator),
            ReleaseAllocator: Some(release::<Allocator>),
            CreateDataTransfer: Some(create_transfer),
            IsStreamAware: Some(is_stream_aware),
            CreateSyncStreamForDevice: Some(create_no_stream),
            ..FactoryTable::default()
        };
        // SAFETY: dropping the factory closes the log.
        let log = unsafe { Log::new(logger) }?;
        Ok(Self { table, machine: log.scope(Machine::get)?, log })
    }

    /// # Safety
    /// `this` is the handle of a factory that outlives the result.
    unsafe fn of<'a>(this: Handle) -> &'a Self {
        // SAFETY: the handle points to a factory.
        unsafe { &*this.cast() }
    }
}

impl Drop for Factory {
    fn drop(&mut self) {
        self.log.close();
    }
}

pub(crate) extern "C" fn name(_: Handle) -> Text {
    NAME.as_ptr()
}

extern "C" fn vendor(_: Handle) -> Text {
    c"stream-executor".as_ptr()
}

/// We serve the hardware of several vendors.
extern "C" fn vendor_id(_: Handle) -> u32 {
    0
}

extern "C" fn version(_: Handle) -> Text {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

extern "C" fn is_stream_aware(_: Handle) -> Flag {
    0
}

unsafe extern "C" fn create_no_stream(
    _: Handle,
    _: Handle,
    _: Handle,
    stream: *mut Handle,
) -> Status {
    // SAFETY: ONNX Runtime passes a place for the result.
    unsafe { *stream = ptr::null_mut() };
    ptr::null_mut()
}

unsafe extern "C" fn release<T>(_: Handle, object: Handle) {
    // SAFETY: ONNX Runtime gives up an object that the callback beside this one has made.
    unsafe { api::release::<T>(object) }
}

/// The hardware of ONNX Runtime's to list `device` under: a GPU of its vendor, or else the CPU. ONNX
/// Runtime does not see every GPU, as in a container.
///
/// # Safety
/// Each of `hardware` is an `OrtHardwareDevice`.
unsafe fn hardware_for(device: &Listed, hardware: &[Handle]) -> Option<Handle> {
    let vendor = device.memory.as_ref().map(|memory| memory.vendor);
    // SAFETY: each handle is an `OrtHardwareDevice`.
    unsafe {
        let of_type = |kind| {
            hardware.iter().copied().filter(move |&it| api().HardwareDevice_Type(it) == kind)
        };
        let mut gpus = of_type(api::OrtHardwareDeviceType_GPU);
        let gpu = gpus.find(|&it| Some(api().HardwareDevice_VendorId(it)) == vendor);
        gpu.or_else(|| of_type(api::OrtHardwareDeviceType_CPU).next())
    }
}

/// Makes the `OrtEpDevice` for `device`.
///
/// # Safety
/// The handles are those of our factory and of an `OrtHardwareDevice`.
unsafe fn offer(factory: Handle, hardware: Handle, device: &Listed) -> Result<Handle> {
    let entries =
        [(DEVICE_KEY, &device.name), ("name", &device.info.name), ("target", &device.info.target)];
    let mut metadata = ptr::null_mut();
    // SAFETY: ONNX Runtime copies the strings and the metadata. The memory's info is never released.
    unsafe {
        api().CreateKeyValuePairs(&mut metadata);
        for (key, value) in entries {
            api().AddKeyValuePair(metadata, c_string(key).as_ptr(), c_string(value).as_ptr());
        }
        let providers = api().for_providers();
        let offered = api::get(|out| {
            providers.CreateEpDevice(factory, hardware, metadata, ptr::null_mut(), out)
        });
        api().ReleaseKeyValuePairs(metadata);
        let offered = offered?;
        if let Some(memory) = &device.memory {
            api::check(providers.EpDevice_AddAllocatorInfo(offered, memory.info))?;
        }
        Ok(offered)
    }
}

unsafe extern "C" fn list_devices(
    this: Handle,
    hardware: *const Handle,
    hardware_count: usize,
    offered: *mut Handle,
    room: usize,
    count: *mut usize,
) -> Status {
    // SAFETY: ONNX Runtime passes our factory, its hardware, and `room` places for our devices.
    unsafe {
        let factory = Factory::of(this);
        factory.log.callback(|| {
            *count = 0;
            for device in factory.machine.devices.iter().take(room) {
                if let Some(hardware) = hardware_for(device, api::items(hardware, hardware_count)) {
                    *offered.add(*count) = offer(this, hardware, device)?;
                    *count += 1;
                }
            }
            Ok(())
        })
    }
}

unsafe extern "C" fn create_provider(
    this: Handle,
    _hardware: *const Handle,
    metadata: *const Handle,
    device_count: usize,
    session_options: Handle,
    logger: Handle,
    provider: *mut Handle,
) -> Status {
    // SAFETY: ONNX Runtime passes our factory, the metadata of each device, a session's options, a
    // logger that outlives the provider, and a place for the result.
    unsafe {
        let factory = Factory::of(this);
        factory.log.callback(|| {
            let &[metadata] = api::items(metadata, device_count) else {
                let reason =
                    format!("is added for {device_count} devices; choose one, such as the first");
                return Err(Error::argument("the provider", reason));
            };
            let listed = api::entries_of(metadata).into_iter().find(|(key, _)| key == DEVICE_KEY);
            let listed = listed.map_or("auto".to_owned(), |(_, name)| name);
            let pairs = api::get(|out| api().GetSessionOptionsConfigEntries(session_options, out))?;
            let entries = api::entries_of(pairs);
            api().ReleaseKeyValuePairs(pairs);
            let options = ProviderOptions::parse(&entries)?;
            *provider = api::into_handle(Provider::new(factory.machine, &listed, options, logger)?);
            Ok(())
        })
    }
}

unsafe extern "C" fn create_allocator(
    this: Handle,
    info: Handle,
    _options: Handle,
    allocator: *mut Handle,
) -> Status {
    // SAFETY: ONNX Runtime passes our factory, an `OrtMemoryInfo` or null, and a place for the result.
    unsafe {
        let factory = Factory::of(this);
        factory.log.callback(|| {
            let memory =
                (!info.is_null()).then(|| api().for_providers().MemoryInfo_GetMemoryDevice(info));
            *allocator = match memory.and_then(|memory| factory.machine.place_of(memory)) {
                Some(Place::Gpu(gpu)) => api::into_handle(Allocator::new(gpu, factory.log.clone())),
                // ONNX Runtime then uses its own.
                Some(Place::Host) | None => ptr::null_mut(),
            };
            Ok(())
        })
    }
}

unsafe extern "C" fn create_transfer(this: Handle, transfer: *mut Handle) -> Status {
    // SAFETY: ONNX Runtime passes our factory, and a place for the result.
    unsafe {
        let factory = Factory::of(this);
        *transfer = api::into_handle(Transfer::new(factory.machine, factory.log.clone()));
    }
    ptr::null_mut()
}
