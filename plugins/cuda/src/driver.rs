//! The driver API, and through it the whole of what CUDA offers the shared layer.

use std::ffi::{c_char, c_int, c_uint};
use std::ptr;

use parking_lot::Mutex;
use stream_executor_gpu::ffi::{Handle, Meaning, Names, SharedLibrary, Statuses, text, text_in};
use stream_executor_gpu::system::System;
use stream_executor_gpu::{
    Blas, Compiler, Context, Dnn, Fft, Gpu, MatrixUnit, Nccl, RuntimeApi, Vendor, load_once,
    vendor_api, vendor_constants,
};
use stream_executor_sdk::{DeviceInfo, Direction, Error, Kind, Result};

use crate::{blas, cublaslt, cudnn, cufft, install, nvrtc};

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
        fn cuGetErrorString(status: c_int, text: *mut *const c_char) -> c_int;
    }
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
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
    }
}

const DLPACK_CUDA: i32 = 2;
const STATUSES: Statuses = Statuses { library: "the CUDA driver", explain };

fn library() -> Result<&'static SharedLibrary> {
    load_once!(SharedLibrary, {
        // SAFETY: a library of this name is NVIDIA's.
        unsafe {
            install::driver_search(&System::LIVE)
                .open(&[install::DRIVER_SONAME], install::DRIVER_FIX)
        }
    })
}

fn api() -> Result<&'static DriverApi> {
    // SAFETY: the header test holds these declarations against NVIDIA's.
    load_once!(DriverApi, unsafe { DriverApi::load(library()?, &[], STATUSES) })
}

fn explain(status: c_int) -> (Meaning, String) {
    let mut message = ptr::null();
    // SAFETY: it takes any status, and gives a static string or null.
    let message = api().map(|api| unsafe {
        api.cuGetErrorString(status, &mut message);
        text(message)
    });
    (Meaning::of(status, &[], &[CUDA_ERROR_OUT_OF_MEMORY]), message.unwrap_or_default())
}

/// The newest CUDA that the driver runs.
pub(crate) fn major_version() -> Result<c_int> {
    let mut version = 0;
    // SAFETY: it only writes the number.
    unsafe { api()?.cuDriverGetVersion(&mut version) }.map(|()| version / 1000)
}

struct Driver {
    api: &'static DriverApi,
    runtime: RuntimeApi,
    gpus: Vec<Gpu>,
    /// Each GPU's handle, and its primary context once that is retained. The context is shared with
    /// the rest of the process, and kept until exit: releasing it there is what crashes programs.
    contexts: Vec<(c_int, Mutex<Option<usize>>)>,
}

pub(crate) fn start() -> Result<&'static dyn Vendor> {
    Ok(load_once!(
        Driver,
        Driver::new().map_err(|error| crate::DOCTOR.explain(&error, "/dev/nvidiactl"))
    )?)
}

impl Driver {
    fn new() -> Result<Self> {
        let (api, major, mut count) = (api()?, major_version()?, 0);
        if major < 12 {
            return Err(Error::Unavailable(format!(
                "the driver runs CUDA {major}; install one for CUDA 12 or later"
            )));
        }
        // SAFETY: the header test holds these declarations against NVIDIA's.
        let runtime = unsafe { RuntimeApi::load(library()?, RUNTIME_NAMES, STATUSES) }?;
        // SAFETY: these need no GPU.
        unsafe { api.cuInit(0).and_then(|()| api.cuDeviceGetCount(&mut count)) }.map_err(
            |error| {
                Error::Unavailable(format!("{error}; check nvidia-smi and CUDA_VISIBLE_DEVICES"))
            },
        )?;
        let described = (0..count).map(|ordinal| {
            describe(api, ordinal).map(|(gpu, device)| (gpu, (device, Mutex::new(None))))
        });
        let (gpus, contexts) = described.collect::<Result<_>>()?;
        Ok(Self { api, runtime, gpus, contexts })
    }
}

fn describe(api: &DriverApi, ordinal: c_int) -> Result<(Gpu, c_int)> {
    let (mut device, mut name, mut memory_bytes) = (0, [0u8; 256], 0);
    // SAFETY: each call writes only what it is given room for.
    unsafe {
        api.cuDeviceGet(&mut device, ordinal)?;
        api.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, device)?;
        api.cuDeviceTotalMem_v2(&mut memory_bytes, device)?;
        let attribute = |attribute| {
            let mut value = 0;
            api.cuDeviceGetAttribute(&mut value, attribute, device).map(|()| value)
        };
        let major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let mut info =
            DeviceInfo::new(text_in(&name), format!("sm_{major}{minor}"), memory_bytes as u64);
        info.dlpack_type = DLPACK_CUDA;
        info.integrated = attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0;
        let gpu = Gpu {
            info,
            wave: attribute(CU_DEVICE_ATTRIBUTE_WARP_SIZE)? as usize,
            compute_units: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
                as usize,
            matrix_unit: (major >= 8).then_some(MatrixUnit::Mma),
        };
        Ok((gpu, device))
    }
}

