//! The expressions of `map`.
//!
//! Text is parsed into [`Step`]s, which hold only numbers and enums. Kernels are generated from
//! those, so no text of a program ever reaches a compiler.

use crate::quoted;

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
    }
}

named! {
    /// An operation on two values. A comparison gives 0 or 1, and NaN wins `min` and `max`.
    #[non_exhaustive]
    Binary {
        Add "+", Subtract "-", Multiply "*", Divide "/", LessEqual "<=", Less "<",
        GreaterEqual ">=", Greater ">", Equal "==", NotEqual "!=", Pow "pow", Min "min", Max "max",
    }
}

/// One step of a stack machine. Operands are pushed from left to right.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// Pushes a number. Only float expressions have it.
    Real(f64),
    /// Pushes a whole number. Only integer expressions have it.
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
        let mut parser =
            Parser { text, rest: text.trim_start(), scope, steps: Vec::new(), level: 0 };
        parser.comparison()?;
        if !parser.rest.is_empty() {
            return Err(parser.expected("an operator or the end"));
        }
        Ok(Self(parser.steps))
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
        let heights = self.0.iter().scan(0, |height, step| {
            *height = match step {
                Step::Unary(_) => *height,
                Step::Binary(_) => *height - 1,
                Step::Select => *height - 2,
                Step::Real(_) | Step::Integer(_) | Step::Input(_) | Step::Index(_) => *height + 1,
            };
            Some(*height)
        });
        heights.max().unwrap_or(0)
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
            Pow | Min | Max => None,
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

struct Parser<'a> {
    text: &'a str,
    rest: &'a str,
    scope: Scope<'a>,
    steps: Vec<Step>,
    level: usize,
}

type Parsed<T = ()> = Result<T, String>;

