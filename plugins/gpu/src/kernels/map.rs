//! Generates the kernel of an expression. Copies, fills and epilogues are expressions too.

use stream_executor_sdk::expr::{Expr, Scope, Step};
use stream_executor_sdk::ops::Map;
use stream_executor_sdk::{DType, Error, Layout, Result};

use super::{Planner, Source, prelude};
use crate::pipeline::Tensor;

impl Planner<'_> {
    pub fn map(&mut self, op: &Map) -> Result<()> {
        let inputs: Vec<_> = op.inputs.iter().map(Tensor::from).collect();
        self.launch(&source(&op.expr, op.arithmetic, &inputs, &Tensor::from(&op.out))?)
    }

    /// Computes `out` from an expression that this crate wrote. Inputs broadcast to it, and complex
    /// tensors are taken part by part.
    pub fn assign(&mut self, out: &Tensor, text: &str, inputs: &[(&str, &Tensor)]) -> Result<()> {
        let names: Vec<_> = inputs.iter().map(|&(name, _)| name).collect();
        let inputs: Vec<_> =
            inputs.iter().map(|(_, input)| input.broadcast(&out.shape).as_real()).collect();
        let out = out.as_real();
        let arithmetic = Map::arithmetic(inputs.iter().chain([&out]).map(|tensor| tensor.dtype));
        let scope = Scope { inputs: &names, rank: out.rank(), integer: arithmetic.is_integer() };
        let expr = Expr::parse(text, scope)
            .map_err(|reason| Error::Failed(format!("`{text}` {reason}")))?;
        self.launch(&source(&expr, arithmetic, &inputs, &out)?)
    }

    pub fn copy(&mut self, to: &Tensor, from: &Tensor) -> Result<()> {
        self.assign(to, "x", &[("x", from)])
    }
}

fn source(expr: &Expr, arithmetic: DType, inputs: &[Tensor], out: &Tensor) -> Result<Source> {
    let names: Vec<_> = (0..inputs.len()).map(|input| format!("in{input}")).collect();
    let mut tensors = Vec::new();
    let mut reads = String::new();
    for (index, (name, input)) in names.iter().zip(inputs).enumerate() {
        if expr.steps().contains(&Step::Input(index)) {
            tensors.push((name.as_str(), Some(input)));
            reads += &format!(
                "const auto {name}_values = {name}_run::read<Real>({name} + {name}_at(first)); "
            );
        }
    }
    tensors.push(("out", Some(out)));

    let mut source = Source::new("map", include_str!("map.cu"), arithmetic);
    let lanes = source.runs(out.len(), &tensors);
    source.sizes(&[("COUNT", out.len())]).items(out.len() / lanes);
    source
        .define("READ_INPUTS", reads)
        .define("EVALUATE", statements(expr, arithmetic, &out.shape)?);
    Ok(source)
}

/// A C++ statement for each step of `expr`, so that even the longest expression is not nested.
fn statements(expr: &Expr, arithmetic: DType, shape: &[usize]) -> Result<String> {
    let periods = Layout::dense(arithmetic, shape).strides;
    let mut text = String::new();
    let mut stack: Vec<String> = Vec::new();
    for (number, step) in expr.steps().iter().enumerate() {
        let mut pop = || stack.pop().expect("parsing has counted the operands");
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
            Step::Unary(operator) => prelude::unary(operator, arithmetic, &pop())?,
            Step::Binary(operator) => {
                let right = pop();
                let left = pop();
                prelude::binary(operator, arithmetic, &left, &right)?
            }
            Step::Select => {
                let otherwise = pop();
                let chosen = pop();
                let condition = pop();
                format!("{condition} != 0 ? {chosen} : {otherwise}")
            }
        };
        text += &format!("const Real v{number} = (Real)({value}); ");
        stack.push(format!("v{number}"));
    }
    Ok(format!("{text}results.at[lane] = {};", stack.concat()))
}
