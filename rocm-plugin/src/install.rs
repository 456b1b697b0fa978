//! Finds the installed ROCm, and the libraries that belong to the same release.

use std::path::{Path, PathBuf};

use stream_executor_gpu::ffi::{Search, SharedLibrary, folders_named_by, python_folders};
use stream_executor_gpu::load_once;
use stream_executor_sdk::Result;

pub(crate) struct Install {
    pub hip: SharedLibrary,
    /// 6 or 7.
    pub major: u32,
    search: Search,
}

impl Install {
    pub fn get() -> Result<&'static Self> {
        load_once!(Install, {
            let opt = |pattern| Search::matching(vec![PathBuf::from("/opt")], pattern);
            let wheels = python_folders(&["_rocm_sdk_*/lib"]);
            let mut search = Search {
                first: folders_named_by(&["ROCM_PATH"], &["lib", "lib64"]),
                last: [
                    vec!["/opt/rocm/lib".into()],
                    opt("rocm/core*/lib"),
                    opt("rocm-*/lib"),
                    wheels,
                ]
                .concat(),
            };
            let fix = "install ROCm 6 or 7, or set ROCM_PATH to where it is";
            // SAFETY: libraries of these names are AMD's.
            let hip = unsafe { search.open(&["libamdhip64.so.7", "libamdhip64.so.6"], fix) }?;
            // With several releases installed, the others have to be those beside the runtime.
            let path = hip.path("hipInit");
            search.first.splice(0..0, path.as_deref().and_then(Path::parent).map(Path::to_owned));
            Ok(Install { major: if hip.soname().ends_with('7') { 7 } else { 6 }, hip, search })
        })
    }

    /// Opens a library by its soname in ROCm 6 and in ROCm 7.
    pub fn open(name: &str, [six, seven]: [&str; 2]) -> Result<SharedLibrary> {
        let Self { major, search, .. } = Self::get()?;
        let fix = format!("install {name} from ROCm {major}, to match the HIP runtime");
        // SAFETY: libraries of these names are AMD's.
        unsafe { search.open(&[if *major == 7 { seven } else { six }], &fix) }
    }
}
