//! Functions that are computed in `f64`, in loops that the compiler vectorizes.
//!
//! They serve `f32` too, with shorter series. Its results are then nearly always the nearest `f32`.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_2_SQRT_PI, LOG2_E, SQRT_2};
use std::marker::PhantomData;

use stream_executor_sdk::expr::Unary;

use crate::machine::Isa;
use crate::number::Real;

/// Adding this leaves a number's nearest integer in the low bits.
const ROUNDER: f64 = 6_755_399_441_055_744.0;
/// Each of these constants is a sum of parts. All but the last are so short that their multiples
/// are exact.
const LN_2: [f64; 2] = [0.693_147_180_369_123_8, 1.908_214_929_270_587_7e-10];
const HALF_PI: [f64; 3] =
    [1.570_796_326_734_125_6, 6.077_100_506_303_966e-11, 2.022_266_248_795_950_6e-21];
/// Past this angle the multiples of [`HALF_PI`] are no longer exact.
const MAX_ANGLE: f64 = 1e6;
const MANTISSA_BITS: u32 = 52;
const BIAS: u64 = 1023;

/// Applies `operation` to each value, if it is one of these functions.
pub(crate) fn apply<T: Real>(isa: Isa, operation: Unary, values: &mut [T]) -> bool {
    if !isa.has_fma() {
        return Functions::<T, false>::apply(operation, values);
    }
    isa.vectorize(
        #[inline(always)]
        || Functions::<T, true>::apply(operation, values),
    )
}

/// Raises each base to its exponent.
pub(crate) fn pow<T: Real>(isa: Isa, bases: &mut [T], exponents: &[T]) {
    if !isa.has_fma() {
        return Functions::<T, false>::pow(bases, exponents);
    }
    isa.vectorize(
        #[inline(always)]
        || Functions::<T, true>::pow(bases, exponents),
    );
}

/// The coefficients `sign^i / (first + step·i)!`.
const fn over_factorials(first: usize, step: usize, sign: f64) -> [f64; 16] {
    let mut coefficients = [0.0; 16];
    let mut factorial = 1.0;
    let mut factor = 0;
    let mut index = 0;
    while index < coefficients.len() {
        while factor < first + step * index {
            factor += 1;
            factorial *= factor as f64;
        }
        coefficients[index] = if index % 2 == 1 { sign } else { 1.0 } / factorial;
        index += 1;
    }
    coefficients
}

/// The functions, as accurate as a result of `T` needs. `FMA` says that the caller is compiled for a
/// fused multiply-add, which is otherwise a slow call.
struct Functions<T, const FMA: bool>(PhantomData<T>);

impl<T: Real, const FMA: bool> Functions<T, FMA> {
    const IS_SINGLE: bool = size_of::<T>() == 4;

    #[inline(always)]
    fn apply(operation: Unary, values: &mut [T]) -> bool {
        // This is a macro because a closure around one of the long functions would not be inlined.
        macro_rules! apply {
            ($x:ident => $result:expr) => {
                for value in &mut *values {
                    let $x = value.to_f64();
                    *value = T::from_f64($result);
                }
            };
        }
        // The slice decides only how fast a result comes, and never what it is.
        macro_rules! of_angle {
            ($x:ident => $of_large:expr, [$sin:pat, $cos:pat] => $result:expr) => {
                if values.iter().fold(false, |any, x| any | (x.to_f64().abs() > MAX_ANGLE)) {
                    apply!($x => {
                        let [$sin, $cos] = Self::sin_and_cos($x);
                        if $x.abs() > MAX_ANGLE { $of_large } else { $result }
                    })
                } else {
                    apply!($x => {
                        let [$sin, $cos] = Self::sin_and_cos($x);
                        $result
                    })
                }
            };
        }
        match operation {
            Unary::Exp => apply!(x => Self::exp(x)),
            Unary::Expm1 => apply!(x => Self::expm1(x)),
            Unary::Log => apply!(x => Self::log(x)),
            Unary::Log1p => apply!(x => Self::log1p(x)),
            Unary::Softplus => apply!(x => x.max(0.0) + Self::log1p(Self::exp(-x.abs()))),
            Unary::Tanh => apply!(x => Self::tanh(x)),
            Unary::Sigmoid => apply!(x => 1.0 / (1.0 + Self::exp(-x))),
            Unary::Silu => apply!(x => x / (1.0 + Self::exp(-x))),
            // (1 + tanh(u)) / 2 is the sigmoid of 2u.
            Unary::GeluTanh => {
                apply!(x => x / (1.0 + Self::exp(-SQRT_2 * FRAC_2_SQRT_PI * (x + 0.044715 * x * x * x))));
            }
            Unary::Erf => apply!(x => libm::erf(x)),
            Unary::Gelu => apply!(x => x * 0.5 * libm::erfc(-x * FRAC_1_SQRT_2)),
            Unary::Sin => of_angle!(x => x.sin(), [sin, _] => sin),
            Unary::Cos => of_angle!(x => x.cos(), [_, cos] => cos),
            Unary::Tan => of_angle!(x => x.tan(), [sin, cos] => sin / cos),
            _ => return false,
        }
        true
    }