/// # Safety
/// The stream's GPU is current, and the pinned word stays allocated until the write is done.
unsafe fn write_marker(stream: Handle, word: Handle, value: u8) -> Result<()> {
    // SAFETY: the caller's promise. The low byte of a word is its first.
    unsafe { api()?.cuMemsetD8Async(word, value, 1, stream) }
}

/// The compute capability, as in 90.
pub(crate) fn capability(gpu: &Gpu) -> c_int {
    gpu.info.target.trim_start_matches("sm_").parse().unwrap_or(0)
}

impl Vendor for Driver {
    fn runtime(&self) -> &RuntimeApi {
        &self.runtime
    }

    fn gpus(&self) -> &[Gpu] {
        &self.gpus
    }

    fn token(&self, ordinal: usize) -> Result<usize> {
        let (device, retained) = &self.contexts[ordinal];
        let (mut retained, mut context) = (retained.lock(), ptr::null_mut());
        if let Some(token) = *retained {
            return Ok(token);
        }
        // SAFETY: the device is one that the driver gave.
        unsafe { self.api.cuDevicePrimaryCtxRetain(&mut context, *device) }?;
        Ok(*retained.insert(context.expose_provenance()))
    }

    fn current(&self) -> Result<usize> {
        let mut context = ptr::null_mut();
        // SAFETY: it only writes the handle.
        unsafe { self.api.cuCtxGetCurrent(&mut context) }.map(|()| context.expose_provenance())
    }

    unsafe fn set_current(&self, token: usize) -> Result<()> {
        // SAFETY: the caller's promise: it is a context, or null for none.
        unsafe { self.api.cuCtxSetCurrent(ptr::with_exposed_provenance_mut(token)) }
    }

    unsafe fn copy(
        &self,
        stream: Handle,
        _: Direction,
        to: Handle,
        from: Handle,
        bytes: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise. The driver tells the direction from the addresses.
        unsafe { self.api.cuMemcpyAsync(to, from, bytes, stream) }
    }

    unsafe fn zero(&self, stream: Handle, to: Handle, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.api.cuMemsetD8Async(to, 0, bytes, stream) }
    }

    fn builds_graphs_one_at_a_time(&self) -> bool {
        false
    }

    /// A kernel can declare only 48 KiB, so all of it is asked for at the launch.
    unsafe fn reserve_shared_memory(&self, function: Handle, bytes: usize) -> Result<usize> {
        let attribute = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the caller's promise.
        unsafe { self.api.cuFuncSetAttribute(function, attribute, bytes as c_int) }?;
        Ok(bytes)
    }

    fn probe(&self, kind: &Kind) -> Result<String> {
        let compiler = nvrtc::api()?.version();
        let library = match kind {
            // Some products go to cuDNN, which is not loaded until one does.
            kind if *kind == Kind::BLAS => {
                &(cublaslt::api()?.version().to_owned() + &install::CUDNN.build()?)
            }
            kind if *kind == Kind::DNN => cudnn::api::api()?.version(),
            kind if *kind == Kind::FFT => cufft::api()?.version(),
            _ => "",
        };
        Ok(format!("{compiler}, {library}"))
    }

    fn compiler(&self, gpu: &Gpu) -> Result<Compiler> {
        nvrtc::compiler(capability(gpu))
    }

    fn blas(&self, context: Context) -> Result<Box<dyn Blas>> {
        blas::open(context)
    }

    fn dnn(&self, context: Context) -> Result<Box<dyn Dnn>> {
        Ok(Box::new(cudnn::Cudnn::open(context)?))
    }

    fn fft(&self, context: Context) -> Result<Box<dyn Fft>> {
        cufft::open(context)
    }

    fn nccl(&self) -> Result<&'static Nccl> {
        // SAFETY: a library of this name is NCCL.
        load_once!(Nccl, unsafe {
            Nccl::load(&install::NCCL.open()?, install::NCCL.name, write_marker)
        })
    }
}
