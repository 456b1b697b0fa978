//! The types and the operators that `prelude.cu` has. Any other is refused before it is compiled.

use stream_executor_sdk::expr::{Binary, Unary};
use stream_executor_sdk::ops::Activation;
use stream_executor_sdk::{DType, Error, Result};

fn lacks(what: &str) -> Error {
    Error::Unsupported(format!("the portable GPU kernels lack {what}"))
}

/// The name in C++ of a type that [`require_type`] accepts.
pub(super) fn type_name(dtype: DType) -> &'static str {
    if dtype == DType::Bool { "boolean" } else { dtype.name() }
}

/// Refuses a type for which the prelude has no `load` and `store`. A kernel takes a complex tensor
/// as a real view of it.
pub(super) fn require_type(dtype: DType) -> Result<()> {
    match dtype {
        DType::F16 | DType::Bf16 | DType::F32 | DType::F64 => Ok(()),
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => Ok(()),
        DType::Bool | DType::U8 | DType::U16 | DType::U32 | DType::U64 => Ok(()),
        other => Err(lacks(&format!("the type {other}"))),
    }
}

/// The type that a kernel written for floats computes in, for elements of `dtype`.
pub(super) fn float_arithmetic(dtype: DType) -> Result<DType> {
    match dtype {
        DType::F16 | DType::Bf16 | DType::F32 => Ok(DType::F32),
        DType::F64 => Ok(DType::F64),
        other => Err(lacks(&format!("this op in {other}"))),
    }
}

/// As [`float_arithmetic`], for a kernel that computes only in `f32`.
pub(super) fn f32_arithmetic(dtype: DType) -> Result<DType> {
    match float_arithmetic(dtype)? {
        DType::F32 => Ok(DType::F32),
        _ => Err(lacks(&format!("this op in {dtype}"))),
    }
}

/// The name of the prelude's function for `operator`, on values of the type `arithmetic`.
fn function(operator: Unary, arithmetic: DType) -> Result<String> {
    use Unary::*;
    let is_defined = match operator {
        Abs | Sign => true,
        BitNot => arithmetic.is_integer(),
        RoundF32 | Round | Ceil | Trunc | Log1p | Expm1 | Softplus | IsNan | IsInf => {
            arithmetic.is_float()
        }
        Tan | Asin | Acos | Atan | Sinh | Cosh | Asinh | Acosh | Atanh => arithmetic.is_float(),
        Sqrt | Rsqrt | Exp | Log | Sin | Cos | Tanh | Erf | Floor | RoundF16 | RoundBf16
        | Sigmoid | Relu | Gelu | GeluTanh | Silu => arithmetic.is_float(),
        _ => false,
    };
    if !is_defined {
        return Err(lacks_operator(operator.name(), arithmetic));
    }
    Ok(format!("op_{}", operator.name()))
}

/// The name of the function for `activation`, whose result is stored as `out`.
pub(super) fn activation(activation: Activation, arithmetic: DType, out: DType) -> Result<String> {
    use Activation::*;
    match activation {
        Gelu | GeluTanh | Silu if out.is_16_bit_float() => {
            Ok(format!("quick_{}", activation.name()))
        }
        _ => function(activation.into(), arithmetic),
    }
}

/// The C++ that applies `operator` to the variable `a`, whose type is `arithmetic`.
pub(super) fn unary(operator: Unary, arithmetic: DType, a: &str) -> Result<String> {
    match operator {
        Unary::Negate => Ok(format!("-{}{a}", wrapping_cast(arithmetic))),
        other => Ok(format!("{}({a})", function(other, arithmetic)?)),
    }
}

/// The C++ that applies `operator` to the variables `a` and `b`, whose type is `arithmetic`.
pub(super) fn binary(operator: Binary, arithmetic: DType, a: &str, b: &str) -> Result<String> {
    use Binary::*;
    let symbol = operator.name();
    match operator {
        Add | Subtract | Multiply => Ok(format!("{}{a} {symbol} {b}", wrapping_cast(arithmetic))),
        Less | LessEqual | Greater | GreaterEqual | Equal | NotEqual => {
            Ok(format!("{a} {symbol} {b}"))
        }
        Min => Ok(format!("smaller({a}, {b})")),
        Max => Ok(format!("larger({a}, {b})")),
        Divide if arithmetic.is_float() => Ok(format!("{a} / {b}")),
        Pow | Div | Rem | Mod => Ok(format!("op_{symbol}({a}, {b})")),
        BitAnd | BitOr | BitXor | ShiftLeft | ShiftRight | RandomBits
            if arithmetic.is_integer() =>
        {
            Ok(format!("op_{symbol}({a}, {b})"))
        }
        _ => Err(lacks_operator(symbol, arithmetic)),
    }
}

/// The cast that makes integer arithmetic wrap, as a program's does. In C++, signed overflow is
/// undefined.
fn wrapping_cast(arithmetic: DType) -> &'static str {
    if arithmetic.is_integer() { "(unsigned long long)" } else { "" }
}

fn lacks_operator(name: &str, arithmetic: DType) -> Error {
    lacks(&format!("the operator `{name}` for {arithmetic}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_operator_that_is_written_only_for_floats_refuses_integers() {
        assert!(matches!(unary(Unary::Exp, DType::I64, "a"), Err(Error::Unsupported(_))));
        assert!(matches!(binary(Binary::Divide, DType::I64, "a", "b"), Err(Error::Unsupported(_))));
        for &dtype in DType::ALL {
            assert_eq!(float_arithmetic(dtype).is_ok(), dtype.is_float(), "{dtype}");
        }
    }
}
