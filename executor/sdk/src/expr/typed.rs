//! Decides which steps of an expression are computed in integers, and which in floats.
//!
//! A first pass, from the operands up, finds the values that integer arithmetic can give. A second,
//! from the result down, uses it where an integer is wanted or compared. All else is a float.

use super::{Binary, Expr, Step, Unary, depth};
use crate::DType::{self, Bool, I64, U64};

/// One step of a stack machine whose values are `f32`, `f64`, `i64` or `u64`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TypedStep {
    /// A step whose operands and result all have this type. An input is converted to it.
    Compute(Step, DType),
    /// Converts the top value, as storing it would.
    Convert {
        /// The type that the value has.
        from: DType,
        /// The type that it gets.
        to: DType,
    },
}

/// An expression with a type for each step, and with its conversions written out.
///
/// It has no logical operator and no cast to an integer type, since other steps spell those. Its
/// integers are divided by `div`, and never by `/`.
#[derive(Clone, Debug, PartialEq)]
pub struct TypedExpr {
    steps: Vec<TypedStep>,
    result: DType,
}

impl TypedExpr {
    /// Types `expr` for operands of these types, or says why it has no meaning for them.
    #[doc(hidden)]
    pub fn new(expr: &Expr, inputs: &[DType], out: DType) -> Result<Self, String> {
        let arithmetic = crate::ops::Map::arithmetic(inputs.iter().copied().chain([out]));
        let mut typer = Typer { arithmetic, out, nodes: Vec::new(), steps: Vec::new() };
        typer.find_integers(expr, inputs)?;
        typer.choose_types();
        let result = typer.write_steps();
        Ok(Self { steps: typer.steps, result })
    }

    /// The steps.
    pub fn steps(&self) -> &[TypedStep] {
        &self.steps
    }

    /// The type of the value that the steps leave, which is then stored.
    pub fn result(&self) -> DType {
        self.result
    }

    /// The most values that are on the stack at once.
    pub fn depth(&self) -> usize {
        depth(self.steps.iter().map(|step| match step {
            TypedStep::Compute(step, _) => step.operands(),
            TypedStep::Convert { .. } => 1,
        }))
    }
}

/// How a step treats integers.
#[derive(Clone, Copy, PartialEq)]
enum Class {
    /// A number, an input or a position.
    Leaf,
    /// Gives an integer from integers, and the same value from the equal floats.
    Closed,
    /// `div`, `rem` and `mod`, which use integers whenever both operands are.
    Division,
    /// `/` and `pow`, whose integer result is the float one, truncated.
    Truncating,
    /// Takes only integers.
    Bitwise,
    Comparison,
    /// Asks of each operand only whether it is 0.
    Logical,
    /// A cast to this integer type.
    Cast(DType),
    /// Gives 0 or 1 for a float.
    FloatTest,
    Float,
    Select,
}

impl Class {
    fn of(step: Step) -> Self {
        match step {
            Step::Real(_) | Step::Integer(_) | Step::Input(_) | Step::Index(_) => Self::Leaf,
            Step::Unary(function) => Self::of_unary(function),
            Step::Binary(operator) => Self::of_binary(operator),
            Step::Select => Self::Select,
        }
    }

    fn of_unary(function: Unary) -> Self {
        use Unary::*;
        match function {
            Negate | Abs | Sign | Relu | Floor | Ceil | Round | Trunc => Self::Closed,
            BitNot => Self::Bitwise,
            Not | ToBool => Self::Logical,
            IsNan | IsInf => Self::FloatTest,
            other => {
                other.cast_target().filter(|it| it.is_integer()).map_or(Self::Float, Self::Cast)
            }
        }
    }

    fn of_binary(operator: Binary) -> Self {
        use Binary::*;
        match operator {
            Add | Subtract | Multiply | Min | Max => Self::Closed,
            Div | Rem | Mod => Self::Division,
            Divide | Pow => Self::Truncating,
            BitAnd | BitOr | BitXor | ShiftLeft | ShiftRight | RandomBits => Self::Bitwise,
            LessEqual | Less | GreaterEqual | Greater | Equal | NotEqual => Self::Comparison,
            And | Or | Xor => Self::Logical,
        }
    }
}

