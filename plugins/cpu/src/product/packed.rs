//! The constant right matrices of a batch, packed ahead. Those that are the same are packed once.

use stream_executor_sdk::{Layout, Packing};

use super::{Axes, Blocking, Problem, Right, walk};
use crate::machine::Machine;
use crate::memory::Address;
use crate::number::Real;
use crate::view::Walk;

pub(super) struct Packed {
    /// The offset of each distinct matrix in the operand.
    sources: Walk<1>,
    /// Which distinct matrix each product of the batch uses.
    choice: Walk<1>,
    /// The number of panels in one matrix.
    panels: usize,
    panel_len: usize,
    pub packing: Packing,
}

impl Packed {
    pub fn new<T: Real>(problem: &Problem<T>, blocking: &Blocking, depth: usize) -> Self {
        let panels = blocking.panels();
        let width = blocking.width;
        // A batch axis along which the right matrix is broadcast has only one distinct matrix.
        let mut differing = Axes::<1>::new();
        for &(size, [_, stride, ..]) in &problem.batch {
            differing.push((if stride == 0 { 1 } else { size }, [stride]));
        }
        let shape: Vec<_> = differing.iter().map(|&(size, _)| size).collect();
        let numbering = Layout::dense(T::DTYPE, shape);
        let mut choice = Axes::<1>::new();
        for (&(size, _), (distinct, stride)) in problem.batch.iter().zip(numbering.axes()) {
            choice.push((size, [if distinct == 1 { 0 } else { stride }]));
        }
        let Right { rows, mirrored, step, .. } = &problem.right;
        // Besides the operand's view, these values decide how the matrix is read, and so what the
        // panels hold.
        let sources = walk(&differing);
        let key = format!(
            "{sources:?} {rows:?} {mirrored:?} {} by {step}, {width} of {}",
            problem.columns,
            T::DTYPE
        );
        let panel_len = depth.saturating_mul(width);
        let bytes = [sources.len, panels, panel_len]
            .into_iter()
            .fold(size_of::<T>(), usize::saturating_mul);
        let packing = Packing::new(problem.right.operand, bytes, key);
        Self { sources, choice: walk(&choice), panels, panel_len, packing }
    }

    /// Where a panel of one product of the batch starts.
    #[inline(always)]
    pub fn offset(&self, product: usize, panel: usize) -> usize {
        (self.choice.offsets(product)[0] * self.panels + panel) * self.panel_len
    }

    /// # Safety
    /// `from` is the operand, `to` holds the packing, and the rest is what this was made from.
    pub unsafe fn fill<T: Real>(
        &self,
        machine: &Machine,
        right: &Right,
        blocking: &Blocking,
        from: Address,
        to: Address,
    ) {
        let panels = self.panels;
        let len = self.panel_len;
        let width = blocking.width;
        machine.threads.run(self.sources.len * panels, &|index, _| {
            let source = from.add(self.sources.offsets(index / panels)[0], right.dtype);
            let columns = blocking.columns_of(index % panels..index % panels + 1);
            // SAFETY: `to` holds every panel, and each task fills its own.
            unsafe {
                let panel = std::slice::from_raw_parts_mut(to.get::<T>().add(index * len), len);
                right.pack(machine.isa, source, 0..len / width, columns, panel, width);
            }
        });
    }
}
