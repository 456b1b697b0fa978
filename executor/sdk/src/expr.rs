//! The expressions of `map`.
//!
//! Text is parsed into [`Step`]s, which hold only numbers and enums. Kernels are generated from
//! those, so no text of a program ever reaches a compiler.

mod parse;
mod typed;

pub use typed::{TypedExpr, TypedStep};

use crate::DType;

macro_rules! named {
    ($(#[$doc:meta])* $type:ident { $($variant:ident $name:literal),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $type {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
        }

        impl $type {
            /// Every value.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// How a program spells it.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }

        impl $crate::ops::Named for $type {
            const NAMES: &[(&str, Self)] = &[$(($name, Self::$variant)),*];
        }

        impl From<$type> for $crate::Attribute {
            fn from(value: $type) -> Self {
                value.name().into()
            }
        }
    };
}
pub(crate) use named;

named! {
    /// An operation on one value.
    #[non_exhaustive]
    Unary {
        Negate "-", Abs "abs", Sqrt "sqrt", Rsqrt "rsqrt", Exp "exp", Log "log", Sin "sin",
        Cos "cos", Tanh "tanh", Erf "erf", Floor "floor", Sigmoid "sigmoid", Relu "relu",
        Gelu "gelu", GeluTanh "gelu_tanh", Silu "silu", RoundF16 "round_f16", RoundBf16 "round_bf16",
        RoundF32 "round_f32", Round "round", Ceil "ceil", Trunc "trunc", Sign "sign",
        Log1p "log1p", Expm1 "expm1", Softplus "softplus", Tan "tan", Asin "asin", Acos "acos",
        Atan "atan", Sinh "sinh", Cosh "cosh", Asinh "asinh", Acosh "acosh", Atanh "atanh",
        IsNan "is_nan", IsInf "is_inf", Not "not", BitNot "bit_not", ToBool "bool", ToI8 "i8",
        ToI16 "i16", ToI32 "i32", ToI64 "i64", ToU8 "u8", ToU16 "u16", ToU32 "u32", ToU64 "u64",
    }
}

named! {
    /// An operation on two values. A comparison gives 0 or 1, and NaN wins `min` and `max`.
    #[non_exhaustive]
    Binary {
        Add "+", Subtract "-", Multiply "*", Divide "/", LessEqual "<=", Less "<",
        GreaterEqual ">=", Greater ">", Equal "==", NotEqual "!=", Pow "pow", Min "min", Max "max",
        Div "div", Rem "rem", Mod "mod", And "and", Or "or", Xor "xor", BitAnd "bit_and",
        BitOr "bit_or", BitXor "bit_xor", ShiftLeft "shift_left", ShiftRight "shift_right",
        RandomBits "random_bits",
    }
}

/// The function that gives a value as each real type holds it. `f64` holds every value as it is.
const CASTS: &[(DType, Unary)] = &[
    (DType::F16, Unary::RoundF16),
    (DType::Bf16, Unary::RoundBf16),
    (DType::F32, Unary::RoundF32),
    (DType::Bool, Unary::ToBool),
    (DType::I8, Unary::ToI8),
    (DType::I16, Unary::ToI16),
    (DType::I32, Unary::ToI32),
    (DType::I64, Unary::ToI64),
    (DType::U8, Unary::ToU8),
    (DType::U16, Unary::ToU16),
    (DType::U32, Unary::ToU32),
    (DType::U64, Unary::ToU64),
];

impl Unary {
    /// The function that gives a value as `dtype` holds it, if there is one.
    pub fn cast_to(dtype: DType) -> Option<Self> {
        CASTS.iter().find(|&&(target, _)| target == dtype).map(|&(_, cast)| cast)
    }

    /// The type that this function casts to, if it is a cast.
    pub fn cast_target(self) -> Option<DType> {
        CASTS.iter().find(|&&(_, cast)| cast == self).map(|&(target, _)| target)
    }
}

/// One step of a stack machine. Operands are pushed from left to right.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// Pushes a number. Only float expressions have it.
    Real(f64),
    /// Pushes a whole number. A float expression has it only for one that no `f64` holds.
    Integer(i64),
    /// Pushes the element of the input at this place in the list.
    Input(usize),
    /// Pushes the element's position along this axis.
    Index(usize),
    /// Replaces the top value.
    Unary(Unary),
    /// Replaces the top two values.
    Binary(Binary),
    /// Replaces a condition and two values with the first if the condition is not 0, else the second.
    Select,
}

