//! The constant right matrices of a batch, packed ahead. Those that are the same are packed once.

use stream_executor_sdk::{Layout, Packing};

use super::{Axes, Blocking, Problem, Right, walk};
use crate::machine::Machine;
use crate::memory::Address;
use crate::number::Real;
use crate::view::Walk;

pub(super) struct Packed {
    /// The offset of each in the operand.
    sources: Walk<1>,
    /// Which of them each product of the batch uses.
    choice: Walk<1>,
    /// Those of each.
    panels: usize,
    panel_len: usize,
    pub packing: Packing,
}

impl Packed {
    pub fn new<T: Real>(problem: &Problem<T>, blocking: &Blocking, depth: usize) -> Self {
        let (panels, width) = (blocking.panels(), blocking.width);
        let differing: Axes<1> = problem
            .batch
            .iter()
            .map(|&(size, s)| (if s[1] == 0 { 1 } else { size }, [s[1]]))
            .collect();
        let shape: Vec<_> = differing.iter().map(|axis| axis.0).collect();
        let numbers = Layout::dense(T::DTYPE, shape.clone());
        let choice: Axes<1> = (problem.batch.iter().zip(numbers.axes()))
            .map(|(axis, (size, stride))| (axis.0, [if size == 1 { 0 } else { stride }]))
            .collect();
        let Right { rows, mirrored, step, .. } = &problem.right;
        // Besides the view, these fix how it is read, and so what the panels hold.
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
        let (panels, len, width) = (self.panels, self.panel_len, blocking.width);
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
