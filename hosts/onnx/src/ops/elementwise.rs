//! The ops that compute each element from the elements at its place.

use stream_executor::{DType, Value};

use super::{Floats, Lowered, Op, op};
use crate::error::{Checked, invalid, require, unsupported};
use crate::file::element_type;
use crate::import::{Node, literal};

pub(super) const OPS: &[Op] = &[
    op("Abs Ceil Floor Round Sign Neg Not BitwiseNot Erf", unary).foldable(),
    op("Sqrt Log Log1p Sin Cos Asin Acos Atan Asinh Acosh Atanh", unary).foldable(),
    op("Exp Expm1 Reciprocal Tan Sinh Cosh", unary).foldable().floats(Floats::Wide),
    op("IsNaN", test).foldable(),
    op("IsInf", test).attributes(&["detect_negative detect_positive"]).foldable(),
    op("Add Sub Mul Div And Or Xor BitwiseAnd BitwiseOr BitwiseXor", binary).foldable(),
    op("Equal Less LessOrEqual Greater GreaterOrEqual", binary).foldable(),
    op("Mod", binary).attributes(&["fmod"]).foldable(),
    op("BitShift", binary).attributes(&["direction=LEFT|RIGHT"]).foldable(),
    op("Pow", power).foldable().floats(Floats::Wide),
    op("Min Max Sum Mean", variadic).foldable(),
    op("Where", select).foldable(),
    op("Clip", clip).attributes(&["min max"]).foldable(),
    // The two attributes are only for floats of 8 bits.
    op("Cast", cast).attributes(&["to saturate round_mode"]).foldable(),
    op("CastLike", cast_like).attributes(&["saturate round_mode"]).foldable(),
];

fn unary<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let x = node.input(0)?;
    let text = match node.op() {
        "Neg" => "-x".to_owned(),
        "Reciprocal" => "1 / x".to_owned(),
        "BitwiseNot" => "bit_not(x)".to_owned(),
        // The others have the same name in expressions.
        name => format!("{}(x)", name.to_lowercase()),
    };
    Ok(x.map(&text).into())
}

fn test<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let text = match (node.op(), node.int("detect_negative", 1)?, node.int("detect_positive", 1)?) {
        ("IsNaN", ..) => "is_nan(x)",
        (_, 0, 0) => "0",
        (_, 0, _) => "x == 1e999",
        (_, _, 0) => "x == -1e999",
        _ => "is_inf(x)",
    };
    Ok(node.builder().map(text, &[("x", node.floats(0, ..)?)]).dtype(DType::Bool).emit().into())
}

/// The type that all of `inputs` have.
fn common_type(node: &Node<'_, '_>, inputs: std::ops::Range<usize>) -> Checked<DType> {
    let first = node.dtype(inputs.start)?;
    for other in inputs.filter(|&other| node.has(other)) {
        let other = node.dtype(other)?;
        require!(other == first, "it mixes {first} and {other}");
    }
    Ok(first)
}

fn binary<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let dtype = common_type(node, 0..2)?;
    if node.op() == "Mul" && node.has_same_inputs() && dtype.is_float() {
        return Ok(square(node)?.into());
    }
    let mut map = node.expression();
    let a = map.input(0)?;
    let b = map.input(1)?;
    let infix = |symbol, dtype| (format!("{a} {symbol} {b}"), dtype);
    let call = |function| (format!("{function}({a}, {b})"), dtype);
    let (text, dtype) = match node.op() {
        "Add" => infix("+", dtype),
        "Sub" => infix("-", dtype),
        "Mul" => infix("*", dtype),
        // Exporters write `atan2(a, b)` as the `Atan` of a `Div`, and `atan2(0, 0)` is 0. A spectrum's
        // phase meets that wherever rounding leaves a bin at exactly 0.
        "Div" if node.feeds_only_atan() => {
            (format!("select(and({a} == 0, {b} == 0), 0, {a} / {b})"), dtype)
        }
        "Div" => infix("/", dtype),
        "Equal" => infix("==", DType::Bool),
        "Less" => infix("<", DType::Bool),
        "LessOrEqual" => infix("<=", DType::Bool),
        "Greater" => infix(">", DType::Bool),
        "GreaterOrEqual" => infix(">=", DType::Bool),
        "And" => call("and"),
        "Or" => call("or"),
        "Xor" => call("xor"),
        "BitwiseAnd" => call("bit_and"),
        "BitwiseOr" => call("bit_or"),
        "BitwiseXor" => call("bit_xor"),
        "Mod" => call(if node.flag("fmod")? { "rem" } else { "mod" }),
        "BitShift" => match node.text("direction", "")? {
            "LEFT" => call("shift_left"),
            "RIGHT" => call("shift_right"),
            _ => invalid!("it needs the attribute `direction`"),
        },
        other => unsupported!("{other} is no binary op"),
    };
    Ok(map.emit(&text, dtype)?.into())
}

