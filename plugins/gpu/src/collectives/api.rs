//! The part of NCCL's C API that is used. RCCL has the very same names.

use std::ffi::{c_char, c_int, c_uint};

use stream_executor_sdk::ops::Combine;
use stream_executor_sdk::{DType, Error, GroupId, Result};

use crate::ffi::headers::{CType, values};
use crate::ffi::{Handle, Meaning, SharedLibrary, Statuses, text};
use crate::vendor_api;

vendor_api! {
    /// These functions give their status unchecked, because one that is not 0 may only mean "in
    /// progress". [`Nccl::check`] tells.
    pub(super) struct Api {
        fn ncclGetErrorString(status: c_int) -> *const c_char;
        fn ncclGetLastError(communicator: Handle) -> *const c_char;
        fn ncclGetUniqueId(id: *mut UniqueId) -> c_int;
        fn ncclCommInitRankConfig(
            communicator: *mut Handle, size: c_int, id: UniqueId, rank: c_int, config: Handle,
        ) -> c_int;
        fn ncclCommGetAsyncError(communicator: Handle, status: *mut c_int) -> c_int;
        fn ncclCommFinalize(communicator: Handle) -> c_int;
        fn ncclCommDestroy(communicator: Handle) -> c_int;
        fn ncclCommAbort(communicator: Handle) -> c_int;
        fn ncclAllReduce(
            x: Handle, out: Handle, count: usize, dtype: c_int, combine: c_int,
            communicator: Handle, stream: Handle,
        ) -> c_int;
        fn ncclReduceScatter(
            x: Handle, out: Handle, count: usize, dtype: c_int, combine: c_int,
            communicator: Handle, stream: Handle,
        ) -> c_int;
        fn ncclAllGather(
            x: Handle, out: Handle, count: usize, dtype: c_int, communicator: Handle, stream: Handle,
        ) -> c_int;
        fn ncclBroadcast(
            x: Handle, out: Handle, count: usize, dtype: c_int, root: c_int,
            communicator: Handle, stream: Handle,
        ) -> c_int;
    }
}

pub(super) const IN_PROGRESS: c_int = 7;

/// One of `ncclDataType_t`.
struct Datatype {
    dtype: DType,
    name: &'static str,
    code: c_int,
}

const TYPES: &[Datatype] = &[
    Datatype { dtype: DType::U8, name: "ncclUint8", code: 1 },
    Datatype { dtype: DType::I32, name: "ncclInt32", code: 2 },
    Datatype { dtype: DType::I64, name: "ncclInt64", code: 4 },
    Datatype { dtype: DType::F16, name: "ncclFloat16", code: 6 },
    Datatype { dtype: DType::F32, name: "ncclFloat32", code: 7 },
    Datatype { dtype: DType::F64, name: "ncclFloat64", code: 8 },
    Datatype { dtype: DType::Bf16, name: "ncclBfloat16", code: 9 },
];

/// How the library is told of some elements.
#[derive(Clone, Copy)]
pub(super) struct Elements {
    pub datatype: c_int,
    pub count: usize,
}

pub(super) fn elements(dtype: DType, count: usize) -> Result<Elements> {
    match TYPES.iter().find(|known| known.dtype == dtype) {
        Some(known) => Ok(Elements { datatype: known.code, count }),
        // Integers are only moved, never reduced, so bytes can stand for them.
        None if dtype.is_integer() => elements(DType::U8, count * dtype.size()),
        None => Err(Error::Unsupported(format!("collectives take no {dtype}"))),
    }
}

pub(super) fn operator(combine: Combine) -> c_int {
    match combine {
        Combine::Sum => 0,
        Combine::Max => 2,
        Combine::Mean => 4,
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct UniqueId(pub GroupId);

impl CType for UniqueId {
    fn shape() -> String {
        format!("Record<{}>", size_of::<Self>())
    }
}

/// `ncclConfig_t` as of NCCL 2.14. The library gives later fields their defaults.
#[repr(C)]
pub(super) struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
}

impl Config {
    /// Only a communicator whose calls never block can be aborted safely.
    pub const NON_BLOCKING: Self = Self {
        size: std::mem::offset_of!(Self, blocking) + size_of::<c_int>(),
        magic: 0xcafe_beef,
        version: 21400,
        blocking: 0,
    };
}

/// Enqueues a write of `value` to a pinned 32-bit word whose other bytes are 0. The GPU makes the
/// write, and the caller does not wait for the stream.
///
/// # Safety
/// The stream's GPU is current, and the word stays allocated until the write is done.
type WriteMarker = unsafe fn(stream: Handle, word: Handle, value: u8) -> Result<()>;

/// NCCL or RCCL, loaded.
pub struct Nccl {
    pub(super) name: &'static str,
    pub(super) api: Api,
    pub(super) write_marker: WriteMarker,
}

impl Nccl {
    /// Resolves the library's functions. Messages call it `name`.
    ///
    /// # Safety
    /// `library` is NCCL or RCCL.
    pub unsafe fn load(
        library: &SharedLibrary,
        name: &'static str,
        write_marker: WriteMarker,
    ) -> Result<Self> {
        let statuses = Statuses { library: name, explain: |_| (Meaning::Failure, String::new()) };
        // SAFETY: the library is NCCL or RCCL, and each plugin's header test holds these
        // declarations against its vendor's.
        Ok(Self { name, api: unsafe { Api::load(library, &[], statuses) }?, write_marker })
    }

    /// Accepts a call that is done, or that goes on in the background.
    pub(super) fn check(&self, call: &str, status: c_int) -> Result<()> {
        let status = if status == IN_PROGRESS { 0 } else { status };
        let mut checked = self.api.statuses.check(call, status);
        if let Err(Error::Vendor { message, .. }) = &mut checked {
            // SAFETY: both functions give static strings, and the second looks at no communicator.
            let [meaning, detail] = unsafe {
                [self.api.ncclGetErrorString(status), self.api.ncclGetLastError(Handle::default())]
                    .map(|part| text(part))
            };
            *message = format!("{meaning} {detail}").trim_end().to_owned();
        }
        checked
    }

    /// C++ that compiles only if the vendor's header agrees with this file.
    #[doc(hidden)]
    pub fn assertions() -> String {
        let types = TYPES.iter().map(|known| (known.name, known.code.into()));
        let others = [
            ("ncclInProgress", IN_PROGRESS.into()),
            ("ncclSum", operator(Combine::Sum).into()),
            ("ncclMax", operator(Combine::Max).into()),
            ("ncclAvg", operator(Combine::Mean).into()),
            ("offsetof(ncclConfig_t, magic)", std::mem::offset_of!(Config, magic) as i64),
            ("offsetof(ncclConfig_t, version)", std::mem::offset_of!(Config, version) as i64),
            ("offsetof(ncclConfig_t, blocking)", std::mem::offset_of!(Config, blocking) as i64),
            ("ncclConfig_t NCCL_CONFIG_INITIALIZER.magic", Config::NON_BLOCKING.magic.into()),
            ("NCCL_VERSION(2, 14, 0)", Config::NON_BLOCKING.version.into()),
        ];
        Api::assertions(&[]) + &values(&types.chain(others).collect::<Vec<_>>())
    }
}
