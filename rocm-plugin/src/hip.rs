//! The HIP runtime, and through it the whole of what ROCm offers the shared layer.

use std::ffi::{c_char, c_int, c_uint};
use std::{env, fs};

use stream_executor_gpu::ffi::{Handle, Meaning, Names, SharedLibrary, Statuses, text, text_in};
use stream_executor_gpu::{
    Blas, Compiler, Context, Dnn, Fft, Gpu, Nccl, RuntimeApi, Vendor, load_once, vendor_api,
    vendor_constants,
};
use stream_executor_sdk::{DeviceInfo, Direction, Error, Kind, Result};

use crate::install::{Install, RCCL};
use crate::{hiprtc, libraries, matrix_unit, rocblas, rocfft};

vendor_api! {
    pub(crate) struct HipApi {
        fn hipInit(flags: c_uint);
        fn hipRuntimeGetVersion(version: *mut c_int) -> c_int;
        fn hipGetDeviceCount(count: *mut c_int);
        fn hipGetDevicePropertiesR0600(properties: *mut Properties, device: c_int);
        fn hipGetDevice(device: *mut c_int);
        fn hipSetDevice(device: c_int);
        fn hipMemcpyAsync(to: Handle, from: Handle, bytes: usize, kind: c_int, stream: Handle);
        fn hipMemsetAsync(to: Handle, value: c_int, bytes: usize, stream: Handle);
        fn hipStreamWriteValue32(stream: Handle, to: Handle, value: u32, flags: c_uint);
        fn hipGetLastError() -> c_int;
        fn hipGetErrorName(status: c_int) -> *const c_char;
    }
}

pub(crate) const RUNTIME_NAMES: Names = &[
    ("allocate", "hipMalloc"),
    ("free", "hipFree"),
    ("allocate_host", "hipHostMalloc"),
    ("free_host", "hipHostFree"),
    ("create_stream", "hipStreamCreateWithFlags"),
    ("destroy_stream", "hipStreamDestroy"),
    ("synchronize_stream", "hipStreamSynchronize"),
    ("wait_event", "hipStreamWaitEvent"),
    ("call_host", "hipLaunchHostFunc"),
    ("create_event", "hipEventCreateWithFlags"),
    ("destroy_event", "hipEventDestroy"),
    ("record_event", "hipEventRecord"),
    ("query_event", "hipEventQuery"),
    ("synchronize_event", "hipEventSynchronize"),
    ("elapsed", "hipEventElapsedTime"),
    ("load_module", "hipModuleLoadData"),
    ("unload_module", "hipModuleUnload"),
    ("get_function", "hipModuleGetFunction"),
    ("launch", "hipModuleLaunchKernel"),
    ("begin_capture", "hipStreamBeginCapture"),
    ("end_capture", "hipStreamEndCapture"),
    ("destroy_graph", "hipGraphDestroy"),
    ("instantiate_graph", "hipGraphInstantiateWithFlags"),
    ("destroy_executable", "hipGraphExecDestroy"),
    ("upload_graph", "hipGraphUpload"),
    ("launch_graph", "hipGraphLaunch"),
];

vendor_constants! {
    c_int { hipErrorOutOfMemory = 2, hipMemcpyHostToDevice = 1, hipMemcpyDeviceToHost = 2, hipMemcpyDeviceToDevice = 3 }
}

/// The fields of `hipDeviceProp_tR0600` that are used, in their places.
#[repr(C)]
pub(crate) struct Properties {
    pub name: [u8; 256],
    _identity: [u8; 32],
    pub memory_bytes: usize,
    _per_block: [u8; 12],
    pub wave: c_int,
    _limits: [u8; 76],
    pub compute_units: c_int,
    _timeout: c_int,
    pub integrated: c_int,
    _capabilities: [u8; 760],
    pub target: [u8; 256],
    _rest: [u8; 56],
}

const DLPACK_ROCM: i32 = 10;
/// The shared memory that a block can have on every processor.
const SHARED_BYTES: usize = 64 << 10;
pub(crate) const STATUSES: Statuses = Statuses { library: "HIP", explain };