    #[inline(always)]
    fn pow(bases: &mut [T], exponents: &[T]) {
        // `exp(b·log(a))` magnifies the error of the logarithm, so it is accurate enough only for `f32`.
        let is_ordinary =
            |a: f64, b: f64| Self::IS_SINGLE & (a > 0.0) & a.is_finite() & b.is_finite();
        macro_rules! all {
            ($a:pat, $b:pat => $holds:expr) => {
                bases.iter().zip(exponents).fold(true, |all, (base, exponent)| {
                    let $a = base.to_f64();
                    let $b = exponent.to_f64();
                    all & $holds
                })
            };
        }
        macro_rules! apply {
            ($a:ident, $b:pat => $result:expr) => {
                for (base, exponent) in bases.iter_mut().zip(exponents) {
                    let $a = base.to_f64();
                    let $b = exponent.to_f64();
                    *base = T::from_f64($result);
                }
            };
        }
        // The first three loops are the last one, for slices that take only one of its branches.
        if all!(_, b => b == 2.0) {
            apply!(a, _ => a * a);
        } else if all!(_, b => b == 3.0) {
            apply!(a, _ => a * a * a);
        } else if all!(a, b => is_ordinary(a, b) & (b != 2.0) & (b != 3.0)) {
            apply!(a, b => Self::exp(b * Self::log(a)));
        } else {
            apply!(a, b => match b {
                2.0 => a * a,
                3.0 => a * a * a,
                _ if is_ordinary(a, b) => Self::exp(b * Self::log(a)),
                _ => a.powf(b),
            });
        }
    }

    #[inline(always)]
    fn mul_add(a: f64, b: f64, c: f64) -> f64 {
        if FMA { a.mul_add(b, c) } else { a * b + c }
    }

    /// The polynomial with the first of these coefficients: as many as `terms` says for `f32`, and
    /// for `f64`. The even and the odd terms make two chains, which the processor overlaps.
    #[inline(always)]
    fn polynomial(x: f64, coefficients: &[f64; 16], terms: [usize; 2]) -> f64 {
        let count = terms[usize::from(!Self::IS_SINGLE)];
        let mut chains = [0.0; 2];
        for index in (0..count).rev() {
            let chain = &mut chains[index % 2];
            *chain = if index + 2 >= count {
                coefficients[index]
            } else {
                Self::mul_add(*chain, x * x, coefficients[index])
            };
        }
        Self::mul_add(chains[1], x, chains[0])
    }

    /// `e^x` as `(1 + series) · factors[0] · factors[1]`. Two powers of 2 reach the subnormal
    /// results and the largest ones, which one would not.
    #[inline(always)]
    fn reduce(x: f64) -> (f64, [f64; 2]) {
        let x = x.clamp(-746.0, 710.0);
        let shifted = Self::mul_add(x, LOG2_E, ROUNDER);
        let whole = shifted - ROUNDER;
        let rest = Self::mul_add(whole, -LN_2[1], Self::mul_add(whole, -LN_2[0], x));
        let series = Self::polynomial(rest, const { &over_factorials(2, 1, 1.0) }, [8, 12]);
        let both = shifted.to_bits().wrapping_sub(ROUNDER.to_bits() - 2 * BIAS);
        let power = |field: u64| f64::from_bits(field << MANTISSA_BITS);
        (Self::mul_add(rest * rest, series, rest), [power(both / 2), power(both - both / 2)])
    }

