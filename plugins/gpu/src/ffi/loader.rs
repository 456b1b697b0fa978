//! What the dynamic loader has loaded, and the folders in which it looks for a bare name.

use std::ffi::{CStr, CString, OsStr, c_char, c_uint};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use crate::system::{System, entries, read_text};

/// The file of the library that this process has already loaded under `soname`, if it has one.
pub(super) fn loaded(soname: &str) -> Option<PathBuf> {
    /// The start of `link_map`.
    #[repr(C)]
    struct LinkMap {
        _address: usize,
        name: *const c_char,
    }

    let soname = CString::new(soname).ok()?;
    // SAFETY: with `RTLD_NOLOAD` nothing is loaded, so no initializer runs.
    let handle = unsafe { libc::dlopen(soname.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    if handle.is_null() {
        return None;
    }
    let mut map: *const LinkMap = std::ptr::null();
    // SAFETY: the handle is open, and this request writes one pointer.
    if unsafe { libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut map).cast()) } != 0 {
        return None;
    }
    // SAFETY: the map and its name live as long as the library, and the handle is never closed.
    let name = unsafe { CStr::from_ptr((*map).name) };
    Some(OsStr::from_bytes(name.to_bytes()).into())
}

pub(super) fn folders(system: &System<'_>) -> Vec<PathBuf> {
    let triple = format!("{}-linux-gnu", std::env::consts::ARCH);
    let defaults = [
        format!("/usr/lib/{triple}"),
        format!("/lib/{triple}"),
        "/usr/lib64".into(),
        "/usr/lib".into(),
    ];
    let defaults = defaults.map(|folder| system.path(folder));
    let mut folders =
        if system.is_live() { this_process() } else { system.listed_in("LD_LIBRARY_PATH") };
    // The loader reads its cache, made from these files, ahead of its own defaults.
    let first_default =
        folders.iter().position(|folder| folder.starts_with("/lib")).unwrap_or(folders.len());
    let files = [system.path("/etc/ld.so.conf")]
        .into_iter()
        .chain(entries(&system.path("/etc/ld.so.conf.d")));
    let texts: Vec<_> = files.filter_map(|file| read_text(&file)).collect();
    let configured = texts
        .iter()
        .flat_map(|text| text.lines())
        .map(str::trim)
        .filter(|line| line.starts_with('/'));
    folders.splice(first_default..first_default, configured.map(|folder| system.path(folder)));
    folders.into_iter().chain(defaults).collect()
}

/// This program's run path, `LD_LIBRARY_PATH` and the loader's defaults.
fn this_process() -> Vec<PathBuf> {
    /// The start of `Dl_serinfo`. The entries, and then their names, follow it.
    #[repr(C)]
    #[derive(Clone, Copy)]
    struct Info {
        bytes: usize,
        count: c_uint,
    }
    #[repr(C)]
    #[derive(Clone, Copy)]
    struct Entry {
        name: *const c_char,
        _flags: c_uint,
    }

    let mut header = [Info { bytes: 0, count: 0 }; 2];
    // SAFETY: the program's handle is always valid. The second call is given as many bytes as the
    // first asked for, and fills them with `count` entries whose names lie within them.
    unsafe {
        let program = libc::dlopen(std::ptr::null(), libc::RTLD_LAZY);
        if libc::dlinfo(program, libc::RTLD_DI_SERINFOSIZE, header.as_mut_ptr().cast()) != 0 {
            return Vec::new();
        }
        let mut whole = vec![header[0]; header[0].bytes / size_of::<Info>() + 2];
        if libc::dlinfo(program, libc::RTLD_DI_SERINFO, whole.as_mut_ptr().cast()) != 0 {
            return Vec::new();
        }
        let paths = std::slice::from_raw_parts(
            whole.as_ptr().add(1).cast::<Entry>(),
            header[0].count as usize,
        );
        let names =
            paths.iter().map(|entry| OsStr::from_bytes(CStr::from_ptr(entry.name).to_bytes()));
        names.map(PathBuf::from).filter(|folder| folder.is_absolute()).collect()
    }
}
