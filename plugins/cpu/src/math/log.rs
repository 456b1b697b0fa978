//! The logarithm of `f32`, for processors with a fused multiply-add.
//!
//! It carries the rounding errors of its largest terms along, so that nearly every result is the nearest
//! `f32`, at twice the lanes of `f64`. Models need that where they take the floor of a logarithm.

use std::f32::consts::FRAC_1_SQRT_2;

use super::single::LN_2;

const MANTISSA_BITS: u32 = 23;
const BIAS: i32 = 127;
/// A subnormal number is made normal by this power of 2.
const SUBNORMAL_SHIFT: i32 = 23;

/// The caller is compiled for a fused multiply-add, which is otherwise a slow call.
#[inline(always)]
pub(super) fn log(x: f32) -> f32 {
    let is_subnormal = x < f32::MIN_POSITIVE;
    let normal = if is_subnormal { x * (1 << SUBNORMAL_SHIFT) as f32 } else { x };
    // x = (1 + f)·2^exponent, with 1 + f between √½ and √2.
    let bits = normal.to_bits().wrapping_add(1.0_f32.to_bits() - FRAC_1_SQRT_2.to_bits());
    let bias = if is_subnormal { BIAS + SUBNORMAL_SHIFT } else { BIAS };
    let exponent = ((bits >> MANTISSA_BITS) as i32 - bias) as f32;
    let f = f32::from_bits(bits % (1 << MANTISSA_BITS) + FRAC_1_SQRT_2.to_bits()) - 1.0;

    // log(1 + f) = 2s + 2s³/3 + 2s⁵/5 + ..
    let s = f / (2.0 + f);
    let square = s * s;
    let mut series = 2.0_f32 / 11.0;
    for divisor in [9.0, 7.0, 5.0, 3.0] {
        series = series.mul_add(square, 2.0 / divisor);
    }
    // What the division leaves over changes the logarithm by remainder / (1 + s).
    let remainder = s.mul_add(-f, f - 2.0 * s);
    let small = (s * square).mul_add(series, remainder * (1.0 - s + square));

    let whole = exponent * LN_2[0];
    let large = whole + 2.0 * s;
    let rounded_off = (whole - large) + 2.0 * s;
    let result = large + (exponent.mul_add(LN_2[1], rounded_off) + small);

    let below_zero = if x == 0.0 { f32::NEG_INFINITY } else { f32::NAN };
    let finite = if x > 0.0 { result } else { below_zero };
    if x == f32::INFINITY { x } else { finite }
}
