//! Both ends of a diagnosis on its way over the C ABI.

use std::ffi::{CStr, CString, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;

use stream_executor_abi::{self as abi, Growable};

use crate::ffi::{c_string, put, sink, string};
use crate::{Diagnosis, Finding, GpuReport, LibraryReport, Result, Severity};

/// A path as C has it. No path can hold a NUL, so one that does becomes one that does not exist.
pub fn c_path(path: &Path) -> CString {
    CString::new(path.as_os_str().as_bytes()).unwrap_or_else(|_| c_string(&path.to_string_lossy()))
}

/// # Safety
/// `text` is null, or a C string that outlives `'a`.
pub(super) unsafe fn path<'a>(text: abi::Text) -> Option<&'a Path> {
    if text.is_null() {
        return None;
    }
    // SAFETY: `text` is not null here, so it is a C string that outlives `'a`.
    let bytes = unsafe { CStr::from_ptr(text) }.to_bytes();
    Some(Path::new(OsStr::from_bytes(bytes)))
}

/// # Safety
/// The sinks of `to` are valid.
pub(super) unsafe fn send(diagnosis: &Diagnosis, to: &abi::Examination) {
    // SAFETY: the sinks are valid, and each is given the items that the C header names for it.
    unsafe {
        for gpu in &diagnosis.gpus {
            let target = c_string(&gpu.target);
            let effective_target = c_string(&gpu.effective_target);
            put(
                to.gpus,
                &abi::GpuReport {
                    struct_size: abi::GpuReport::SIZE,
                    target: target.as_ptr(),
                    effective_target: effective_target.as_ptr(),
                    ordinal: gpu.ordinal.map_or(-1, |ordinal| ordinal as i32),
                    usable: gpu.usable.into(),
                },
            );
        }
        for library in &diagnosis.libraries {
            let texts =
                [c_string(&library.name), c_path(&library.path), c_string(&library.version)];
            let [name, path, version] = texts.each_ref().map(|text| text.as_ptr());
            put(
                to.libraries,
                &abi::LibraryReport { struct_size: abi::LibraryReport::SIZE, name, path, version },
            );
        }
        for finding in &diagnosis.findings {
            let texts = [&finding.code, &finding.message, &finding.fix].map(|text| c_string(text));
            let [code, message, fix] = texts.each_ref().map(|text| text.as_ptr());
            let severity = finding.severity as i32;
            put(
                to.findings,
                &abi::Finding { struct_size: abi::Finding::SIZE, code, message, fix, severity },
            );
        }
        for checked in &diagnosis.checked {
            put(to.checked, c_string(checked).as_ptr());
        }
    }
}

/// Collects what `call` puts into an examination's sinks.
///
/// # Safety
/// `call` puts only the items that the header names.
pub unsafe fn receive(
    root: Option<&Path>,
    call: impl FnOnce(&abi::Examination) -> Result<()>,
) -> Result<Diagnosis> {
    let mut diagnosis = Diagnosis::default();
    let root = root.map(c_path);
    let Diagnosis { gpus, libraries, findings, checked } = &mut diagnosis;
    // SAFETY: `call` puts into each sink only the items that the C header names, with valid
    // strings.
    unsafe {
        call(&abi::Examination {
            struct_size: abi::Examination::SIZE,
            root: root.as_ref().map_or(ptr::null(), |root| root.as_ptr()),
            gpus: sink(&mut |item: *const c_void| {
                let abi::GpuReport { target, effective_target, ordinal, usable, .. } =
                    Growable::read(item.cast());
                let target = string(target);
                let effective_target = string(effective_target);
                gpus.push(GpuReport {
                    target,
                    effective_target,
                    ordinal: ordinal.try_into().ok(),
                    usable: usable != 0,
                });
            }),
            libraries: sink(&mut |item: *const c_void| {
                let raw = abi::LibraryReport::read(item.cast());
                libraries.push(LibraryReport::new(
                    string(raw.name),
                    path(raw.path).unwrap_or(Path::new("")),
                    string(raw.version),
                ));
            }),
            findings: sink(&mut |item: *const c_void| {
                let raw = abi::Finding::read(item.cast());
                let severity = [Severity::Error, Severity::Warning]
                    .into_iter()
                    .find(|&known| known as i32 == raw.severity);
                findings.push(Finding::new(
                    severity.unwrap_or(Severity::Info),
                    &string(raw.code),
                    string(raw.message),
                    string(raw.fix),
                ));
            }),
            checked: sink(&mut |item: *const c_void| checked.push(string(item.cast()))),
        })?;
    }
    Ok(diagnosis)
}
