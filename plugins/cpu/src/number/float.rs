//! The operators of `f32` and `f64`.

use std::ops::{Div, Neg, Sub};

use stream_executor_sdk::DType;
use stream_executor_sdk::expr::{Binary, Unary};

use super::{Number, Real, each, each_with, fold, sum_of};
use crate::machine::Isa;
use crate::math::{double, single};

/// These give what `as` does, which the compiler would not vectorize.
macro_rules! narrow_casts {
    ($($name:ident: $target:ty),*) => {$(
        #[inline(always)]
        fn $name(self) -> $target {
            let number = if self.is_nan() { 0.0 } else { self };
            let inside = number.clamp(<$target>::MIN.into(), <$target>::MAX.into());
            // SAFETY: the value is a number within the range of a narrower type.
            unsafe { inside.to_int_unchecked::<i32>() as $target }
        }
    )*};
}

macro_rules! real {
    ($type:ident, $dtype:ident, $transcendental:path) => {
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
            narrow_casts!(to_i16: i16, to_i8: i8, to_u16: u16, to_u8: u8);

            // This is bit arithmetic because an `if` would become a masked store, which is very
            // slow on some processors.
            #[inline(always)]
            fn or_nan(self, other: Self) -> Self {
                Self::from_bits(self.to_bits() | if other.is_nan() { !0 } else { 0 })
            }

            #[inline(always)]
            fn unary(isa: Isa, operation: Unary, values: &mut [Self]) -> bool {
                match operation {
                    Unary::Negate => each(values, Self::neg),
                    Unary::Abs => each(values, Self::abs),
                    Unary::Sqrt => each(values, Self::sqrt),
                    Unary::Rsqrt => each(values, |x| 1.0 / x.sqrt()),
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
                    _ => return $transcendental(isa, operation, values),
                }
                true
            }

            #[inline(always)]
            fn arithmetic(isa: Isa, operation: Binary, left: &mut [Self], right: &[Self]) -> bool {
                match operation {
                    Binary::Subtract => each_with(left, right, Self::sub),
                    Binary::Divide => each_with(left, right, Self::div),
                    Binary::Pow => double::pow(isa, left, right),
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

real!(f32, F32, single::apply);
real!(f64, F64, double::apply);

impl Real for f32 {
    const DOWNSCALE: f64 = f64::from_bits((1023 - 80) << 52);
    const MIN_NORMAL: f64 = Self::MIN_POSITIVE as f64;

    fn largest(isa: Isa, values: &[Self]) -> Self {
        single::largest(isa, values)
    }

    fn exponentiate(isa: Isa, values: &mut [Self], shift: Self) -> Self {
        single::exponentiate(isa, values, shift)
    }
}

impl Real for f64 {
    const DOWNSCALE: f64 = f64::from_bits((1023 - 600) << 52);
    const MIN_NORMAL: f64 = Self::MIN_POSITIVE;

    #[inline(always)]
    fn largest(_: Isa, values: &[Self]) -> Self {
        fold(values, Self::LOWEST, |x| x, Self::max)
    }

    #[inline(always)]
    fn exponentiate(isa: Isa, values: &mut [Self], shift: Self) -> Self {
        each(values, |x| x - shift);
        double::apply(isa, Unary::Exp, values);
        sum_of(values, |x| x)
    }
}