impl Step {
    /// The number of values that it takes off the stack. It then pushes one.
    pub const fn operands(self) -> usize {
        match self {
            Self::Real(_) | Self::Integer(_) | Self::Input(_) | Self::Index(_) => 0,
            Self::Unary(_) => 1,
            Self::Binary(_) => 2,
            Self::Select => 3,
        }
    }
}

/// An expression in postfix order. It leaves one value on the stack.
#[derive(Clone, Debug, PartialEq)]
pub struct Expr(Vec<Step>);

/// What an expression may name.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct Scope<'a> {
    /// The names of the inputs.
    pub inputs: &'a [&'a str],
    /// The number of axes that `index` may ask for.
    pub rank: usize,
    /// Whether the arithmetic is wrapping `i64`.
    pub integer: bool,
}

impl Expr {
    /// The longest text, in bytes.
    pub const MAX_BYTES: usize = 4096;
    /// The deepest nesting of parentheses, calls and signs.
    pub const MAX_LEVELS: usize = 64;
    /// The most inputs.
    pub const MAX_INPUTS: usize = 16;

    /// Parses `text`, or says what is wrong with it and where.
    #[doc(hidden)]
    pub fn parse(text: &str, scope: Scope<'_>) -> Result<Self, String> {
        if text.len() > Self::MAX_BYTES {
            return Err(format!("is {} bytes long; the limit is {}", text.len(), Self::MAX_BYTES));
        }
        parse::steps(text, scope).map(Self)
    }

    /// The expression with these steps, which have to leave one value on the stack.
    #[doc(hidden)]
    pub fn from_steps(steps: Vec<Step>) -> Self {
        Self(steps)
    }

    /// The steps.
    pub fn steps(&self) -> &[Step] {
        &self.0
    }

    /// The most values that are on the stack at once.
    pub fn depth(&self) -> usize {
        depth(self.0.iter().map(|step| step.operands()))
    }

    /// A text that parses to it unless it is too long, with `input` for the text of each input.
    ///
    /// It has only the parentheses that it needs, so it nests no deeper than any other text for it.
    #[doc(hidden)]
    pub fn to_text(&self, input: impl Fn(usize) -> String) -> String {
        use Binding::*;
        let mut stack = Vec::<(String, Binding)>::new();
        for step in &self.0 {
            let mut take = |needed: Binding| {
                let (text, binding) = stack.pop().expect("parsing has counted the operands");
                if binding < needed { format!("({text})") } else { text }
            };
            let mut call = |name: &str, count: usize| {
                let mut arguments: Vec<_> = (0..count).map(|_| take(Comparison)).collect();
                arguments.reverse();
                (format!("{name}({})", arguments.join(",")), Value)
            };
            let written = match *step {
                Step::Real(value) if value.is_finite() => (format!("{value:?}"), Value),
                Step::Real(_) => ("1e999".to_owned(), Value),
                Step::Integer(value) => (value.to_string(), Value),
                Step::Input(place) => {
                    let text = input(place);
                    let binding = if is_identifier(&text) { Value } else { Comparison };
                    (text, binding)
                }
                Step::Index(axis) => (format!("index({axis})"), Value),
                Step::Unary(Unary::Negate) => (format!("-{}", take(Value)), Value),
                Step::Unary(function) => call(function.name(), 1),
                Step::Binary(operator) => match Infix::of(operator) {
                    Some(infix) => {
                        let right = take(infix.right);
                        let left = take(infix.left);
                        (left + operator.name() + &right, infix.result)
                    }
                    None => call(operator.name(), 2),
                },
                Step::Select => call("select", 3),
            };
            stack.push(written);
        }
        stack.into_iter().map(|(text, _)| text).collect()
    }
}

/// The most values that are on the stack at once, from the number of operands of each step.
fn depth(operands: impl Iterator<Item = usize>) -> usize {
    let heights = operands.scan(0, |height, taken| {
        *height = *height + 1 - taken;
        Some(*height)
    });
    heights.max().unwrap_or(0)
}

