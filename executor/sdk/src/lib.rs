//! What a plugin author uses.
//!
//! A [`Plugin`] registers a [`Platform`] (devices, memory and streams), a [`Factory`] for each
//! kind of [`Library`] that it provides, or both. [`export_plugin!`] puts it behind the C ABI,
//! so that one crate can be linked into a host or loaded as a shared library.
//!
//! A library is given a [`Descriptor`]. [`ops::Op::parse`] checks one and gives its typed form.

pub mod cache;
mod descriptor;
mod diagnosis;
mod dtype;
mod error;
#[doc(hidden)]
pub mod export;
pub mod expr;
#[doc(hidden)]
pub mod ffi;
mod host_group;
mod layout;
mod library;
pub mod ops;
mod platform;
mod plugin;

pub use descriptor::{Access, Attribute, Descriptor, Operand};
pub use diagnosis::{Diagnosis, Finding, GpuReport, LibraryReport, Severity};
pub use dtype::{DType, ParseDTypeError};
pub use error::{Error, Result};
pub use host_group::{HostGroup, Operands};
pub use layout::{Axis, Layout, coalesce};
pub use library::{
    Algorithm, Factory, GroupId, Kind, Library, Membership, NativeStream, Packing, Plan,
};
pub use platform::{
    Device, DeviceInfo, Direction, Event, HostCall, Launch, Memory, Platform, Space, Stream,
};
pub use plugin::{Plugin, Registrar};
pub use stream_executor_abi::ALIGNMENT;

/// Quotes text from a program for a message: escaped, and cut if it is long.
#[doc(hidden)]
pub fn quoted(text: &str) -> String {
    const MAX_CHARS: usize = 60;
    let shown: String = text.chars().take(MAX_CHARS).flat_map(char::escape_debug).collect();
    let cut = if text.chars().nth(MAX_CHARS).is_some() { "..." } else { "" };
    format!("`{shown}{cut}`")
}
