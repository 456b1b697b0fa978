//! Finds the toolkit's libraries of a release that the driver can run.

use stream_executor_gpu::ffi::{Search, SharedLibrary};
use stream_executor_gpu::system::System;
use stream_executor_sdk::Result;

use crate::driver;

/// A library of the toolkit.
pub(crate) struct Component {
    pub name: &'static str,
    /// The library's soname in CUDA 13, and in CUDA 12.
    pub sonames: [&'static str; 2],
    /// The kind of library that needs this component.
    pub serves: &'static str,
    /// The component's folder in the Python packages that do not share one.
    wheel: &'static str,
}

pub(crate) const NVRTC: Component = Component {
    name: "NVRTC",
    sonames: ["libnvrtc.so.13", "libnvrtc.so.12"],
    serves: "kernels",
    wheel: "cuda_nvrtc",
};
pub(crate) const CUBLASLT: Component = Component {
    name: "cuBLASLt",
    sonames: ["libcublasLt.so.13", "libcublasLt.so.12"],
    serves: "blas",
    wheel: "cublas",
};
pub(crate) const CUDNN: Component =
    Component { name: "cuDNN", sonames: ["libcudnn.so.9"; 2], serves: "dnn", wheel: "cudnn" };
pub(crate) const CUFFT: Component = Component {
    name: "cuFFT",
    sonames: ["libcufft.so.12", "libcufft.so.11"],
    serves: "fft",
    wheel: "cufft",
};
pub(crate) const NCCL: Component =
    Component { name: "NCCL", sonames: ["libnccl.so.2"; 2], serves: "collectives", wheel: "nccl" };
pub(crate) const COMPONENTS: &[Component] = &[NVRTC, CUBLASLT, CUDNN, CUFFT, NCCL];

impl Component {
    /// The sonames that a driver for CUDA `major` runs, the newest first.
    pub fn sonames_for(&self, major: i32) -> &[&'static str] {
        let [cuda_13, cuda_12] = self.sonames;
        if major < 13 || cuda_13 == cuda_12 { &self.sonames[1..] } else { &self.sonames }
    }

    pub fn search(&self, system: &System<'_>) -> Search {
        let own_wheel = format!("nvidia/{}/lib", self.wheel);
        let wheels = ["nvidia/cu13/lib", &own_wheel];
        Search {
            first: system.folders_named_by(&["CUDA_PATH", "CUDA_HOME"], &["lib64", "lib"]),
            last: [
                system.python_folders(&wheels),
                vec![system.path("/usr/local/cuda/lib64")],
                system.folders("/usr/local/cuda-*/lib64"),
                system.fallback_python_folders(&wheels),
            ]
            .concat(),
            ..Search::default()
        }
    }

    pub fn fix(&self, major: i32) -> String {
        let package = self.wheel.replace('_', "-");
        // From CUDA 13 on, only the packages of cuDNN and NCCL name the release.
        let suffix = match (major, self.wheel) {
            (..13, _) => "-cu12",
            (_, "cudnn" | "nccl") => "-cu13",
            _ => "",
        };
        format!(
            "`pip install nvidia-{package}{suffix}`, or install {} for CUDA {} and `export CUDA_PATH=` where it is",
            self.name,
            major.min(13)
        )
    }

    /// Names the build that [`Self::open`] would try first, if there is one.
    pub fn build(&self) -> Result<String> {
        let system = &System::LIVE;
        let major = driver::major_version()?;
        let located = self.search(system).locate(system, self.sonames_for(major));
        Ok(located.map(|library| library.build()).unwrap_or_default())
    }

    pub fn open(&self) -> Result<SharedLibrary> {
        let major = driver::major_version()?;
        // SAFETY: libraries of these names are NVIDIA's.
        unsafe { self.search(&System::LIVE).open(self.sonames_for(major), &self.fix(major)) }
    }
}
