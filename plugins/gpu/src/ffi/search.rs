//! Finds and opens a vendor's library. It is never unloaded, and never taken from the working
//! directory.

use std::ffi::{CStr, OsStr};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};
use stream_executor_sdk::{Error, Result};

/// Where a vendor's libraries may be.
#[derive(Clone, Debug, Default)]
pub struct Search {
    /// Folders that come before the dynamic loader's own path.
    pub first: Vec<PathBuf>,
    /// Folders that come after it.
    pub last: Vec<PathBuf>,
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
        let within = |folders: &[PathBuf]| -> Vec<PathBuf> {
            let paths =
                folders.iter().flat_map(|folder| sonames.iter().map(|name| folder.join(name)));
            paths.filter(|path| path.is_absolute() && path.exists()).collect()
        };
        let bare = sonames.iter().map(PathBuf::from).collect();
        let mut failures = String::new();
        for name in [within(&self.first), bare, within(&self.last)].concat() {
            // SAFETY: the caller's promise.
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
        let folders: String =
            (self.first.iter().chain(&self.last)).map(|f| format!(", {}", f.display())).collect();
        Err(Error::Unavailable(format!(
            "found no usable {} (looked in the loader's path{folders}){failures}; {fix}",
            sonames.join(" or ")
        )))
    }
}

impl SharedLibrary {
    /// Resolves a function.
    ///
    /// # Safety
    /// `F` is its type.
    pub unsafe fn function<F: Copy>(&self, symbol: &str) -> Result<F> {
        // SAFETY: the caller's promise. The library stays loaded, so the pointer stays valid.
        unsafe { self.library.get::<F>(symbol) }.map(|function| *function).map_err(|_| {
            let name = self.name.display();
            Error::Unavailable(format!(
                "{name} lacks {symbol}, so it is too old; install a newer one"
            ))
        })
    }

    /// The name that it was opened by, without any folder.
    pub fn soname(&self) -> String {
        self.name.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Loads the files whose names start with `prefix` from beside the one that holds `symbol`, so
    /// that the library later finds them by their bare names.
    pub fn preload_neighbours(&self, symbol: &str, prefix: &str) {
        let path = self.path(symbol);
        let entries =
            path.as_deref().and_then(Path::parent).and_then(|folder| fs::read_dir(folder).ok());
        let neighbours = entries.into_iter().flatten().flatten();
        for entry in
            neighbours.filter(|entry| entry.file_name().as_bytes().starts_with(prefix.as_bytes()))
        {
            // SAFETY: it is part of the library that is already loaded.
            match unsafe { Library::open(Some(entry.path()), RTLD_LAZY | RTLD_LOCAL) } {
                Ok(library) => std::mem::forget(library),
                Err(error) => tracing::debug!("cannot load {}: {error}", entry.path().display()),
            }
        }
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

/// Each of `inside`, below the folder that each of `variables` names.
pub fn folders_named_by(variables: &[&str], inside: &[&str]) -> Vec<PathBuf> {
    let roots = variables.iter().filter_map(env::var_os).filter(|root| !root.is_empty());
    let roots = roots.filter_map(|root| std::path::absolute(root).ok());
    roots.flat_map(|root| inside.iter().map(move |folder| root.join(folder))).collect()
}

/// The folders at `patterns` below `site-packages` in the active Python environments. A pattern's
/// part that ends in `*` matches any name that starts with the rest.
pub fn python_folders(patterns: &[&str]) -> Vec<PathBuf> {
    let mut roots = folders_named_by(&["VIRTUAL_ENV", "CONDA_PREFIX"], &[""]);
    let path = env::var_os("PATH").unwrap_or_default();
    let python =
        env::split_paths(&path).find(|bin| bin.is_absolute() && bin.join("python3").exists());
    roots.extend(python.as_deref().and_then(Path::parent).map(Path::to_owned));
    roots.dedup();
    let patterns = patterns.iter().map(|pattern| format!("lib/python3*/site-packages/{pattern}"));
    patterns.flat_map(|pattern| Search::matching(roots.clone(), &pattern)).collect()
}

impl Search {
    /// The folders at `pattern` below `roots`, those with later names first. A part that ends in `*`
    /// matches any name that starts with the rest.
    pub fn matching(roots: Vec<PathBuf>, pattern: &str) -> Vec<PathBuf> {
        pattern.split('/').fold(roots, |folders, part| {
            let children = |folder: PathBuf| match part.strip_suffix('*') {
                None => vec![folder.join(part)],
                Some(start) => {
                    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
                    let entries = entries
                        .filter(|entry| entry.file_name().as_bytes().starts_with(start.as_bytes()));
                    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
                    paths.sort_by(|a, b| b.cmp(a));
                    paths
                }
            };
            folders.into_iter().flat_map(children).filter(|folder| folder.is_dir()).collect()
        })
    }
}
