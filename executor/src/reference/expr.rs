//! The expressions of `map`, and the activations of other ops.

use std::f64::consts::{PI, SQRT_2};

use half::{bf16, f16};
use stream_executor_sdk::expr::{Binary, Step, TypedExpr, TypedStep, Unary};
use stream_executor_sdk::ops::Activation;

use super::array::{Number, wrap};
use super::{max, min, unknown};
use crate::{DType, Layout, Result};

fn real_unary(op: Unary, x: f64) -> Result<f64> {
    Ok(match op {
        Unary::Negate => -x,
        Unary::Abs => x.abs(),
        Unary::Sign if x == 0.0 => 0.0,
        Unary::Sign => x.signum(),
        Unary::Sqrt => x.sqrt(),
        Unary::Rsqrt => 1.0 / x.sqrt(),
        Unary::Exp => x.exp(),
        Unary::Expm1 => x.exp_m1(),
        Unary::Log => x.ln(),
        Unary::Log1p => x.ln_1p(),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Tan => x.tan(),
        Unary::Asin => x.asin(),
        Unary::Acos => x.acos(),
        Unary::Atan => x.atan(),
        Unary::Sinh => x.sinh(),
        Unary::Cosh => x.cosh(),
        Unary::Tanh => x.tanh(),
        Unary::Asinh => libm::asinh(x),
        Unary::Acosh => libm::acosh(x),
        Unary::Atanh => libm::atanh(x),
        Unary::Erf => libm::erf(x),
        Unary::Floor => x.floor(),
        Unary::Ceil => x.ceil(),
        Unary::Round => x.round_ties_even(),
        Unary::Trunc => x.trunc(),
        Unary::RoundF16 => f16::from_f32(x as f32).into(),
        Unary::RoundBf16 => bf16::from_f32(x as f32).into(),
        Unary::RoundF32 => (x as f32).into(),
        Unary::IsNan => x.is_nan().into(),
        Unary::IsInf => x.is_infinite().into(),
        Unary::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Unary::Softplus => max(x, 0.0) + (-x.abs()).exp().ln_1p(),
        Unary::Relu => max(x, 0.0),
        Unary::Gelu => x / 2.0 * (1.0 + libm::erf(x / SQRT_2)),
        Unary::GeluTanh => {
            x / 2.0 * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
        }
        Unary::Silu => x / (1.0 + (-x).exp()),
        other => return Err(unknown("float operator", other.name())),
    })
}

fn real_binary(op: Binary, a: f64, b: f64) -> Result<f64> {
    Ok(match op {
        Binary::Add => a + b,
        Binary::Subtract => a - b,
        Binary::Multiply => a * b,
        Binary::Divide => a / b,
        Binary::Div => (a / b).trunc(),
        Binary::Rem => a % b,
        Binary::Mod if a % b == 0.0 => 0f64.copysign(b),
        Binary::Mod if (a < 0.0) != (b < 0.0) => a % b + b,
        Binary::Mod => a % b,
        Binary::Pow => a.powf(b),
        Binary::Min => min(a, b),
        Binary::Max => max(a, b),
        other => compare(other, a, b)?.into(),
    })
}

fn integer_unary(op: Unary, x: i128) -> Result<i128> {
    match op {
        Unary::Negate => Ok(-x),
        Unary::Abs => Ok(x.abs()),
        Unary::Sign => Ok(x.signum()),
        Unary::BitNot => Ok(!x),
        other => Err(unknown("integer operator", other.name())),
    }
}

/// The result may be outside `dtype`, which is `i64` or `u64`. Its low bits are right.
fn integer_binary(op: Binary, a: i128, b: i128, dtype: DType) -> Result<i128> {
    let shift = if (0..64).contains(&b) { b } else { 64 };
    Ok(match op {
        Binary::Add => a + b,
        Binary::Subtract => a - b,
        Binary::Multiply => a.wrapping_mul(b),
        Binary::Div if b == 0 => truncate(a as f64 / 0.0, dtype),
        Binary::Div => a / b,
        Binary::Rem | Binary::Mod if b == 0 => 0,
        Binary::Rem => a % b,
        Binary::Mod => (a % b + b) % b,
        Binary::Pow if b < 0 => {
            // Once it is truncated, a negative power depends only on whether it is even.
            let exponent = if b % 2 == 0 { -2 } else { -3 };
            truncate((a as f64).powi(exponent).trunc(), dtype)
        }
        Binary::Pow => {
            let bits = (0..64).rev().map(|bit| if b >> bit & 1 == 1 { a } else { 1 });
            bits.fold(1i128, |power, factor| power.wrapping_mul(power).wrapping_mul(factor))
        }
        Binary::Min => a.min(b),
        Binary::Max => a.max(b),
        Binary::BitAnd => a & b,
        Binary::BitOr => a | b,
        Binary::BitXor => a ^ b,
        Binary::ShiftLeft => a << shift,
        Binary::ShiftRight => a >> shift,
        Binary::RandomBits => split_mix(split_mix(0, a as u64), b as u64).into(),
        other => compare(other, a, b)?.into(),
    })
}

