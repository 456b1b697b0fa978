//! SIMD registers behind one trait, so that a kernel is written once for every instruction set.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use crate::machine::Isa;
use crate::number::Real;

/// One SIMD register. Each method needs the instructions that the type belongs to.
pub(crate) trait Vector: Copy + Send + Sync + 'static {
    type Real: Real;
    const LANES: usize = size_of::<Self>() / size_of::<Self::Real>();
    /// How many vectors wide a tile can be, with all its sums in registers.
    const PER_TILE: usize;

    /// Calls `body`, compiled for these instructions as far as inlining reaches.
    unsafe fn enable<R>(body: impl FnOnce() -> R) -> R;
    unsafe fn splat(value: Self::Real) -> Self;
    unsafe fn plus(self, other: Self) -> Self;
    unsafe fn minus(self, other: Self) -> Self;
    unsafe fn times(self, other: Self) -> Self;
    /// `self + a * b`.
    unsafe fn add_product(self, a: Self, b: Self) -> Self;
    /// The vector with 0 in each negative lane. NaN stays.
    unsafe fn relu(self) -> Self;

    /// Reads a vector. The caller also vouches that `from` holds a whole one.
    #[inline(always)]
    unsafe fn load(from: *const Self::Real) -> Self {
        // SAFETY: `from` holds a whole vector, and the read needs no alignment.
        unsafe { from.cast::<Self>().read_unaligned() }
    }

    /// Writes the vector. The caller also vouches that `to` has room for a whole one.
    #[inline(always)]
    unsafe fn store(self, to: *mut Self::Real) {
        // SAFETY: `to` has room for a whole vector, and the write needs no alignment.
        unsafe { to.cast::<Self>().write_unaligned(self) }
    }
}

/// A function that is generic over the vector, as no closure can be.
pub(crate) trait WithVector<T> {
    type Output;

    fn call<V: Vector<Real = T>>(self) -> Self::Output;
}

/// A type that has vectors.
pub(crate) trait Tiled: Real {
    /// Calls `function` with the vector of `isa`, whose instructions the processor therefore has.
    fn with_vector<F: WithVector<Self>>(isa: Isa, function: F) -> F::Output;
}

impl<T: Real, const N: usize> Vector for [T; N] {
    type Real = T;
    const PER_TILE: usize = 2;

    #[inline(always)]
    unsafe fn enable<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    unsafe fn splat(value: T) -> Self {
        [value; N]
    }

    #[inline(always)]
    unsafe fn plus(self, other: Self) -> Self {
        std::array::from_fn(|lane| self[lane] + other[lane])
    }

    #[inline(always)]
    unsafe fn minus(self, other: Self) -> Self {
        std::array::from_fn(|lane| self[lane] - other[lane])
    }

    #[inline(always)]
    unsafe fn times(self, other: Self) -> Self {
        std::array::from_fn(|lane| self[lane] * other[lane])
    }

    #[inline(always)]
    unsafe fn add_product(self, a: Self, b: Self) -> Self {
        std::array::from_fn(|lane| self[lane] + a[lane] * b[lane])
    }

    #[inline(always)]
    unsafe fn relu(self) -> Self {
        std::array::from_fn(|lane| if self[lane] < T::ZERO { T::ZERO } else { self[lane] })
    }
}

/// Asks for a cache line, which may be at any address.
#[inline(always)]
pub(crate) fn prefetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has it, and a prefetch never faults.
    unsafe {
        _mm_prefetch::<_MM_HINT_T1>(_address.cast());
    }
}

/// Asks for the cache lines of `len` elements.
#[inline(always)]
pub(crate) fn prefetch_run<T>(start: *const T, len: usize) {
    for line in 0..(len * size_of::<T>()).div_ceil(64) {
        prefetch(start.wrapping_byte_add(line * 64));
    }
}

#[cfg(target_arch = "x86_64")]
macro_rules! methods {
    ($($name:ident($($parameter:tt)*) = $body:expr;)*) => {$(
        #[inline(always)]
        unsafe fn $name($($parameter)*) -> Self {
            // SAFETY: these methods are called only on a processor that has the instructions.
            unsafe { $body }
        }
    )*};
}

macro_rules! vectors {
    ($real:ty, $lanes:literal; $(
        $isa:ident $features:literal $per_tile:literal $vector:ident
        $splat:ident $add:ident $sub:ident $mul:ident $fma:ident $max:ident;
    )*) => {
        $(
            #[cfg(target_arch = "x86_64")]
            impl Vector for $vector {
                type Real = $real;
                const PER_TILE: usize = $per_tile;

                #[inline]
                #[target_feature(enable = $features)]
                unsafe fn enable<R>(body: impl FnOnce() -> R) -> R {
                    body()
                }

                methods! {
                    splat(value: $real) = $splat(value);
                    plus(self, other: Self) = $add(self, other);
                    minus(self, other: Self) = $sub(self, other);
                    times(self, other: Self) = $mul(self, other);
                    add_product(self, a: Self, b: Self) = $fma(a, b, self);
                    // The instruction gives its second operand if either is NaN.
                    relu(self) = $max($splat(0.0), self);
                }
            }
        )*

        impl Tiled for $real {
            fn with_vector<F: WithVector<Self>>(isa: Isa, function: F) -> F::Output {
                match isa {
                    $(
                        #[cfg(target_arch = "x86_64")]
                        Isa::$isa => function.call::<$vector>(),
                    )*
                    Isa::Portable => function.call::<[$real; $lanes]>(),
                }
            }
        }
    };
}

vectors! {
    f32, 4;
    Avx512 "avx512f" 4 __m512
        _mm512_set1_ps _mm512_add_ps _mm512_sub_ps _mm512_mul_ps _mm512_fmadd_ps _mm512_max_ps;
    Avx2 "avx2,fma" 2 __m256
        _mm256_set1_ps _mm256_add_ps _mm256_sub_ps _mm256_mul_ps _mm256_fmadd_ps _mm256_max_ps;
}

vectors! {
    f64, 2;
    Avx512 "avx512f" 4 __m512d
        _mm512_set1_pd _mm512_add_pd _mm512_sub_pd _mm512_mul_pd _mm512_fmadd_pd _mm512_max_pd;
    Avx2 "avx2,fma" 2 __m256d
        _mm256_set1_pd _mm256_add_pd _mm256_sub_pd _mm256_mul_pd _mm256_fmadd_pd _mm256_max_pd;
}
