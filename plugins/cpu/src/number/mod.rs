//! The types that arithmetic is done in, and the element-wise operations on each.
//!
//! A function here that takes no [`Isa`] is inlined into its caller, which calls
//! [`Isa::vectorize`].

// A macro is visible only below its definition, so this comes before the `mod` lines.
macro_rules! casts {
    (from $($from:ident: $source:ty),*; to $($to:ident: $target:ty),*) => {
        $(#[inline(always)] fn $from(value: $source) -> Self { value as Self })*
        $(#[inline(always)] fn $to(self) -> $target { self as $target })*
    };
    () => {
        casts!(
            from from_f32: f32, from_f64: f64, from_i64: i64, from_u64: u64;
            to to_f32: f32, to_f64: f64, to_i64: i64, to_i32: i32, to_u64: u64, to_u32: u32
        );
    };
}

mod float;
mod integer;
mod sums;

use std::hint::black_box;
use std::iter::Sum;
use std::ops::{Add, Div, Mul, Neg, Sub};

use bytemuck::Pod;
use stream_executor_sdk::expr::{Binary, Unary};
use stream_executor_sdk::{DType, Error, Result};
pub(crate) use sums::{PRODUCT_PERIOD, PlainTotals, ProductTotals, move_to_totals, sum_of};

use crate::machine::Isa;

/// Which [`Number`] the elements of a type are computed in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arithmetic {
    F32,
    F64,
    I64,
    U64,
}

impl Arithmetic {
    /// Refuses a type that this plugin does not know. A complex type is computed part by part.
    ///
    /// [`Line`](crate::view::Line) has to read and write each real type that is accepted here.
    pub fn of(dtype: DType) -> Result<Self> {
        match dtype {
            DType::F16 | DType::Bf16 | DType::F32 | DType::C64 => Ok(Self::F32),
            DType::F64 | DType::C128 => Ok(Self::F64),
            DType::I8 | DType::I16 | DType::I32 | DType::I64 => Ok(Self::I64),
            DType::Bool | DType::U8 | DType::U16 | DType::U32 => Ok(Self::I64),
            DType::U64 => Ok(Self::U64),
            other => Err(Error::Unsupported(format!("the CPU plugin lacks the type {other}"))),
        }
    }
}

/// The refusal of a type that the plugin knows, by an op that has no kernel for it.
pub(crate) fn unsupported_type(dtype: DType) -> Error {
    Error::Unsupported(format!("the CPU plugin cannot compute this op in {dtype}"))
}

/// `f32`, `f64`, `i64` or `u64`. Conversions are Rust's `as`, which is what the program format asks for.
pub(crate) trait Number: Pod + Default + PartialOrd + Send + Sync {
    const DTYPE: DType;
    const ZERO: Self;
    const ONE: Self;
    const LOWEST: Self;
    const HIGHEST: Self;

    fn from_f32(value: f32) -> Self;
    fn from_f64(value: f64) -> Self;
    fn from_i64(value: i64) -> Self;
    fn from_u64(value: u64) -> Self;
    fn to_f32(self) -> f32;
    fn to_f64(self) -> f64;
    fn to_i64(self) -> i64;
    fn to_i32(self) -> i32;
    fn to_i16(self) -> i16;
    fn to_i8(self) -> i8;
    fn to_u64(self) -> u64;
    fn to_u32(self) -> u32;
    fn to_u16(self) -> u16;
    fn to_u8(self) -> u8;

    /// The sum, which wraps for integers.
    fn plus(self, other: Self) -> Self;
    /// The product, which wraps for integers.
    fn times(self, other: Self) -> Self;

    /// Whether it is NaN.
    #[inline(always)]
    fn is_unordered(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    /// The body of [`unary`].
    fn unary(isa: Isa, operation: Unary, values: &mut [Self]) -> bool;
    /// The part of [`binary`] that differs between the types.
    fn arithmetic(isa: Isa, operation: Binary, left: &mut [Self], right: &[Self]) -> bool;

    /// `self`, or NaN if `other` is.
    fn or_nan(self, other: Self) -> Self;

    /// The larger, or NaN if either is.
    #[inline(always)]
    fn larger(self, other: Self) -> Self {
        if self > other { self } else { other }.or_nan(self)
    }

    #[inline(always)]
    fn smaller(self, other: Self) -> Self {
        if self < other { self } else { other }.or_nan(self)
    }
}

/// `f32` or `f64`.
pub(crate) trait Real:
    Number
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
    + Sum
{
    /// A power of two that makes the sum of the squares of any values finite.
    const DOWNSCALE: f64;
    /// The least positive number that is not subnormal.
    const MIN_NORMAL: f64;

    /// The largest value that is not NaN.
    fn largest(isa: Isa, values: &[Self]) -> Self;
    /// Replaces each value with `exp(value - shift)`, and gives their sum. None is above `shift`.
    fn exponentiate(isa: Isa, values: &mut [Self], shift: Self) -> Self;
}

#[inline(always)]
pub(crate) fn each<T: Copy>(values: &mut [T], function: impl Fn(T) -> T) {
    for value in values {
        *value = function(*value);
    }
}

#[inline(always)]
pub(crate) fn each_with<T: Copy>(left: &mut [T], right: &[T], function: impl Fn(T, T) -> T) {
    for (left, &right) in left.iter_mut().zip(right) {
        *left = function(*left, right);
    }
}

/// Combines `term` of every value, in an order that vectorizes.
#[inline(always)]
pub(crate) fn fold<T: Copy>(
    values: &[T],
    start: T,
    term: impl Fn(T) -> T,
    combine: impl Fn(T, T) -> T,
) -> T {
    const LANES: usize = 32;
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut total = start;
    for block in chunks.chunks(64) {
        let mut lanes = [start; LANES];
        for chunk in block {
            for lane in 0..LANES {
                lanes[lane] = combine(lanes[lane], term(chunk[lane]));
            }
        }
        for width in [16, 8, 4, 2, 1] {
            // If the compiler could see through to the narrow steps, it would make the wide steps
            // as narrow.
            if width >= 4 {
                black_box(&mut lanes);
            }
            for lane in 0..width {
                lanes[lane] = combine(lanes[lane], lanes[lane + width]);
            }
        }
        total = combine(total, lanes[0]);
    }
    for &value in rest {
        total = combine(total, term(value));
    }
    total
}

/// Refuses an operator that [`unary`] lacks for `T`. Every plan that applies one asks this first.
pub(crate) fn require_unary<T: Number>(operation: Unary) -> Result<()> {
    if unary::<T>(Isa::Portable, operation, &mut []) {
        return Ok(());
    }
    Err(unsupported_operator(operation.name(), T::DTYPE))
}

/// Refuses an operator that [`binary`] lacks for `T`. Every plan that applies one asks this first.
pub(crate) fn require_binary<T: Number>(operation: Binary) -> Result<()> {
    if binary::<T>(Isa::Portable, operation, &mut [], &[]) {
        return Ok(());
    }
    Err(unsupported_operator(operation.name(), T::DTYPE))
}

fn unsupported_operator(name: &str, dtype: DType) -> Error {
    Error::Unsupported(format!("the CPU plugin lacks the operator `{name}` for {dtype}"))
}

/// Applies `operation` to each value. Gives false, and changes nothing, if `T` lacks it.
#[inline(never)]
pub(crate) fn unary<T: Number>(isa: Isa, operation: Unary, values: &mut [T]) -> bool {
    isa.vectorize(
        #[inline(always)]
        || T::unary(isa, operation, values),
    )
}

/// Applies `operation` to each pair, into `left`. Gives false, and changes nothing, if `T` lacks
/// it.
#[inline(never)]
pub(crate) fn binary<T: Number>(isa: Isa, operation: Binary, left: &mut [T], right: &[T]) -> bool {
    isa.vectorize(
        #[inline(always)]
        || apply_binary(isa, operation, left, right),
    )
}

#[inline(always)]
fn apply_binary<T: Number>(isa: Isa, operation: Binary, left: &mut [T], right: &[T]) -> bool {
    let truth = |holds: bool| if holds { T::ONE } else { T::ZERO };
    match operation {
        Binary::Less => each_with(left, right, |a, b| truth(a < b)),
        Binary::LessEqual => each_with(left, right, |a, b| truth(a <= b)),
        Binary::Greater => each_with(left, right, |a, b| truth(a > b)),
        Binary::GreaterEqual => each_with(left, right, |a, b| truth(a >= b)),
        Binary::Equal => each_with(left, right, |a, b| truth(a == b)),
        Binary::NotEqual => each_with(left, right, |a, b| truth(a != b)),
        Binary::Add => each_with(left, right, T::plus),
        Binary::Multiply => each_with(left, right, T::times),
        Binary::Min => each_with(left, right, T::smaller),
        Binary::Max => each_with(left, right, T::larger),
        other => return T::arithmetic(isa, other, left, right),
    }
    true
}

/// Like [`binary`] with one number on the right, for the commonest operators alone.
#[inline(always)]
pub(crate) fn binary_with_number<T: Number>(operation: Binary, left: &mut [T], right: T) -> bool {
    match operation {
        Binary::Add => each(left, |a| a.plus(right)),
        Binary::Multiply => each(left, |a| a.times(right)),
        Binary::Min => each(left, |a| a.smaller(right)),
        Binary::Max => each(left, |a| a.larger(right)),
        Binary::Pow if right == T::from_i64(2) => each(left, |a| a.times(a)),
        _ => return false,
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_float_saturates_in_a_narrow_integer() {
        for x in [f32::NAN, f32::INFINITY, -1e9, 65535.5, 255.9, 127.5, -0.9, -128.7, -32769.0] {
            let expected = (x as i16, x as i8, x as u16, x as u8);
            assert_eq!((x.to_i16(), x.to_i8(), x.to_u16(), x.to_u8()), expected);
            let x = f64::from(x);
            assert_eq!((x.to_i16(), x.to_i8(), x.to_u16(), x.to_u8()), expected);
        }
    }

    #[test]
    fn an_operator_that_integers_lack_is_refused_and_is_not_taken_for_another() {
        assert!(matches!(require_unary::<i64>(Unary::Exp), Err(Error::Unsupported(_))));
        assert!(matches!(require_binary::<i64>(Binary::Divide), Err(Error::Unsupported(_))));
        let mut values = [3i64];
        unary(Isa::Portable, Unary::Exp, &mut values);
        binary(Isa::Portable, Binary::Divide, &mut values, &[2]);
        assert_eq!(values, [3]);
    }
}