/// Whether an expression of integers alone cannot use `function`.
pub(super) fn needs_floats(function: Unary) -> bool {
    matches!(Class::of_unary(function), Class::Float | Class::FloatTest)
}

/// What a step's reader wants of it.
#[derive(Clone, Copy, PartialEq)]
enum Want {
    /// Its value, in this type.
    Value(DType),
    /// 0 or 1 in this type, for whether it is 0.
    Truth(DType),
    /// Its value truncated to this integer type, since it is stored or cast as an integer.
    Truncated(DType),
}

/// A step of the expression.
struct Node {
    step: Step,
    /// The nodes that give its operands.
    operands: Vec<usize>,
    /// The integer type that can give its value, if there is one.
    integer: Option<DType>,
    /// `None` for the root, unless an integer is stored.
    want: Option<Want>,
    /// The type that it is computed in.
    dtype: DType,
}

struct Typer {
    /// The float type of the expression, or `i64` if all its operands are integers.
    arithmetic: DType,
    out: DType,
    nodes: Vec<Node>,
    steps: Vec<TypedStep>,
}

impl Typer {
    /// The type in which these nodes meet, if all are integers. As in C, unsigned wins.
    fn common_integer(&self, nodes: &[usize]) -> Option<DType> {
        let mut common = I64;
        for &node in nodes {
            if self.nodes[node].integer? == U64 {
                common = U64;
            }
        }
        Some(common)
    }

    fn find_integers(&mut self, expr: &Expr, inputs: &[DType]) -> Result<(), String> {
        let mut stack = Vec::new();
        for &step in expr.steps() {
            let operands = stack.split_off(stack.len() - step.operands());
            let common = self.common_integer(&operands);
            let integer =
                match Class::of(step) {
                    Class::Leaf => leaf_integer(step, inputs),
                    Class::Closed | Class::Division => common,
                    Class::Truncating if self.arithmetic.is_integer() => common,
                    Class::Truncating | Class::Float => None,
                    Class::Bitwise => Some(common.ok_or(
                        "gives a float to a function of bits; cast it first, as in `i64(x)`",
                    )?),
                    Class::Comparison | Class::Logical | Class::FloatTest => Some(I64),
                    Class::Cast(target) => Some(target.arithmetic()),
                    Class::Select => self.common_integer(&operands[1..]),
                };
            stack.push(self.nodes.len());
            self.nodes.push(Node { step, operands, integer, want: None, dtype: self.arithmetic });
        }
        Ok(())
    }

    fn choose_types(&mut self) {
        let root = self.nodes.len() - 1;
        self.nodes[root].want = match self.out {
            Bool => None,
            out if out.is_float() => Some(Want::Value(self.arithmetic)),
            out => Some(Want::Truncated(out.arithmetic())),
        };
        for index in (0..=root).rev() {
            let dtype = self.type_of(&self.nodes[index]);
            self.nodes[index].dtype = dtype;
            for place in 0..self.nodes[index].operands.len() {
                let want = self.operand_want(&self.nodes[index], place);
                let operand = self.nodes[index].operands[place];
                self.nodes[operand].want = Some(want);
            }
        }
    }

    fn type_of(&self, node: &Node) -> DType {
        let float = self.arithmetic;
        let natural = node.integer.unwrap_or(float);
        let of_operands = self.common_integer(&node.operands).unwrap_or(float);
        match (Class::of(node.step), node.want) {
            (Class::Float | Class::FloatTest, _) => float,
            (Class::Comparison, _) | (Class::Truncating, Some(Want::Truncated(_))) => of_operands,
            (Class::Truncating | Class::Division | Class::Bitwise | Class::Cast(_), _) => natural,
            (Class::Select, Some(Want::Truncated(wanted))) => node.integer.unwrap_or(wanted),
            (_, Some(Want::Value(wanted))) if wanted.is_float() => wanted,
            (Class::Logical, Some(Want::Truth(wanted))) => wanted,
            // No integer but 0 becomes 0 as a float.
            (Class::Leaf, Some(Want::Truth(wanted))) if wanted.is_float() => wanted,
            _ => natural,
        }
    }

