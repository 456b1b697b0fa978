//! How transformed values lie in memory.

use crate::memory::{Address, Region};
use crate::product::Vector;

/// A matrix for each of the `N · N` points of a tile, with a row for each tile or channel.
#[derive(Clone, Copy)]
pub(super) struct Matrices<T> {
    pub start: *mut T,
    pub row_stride: usize,
    pub point_stride: usize,
}

impl<T> Matrices<T> {
    #[inline(always)]
    pub fn at(&self, point: usize, row: usize, column: usize) -> *mut T {
        self.start.wrapping_add(point * self.point_stride + row * self.row_stride + column)
    }

    /// Writes line `i` of the points.
    ///
    /// # Safety
    /// The matrices have a whole vector there, and the processor has `V`.
    #[inline(always)]
    pub unsafe fn store<V: Vector<Real = T>, const N: usize>(
        &self,
        i: usize,
        line: [V; N],
        row: usize,
        column: usize,
    ) {
        for (j, value) in line.iter().enumerate() {
            // SAFETY: each point's matrix has a whole vector there, and the processor has `V`.
            unsafe { value.store(self.at(i * N + j, row, column)) }
        }
    }
}

/// Where [`Matrices`] are in the workspace.
pub(super) struct Buffer<T> {
    region: Region<T>,
    row_stride: usize,
    point_stride: usize,
}

impl<T> Buffer<T> {
    pub fn new([points, rows, columns]: [usize; 3], take: impl FnOnce(usize) -> Region<T>) -> Self {
        // An odd number of cache lines apart, the points of a tile do not evict each other.
        let line = 64 / size_of::<T>();
        let point_stride = (rows.saturating_mul(columns).div_ceil(line) | 1).saturating_mul(line);
        Self {
            region: take(point_stride.saturating_mul(points)),
            row_stride: columns,
            point_stride,
        }
    }

    #[inline(always)]
    pub fn rows_from(&self, row: usize, workspace: Address, worker: usize) -> Matrices<T> {
        let start =
            self.region.address(workspace, worker).get::<T>().wrapping_add(row * self.row_stride);
        Matrices { start, row_stride: self.row_stride, point_stride: self.point_stride }
    }
}
