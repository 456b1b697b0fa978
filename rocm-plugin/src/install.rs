//! Finds the installed ROCm, and the libraries that belong to the same release.

use std::ffi::c_int;
use std::path::{Path, PathBuf};

use stream_executor_gpu::ffi::{Meaning, Search, SharedLibrary, Statuses};
use stream_executor_gpu::system::{Located, System, file_name, matching};
use stream_executor_gpu::{load_once, vendor_api};
use stream_executor_sdk::{Error, Kind, Result};

vendor_api! {
    /// The one function of HIP that is called before the runtime is known to be usable.
    pub(crate) struct HipVersionApi {
        fn hipRuntimeGetVersion(version: *mut c_int);
    }
}

pub(crate) const HIP_SONAMES: &[&str] = &["libamdhip64.so.7", "libamdhip64.so.6"];
/// The runtime's name in PyTorch's wheel, whatever its version.
const UNVERSIONED_HIP: &str = "libamdhip64.so";
pub(crate) const HIP_FIX: &str = "install a ROCm with HIP 6 or 7 (from AMD's packages, `sudo apt install rocm`, or `amdrocm` in the newer ones), or `export ROCM_PATH=` where it is";

const RUNTIME_WHEEL: &str = "_rocm_sdk_core/lib";
const LIBRARIES_WHEEL: &str = "_rocm_sdk_libraries*/lib";
const PYTORCH_WHEEL: &str = "torch/lib";
/// AMD's development wheel is left out. It has only links to the files of these, and rocBLAS does
/// not find its kernels from there.
const AMD_WHEELS: [&str; 2] = [RUNTIME_WHEEL, LIBRARIES_WHEEL];

/// A library besides the runtime.
pub(crate) struct Component {
    pub name: &'static str,
    /// The library's soname in ROCm 6, and in ROCm 7.
    pub sonames: [&'static str; 2],
    /// The library's sonames in earlier releases, where they differ.
    pub older: &'static [&'static str],
    /// The kind of library that needs this component.
    pub serves: &'static str,
    /// Whether that kind also works without this component.
    pub is_optional: bool,
    package: &'static str,
}

pub(crate) const HIPRTC: Component = Component {
    name: "hiprtc",
    sonames: ["libhiprtc.so.6", "libhiprtc.so.7"],
    older: &["libhiprtc.so.5"],
    serves: "kernels",
    is_optional: false,
    package: "hip-runtime-amd",
};
pub(crate) const ROCBLAS: Component = Component {
    name: "rocBLAS",
    sonames: ["librocblas.so.4", "librocblas.so.5"],
    older: &["librocblas.so.3", "librocblas.so.0"],
    serves: "blas",
    is_optional: false,
    package: "rocblas",
};
pub(crate) const HIPBLASLT: Component = Component {
    name: "hipBLASLt",
    sonames: ["libhipblaslt.so.0", "libhipblaslt.so.1"],
    older: &[],
    serves: "blas",
    is_optional: true,
    package: "hipblaslt",
};
pub(crate) const MIOPEN: Component = Component {
    name: "MIOpen",
    sonames: ["libMIOpen.so.1"; 2],
    older: &[],
    serves: "dnn",
    is_optional: false,
    package: "miopen-hip",
};
pub(crate) const ROCFFT: Component = Component {
    name: "rocFFT",
    sonames: ["librocfft.so.0"; 2],
    older: &[],
    serves: "fft",
    is_optional: false,
    package: "rocfft",
};
pub(crate) const RCCL: Component = Component {
    name: "RCCL",
    sonames: ["librccl.so.1"; 2],
    older: &[],
    serves: "collectives",
    is_optional: false,
    package: "rccl",
};
/// The doctor lists those that are there.
pub(crate) const COMPONENTS: &[Component] = &[HIPRTC, ROCBLAS, HIPBLASLT, MIOPEN, ROCFFT, RCCL];

impl Component {
    pub fn soname(&self, major: u64) -> &'static str {
        let [rocm_6, rocm_7] = self.sonames;
        if major >= 7 { rocm_7 } else { rocm_6 }
    }

    pub fn is_vital(&self) -> bool {
        !self.is_optional && Kind::VITAL.contains(&Kind::new(self.serves))
    }

    pub fn fix(&self) -> String {
        format!(
            "install {} from the runtime's release of ROCm (from AMD's packages, `sudo apt install {}`, or `amdrocm` in the newer ones)",
            self.name, self.package
        )
    }

    pub fn open(&self) -> Result<SharedLibrary> {
        let Install { major, search, .. } = Install::get()?;
        // SAFETY: libraries of these names are AMD's.
        unsafe { search.open(&[self.soname(*major)], &self.fix()) }
    }
}

