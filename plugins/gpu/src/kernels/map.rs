//! Generates the kernel of an expression. Copies, fills and epilogues are expressions too.

use stream_executor_sdk::expr::{Expr, Scope, Step, TypedExpr, TypedStep};
use stream_executor_sdk::ops::Map;
use stream_executor_sdk::{DType, Error, Layout, Result};

use super::{Planner, Source, prelude};
use crate::pipeline::Tensor;

impl Planner<'_> {
    pub fn map(&mut self, op: &Map) -> Result<()> {
        let inputs: Vec<_> = op.inputs.iter().map(Tensor::from).collect();
        self.launch(&source(&op.typed, &inputs, &Tensor::from(&op.out))?)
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
        let types: Vec<_> = inputs.iter().map(|input| input.dtype).collect();
        let expr = Expr::parse(text, scope)
            .and_then(|expr| TypedExpr::new(&expr, &types, out.dtype))
            .map_err(|reason| Error::Failed(format!("`{text}` {reason}")))?;
        self.launch(&source(&expr, &inputs, &out)?)
    }

    pub fn copy(&mut self, to: &Tensor, from: &Tensor) -> Result<()> {
        self.assign(to, "x", &[("x", from)])
    }
}

fn source(expr: &TypedExpr, inputs: &[Tensor], out: &Tensor) -> Result<Source> {
    let names: Vec<_> = (0..inputs.len()).map(|input| format!("in{input}")).collect();
    let mut tensors = Vec::new();
    let mut reads = String::new();
    for (index, (name, input)) in names.iter().zip(inputs).enumerate() {
        let is_read = |step: &TypedStep| matches!(*step, TypedStep::Compute(Step::Input(it), _) if it == index);
        if expr.steps().iter().any(is_read) {
            tensors.push((name.as_str(), Some(input)));
            let wide = input.dtype.arithmetic();
            reads += &format!(
                "const auto {name}_values = {name}_run::read<{wide}>({name} + {name}_at(first)); "
            );
        }
    }
    tensors.push(("out", Some(out)));

    let mut source = Source::new("map", include_str!("map.cu"), expr.result());
    let lanes = source.runs(out.len(), &tensors);
    source.argument("COUNT", out.len()).items(out.len() / lanes);
    source.define("READ_INPUTS", reads).define("EVALUATE", statements(expr, out)?);
    Ok(source)
}

/// A C++ statement for each step of `expr`, so that even the longest expression is not nested.
fn statements(expr: &TypedExpr, out: &Layout) -> Result<String> {
    let mut text = String::new();
    let mut stack: Vec<String> = Vec::new();
    for (number, &step) in expr.steps().iter().enumerate() {
        let (value, dtype) = match step {
            TypedStep::Compute(step, dtype) => {
                let operands = stack.split_off(stack.len() - step.operands());
                (computation(step, dtype, &operands, out)?, dtype)
            }
            TypedStep::Convert { to, .. } => {
                (format!("convert<{to}>({})", stack.pop().unwrap_or_default()), to)
            }
        };
        text += &format!("const {dtype} v{number} = ({dtype})({value}); ");
        stack.push(format!("v{number}"));
    }
    Ok(format!("{text}results.at[lane] = {};", stack.concat()))
}

/// The C++ of one step, whose operands are variables of the type `dtype`.
fn computation(step: Step, dtype: DType, operands: &[String], out: &Layout) -> Result<String> {
    Ok(match step {
        Step::Real(value) if value.is_finite() => format!("{value:e}"),
        Step::Real(_) => "infinity()".to_owned(),
        Step::Integer(value) => format!("(i64){}ULL", value as u64),
        Step::Input(input) => format!("in{input}_values.at[lane]"),
        Step::Index(axis) => {
            let period: usize = out.shape[axis + 1..].iter().product();
            let position = format!("(first + lane) / Index({})", period.max(1));
            // The outermost axis never wraps, so the kernel serves any length of it.
            let is_outermost = out.shape[..axis].iter().all(|&size| size == 1);
            if is_outermost {
                position
            } else {
                format!("{position} % Index({})", out.shape[axis].max(1))
            }
        }
        Step::Unary(operator) => prelude::unary(operator, dtype, &operands[0])?,
        Step::Binary(operator) => prelude::binary(operator, dtype, &operands[0], &operands[1])?,
        Step::Select => format!("{} != 0 ? {} : {}", operands[0], operands[1], operands[2]),
    })
}
