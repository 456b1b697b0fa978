//! The functions of `f32`. Those of neural networks are computed in `f32`, and so is `log` where there is a
//! fused multiply-add. The rest are computed in `f64`.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E, SQRT_2};

use stream_executor_sdk::expr::Unary;

use super::double;
use super::lanes::{Floats, Lanes};
use super::log::log;
use crate::machine::Isa;
use crate::product::MAX_LANES;

/// The vectors that go through a function together.
const TOGETHER: usize = 4;
/// ln 2 in two parts, the first so short that its multiples are exact.
pub(super) const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];

/// Evaluates `$body`, compiled for `$isa`, with `$V` as its vector. The body may assume that the
/// processor has it.
macro_rules! with_floats {
    ($isa:expr, $V:ident => $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => with_floats!(@ std::arch::x86_64::__m512, $V, $body),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => with_floats!(@ std::arch::x86_64::__m256, $V, $body),
            Isa::Portable => with_floats!(@ [f32; 4], $V, $body),
        }
    };
    (@ $vector:ty, $V:ident, $body:expr) => {{
        type $V = $vector;
        <$V as crate::product::Vector>::enable(#[inline(always)] || $body)
    }};
}

/// Replaces each `$x` of `$values` with `$result`. A last vector that is not whole is filled with
/// `$padding`. This is a macro because a closure cannot take `Lanes` of two lengths.
macro_rules! replace_each {
    ($values:expr, $padding:expr, $x:ident => $result:expr) => {{
        let mut groups = $values.chunks_exact_mut(Lanes::<V, TOGETHER>::LEN);
        for group in &mut groups {
            let $x = Lanes::<V, TOGETHER>::load(group);
            $result.store(group);
        }
        for part in groups.into_remainder().chunks_mut(V::LANES) {
            let mut padded = [$padding; MAX_LANES];
            let is_whole = part.len() == V::LANES;
            if !is_whole {
                padded[..part.len()].copy_from_slice(part);
            }
            let vector = if is_whole { &mut *part } else { &mut padded[..] };
            let $x = Lanes::<V, 1>::load(vector);
            $result.store(vector);
            if !is_whole {
                part.copy_from_slice(&padded[..part.len()]);
            }
        }
    }};
}

/// Applies `operation` to each value, if it is one of these functions.
pub(crate) fn apply(isa: Isa, operation: Unary, values: &mut [f32]) -> bool {
    if operation == Unary::Log && isa.has_fma() {
        isa.vectorize(
            #[inline(always)]
            || {
                for value in values {
                    *value = log(*value);
                }
            },
        );
        return true;
    }
    // SAFETY: the processor has the vector of an `Isa`.
    let is_done = unsafe { with_floats!(isa, V => apply_in::<V>(operation, values)) };
    is_done || double::apply(isa, operation, values)
}

/// # Safety
/// The processor has `V`.
#[inline(always)]
unsafe fn apply_in<V: Floats>(operation: Unary, values: &mut [f32]) -> bool {
    // SAFETY: the processor has `V`.
    unsafe {
        match operation {
            Unary::Exp => replace_each!(values, 0.0, x => exp(x)),
            Unary::Tanh => replace_each!(values, 0.0, x => tanh(x)),
            Unary::Erf => replace_each!(values, 0.0, x => erf(x)),
            Unary::Sigmoid => replace_each!(values, 0.0, x => x.all(1.0) / one_plus_exp(x * -1.0)),
            Unary::Silu => replace_each!(values, 0.0, x => x / one_plus_exp(x * -1.0)),
            Unary::Gelu => replace_each!(values, 0.0, x => x * normal_cdf(x)),
            // (1 + tanh(u)) / 2 is the sigmoid of 2u.
            Unary::GeluTanh => replace_each!(values, 0.0, x => {
                x / one_plus_exp(x * (x * x).polynomial([1.0, 0.044715]) * (-SQRT_2 * FRAC_2_SQRT_PI))
            }),
            _ => return false,
        }
    }
    true
}

/// Replaces each value with `exp(value - shift)`, and gives their sum. No value is above `shift`.
pub(crate) fn exponentiate(isa: Isa, values: &mut [f32], shift: f32) -> f32 {
    /// A longer sum is added up in parts of this length, which keeps its rounding error small.
    const PART: usize = 512;
    // SAFETY: the processor has the vector of an `Isa`.
    let sum = |part| unsafe { with_floats!(isa, V => exponentiate_in::<V>(part, shift)) };
    values.chunks_mut(PART).map(sum).map(f64::from).sum::<f64>() as f32
}

/// # Safety
/// The processor has `V`.
#[inline(always)]
unsafe fn exponentiate_in<V: Floats>(values: &mut [f32], shift: f32) -> f32 {
    // SAFETY: the processor has `V`.
    unsafe {
        let mut sums = V::splat(0.0);
        replace_each!(values, f32::NEG_INFINITY, x => {
            let weights = exp_of_negative(x - shift);
            for vector in weights.vectors() {
                sums = sums.plus(vector);
            }
            weights
        });
        sums.total()
    }
}

/// The largest value that is not NaN.
pub(crate) fn largest(isa: Isa, values: &[f32]) -> f32 {
    // SAFETY: the processor has the vector of an `Isa`.
    unsafe { with_floats!(isa, V => largest_in::<V>(values)) }
}

