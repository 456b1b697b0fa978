//! The installation that the plugin would load, and its versions as far as its files tell them.

use std::path::PathBuf;

use stream_executor_gpu::ffi::Search;
use stream_executor_gpu::system::{Located, System, read_text};

use crate::install::{self, Component, HIP_SONAMES, ROCBLAS};
use crate::tensile;

/// The major versions of HIP that cannot be used, but are named if nothing else is installed.
const OTHER_MAJORS: [u64; 6] = [5, 8, 9, 10, 11, 12];

/// An installation of ROCm as its files show it. None of its libraries is loaded.
pub(super) struct Installation {
    pub hip: Located,
    /// HIP's major version. From ROCm 10 on, it is not the release's.
    pub major: u64,
    pub search: Search,
}

impl Installation {
    pub fn new(system: &System<'_>) -> Option<Self> {
        let search = install::search(system);
        let unusable = || {
            let sonames = OTHER_MAJORS.map(|major| format!("libamdhip64.so.{major}"));
            sonames.iter().find_map(|soname| search.locate(system, &[soname]))
        };
        let hip = search.locate(system, HIP_SONAMES).or_else(unusable)?;
        // A runtime whose file has no version, as in PyTorch's wheel, is taken for HIP 7, since the
        // doctor does not load it to ask. Its libraries have no versions in their names either, so
        // they are found even if that guess is wrong.
        let major = hip_numbers(&hip).first().copied().unwrap_or(7);
        Some(Self { major, search: install::search_beside(system, &hip), hip })
    }

    pub fn component(&self, system: &System<'_>, component: &Component) -> Option<Located> {
        self.search.locate(system, &[component.soname(self.major)])
    }

    /// HIP's major and minor version.
    pub fn hip_version(&self) -> Option<[u64; 2]> {
        let of_release = || release_around(&self.hip).filter(|[major, _]| *major == self.major);
        hip_numbers(&self.hip).first_chunk().copied().or_else(of_release)
    }

    /// The major and minor release of ROCm.
    pub fn release(&self) -> Option<[u64; 2]> {
        release_around(&self.hip).or_else(|| self.hip_version())
    }

    /// The release's whole name, as in `7.2.1-83`, and the file that has it.
    pub fn release_name(&self) -> Option<(String, PathBuf)> {
        let file = version_file(&self.hip)?;
        let name = read_text(&file).filter(|name| !leading_numbers(name).is_empty())?;
        Some((name.lines().next()?.escape_debug().to_string(), file))
    }

    /// HIP's whole version, as far as its files tell it.
    pub fn hip_version_name(&self) -> String {
        let numbers: Vec<_> = hip_numbers(&self.hip).iter().map(u64::to_string).collect();
        let named = self.hip.version();
        if named.is_empty() { numbers.join(".") } else { named }
    }

    /// Whether `library` lies in an installation of another major release than the runtime's.
    pub fn is_of_another_release(&self, library: &Located) -> bool {
        let Some([theirs, _]) = release_around(library) else { return false };
        match release_around(&self.hip) {
            Some([ours, _]) => theirs != ours,
            // Every release from 7 on has HIP 7.
            None => theirs.min(7) != self.major,
        }
    }

    /// Whether rocBLAS is there, with kernels for `processor`.
    pub fn has_kernels(&self, system: &System<'_>, processor: &str) -> bool {
        self.component(system, &ROCBLAS).is_some_and(|rocblas| {
            tensile::installed(system, &rocblas.path).iter().any(|other| other == processor)
        })
    }
}

/// The runtime's version, from its file's name or else from the PyTorch that it came with.
fn hip_numbers(hip: &Located) -> Vec<u64> {
    let from_pytorch = || {
        let text = read_text(&hip.path.parent()?.parent()?.join("version.py"))?;
        let line = text.lines().find(|line| line.starts_with("hip"))?;
        Some(leading_numbers(line.split(['\'', '"']).nth(1)?))
    };
    let named = hip.numbers();
    if named.is_empty() { from_pytorch().unwrap_or_default() } else { named }
}

fn version_file(library: &Located) -> Option<PathBuf> {
    Some(library.path.parent()?.parent()?.join(".info/version"))
}

/// The release of the installation that holds `library`.
fn release_around(library: &Located) -> Option<[u64; 2]> {
    let text = read_text(&version_file(library)?)?;
    leading_numbers(&text).first_chunk().copied()
}

fn leading_numbers(version: &str) -> Vec<u64> {
    version.split(['.', '-']).map_while(|part| part.parse().ok()).collect()
}
