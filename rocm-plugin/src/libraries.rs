//! Opens AMD's libraries of products and convolutions, on the GPUs that they can serve.

use std::sync::OnceLock;

use stream_executor_gpu::{Blas, Context, Dnn};
use stream_executor_sdk::{Error, Kind, Result};

use crate::{miopen, rocblas, rocfft, target};

/// Loads the libraries of a kind, and tells their builds from any other.
pub(crate) fn version(kind: &Kind) -> Result<String> {
    let version = match kind {
        kind if *kind == Kind::BLAS => rocblas::api()?.version(),
        kind if *kind == Kind::DNN => miopen::api()?.version(),
        kind if *kind == Kind::FFT => rocfft::api()?.version(),
        _ => "",
    };
    Ok(version.to_owned())
}

pub(crate) fn blas(context: Context) -> Result<Box<dyn Blas>> {
    require_kernels(context)?;
    rocblas::open(context)
}

pub(crate) fn dnn(context: Context) -> Result<Box<dyn Dnn>> {
    // Some of MIOpen's solvers call rocBLAS, and abort with it.
    require_kernels(context)?;
    miopen::open(context)
}

/// Refuses a GPU on which rocBLAS would abort, or run the wrong kernels.
fn require_kernels(context: Context) -> Result<()> {
    static FIRST: OnceLock<&str> = OnceLock::new();
    let info = &context.gpu().info;
    if let Some(problem) = &info.problem {
        return Err(Error::Unavailable(problem.clone()));
    }
    let processor = target::processor(&info.target);
    match *FIRST.get_or_init(|| processor) {
        first if first == processor => Ok(()),
        first => Err(Error::Unsupported(format!(
            "rocBLAS keeps one table of kernels for a process, and has that of {first}; run the \
             {processor} GPUs in a process of their own"
        ))),
    }
}