    fn operand_want(&self, node: &Node, place: usize) -> Want {
        match Class::of(node.step) {
            Class::Logical => Want::Truth(node.dtype),
            Class::Select if place == 0 => Want::Truth(node.dtype),
            Class::Select if node.dtype.is_integer() => Want::Truncated(node.dtype),
            Class::Cast(_) => Want::Truncated(node.dtype),
            _ => Want::Value(node.dtype),
        }
    }

    /// Gives the type of the result.
    fn write_steps(&mut self) -> DType {
        let root = self.nodes.len() - 1;
        // A `select` between an integer and a float stores each as it would store a float.
        let mut is_mixed_branch = vec![false; self.nodes.len()];
        for node in self.nodes.iter().filter(|it| it.step == Step::Select && it.integer.is_none()) {
            for &branch in &node.operands[1..] {
                is_mixed_branch[branch] = true;
            }
        }
        for (index, &is_mixed_branch) in is_mixed_branch[..root].iter().enumerate() {
            self.write_node(index);
            if let Node { dtype, want: Some(Want::Truncated(wanted)), .. } = self.nodes[index]
                && is_mixed_branch
            {
                self.saturate(dtype, wanted);
            }
            self.write_conversion(index);
        }
        self.write_node(root);
        let Node { dtype, want, .. } = self.nodes[root];
        match want {
            Some(Want::Value(wanted)) => {
                self.write_conversion(root);
                return wanted;
            }
            // With a float among the operands, storing saturates, whichever steps were exact.
            Some(Want::Truncated(_)) if dtype.is_integer() && self.arithmetic.is_float() => {
                self.saturate(dtype, self.out);
            }
            _ => {}
        }
        dtype
    }

    fn write_node(&mut self, index: usize) {
        use Unary::*;
        let Node { step, dtype, .. } = self.nodes[index];
        if let Class::Cast(target) = Class::of(step) {
            let operand = self.nodes[index].operands[0];
            return match self.nodes[operand].integer {
                Some(_) => self.wrap(dtype, target),
                None => self.saturate(dtype, target),
            };
        }
        let is_integer = dtype.is_integer();
        let step = match step {
            Step::Real(whole) if is_integer => Step::Integer(whole as i64),
            Step::Unary(ToBool) => return,
            Step::Unary(Floor | Ceil | Round | Trunc) if is_integer => return,
            Step::Unary(Relu) if is_integer => return self.with_number(Binary::Max, 0, dtype),
            Step::Unary(Not) => return self.with_number(Binary::Equal, 0, dtype),
            Step::Binary(Binary::And) => Step::Binary(Binary::Multiply),
            Step::Binary(Binary::Or) => Step::Binary(Binary::Max),
            Step::Binary(Binary::Xor) => Step::Binary(Binary::NotEqual),
            Step::Binary(Binary::Divide) if is_integer => Step::Binary(Binary::Div),
            other => other,
        };
        self.steps.push(TypedStep::Compute(step, dtype));
    }

    /// Turns a node's value into what its reader wants.
    fn write_conversion(&mut self, index: usize) {
        let Node { step, dtype: from, want, .. } = self.nodes[index];
        let Some(Want::Value(to) | Want::Truth(to) | Want::Truncated(to)) = want else { return };
        let is_truth =
            matches!(Class::of(step), Class::Comparison | Class::Logical | Class::FloatTest);
        if matches!(want, Some(Want::Truth(_))) && !is_truth {
            self.with_number(Binary::NotEqual, 0, from);
        }
        if from != to {
            self.steps.push(TypedStep::Convert { from, to });
        }
    }

    /// Applies `operator` to the top value and `number`.
    fn with_number(&mut self, operator: Binary, number: i128, dtype: DType) {
        self.steps.push(TypedStep::Compute(Step::Integer(number as i64), dtype));
        self.steps.push(TypedStep::Compute(Step::Binary(operator), dtype));
    }