/// Output number `counter` of the SplitMix64 generator that starts from `state`.
pub(crate) fn split_mix(state: u64, counter: u64) -> u64 {
    let mut bits = state.wrapping_add(counter.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

/// A float as the integer type `dtype` stores it.
fn truncate(value: f64, dtype: DType) -> i128 {
    let range = dtype.integer_range().unwrap_or(i128::MIN..=i128::MAX);
    (value as i128).clamp(*range.start(), *range.end())
}

/// Applies a comparison. Any other operator is an error.
fn compare<N: PartialOrd>(op: Binary, a: N, b: N) -> Result<bool> {
    match op {
        Binary::Less => Ok(a < b),
        Binary::LessEqual => Ok(a <= b),
        Binary::Greater => Ok(a > b),
        Binary::GreaterEqual => Ok(a >= b),
        Binary::Equal => Ok(a == b),
        Binary::NotEqual => Ok(a != b),
        other => Err(unknown(&format!("{} operator", std::any::type_name::<N>()), other.name())),
    }
}

pub(super) fn activate(activation: Option<Activation>, x: f64) -> Result<f64> {
    match activation {
        Some(activation) => real_unary(activation.into(), x),
        None => Ok(x),
    }
}

/// A number in the type of arithmetic `dtype`. A float is never rounded.
pub(super) fn convert(number: Number, dtype: DType) -> Number {
    match (number, dtype.is_integer()) {
        (Number::Real(value), true) => Number::Integer(truncate(value, dtype)),
        (Number::Real(value), false) => Number::Real(value),
        (Number::Integer(value), true) => Number::Integer(wrap(value, dtype)),
        (Number::Integer(value), false) => Number::Real(value as f64),
    }
}

/// Applies `op` to two numbers of the type of arithmetic `dtype`.
pub(super) fn binary(op: Binary, a: Number, b: Number, dtype: DType) -> Result<Number> {
    match (a, b) {
        (Number::Real(a), Number::Real(b)) => real_binary(op, a, b).map(Number::Real),
        (Number::Integer(a), Number::Integer(b)) => {
            Ok(Number::Integer(wrap(integer_binary(op, a, b, dtype)?, dtype)))
        }
        _ => Err(unknown("operator between a float and an integer", op.name())),
    }
}

/// The value of `expr` at position `at` of a result with the layout `dense`. `input` gives each
/// input's value there.
pub(super) fn evaluate(
    expr: &TypedExpr,
    input: impl Fn(usize) -> Number,
    dense: &Layout,
    at: usize,
) -> Result<Number> {
    let mut stack = Vec::new();
    for &step in expr.steps() {
        let mut pop = || stack.pop().expect("parsing has counted the operands");
        let (value, dtype) = match step {
            TypedStep::Convert { to, .. } => (pop(), to),
            TypedStep::Compute(step, dtype) => {
                let value = match step {
                    Step::Real(value) => Number::Real(value),
                    Step::Integer(value) => Number::Integer(value.into()),
                    Step::Input(place) => input(place),
                    Step::Index(axis) => {
                        Number::Integer((at / dense.strides[axis] % dense.shape[axis]) as i128)
                    }
                    Step::Unary(op) => match pop() {
                        Number::Real(x) => Number::Real(real_unary(op, x)?),
                        Number::Integer(x) => Number::Integer(integer_unary(op, x)?),
                    },
                    Step::Binary(op) => {
                        let right = pop();
                        binary(op, pop(), right, dtype)?
                    }
                    Step::Select => {
                        let if_false = pop();
                        let if_true = pop();
                        let zero = convert(Number::Integer(0), dtype);
                        if pop() != zero { if_true } else { if_false }
                    }
                };
                (value, dtype)
            }
        };
        stack.push(convert(value, dtype));
    }
    Ok(stack[0])
}

#[cfg(test)]
mod tests {
    use stream_executor_sdk::expr::{Expr, Scope};

    use super::*;

    /// Evaluates a call of the operator of this name on two inputs of `dtype`, if the format
    /// allows that.
    fn apply(name: &str, operands: usize, dtype: DType) -> Option<Result<Number>> {
        let text = match operands {
            1 => format!("{name}(a)"),
            _ if name.starts_with(char::is_alphabetic) => format!("{name}(a, a)"),
            _ => format!("a {name} a"),
        };
        let scope = Scope { inputs: &["a"], rank: 0, integer: dtype.is_integer() };
        let expr = TypedExpr::new(&Expr::parse(&text, scope).ok()?, &[dtype], dtype).ok()?;
        Some(evaluate(&expr, |_| Number::Integer(3), &Layout::dense(dtype, []), 0))
    }

    #[test]
    fn the_reference_has_every_operator_in_each_type_that_the_format_allows() {
        let unary = Unary::ALL.iter().map(|op| (op.name(), 1));
        for (name, operands) in unary.chain(Binary::ALL.iter().map(|op| (op.name(), 2))) {
            let types = [DType::F64, DType::I64, DType::U64];
            let results: Vec<_> =
                types.iter().filter_map(|&it| apply(name, operands, it)).collect();
            assert!(
                !results.is_empty() && results.iter().all(Result::is_ok),
                "{name}: {results:?}"
            );
        }
    }

    #[test]
    fn the_generator_is_the_published_one() {
        assert_eq!(split_mix(1_234_567, 0), 6_457_827_717_110_365_317);
        assert_eq!(split_mix(1_234_567, 1), 3_203_168_211_198_807_973);
    }
}
