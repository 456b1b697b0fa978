//! Finds and opens a vendor's library. It is never unloaded, and never taken from the working
//! directory.

use std::ffi::{CStr, OsStr};
use std::fs;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};
use stream_executor_sdk::{Error, Result};

use crate::system::{Located, System, is_for_another_processor};

/// Where a vendor's libraries may be. One that the process has already loaded comes before all of
/// them, since a second copy would not know the first one's streams and memory.
#[derive(Clone, Debug, Default)]
pub struct Search {
    /// Folders that come before the dynamic loader's own path.
    pub first: Vec<PathBuf>,
    /// Folders that come after the dynamic loader's own path.
    pub last: Vec<PathBuf>,
    /// The folders, among `first` and `last`, in which a library's name may end at `.so`, as in
    /// PyTorch's wheel.
    pub unversioned: Vec<PathBuf>,
}

/// An open library.
#[derive(Debug)]
pub struct SharedLibrary {
    library: ManuallyDrop<Library>,
    name: PathBuf,
}

impl Search {
    /// Opens the first of `sonames` that loads. If none does, the error lists what was tried, and
    /// ends with `fix`.
    ///
    /// # Safety
    /// A library of such a name is the vendor's, whose initializers are sound.
    pub unsafe fn open(&self, sonames: &[&str], fix: &str) -> Result<SharedLibrary> {
        let within = |folders| {
            self.present(folders, sonames).filter(|path| path.is_absolute()).collect::<Vec<_>>()
        };
        let loaded = Self::loaded(&System::LIVE, sonames).map(|library| library.path);
        let bare = sonames.iter().map(PathBuf::from).collect();
        let mut failures = String::new();
        let names =
            [Vec::from_iter(loaded), within(&self.first), bare, within(&self.last)].concat();
        for name in names {
            // SAFETY: a library of this name is the vendor's, whose initializers are sound.
            match unsafe { Library::open(Some(&name), RTLD_LAZY | RTLD_LOCAL) } {
                Ok(library) => {
                    tracing::debug!("opened {}", name.display());
                    return Ok(SharedLibrary { library: ManuallyDrop::new(library), name });
                }
                Err(error) => {
                    let cause = std::error::Error::source(&error)
                        .map_or(error.to_string(), ToString::to_string);
                    if !cause.starts_with(&format!("{}: cannot open", name.display())) {
                        failures += &format!("; {} does not load: {cause}", name.display());
                    }
                }
            }
        }
        Err(Error::Unavailable(format!(
            "{}{failures}; {fix}",
            self.describe_miss(&System::LIVE, sonames)
        )))
    }

    /// The first of `sonames` that this process has loaded, if it runs on `system`.
    pub fn loaded(system: &System<'_>, sonames: &[&str]) -> Option<Located> {
        if !system.is_live() {
            return None;
        }
        sonames.iter().find_map(|soname| super::loader::loaded(soname)).map(|path| Located { path })
    }

    /// The file that [`Self::open`] would try first.
    pub fn locate(&self, system: &System<'_>, sonames: &[&str]) -> Option<Located> {
        // The loader is asked for one name after another, and goes through its whole path for each.
        let loaders = super::loader::folders(system);
        let by_loader =
            sonames.iter().flat_map(|name| self.present(&loaders, std::slice::from_ref(name)));
        let first = self.present(&self.first, sonames);
        let mut paths = first.chain(by_loader).chain(self.present(&self.last, sonames));
        Self::loaded(system, sonames).or_else(|| paths.next().map(|path| Located { path }))
    }

    /// Says where `sonames` were sought.
    pub fn describe_miss(&self, system: &System<'_>, sonames: &[&str]) -> String {
        let folders: String = (self.first.iter().chain(&self.last))
            .map(|f| format!(", {}", system.shown(f).display()))
            .collect();
        format!("found no usable {} in the loader's path{folders}", sonames.join(" or "))
    }

    /// The files in `folders` that have one of `sonames`.
    fn present<'a>(
        &'a self,
        folders: &'a [PathBuf],
        sonames: &'a [&str],
    ) -> impl Iterator<Item = PathBuf> {
        let candidates = |folder: &PathBuf| {
            let mut names = sonames.to_vec();
            if self.unversioned.contains(folder) {
                names.extend(sonames.iter().map(|soname| without_version(soname)));
            }
            names.into_iter().map(|name| folder.join(name)).collect::<Vec<_>>()
        };
        folders
            .iter()
            .flat_map(candidates)
            .filter(|path| path.exists() && !is_for_another_processor(path))
    }
}

/// `libname.so` for `libname.so.7`.
fn without_version(soname: &str) -> &str {
    soname.find(".so.").map_or(soname, |start| &soname[..start + ".so".len()])
}

impl SharedLibrary {
    /// Resolves a function.
    ///
    /// # Safety
    /// `F` is its type.
    pub unsafe fn function<F: Copy>(&self, symbol: &str) -> Result<F> {
        // SAFETY: `F` is the function's type. The library stays loaded, so the pointer stays valid.
        unsafe { self.library.get::<F>(symbol) }.map(|function| *function).map_err(|_| {
            let name = self.name.display();
            Error::Unavailable(format!(
                "{name} lacks {symbol}, so it is too old; install a newer one"
            ))
        })
    }

    /// Loads the files whose names start with `prefix` from beside the one that holds `symbol`, so
    /// that the library later finds them by their bare names.
    pub fn preload_neighbours(&self, symbol: &str, prefix: &str) {
        let Some(path) = self.path(symbol) else { return };
        let Some(folder) = path.parent() else { return };
        let Ok(entries) = fs::read_dir(folder) else { return };
        for entry in entries.flatten() {
            if !entry.file_name().as_bytes().starts_with(prefix.as_bytes()) {
                continue;
            }
            // SAFETY: the file is part of the vendor's library that is already loaded.
            match unsafe { Library::open(Some(entry.path()), RTLD_LAZY | RTLD_LOCAL) } {
                Ok(library) => std::mem::forget(library),
                Err(error) => tracing::debug!("cannot load {}: {error}", entry.path().display()),
            }
        }
    }

    /// As [`Located::build`], for the file that holds `symbol`.
    pub fn version(&self, symbol: &str) -> String {
        self.path(symbol).map(|path| Located { path }.build()).unwrap_or_default()
    }

    /// The file that holds `symbol`, as the dynamic loader names it.
    pub fn path(&self, symbol: &str) -> Option<PathBuf> {
        let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
        // SAFETY: the address is only looked up, and zeros are a valid `Dl_info`.
        unsafe {
            libc::dladdr(self.function(symbol).ok()?, info.as_mut_ptr());
            let name = Some(info.assume_init().dli_fname).filter(|name| !name.is_null())?;
            Some(OsStr::from_bytes(CStr::from_ptr(name).to_bytes()).into())
        }
    }
}
