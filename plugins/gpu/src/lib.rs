//! What the ROCm and CUDA plugins share: devices, streams, the portable kernels, and the shaping
//! of each op into calls that a vendor's library accepts.
//!
//! A plugin implements [`Runtime`] and [`Vendor`], which hold only what differs between the two,
//! and calls [`register`]. Whatever a vendor's library lacks, a plan supplies from the portable
//! kernels on the same device.
//!
//! It is internal to those two plugins, and any release may change it.

#![doc(hidden)]

mod collectives;
mod compiler;
mod context;
mod factory;
pub mod ffi;
mod graph;
mod kernels;
mod libraries;
mod pipeline;
mod platform;
mod runtime;
mod stream_handles;
pub mod system;
mod vendor;

pub use collectives::Nccl;
pub use compiler::{Compiler, CompilerApi};
pub use context::{Context, Owned};
pub use graph::between_captures;
pub use libraries::{
    AttentionCall, Blas, ConvCall, Dnn, Epilogue, Fft, FftCall, GemmCall, LtApi, LtChoice,
    LtDialect, LtProduct, Matrix, RankedName, Scalars, variant_of, variants,
};
pub use pipeline::Call;
pub use runtime::{Gpu, Launch, MatrixUnit, Runtime, RuntimeApi};
use stream_executor_sdk::{Kind, Registrar};
pub use stream_handles::StreamHandles;
pub use vendor::{Doctor, Start, Vendor};

/// Registers a platform and its libraries. `start` is not called until one of them is used.
pub fn register(
    registrar: &mut Registrar<'_>,
    name: &str,
    priority: i32,
    start: Start,
    doctor: Doctor,
) {
    registrar.platform(name, priority, platform::GpuPlatform { start, doctor });
    for kind in Kind::STANDARD {
        let factory = factory::GpuFactory { start, kind, uses_vendor: true };
        registrar.factory(name, kind, name, factory);
    }
    for kind in [&Kind::BLAS, &Kind::DNN] {
        let factory = factory::GpuFactory { start, kind, uses_vendor: false };
        registrar.factory(name, kind, "portable", factory);
    }
    registrar.factory(name, &Kind::COLLECTIVES, name, factory::CollectivesFactory { start });
}
