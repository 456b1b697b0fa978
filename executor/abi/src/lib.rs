//! The C layouts that a host and its plugins share.
//!
//! `include/stream_executor.h` is the specification: it gives the meaning and the owner of every
//! field, and a test holds these structs against it. `Plan` here is `se_plan` there, and `this`
//! is `self`. Plugins in Rust use `stream-executor-sdk`, not this crate.
//!
//! The layouts are stable, but a release may add fields at the end of a struct. So code that builds
//! one by a literal pins this crate's version exactly.

// The header documents each item once.
#![allow(missing_docs)]

use std::ffi::{c_char, c_void};
use std::mem::{MaybeUninit, offset_of};

pub const ABI_MAJOR: u32 = 1;
pub const ABI_MINOR: u32 = 0;
pub const ALIGNMENT: usize = 256;
pub const MAX_ARGUMENTS: usize = 24;
pub const GROUP_ID_BYTES: usize = 128;

/// The symbol that a plugin library exports, of type [`Entry`].
pub const ENTRY_SYMBOL: &str = "stream_executor_plugin";
pub type Entry = unsafe extern "C" fn(index: usize) -> *const Plugin;

pub type Status = i32;
pub type Handle = *mut c_void;
pub type Text = *const c_char;
pub type Release = unsafe extern "C" fn(Handle);
pub type HostFunction = unsafe extern "C" fn(Handle);
pub type Run = unsafe extern "C" fn(Handle, Handle, *const Handle, usize, Sink) -> Status;

/// A struct that opens with its size, and only grows at its end.
///
/// # Safety
/// The first field is that size, and all zeros are a valid value.
pub unsafe trait Growable: Copy {
    /// The size up to the end of the last field: padding would hide a field added later.
    const SIZE: usize;

    /// Copies a struct that an older or a newer ABI wrote. Fields that it lacks are zero.
    ///
    /// # Safety
    /// `source` points to as many bytes as its first field says.
    unsafe fn read(source: *const Self) -> Self {
        let mut value = MaybeUninit::<Self>::zeroed();
        // SAFETY: no more is copied than both sides hold, and zeros are valid for the rest.
        unsafe {
            let size = source.cast::<usize>().read().min(Self::SIZE);
            source.cast::<u8>().copy_to_nonoverlapping(value.as_mut_ptr().cast(), size);
            value.assume_init()
        }
    }
}

/// What the layout test holds against the header.
#[doc(hidden)]
#[derive(Debug)]
pub struct StructLayout {
    pub c_name: &'static str,
    pub size: usize,
    /// Name, offset and size.
    pub fields: &'static [(&'static str, usize, usize)],
}

macro_rules! constants {
    ($($name:ident = $value:expr),* $(,)?) => {
        $(pub const $name: i32 = $value;)*

        #[doc(hidden)]
        pub const CONSTANTS: &[(&str, i32)] = &[$((stringify!($name), $name)),*];
    };
}

macro_rules! growable {
    ($($name:ident as $c_name:ident { $($field:ident: $type:ty,)* })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy, Debug)]
            pub struct $name {
                pub struct_size: usize,
                $(pub $field: $type,)*
            }

            // SAFETY: the size comes first, and every other field is a number, a raw pointer or
            // an optional function.
            unsafe impl Growable for $name {
                const SIZE: usize = {
                    let ends = [$(offset_of!($name, $field) + size_of::<$type>()),*];
                    ends[ends.len() - 1]
                };
            }
        )*

        #[doc(hidden)]
        pub const LAYOUTS: &[StructLayout] = &[$(StructLayout {
            c_name: stringify!($c_name),
            size: size_of::<$name>(),
            fields: &[$((stringify!($field), offset_of!($name, $field), size_of::<$type>())),*],
        }),*];
    };
}

