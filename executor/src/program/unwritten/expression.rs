//! Decides whether a NaN in one input of a `map` surely makes the result NaN.

use stream_executor_sdk::expr::{Binary, Expr, Step, Unary};

/// What is known of a value when the input is NaN.
#[derive(Clone, Copy, PartialEq)]
enum Known {
    Nan,
    /// A literal that is not 0 in any float type of the arithmetic.
    NonZero,
    Nothing,
}

/// Whether `expr` is NaN wherever its input number `input` is, whatever the others hold.
pub(super) fn propagates_nan(expr: &Expr, input: usize) -> bool {
    let mut stack = Vec::new();
    for &step in expr.steps() {
        let mut pop = || stack.pop().expect("parsing has counted the operands");
        let known = match step {
            Step::Input(number) => nan_if(number == input),
            Step::Real(number) if number as f32 != 0.0 => Known::NonZero,
            Step::Real(_) | Step::Integer(_) | Step::Index(_) => Known::Nothing,
            Step::Unary(function) => nan_if(pop() == Known::Nan && unary_keeps_nan(function)),
            Step::Binary(operator) => {
                let right = pop();
                let left = pop();
                nan_if(binary_is_nan(operator, left, right))
            }
            Step::Select => {
                let if_false = pop();
                let if_true = pop();
                let _condition = pop();
                nan_if(if_true == Known::Nan && if_false == Known::Nan)
            }
        };
        stack.push(known);
    }
    stack == [Known::Nan]
}

fn nan_if(is_nan: bool) -> Known {
    if is_nan { Known::Nan } else { Known::Nothing }
}

/// A function that is not listed is taken to drop a NaN, so that no program is refused for it.
fn unary_keeps_nan(function: Unary) -> bool {
    use Unary::*;
    let algebraic = matches!(function, Negate | Abs | Sqrt | Rsqrt);
    let transcendental = matches!(function, Exp | Log | Sin | Cos | Tanh | Erf);
    let activation = matches!(function, Sigmoid | Relu | Gelu | GeluTanh | Silu);
    let rounding =
        matches!(function, Floor | Ceil | Round | Trunc | RoundF16 | RoundBf16 | RoundF32);
    algebraic || transcendental || activation || rounding
}

fn binary_is_nan(operator: Binary, left: Known, right: Known) -> bool {
    use Binary::*;
    if matches!(operator, Add | Subtract | Multiply | Divide | Min | Max) {
        return left == Known::Nan || right == Known::Nan;
    }
    // `pow(x, 0)` and `pow(1, x)` are 1 for any `x`, and a comparison is 0 or 1.
    operator == Pow && left == Known::Nan && right == Known::NonZero
}
