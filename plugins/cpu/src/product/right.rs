//! The right matrix of a product, which tiles need in panels: `[panel][k][column]`.

use std::ops::Range;
use std::slice;

use stream_executor_sdk::{DType, Operand};

use super::Strided;
use super::vector::prefetch_run;
use crate::machine::Isa;
use crate::memory::Address;
use crate::number::Real;
use crate::transpose::{SIDE, transpose};
use crate::view::{Line, Walk};

pub(crate) struct Right {
    pub operand: usize,
    /// The real type of the matrix's elements.
    pub dtype: DType,
    /// The offset of each row. A complex row stands for two.
    pub rows: Walk<1>,
    /// If set, `k` takes the rows in groups of this many, from the last group to the first.
    pub mirrored: Option<usize>,
    /// The distance between columns.
    pub step: usize,
    /// Whether the matrix is complex. Each element `x + iy` then becomes the real block
    /// `[x y; -y x]`, which multiplies an interleaved complex row as the number would.
    pub complex: bool,
}

/// How many rows ahead `pack` prefetches. Rows are far apart, so the processor does not do it by
/// itself.
const ROWS_AHEAD: usize = 8;
/// The elements of a 16-bit column that are widened at once.
const WIDENED: usize = 128;

impl Right {
    /// A real matrix whose rows are taken in order.
    pub fn new(operand: &Operand, rows: Walk<1>, step: usize) -> Self {
        Self {
            operand: operand.index,
            dtype: operand.dtype,
            rows,
            mirrored: None,
            step,
            complex: false,
        }
    }

    /// The distance between rows, if it is a plain row-major matrix of `T`.
    #[inline(always)]
    pub fn row_stride<T: Real>(&self) -> Option<usize> {
        let (rows, [stride]) = self.rows.inner();
        let is_plain =
            self.dtype == T::DTYPE && self.step == 1 && !self.complex && self.mirrored.is_none();
        (is_plain && rows == self.rows.len).then_some(stride)
    }

    /// Whether each column is a dense run, as in PyTorch's `[out, in]` weights.
    fn is_column_major(&self) -> bool {
        self.rows.inner() == (self.rows.len, [1]) && !self.complex && self.mirrored.is_none()
    }

    /// Fills as many `panels` of `width` as `columns` need. Columns past the matrix become 0.
    ///
    /// # Safety
    /// The matrix lies at `base`, and has these rows and columns.
    #[inline(always)]
    pub unsafe fn pack<T: Real>(
        &self,
        isa: Isa,
        base: Address,
        rows: Range<usize>,
        mut columns: Range<usize>,
        mut panels: &mut [T],
        width: usize,
    ) {
        let len = rows.len() * width;
        if let Some(stride) = self.row_stride::<T>() {
            let count = columns.len() / width;
            for (i, k) in rows.clone().enumerate() {
                let row = base.get::<T>().wrapping_add(k * stride + columns.start);
                prefetch_run(row.wrapping_add(ROWS_AHEAD * stride), count * width);
                for panel in 0..count {
                    // SAFETY: the matrix is made of `T`, and row `k` has `count` whole panels from
                    // `row` on.
                    let source = unsafe { slice::from_raw_parts(row.add(panel * width), width) };
                    copy_short(&mut panels[panel * len + i * width..][..width], source);
                }
            }
            columns.start += count * width;
            panels = &mut panels[count * len..];
        }
        for (panel, first) in columns.clone().step_by(width).enumerate() {
            let columns = first..columns.end.min(first + width);
            let panel = &mut panels[panel * len..];
            // SAFETY: the matrix at `base` has these rows, and this panel's columns are among those
            // that were asked for.
            unsafe { self.gather(isa, base, rows.clone(), columns, panel, width) };
        }
    }

