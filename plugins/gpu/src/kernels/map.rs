//! Generates the kernel of an expression. Copies, fills and epilogues are expressions too.

use stream_executor_sdk::expr::{Binary, Expr, Scope, Step, Unary};
use stream_executor_sdk::ops::Map;
use stream_executor_sdk::{DType, Error, Layout, Result};

use super::{Planner, Source};
use crate::pipeline::Tensor;

impl Planner<'_> {
    pub fn map(&mut self, op: &Map) -> Result<()> {
        let inputs: Vec<_> = op.inputs.iter().map(Tensor::from).collect();
        self.launch(&source(&op.expr, op.arithmetic, &inputs, &(&op.out).into()))
    }

    /// Computes `out` from an expression that this crate wrote. Inputs broadcast to it, and complex
    /// tensors are taken part by part.
    pub fn assign(&mut self, out: &Tensor, text: &str, inputs: &[(&str, &Tensor)]) -> Result<()> {
        let (names, inputs): (Vec<_>, Vec<_>) = inputs
            .iter()
            .map(|(name, input)| (*name, input.broadcast(&out.shape).as_real()))
            .unzip();
        let out = out.as_real();
        let arithmetic = Map::arithmetic(inputs.iter().chain([&out]).map(|tensor| tensor.dtype));
        let scope = Scope { inputs: &names, rank: out.rank(), integer: arithmetic.is_integer() };
        let expr = Expr::parse(text, scope)
            .map_err(|reason| Error::Failed(format!("`{text}` {reason}")))?;
        self.launch(&source(&expr, arithmetic, &inputs, &out))
    }

    pub fn copy(&mut self, to: &Tensor, from: &Tensor) -> Result<()> {
        self.assign(to, "x", &[("x", from)])
    }
}

fn source(expr: &Expr, arithmetic: DType, inputs: &[Tensor], out: &Tensor) -> Source {
    let names: Vec<_> = (0..inputs.len()).map(|input| format!("in{input}")).collect();
    let is_used = |input: &usize| expr.steps().contains(&Step::Input(*input));
    let used = (0..inputs.len())
        .filter(is_used)
        .map(|input| (names[input].as_str(), Some(&inputs[input])));
    let reads: String = used
        .clone()
        .map(|(name, _)| {
            format!(
                "const auto {name}_values = {name}_run::read<Real>({name} + {name}_at(first)); "
            )
        })
        .collect();

    let mut source = Source::new("map", include_str!("map.cu"), arithmetic);
    let lanes = source.runs(out.len(), &used.chain([("out", Some(out))]).collect::<Vec<_>>());
    source.sizes(&[("COUNT", out.len())]).items(out.len() / lanes);
    source
        .define("READ_INPUTS", reads)
        .define("EVALUATE", statements(expr, arithmetic, &out.shape));
    source
}

/// A statement for each step, which keeps even the longest expression flat.
fn statements(expr: &Expr, arithmetic: DType, shape: &[usize]) -> String {
    let periods = Layout::dense(arithmetic, shape).strides;
    // Signed overflow is undefined in C++, and wraps in a program.
    let wrapping = if arithmetic.is_integer() { "(unsigned long long)" } else { "" };
    let (mut text, mut stack) = (String::new(), Vec::new());
    for (number, step) in expr.steps().iter().enumerate() {
        let mut pop = || stack.pop().unwrap_or_default();
        let value = match *step {
            Step::Real(value) if value.is_finite() => format!("{value:e}"),
            Step::Real(_) => "infinity()".to_owned(),
            Step::Integer(value) => format!("{value}LL"),
            Step::Input(input) => format!("in{input}_values.at[lane]"),
            Step::Index(axis) => format!(
                "(first + lane) / Index({}) % Index({})",
                periods[axis].max(1),
                shape[axis].max(1)
            ),
            Step::Unary(Unary::Negate) => format!("-{wrapping}{}", pop()),
            Step::Unary(function) => format!("op_{}({})", function.name(), pop()),
            Step::Binary(operation) => match (operation, pop(), pop()) {
                (Binary::Pow, b, a) => format!("op_pow({a}, {b})"),
                (Binary::Min, b, a) => format!("smaller({a}, {b})"),
                (Binary::Max, b, a) => format!("larger({a}, {b})"),
                (Binary::Add | Binary::Subtract | Binary::Multiply, b, a) => {
                    format!("{wrapping}{a} {} {b}", operation.name())
                }
                (_, b, a) => format!("{a} {} {b}", operation.name()),
            },
            Step::Select => {
                let (otherwise, chosen, condition) = (pop(), pop(), pop());
                format!("{condition} != 0 ? {chosen} : {otherwise}")
            }
        };
        text += &format!("const Real v{number} = (Real)({value}); ");
        stack.push(format!("v{number}"));
    }
    format!("{text}results.at[lane] = {};", stack.concat())
}
