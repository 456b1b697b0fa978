//! The right matrix of a product, which tiles need in panels: `[panel][k][column]`.

use std::ops::Range;

use stream_executor_sdk::DType;

use super::tile::prefetch;
use crate::machine::Isa;
use crate::memory::Address;
use crate::number::Real;
use crate::view::{Line, Walk};

pub(crate) struct Right {
    pub operand: usize,
    /// The real type of its elements.
    pub dtype: DType,
    /// The offset of each row. A complex row stands for two.
    pub rows: Walk<1>,
    /// If set, `k` takes the rows in groups of this many, from the last group to the first.
    pub mirrored: Option<usize>,
    /// The distance between columns.
    pub step: usize,
    /// Whether it is complex. Each element `x + iy` then becomes the real block `[x y; -y x]`, which
    /// multiplies an interleaved complex row as the number would.
    pub complex: bool,
}

/// Rows are far apart, so the processor does not fetch the next ones by itself.
const ROWS_AHEAD: usize = 8;

impl Right {
    /// The distance between rows, if it is a plain row-major matrix of `T`.
    #[inline(always)]
    pub fn row_stride<T: Real>(&self) -> Option<usize> {
        let (rows, [stride]) = self.rows.inner();
        let is_plain =
            self.dtype == T::DTYPE && self.step == 1 && !self.complex && self.mirrored.is_none();
        (is_plain && rows == self.rows.len).then_some(stride)
    }

    /// Fills `panel`, whose rows are `stride` apart. Columns past the matrix become 0.
    ///
    /// # Safety
    /// The matrix lies at `base`, and has these rows and columns.
    #[inline(always)]
    pub unsafe fn pack<T: Real>(
        &self,
        isa: Isa,
        base: Address,
        rows: Range<usize>,
        columns: Range<usize>,
        panel: &mut [T],
        stride: usize,
    ) {
        let (width, plain) = (if self.complex { 2 } else { 1 }, self.row_stride::<T>());
        for (k, target) in rows.zip(panel.chunks_exact_mut(stride)) {
            let (target, padding) = target.split_at_mut(columns.len());
            if !padding.is_empty() {
                padding.fill(T::ZERO);
            }
            if let Some(distance) = plain {
                let row = base.get::<T>().wrapping_add(k * distance + columns.start);
                for line in (0..size_of_val(target)).step_by(64) {
                    prefetch(
                        row.wrapping_add(ROWS_AHEAD * distance).cast::<u8>().wrapping_add(line),
                    );
                }
                // SAFETY: the caller's promise.
                unsafe { target.as_mut_ptr().copy_from_nonoverlapping(row, target.len()) };
                continue;
            }
            let row = self
                .mirrored
                .map_or(k / width, |group| self.rows.len - (k / group + 1) * group + k % group);
            let start =
                base.add(self.rows.offsets(row)[0] + columns.start / width * self.step, self.dtype);
            if !self.complex {
                // SAFETY: the caller's promise.
                unsafe { Line { start, dtype: self.dtype, step: self.step }.read(isa, target) };
                continue;
            }
            for (column, pair) in target.as_chunks_mut().0.iter_mut().enumerate() {
                // SAFETY: the caller's promise. A complex matrix is made of `T`.
                let [x, y] =
                    unsafe { start.get::<T>().add(column * self.step).cast::<[T; 2]>().read() };
                *pair = if k % 2 == 0 { [x, y] } else { [-y, x] };
            }
        }
    }
}
