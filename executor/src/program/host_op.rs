//! A closure as a step of a program.

use std::sync::Arc;

use super::{InitializedThunk, ProgramBuilder, Thunk, Value};
use crate::{Buffer, Descriptor, Device, HostOp, HostOperands, Result, Stream};

impl ProgramBuilder {
    /// Adds a [`HostOp`]: a step that `function` computes on the host. Its operands are whole
    /// buffers, as for [`Self::thunk`], and those that it writes start as zeros.
    ///
    /// ```
    /// use stream_executor::{DType::F32, ProgramBuilder};
    ///
    /// let p = ProgramBuilder::new();
    /// let scores = p.input("x", F32, [8]).softmax();
    /// let sorted = p.temp(F32, [8]);
    /// p.host_op("sort", &[("x", scores)], &[("y", sorted)], |operands| {
    ///     let y = operands.write::<f32>("y")?;
    ///     y.copy_from_slice(operands.read("x")?);
    ///     y.sort_by(f32::total_cmp);
    ///     Ok(())
    /// });
    /// p.output("y", sorted);
    /// let program = p.build()?;
    /// # Ok::<(), stream_executor::Error>(())
    /// ```
    #[track_caller]
    pub fn host_op(
        &self,
        name: &str,
        reads: &[(&str, Value<'_>)],
        writes: &[(&str, Value<'_>)],
        function: impl Fn(&mut HostOperands<'_>) -> Result<()> + Send + Sync + 'static,
    ) {
        self.thunk(name, HostOpThunk(Arc::new(function)), reads, writes);
    }
}

/// Every executable of the program calls the same function.
struct HostOpThunk<F>(Arc<F>);

impl<F> Thunk for HostOpThunk<F>
where
    F: Fn(&mut HostOperands<'_>) -> Result<()> + Send + Sync + 'static,
{
    type Initialized = HostOp;

    fn initialize(&self, device: &Device, operands: &Descriptor) -> Result<HostOp> {
        let function = self.0.clone();
        device.host_op(operands, move |operands| function(operands))
    }
}

impl InitializedThunk for HostOp {
    fn execute(
        &mut self,
        stream: &Stream,
        reads: &[(&str, &Buffer)],
        writes: &mut [(&str, &mut Buffer)],
    ) -> Result<()> {
        stream.launch_host_op(self, reads, writes)
    }
}
