//! Finds and loads the CUDA driver, and declares the part of its API that is used.

use std::ffi::{c_char, c_int, c_uint};
use std::ptr;

use stream_executor_gpu::ffi::{Handle, Meaning, Names, Search, SharedLibrary, Statuses, text};
use stream_executor_gpu::system::System;
use stream_executor_gpu::{Gpu, load_once, vendor_api, vendor_constants};
use stream_executor_sdk::{Error, Result};

vendor_api! {
    pub(crate) struct DriverApi {
        fn cuInit(flags: c_uint);
        fn cuDriverGetVersion(version: *mut c_int);
        fn cuDeviceGetCount(count: *mut c_int);
        fn cuDeviceGet(device: *mut c_int, ordinal: c_int);
        fn cuDeviceGetName(name: *mut c_char, length: c_int, device: c_int);
        fn cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, device: c_int);
        fn cuDeviceTotalMem_v2(bytes: *mut usize, device: c_int);
        fn cuDevicePrimaryCtxRetain(context: *mut Handle, device: c_int);
        fn cuCtxGetCurrent(context: *mut Handle);
        fn cuCtxSetCurrent(context: Handle);
        fn cuMemcpyAsync(to: Handle, from: Handle, bytes: usize, stream: Handle);
        fn cuMemsetD8Async(to: Handle, value: u8, bytes: usize, stream: Handle);
        fn cuFuncSetAttribute(function: Handle, attribute: c_int, value: c_int);
        fn cuLaunchKernelEx(
            config: *const LaunchConfig, function: Handle, arguments: *mut Handle, extra: *mut Handle,
        );
        fn cuGetErrorString(status: c_int, text: *mut *const c_char) -> c_int;
    }
}

/// A `CUlaunchConfig`.
#[repr(C)]
pub(crate) struct LaunchConfig {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: Handle,
    pub attributes: *mut LaunchAttribute,
    pub attribute_count: c_uint,
}

/// A `CUlaunchAttribute`. Its value is a union, whose flags lie in the low half of the first word.
#[repr(C)]
pub(crate) struct LaunchAttribute {
    pub id: c_int,
    pub value: [u64; 8],
}

pub(crate) const RUNTIME_NAMES: Names = &[
    ("allocate", "cuMemAlloc_v2"),
    ("free", "cuMemFree_v2"),
    ("allocate_host", "cuMemHostAlloc"),
    ("free_host", "cuMemFreeHost"),
    ("create_stream", "cuStreamCreate"),
    ("destroy_stream", "cuStreamDestroy_v2"),
    ("synchronize_stream", "cuStreamSynchronize"),
    ("wait_event", "cuStreamWaitEvent"),
    ("call_host", "cuLaunchHostFunc"),
    ("create_event", "cuEventCreate"),
    ("destroy_event", "cuEventDestroy_v2"),
    ("record_event", "cuEventRecord"),
    ("query_event", "cuEventQuery"),
    ("synchronize_event", "cuEventSynchronize"),
    ("elapsed", "cuEventElapsedTime"),
    ("load_module", "cuModuleLoadData"),
    ("unload_module", "cuModuleUnload"),
    ("get_function", "cuModuleGetFunction"),
    ("launch", "cuLaunchKernel"),
    ("begin_capture", "cuStreamBeginCapture_v2"),
    ("end_capture", "cuStreamEndCapture"),
    ("destroy_graph", "cuGraphDestroy"),
    ("instantiate_graph", "cuGraphInstantiateWithFlags"),
    ("destroy_executable", "cuGraphExecDestroy"),
    ("upload_graph", "cuGraphUpload"),
    ("launch_graph", "cuGraphLaunch"),
];

vendor_constants! {
    c_int {
        CUDA_ERROR_OUT_OF_MEMORY = 2,
        CU_DEVICE_ATTRIBUTE_WARP_SIZE = 10, CU_DEVICE_ATTRIBUTE_INTEGRATED = 18,
        CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97,
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
        CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
    }
}

pub(crate) const SONAME: &str = "libcuda.so.1";
pub(crate) const FIX: &str = "install NVIDIA's driver; in a container, add `--gpus all`";

/// Where WSL, container runtimes and NixOS put the host's driver.
pub(crate) fn search(system: &System<'_>) -> Search {
    let folders = ["/usr/lib/wsl/lib", "/usr/local/nvidia/lib64", "/run/opengl-driver/lib"];
    Search { last: folders.map(|folder| system.path(folder)).into(), ..Search::default() }
}

pub(crate) const STATUSES: Statuses = Statuses { library: Error::CUDA_DRIVER, explain };

pub(crate) fn library() -> Result<&'static SharedLibrary> {
    load_once!(SharedLibrary, {
        // SAFETY: a library of this name is NVIDIA's.
        unsafe { search(&System::LIVE).open(&[SONAME], FIX) }
    })
}

pub(crate) fn api() -> Result<&'static DriverApi> {
    // SAFETY: the header test holds these declarations against NVIDIA's.
    load_once!(DriverApi, unsafe { DriverApi::load(library()?, &[], STATUSES) })
}

fn explain(status: c_int) -> (Meaning, String) {
    let mut message = ptr::null();
    // SAFETY: the call takes any status, and gives a static string or null.
    let message = api().map(|api| unsafe {
        api.cuGetErrorString(status, &mut message);
        text(message)
    });
    (Meaning::of(status, &[], &[CUDA_ERROR_OUT_OF_MEMORY]), message.unwrap_or_default())
}

/// The newest CUDA that the driver runs, as in 12030 for 12.3.
pub(crate) fn version() -> Result<c_int> {
    let mut version = 0;
    // SAFETY: the call only writes the number.
    unsafe { api()?.cuDriverGetVersion(&mut version) }.map(|()| version)
}

pub(crate) fn major_version() -> Result<c_int> {
    Ok(version()? / 1000)
}

/// The compute capability, as in 90.
pub(crate) fn capability(gpu: &Gpu) -> c_int {
    gpu.info.target.trim_start_matches("sm_").parse().unwrap_or(0)
}