fn api() -> Result<&'static HipApi> {
    // SAFETY: the header test holds these declarations against AMD's.
    load_once!(HipApi, unsafe { HipApi::load(&Install::get()?.hip, &[], STATUSES) })
}

fn explain(status: c_int) -> (Meaning, String) {
    // SAFETY: both take any state, and the name is static.
    let name = api().map(|api| unsafe {
        // HIP keeps a failure until it is read, and AMD's libraries would take it for their own.
        api.hipGetLastError();
        text(api.hipGetErrorName(status))
    });
    (
        if status == hipErrorOutOfMemory { Meaning::OutOfMemory } else { Meaning::Failure },
        name.unwrap_or_default(),
    )
}

/// The major and minor version of the runtime that is loaded.
pub(crate) fn version() -> Result<[u64; 2]> {
    version_of(&Install::get()?.hip)
}

/// The major and minor version of the runtime in `library`. It does not need [`Install::get`].
pub(crate) fn version_of(library: &SharedLibrary) -> Result<[u64; 2]> {
    // SAFETY: the header test holds these declarations against AMD's.
    let api = unsafe { HipApi::load(library, &[], STATUSES) }?;
    let mut version = 0;
    // SAFETY: it only writes the number, and needs no GPU.
    let status = unsafe { api.hipRuntimeGetVersion(&mut version) };
    let unexplained = |_| (Meaning::Failure, "the runtime does not tell its version".to_owned());
    Statuses { explain: unexplained, ..STATUSES }.check("hipRuntimeGetVersion", status)?;
    Ok([version / 10_000_000, version / 100_000 % 100].map(|part| part as u64))
}

/// A fill would not do: for pinned memory, ROCm 6 waits for the stream and writes with the CPU.
///
/// # Safety
/// The stream's GPU is current, and the pinned word stays allocated until the write is done.
unsafe fn write_marker(stream: Handle, word: Handle, value: u8) -> Result<()> {
    // SAFETY: the caller's promise. The flags are reserved.
    unsafe { api()?.hipStreamWriteValue32(stream, word, value.into(), 0) }
}

struct Hip {
    api: &'static HipApi,
    runtime: RuntimeApi,
    gpus: Vec<Gpu>,
}

pub(crate) fn start() -> Result<&'static dyn Vendor> {
    Ok(load_once!(Hip, Hip::new().map_err(|error| crate::DOCTOR.explain(&error, "/dev/kfd")))?)
}

impl Hip {
    fn new() -> Result<Self> {
        let (api, mut count) = (api()?, 0);
        // SAFETY: the header test holds these declarations against AMD's.
        let runtime = unsafe { RuntimeApi::load(&Install::get()?.hip, RUNTIME_NAMES, STATUSES) }?;
        // SAFETY: these need no GPU.
        unsafe { api.hipInit(0).and_then(|()| api.hipGetDeviceCount(&mut count)) }.map_err(
            |error| {
                Error::Unavailable(format!(
                    "{error} (loaded: {}); `stream-executor doctor` looks further",
                    loaded_libraries()
                ))
            },
        )?;
        let gpus = (0..count).map(|ordinal| {
            // SAFETY: zeros are a valid value, and the ordinal is one that HIP counted.
            let properties = unsafe {
                let mut properties = std::mem::zeroed();
                api.hipGetDevicePropertiesR0600(&mut properties, ordinal).map(|()| properties)
            }?;
            let Properties { name, target, memory_bytes, integrated, wave, .. } = properties;
            let mut info = DeviceInfo::new(text_in(&name), text_in(&target), memory_bytes as u64);
            (info.integrated, info.problem) = (integrated != 0, rocblas::problem(&info.target));
            info.dlpack_type = DLPACK_ROCM;
            Ok(Gpu {
                wave: wave as usize,
                compute_units: properties.compute_units as usize,
                shared_bytes: SHARED_BYTES,
                matrix_unit: matrix_unit::of(&info.target),
                info,
            })
        });
        Ok(Self { api, runtime, gpus: gpus.collect::<Result<_>>()? })
    }
}

