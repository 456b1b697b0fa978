//! What differs between the vendors.

use std::path::Path;

use stream_executor_sdk::{
    DeviceInfo, Diagnosis, Direction, Error, Finding, Kind, Result, Severity,
};

use crate::ffi::Handle;
use crate::system::{Capture, System};
use crate::{Blas, Compiler, Context, Dnn, Fft, Nccl, RuntimeApi};

/// Starts the vendor's runtime, once for the process, or says why it cannot work here.
pub type Start = fn() -> Result<&'static dyn Vendor>;

/// Examines a machine without starting the vendor's runtime.
#[derive(Clone, Copy, Debug)]
pub struct Doctor {
    /// Says what is wrong.
    pub diagnose: fn(&System<'_>) -> Diagnosis,
    /// Copies what `diagnose` reads.
    pub capture: fn(&Capture<'_>) -> std::io::Result<()>,
}

impl Doctor {
    /// Why the runtime did not start. Its own `error` seldom says, so the cause comes first.
    pub fn explain(&self, error: &Error, node: &str) -> Error {
        let diagnosis = (self.diagnose)(&System::LIVE);
        match diagnosis.findings.iter().find(|finding| finding.severity == Severity::Error) {
            Some(Finding { message, fix, .. }) if !error.to_string().contains(fix) => {
                Error::Unavailable(format!("{message}; {fix} ({error})"))
            }
            None if !Path::new(node).exists() => {
                Error::Absent(format!("there is no {node}, so no such GPU, and {error}"))
            }
            _ => Error::Unavailable(error.to_string()),
        }
    }
}

/// One GPU.
#[derive(Clone, Debug)]
pub struct Gpu {
    /// What the host is told.
    pub info: DeviceInfo,
    /// The threads in a wave, or warp.
    pub wave: usize,
    /// Its compute units, or multiprocessors.
    pub compute_units: usize,
    /// The most shared memory that one block can have.
    pub shared_bytes: usize,
    /// Its matrix instructions, if it has some that the portable kernels know.
    pub matrix_unit: Option<MatrixUnit>,
}

/// A family of matrix instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MatrixUnit {
    /// NVIDIA's `mma.sync`, from compute capability 8.0.
    Mma,
    /// The MFMA of gfx908, whose `bf16` instruction is half as deep as its successors'.
    MfmaCdna1,
    /// The MFMA of gfx90a to gfx950.
    Mfma,
    /// The WMMA of gfx11.
    WmmaGfx11,
    /// The WMMA of gfx12.
    WmmaGfx12,
}

/// A vendor's runtime, started. The methods that take a [`Context`] are called with it current.
pub trait Vendor: Send + Sync {
    /// The calls that both runtimes have with the same signatures.
    fn runtime(&self) -> &RuntimeApi;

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

    /// Opens the library of matrix products. [`Error::Unsupported`] from this method or the next
    /// leaves the kind to the portable kernels, with a warning.
    fn blas(&self, context: Context) -> Result<Box<dyn Blas>>;

    /// Opens the library of convolutions.
    fn dnn(&self, context: Context) -> Result<Box<dyn Dnn>>;

    /// Opens the library of Fourier transforms.
    fn fft(&self, context: Context) -> Result<Box<dyn Fft>>;

    /// Loads the library of collectives.
    fn nccl(&self) -> Result<&'static Nccl>;
}