    #[inline(always)]
    fn exp(x: f64) -> f64 {
        let (series, [first, second]) = Self::reduce(x);
        (1.0 + series) * first * second
    }

    #[inline(always)]
    fn expm1(x: f64) -> f64 {
        let (series, [first, second]) = Self::reduce(x);
        let power = first * second;
        let result = if x > 700.0 {
            (1.0 + series) * first * second
        } else {
            Self::mul_add(series, power, power - 1.0)
        };
        result.copysign(x)
    }

    #[inline(always)]
    fn tanh(x: f64) -> f64 {
        let less_one = Self::expm1(-2.0 * x.abs());
        (less_one / (less_one + 2.0)).copysign(x)
    }

    #[inline(always)]
    fn log(x: f64) -> f64 {
        const SERIES: [f64; 16] = {
            let mut coefficients = [0.0; 16];
            let mut index = 0;
            while index < coefficients.len() {
                coefficients[index] = 2.0 / (2 * index + 3) as f64;
                index += 1;
            }
            coefficients
        };
        let is_subnormal = !Self::IS_SINGLE && x < f64::MIN_POSITIVE;
        let normal = if is_subnormal { x * (1_u64 << 60) as f64 } else { x };
        // x = (1 + f)·2^exponent, with 1 + f between √½ and √2.
        let bits = normal.to_bits().wrapping_add(1.0_f64.to_bits() - FRAC_1_SQRT_2.to_bits());
        let field = f64::from_bits(ROUNDER.to_bits() + (bits >> MANTISSA_BITS)) - ROUNDER;
        let exponent = field - BIAS as f64 - if is_subnormal { 60.0 } else { 0.0 };
        let f = f64::from_bits(bits % (1 << MANTISSA_BITS) + FRAC_1_SQRT_2.to_bits()) - 1.0;
        // log(1 + f) = 2s + 2s³/3 + 2s⁵/5 + .., and 2s = f − s·f.
        let s = f / (2.0 + f);
        let rest = s * s * Self::polynomial(s * s, &SERIES, [7, 10]);
        let small = Self::mul_add(exponent, LN_2[1], s * (rest - f));
        let result = Self::mul_add(exponent, LN_2[0], f + small);
        let special = if x == 0.0 {
            f64::NEG_INFINITY
        } else if x < 0.0 {
            f64::NAN
        } else {
            x
        };
        if x > 0.0 && x < f64::INFINITY { result } else { special }
    }

    #[inline(always)]
    fn log1p(x: f64) -> f64 {
        let sum = 1.0 + x;
        // What the sum has rounded off changes the logarithm by that share of the sum.
        let lost = (x - (sum - 1.0)) / sum;
        (Self::log(sum) + if lost.is_finite() { lost } else { 0.0 }).copysign(x)
    }

    /// For angles up to [`MAX_ANGLE`].
    #[inline(always)]
    fn sin_and_cos(x: f64) -> [f64; 2] {
        let shifted = Self::mul_add(x, FRAC_2_PI, ROUNDER);
        let quarters = shifted - ROUNDER;
        let mut rest = x;
        for part in HALF_PI {
            rest = Self::mul_add(quarters, -part, rest);
        }
        let sin =
            rest * Self::polynomial(rest * rest, const { &over_factorials(1, 2, -1.0) }, [6, 9]);
        let cos = Self::polynomial(rest * rest, const { &over_factorials(0, 2, -1.0) }, [6, 9]);
        // The sine of `rest` after this many quarter turns.
        let turned = |quarters: u64| {
            let magnitude = if quarters.is_multiple_of(2) { sin } else { cos };
            f64::from_bits(magnitude.to_bits() ^ (quarters & 2) << 62)
        };
        [turned(shifted.to_bits()), turned(shifted.to_bits().wrapping_add(1))]
    }
}