impl<'a> Parser<'a> {
    fn take(&mut self, bytes: usize) -> &'a str {
        let (token, rest) = self.rest.split_at(bytes);
        self.rest = rest.trim_start();
        token
    }

    fn eat(&mut self, token: &str) -> bool {
        let found = self.rest.starts_with(token);
        if found {
            self.take(token.len());
        }
        found
    }

    fn expect(&mut self, token: &str) -> Parsed {
        if self.eat(token) { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    fn expected(&self, what: &str) -> String {
        let column = self.text[..self.text.len() - self.rest.len()].chars().count() + 1;
        let found = if self.rest.is_empty() { "the end".to_owned() } else { quoted(self.rest) };
        format!("needs {what} at column {column}, not {found}")
    }

    fn operator(&mut self, choices: &[Binary]) -> Option<Binary> {
        choices.iter().copied().find(|choice| self.eat(choice.name()))
    }

    fn push(&mut self, step: Step) -> Parsed {
        use Binary::*;
        let float_only = match step {
            Step::Unary(Unary::Negate | Unary::Abs) => None,
            Step::Unary(function) => Some(function.name()),
            Step::Binary(operator @ (Divide | Pow)) => Some(operator.name()),
            Step::Binary(Add | Subtract | Multiply | Min | Max) => None,
            Step::Binary(LessEqual | Less | GreaterEqual | Greater | Equal | NotEqual) => None,
            Step::Real(_) | Step::Integer(_) | Step::Input(_) | Step::Index(_) => None,
            Step::Select => None,
        };
        if let (Some(name), true) = (float_only, self.scope.integer) {
            return Err(format!("uses `{name}` on integers; make `out` or an input a float"));
        }
        self.steps.push(step);
        Ok(())
    }

    fn comparison(&mut self) -> Parsed {
        use Binary::*;
        const COMPARISONS: &[Binary] = &[LessEqual, Less, GreaterEqual, Greater, Equal, NotEqual];
        self.sum()?;
        if let Some(operator) = self.operator(COMPARISONS) {
            self.sum()?;
            self.push(Step::Binary(operator))?;
            if self.operator(COMPARISONS).is_some() {
                return Err("chains comparisons; write `(a < b) * (b < c)`".to_owned());
            }
        }
        Ok(())
    }

    fn sum(&mut self) -> Parsed {
        self.chain(&[Binary::Add, Binary::Subtract], Self::product)
    }

    fn product(&mut self) -> Parsed {
        self.chain(&[Binary::Multiply, Binary::Divide], Self::value)
    }

    fn chain(&mut self, operators: &[Binary], operand: fn(&mut Self) -> Parsed) -> Parsed {
        operand(self)?;
        while let Some(operator) = self.operator(operators) {
            operand(self)?;
            self.push(Step::Binary(operator))?;
        }
        Ok(())
    }

    fn nested(&mut self, parse: fn(&mut Self) -> Parsed) -> Parsed {
        if self.level == Expr::MAX_LEVELS {
            return Err(format!("nests deeper than the limit of {} levels", Expr::MAX_LEVELS));
        }
        self.level += 1;
        parse(self)?;
        self.level -= 1;
        Ok(())
    }

    fn value(&mut self) -> Parsed {
        if self.eat("-") {
            self.nested(Self::value)?;
            return self.push(Step::Unary(Unary::Negate));
        }
        if self.eat("(") {
            self.nested(Self::comparison)?;
            return self.expect(")");
        }
        if self.rest.starts_with(|c: char| c.is_ascii_digit() || c == '.') {
            return self.number();
        }
        let name = self.take(self.rest.find(|c| !is_word(c)).unwrap_or(self.rest.len()));
        if name.is_empty() {
            return Err(self.expected("a value"));
        }
        if self.eat("(") {
            return self.call(name);
        }
        let input = self.scope.inputs.iter().position(|&input| input == name);
        self.push(Step::Input(input.ok_or_else(|| {
            format!("names {}, which is not one of the thunk's `inputs`", quoted(name))
        })?))
    }

    fn number_text(&mut self) -> &'a str {
        let mut previous = ' ';
        let end = self.rest.find(|c: char| {
            let in_exponent = matches!(std::mem::replace(&mut previous, c), 'e' | 'E');
            !(is_word(c) || c == '.' || (in_exponent && matches!(c, '+' | '-')))
        });
        self.take(end.unwrap_or(self.rest.len()))
    }

    fn number(&mut self) -> Parsed {
        let text = self.number_text();
        let real: f64 = text.parse().map_err(|_| format!("has {}, no number", quoted(text)))?;
        if !self.scope.integer {
            return self.push(Step::Real(real));
        }
        let whole = (real.fract() == 0.0 && real < 2f64.powi(63)).then_some(real as i64);
        self.push(Step::Integer(text.parse().ok().or(whole).ok_or_else(|| {
            format!("has {}, but integer arithmetic needs whole `i64` numbers", quoted(text))
        })?))
    }

    fn call(&mut self, name: &str) -> Parsed {
        if name == "index" {
            let text = self.number_text();
            let rank = self.scope.rank;
            let axis = (0..rank).find(|&axis| text.parse() == Ok(axis as f64));
            self.push(Step::Index(axis.ok_or_else(|| {
                format!("asks for `index` along {}, but `out` has {rank} axes", quoted(text))
            })?))?;
            return self.expect(")");
        }
        let (step, wanted) = if let Some(&unary) = Unary::ALL.iter().find(|f| f.name() == name) {
            (Step::Unary(unary), 1)
        } else if let Some(&binary) = Binary::ALL.iter().find(|f| f.name() == name) {
            (Step::Binary(binary), 2)
        } else if name == "select" {
            (Step::Select, 3)
        } else {
            return Err(format!("calls {}, which is no known function", quoted(name)));
        };
        let mut given = 0;
        while given == 0 || self.eat(",") {
            self.nested(Self::comparison)?;
            given += 1;
        }
        self.expect(")")?;
        if given != wanted {
            return Err(format!("gives `{name}` {given} arguments; it takes {wanted}"));
        }
        self.push(step)
    }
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
            ("a / b", true, "`/`"),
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