/// # Safety
/// The processor has `V`.
#[inline(always)]
unsafe fn largest_in<V: Floats>(values: &[f32]) -> f32 {
    let larger = |best: f32, &value: &f32| if value > best { value } else { best };
    let vectors = values.chunks_exact(V::LANES);
    let rest = vectors.remainder().iter().fold(f32::NEG_INFINITY, larger);
    // SAFETY: the processor has `V`, and each chunk is one vector.
    unsafe {
        let mut best = V::splat(rest);
        for vector in vectors {
            best = best.at_least(V::load(vector.as_ptr()));
        }
        best.fold_lanes(|a, b| larger(a, &b))
    }
}

/// Taylor's series of `e^x`.
const SERIES: [f32; 8] =
    [1.0, 1.0, 0.5, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0];
/// The polynomial of degree 5 that is nearest to `e^x` within ±ln(2)/2: to 1e-7 of its value.
const SHORT_SERIES: [f32; 6] =
    [1.0, 0.999_999_7, 0.499_991_5, 0.166_676_37, 0.041_897_975, 0.008_290_307];

/// `e^x` as `series · 2^whole`.
struct Reduced<V, const N: usize> {
    series: Lanes<V, N>,
    /// A number whose low bits are the exponent field of `2^whole`.
    exponent: Lanes<V, N>,
}

#[inline(always)]
fn reduce<V: Floats, const N: usize, const TERMS: usize>(
    x: Lanes<V, N>,
    series: [f32; TERMS],
) -> Reduced<V, N> {
    // Adding this leaves a number's nearest integer, plus the exponent's bias, in the low bits.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;

    let exponent = x.polynomial([ROUNDER, LOG2_E]);
    let whole = exponent - ROUNDER;
    let rest = x.add_product(whole, x.all(-LN_2[0])).add_product(whole, x.all(-LN_2[1]));
    Reduced { series: rest.polynomial(series), exponent }
}

/// `e^x` for `x <= 0`.
#[inline(always)]
fn exp_of_negative<V: Floats, const N: usize>(x: Lanes<V, N>) -> Lanes<V, N> {
    // At this floor the exponent field is 0, and so is the result.
    let Reduced { series, exponent } = reduce(x.at_least(-88.0), SHORT_SERIES);
    series * exponent.low_bits_as_exponent()
}

/// `e^x`. A result too small to be a normal number is 0, because computing with subnormals is very
/// slow.
#[inline(always)]
fn exp<V: Floats, const N: usize>(x: Lanes<V, N>) -> Lanes<V, N> {
    const MIN_ARGUMENT: f32 = -87.3;
    const MAX_ARGUMENT: f32 = 89.0;
    let floored = x.if_less(MIN_ARGUMENT, x.all(-88.0), x);
    let Reduced { series, exponent } = reduce(floored.at_most(MAX_ARGUMENT), SERIES);
    // 2^128 is no `f32`, so a large result is computed as twice its half.
    let halvings = x.if_less(1.0, x.all(0.0), x.all(1.0));
    series * (exponent - halvings).low_bits_as_exponent() * (halvings + 1.0)
}

/// `1 + e^x`, the divisor of a sigmoid.
#[inline(always)]
fn one_plus_exp<V: Floats, const N: usize>(x: Lanes<V, N>) -> Lanes<V, N> {
    // At the ceiling the exponent field is that of infinity.
    let Reduced { series, exponent } = reduce(x.at_least(-80.0).at_most(88.8), SHORT_SERIES);
    x.all(1.0).add_product(series, exponent.low_bits_as_exponent())
}

#[inline(always)]
fn tanh<V: Floats, const N: usize>(x: Lanes<V, N>) -> Lanes<V, N> {
    let series = [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0, 62.0 / 2835.0, -1382.0 / 155_925.0];
    let near_zero = x * (x * x).polynomial(series);
    let small = exp_of_negative(x.minus_abs() * 2.0);
    let elsewhere = ((small - 1.0) / (small + 1.0)).with_sign_of(x);
    x.abs().if_less(0.35, near_zero, elsewhere)
}

/// `1 - erf(x)` for `x >= 0`, to 1.5e-7: formula 7.1.26 of Abramowitz and Stegun.
#[inline(always)]
fn erf_tail<V: Floats, const N: usize>(x: Lanes<V, N>) -> Lanes<V, N> {
    let t = x.all(1.0) / x.polynomial([1.0, 0.327_591_1]);
    let factor =
        t * t.polynomial([0.254_829_6, -0.284_496_72, 1.421_413_8, -1.453_152_1, 1.061_405_4]);
    factor * exp_of_negative(x * x.minus_abs())
}

#[inline(always)]
fn erf<V: Floats, const N: usize>(x: Lanes<V, N>) -> Lanes<V, N> {
    let series = [1.0, -1.0 / 3.0, 0.1, -1.0 / 42.0, 1.0 / 216.0, -1.0 / 1320.0, 1.0 / 9360.0];
    let near_zero = x * FRAC_2_SQRT_PI * (x * x).polynomial(series);
    x.abs().if_less(0.6, near_zero, (erf_tail(x.abs()) - 1.0).with_sign_of(x))
}

/// The share of a normal distribution that lies below `x`.
#[inline(always)]
fn normal_cdf<V: Floats, const N: usize>(x: Lanes<V, N>) -> Lanes<V, N> {
    let tail = erf_tail(x.abs() * FRAC_1_SQRT_2) * 0.5;
    x.if_less(0.0, tail, x.all(1.0) - tail)
}
