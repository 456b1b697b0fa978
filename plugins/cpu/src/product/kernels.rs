//! The innermost loops for the instruction set of this machine, and simple ways to drive them.

use std::ops::Range;

use half::{bf16, f16};
use stream_executor_sdk::DType;

use super::tile::{Panels, Prefetch, ROWS, Tile, kernel, tiles};
use super::vector::{Stored, Tiled, Vector, WithVector};
use crate::machine::Isa;
use crate::number::Real;

pub(super) type Kernel<T> = unsafe fn(&Tile<'_, T>);

/// A row-major matrix as a pointer, with the distance between its rows.
#[derive(Clone, Copy)]
pub(crate) struct Strided<D> {
    pub data: D,
    pub stride: usize,
}

/// The tile kernels of one instruction set.
#[derive(Clone, Copy)]
pub(crate) struct Kernels<T: 'static> {
    pub lanes: usize,
    /// The kernel for each number of vectors in a row, and then for each number of rows.
    table: &'static [[Kernel<T>; ROWS]],
}

impl<T: Tiled> Kernels<T> {
    pub fn new(isa: Isa) -> Self {
        struct Choose;
        impl<T: Real> WithVector<T> for Choose {
            type Output = Kernels<T>;

            fn call<V: Vector<Real = T>>(self) -> Kernels<T> {
                let table = const {
                    &[kernels::<V, 1>(), kernels::<V, 2>(), kernels::<V, 3>(), kernels::<V, 4>()]
                };
                Kernels { lanes: V::LANES, table: &table[..V::PER_TILE] }
            }
        }
        T::with_vector(isa, Choose)
    }

    /// The columns of each panel of a matrix that has `columns`.
    pub fn width(&self, columns: usize) -> usize {
        let vectors = columns.div_ceil(self.lanes);
        let widest = self.table.len();
        // Three vectors are as fast as four. Where only they divide the columns, they save a pass over
        // the rows for a narrow last panel.
        let prefers_three =
            widest > 3 && vectors.is_multiple_of(3) && !vectors.is_multiple_of(widest);
        self.lanes * vectors.min(if prefers_three { 3 } else { widest })
    }

    /// The index of the last vector in a row of `columns`, by which a tile's kernel is chosen.
    #[inline(always)]
    pub fn last_vector(&self, columns: usize) -> usize {
        // The lanes are a power of two, and a division would be a large share of a shallow tile.
        (columns - 1) >> self.lanes.trailing_zeros()
    }

    /// # Safety
    /// The pointers hold all that the tile names, with its columns rounded up to whole vectors.
    #[inline(always)]
    pub unsafe fn run(&self, tile: &Tile<'_, T>) {
        // SAFETY: the tile's pointers hold all that it names. The table is that of an `Isa`, which
        // the processor has.
        unsafe { self.table[self.last_vector(tile.b.columns)][tile.a.len() - 1](tile) }
    }

    /// [`Self::run`] for each tile of the `rows` of `a`, which like those of `sums` are evenly
    /// spaced. The panels that lie `next` bytes on are fetched meanwhile.
    ///
    /// # Safety
    /// `a` and `sums` hold `rows` rows, and `b` has `depth` rows. The columns of `b` and `sums` are
    /// rounded up to whole vectors.
    #[inline(always)]
    pub unsafe fn run_rows(
        &self,
        [rows, depth]: [usize; 2],
        a: Strided<*const T>,
        b: Panels<T>,
        next: Option<usize>,
        sums: Strided<*mut T>,
        accumulate: bool,
    ) {
        let count = tiles(rows).len();
        let piece = [depth, b.row_stride * size_of::<T>()];
        for (rows, prefetch) in tiles(rows).zip(Prefetch::shares(next, piece, count)) {
            let a: [_; ROWS] =
                std::array::from_fn(|i| a.data.wrapping_add((rows.start + i) * a.stride));
            let tile = Tile {
                a: &a[..rows.len()],
                runs: &[Range { start: 0, end: depth }],
                b,
                sums: sums.data.wrapping_add(rows.start * sums.stride),
                sums_stride: sums.stride,
                accumulate,
                prefetch,
                finish: None,
            };
            // SAFETY: the tile names only rows below `rows`, which `a` and `sums` hold.
            unsafe { self.run(&tile) }
        }
    }

    /// `c (+)= a · b` for small matrices. Of `b`, it takes as many panels as `n` columns need.
    ///
    /// # Safety
    /// The pointers hold the matrices, with the rows of `b` and `c` rounded up to whole vectors.
    pub unsafe fn multiply(
        &self,
        [m, n, k]: [usize; 3],
        a: Strided<*const T>,
        b: Panels<T>,
        c: Strided<*mut T>,
        accumulate: bool,
    ) {
        let padded = n.next_multiple_of(self.lanes);
        let whole = padded / b.columns;
        for (first, count, columns) in [(0, whole, b.columns), (whole, 1, padded % b.columns)] {
            if count * columns > 0 {
                let c = Strided { data: c.data.wrapping_add(first * b.columns), stride: c.stride };
                let b = Panels {
                    start: b.start.wrapping_add(first * b.panel_stride),
                    count,
                    columns,
                    ..b
                };
                // SAFETY: these panels lie within the padded rows.
                unsafe { self.run_rows([m, k], a, b, None, c, accumulate) }
            }
        }
    }
}

const fn kernels<V: Vector, const N: usize>() -> [Kernel<V::Real>; ROWS] {
    [
        kernel::<V, V::Real, 1, N>,
        kernel::<V, V::Real, 2, N>,
        kernel::<V, V::Real, 3, N>,
        kernel::<V, V::Real, 4, N>,
        kernel::<V, V::Real, 5, N>,
        kernel::<V, V::Real, 6, N>,
    ]
}

/// The kernels of a single row over panels of a 16-bit type, for each number of vectors in a panel.
pub(super) fn widening_kernels<T: Tiled>(isa: Isa, dtype: DType) -> Option<[Kernel<T>; 4]> {
    fn of<V: Vector, B: Stored<V::Real>>() -> [Kernel<V::Real>; 4] {
        [kernel::<V, B, 1, 1>, kernel::<V, B, 1, 2>, kernel::<V, B, 1, 3>, kernel::<V, B, 1, 4>]
    }
    struct Choose(DType);
    impl<T: Real> WithVector<T> for Choose {
        type Output = Option<[Kernel<T>; 4]>;

        fn call<V: Vector<Real = T>>(self) -> Self::Output {
            // Only `f32` sums have 16-bit factors, so `f64` needs no code.
            if const { size_of::<T>() != size_of::<f32>() } {
                return None;
            }
            match self.0 {
                DType::F16 => Some(of::<V, f16>()),
                DType::Bf16 => Some(of::<V, bf16>()),
                _ => None,
            }
        }
    }
    T::with_vector(isa, Choose(dtype))
}
