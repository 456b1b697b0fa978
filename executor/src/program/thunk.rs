//! Thunks of the host's own.

use std::fmt;

use crate::{Buffer, Descriptor, Device, Plan, Result, Stream};

/// A step of a program that the host defines. Add one with
/// [`ProgramBuilder::thunk`](super::ProgramBuilder::thunk).
///
/// It has no way to execute until it has been initialized:
///
/// ```compile_fail,E0599
/// # use stream_executor::{Stream, program::{InitializedThunk, Thunk}};
/// fn run(thunk: impl Thunk, stream: &Stream) {
///     thunk.execute(stream, &[], &mut []);
/// }
/// ```
pub trait Thunk: Send + Sync + 'static {
    /// What executes. A [`Plan`] will do.
    type Initialized: InitializedThunk;

    /// Does everything that can compile, load, allocate or wait. `operands` has the thunk's name
    /// and the dense layout of each buffer that it reads and writes.
    fn initialize(&self, device: &Device, operands: &Descriptor) -> Result<Self::Initialized>;
}

/// A [`Thunk`] that is ready to run on one device.
pub trait InitializedThunk: Send + 'static {
    /// Enqueues its work on `stream`, and does nothing else.
    fn execute(
        &mut self,
        stream: &Stream,
        reads: &[(&str, &Buffer)],
        writes: &mut [(&str, &mut Buffer)],
    ) -> Result<()>;
}

impl InitializedThunk for Plan {
    fn execute(
        &mut self,
        stream: &Stream,
        reads: &[(&str, &Buffer)],
        writes: &mut [(&str, &mut Buffer)],
    ) -> Result<()> {
        stream.launch(self, reads, writes)
    }
}

/// A [`Thunk`] of any type.
pub(crate) trait AnyThunk: Send + Sync {
    fn initialize_any(
        &self,
        device: &Device,
        operands: &Descriptor,
    ) -> Result<Box<dyn InitializedThunk>>;
}

impl<T: Thunk> AnyThunk for T {
    fn initialize_any(
        &self,
        device: &Device,
        operands: &Descriptor,
    ) -> Result<Box<dyn InitializedThunk>> {
        Ok(Box::new(self.initialize(device, operands)?))
    }
}

impl fmt::Debug for dyn AnyThunk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Thunk")
    }
}
