//! The innermost loop of every product: a few rows times a few vectors, summed in registers.

use std::ops::Range;

use crate::machine::Isa;
use crate::number::Real;

/// The most rows of a tile. Six rows of the widest tile use nearly every register.
pub(crate) const ROWS: usize = 6;

/// `sums[i][j] (+)= Σ a[i][k] · b[k][j]`. The rows of `a` are read where they lie.
pub(crate) struct Tile<'a, T> {
    pub a: &'a [*const T],
    /// The offsets from each row's pointer that `k` runs through.
    pub runs: &'a [Range<usize>],
    pub b: *const T,
    pub b_stride: usize,
    pub sums: *mut T,
    pub sums_stride: usize,
    pub accumulate: bool,
    /// One cache line from here on is fetched for each `k`. It may point anywhere.
    pub prefetch: *const u8,
}

type Kernel<T> = unsafe fn(&Tile<'_, T>);

/// The tile kernels of one instruction set.
#[derive(Clone, Copy)]
pub(crate) struct Kernels<T: 'static> {
    pub lanes: usize,
    /// By the number of vectors, then of rows.
    table: &'static [[Kernel<T>; ROWS]],
}

impl<T: Real> Kernels<T> {
    /// The most columns of a tile.
    pub fn width(&self) -> usize {
        self.lanes * self.table.len()
    }

    /// # Safety
    /// The pointers hold all that the tile names, with `columns` rounded up to whole vectors.
    #[inline(always)]
    pub unsafe fn run(&self, tile: &Tile<'_, T>, columns: usize) {
        // SAFETY: the caller's promise. The table is that of an `Isa`, which the processor has.
        unsafe { self.table[columns.div_ceil(self.lanes) - 1][tile.a.len() - 1](tile) }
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
        let (padded, depth) = (n.next_multiple_of(self.lanes), 0..k);
        assert!(
            holds(a.0.len(), m, a.1, k)
                && holds(b.0.len(), k, b.1, padded)
                && holds(c.0.len(), m, c.1, padded)
        );
        for column in (0..n).step_by(self.width()) {
            for row in (0..m).step_by(ROWS) {
                let rows: [_; ROWS] =
                    std::array::from_fn(|i| a.0.as_ptr().wrapping_add((row + i) * a.1));
                let tile = Tile {
                    a: &rows[..ROWS.min(m - row)],
                    runs: std::slice::from_ref(&depth),
                    b: b.0.as_ptr().wrapping_add(column),
                    b_stride: b.1,
                    sums: c.0[row * c.1 + column..].as_mut_ptr(),
                    sums_stride: c.1,
                    accumulate,
                    prefetch: b.0.as_ptr().cast(),
                };
                // SAFETY: the assertion above covers every tile.
                unsafe { self.run(&tile, self.width().min(n - column)) }
            }
        }
    }
}

/// A type that has tile kernels.
pub(crate) trait Tiled: Real {
    fn kernels(isa: Isa) -> Kernels<Self>;
}

/// One SIMD register. Each method needs the instructions that the type belongs to.
trait Vector: Copy {
    type Real: Real;
    const LANES: usize = size_of::<Self>() / size_of::<Self::Real>();

    unsafe fn splat(value: Self::Real) -> Self;
    /// `self + a * b`.
    unsafe fn add_product(self, a: Self, b: Self) -> Self;
}

impl<T: Real, const N: usize> Vector for [T; N] {
    type Real = T;

    #[inline(always)]
    unsafe fn splat(value: T) -> Self {
        [value; N]
    }

    #[inline(always)]
    unsafe fn add_product(mut self, a: Self, b: Self) -> Self {
        for lane in 0..N {
            self[lane] = self[lane] + a[lane] * b[lane];
        }
        self
    }
}

/// Asks for a cache line, which may be at any address.
#[inline(always)]
pub(crate) fn prefetch(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has it, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast());
    }
}

