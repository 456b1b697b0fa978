//! The devices of this machine, and which of them holds a tensor of ONNX Runtime's.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use stream_executor::{ALIGNMENT, Device, DeviceInfo, Error, Registry, Result, Stream};
use stream_executor_sdk::ffi::c_string;

use crate::api::{self, Handle, api};

pub(crate) struct Machine {
    pub registry: Registry,
    /// The usable devices. The one that `auto` prefers comes first.
    pub devices: Vec<Listed>,
}

/// A device that is opened only once it is used.
pub(crate) struct Listed {
    /// As in `rocm:1`.
    pub name: String,
    pub info: DeviceInfo,
    /// `None` if ONNX Runtime keeps this device's tensors in the host's memory.
    pub memory: Option<GpuMemory>,
    /// For the copies that ONNX Runtime asks for.
    stream: Mutex<Option<Arc<Stream>>>,
}

/// How ONNX Runtime names a GPU's memory.
pub(crate) struct GpuMemory {
    /// The vendor's number on the PCI bus.
    pub vendor: u32,
    ordinal: u32,
    /// An `OrtMemoryInfo`. It is never released, since a tensor may outlive its provider.
    pub info: Handle,
}

// SAFETY: an `OrtMemoryInfo` is never changed.
unsafe impl Send for GpuMemory {}
// SAFETY: an `OrtMemoryInfo` is never changed.
unsafe impl Sync for GpuMemory {}

/// Where a tensor lies.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    Host,
    Gpu(&'static Listed),
}

impl GpuMemory {
    fn of(platform: &str, ordinal: usize) -> Result<Option<Self>> {
        let vendor = match platform {
            "rocm" => 0x1002,
            "cuda" => 0x10de,
            _ => return Ok(None),
        };
        let name = c_string("StreamExecutor");
        // SAFETY: the name outlives the call, which copies it.
        let info = unsafe {
            api::get(|out| {
                api().CreateMemoryInfo_V2(
                    name.as_ptr(),
                    api::OrtMemoryInfoDeviceType_GPU,
                    vendor,
                    ordinal as i32,
                    api::OrtDeviceMemoryType_DEFAULT,
                    ALIGNMENT,
                    api::OrtDeviceAllocator,
                    out,
                )
            })
        }?;
        Ok(Some(Self { vendor, ordinal: ordinal as u32, info }))
    }
}

impl Listed {
    pub fn stream(&self) -> Result<Arc<Stream>> {
        let mut stream = self.stream.lock();
        if let Some(stream) = &*stream {
            return Ok(stream.clone());
        }
        let opened = Arc::new(Machine::get()?.registry.open(&self.name)?.stream()?);
        Ok(stream.insert(opened).clone())
    }

    pub fn device(&self) -> Result<Device> {
        Ok(self.stream()?.device().clone())
    }
}

impl Machine {
    /// The devices are listed once in a process.
    pub fn get() -> Result<&'static Self> {
        static MACHINE: OnceLock<Result<Machine>> = OnceLock::new();
        MACHINE.get_or_init(Self::list).as_ref().map_err(Error::clone)
    }

    fn list() -> Result<Self> {
        let registry = Registry::discover()?;
        let mut devices = Vec::new();
        for platform in registry.platforms() {
            let infos = registry.devices(&platform).unwrap_or_else(|error| {
                if let Error::PlatformUnavailable { hardware_present: true, .. } = error {
                    tracing::warn!("leaving out a platform: {error}");
                } else {
                    tracing::info!("leaving out a platform: {error}");
                }
                Vec::new()
            });
            for (ordinal, info) in infos.into_iter().enumerate() {
                let name = format!("{platform}:{ordinal}");
                if let Some(problem) = &info.problem {
                    tracing::warn!("leaving out {name}: {problem}");
                    continue;
                }
                let memory = GpuMemory::of(&platform, ordinal)?;
                devices.push(Listed { name, info, memory, stream: Mutex::default() });
            }
        }
        devices.sort_by_key(|device| (device.memory.is_none(), device.info.integrated));
        Ok(Self { registry, devices })
    }

    /// The place of an `OrtMemoryDevice`, unless it is memory that we cannot reach.
    ///
    /// # Safety
    /// `memory` is one.
    pub unsafe fn place_of(&'static self, memory: Handle) -> Option<Place> {
        let api = api().for_providers();
        // SAFETY: the handle is an `OrtMemoryDevice`.
        unsafe {
            let kind = api.MemoryDevice_GetDeviceType(memory);
            // The other type of memory is pinned, and so is the host's.
            let is_pinned =
                api.MemoryDevice_GetMemoryType(memory) != api::OrtDeviceMemoryType_DEFAULT;
            if kind == api::OrtMemoryInfoDeviceType_CPU || is_pinned {
                return Some(Place::Host);
            }
            let is_it = |own: &GpuMemory| {
                kind == api::OrtMemoryInfoDeviceType_GPU
                    && own.vendor == api.MemoryDevice_GetVendorId(memory)
                    && own.ordinal == api.MemoryDevice_GetDeviceId(memory)
            };
            let found =
                self.devices.iter().find(|device| device.memory.as_ref().is_some_and(is_it));
            found.map(Place::Gpu)
        }
    }
}