/// The files of the runtime that this process has mapped. A mix of releases shows here.
fn loaded_libraries() -> String {
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let is_rocm = |path: &&str| {
        ["libamdhip64", "libhsa-runtime64", "libamd_comgr"].iter().any(|name| path.contains(name))
    };
    let paths: std::collections::BTreeSet<_> =
        maps.lines().filter_map(|line| Some(&line[line.find('/')?..])).filter(is_rocm).collect();
    paths.into_iter().collect::<Vec<_>>().join(", ")
}

impl Vendor for Hip {
    fn runtime(&self) -> &RuntimeApi {
        &self.runtime
    }

    fn gpus(&self) -> &[Gpu] {
        &self.gpus
    }

    fn token(&self, ordinal: usize) -> Result<usize> {
        Ok(ordinal)
    }

    fn current(&self) -> Result<usize> {
        let mut device = 0;
        // SAFETY: it only writes the number.
        unsafe { self.api.hipGetDevice(&mut device) }.map(|()| device as usize)
    }

    unsafe fn set_current(&self, token: usize) -> Result<()> {
        // SAFETY: HIP checks the number.
        unsafe { self.api.hipSetDevice(token as c_int) }
    }

    unsafe fn copy(
        &self,
        stream: Handle,
        direction: Direction,
        to: Handle,
        from: Handle,
        bytes: usize,
    ) -> Result<()> {
        let kind = match direction {
            Direction::ToDevice => hipMemcpyHostToDevice,
            Direction::ToHost => hipMemcpyDeviceToHost,
            Direction::OnDevice | Direction::FromPeer => hipMemcpyDeviceToDevice,
            other => return Err(Error::Unsupported(format!("there is no copy {other:?}"))),
        };
        // SAFETY: the caller's promise.
        unsafe { self.api.hipMemcpyAsync(to, from, bytes, kind, stream) }
    }

    unsafe fn zero(&self, stream: Handle, to: Handle, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.api.hipMemsetAsync(to, 0, bytes, stream) }
    }

    /// HIP numbers the nodes of all graphs with one unguarded counter, and leaves out a node whose
    /// number it has already seen.
    fn builds_graphs_one_at_a_time(&self) -> bool {
        true
    }

    /// Under an override from another family, HIP's own kernels do not load, and it blames memory.
    fn explain_stream_failure(&self, error: Error) -> Error {
        let variables =
            env::vars_os().map(|(name, value)| format!("{}={}", name.display(), value.display()));
        let overrides: Vec<_> =
            variables.filter(|pair| pair.starts_with("HSA_OVERRIDE_GFX_VERSION")).collect();
        if overrides.is_empty() || !matches!(error, Error::OutOfMemory(_)) {
            return error;
        }
        Error::Unavailable(format!(
            "no stream can be created under {}, as happens when that names another family than the \
             GPU's; unset it, or set it to a version of the GPU's own family ({error})",
            overrides.join(" and ")
        ))
    }

    fn probe(&self, kind: &Kind) -> Result<String> {
        Ok(format!("{}, {}", hiprtc::api()?.version(), libraries::version(kind)?))
    }

    fn compiler(&self, gpu: &Gpu) -> Result<Compiler> {
        hiprtc::compiler(&gpu.info.target)
    }

    fn blas(&self, context: Context) -> Result<Box<dyn Blas>> {
        libraries::blas(context)
    }

    fn dnn(&self, context: Context) -> Result<Box<dyn Dnn>> {
        libraries::dnn(context)
    }

    fn fft(&self, context: Context) -> Result<Box<dyn Fft>> {
        rocfft::open(context)
    }

    fn nccl(&self) -> Result<&'static Nccl> {
        // SAFETY: a library of this name is RCCL.
        load_once!(Nccl, unsafe { Nccl::load(&RCCL.open()?, RCCL.name, write_marker) })
    }
}