    /// [`Self::pack`] for one panel of any matrix.
    ///
    /// # Safety
    /// The matrix lies at `base`, and has these rows and columns.
    pub unsafe fn gather<T: Real>(
        &self,
        isa: Isa,
        base: Address,
        rows: Range<usize>,
        columns: Range<usize>,
        panel: &mut [T],
        stride: usize,
    ) {
        if self.is_column_major() {
            // SAFETY: the matrix at `base` has these rows and columns.
            return unsafe { self.transpose(isa, base, rows, columns, panel, stride) };
        }
        let width = if self.complex { 2 } else { 1 };
        for (k, target) in rows.zip(panel.chunks_exact_mut(stride)) {
            let (target, padding) = target.split_at_mut(columns.len());
            if !padding.is_empty() {
                padding.fill(T::ZERO);
            }
            let row = match self.mirrored {
                Some(group) => self.rows.len - (k / group + 1) * group + k % group,
                None => k / width,
            };
            let start =
                base.add(self.rows.offsets(row)[0] + columns.start / width * self.step, self.dtype);
            if !self.complex {
                // SAFETY: this row of the matrix has a column for each element of `target`.
                unsafe { Line { start, dtype: self.dtype, step: self.step }.read(isa, target) };
                continue;
            }
            for (column, pair) in target.as_chunks_mut().0.iter_mut().enumerate() {
                // SAFETY: a complex matrix is made of pairs of `T`, and this row has this column.
                let [x, y] =
                    unsafe { start.get::<T>().add(column * self.step).cast::<[T; 2]>().read() };
                *pair = if k % 2 == 0 { [x, y] } else { [-y, x] };
            }
        }
    }

    /// [`Self::gather`] for a column-major matrix.
    ///
    /// # Safety
    /// The matrix lies at `base`, and has these rows and columns.
    unsafe fn transpose<T: Real>(
        &self,
        isa: Isa,
        base: Address,
        rows: Range<usize>,
        columns: Range<usize>,
        panel: &mut [T],
        stride: usize,
    ) {
        let panel = &mut panel[..rows.len() * stride];
        if columns.len() < stride {
            for row in panel.chunks_exact_mut(stride) {
                row[columns.len()..].fill(T::ZERO);
            }
        }
        let origin = base.add(rows.start + columns.start * self.step, self.dtype);
        let mut widened = [[T::ZERO; WIDENED]; SIDE];
        let run = if self.dtype == T::DTYPE { rows.len().max(1) } else { WIDENED };
        for column in (0..columns.len()).step_by(SIDE) {
            for row in (0..rows.len()).step_by(run) {
                let shape = [SIDE.min(columns.len() - column), run.min(rows.len() - row)];
                let start = origin.add(row + column * self.step, self.dtype);
                let mut from = Strided { data: start.get::<T>().cast_const(), stride: self.step };
                if self.dtype != T::DTYPE {
                    for (index, to) in widened[..shape[0]].iter_mut().enumerate() {
                        let start = start.add(index * self.step, self.dtype);
                        let line = Line { start, dtype: self.dtype, step: 1 };
                        // SAFETY: this column has these rows.
                        unsafe { line.read(isa, &mut to[..shape[1]]) };
                    }
                    from = Strided { data: widened.as_ptr().cast(), stride: WIDENED };
                }
                let to = Strided { data: panel[row * stride + column..].as_mut_ptr(), stride };
                // SAFETY: `from` holds these columns, and `panel` has a row for each of `rows`.
                isa.vectorize(
                    #[inline(always)]
                    || unsafe { transpose(isa, shape, from, to) },
                );
            }
        }
    }
}

/// A copy of a few vectors, for which a call to `memcpy` would take longer than the work.
#[inline(always)]
fn copy_short<T: Copy>(to: &mut [T], from: &[T]) {
    match to.len() {
        8 => to[..8].copy_from_slice(&from[..8]),
        16 => to[..16].copy_from_slice(&from[..16]),
        32 => to[..32].copy_from_slice(&from[..32]),
        64 => to[..64].copy_from_slice(&from[..64]),
        _ => to.copy_from_slice(from),
    }
}
