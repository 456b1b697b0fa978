//! ROCm as the shared GPU layer sees it: the HIP runtime, the compiler and the math libraries.

use std::ffi::c_int;
use std::{env, fs};

use stream_executor_gpu::ffi::{Handle, text_in};
use stream_executor_gpu::{
    Blas, Compiler, Context, Dnn, Fft, Gpu, Nccl, Runtime, RuntimeApi, Vendor, load_once,
};
use stream_executor_sdk::{DeviceInfo, Direction, Error, Kind, Result};

use crate::doctor::DOCTOR;
use crate::hip::{self, HipApi, Properties};
use crate::install::{Install, RCCL};
use crate::{hiprtc, libraries, matrix_unit, rocblas, rocfft};

const DLPACK_ROCM: i32 = 10;
/// The shared memory that a block can have on every processor.
const SHARED_BYTES: usize = 64 << 10;

/// Enqueues a write to the word that the watchdog of a communicator reads. A memset would not do:
/// for pinned memory, ROCm 6 waits for the stream and writes with the CPU.
///
/// # Safety
/// The stream's GPU is current, and the pinned word stays allocated until the write is done.
unsafe fn write_marker(stream: Handle, word: Handle, value: u8) -> Result<()> {
    // SAFETY: the stream's GPU is current, and the word stays allocated until the write is done.
    // The flags are reserved.
    unsafe { hip::api()?.hipStreamWriteValue32(stream, word, value.into(), 0) }
}

struct Rocm {
    api: &'static HipApi,
    runtime: RuntimeApi,
    gpus: Vec<Gpu>,
}

pub(crate) fn start() -> Result<&'static dyn Vendor> {
    Ok(load_once!(Rocm, Rocm::new().map_err(|error| DOCTOR.explain(&error, "/dev/kfd")))?)
}

impl Rocm {
    fn new() -> Result<Self> {
        let api = hip::api()?;
        // SAFETY: the header test holds these declarations against AMD's.
        let runtime =
            unsafe { RuntimeApi::load(&Install::get()?.hip, hip::RUNTIME_NAMES, hip::STATUSES) }?;
        let mut count = 0;
        // SAFETY: neither call needs a current GPU, and the second only writes `count`.
        let started = unsafe { api.hipInit(0).and_then(|()| api.hipGetDeviceCount(&mut count)) };
        if let Err(error) = started {
            return Err(Error::Unavailable(format!(
                "{error} (loaded: {}); `stream-executor doctor` looks further",
                loaded_libraries()
            )));
        }
        let gpus = (0..count).map(|ordinal| describe(api, ordinal)).collect::<Result<_>>()?;
        Ok(Self { api, runtime, gpus })
    }
}

fn describe(api: &HipApi, ordinal: c_int) -> Result<Gpu> {
    // SAFETY: the struct holds only integers, for which zeros are valid.
    let mut properties: Properties = unsafe { std::mem::zeroed() };
    // SAFETY: the struct has the size of HIP's, and HIP checks the ordinal.
    unsafe { api.hipGetDevicePropertiesR0600(&mut properties, ordinal) }?;
    let name = text_in(&properties.name);
    let target = text_in(&properties.target);
    let mut info = DeviceInfo::new(name, target, properties.memory_bytes as u64);
    info.integrated = properties.integrated != 0;
    info.problem = rocblas::problem(&info.target);
    info.dlpack_type = DLPACK_ROCM;
    Ok(Gpu {
        wave: properties.wave as usize,
        compute_units: properties.compute_units as usize,
        shared_bytes: SHARED_BYTES,
        matrix_unit: matrix_unit::of(&info.target),
        overlaps_launches: false,
        info,
    })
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

impl Runtime for Rocm {
    fn api(&self) -> &RuntimeApi {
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
        // SAFETY: the call only writes the number.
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
            Direction::ToDevice => hip::hipMemcpyHostToDevice,
            Direction::ToHost => hip::hipMemcpyDeviceToHost,
            Direction::OnDevice | Direction::FromPeer => hip::hipMemcpyDeviceToDevice,
            other => return Err(Error::Unsupported(format!("there is no copy {other:?}"))),
        };
        // SAFETY: the stream's GPU is current, and both ranges stay valid until the copy is done.
        unsafe { self.api.hipMemcpyAsync(to, from, bytes, kind, stream) }
    }

    unsafe fn zero(&self, stream: Handle, to: Handle, bytes: usize) -> Result<()> {
        // SAFETY: the stream's GPU is current, and the range stays valid until the fill is done.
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
}

impl Vendor for Rocm {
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