/// Where the HIP runtime may be, besides the dynamic loader's path.
pub(crate) fn search(system: &System<'_>) -> Search {
    let named = system.folders_named_by(&["ROCM_PATH"], &["lib", "lib64"]);
    let mut last = vec![system.path("/opt/rocm/lib")];
    last.extend(system.folders("/opt/rocm/core*/lib"));
    last.extend(system.folders("/opt/rocm-*/lib"));
    let wheels = [RUNTIME_WHEEL, LIBRARIES_WHEEL, PYTORCH_WHEEL];
    last.extend(system.python_folders(&wheels));
    last.extend(system.fallback_python_folders(&wheels));
    let mut search = Search {
        first: named.iter().flat_map(|folder| installation(folder)).collect(),
        unversioned: last
            .iter()
            .filter(|folder| folder.ends_with(PYTORCH_WHEEL))
            .cloned()
            .collect(),
        last,
    };
    // A framework in this process may have loaded its own runtime under the bare name.
    if let Some(hip) = Search::loaded(system, &[UNVERSIONED_HIP]) {
        let folder = hip.path.parent().map(Path::to_owned);
        search.first.splice(0..0, folder.clone());
        search.unversioned.extend(folder);
    }
    search
}

/// Where the libraries that belong to the runtime `hip` may be. With several releases installed,
/// starting beside it keeps to one.
pub(crate) fn search_beside(system: &System<'_>, hip: &Located) -> Search {
    let mut search = search(system);
    let folder = hip.path.parent().unwrap_or(&hip.path);
    search.first.splice(0..0, installation(folder));
    // Libraries without versions ask for the runtime without one, and would load a second.
    search.unversioned = if is_unversioned(hip) { vec![folder.to_owned()] } else { Vec::new() };
    search
}

pub(crate) fn is_unversioned(library: &Located) -> bool {
    library.path.extension().is_some_and(|extension| extension == "so")
}

/// The folders of libraries in the installation that has `folder`. AMD's wheels have several.
fn installation(folder: &Path) -> Vec<PathBuf> {
    let wheel = folder.parent().filter(|wheel| file_name(wheel).starts_with("_rocm_sdk_"));
    let packages = Vec::from_iter(wheel.and_then(Path::parent).map(Path::to_owned));
    let mut folders: Vec<_> =
        AMD_WHEELS.iter().flat_map(|pattern| matching(packages.clone(), pattern)).collect();
    if !folders.iter().any(|known| known == folder) {
        folders.push(folder.to_owned());
    }
    folders
}

/// The major and minor version of the HIP runtime in `library`.
pub(crate) fn hip_version(library: &SharedLibrary) -> Result<[u64; 2]> {
    let explain = |_| (Meaning::Failure, "the runtime does not tell its version".to_owned());
    // SAFETY: the header test holds this declaration against AMD's.
    let api = unsafe { HipVersionApi::load(library, &[], Statuses { library: "HIP", explain }) }?;
    let mut version = 0;
    // SAFETY: the call only writes `version`, and needs no GPU.
    unsafe { api.hipRuntimeGetVersion(&mut version) }?;
    let major = version / 10_000_000;
    let minor = version / 100_000 % 100;
    Ok([major as u64, minor as u64])
}

/// The HIP runtime that this process uses, and where the libraries of its release are.
pub(crate) struct Install {
    pub hip: SharedLibrary,
    /// HIP's major version. From ROCm 10 on, it is not the release's.
    major: u64,
    search: Search,
}

impl Install {
    pub fn get() -> Result<&'static Self> {
        load_once!(Install, Install::find())
    }

    fn find() -> Result<Self> {
        // SAFETY: libraries of these names are AMD's.
        let hip = unsafe { search(&System::LIVE).open(HIP_SONAMES, HIP_FIX) }?;
        let file = Located { path: hip.path("hipInit").unwrap_or_default() };
        let major = match file.numbers().first() {
            Some(&major) => major,
            None => hip_version(&hip)?[0],
        };
        if !(6..=7).contains(&major) {
            let path = file.path.display();
            return Err(Error::Unavailable(format!("{path} is HIP {major}; {HIP_FIX}")));
        }
        Ok(Self { hip, major, search: search_beside(&System::LIVE, &file) })
    }
}
