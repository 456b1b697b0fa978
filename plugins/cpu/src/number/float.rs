//! The operators of `f32` and `f64`.

use std::ops::{Div, Neg, Sub};

use stream_executor_sdk::DType;
use stream_executor_sdk::expr::{Binary, Unary};

use super::{Number, Real, each, each_with};
use crate::math;

macro_rules! real {
    ($type:ident, $dtype:ident, $exp:expr, $tanh:expr, $erf:expr, $normal_cdf:expr) => {
        impl Real for $type {}

        impl Number for $type {
            const DTYPE: DType = DType::$dtype;
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;
            const LOWEST: Self = Self::NEG_INFINITY;
            const HIGHEST: Self = Self::INFINITY;

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self + other
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self * other
            }


            casts!();

            // This is bit arithmetic because an `if` would become a masked store, which is very
            // slow on some processors.
            #[inline(always)]
            fn or_nan(self, other: Self) -> Self {
                Self::from_bits(self.to_bits() | if other.is_nan() { !0 } else { 0 })
            }

            #[inline(always)]
            fn unary<const FMA: bool>(operation: Unary, values: &mut [Self]) -> bool {
                use std::$type::consts::{FRAC_2_SQRT_PI, SQRT_2};
                // This is a macro because a closure around one of the long functions would not be
                // inlined.
                macro_rules! apply {
                    ($x:ident => $result:expr) => {
                        for value in values {
                            let $x = *value;
                            *value = $result;
                        }
                    };
                }
                match operation {
                    Unary::Negate => each(values, Self::neg),
                    Unary::Abs => each(values, Self::abs),
                    Unary::Sqrt => each(values, Self::sqrt),
                    Unary::Rsqrt => each(values, |x| 1.0 / x.sqrt()),
                    Unary::Log => each(values, Self::ln),
                    Unary::Sin => each(values, Self::sin),
                    Unary::Cos => each(values, Self::cos),
                    Unary::Log1p => each(values, Self::ln_1p),
                    Unary::Expm1 => each(values, Self::exp_m1),
                    Unary::Softplus => each(values, |x| x.larger(0.0) + (-x.abs()).exp().ln_1p()),
                    Unary::Tan => each(values, Self::tan),
                    Unary::Asin => each(values, Self::asin),
                    Unary::Acos => each(values, Self::acos),
                    Unary::Atan => each(values, Self::atan),
                    Unary::Sinh => each(values, Self::sinh),
                    Unary::Cosh => each(values, Self::cosh),
                    Unary::Asinh => each(values, libm::Libm::<Self>::asinh),
                    Unary::Acosh => each(values, libm::Libm::<Self>::acosh),
                    Unary::Atanh => each(values, libm::Libm::<Self>::atanh),
                    Unary::Sign => each(values, |x| if x == 0.0 { 0.0 } else { x.signum() }),
                    Unary::IsNan => each(values, |x| x.is_nan().into()),
                    Unary::IsInf => each(values, |x| x.is_infinite().into()),
                    Unary::Floor => each(values, Self::floor),
                    Unary::Ceil => each(values, Self::ceil),
                    Unary::Round => each(values, Self::round_ties_even),
                    Unary::Trunc => each(values, Self::trunc),
                    Unary::RoundF32 => each(values, |x| Self::from_f32(x.to_f32())),
                    Unary::RoundF16 => each(values, |x| half::f16::from_f32(x.to_f32()).into()),
                    Unary::RoundBf16 => each(values, |x| half::bf16::from_f32(x.to_f32()).into()),
                    Unary::Relu => each(values, |x| x.larger(0.0)),
                    Unary::Exp => apply!(x => $exp(x)),
                    Unary::Tanh => apply!(x => $tanh(x)),
                    Unary::Erf => apply!(x => $erf(x)),
                    Unary::Sigmoid => apply!(x => 1.0 / (1.0 + $exp(-x))),
                    Unary::Silu => apply!(x => x / (1.0 + $exp(-x))),
                    Unary::Gelu => apply!(x => x * $normal_cdf(x)),
                    // (1 + tanh(u)) / 2 is the sigmoid of 2u.
                    Unary::GeluTanh => {
                        apply!(x => x / (1.0 + $exp(-SQRT_2 * FRAC_2_SQRT_PI * (x + 0.044715 * x * x * x))))
                    }
                    _ => return false,
                }
                true
            }

            #[inline(always)]
            fn arithmetic(operation: Binary, left: &mut [Self], right: &[Self]) -> bool {
                match operation {
                    Binary::Subtract => each_with(left, right, Self::sub),
                    Binary::Divide => each_with(left, right, Self::div),
                    Binary::Pow => each_with(left, right, Self::powf),
                    Binary::Div => each_with(left, right, |a, b| (a / b).trunc()),
                    Binary::Rem => each_with(left, right, |a, b| a % b),
                    Binary::Mod => each_with(left, right, |a, b| match a % b {
                        0.0 => Self::ZERO.copysign(b),
                        rest if (rest < 0.0) != (b < 0.0) => rest + b,
                        rest => rest,
                    }),
                    _ => return false,
                }
                true
            }
        }
    };
}

fn normal_cdf(x: f64) -> f64 {
    0.5 * libm::erfc(-x * std::f64::consts::FRAC_1_SQRT_2)
}

real!(f32, F32, math::exp::<FMA>, math::tanh::<FMA>, math::erf::<FMA>, math::normal_cdf::<FMA>);
real!(f64, F64, f64::exp, f64::tanh, libm::erf, normal_cdf);
