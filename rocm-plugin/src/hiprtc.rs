//! hiprtc, which compiles the portable kernels.

use std::ffi::c_int;

use stream_executor_gpu::ffi::{Meaning, Names, Statuses};
use stream_executor_gpu::{Compiler, CompilerApi, load_once};
use stream_executor_sdk::Result;

use crate::install::HIPRTC;
use crate::target;

pub(crate) const NAMES: Names = &[
    ("create", "hiprtcCreateProgram"),
    ("destroy", "hiprtcDestroyProgram"),
    ("compile", "hiprtcCompileProgram"),
    ("log_size", "hiprtcGetProgramLogSize"),
    ("log", "hiprtcGetProgramLog"),
    ("code_size", "hiprtcGetCodeSize"),
    ("code", "hiprtcGetCode"),
    ("status_text", "hiprtcGetErrorString"),
];

pub(crate) fn api() -> Result<&'static CompilerApi> {
    load_once!(CompilerApi, {
        let library = HIPRTC.open()?;
        // SAFETY: the header test holds these declarations against AMD's.
        unsafe { CompilerApi::load(&library, NAMES, Statuses { library: "hiprtc", explain }) }
    })
}

fn explain(status: c_int) -> (Meaning, String) {
    (Meaning::Failure, api().map(|api| api.describe(status)).unwrap_or_default())
}

pub(crate) fn compiler(target: &str) -> Result<Compiler> {
    Ok(Compiler::new(api()?, &[&format!("--offload-arch={}", target::for_compiler(target)), "-O3"]))
}
