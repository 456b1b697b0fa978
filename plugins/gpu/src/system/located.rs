//! A vendor's library as a file, and the version that its name gives.

use std::fs;
use std::path::PathBuf;

use stream_executor_sdk::LibraryReport;

use super::{System, file_name};

/// A library's file, found without loading it.
#[derive(Clone, Debug)]
pub struct Located {
    /// The file's path, which ends in the name that the library is opened by.
    pub path: PathBuf,
}

impl Located {
    /// The name of the file that the soname links to, which has the whole version.
    pub fn full_name(&self) -> String {
        file_name(&self.path.canonicalize().unwrap_or_else(|_| self.path.clone()))
    }

    /// Tells this build from any other, also where the name has no more than the major version.
    pub fn build(&self) -> String {
        let file = fs::metadata(&self.path).ok().map(|file| (file.len(), file.modified().ok()));
        format!("{} {file:?}", self.full_name())
    }

    /// The version: what follows `.so.` in the file's full name.
    pub fn version(&self) -> String {
        let of = |name: String| Some(name.split_once(".so.")?.1.to_owned());
        of(self.full_name()).or_else(|| of(file_name(&self.path))).unwrap_or_default()
    }

    /// The version's numbers.
    pub fn numbers(&self) -> Vec<u64> {
        self.version().split('.').map_while(|part| part.parse().ok()).collect()
    }

    /// The library's entry in the doctor's report.
    pub fn report(&self, system: &System<'_>, name: &str) -> LibraryReport {
        LibraryReport::new(name, system.shown(&self.path), self.version())
    }
}
