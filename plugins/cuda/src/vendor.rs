//! CUDA as the shared GPU layer sees it: the driver, the compiler and the math libraries.

use std::ffi::c_int;
use std::ptr;

use parking_lot::Mutex;
use stream_executor_gpu::ffi::{Handle, text_in};
use stream_executor_gpu::{
    Blas, Compiler, Context, Dnn, Fft, Gpu, Launch, MatrixUnit, Nccl, Runtime, RuntimeApi, Vendor,
    load_once,
};
use stream_executor_sdk::{DeviceInfo, Direction, Error, Kind, Result};

use crate::doctor::DOCTOR;
use crate::driver::{self, DriverApi, LaunchAttribute, LaunchConfig};
use crate::{blas, cublaslt, cudnn, cufft, install, nvrtc};

const DLPACK_CUDA: i32 = 2;

struct Cuda {
    api: &'static DriverApi,
    runtime: RuntimeApi,
    gpus: Vec<Gpu>,
    /// One for each of `gpus`.
    contexts: Vec<PrimaryContext>,
}

/// A GPU's primary context, which is shared with the rest of the process. It is never released,
/// because releasing it at exit crashes programs.
struct PrimaryContext {
    /// The driver's handle of the GPU.
    device: c_int,
    /// The context's address, once it has been retained.
    retained: Mutex<Option<usize>>,
}

pub(crate) fn start() -> Result<&'static dyn Vendor> {
    Ok(load_once!(Cuda, Cuda::new().map_err(|error| DOCTOR.explain(&error, "/dev/nvidiactl")))?)
}

impl Cuda {
    fn new() -> Result<Self> {
        let api = driver::api()?;
        let major = driver::major_version()?;
        if major < 12 {
            return Err(Error::Unavailable(format!(
                "the driver runs CUDA {major}; install one for CUDA 12 or later"
            )));
        }
        // SAFETY: the header test holds these declarations against NVIDIA's.
        let runtime = unsafe {
            RuntimeApi::load(driver::library()?, driver::RUNTIME_NAMES, driver::STATUSES)
        }?;
        let mut count = 0;
        // SAFETY: neither call needs a current GPU, and the second only writes `count`.
        let started = unsafe { api.cuInit(0).and_then(|()| api.cuDeviceGetCount(&mut count)) };
        if let Err(error) = started {
            let reason = format!("{error}; check nvidia-smi and CUDA_VISIBLE_DEVICES");
            return Err(Error::Unavailable(reason));
        }
        let mut gpus = Vec::new();
        let mut contexts = Vec::new();
        for ordinal in 0..count {
            let mut device = 0;
            // SAFETY: the driver has counted this ordinal, and the call only writes `device`.
            unsafe { api.cuDeviceGet(&mut device, ordinal) }?;
            gpus.push(describe(api, device)?);
            contexts.push(PrimaryContext { device, retained: Mutex::new(None) });
        }
        Ok(Self { api, runtime, gpus, contexts })
    }
}

fn describe(api: &DriverApi, device: c_int) -> Result<Gpu> {
    let mut name = [0u8; 256];
    let mut memory_bytes = 0;
    // SAFETY: each call writes only what it is given room for.
    unsafe {
        api.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, device)?;
        api.cuDeviceTotalMem_v2(&mut memory_bytes, device)?;
    }
    let attribute = |attribute| -> Result<usize> {
        let mut value = 0;
        // SAFETY: the call only writes `value`.
        unsafe { api.cuDeviceGetAttribute(&mut value, attribute, device) }?;
        Ok(value as usize)
    };
    let major = attribute(driver::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(driver::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    let mut info =
        DeviceInfo::new(text_in(&name), format!("sm_{major}{minor}"), memory_bytes as u64);
    info.dlpack_type = DLPACK_CUDA;
    info.integrated = attribute(driver::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0;
    Ok(Gpu {
        info,
        wave: attribute(driver::CU_DEVICE_ATTRIBUTE_WARP_SIZE)?,
        compute_units: attribute(driver::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        shared_bytes: attribute(driver::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        matrix_unit: match (major, minor) {
            (9, 0) => Some(MatrixUnit::Wgmma),
            (8.., _) => Some(MatrixUnit::Mma),
            _ => None,
        },
        // Before CUDA 12.3, a graph cannot hold such launches.
        overlaps_launches: major >= 9 && driver::version()? >= 12030,
    })
}

/// # Safety
/// The stream's GPU is current, and the pinned word stays allocated until the write is done.
unsafe fn write_marker(stream: Handle, word: Handle, value: u8) -> Result<()> {
    // SAFETY: the stream's GPU is current, and the word stays allocated until the write is done.
    // The low byte of a word is its first.
    unsafe { driver::api()?.cuMemsetD8Async(word, value, 1, stream) }
}

impl Runtime for Cuda {
    fn api(&self) -> &RuntimeApi {
        &self.runtime
    }

    fn gpus(&self) -> &[Gpu] {
        &self.gpus
    }

    fn token(&self, ordinal: usize) -> Result<usize> {
        let PrimaryContext { device, retained } = &self.contexts[ordinal];
        let mut retained = retained.lock();
        if let Some(token) = *retained {
            return Ok(token);
        }
        let mut context = ptr::null_mut();
        // SAFETY: the device is one that the driver gave.
        unsafe { self.api.cuDevicePrimaryCtxRetain(&mut context, *device) }?;
        Ok(*retained.insert(context.expose_provenance()))
    }

    fn current(&self) -> Result<usize> {
        let mut context = ptr::null_mut();
        // SAFETY: the call only writes the handle.
        unsafe { self.api.cuCtxGetCurrent(&mut context) }.map(|()| context.expose_provenance())
    }

    unsafe fn set_current(&self, token: usize) -> Result<()> {
        // SAFETY: a token is the address of a context, or null for none.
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
        // SAFETY: the stream's GPU is current, and both ranges stay valid until the copy is done.
        // The driver tells the direction from the addresses.
        unsafe { self.api.cuMemcpyAsync(to, from, bytes, stream) }
    }

    unsafe fn zero(&self, stream: Handle, to: Handle, bytes: usize) -> Result<()> {
        // SAFETY: the stream's GPU is current, and the range stays valid until the fill is done.
        unsafe { self.api.cuMemsetD8Async(to, 0, bytes, stream) }
    }

    unsafe fn launch_early(&self, launch: Launch) -> Result<()> {
        let Launch { function, grid, block, shared_bytes, stream, arguments } = launch;
        let id = driver::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        let attributes = &mut LaunchAttribute { id, value: [1, 0, 0, 0, 0, 0, 0, 0] };
        let config =
            LaunchConfig { grid, block, shared_bytes, stream, attributes, attribute_count: 1 };
        // SAFETY: the stream's GPU is current, and the arguments fit the kernel. The driver copies
        // them and the configuration before it returns.
        unsafe { self.api.cuLaunchKernelEx(&config, function, arguments, ptr::null_mut()) }
    }

    fn builds_graphs_one_at_a_time(&self) -> bool {
        false
    }

    /// A kernel can declare only 48 KiB, so all of it is asked for at the launch.
    unsafe fn reserve_shared_memory(&self, function: Handle, bytes: usize) -> Result<usize> {
        let attribute = driver::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: `function` is a kernel that is loaded on the current GPU.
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
        nvrtc::compiler(driver::capability(gpu))
    }
}

impl Vendor for Cuda {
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