constants! {
    OK = 0, FAILED = 1, UNSUPPORTED = 2, UNSUPPORTED_LAYOUT = 3, ABSENT = 4, UNAVAILABLE = 5,
    OUT_OF_MEMORY = 6, PANICKED = 7, TIMEOUT = 8, DEVICE_LOST = 9,
    F16 = 0, BF16 = 1, F32 = 2, F64 = 3, C64 = 4, C128 = 5, I32 = 6, I64 = 7, U8 = 8,
    BOOL = 9, I8 = 10, I16 = 11, U16 = 12, U32 = 13, U64 = 14,
    READ = 0, WRITE = 1, UPDATE = 2,
    INTEGER = 0, REAL = 1, TEXT = 2, INTEGERS = 3,
    DEVICE_MEMORY = 0, PINNED_MEMORY = 1,
    TO_DEVICE = 0, TO_HOST = 1, ON_DEVICE = 2, FROM_PEER = 3,
    SEVERITY_ERROR = 0, SEVERITY_WARNING = 1, SEVERITY_INFO = 2,
    LOG_ERROR = 1, LOG_WARN = 2, LOG_INFO = 3, LOG_DEBUG = 4, LOG_TRACE = 5,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Sink {
    pub context: Handle,
    pub put: Option<unsafe extern "C" fn(Handle, *const c_void)>,
}

growable! {
    Error as se_error {
        message: Text,
        operand: Text,
        library: Text,
        call: Text,
        vendor_status: i64,
    }
    Operand as se_operand {
        name: Text,
        dtype: i32,
        access: i32,
        rank: usize,
        shape: *const usize,
        strides: *const usize,
        alignment: usize,
        same_as: i32,
        constant: i32,
    }
    Attribute as se_attribute {
        name: Text,
        r#type: i32,
        integer: i64,
        real: f64,
        text: Text,
        integers: *const i64,
        count: usize,
    }
    Descriptor as se_descriptor {
        op: Text,
        operands: *const *const Operand,
        operand_count: usize,
        attributes: *const *const Attribute,
        attribute_count: usize,
    }
    Packing as se_packing {
        operand: usize,
        bytes: usize,
        key: Text,
        this: Handle,
        pack: Option<Run>,
        reach: usize,
        pack_part: Option<Run>,
    }
    Plan as se_plan {
        this: Handle,
        release: Option<Release>,
        execute: Option<Run>,
        workspace_bytes: usize,
        packings: *const *const Packing,
        packing_count: usize,
        needs_warm_up: i32,
        capturable: i32,
        irreproducible: i32,
        spreads_values: i32,
    }
    Algorithm as se_algorithm {
        name: Text,
        last_resort: i32,
    }
    Membership as se_membership {
        id: *const u8,
        rank: usize,
        size: usize,
        timeout_seconds: f64,
    }
    Library as se_library {
        this: Handle,
        release: Option<Release>,
        list_algorithms:
            Option<unsafe extern "C" fn(Handle, *const Descriptor, Sink, Sink) -> Status>,
        create_plan:
            Option<unsafe extern "C" fn(Handle, *const Descriptor, Text, Sink, Sink) -> Status>,
        version: Text,
        create_group: Option<unsafe extern "C" fn(Handle, *mut u8, Sink) -> Status>,
        join: Option<unsafe extern "C" fn(Handle, *const Membership, Sink, Sink) -> Status>,
        check_group: Option<unsafe extern "C" fn(Handle, Sink) -> Status>,
        abort_group: Option<unsafe extern "C" fn(Handle, Sink) -> Status>,
        takes_epilogues: i32,
        takes_bundles: i32,
    }
    Factory as se_factory {
        this: Handle,
        release: Option<Release>,
        platform: Text,
        kind: Text,
        provider: Text,
        probe: Option<unsafe extern "C" fn(Handle, Sink) -> Status>,
        open: Option<unsafe extern "C" fn(Handle, usize, Sink, Sink) -> Status>,
    }
    Device as se_device {
        this: Handle,
        release: Option<Release>,
        allocate: Option<
            unsafe extern "C" fn(Handle, i32, usize, *mut Handle, *mut Handle, Sink) -> Status,
        >,
        release_memory: Option<Release>,
        create_stream: Option<unsafe extern "C" fn(Handle, *mut Handle, Sink) -> Status>,
        release_stream: Option<Release>,
        copy:
            Option<unsafe extern "C" fn(Handle, i32, Handle, *const c_void, usize, Sink) -> Status>,
        zero: Option<unsafe extern "C" fn(Handle, Handle, usize, Sink) -> Status>,
        launch:
            Option<unsafe extern "C" fn(Handle, Run, Handle, *const Handle, usize, Sink) -> Status>,
        call_host: Option<unsafe extern "C" fn(Handle, HostFunction, Handle, Sink) -> Status>,
        record: Option<unsafe extern "C" fn(Handle, Handle, Sink) -> Status>,
        wait: Option<unsafe extern "C" fn(Handle, Handle, Sink) -> Status>,
        synchronize: Option<unsafe extern "C" fn(Handle, Sink) -> Status>,
        create_event: Option<unsafe extern "C" fn(Handle, i32, *mut Handle, Sink) -> Status>,
        release_event: Option<Release>,
        query_event: Option<unsafe extern "C" fn(Handle, *mut i32, Sink) -> Status>,
        synchronize_event: Option<unsafe extern "C" fn(Handle, Sink) -> Status>,
        elapsed: Option<unsafe extern "C" fn(Handle, Handle, *mut f64, Sink) -> Status>,
        begin_capture: Option<unsafe extern "C" fn(Handle, Sink) -> Status>,
        end_capture: Option<unsafe extern "C" fn(Handle, Sink, Sink) -> Status>,
        adopt_stream: Option<unsafe extern "C" fn(Handle, Handle, *mut Handle, Sink) -> Status>,
        native_stream: Option<unsafe extern "C" fn(Handle, *mut Handle, Sink) -> Status>,
    }
    DeviceInfo as se_device_info {
        name: Text,
        target: Text,
        problem: Text,
        memory_bytes: u64,
        integrated: i32,
        dlpack_type: i32,
    }
    GpuReport as se_gpu_report {
        target: Text,
        effective_target: Text,
        ordinal: i32,
        usable: i32,
    }
    LibraryReport as se_library_report {
        name: Text,
        path: Text,
        version: Text,
    }
    Finding as se_finding {
        code: Text,
        message: Text,
        fix: Text,
        severity: i32,
    }
    Examination as se_examination {
        root: Text,
        gpus: Sink,
        libraries: Sink,
        findings: Sink,
        checked: Sink,
    }
    Platform as se_platform {
        this: Handle,
        release: Option<Release>,
        name: Text,
        priority: i32,
        list_devices: Option<unsafe extern "C" fn(Handle, Sink, Sink) -> Status>,
        open: Option<unsafe extern "C" fn(Handle, usize, Sink, Sink) -> Status>,
        diagnose: Option<unsafe extern "C" fn(Handle, *const Examination, Sink) -> Status>,
        capture: Option<unsafe extern "C" fn(Handle, Text, Text, Sink) -> Status>,
    }
    Host as se_host {
        abi_major: u32,
        abi_minor: u32,
        platforms: Sink,
        factories: Sink,
        log_enabled: Option<unsafe extern "C" fn(i32) -> i32>,
        log: Option<unsafe extern "C" fn(i32, Text)>,
    }
    Plugin as se_plugin {
        abi_major: u32,
        abi_minor: u32,
        name: Text,
        this: Handle,
        register_entries: Option<unsafe extern "C" fn(Handle, *const Host, Sink) -> Status>,
    }
}

/// A plugin that is linked into this executable or library.
#[derive(Debug)]
pub struct Linked(Plugin);

impl Linked {
    /// # Safety
    /// The table keeps the header's rules, and all that it points to is static.
    pub const unsafe fn new(table: Plugin) -> Self {
        Self(table)
    }

    /// Every plugin linked into this image, in no set order.
    pub fn tables() -> impl Iterator<Item = &'static Plugin> {
        inventory::iter::<Self>.into_iter().map(|linked| &linked.0)
    }
}

// SAFETY: the header lets any thread call a table, and nothing changes one.
unsafe impl Sync for Linked {}

inventory::collect!(Linked);
