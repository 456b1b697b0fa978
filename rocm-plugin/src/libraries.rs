//! Opens AMD's libraries of products and convolutions, on the GPUs that they can serve.

use stream_executor_gpu::{Blas, Context, Dnn};
use stream_executor_sdk::{Error, Kind, Result};

use crate::blas::Products;
use crate::{hipblaslt, miopen, rocblas, rocfft, target, tensile};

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

/// Refuses a GPU on which rocBLAS would abort, or run the wrong kernels.
fn require_kernels(context: Context) -> Result<()> {
    let info = &context.gpu().info;
    if let Some(problem) = &info.problem {
        return Err(Error::Unavailable(problem.clone()));
    }
    match tensile::claim_kernel_tables(context.gpu()) {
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
