//! The operators of `i64` and `u64`. All of them wrap, and none panics.

use stream_executor_sdk::DType;
use stream_executor_sdk::expr::{Binary, Unary};

use super::{Number, each, each_with};
use crate::machine::Isa;

/// Output number `counter` of the SplitMix64 generator that starts from `state`.
#[inline(always)]
fn split_mix(state: u64, counter: u64) -> u64 {
    const INCREMENT: u64 = 0x9e37_79b9_7f4a_7c15;
    let mut bits = counter.wrapping_add(1).wrapping_mul(INCREMENT).wrapping_add(state);
    for (shift, factor) in [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1)] {
        bits = (bits ^ bits >> shift).wrapping_mul(factor);
    }
    bits
}

fn power<T: Number>(mut base: T, exponent: T) -> T {
    if exponent < T::ZERO {
        // The result is a fraction, which is truncated, unless the base is 0, 1 or -1.
        let is_odd = exponent.to_u64() % 2 == 1;
        return T::from_f64(base.to_f64().powi(if is_odd { -1 } else { -2 }));
    }
    let mut result = T::ONE;
    let mut bits = exponent.to_u64();
    while bits > 0 {
        if bits % 2 == 1 {
            result = result.times(base);
        }
        base = base.times(base);
        bits /= 2;
    }
    result
}

macro_rules! integer {
    ($type:ident, $dtype:ident) => {
        impl Number for $type {
            const DTYPE: DType = DType::$dtype;
            const ZERO: Self = 0;
            const ONE: Self = 1;
            const LOWEST: Self = Self::MIN;
            const HIGHEST: Self = Self::MAX;
            casts!();
            casts!(from; to to_i16: i16, to_i8: i8, to_u16: u16, to_u8: u8);

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }

            #[inline(always)]
            fn or_nan(self, _: Self) -> Self {
                self
            }

            #[inline(always)]
            fn unary(_: Isa, operation: Unary, values: &mut [Self]) -> bool {
                match operation {
                    Unary::Abs => each(values, |x| x.abs_diff(0) as Self),
                    Unary::Negate => each(values, Self::wrapping_neg),
                    Unary::Sign => each(values, |x| x.cmp(&0) as i8 as Self),
                    Unary::BitNot => each(values, |x| !x),
                    _ => return false,
                }
                true
            }

            #[inline(always)]
            fn arithmetic(_: Isa, operation: Binary, left: &mut [Self], right: &[Self]) -> bool {
                let shift = |amount: Self| amount.to_u64().min(64) as u32;
                let rem = |a: Self, b: Self| a.checked_rem(b).unwrap_or(0);
                match operation {
                    Binary::Subtract => each_with(left, right, Self::wrapping_sub),
                    Binary::Div => each_with(left, right, |a, b| match b {
                        0 => Self::from_f64(a.to_f64() / 0.0),
                        _ => a.wrapping_div(b),
                    }),
                    Binary::Rem => each_with(left, right, rem),
                    Binary::Mod => each_with(left, right, |a, b| match rem(a, b) {
                        rest if rest != 0 && (rest > 0) != (b > 0) => rest + b,
                        rest => rest,
                    }),
                    Binary::Pow => each_with(left, right, power),
                    Binary::BitAnd => each_with(left, right, |a, b| a & b),
                    Binary::BitOr => each_with(left, right, |a, b| a | b),
                    Binary::BitXor => each_with(left, right, |a, b| a ^ b),
                    Binary::ShiftLeft => each_with(left, right, |a, b| a.unbounded_shl(shift(b))),
                    Binary::ShiftRight => each_with(left, right, |a, b| a.unbounded_shr(shift(b))),
                    Binary::RandomBits => each_with(left, right, |seed, counter| {
                        Self::from_u64(split_mix(split_mix(0, seed.to_u64()), counter.to_u64()))
                    }),
                    _ => return false,
                }
                true
            }
        }
    };
}

integer!(i64, I64);
integer!(u64, U64);
