//! The ROCm plugin, for ROCm 6 and 7: HIP, hiprtc, rocBLAS, hipBLASLt, MIOpen, rocFFT and RCCL.
//!
//! AMD's libraries are opened at run time. Without them the plugin still loads and registers, and
//! says why its platform is unavailable.
//!
//! Every vendor call is made with its GPU current, on handles that are destroyed only when their
//! owner is dropped, and with pointers that the shared layer has matched to the call's description.

mod blas;
mod doctor;
mod handles;
#[cfg(test)]
mod headers;
mod hip;
mod hipblaslt;
mod hiprtc;
mod install;
mod libraries;
mod matrix_unit;
mod miopen;
mod rocblas;
mod rocfft;
mod target;
mod tensile;
mod vendor;

use stream_executor_sdk::{Plugin, Registrar, Result, export_plugin};

/// The plugin. Linking this crate is enough for a host to discover it.
#[derive(Clone, Copy, Debug)]
pub struct RocmPlugin;

impl Plugin for RocmPlugin {
    const NAME: &'static std::ffi::CStr = c"rocm";

    fn register(&self, registrar: &mut Registrar<'_>) -> Result<()> {
        stream_executor_gpu::register(registrar, "rocm", 300, vendor::start, doctor::DOCTOR);
        Ok(())
    }
}

export_plugin!(RocmPlugin);
