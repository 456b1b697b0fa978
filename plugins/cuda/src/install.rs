//! Finds the toolkit's libraries, of a release that the driver can run.

use stream_executor_gpu::ffi::{Search, SharedLibrary, folders_named_by, python_folders};
use stream_executor_sdk::Result;

use crate::driver;

/// Opens a library by its soname in CUDA 12 and in CUDA 13. `wheel` is its folder in the Python
/// packages that do not share one.
pub(crate) fn open(
    name: &str,
    wheel: &str,
    [twelve, thirteen]: [&str; 2],
) -> Result<SharedLibrary> {
    let major = driver::major_version()?;
    let search = Search {
        first: folders_named_by(&["CUDA_PATH", "CUDA_HOME"], &["lib64", "lib"]),
        last: [
            folders_named_by(&["CONDA_PREFIX"], &["lib"]),
            python_folders(&["nvidia/cu13/lib", &format!("nvidia/{wheel}/lib")]),
            vec!["/usr/local/cuda/lib64".into()],
            Search::matching(vec!["/usr/local".into()], "cuda-*/lib64"),
        ]
        .concat(),
    };
    // A driver also runs the libraries of older releases.
    let sonames =
        if major >= 13 && twelve != thirteen { &[thirteen, twelve][..] } else { &[twelve] };
    let fix = format!("install {name} for CUDA {}, or set CUDA_PATH to where it is", major.min(13));
    // SAFETY: libraries of these names are NVIDIA's.
    unsafe { search.open(sonames, &fix) }
}
