//! The innermost loops for the instruction set of this machine, and simple ways to drive them.

use std::ops::Range;

use super::tile::{Ahead, Panels, ROWS, Tile, dot, kernel, tiles};
use super::vector::{Tiled, Vector, WithVector};
use crate::machine::Isa;
use crate::number::Real;

type Kernel<T> = unsafe fn(&Tile<'_, T>);

/// The tile kernels of one instruction set.
#[derive(Clone, Copy)]
pub(crate) struct Kernels<T: 'static> {
    pub lanes: usize,
    /// By the number of vectors, then of rows.
    table: &'static [[Kernel<T>; ROWS]],
    dot: unsafe fn(&[T], &[T]) -> T,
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
                Kernels { lanes: V::LANES, table: &table[..V::PER_TILE], dot: dot::<V> }
            }
        }
        T::with_vector(isa, Choose)
    }

    /// The columns of each panel of a matrix that has `columns`.
    pub fn width(&self, columns: usize) -> usize {
        (self.lanes * self.table.len()).min(columns.next_multiple_of(self.lanes))
    }

    /// # Safety
    /// The pointers hold all that the tile names, with its columns rounded up to whole vectors.
    #[inline(always)]
    pub unsafe fn run(&self, tile: &Tile<'_, T>) {
        // SAFETY: the caller's promise. The table is that of an `Isa`, which the processor has.
        unsafe { self.table[tile.b.columns.div_ceil(self.lanes) - 1][tile.a.len() - 1](tile) }
    }

    /// [`Self::run`] for each tile of the `rows` of `a`, which like those of `sums` are evenly
    /// spaced. The panels that lie `next` bytes on are fetched meanwhile.
    ///
    /// # Safety
    /// As for [`Self::run`].
    #[inline(always)]
    pub unsafe fn run_rows(
        &self,
        [rows, depth]: [usize; 2],
        (a, a_stride): (*const T, usize),
        (b, next): (Panels<T>, Option<usize>),
        (sums, sums_stride): (*mut T, usize),
        accumulate: bool,
    ) {
        let (count, piece) = (tiles(rows).len(), [depth, b.row_stride * size_of::<T>()]);
        for (index, rows) in tiles(rows).enumerate() {
            let a: [_; ROWS] = std::array::from_fn(|i| a.wrapping_add((rows.start + i) * a_stride));
            let tile = Tile {
                a: &a[..rows.len()],
                runs: &[Range { start: 0, end: depth }],
                b,
                sums: sums.wrapping_add(rows.start * sums_stride),
                sums_stride,
                accumulate,
                ahead: Ahead::share(next, piece, [index, count]),
                finish: None,
            };
            // SAFETY: the caller's promise.
            unsafe { self.run(&tile) }
        }
    }

    /// The sum of the products of two slices of one length.
    #[inline(always)]
    pub fn dot(&self, a: &[T], b: &[T]) -> T {
        // SAFETY: it is that of an `Isa`, which the processor has.
        unsafe { (self.dot)(a, b) }
    }

    /// `c (+)= a · b` for small row-major matrices, each given with the distance between its rows.
    ///
    /// The rows of `b` and `c` have room for `n` rounded up to whole vectors.
    pub fn multiply(
        &self,
        [m, n, k]: [usize; 3],
        a: (&[T], usize),
        b: (&[T], usize),
        c: (&mut [T], usize),
        accumulate: bool,
    ) {
        let holds =
            |len, rows: usize, stride, columns| rows == 0 || (rows - 1) * stride + columns <= len;
        let (padded, width) = (n.next_multiple_of(self.lanes), self.width(n).max(1));
        assert!(
            holds(a.0.len(), m, a.1, k)
                && holds(b.0.len(), k, b.1, padded)
                && holds(c.0.len(), m, c.1, padded)
        );
        let (whole, rest) = (padded / width, padded % width);
        for (first, count, columns) in [(0, whole, width), (whole * width, 1, rest)] {
            if count * columns > 0 {
                let start = b.0.as_ptr().wrapping_add(first);
                let b = Panels { start, count, columns, row_stride: b.1, panel_stride: width };
                let c = (c.0.as_mut_ptr().wrapping_add(first), c.1);
                // SAFETY: the assertion above covers every tile.
                unsafe { self.run_rows([m, k], (a.0.as_ptr(), a.1), (b, None), c, accumulate) }
            }
        }
    }
}

const fn kernels<V: Vector, const N: usize>() -> [Kernel<V::Real>; ROWS] {
    [
        kernel::<V, 1, N>,
        kernel::<V, 2, N>,
        kernel::<V, 3, N>,
        kernel::<V, 4, N>,
        kernel::<V, 5, N>,
        kernel::<V, 6, N>,
    ]
}
