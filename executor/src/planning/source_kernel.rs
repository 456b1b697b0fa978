//! Compiles a host's own GPU kernel into a plan.

use stream_executor_sdk::ops::SOURCE_KERNEL;

use super::descriptor::with_checked_operands;
use super::plan::Plan;
use crate::{Descriptor, Device, Result};

/// A GPU kernel of the host's own, in the C++ that both hiprtc and NVRTC accept.
///
/// It is compiled after the prelude of the portable kernels, so it includes no header.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelSource<'a> {
    /// The source text.
    pub source: &'a str,
    /// The name of an `extern "C" __global__` function that takes one pointer for each operand.
    pub entry: &'a str,
    /// The number of blocks.
    pub grid: [usize; 3],
    /// The threads in each.
    pub block: [usize; 3],
}

impl<'a> KernelSource<'a> {
    /// A kernel that is launched as `grid` blocks of `block` threads.
    pub fn new(source: &'a str, entry: &'a str, grid: [usize; 3], block: [usize; 3]) -> Self {
        Self { source, entry, grid, block }
    }
}

impl Device {
    /// Compiles a kernel of the host's own into a plan. The op's name in `operands` is ignored.
    ///
    /// # Safety
    /// The kernel takes one pointer for each of `operands`, in their order, touches only the
    /// elements of those views, and writes only the written ones.
    pub unsafe fn compile_kernel(
        &self,
        kernel: &KernelSource<'_>,
        operands: &Descriptor,
    ) -> Result<Plan> {
        let mut descriptor = with_checked_operands(operands)?
            .set("source", kernel.source)
            .set("entry", kernel.entry)
            .set("grid", kernel.grid)
            .set("block", kernel.block);
        SOURCE_KERNEL.clone_into(&mut descriptor.op);
        Plan::untuned(&self.kernels()?, descriptor)
    }
}
