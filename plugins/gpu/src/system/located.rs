//! A vendor's library as a file, and the version that its name gives.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use stream_executor_sdk::LibraryReport;

use super::{Advice, System, file_name};

const ELF_MAGIC: &[u8] = b"\x7fELF";
pub(super) const ELF_HEADER_BYTES: usize = 64;
/// Where an ELF header names its processor, and the number of ours.
const ELF_MACHINE: usize = 18;
/// Where an ELF header has the offset of the table of sections.
const ELF_SECTIONS: usize = 40;
const OWN_MACHINE: u16 =
    if cfg!(target_arch = "aarch64") { libc::EM_AARCH64 } else { libc::EM_X86_64 };

/// The first bytes of a regular file, as many as an ELF header has.
fn header(path: &Path) -> Vec<u8> {
    let mut header = Vec::new();
    if path.is_file() {
        // A file that cannot be read has no header.
        _ = File::open(path)
            .and_then(|file| file.take(ELF_HEADER_BYTES as u64).read_to_end(&mut header));
    }
    header
}

/// Whether it is a library for another processor, such as a 32-bit one. The loader passes over those.
pub(crate) fn is_for_another_processor(path: &Path) -> bool {
    let header = header(path);
    let machine = header.get(ELF_MACHINE..ELF_MACHINE + 2);
    header.starts_with(ELF_MAGIC) && machine.is_some_and(|it| it != OWN_MACHINE.to_le_bytes())
}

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

    /// What is wrong with the file's contents, if anything.
    pub(super) fn damage(&self, system: &System<'_>) -> Option<&'static str> {
        let header = header(&self.path);
        // A copy of a machine's files has short placeholders for libraries.
        if !system.is_live() && header.len() < ELF_HEADER_BYTES {
            return None;
        }
        if header.is_empty() {
            return Some("is empty");
        }
        if !header.starts_with(ELF_MAGIC) || header.len() < ELF_HEADER_BYTES {
            return Some("is no shared library");
        }
        // The table of sections ends a whole file.
        let sections = u64::from_le_bytes(*header[ELF_SECTIONS..].first_chunk()?);
        (sections > self.path.metadata().ok()?.len()).then_some("is cut short")
    }

    /// Why the file cannot be loaded as the library that its name says, if it cannot. `install` says
    /// how to get that library.
    pub fn defect(&self, system: &System<'_>, install: &str) -> Option<Advice> {
        let is_barred = self.path.is_file()
            && File::open(&self.path).is_err_and(|it| it.kind() == ErrorKind::PermissionDenied);
        if is_barred {
            let path = system.shown(&self.path);
            return Some(Advice {
                message: format!("this user may not read {}", path.display()),
                fix: format!("`sudo chmod a+r {}`", path.display()),
            });
        }
        let message = self.mismatch(system)?;
        Some(Advice { message, fix: format!("remove that file, and {install}") })
    }

    /// How the file is not the library that its name says, if it is not.
    fn mismatch(&self, system: &System<'_>) -> Option<String> {
        let path = system.shown(&self.path);
        if let Some(damage) = self.damage(system) {
            return Some(format!("{} {damage}", path.display()));
        }
        let name = file_name(&self.path);
        let named: u64 = name.split_once(".so.")?.1.parse().ok()?;
        // NVIDIA's driver is named by its release, whatever its soname.
        let is_renamed = !name.starts_with("libcuda.so")
            && self.numbers().first().is_some_and(|&real| real != named);
        is_renamed.then(|| {
            format!(
                "{} is a link to {}, which is another major version",
                path.display(),
                self.full_name()
            )
        })
    }

    /// The library's entry in the doctor's report.
    pub fn report(&self, system: &System<'_>, name: &str) -> LibraryReport {
        LibraryReport::new(name, system.shown(&self.path), self.version())
    }
}
