//! A vendor's runtime, which has the GPUs, their memory and streams, and a compiler for them.

use std::ffi::{c_char, c_uint, c_void};

use stream_executor_sdk::{DeviceInfo, Direction, Error, Kind, Result};

use crate::ffi::Handle;
use crate::{Compiler, vendor_api};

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

/// One GPU.
#[derive(Clone, Debug)]
pub struct Gpu {
    /// What the host is told about the GPU.
    pub info: DeviceInfo,
    /// The threads in a wave, or warp.
    pub wave: usize,
    /// The number of compute units, or multiprocessors.
    pub compute_units: usize,
    /// The most shared memory that one block can have.
    pub shared_bytes: usize,
    /// The GPU's matrix instructions, if it has some that the portable kernels know.
    pub matrix_unit: Option<MatrixUnit>,
    /// Whether it has [`Runtime::launch_early`].
    pub overlaps_launches: bool,
}

/// A kernel, with the threads and the shared memory that it runs with.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the names are those of both runtimes")]
pub struct Launch {
    pub function: Handle,
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: Handle,
    pub arguments: *mut Handle,
}

/// A family of matrix instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MatrixUnit {
    /// NVIDIA's `mma.sync`, from compute capability 8.0.
    Mma,
    /// The same, and the `wgmma` that only compute capability 9.0 has.
    Wgmma,
    /// The MFMA of gfx908, whose `bf16` instruction is half as deep as its successors'.
    MfmaCdna1,
    /// The MFMA of gfx90a to gfx950.
    Mfma,
    /// The WMMA of gfx11.
    WmmaGfx11,
    /// The WMMA of gfx12.
    WmmaGfx12,
}

/// HIP or the CUDA driver, started.
pub trait Runtime: Send + Sync {
    /// The calls that both runtimes have with the same signatures.
    fn api(&self) -> &RuntimeApi;

    /// The GPUs by ordinal.
    fn gpus(&self) -> &[Gpu];

    /// What [`Self::set_current`] takes to make a GPU current.
    fn token(&self, ordinal: usize) -> Result<usize>;

    /// The token of this thread's current GPU.
    fn current(&self) -> Result<usize>;

    /// Makes a GPU this thread's current one.
    ///
    /// # Safety
    /// The token is from [`Self::token`] or [`Self::current`].
    unsafe fn set_current(&self, token: usize) -> Result<()>;

    /// Enqueues a copy.
    ///
    /// # Safety
    /// As for [`Stream::copy`](stream_executor_sdk::Stream::copy), on a stream of the current GPU.
    unsafe fn copy(
        &self,
        stream: Handle,
        direction: Direction,
        to: Handle,
        from: Handle,
        bytes: usize,
    ) -> Result<()>;

    /// Enqueues the zeroing of device memory or pinned memory.
    ///
    /// # Safety
    /// As for [`Stream::zero`](stream_executor_sdk::Stream::zero), on a stream of the current GPU.
    unsafe fn zero(&self, stream: Handle, to: Handle, bytes: usize) -> Result<()>;

    /// Lets a kernel use `bytes` of shared memory, and gives how many of them each launch has to
    /// ask for. That is none where the kernel's source declares them all.
    ///
    /// # Safety
    /// `function` is a kernel that is loaded on the current GPU.
    unsafe fn reserve_shared_memory(&self, _function: Handle, _bytes: usize) -> Result<usize> {
        Ok(0)
    }

    /// Enqueues a kernel that may start before the one ahead of it on the stream has ended.
    ///
    /// # Safety
    /// The stream's GPU is current, and [overlaps launches](Gpu::overlaps_launches). The arguments
    /// fit the kernel, which waits for the earlier one itself before it touches memory.
    unsafe fn launch_early(&self, _launch: Launch) -> Result<()> {
        Err(Error::Unsupported("this runtime does not overlap launches".to_owned()))
    }

    /// Whether only one thread of the process may capture or instantiate a graph at a time.
    fn builds_graphs_one_at_a_time(&self) -> bool;

    /// Gives the real cause of a failure to create a stream, where the runtime's own misleads.
    fn explain_stream_failure(&self, error: Error) -> Error {
        error
    }

    /// Loads what a kind needs besides the runtime, and gives its versions. Every kind needs the
    /// compiler.
    fn probe(&self, kind: &Kind) -> Result<String>;

    /// The compiler, set for one GPU.
    fn compiler(&self, gpu: &Gpu) -> Result<Compiler>;
}
