//! The expressions of `map`, and the activations of other ops.

use std::f64::consts::{PI, SQRT_2};

use half::{bf16, f16};
use stream_executor_sdk::expr::{Binary, Expr, Step, Unary};
use stream_executor_sdk::ops::Activation;

use super::{max, min, unknown};
use crate::{Layout, Result};

/// The arithmetic of an expression.
pub(super) trait Number: Copy + PartialEq {
    fn from_integer(value: i64) -> Self;
    fn from_real(value: f64) -> Self;
    fn unary(op: Unary, x: Self) -> Result<Self>;
    fn binary(op: Binary, a: Self, b: Self) -> Result<Self>;
}

impl Number for f64 {
    fn from_integer(value: i64) -> Self {
        value as f64
    }

    fn from_real(value: f64) -> Self {
        value
    }

    fn unary(op: Unary, x: Self) -> Result<Self> {
        Ok(match op {
            Unary::Negate => -x,
            Unary::Abs => x.abs(),
            Unary::Sqrt => x.sqrt(),
            Unary::Rsqrt => 1.0 / x.sqrt(),
            Unary::Exp => x.exp(),
            Unary::Log => x.ln(),
            Unary::Sin => x.sin(),
            Unary::Cos => x.cos(),
            Unary::Tanh => x.tanh(),
            Unary::Erf => libm::erf(x),
            Unary::Floor => x.floor(),
            Unary::RoundF16 => f16::from_f32(x as f32).into(),
            Unary::RoundBf16 => bf16::from_f32(x as f32).into(),
            Unary::Sigmoid => 1.0 / (1.0 + (-x).exp()),
            Unary::Relu => max(x, 0.0),
            Unary::Gelu => x / 2.0 * (1.0 + libm::erf(x / SQRT_2)),
            Unary::GeluTanh => {
                x / 2.0 * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
            }
            Unary::Silu => x / (1.0 + (-x).exp()),
            other => return Err(unknown("f64 operator", other.name())),
        })
    }

    fn binary(op: Binary, a: Self, b: Self) -> Result<Self> {
        Ok(match op {
            Binary::Add => a + b,
            Binary::Subtract => a - b,
            Binary::Multiply => a * b,
            Binary::Divide => a / b,
            Binary::Pow => a.powf(b),
            Binary::Min => min(a, b),
            Binary::Max => max(a, b),
            other => compare(other, a, b)?.into(),
        })
    }
}

impl Number for i64 {
    fn from_integer(value: i64) -> Self {
        value
    }

    fn from_real(value: f64) -> Self {
        value as i64
    }

    fn unary(op: Unary, x: Self) -> Result<Self> {
        match op {
            Unary::Negate => Ok(x.wrapping_neg()),
            Unary::Abs => Ok(x.wrapping_abs()),
            other => Err(unknown("i64 operator", other.name())),
        }
    }

    fn binary(op: Binary, a: Self, b: Self) -> Result<Self> {
        Ok(match op {
            Binary::Add => a.wrapping_add(b),
            Binary::Subtract => a.wrapping_sub(b),
            Binary::Multiply => a.wrapping_mul(b),
            Binary::Min => a.min(b),
            Binary::Max => a.max(b),
            other => compare(other, a, b)?.into(),
        })
    }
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
        Some(activation) => f64::unary(activation.into(), x),
        None => Ok(x),
    }
}

/// The value of `expr` at position `at` of a result with the layout `dense`. Each of `inputs` has
/// a value for every position.
pub(super) fn evaluate<N: Number>(
    expr: &Expr,
    inputs: &[Vec<N>],
    dense: &Layout,
    at: usize,
) -> Result<N> {
    let pop = |stack: &mut Vec<N>| stack.pop().expect("parsing has counted the operands");
    let mut stack = Vec::new();
    for step in expr.steps() {
        let value = match *step {
            Step::Real(value) => N::from_real(value),
            Step::Integer(value) => N::from_integer(value),
            Step::Input(input) => inputs[input][at],
            Step::Index(axis) => {
                let index = at / dense.strides[axis] % dense.shape[axis];
                N::from_integer(index as i64)
            }
            Step::Unary(op) => N::unary(op, pop(&mut stack))?,
            Step::Binary(op) => {
                let right = pop(&mut stack);
                let left = pop(&mut stack);
                N::binary(op, left, right)?
            }
            Step::Select => {
                let if_false = pop(&mut stack);
                let if_true = pop(&mut stack);
                let condition = pop(&mut stack);
                if condition != N::from_integer(0) { if_true } else { if_false }
            }
        };
        stack.push(value);
    }
    Ok(pop(&mut stack))
}

#[cfg(test)]
mod tests {
    use stream_executor_sdk::expr::Scope;

    use super::*;

    /// Whether the parser lets an integer expression use the operator of this name.
    fn takes_integers(name: &str, operands: usize) -> bool {
        let text = match operands {
            1 => format!("{name}(1)"),
            _ if name.starts_with(char::is_alphabetic) => format!("{name}(1, 1)"),
            _ => format!("1 {name} 1"),
        };
        Expr::parse(&text, Scope { inputs: &[], rank: 0, integer: true }).is_ok()
    }

    #[test]
    fn the_reference_has_every_float_operator() {
        for &op in Unary::ALL {
            f64::unary(op, 0.5).unwrap();
        }
        for &op in Binary::ALL {
            f64::binary(op, 0.5, 2.0).unwrap();
        }
    }

    #[test]
    fn the_reference_has_every_integer_operator_that_the_parser_allows_and_no_other() {
        for &op in Unary::ALL {
            assert_eq!(i64::unary(op, 3).is_ok(), takes_integers(op.name(), 1), "{op:?}");
        }
        for &op in Binary::ALL {
            assert_eq!(i64::binary(op, 3, 2).is_ok(), takes_integers(op.name(), 2), "{op:?}");
        }
    }
}