/// How firmly a text holds together beside an operator, from the weakest.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Binding {
    Comparison,
    Sum,
    Product,
    Value,
}

/// The binding of an infix operator's text, and the weakest that each operand may have without
/// parentheses.
struct Infix {
    result: Binding,
    left: Binding,
    right: Binding,
}

impl Infix {
    /// `None` for an operator that is written as a call.
    fn of(operator: Binary) -> Option<Self> {
        use Binary::*;
        use Binding::*;
        match operator {
            Multiply | Divide => Some(Self { result: Product, left: Product, right: Value }),
            Add | Subtract => Some(Self { result: Sum, left: Sum, right: Product }),
            LessEqual | Less | GreaterEqual | Greater | Equal | NotEqual => {
                Some(Self { result: Comparison, left: Sum, right: Sum })
            }
            Pow | Min | Max | Div | Rem | Mod | And | Or | Xor => None,
            BitAnd | BitOr | BitXor | ShiftLeft | ShiftRight | RandomBits => None,
        }
    }
}

/// Whether `name` can stand for an input.
pub(crate) fn is_identifier(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(is_word)
}

fn is_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str, integer: bool) -> Result<Vec<Step>, String> {
        Expr::parse(text, Scope { inputs: &["a", "b"], rank: 2, integer }).map(|expr| expr.0)
    }

    #[test]
    fn operators_bind_as_in_arithmetic() {
        let a = Step::Input(0);
        let b = Step::Input(1);
        let two = Step::Real(2.0);
        let [minus, times, less] =
            [Binary::Subtract, Binary::Multiply, Binary::LessEqual].map(Step::Binary);
        let negate = Step::Unary(Unary::Negate);
        assert_eq!(parse("a - b - 2", false).unwrap(), [a, b, minus, two, minus]);
        assert_eq!(parse(" a<=-b*2e0 ", false).unwrap(), [a, b, negate, two, times, less]);
        assert_eq!(parse("20e-1-a", false).unwrap(), [two, a, minus]);
    }

    #[test]
    fn the_text_of_an_expression_has_only_the_parentheses_that_it_needs() {
        let scope = Scope { inputs: &["a", "b"], rank: 2, integer: false };
        let written = |text: &str, inputs: [&str; 2]| {
            Expr::parse(text, scope).unwrap().to_text(|place| inputs[place].to_owned())
        };
        for text in [
            "a-(b-a)*-(a/b)/(a*b)--1.5",
            "(a<b)==(a+(b+a)>=b)",
            "select(a<b,min(a,b+a),-exp(index(1)))",
            &("a+".repeat(1000) + "b"),
            &("-".repeat(Expr::MAX_LEVELS) + "a"),
        ] {
            assert_eq!(written(text, ["a", "b"]), text);
        }
        assert_eq!(written("a * abs(b)", ["x+y", "x<y"]), "(x+y)*abs(x<y)");
    }

    #[test]
    fn large_integers_stay_exact() {
        assert_eq!(parse("9007199254740993", true).unwrap(), [Step::Integer(9007199254740993)]);
        assert_eq!(parse("1e3", true).unwrap(), [Step::Integer(1000)]);
    }

    #[test]
    fn each_mistake_is_named() {
        let nested = |levels| format!("{}a{}", "(".repeat(levels), ")".repeat(levels));
        assert!(parse(&nested(64), false).is_ok());
        for (text, integer, expected) in [
            ("", false, "a value at column 1"),
            ("a b", false, "column 3"),
            ("a; system()", false, "`; system()`"),
            ("c", false, "`c`"),
            ("foo(a)", false, "`foo`"),
            ("min(a)", false, "takes 2"),
            ("a < b < 1", false, "chains"),
            ("index(2)", false, "2 axes"),
            ("1.2.3", false, "`1.2.3`"),
            ("sqrt(a)", true, "`sqrt`"),
            ("a * 0.5", true, "`0.5`"),
            (&nested(65), false, "64 levels"),
            (&"-".repeat(4000), false, "64 levels"),
            (&"a+".repeat(3000), false, "limit is 4096"),
        ] {
            let error = parse(text, integer).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
