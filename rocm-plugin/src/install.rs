//! Finds the installed ROCm, and the libraries that belong to the same release.

use stream_executor_gpu::ffi::{Search, SharedLibrary};
use stream_executor_gpu::load_once;
use stream_executor_gpu::system::System;
use stream_executor_sdk::{Kind, Result};

pub(crate) const HIP_SONAMES: &[&str] = &["libamdhip64.so.7", "libamdhip64.so.6"];
pub(crate) const HIP_FIX: &str = "install ROCm 6 or 7 (`sudo apt install rocm` from AMD's packages), or `export ROCM_PATH=` where it is";

/// A library besides the runtime.
pub(crate) struct Component {
    pub name: &'static str,
    /// In ROCm 6, and in ROCm 7.
    pub sonames: [&'static str; 2],
    /// In earlier releases, where they differ.
    pub older: &'static [&'static str],
    /// The kind that needs it.
    pub serves: &'static str,
    package: &'static str,
}

pub(crate) const HIPRTC: Component = Component {
    name: "hiprtc",
    sonames: ["libhiprtc.so.6", "libhiprtc.so.7"],
    older: &["libhiprtc.so.5"],
    serves: "kernels",
    package: "hip-runtime-amd",
};
pub(crate) const ROCBLAS: Component = Component {
    name: "rocBLAS",
    sonames: ["librocblas.so.4", "librocblas.so.5"],
    older: &["librocblas.so.3", "librocblas.so.0"],
    serves: "blas",
    package: "rocblas",
};
/// Products work without it.
#[allow(dead_code)]
pub(crate) const HIPBLASLT: Component = Component {
    name: "hipBLASLt",
    sonames: ["libhipblaslt.so.0", "libhipblaslt.so.1"],
    older: &[],
    serves: "blas",
    package: "hipblaslt",
};
pub(crate) const MIOPEN: Component = Component {
    name: "MIOpen",
    sonames: ["libMIOpen.so.1"; 2],
    older: &[],
    serves: "dnn",
    package: "miopen-hip",
};
pub(crate) const ROCFFT: Component = Component {
    name: "rocFFT",
    sonames: ["librocfft.so.0"; 2],
    older: &[],
    serves: "fft",
    package: "rocfft",
};
pub(crate) const RCCL: Component = Component {
    name: "RCCL",
    sonames: ["librccl.so.1"; 2],
    older: &[],
    serves: "collectives",
    package: "rccl",
};
/// What work on one GPU needs.
pub(crate) const COMPONENTS: &[Component] = &[HIPRTC, ROCBLAS, MIOPEN, ROCFFT];

impl Component {
    pub fn soname(&self, major: u64) -> &'static str {
        self.sonames[usize::from(major >= 7)]
    }

    pub fn is_vital(&self) -> bool {
        Kind::VITAL.contains(&Kind::new(self.serves))
    }

    pub fn fix(&self, major: u64) -> String {
        format!(
            "install {} from ROCm {major} (`sudo apt install {}` from AMD's packages)",
            self.name, self.package
        )
    }

    pub fn open(&self) -> Result<SharedLibrary> {
        let Install { major, search, .. } = Install::get()?;
        // SAFETY: libraries of these names are AMD's.
        unsafe { search.open(&[self.soname(*major)], &self.fix(*major)) }
    }
}

/// Where ROCm may be, besides the dynamic loader's path.
pub(crate) fn search(system: &System<'_>) -> Search {
    let amds = [
        vec![system.path("/opt/rocm/lib")],
        system.folders("/opt/rocm/core*/lib"),
        system.folders("/opt/rocm-*/lib"),
    ];
    Search {
        first: system.folders_named_by(&["ROCM_PATH"], &["lib", "lib64"]),
        last: [amds.concat(), system.python_folders(&["_rocm_sdk_*/lib", "torch/lib"])].concat(),
    }
}

pub(crate) struct Install {
    pub hip: SharedLibrary,
    major: u64,
    search: Search,
}

impl Install {
    pub fn get() -> Result<&'static Self> {
        load_once!(Install, {
            let search = search(&System::LIVE);
            // SAFETY: libraries of these names are AMD's.
            let hip = unsafe { search.open(HIP_SONAMES, HIP_FIX) }?;
            let search = search.beside(&hip.path("hipInit").unwrap_or_default());
            Ok(Install { major: if hip.soname() == HIP_SONAMES[0] { 7 } else { 6 }, hip, search })
        })
    }
}