/// The square of the first input. It is `f32` in a model that runs in 16 bits, where it could
/// overflow.
fn square<'p>(node: &Node<'_, 'p>) -> Checked<Value<'p>> {
    let x = node.input_as_it_is(0)?;
    Ok(node.builder().map("x * x", &[("x", x)]).dtype(node.model_type(x.dtype())).emit())
}

fn power<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let is_scalar =
        node.shape(1)?.len() <= node.shape(0)?.len() && node.shape(1)?.iter().all(|&it| it == 1);
    let exponent =
        node.if_known(1).filter(|_| is_scalar).map(|_| node.known_real(1)).transpose()?;
    let dtype = node.dtype(0)?;
    if let Some(exponent) = exponent.filter(|_| dtype.is_float()) {
        // A cube stays narrow for GELU's sake. There it goes into `tanh`, which is 1 even at infinity.
        return Ok(match exponent {
            1.0 => node.input_as_it_is(0)?,
            2.0 => square(node)?,
            3.0 => node.input_as_it_is(0)?.map("x * x * x"),
            _ => node.input(0)?.map(&format!("pow(x, {})", literal(exponent))),
        }
        .into());
    }
    let mut map = node.expression();
    let base = map.input(0)?;
    // An `f32` would round an integer result.
    let is_mixed = dtype.is_integer() && node.dtype(1)?.is_float();
    let exponent = if is_mixed { map.value(node.input_in(1, DType::F64)?)? } else { map.input(1)? };
    Ok(map.emit(&format!("pow({base}, {exponent})"), dtype)?.into())
}

fn variadic<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let count = node.input_count();
    let dtype = common_type(node, 0..count)?;
    let mut result = None;
    for next in 1..count {
        let mut map = node.expression();
        let a = match result {
            Some(result) => map.value(result)?,
            None => map.input(0)?,
        };
        let b = map.input(next)?;
        let text = match node.op() {
            "Min" => format!("min({a}, {b})"),
            "Max" => format!("max({a}, {b})"),
            "Mean" if next + 1 == count => format!("({a} + {b}) / {count}"),
            _ => format!("{a} + {b}"),
        };
        result = Some(map.emit(&text, dtype)?);
    }
    Ok(result.map_or_else(|| node.input(0), Ok)?.into())
}

fn select<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let dtype = common_type(node, 1..3)?;
    let mut map = node.expression();
    let text = format!("select({}, {}, {})", map.input(0)?, map.input(1)?, map.input(2)?);
    Ok(map.emit(&text, dtype)?.into())
}

fn clip<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let dtype = common_type(node, 0..3)?;
    let mut map = node.expression();
    let mut text = map.input(0)?;
    for (function, attribute, input) in [("max", "min", 1), ("min", "max", 2)] {
        if let Some(bound) = node.optional_float(attribute)? {
            text = format!("{function}({text}, {})", literal(bound));
        } else if node.has(input) {
            text = format!("{function}({text}, {})", map.input(input)?);
        }
    }
    Ok(map.emit(&text, dtype)?.into())
}

fn cast_to<'p>(node: &Node<'_, 'p>, dtype: DType) -> Lowered<'p> {
    let slot = node.slot(0)?;
    if node.model_type(slot.dtype()) == dtype {
        return Ok(slot.clone().into());
    }
    Ok(node.input_in(0, dtype)?.into())
}

fn cast<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    cast_to(node, element_type(node.required_int("to")?)?)
}

fn cast_like<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    cast_to(node, node.model_type(node.slot(1)?.dtype()))
}
