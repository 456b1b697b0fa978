//! Opens AMD's libraries of products and convolutions, on the GPUs that they can serve.

use std::sync::OnceLock;

use stream_executor_gpu::{Blas, Context, Dnn, Gpu};
use stream_executor_sdk::{Error, Kind, Result};

use crate::blas::Products;
use crate::{hipblaslt, miopen, rocblas, rocfft, target};

/// Loads the libraries of a kind, and tells their builds from any other.
pub(crate) fn version(kind: &Kind) -> Result<String> {
    let products = || Ok(format!("{}, {}", rocblas::api()?.version(), hipblaslt::version()));
    match kind {
        kind if *kind == Kind::BLAS => products(),
        // Filters of one tap are products, where those can be had.
        kind if *kind == Kind::DNN => {
            Ok(format!("{}, {}", miopen::api()?.version(), products().unwrap_or_default()))
        }
        kind if *kind == Kind::FFT => Ok(rocfft::api()?.version().to_owned()),
        _ => Ok(String::new()),
    }
}

pub(crate) fn blas(context: Context) -> Result<Box<dyn Blas>> {
    require_kernels(context)?;
    Ok(Box::new(Products::open(context)?))
}

pub(crate) fn dnn(context: Context) -> Result<Box<dyn Dnn>> {
    // MIOpen's Find runs solvers that call rocBLAS, and abort with it.
    require_kernels(context)?;
    miopen::open(context)
}

/// Claims the libraries' tables of kernels for the processor of `gpu`. The first claim in a process
/// stands, so this gives the processor that holds them, if that is another.
pub(crate) fn claim_kernel_tables(gpu: &'static Gpu) -> Result<(), &'static str> {
    static HOLDER: OnceLock<&str> = OnceLock::new();
    let processor = target::processor(&gpu.info.target);
    let holder = *HOLDER.get_or_init(|| processor);
    if holder == processor { Ok(()) } else { Err(holder) }
}

/// Refuses a GPU on which rocBLAS would abort, or run the wrong kernels.
fn require_kernels(context: Context) -> Result<()> {
    let info = &context.gpu().info;
    if let Some(problem) = &info.problem {
        return Err(Error::Unavailable(problem.clone()));
    }
    match claim_kernel_tables(context.gpu()) {
        Err(first) if !rocblas::has_a_table_for_each_processor()? => {
            Err(Error::Unsupported(format!(
                "this rocBLAS keeps one table of kernels for a process, and has that of {first}; \
                 install rocBLAS 5.5 or later, or run the {} GPUs in a process of their own",
                target::processor(&info.target)
            )))
        }
        _ => Ok(()),
    }
}

/// Whether the libraries can round `f32` inputs on `gpu` as TF32 does.
pub(crate) fn has_tf32(gpu: &Gpu) -> bool {
    matches!(target::processor(&gpu.info.target), "gfx940" | "gfx941" | "gfx942" | "gfx950")
}

/// The workspace that rocBLAS gives itself, and so what the kernels of products are tuned for.
pub(crate) fn max_workspace_bytes(gpu: &Gpu) -> usize {
    match target::processor(&gpu.info.target) {
        "gfx940" | "gfx941" | "gfx942" | "gfx950" => 128 << 20,
        _ => 32 << 20,
    }
}
