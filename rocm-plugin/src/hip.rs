//! Declares the part of the HIP runtime's API that is used.

use std::ffi::{c_char, c_int, c_uint};

use stream_executor_gpu::ffi::{Handle, Meaning, Names, Statuses, text};
use stream_executor_gpu::{load_once, vendor_api, vendor_constants};
use stream_executor_sdk::{Error, Result};

use crate::install::{self, Install};

vendor_api! {
    pub(crate) struct HipApi {
        fn hipInit(flags: c_uint);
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

pub(crate) const STATUSES: Statuses = Statuses { library: Error::HIP, explain };

pub(crate) fn api() -> Result<&'static HipApi> {
    // SAFETY: the header test holds these declarations against AMD's.
    load_once!(HipApi, unsafe { HipApi::load(&Install::get()?.hip, &[], STATUSES) })
}

fn explain(status: c_int) -> (Meaning, String) {
    // SAFETY: both functions may be called in any state, and the name is static.
    let name = api().map(|api| unsafe {
        // HIP keeps a failure until it is read, and AMD's libraries would take it for their own.
        api.hipGetLastError();
        text(api.hipGetErrorName(status))
    });
    (Meaning::of(status, &[], &[hipErrorOutOfMemory]), name.unwrap_or_default())
}

/// The major and minor version of the runtime that is loaded.
pub(crate) fn version() -> Result<[u64; 2]> {
    install::hip_version(&Install::get()?.hip)
}