#[inline(always)]
#[allow(
    clippy::needless_range_loop,
    reason = "constant indices are what keeps the sums in registers"
)]
unsafe fn tile<V: Vector, const M: usize, const N: usize>(tile: &Tile<'_, V::Real>) {
    // SAFETY: `Kernels::run`'s caller answers for the pointers, and `Isa` for the instructions.
    unsafe {
        let slot =
            |i: usize, j: usize| tile.sums.add(i * tile.sums_stride + j * V::LANES).cast::<V>();
        let mut sums = [[V::splat(V::Real::ZERO); N]; M];
        if tile.accumulate {
            for i in 0..M {
                for j in 0..N {
                    sums[i][j] = slot(i, j).read_unaligned();
                }
            }
        }
        let a: [_; M] = std::array::from_fn(|i| tile.a[i]);
        let (mut b, mut ahead) = (tile.b, tile.prefetch);
        for run in tile.runs {
            for k in run.clone() {
                let columns = b.cast::<[V; N]>().read_unaligned();
                prefetch(ahead);
                for i in 0..M {
                    let value = V::splat(a[i].add(k).read());
                    for j in 0..N {
                        sums[i][j] = sums[i][j].add_product(value, columns[j]);
                    }
                }
                (b, ahead) = (b.wrapping_add(tile.b_stride), ahead.wrapping_add(64));
            }
        }
        for i in 0..M {
            for j in 0..N {
                slot(i, j).write_unaligned(sums[i][j]);
            }
        }
    }
}

macro_rules! kernels {
    ($vector:ty, [$($width:literal),*] $(, $features:literal)?) => {{
        $(#[target_feature(enable = $features)])?
        unsafe fn kernel<const M: usize, const N: usize>(of: &Tile<'_, <$vector as Vector>::Real>) {
            // SAFETY: as in `tile`.
            unsafe { tile::<$vector, M, N>(of) }
        }
        Kernels {
            lanes: <$vector>::LANES,
            table: &[$([
                kernel::<1, $width>, kernel::<2, $width>, kernel::<3, $width>,
                kernel::<4, $width>, kernel::<5, $width>, kernel::<6, $width>,
            ]),*],
        }
    }};
}

macro_rules! tiled {
    ($real:ty, $lanes:literal; $($isa:ident $features:literal $widths:tt $vector:ident $splat:ident $fma:ident;)*) => {
        $(
            #[cfg(target_arch = "x86_64")]
            impl Vector for std::arch::x86_64::$vector {
                type Real = $real;

                #[inline(always)]
                unsafe fn splat(value: $real) -> Self {
                    // SAFETY: the trait's condition.
                    unsafe { std::arch::x86_64::$splat(value) }
                }

                #[inline(always)]
                unsafe fn add_product(self, a: Self, b: Self) -> Self {
                    // SAFETY: the trait's condition.
                    unsafe { std::arch::x86_64::$fma(a, b, self) }
                }
            }
        )*

        impl Tiled for $real {
            fn kernels(isa: Isa) -> Kernels<Self> {
                match isa {
                    $(
                        #[cfg(target_arch = "x86_64")]
                        Isa::$isa => kernels!(std::arch::x86_64::$vector, $widths, $features),
                    )*
                    Isa::Portable => kernels!([$real; $lanes], [1, 2]),
                }
            }
        }
    };
}

tiled! {
    f32, 4;
    Avx512 "avx512f" [1, 2, 3, 4] __m512 _mm512_set1_ps _mm512_fmadd_ps;
    Avx2 "avx2,fma" [1, 2] __m256 _mm256_set1_ps _mm256_fmadd_ps;
}

tiled! {
    f64, 2;
    Avx512 "avx512f" [1, 2, 3, 4] __m512d _mm512_set1_pd _mm512_fmadd_pd;
    Avx2 "avx2,fma" [1, 2] __m256d _mm256_set1_pd _mm256_fmadd_pd;
}
