//! One GPU, the calls that need it to be current, and the handles that belong to it.

use std::ffi::{c_char, c_uint, c_void};
use std::{fmt, ptr};

use stream_executor_sdk::{Error, Kind, Result};

use crate::ffi::Handle;
use crate::{Gpu, Vendor, vendor_api};

vendor_api! {
    /// The functions that HIP and the CUDA driver share, each under its own names.
    pub struct RuntimeApi {
        fn allocate(address: *mut Handle, bytes: usize);
        fn free(address: Handle);
        fn allocate_host(address: *mut Handle, bytes: usize, flags: c_uint);
        fn free_host(address: Handle);
        fn create_stream(stream: *mut Handle, flags: c_uint);
        fn destroy_stream(stream: Handle);
        fn synchronize_stream(stream: Handle);
        fn wait_event(stream: Handle, event: Handle, flags: c_uint);
        fn call_host(stream: Handle, function: unsafe extern "C" fn(*mut c_void), data: Handle);
        fn create_event(event: *mut Handle, flags: c_uint);
        fn destroy_event(event: Handle);
        fn record_event(event: Handle, stream: Handle);
        fn query_event(event: Handle);
        fn synchronize_event(event: Handle);
        fn elapsed(milliseconds: *mut f32, start: Handle, end: Handle);
        fn load_module(module: *mut Handle, image: *const c_void);
        fn unload_module(module: Handle);
        fn get_function(function: *mut Handle, module: Handle, name: *const c_char);
        fn begin_capture(stream: Handle, mode: c_uint);
        fn end_capture(stream: Handle, graph: *mut Handle);
        fn destroy_graph(graph: Handle);
        fn instantiate_graph(executable: *mut Handle, graph: Handle, flags: u64);
        fn destroy_executable(executable: Handle);
        fn upload_graph(executable: Handle, stream: Handle);
        fn launch_graph(executable: Handle, stream: Handle);
        fn launch(
            function: Handle, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
            block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_bytes: c_uint,
            stream: Handle, arguments: *mut Handle, extra: *mut Handle,
        );
    }
}

/// Values that the two runtimes also share. Each plugin's header test asserts them.
impl RuntimeApi {
    /// A stream that is not ordered with the null stream.
    pub const NON_BLOCKING: c_uint = 1;
    /// An event that keeps no time.
    pub const UNTIMED: c_uint = 2;
    /// Host memory that is pinned for every GPU.
    pub const PORTABLE: c_uint = 1;
    /// Host memory that kernels can address. HIP makes such memory coherent.
    pub const MAPPED: c_uint = 2;
    /// A capture that restricts other threads least.
    pub const THREAD_LOCAL: c_uint = 1;
    /// The status of a query about work that is not done.
    pub const NOT_READY: i64 = 600;
}

/// One GPU of a vendor.
#[derive(Clone, Copy)]
pub struct Context {
    pub(crate) vendor: &'static dyn Vendor,
    gpu: &'static Gpu,
    token: usize,
}

impl Context {
    pub(crate) fn new(vendor: &'static dyn Vendor, ordinal: usize) -> Result<Self> {
        let gpu = vendor
            .gpus()
            .get(ordinal)
            .ok_or_else(|| Error::Absent(format!("there is no GPU {ordinal}")))?;
        Ok(Self { vendor, gpu, token: vendor.token(ordinal)? })
    }

    /// The GPU.
    pub fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    /// Names this GPU, this plugin and the vendor's libraries for `kind`, for the keys of the cache.
    pub fn version(&self, kind: &Kind) -> Result<String> {
        let (info, own) = (&self.gpu.info, env!("CARGO_PKG_VERSION"));
        let libraries = self.vendor.probe(kind)?;
        Ok(format!(
            "{} {}, plugin {own}, {}, {libraries}",
            info.name,
            info.target,
            self.runtime().version()
        ))
    }

    pub(crate) fn runtime(&self) -> &'static RuntimeApi {
        self.vendor.runtime()
    }

    /// Runs `body` with this GPU current, and leaves the thread's current one as it was.
    pub(crate) fn enter<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let previous = self.vendor.current()?;
        if previous == self.token {
            return body();
        }
        // SAFETY: both tokens are the vendor's own.
        unsafe { self.vendor.set_current(self.token) }?;
        let outcome = Error::catch(body);
        // SAFETY: as above.
        let restored = unsafe { self.vendor.set_current(previous) };
        outcome.and_then(|value| restored.map(|()| value))
    }

    /// Like [`Self::enter`], but makes the call even if the GPU cannot be made current. It is for
    /// calls on a handle that must not be skipped: releasing it, or waiting for it.
    pub(crate) fn enter_regardless(&self, call: impl Fn() -> Result<()>) -> Result<()> {
        let mut called = false;
        let outcome = self.enter(|| {
            called = true;
            call()
        });
        if called { outcome } else { call().and(outcome) }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(&self.gpu.info.name).finish()
    }
}

/// A vendor's handle, destroyed on its own GPU when dropped.
pub struct Owned {
    handle: Handle,
    destroy: Box<dyn Fn(Handle) -> Result<()> + Send + Sync>,
    context: Context,
}

// SAFETY: the vendors' handles are not tied to a thread. Whoever shares one that takes only one
// call at a time puts it behind a lock.
unsafe impl Send for Owned {}
// SAFETY: as above.
unsafe impl Sync for Owned {}

impl Owned {
    /// Owns the handle that `create` writes, which is called with the GPU current.
    pub fn new(
        context: Context,
        create: impl FnOnce(*mut Handle) -> Result<()>,
        destroy: impl Fn(Handle) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Self> {
        context.enter(|| {
            let mut handle = ptr::null_mut();
            create(&mut handle)?;
            Ok(Self { handle, destroy: Box::new(destroy), context })
        })
    }

    /// Owns a handle that has already been created on the GPU.
    pub fn adopt(
        context: Context,
        handle: Handle,
        destroy: impl Fn(Handle) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { handle, destroy: Box::new(destroy), context }
    }

    /// A handle that someone else destroys.
    pub(crate) fn borrowed(context: Context, handle: Handle) -> Self {
        Self { handle, destroy: Box::new(|_| Ok(())), context }
    }

    /// The handle.
    pub fn get(&self) -> Handle {
        self.handle
    }

    /// Its GPU.
    pub fn context(&self) -> Context {
        self.context
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        if let Err(error) = self.context.enter_regardless(|| (self.destroy)(self.handle)) {
            tracing::debug!("while releasing a handle: {error}");
        }
    }
}

impl fmt::Debug for Owned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Owned").field(&self.handle).finish()
    }
}
