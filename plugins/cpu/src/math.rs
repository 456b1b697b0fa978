//! `f32` functions without branches or calls, so that loops over them vectorize.
//!
//! `FMA` says that the caller is compiled for a fused multiply-add, which is otherwise a slow call.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

#[inline(always)]
fn mul_add<const FMA: bool>(a: f32, b: f32, c: f32) -> f32 {
    if FMA { a.mul_add(b, c) } else { a * b + c }
}

/// The polynomial with these coefficients, the constant one first.
///
/// Estrin's scheme pairs the terms. Horner's is one long chain, on which the processor would wait.
#[inline(always)]
fn polynomial<const FMA: bool, const N: usize>(x: f32, mut terms: [f32; N]) -> f32 {
    const { assert!(N <= 8) };
    for (span, power) in [(1, x), (2, x * x), (4, (x * x) * (x * x))] {
        let mut index = 0;
        while index + span < N {
            terms[index] = mul_add::<FMA>(terms[index + span], power, terms[index]);
            index += 2 * span;
        }
    }
    terms[0]
}

/// `e^x`. A result too small to be a normal number is 0, because computing with subnormals is very
/// slow.
#[inline(always)]
pub(crate) fn exp<const FMA: bool>(x: f32) -> f32 {
    // Adding this leaves a number's nearest integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    // ln 2 in two parts, the first so short that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const MIN_ARGUMENT: f32 = -87.3;

    let clamped = x.clamp(MIN_ARGUMENT, 89.0);
    let shifted = mul_add::<FMA>(clamped, LOG2_E, ROUNDER);
    let whole = shifted - ROUNDER;
    let rest = mul_add::<FMA>(whole, -LN_2[1], mul_add::<FMA>(whole, -LN_2[0], clamped));
    let series = polynomial::<FMA, _>(
        rest,
        [1.0, 1.0, 0.5, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0],
    );
    // Two factors, since 2^128 is no `f32` while a result just below it is.
    let exponent = shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
    let power = |exponent: i32| f32::from_bits((exponent.wrapping_add(127) as u32) << 23);
    let result = series * power(exponent >> 1) * power(exponent - (exponent >> 1));
    if x < MIN_ARGUMENT { 0.0 } else { result }
}

#[inline(always)]
pub(crate) fn tanh<const FMA: bool>(x: f32) -> f32 {
    let series = [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0, 62.0 / 2835.0, -1382.0 / 155_925.0];
    let near_zero = x * polynomial::<FMA, _>(x * x, series);
    let elsewhere = (1.0 - 2.0 / (exp::<FMA>(2.0 * x.abs()) + 1.0)).copysign(x);
    if x.abs() < 0.35 { near_zero } else { elsewhere }
}

/// `1 - erf(x)` for `x >= 0`, to 1.5e-7: formula 7.1.26 of Abramowitz and Stegun.
#[inline(always)]
fn erf_tail<const FMA: bool>(x: f32) -> f32 {
    let t = 1.0 / mul_add::<FMA>(0.327_591_1, x, 1.0);
    t * polynomial::<FMA, _>(
        t,
        [0.254_829_6, -0.284_496_72, 1.421_413_8, -1.453_152_1, 1.061_405_4],
    ) * exp::<FMA>(-x * x)
}

#[inline(always)]
pub(crate) fn erf<const FMA: bool>(x: f32) -> f32 {
    let series = [1.0, -1.0 / 3.0, 0.1, -1.0 / 42.0, 1.0 / 216.0, -1.0 / 1320.0, 1.0 / 9360.0];
    let near_zero = FRAC_2_SQRT_PI * x * polynomial::<FMA, _>(x * x, series);
    if x.abs() < 0.6 { near_zero } else { (1.0 - erf_tail::<FMA>(x.abs())).copysign(x) }
}

/// The share of a normal distribution that lies below `x`.
#[inline(always)]
pub(crate) fn normal_cdf<const FMA: bool>(x: f32) -> f32 {
    let tail = 0.5 * erf_tail::<FMA>(x.abs() * FRAC_1_SQRT_2);
    if x < 0.0 { tail } else { 1.0 - tail }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_function_is_within_a_few_units_of_the_last_place() {
        type Pair = (fn(f32) -> f32, fn(f64) -> f64);
        let pairs: [Pair; 6] = [
            (exp::<false>, f64::exp),
            (exp::<true>, f64::exp),
            (tanh::<false>, f64::tanh),
            (tanh::<true>, f64::tanh),
            (erf::<false>, libm::erf),
            (erf::<true>, libm::erf),
        ];
        let tiny = (1..30).map(|power| 0.3f32.powi(power));
        for x in (-87_000..88_700).map(|step| step as f32 / 1000.0).chain(tiny) {
            for (index, (ours, exact)) in pairs.iter().enumerate() {
                let got = f64::from(ours(x));
                let want = exact(x.into());
                assert!(
                    (got - want).abs() <= 8e-7 * want.abs(),
                    "function {index} at {x}: {got}, {want}"
                );
            }
        }
    }

    #[test]
    fn infinities_and_nan_pass_through() {
        pass_through::<false>();
        pass_through::<true>();
    }

    fn pass_through<const FMA: bool>() {
        let [exp, tanh, erf, normal_cdf] = [exp::<FMA>, tanh::<FMA>, erf::<FMA>, normal_cdf::<FMA>];
        let infinity = f32::INFINITY;
        assert_eq!([exp(-infinity), exp(infinity), exp(88.8)], [0.0, infinity, infinity]);
        assert_eq!([tanh(-infinity), erf(infinity), normal_cdf(-infinity)], [-1.0, 1.0, 0.0]);
        assert!([exp, tanh, erf, normal_cdf].iter().all(|function| function(f32::NAN).is_nan()));
    }
}
