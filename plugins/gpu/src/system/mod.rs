//! The files of this machine, or of a copy of one, as the loader and the doctor both read them.

mod access;
mod capture;
mod located;
mod pci;

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

pub use access::{Access, Advice};
pub use capture::Capture;
pub use located::Located;
pub(crate) use located::is_for_another_processor;
pub use pci::Card;

/// Where pip puts packages below a prefix by default.
const SITE_PACKAGES: &str = "lib/python3*/site-packages";
/// The folders of Python packages below a prefix: pip's default, that of Debian and Ubuntu, and
/// that of Fedora.
const PACKAGE_FOLDERS: [&str; 3] =
    [SITE_PACKAGES, "lib/python3*/dist-packages", "lib64/python3*/site-packages"];

/// A machine's files. Every path that it gives can be opened here, and [`Self::shown`] turns one
/// back into what that machine calls it.
#[derive(Clone, Copy, Debug)]
pub struct System<'a> {
    root: Option<&'a Path>,
}

impl<'a> System<'a> {
    /// The machine that this process runs on.
    pub const LIVE: System<'static> = System { root: None };

    /// The copy below `root`, or this machine.
    pub fn new(root: Option<&'a Path>) -> Self {
        Self { root }
    }

    /// Whether this is the machine that this process runs on.
    pub fn is_live(&self) -> bool {
        self.root.is_none()
    }

    /// Where the machine's `path` is.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        self.root.map_or_else(
            || path.to_owned(),
            |root| root.join(path.strip_prefix("/").unwrap_or(path)),
        )
    }

    /// What the machine calls a path from [`Self::path`].
    pub fn shown(&self, path: &Path) -> PathBuf {
        let inside = self.root.and_then(|root| path.strip_prefix(root).ok());
        inside.map_or_else(|| path.to_owned(), |inside| Path::new("/").join(inside))
    }

    /// The trimmed text of the machine's file.
    pub fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        read_text(&self.path(path))
    }

    /// The machine's folders at an absolute `pattern`; see [`matching`].
    pub fn folders(&self, pattern: &str) -> Vec<PathBuf> {
        matching(vec![self.path("/")], pattern.trim_start_matches('/'))
    }

    /// The folder that a variable names, unless it is unset or empty.
    pub fn named_by(&self, variable: &str) -> Option<PathBuf> {
        let value = env::var_os(variable).filter(|value| !value.is_empty())?;
        if self.is_live() { std::path::absolute(value).ok() } else { Some(self.path(value)) }
    }

    /// Each of `inside`, below the folder that each of `variables` names.
    pub fn folders_named_by(&self, variables: &[&str], inside: &[&str]) -> Vec<PathBuf> {
        let roots = variables.iter().filter_map(|variable| self.named_by(variable));
        roots.flat_map(|root| inside.iter().map(move |folder| root.join(folder))).collect()
    }

    /// The absolute folders in a variable such as `PATH`.
    pub fn listed_in(&self, variable: &str) -> Vec<PathBuf> {
        let list = env::var_os(variable).unwrap_or_default();
        env::split_paths(&list)
            .filter(|folder| folder.is_absolute())
            .map(|folder| self.path(folder))
            .collect()
    }

    /// conda's libraries, then the folders at `patterns` in the active Python environments'
    /// packages.
    pub fn python_folders(&self, patterns: &[&str]) -> Vec<PathBuf> {
        let packages = matching(self.active_python_prefixes(), SITE_PACKAGES);
        let mut folders = self.folders_named_by(&["CONDA_PREFIX"], &["lib"]);
        for pattern in patterns {
            extend_distinct(&mut folders, matching(packages.clone(), pattern));
        }
        folders
    }

    /// The folders at `patterns` wherever else pip installs: in a distribution's own layout, for
    /// the user, and for the machine. Stray wheels collect there, so these come after all other
    /// places.
    pub fn fallback_python_folders(&self, patterns: &[&str]) -> Vec<PathBuf> {
        let mut prefixes = self.active_python_prefixes();
        let default_user_base = || Some(self.named_by("HOME")?.join(".local"));
        prefixes.extend(self.named_by("PYTHONUSERBASE").or_else(default_user_base));
        prefixes.push(self.path("/usr/local"));

        let mut folders = Vec::new();
        for prefix in prefixes {
            let layouts = PACKAGE_FOLDERS.iter();
            let packages: Vec<_> =
                layouts.flat_map(|layout| matching(vec![prefix.clone()], layout)).collect();
            for pattern in patterns {
                extend_distinct(&mut folders, matching(packages.clone(), pattern));
            }
        }
        let active = self.python_folders(patterns);
        folders.retain(|folder| !active.contains(folder));
        folders
    }

    /// The virtual environment, conda's, and that of the first `python3` on `PATH`.
    fn active_python_prefixes(&self) -> Vec<PathBuf> {
        let mut prefixes: Vec<_> =
            ["VIRTUAL_ENV", "CONDA_PREFIX"].iter().filter_map(|name| self.named_by(name)).collect();
        let python = self.listed_in("PATH").into_iter().find(|bin| bin.join("python3").exists());
        prefixes.extend(python.as_deref().and_then(Path::parent).map(Path::to_owned));
        prefixes
    }

    /// Whether the machine is Linux under Windows, which has neither vendor's kernel driver.
    pub fn is_wsl(&self) -> bool {
        self.path("/dev/dxg").exists()
            || self.read("/proc/version").is_some_and(|version| version.contains("-microsoft-"))
    }
}

fn extend_distinct(folders: &mut Vec<PathBuf>, more: Vec<PathBuf>) {
    for folder in more {
        if !folders.contains(&folder) {
            folders.push(folder);
        }
    }
}

/// The trimmed text of a regular file. Reading anything else might never end.
pub fn read_text(path: &Path) -> Option<String> {
    if !path.is_file() {
        return None;
    }
    let bytes = fs::read(path).ok()?;
    Some(String::from_utf8_lossy(&bytes).trim().to_owned())
}

/// The entries of a folder, sorted. One that cannot be read has none.
pub fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// The last part of a path, as text.
pub fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// The folders at `pattern` below `roots`, those with higher versions first. A part that ends in
/// `*` matches any name that starts with the rest.
pub fn matching(roots: Vec<PathBuf>, pattern: &str) -> Vec<PathBuf> {
    pattern.split('/').fold(roots, |folders, part| {
        let children = |folder: PathBuf| match part.strip_suffix('*') {
            None => vec![folder.join(part)],
            Some(start) => {
                let fits = |path: &PathBuf| {
                    path.file_name()
                        .is_some_and(|name| name.as_bytes().starts_with(start.as_bytes()))
                };
                let mut paths: Vec<_> = entries(&folder).into_iter().filter(fits).collect();
                paths.sort_by_cached_key(|path| numbers_in(&file_name(path)));
                paths.reverse();
                paths
            }
        };
        folders.into_iter().flat_map(children).filter(|folder| folder.is_dir()).collect()
    })
}

/// The numbers in a name, so that `core-10.0` sorts after `core-7.14`.
fn numbers_in(name: &str) -> Vec<u64> {
    name.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect()
}
