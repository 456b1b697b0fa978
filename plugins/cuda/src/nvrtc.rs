//! NVRTC, which compiles the portable kernels.

use std::ffi::c_int;

use stream_executor_gpu::ffi::{Meaning, Names, Statuses};
use stream_executor_gpu::{Compiler, CompilerApi, load_once, vendor_api};
use stream_executor_sdk::{Error, Result};

use crate::install;

vendor_api! {
    pub(crate) struct TargetsApi {
        fn nvrtcGetNumSupportedArchs(count: *mut c_int);
        fn nvrtcGetSupportedArchs(capabilities: *mut c_int);
    }
}

macro_rules! names {
    ($code:literal) => {
        &[
            ("create", "nvrtcCreateProgram"),
            ("destroy", "nvrtcDestroyProgram"),
            ("compile", "nvrtcCompileProgram"),
            ("log_size", "nvrtcGetProgramLogSize"),
            ("log", "nvrtcGetProgramLog"),
            ("code_size", concat!($code, "Size")),
            ("code", $code),
            ("status_text", "nvrtcGetErrorString"),
        ]
    };
}

pub(crate) const NATIVE_NAMES: Names = names!("nvrtcGetCUBIN");
pub(crate) const PTX_NAMES: Names = names!("nvrtcGetPTX");

/// Without this option, NVRTC takes a generic lambda inside a kernel for host code.
const DEFAULT_TO_DEVICE: &str = "-default-device";

pub(crate) struct Nvrtc {
    native: CompilerApi,
    ptx: CompilerApi,
    capabilities: Vec<c_int>,
}

impl Nvrtc {
    pub fn version(&self) -> &str {
        self.native.version()
    }
}

pub(crate) fn api() -> Result<&'static Nvrtc> {
    load_once!(Nvrtc, {
        let library = install::NVRTC.open()?;
        // NVRTC opens its builtins by their bare name, which fails when its own folder is off the
        // loader's path.
        library.preload_neighbours("nvrtcCreateProgram", "libnvrtc-builtins.so.");
        let statuses = Statuses { library: "NVRTC", explain };
        let mut count = 0;
        // SAFETY: the header test holds these declarations against NVIDIA's, and the list has the
        // length that was asked for.
        unsafe {
            let targets = TargetsApi::load(
                &library,
                &[],
                Statuses { explain: |_| (Meaning::Failure, String::new()), ..statuses },
            )?;
            targets.nvrtcGetNumSupportedArchs(&mut count)?;
            let mut capabilities = vec![0; count as usize];
            targets.nvrtcGetSupportedArchs(capabilities.as_mut_ptr())?;
            let native = CompilerApi::load(&library, NATIVE_NAMES, statuses)?;
            let ptx = CompilerApi::load(&library, PTX_NAMES, statuses)?;
            Ok(Nvrtc { native, ptx, capabilities })
        }
    })
}

fn explain(status: c_int) -> (Meaning, String) {
    (Meaning::Failure, api().map(|api| api.native.describe(status)).unwrap_or_default())
}

pub(crate) fn compiler(capability: c_int) -> Result<Compiler> {
    let nvrtc = api()?;
    match nvrtc.capabilities.iter().filter(|&&known| known <= capability).max() {
        Some(&known) if known == capability => {
            // The suffix gives the instructions that later GPUs lack, such as `wgmma`.
            let suffix = if known == 90 { "a" } else { "" };
            Ok(Compiler::new(
                &nvrtc.native,
                &[&format!("-arch=sm_{known}{suffix}"), DEFAULT_TO_DEVICE],
            )
            .concurrent())
        }
        // A GPU that is newer than the compiler gets PTX, which its driver finishes.
        Some(older) => {
            Ok(Compiler::new(&nvrtc.ptx, &[&format!("-arch=compute_{older}"), DEFAULT_TO_DEVICE])
                .concurrent())
        }
        None => Err(Error::Unavailable(format!(
            "this NVRTC no longer compiles for sm_{capability}; set CUDA_PATH to a CUDA 12"
        ))),
    }
}
