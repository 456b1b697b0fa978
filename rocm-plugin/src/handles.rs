//! Creates the handles of rocBLAS, hipBLASLt and MIOpen without letting them end the process.
//!
//! In AMD's builds each of them holds a handle of hipBLASLt. That allocates memory and clears it
//! with a synchronous fill, and calls `exit` if either fails. HIP fails such a fill while any
//! stream of the process is capturing.

use std::ffi::c_int;
use std::ptr;

use stream_executor_gpu::ffi::Handle;
use stream_executor_gpu::{
    Context, Owned, between_captures, load_once, vendor_api, vendor_constants,
};
use stream_executor_sdk::{Error, Result};

use crate::hip;
use crate::install::Install;

vendor_api! {
    pub(crate) struct ProbeApi {
        fn hipMemGetInfo(free: *mut usize, total: *mut usize);
        fn hipMalloc(address: *mut Handle, bytes: usize);
        fn hipFree(address: Handle);
        fn hipMemset(to: Handle, value: c_int, bytes: usize);
    }
}

vendor_constants! {
    i64 { hipErrorStreamCaptureUnsupported = 900, hipErrorStreamCaptureImplicit = 906 }
}

const CAPTURE_STATUSES: [i64; 2] =
    [hipErrorStreamCaptureUnsupported, hipErrorStreamCaptureImplicit];

/// More than a handle of hipBLASLt allocates.
const MIN_FREE_BYTES: usize = 64 << 20;

fn api() -> Result<&'static ProbeApi> {
    // SAFETY: the header test holds these declarations against AMD's.
    load_once!(ProbeApi, unsafe { ProbeApi::load(&Install::get()?.hip, &[], hip::STATUSES) })
}

fn has_room(api: &ProbeApi, bytes: usize) -> Result<bool> {
    let mut free = 0;
    let mut total = 0;
    // SAFETY: the call only writes the two numbers.
    unsafe { api.hipMemGetInfo(&mut free, &mut total) }?;
    if free >= bytes {
        return Ok(true);
    }
    // An integrated GPU can allocate more than it reports. Trying comes second, because freeing
    // waits for all of the GPU's work.
    let mut address = ptr::null_mut();
    // SAFETY: the memory is freed once, and never used.
    unsafe {
        match api.hipMalloc(&mut address, bytes) {
            Ok(()) => api.hipFree(address).map(|()| true),
            Err(_) => Ok(false),
        }
    }
}

/// Fails where hipBLASLt would exit.
fn probe(workspace_bytes: usize) -> Result<()> {
    let api = api()?;
    let needed = workspace_bytes + MIN_FREE_BYTES;
    if !has_room(api, needed)? {
        return Err(Error::OutOfMemory(format!(
            "a handle of AMD's libraries needs {} MiB free on the GPU; drop some buffers or streams",
            needed >> 20
        )));
    }
    // SAFETY: the call writes no byte.
    match unsafe { api.hipMemset(ptr::null_mut(), 0, 0) } {
        Err(Error::Vendor { status, .. }) if CAPTURE_STATUSES.contains(&status) => {
            Err(Error::Failed(format!(
                "AMD's libraries cannot make a handle while the host captures a graph (HIP's \
                 status {status}); open libraries and create or adopt streams before the capture"
            )))
        }
        // HIP looks for a capture first, so what it makes of an empty fill does not matter.
        _ => Ok(()),
    }
}

/// As [`Owned::new`]. The library allocates `workspace_bytes` besides hipBLASLt's memory.
pub(crate) fn create(
    context: Context,
    workspace_bytes: usize,
    create: impl FnOnce(*mut Handle) -> Result<()>,
    destroy: impl Fn(Handle) -> Result<()> + Send + Sync + 'static,
) -> Result<Owned> {
    let guarded = |out| between_captures(|| probe(workspace_bytes).and_then(|()| create(out)));
    Owned::new(context, guarded, destroy)
}
