//! SIMD registers behind one trait, so that a kernel is written once for every instruction set.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use half::{bf16, f16};

use crate::machine::Isa;
use crate::number::{Number, Real};

/// The lanes of the widest vector.
pub(crate) const MAX_LANES: usize = 16;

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
    /// The larger of each pair. A NaN in `self` stays, and one in `floor` is passed over.
    unsafe fn at_least(self, floor: Self) -> Self;
    /// Likewise the smaller.
    unsafe fn at_most(self, ceiling: Self) -> Self;

    /// Reads a vector. The caller also vouches that `from` holds a whole one.
    #[inline(always)]
    unsafe fn load(from: *const Self::Real) -> Self {
        // SAFETY: `from` holds a whole vector, and the read needs no alignment.
        unsafe { from.cast::<Self>().read_unaligned() }
    }

    /// Reads and widens a vector's worth of `f16`.
    #[inline(always)]
    unsafe fn load_f16(from: *const f16) -> Self {
        // SAFETY: `from` holds an element for each lane.
        unsafe { Self::from_fn(|lane| from.add(lane).read().to_f32()) }
    }

    /// Reads and widens a vector's worth of `bf16`.
    #[inline(always)]
    unsafe fn load_bf16(from: *const bf16) -> Self {
        // SAFETY: `from` holds an element for each lane.
        unsafe {
            Self::from_fn(|lane| f32::from_bits(u32::from((*from.add(lane)).to_bits()) << 16))
        }
    }

    #[inline(always)]
    unsafe fn from_fn(value: impl Fn(usize) -> f32) -> Self {
        let mut lanes = [Self::Real::ZERO; MAX_LANES];
        for (index, lane) in lanes[..Self::LANES].iter_mut().enumerate() {
            *lane = Self::Real::from_f32(value(index));
        }
        // SAFETY: `lanes` holds the widest vector.
        unsafe { Self::load(lanes.as_ptr()) }
    }

    /// The sum of the lanes.
    #[inline(always)]
    unsafe fn total(self) -> Self::Real {
        // SAFETY: the processor has this vector.
        unsafe { self.fold_lanes(|a, b| a + b) }
    }

    /// Combines the lanes, half with half.
    #[inline(always)]
    unsafe fn fold_lanes(
        self,
        combine: impl Fn(Self::Real, Self::Real) -> Self::Real,
    ) -> Self::Real {
        let mut lanes = [Self::Real::ZERO; MAX_LANES];
        // SAFETY: `lanes` holds the widest vector.
        unsafe { self.store(lanes.as_mut_ptr()) };
        for width in [8, 4, 2, 1] {
            if width < Self::LANES {
                for lane in 0..width {
                    lanes[lane] = combine(lanes[lane], lanes[lane + width]);
                }
            }
        }
        lanes[0]
    }

    /// Writes the vector. The caller also vouches that `to` has room for a whole one.
    #[inline(always)]
    unsafe fn store(self, to: *mut Self::Real) {
        // SAFETY: `to` has room for a whole vector, and the write needs no alignment.
        unsafe { to.cast::<Self>().write_unaligned(self) }
    }
}

/// A type in which memory may hold the lanes of a vector of `T`.
pub(crate) trait Stored<T: Real>: Copy {
    fn widen(self) -> T;
    /// Reads a vector. `from` holds an element for each lane, and the processor has `V`.
    unsafe fn load<V: Vector<Real = T>>(from: *const Self) -> V;
}

macro_rules! stored {
    ($($type:ty: $load:ident, $widen:expr;)*) => {$(
        impl<T: Real> Stored<T> for $type {
            #[inline(always)]
            fn widen(self) -> T {
                $widen(self)
            }

            #[inline(always)]
            unsafe fn load<V: Vector<Real = T>>(from: *const Self) -> V {
                // SAFETY: `from` holds an element for each lane, and the processor has `V`.
                unsafe { V::$load(from) }
            }
        }
    )*};
}

stored! {
    T: load, std::convert::identity;
    f16: load_f16, |x: f16| T::from_f32(x.to_f32());
    bf16: load_bf16, |x: bf16| T::from_f32(x.to_f32());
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
    unsafe fn at_least(self, floor: Self) -> Self {
        std::array::from_fn(|lane| if self[lane] < floor[lane] { floor[lane] } else { self[lane] })
    }

    #[inline(always)]
    unsafe fn at_most(self, ceiling: Self) -> Self {
        std::array::from_fn(
            |lane| if self[lane] > ceiling[lane] { ceiling[lane] } else { self[lane] },
        )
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

/// Methods of a vector that are each one expression of its instructions.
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

#[cfg(target_arch = "x86_64")]
pub(crate) use methods;

macro_rules! vectors {
    ($real:ty, $lanes:literal; $(
        $isa:ident $features:literal $per_tile:literal $vector:ident
        $splat:ident $add:ident $sub:ident $mul:ident $fma:ident $max:ident $min:ident
        { $($own_methods:tt)* }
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
                    // These instructions give their second operand if either is NaN.
                    at_least(self, floor: Self) = $max(floor, self);
                    at_most(self, ceiling: Self) = $min(ceiling, self);
                    $($own_methods)*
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
        _mm512_set1_ps _mm512_add_ps _mm512_sub_ps _mm512_mul_ps _mm512_fmadd_ps
        _mm512_max_ps _mm512_min_ps
        {
            load_f16(from: *const f16) = _mm512_cvtph_ps(_mm256_loadu_si256(from.cast()));
            load_bf16(from: *const bf16) = _mm512_castsi512_ps(_mm512_slli_epi32::<16>(
                _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))
            ));
        }
    Avx2 "avx2,fma,f16c" 2 __m256
        _mm256_set1_ps _mm256_add_ps _mm256_sub_ps _mm256_mul_ps _mm256_fmadd_ps
        _mm256_max_ps _mm256_min_ps
        {
            load_f16(from: *const f16) = _mm256_cvtph_ps(_mm_loadu_si128(from.cast()));
            load_bf16(from: *const bf16) = _mm256_castsi256_ps(_mm256_slli_epi32::<16>(
                _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))
            ));
        }
}

vectors! {
    f64, 2;
    Avx512 "avx512f" 4 __m512d
        _mm512_set1_pd _mm512_add_pd _mm512_sub_pd _mm512_mul_pd _mm512_fmadd_pd
        _mm512_max_pd _mm512_min_pd {}
    Avx2 "avx2,fma,f16c" 2 __m256d
        _mm256_set1_pd _mm256_add_pd _mm256_sub_pd _mm256_mul_pd _mm256_fmadd_pd
        _mm256_max_pd _mm256_min_pd {}
}
