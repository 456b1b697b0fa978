//! The CUDA plugin, for CUDA 12 and 13: the driver API, NVRTC, cuBLASLt, cuDNN 9, cuFFT and NCCL.
//!
//! NVIDIA's libraries are opened at run time. Without them the plugin still loads and registers,
//! and says why its platform is unavailable.
//!
//! Every vendor call is made with its GPU current, on handles that are destroyed only when their
//! owner is dropped, and with pointers that the shared layer has matched to the call's description.

mod blas;
mod cublaslt;
mod cudnn;
mod cufft;
mod doctor;
mod driver;
#[cfg(test)]
mod headers;
mod install;
mod nvrtc;
mod vendor;

use stream_executor_sdk::{Plugin, Registrar, Result, export_plugin};

/// The plugin. Linking this crate is enough for a host to discover it.
#[derive(Clone, Copy, Debug)]
pub struct CudaPlugin;

impl Plugin for CudaPlugin {
    const NAME: &'static std::ffi::CStr = c"cuda";

    fn register(&self, registrar: &mut Registrar<'_>) -> Result<()> {
        stream_executor_gpu::register(registrar, "cuda", 200, vendor::start, doctor::DOCTOR);
        Ok(())
    }
}

export_plugin!(CudaPlugin);