    /// Clamps the top value, of the integer type `dtype`, to the range of `target`.
    fn saturate(&mut self, dtype: DType, target: DType) {
        let (Some(own), Some(range)) = (dtype.integer_range(), target.integer_range()) else {
            return;
        };
        if range.start() > own.start() {
            self.with_number(Binary::Max, *range.start(), dtype);
        }
        if range.end() < own.end() {
            self.with_number(Binary::Min, *range.end(), dtype);
        }
    }

    /// Keeps those bits of the top value that `target` has.
    fn wrap(&mut self, dtype: DType, target: DType) {
        let Some(range) = target.integer_range().filter(|_| target != dtype) else { return };
        let (least, greatest) = range.into_inner();
        self.with_number(Binary::Subtract, least, dtype);
        self.with_number(Binary::BitAnd, greatest - least, dtype);
        self.with_number(Binary::Add, least, dtype);
    }
}

fn leaf_integer(step: Step, inputs: &[DType]) -> Option<DType> {
    match step {
        Step::Real(number) => (number.fract() == 0.0 && number < 2f64.powi(63)).then_some(I64),
        Step::Input(input) => inputs[input].is_integer().then(|| inputs[input].arithmetic()),
        _ => Some(I64),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType::{F32, U8};
    use crate::expr::Scope;

    /// The steps of `text` over the `f32` input `x` and the `i64` input `n`, each with its type.
    fn typed(text: &str, out: DType) -> Result<String, String> {
        let expr = Expr::parse(text, Scope { inputs: &["x", "n"], rank: 1, integer: false })?;
        let typed = TypedExpr::new(&expr, &[F32, I64], out)?;
        let words = typed.steps().iter().map(|step| match *step {
            TypedStep::Compute(Step::Input(input), dtype) => {
                format!("{}:{dtype}", ["x", "n"][input])
            }
            TypedStep::Compute(Step::Real(number), _) => number.to_string(),
            TypedStep::Compute(Step::Integer(number), _) => number.to_string(),
            TypedStep::Compute(Step::Index(_), dtype) => format!("index:{dtype}"),
            TypedStep::Compute(Step::Unary(it), dtype) => format!("{}:{dtype}", it.name()),
            TypedStep::Compute(Step::Binary(it), dtype) => format!("{}:{dtype}", it.name()),
            TypedStep::Compute(Step::Select, dtype) => format!("select:{dtype}"),
            TypedStep::Convert { to, .. } => format!("as:{to}"),
        });
        Ok(words.collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn integers_stay_integers_on_their_way_to_an_integer_or_a_comparison() {
        for (text, out, expected) in [
            ("select(x > 0, n, -1)", I64, "x:f32 0 >:f32 as:i64 n:i64 1 -:i64 select:i64"),
            ("select(x > 0, n, x)", I64, "x:f32 0 >:f32 as:i64 n:i64 x:f32 as:i64 select:i64"),
            ("(n == 3) * x", F32, "n:i64 3 ==:i64 as:f32 x:f32 *:f32"),
            (
                "select(x, n, x)",
                U64,
                "x:f32 0 !=:f32 as:u64 n:i64 0 max:i64 as:u64 x:f32 as:u64 select:u64",
            ),
            ("n / 2", I64, "n:i64 2 div:i64"),
            ("n + 1", U8, "n:i64 1 +:i64 0 max:i64 255 min:i64"),
        ] {
            assert_eq!(typed(text, out).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn integers_on_their_way_to_a_float_neither_wrap_nor_truncate() {
        assert_eq!(typed("n * n / 2", F32).unwrap(), "n:f32 n:f32 *:f32 2 /:f32");
        assert_eq!(typed("n / 2 * 2", I64).unwrap(), "n:f32 2 /:f32 2 *:f32");
    }

    #[test]
    fn a_float_has_no_bits() {
        assert!(typed("bit_and(x, 1)", F32).unwrap_err().contains("cast it first"));
        assert!(typed("bit_and(i32(x), 1)", F32).is_ok());
    }
}
