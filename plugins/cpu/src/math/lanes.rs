//! Several vectors of `f32` as one value, with the operators of a number.
//!
//! A function such as `exp` is one long chain of steps. Doing each step for several vectors keeps
//! the processor from waiting for the step before.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::array::from_fn;
use std::ops::{Add, Div, Mul, Sub};

use crate::product::Vector;

/// What the functions need beyond a [`Vector`]. Each method needs the instructions of the type.
pub(super) trait Floats: Vector<Real = f32> {
    unsafe fn divided(self, other: Self) -> Self;
    /// `then` in the lanes where `self` is less than `other`, and `otherwise` in the rest.
    unsafe fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self;
    /// The magnitude of `self` with the sign of `other`.
    unsafe fn with_sign_of(self, other: Self) -> Self;
    /// The float whose exponent field is the low bits of `self`.
    unsafe fn low_bits_as_exponent(self) -> Self;
}

impl Floats for [f32; 4] {
    #[inline(always)]
    unsafe fn divided(self, other: Self) -> Self {
        from_fn(|lane| self[lane] / other[lane])
    }

    #[inline(always)]
    unsafe fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
        from_fn(|lane| if self[lane] < other[lane] { then[lane] } else { otherwise[lane] })
    }

    #[inline(always)]
    unsafe fn with_sign_of(self, other: Self) -> Self {
        from_fn(|lane| self[lane].copysign(other[lane]))
    }

    #[inline(always)]
    unsafe fn low_bits_as_exponent(self) -> Self {
        from_fn(|lane| f32::from_bits(self[lane].to_bits() << 23))
    }
}

#[cfg(target_arch = "x86_64")]
impl Floats for __m256 {
    crate::product::methods! {
        divided(self, other: Self) = _mm256_div_ps(self, other);
        if_less(self, other: Self, then: Self, otherwise: Self) =
            _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps::<_CMP_LT_OQ>(self, other));
        with_sign_of(self, other: Self) = {
            let sign = Self::splat(-0.0);
            _mm256_or_ps(_mm256_andnot_ps(sign, self), _mm256_and_ps(sign, other))
        };
        low_bits_as_exponent(self) =
            _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self)));
    }
}

#[cfg(target_arch = "x86_64")]
impl Floats for __m512 {
    crate::product::methods! {
        divided(self, other: Self) = _mm512_div_ps(self, other);
        if_less(self, other: Self, then: Self, otherwise: Self) =
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(self, other), otherwise, then);
        with_sign_of(self, other: Self) = {
            let sign = _mm512_set1_epi32(i32::MIN);
            let magnitude = _mm512_andnot_si512(sign, _mm512_castps_si512(self));
            _mm512_castsi512_ps(_mm512_or_si512(magnitude, _mm512_and_si512(sign, _mm512_castps_si512(other))))
        };
        low_bits_as_exponent(self) =
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self)));
    }
}

/// `N` vectors. A value is proof that the processor has `V`, so its methods are safe.
#[derive(Clone, Copy)]
pub(super) struct Lanes<V, const N: usize>([V; N]);

/// Applies a method of the vectors to each of the `N`.
macro_rules! for_each_vector {
    ($this:ident.$method:ident($($argument:ident),*)) => {{
        let mut result = $this;
        for index in 0..N {
            // SAFETY: the processor has `V`, since a `Lanes` of it exists.
            result.0[index] = unsafe { $this.0[index].$method($($argument.0[index]),*) };
        }
        result
    }};
}

impl<V: Floats, const N: usize> Lanes<V, N> {
    pub const LEN: usize = N * V::LANES;

    /// # Safety
    /// The processor has `V`.
    #[inline(always)]
    pub unsafe fn load(values: &[f32]) -> Self {
        // SAFETY: the slice holds all the vectors, and the read needs no alignment.
        Self(unsafe { values[..Self::LEN].as_ptr().cast::<[V; N]>().read_unaligned() })
    }

    #[inline(always)]
    pub fn store(self, values: &mut [f32]) {
        // SAFETY: the slice holds all the vectors, and the write needs no alignment.
        unsafe { values[..Self::LEN].as_mut_ptr().cast::<[V; N]>().write_unaligned(self.0) }
    }

    /// `value` in every lane.
    #[inline(always)]
    pub fn all(self, value: f32) -> Self {
        // SAFETY: the processor has `V`, since `self` exists.
        Self([unsafe { V::splat(value) }; N])
    }

    #[inline(always)]
    pub fn vectors(self) -> [V; N] {
        self.0
    }

    /// `self + a * b`.
    #[inline(always)]
    pub fn add_product(self, a: Self, b: Self) -> Self {
        for_each_vector!(self.add_product(a, b))
    }

    /// The polynomial with these coefficients, the constant one first.
    #[inline(always)]
    pub fn polynomial<const TERMS: usize>(self, coefficients: [f32; TERMS]) -> Self {
        let mut sum = self.all(coefficients[TERMS - 1]);
        for index in (0..TERMS - 1).rev() {
            sum = self.all(coefficients[index]).add_product(sum, self);
        }
        sum
    }

    /// NaN stays.
    #[inline(always)]
    pub fn at_least(self, floor: f32) -> Self {
        let floor = self.all(floor);
        for_each_vector!(self.at_least(floor))
    }

    /// NaN stays.
    #[inline(always)]
    pub fn at_most(self, ceiling: f32) -> Self {
        let ceiling = self.all(ceiling);
        for_each_vector!(self.at_most(ceiling))
    }

    /// `then` where `self` is less than `limit`, and `otherwise` in the other lanes.
    #[inline(always)]
    pub fn if_less(self, limit: f32, then: Self, otherwise: Self) -> Self {
        let limit = self.all(limit);
        for_each_vector!(self.if_less(limit, then, otherwise))
    }

    #[inline(always)]
    pub fn with_sign_of(self, other: Self) -> Self {
        for_each_vector!(self.with_sign_of(other))
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        self.with_sign_of(self.all(1.0))
    }

    #[inline(always)]
    pub fn minus_abs(self) -> Self {
        self.with_sign_of(self.all(-1.0))
    }

    #[inline(always)]
    pub fn low_bits_as_exponent(self) -> Self {
        for_each_vector!(self.low_bits_as_exponent())
    }
}

macro_rules! operators {
    ($($trait:ident $name:ident $method:ident;)*) => {$(
        impl<V: Floats, const N: usize> $trait for Lanes<V, N> {
            type Output = Self;

            #[inline(always)]
            fn $name(self, other: Self) -> Self {
                for_each_vector!(self.$method(other))
            }
        }

        impl<V: Floats, const N: usize> $trait<f32> for Lanes<V, N> {
            type Output = Self;

            #[inline(always)]
            fn $name(self, other: f32) -> Self {
                self.$name(self.all(other))
            }
        }
    )*};
}

operators! {
    Add add plus;
    Sub sub minus;
    Mul mul times;
    Div div divided;
}
