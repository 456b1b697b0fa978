//! Generates the kernel of an expression. Copies, fills and epilogues are expressions too.

use stream_executor_sdk::expr::{Expr, Scope, Step, TypedExpr, TypedStep};
use stream_executor_sdk::ops::{Activation, Map};
use stream_executor_sdk::{DType, Error, Layout, Result};

use super::source::{has_runs_of, is_packed, longest_run};
use super::{Planner, Source, prelude};
use crate::pipeline::Tensor;

/// The maps that a kernel applies to what it reads and to what it writes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Neighbours<'a> {
    /// Its dense `out` is the kernel's input, and is not stored.
    pub before: Option<&'a Map>,
    pub after: Option<Consumer<'a>>,
}

/// A map that takes a kernel's dense result, which is not stored.
#[derive(Clone, Copy)]
pub(crate) struct Consumer<'a> {
    pub map: &'a Map,
    /// The place of the result among the map's inputs.
    pub input: usize,
}

impl Planner<'_> {
    pub fn map(&mut self, op: &Map) -> Result<()> {
        let inputs: Vec<_> = op.inputs.iter().map(Tensor::from).collect();
        self.launch(kernel(&op.typed, &inputs, &Tensor::from(&op.out), None)?)
    }

    /// Computes `out` from an expression that this crate wrote. Inputs broadcast to it, and complex
    /// tensors are taken part by part.
    pub fn assign(&mut self, out: &Tensor, text: &str, inputs: &[(&str, &Tensor)]) -> Result<()> {
        self.assign_activated(out, text, inputs, None)
    }

    /// As [`Self::assign`], with a product's activation after the expression.
    pub fn assign_activated(
        &mut self,
        out: &Tensor,
        text: &str,
        inputs: &[(&str, &Tensor)],
        activation: Option<Activation>,
    ) -> Result<()> {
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
        self.launch(kernel(&expr, &inputs, &out, activation)?)
    }

    pub fn copy(&mut self, to: &Tensor, from: &Tensor) -> Result<()> {
        self.assign(to, "x", &[("x", from)])
    }
}

fn kernel(
    expr: &TypedExpr,
    inputs: &[Tensor],
    out: &Tensor,
    activation: Option<Activation>,
) -> Result<Source> {
    // An input that has no such runs is read one element at a time. Only a narrow one makes the runs
    // longer than a vector of the result.
    let read = inputs.iter().enumerate().filter(|&(place, _)| reads(expr, place));
    let common = longest_run(out.len(), read.map(|(_, input)| input).chain([out]));
    let lanes = common.max(longest_run(out.len(), [out]));
    let mut source = source(expr, inputs, &[], out, lanes)?;
    source.flag("IS_KERNEL", true).tensor("out", out).run("out", out, lanes);
    source.activation(activation, out.dtype)?.flag("HAS_ACTIVATION", activation.is_some());
    source.argument("COUNT", out.len()).items(out.len() / lanes);
    Ok(source)
}

impl Source {
    /// A part with the method `evaluate`. The surrounding kernel has the values of the inputs at the
    /// places in `given`.
    pub(super) fn map_part(map: &Map, given: &[usize], lanes: usize) -> Result<Self> {
        let mut part = part(map, given, lanes)?;
        part.tensor("out", None);
        Ok(part)
    }

    /// Includes the part `before`, which computes the runs of `lanes` that the kernel would read
    /// from `x`.
    pub(super) fn include_before(
        &mut self,
        map: Option<&Map>,
        x: &Tensor,
        lanes: usize,
    ) -> Result<&mut Self> {
        if map.is_some() && lanes > 1 && !is_packed(x, lanes) {
            return Err(Error::Unsupported("the map's result is read out of order".to_owned()));
        }
        let part = map.map(|map| Self::map_part(map, &[], lanes)).transpose()?;
        Ok(self.include("before", part))
    }

    /// Includes the part `after`, whose method `write` takes runs of `lanes` results.
    pub(super) fn include_after(
        &mut self,
        consumer: Option<Consumer<'_>>,
        lanes: usize,
    ) -> Result<&mut Self> {
        let part = consumer.map(|consumer| Self::writing_map_part(consumer, lanes)).transpose()?;
        Ok(self.include("after", part))
    }

    /// Includes a product's epilogue as the part `epilogue`, for runs of `lanes` results.
    pub(super) fn epilogue(&mut self, map: Option<&Map>, lanes: usize) -> Result<&mut Self> {
        let part = map.map(|map| Self::map_part(map, &[0], lanes)).transpose()?;
        Ok(self.include("epilogue", part))
    }

    fn writing_map_part(Consumer { map, input }: Consumer<'_>, lanes: usize) -> Result<Self> {
        let out = Tensor::from(&map.out);
        if !has_runs_of(&out, lanes) {
            return Err(Error::Unsupported("the map's result is too scattered".to_owned()));
        }
        let mut part = part(map, &[input], lanes)?;
        part.tensor("out", &out).run("out", &out, lanes);
        Ok(part)
    }
}

fn part(map: &Map, given: &[usize], lanes: usize) -> Result<Source> {
    let inputs: Vec<_> = map.inputs.iter().map(Tensor::from).collect();
    let mut part = source(&map.typed, &inputs, given, &map.out, lanes)?;
    part.flag("IS_KERNEL", false).allow_index(map.out.len());
    Ok(part)
}

fn reads(expr: &TypedExpr, input: usize) -> bool {
    let is_it =
        |step: &TypedStep| matches!(*step, TypedStep::Compute(Step::Input(it), _) if it == input);
    expr.steps().iter().any(is_it)
}

fn source(
    expr: &TypedExpr,
    inputs: &[Tensor],
    given: &[usize],
    out: &Layout,
    lanes: usize,
) -> Result<Source> {
    let mut source = Source::new("map", include_str!("map.cu"), expr.result());
    let mut read_inputs = String::new();
    for (place, input) in inputs.iter().enumerate().filter(|&(place, _)| reads(expr, place)) {
        let name = format!("in{place}");
        let wide = input.dtype.arithmetic();
        read_inputs += &format!("Values<{wide}, LANES> {name}_values; ");
        read_inputs += &if let Some(slot) = given.iter().position(|&it| it == place) {
            let stored = prelude::type_name(input.dtype);
            format!("{name}_values = as_if_stored<{stored}, {wide}>(given[{slot}]); ")
        } else if has_runs_of(input, lanes) {
            source.tensor(&name, input).run(&name, input, lanes);
            format!("{name}_values = {name}_run::read<{wide}>({name} + {name}_at(first)); ")
        } else {
            source.tensor(&name, input);
            format!(
                "SE_UNROLLED(i, LANES) {name}_values.at[i] = load({name}[{name}_at(first + i)]); "
            )
        };
    }
    source.define("LANES", lanes).define("READ_INPUTS", read_inputs);
    source.define("EVALUATE", statements(expr, out)?);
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
