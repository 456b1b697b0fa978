//! Opens a plugin library, and collects the entries that a plugin registers.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use stream_executor_abi::{self as abi, Growable};
use stream_executor_sdk::{self as sdk, ffi};

use super::{RawFactory, RawPlatform, call, log};
use crate::{Error, LoadFailure, Result};

/// What one plugin offers. Dropping it releases all of that.
pub(crate) struct Entries {
    pub plugin: String,
    pub platforms: Vec<Arc<RawPlatform>>,
    pub factories: Vec<Arc<RawFactory>>,
}

impl Entries {
    /// Runs a plugin's registration. `origin` names it in errors.
    ///
    /// # Safety
    /// `table` is a plugin that keeps the header's rules.
    pub unsafe fn collect(table: *const abi::Plugin, origin: &str) -> Result<Self> {
        // SAFETY: a plugin's table of any major version opens with its size and its number.
        let table = unsafe { abi::Plugin::read(table) };
        if table.abi_major != abi::ABI_MAJOR {
            return Err(Error::AbiMismatch {
                plugin: origin.to_owned(),
                found: table.abi_major,
                expected: abi::ABI_MAJOR,
            });
        }
        // SAFETY: in this major version, the name is a C string.
        let plugin = unsafe { ffi::string(table.name) };
        let mut platforms = Vec::new();
        let mut factories = Vec::new();
        // SAFETY: this sink is given platforms.
        let mut platform =
            |item: *const _| platforms.push(unsafe { RawPlatform::adopt(item, &plugin) });
        // SAFETY: this sink is given factories.
        let mut factory =
            |item: *const _| factories.push(unsafe { RawFactory::adopt(item, &plugin) });
        let host = abi::Host {
            struct_size: abi::Host::SIZE,
            abi_major: abi::ABI_MAJOR,
            abi_minor: abi::ABI_MINOR,
            platforms: ffi::sink(&mut platform),
            factories: ffi::sink(&mut factory),
            log_enabled: Some(log::enabled),
            log: Some(log::log),
        };
        // SAFETY: the host's table and its sinks outlive the call.
        unsafe { call!(table, register_entries(table.this, &host)) }.map_err(|error| {
            let cause = match error {
                sdk::Error::Panicked(message) => LoadFailure::Panicked { message },
                other => LoadFailure::Refused { reason: other.to_string() },
            };
            Error::PluginLoad { plugin: origin.to_owned(), cause }
        })?;
        Ok(Self { plugin, platforms, factories })
    }
}

/// Loads a library for good, and gives the tables of its plugins.
///
/// # Safety
/// The library's initializers are sound, and its entry symbol is the header's.
pub(crate) unsafe fn open_library(path: &Path) -> Result<Vec<*const abi::Plugin>, LoadFailure> {
    let unreadable = |error: std::io::Error| LoadFailure::Unreadable { reason: error.to_string() };
    // A bare file name would send the dynamic loader searching.
    let path = path.canonicalize().map_err(unreadable)?;
    if let Some(reason) = damage(&path).map_err(unreadable)? {
        return Err(LoadFailure::NotALibrary { reason: reason.to_owned() });
    }
    // SAFETY: whoever names the library vouches for its initializers. Binding now turns a missing
    // symbol into an error, not an abort.
    let library =
        unsafe { Library::open(Some(&path), RTLD_NOW | RTLD_LOCAL) }.map_err(|error| {
            let cause = std::error::Error::source(&error).map(ToString::to_string);
            LoadFailure::NotALibrary { reason: cause.unwrap_or_else(|| error.to_string()) }
        })?;
    // Plans, streams and threads keep pointers into its code.
    let library = std::mem::ManuallyDrop::new(library);
    // SAFETY: the header gives the entry symbol this type.
    let entry = unsafe { library.get::<abi::Entry>(abi::ENTRY_SYMBOL) };
    let entry = entry.map_err(|_| LoadFailure::NotAPlugin)?;
    let mut tables = Vec::new();
    loop {
        // SAFETY: the entry takes any index.
        let table = unsafe { entry(tables.len()) };
        // An entry that ignores its index would otherwise go on for ever.
        if table.is_null() || tables.contains(&table) {
            break;
        }
        tables.push(table);
    }
    if tables.is_empty() { Err(LoadFailure::NotAPlugin) } else { Ok(tables) }
}

/// Finds what would make the dynamic loader hang or crash where it should fail.
fn damage(path: &Path) -> std::io::Result<Option<&'static str>> {
    let metadata = path.metadata()?;
    if !metadata.is_file() {
        return Ok(Some("it is not a regular file"));
    }
    let mut header = [0u8; 64];
    if File::open(path)?.read_exact(&mut header).is_err() || !header.starts_with(b"\x7fELF\x02") {
        return Ok(Some("it is no 64-bit ELF file"));
    }
    // Linkers put the section table last, so a file that is cut short lacks its end.
    let table: u64 = bytemuck::pod_read_unaligned(&header[0x28..0x30]);
    let [size, count]: [u16; 2] = bytemuck::pod_read_unaligned(&header[0x3a..0x3e]);
    let end = table.saturating_add(u64::from(size) * u64::from(count));
    Ok((end > metadata.len()).then_some("it is cut short; copy or build it again"))
}
