//! The constant right matrices of a batch, packed ahead. Those that are the same are packed once.
//! The panels keep the matrix's type, so 16-bit weights take no more memory than they came in.

use std::ops::Range;

use stream_executor_sdk::{DType, Layout, Packing};

use super::{Axes, Blocking, MAX_WIDTH, Problem, Right, walk};
use crate::machine::Machine;
use crate::memory::Address;
use crate::number::Real;
use crate::view::{Line, Walk};

/// The most rows of a panel that are gathered before they are written.
const MAX_ROWS_AT_ONCE: usize = 64;
/// Long rows are taken so few at a time that a piece of the operand spans about this much.
pub(crate) const PIECE_SPAN_BYTES: usize = 1 << 20;

/// The right matrices of a batch, without the repeats that broadcasting makes.
pub(crate) struct Distinct {
    /// The offset of each distinct matrix in the operand.
    pub sources: Walk<1>,
    choice: Walk<1>,
}

impl Distinct {
    /// `batch` has the strides of the right matrix.
    pub fn new(batch: &[(usize, [usize; 1])]) -> Self {
        let mut differing = Axes::<1>::new();
        for &(size, [stride]) in batch {
            differing.push((if stride == 0 { 1 } else { size }, [stride]));
        }
        let shape: Vec<_> = differing.iter().map(|&(size, _)| size).collect();
        let numbering = Layout::dense(DType::U8, shape);
        let mut choice = Axes::<1>::new();
        for (&(size, _), (distinct, stride)) in batch.iter().zip(numbering.axes()) {
            choice.push((size, [if distinct == 1 { 0 } else { stride }]));
        }
        Self { sources: walk(&differing), choice: walk(&choice) }
    }

    /// Which distinct matrix a product of the batch uses.
    #[inline(always)]
    pub fn of(&self, product: usize) -> usize {
        self.choice.offsets(product)[0]
    }
}

pub(super) struct Packed {
    matrices: Distinct,
    /// The number of panels in one matrix.
    panels: usize,
    panel_len: usize,
    /// A piece of the operand is `rows_at_once` rows of a panel, if the rows are evenly spaced by this
    /// many elements. Otherwise it is a whole panel, and this is 0.
    row_step: usize,
    rows_at_once: usize,
    pub packing: Packing,
}

impl Packed {
    pub fn new<T: Real>(problem: &Problem<T>, blocking: &Blocking, depth: usize) -> Self {
        let panels = blocking.panels();
        let width = blocking.width;
        let batch = problem.batch.iter().map(|&(size, [_, stride, ..])| (size, [stride]));
        let matrices = Distinct::new(&batch.collect::<Vec<_>>());
        let Right { rows, mirrored, step, dtype, complex, .. } = &problem.right;
        // Besides the operand's view, these values decide how the matrix is read, and so what the
        // panels hold.
        let sources = &matrices.sources;
        let key =
            format!("{sources:?} {rows:?} {mirrored:?} {} by {step}, {width}", problem.columns);
        let panel_len = depth.saturating_mul(width);
        let bytes =
            [sources.len, panels, panel_len].into_iter().fold(dtype.size(), usize::saturating_mul);
        let mut packing = Packing::new(problem.right.operand, bytes, key);
        let (run, [stride]) = rows.inner();
        let row_step = if run == rows.len && mirrored.is_none() && !complex { stride } else { 0 };
        let rows_at_once =
            (PIECE_SPAN_BYTES / dtype.size() / row_step.max(1)).clamp(1, MAX_ROWS_AT_ONCE);
        if !complex && rows.len > 0 {
            let down = if row_step > 0 {
                row_step.saturating_mul(rows_at_once - 1)
            } else {
                rows.offsets(rows.len - 1)[0]
            };
            let elements = down.saturating_add(step.saturating_mul(width - 1)).saturating_add(1);
            packing = packing.in_pieces(elements.saturating_mul(dtype.size()));
        }
        Self { matrices, panels, panel_len, row_step, rows_at_once, packing }
    }

    /// Where a panel of one product of the batch starts.
    #[inline(always)]
    pub fn offset(&self, product: usize, panel: usize) -> usize {
        (self.matrices.of(product) * self.panels + panel) * self.panel_len
    }

    /// Packs the pieces that start within the bytes `starts` of the operand.
    ///
    /// # Safety
    /// `from` is the operand, of which those pieces are in memory. `to` holds the packing, and the rest
    /// is what this was made from.
    pub unsafe fn fill<T: Real>(
        &self,
        machine: &Machine,
        right: &Right,
        blocking: &Blocking,
        from: Address,
        starts: Range<usize>,
        to: Address,
    ) {
        let panels = self.panels;
        let len = self.panel_len;
        let width = blocking.width;
        machine.threads.run(self.matrices.sources.len * panels, &|index, _| {
            let [matrix] = self.matrices.sources.offsets(index / panels);
            let source = from.add(matrix, right.dtype);
            let columns = blocking.columns_of(index % panels..index % panels + 1);
            let depth = len / width;
            let mut buffer = [T::ZERO; MAX_ROWS_AT_ONCE * MAX_WIDTH];
            for first in (0..depth).step_by(self.rows_at_once) {
                let piece = matrix + first * self.row_step + columns.start * right.step;
                if !starts.contains(&(piece * right.dtype.size())) {
                    continue;
                }
                let rows = first..depth.min(first + self.rows_at_once);
                let buffer = &mut buffer[..rows.len() * width];
                let start = to.add(index * len + first * width, right.dtype);
                // SAFETY: the matrix has these rows and columns. `to` holds every panel, and each
                // task fills its own.
                unsafe {
                    right.pack(machine.isa, source, rows, columns.clone(), buffer, width);
                    Line { start, dtype: right.dtype, step: 1 }.write(machine.isa, buffer);
                }
            }
        });
    }
}
