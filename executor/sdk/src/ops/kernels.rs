//! The ops that need no math library: expressions, reductions and indexing.

use super::fields::{Checked, FLOATS, Fields, INDICES, Invalid, required};
use crate::expr::{Expr, Scope, is_identifier, named};
use crate::{DType, Layout, Operand};

/// An expression at each element of `out`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Map {
    /// Broadcast to the shape of `out`.
    pub inputs: Vec<Operand>,
    pub out: Operand,
    pub expr: Expr,
    /// The type of the arithmetic: `i64`, `f64` or `f32`.
    pub arithmetic: DType,
}

impl Map {
    /// The input `a` of an expression is the operand `inputs.a` of a descriptor.
    pub const INPUT_PREFIX: &str = "inputs.";

    /// The shape that all of `shapes` broadcast to, if there is one.
    #[doc(hidden)]
    pub fn shape<'a>(shapes: impl IntoIterator<Item = &'a [usize]>) -> Option<Vec<usize>> {
        let mut reversed = Vec::new();
        for shape in shapes {
            reversed.resize(reversed.len().max(shape.len()), 1);
            for (common, &size) in reversed.iter_mut().zip(shape.iter().rev()) {
                match (*common, size) {
                    (1, _) => *common = size,
                    (common, size) if size == 1 || size == common => {}
                    _ => return None,
                }
            }
        }
        reversed.reverse();
        Some(reversed)
    }

    /// The type of the arithmetic among operands of these types.
    #[doc(hidden)]
    pub fn arithmetic(types: impl IntoIterator<Item = DType>) -> DType {
        let mut arithmetic = DType::I64;
        for dtype in types {
            match dtype {
                DType::F64 => return DType::F64,
                DType::F16 | DType::Bf16 | DType::F32 => arithmetic = DType::F32,
                DType::I32 | DType::I64 | DType::U8 => {}
                // `parse` refuses a complex operand, so no kernel gets this answer.
                DType::C64 | DType::C128 => arithmetic = DType::F32,
            }
        }
        arithmetic
    }

    pub(super) fn parse(fields: &mut Fields<'_>) -> Checked<Self> {
        let out = fields.operand("out")?;
        out.expect_real()?;
        let mut inputs = Vec::new();
        let mut names = Vec::new();
        for operand in &fields.descriptor.operands {
            let Some(name) = operand.name.strip_prefix(Self::INPUT_PREFIX) else { continue };
            if !is_identifier(name) {
                let reason = "needs a name of letters, digits and `_`, with no digit first";
                return Err(Invalid::new(&operand.name, reason));
            }
            operand.expect_real()?;
            let Some(layout) = operand.broadcast(&out.shape) else {
                return Err(operand.mismatch(&format!("broadcast to `out`, {:?}", out.shape)));
            };
            inputs.push(Operand { layout, ..operand.clone() });
            names.push(name);
        }
        if inputs.len() > Expr::MAX_INPUTS {
            let reason = format!("has {} entries; the limit is {}", inputs.len(), Expr::MAX_INPUTS);
            return Err(Invalid::new("inputs", reason));
        }
        let arithmetic = Self::arithmetic(inputs.iter().chain([&out]).map(|operand| operand.dtype));
        let scope = Scope { inputs: &names, rank: out.rank(), integer: arithmetic.is_integer() };
        let expr = Expr::parse(fields.text("expr")?, scope).map_err(|e| Invalid::new("expr", e))?;
        Ok(Self { inputs, out, expr, arithmetic })
    }
}

named! {
    /// What a reduction keeps. NaN wins `max`, `min` and `argmax`.
    ReduceMode { Sum "sum", Mean "mean", Max "max", Min "min", Argmax "argmax" }
}

/// A reduction over some axes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Reduce {
    pub x: Operand,
    pub out: Operand,
    pub mode: ReduceMode,
    /// The axes of `x` that `out` has too.
    pub kept: Layout,
    /// The axes of `x` that are reduced.
    pub reduced: Layout,
}

impl Reduce {
    pub(super) fn parse(fields: &mut Fields<'_>) -> Checked<Self> {
        let x = fields.operand("x")?;
        let out = fields.operand("out")?;
        let mode = fields.mode()?;
        let axes = required("axes", fields.list("axes", 0)?)?;
        x.expect_type(FLOATS)?;
        let part = |reduced: bool| {
            let chosen = x.axes().enumerate().filter(|(axis, _)| axes.contains(axis) == reduced);
            let (shape, strides): (Vec<_>, Vec<_>) = chosen.map(|(_, axis)| axis).unzip();
            Layout::strided(x.dtype, shape, strides)
        };
        let kept = part(false);
        let reduced = part(true);
        let wrong = |rule: String| Err(Invalid::new("axes", format!("is {axes:?}, but {rule}")));
        if reduced.rank() != axes.len() {
            return wrong(format!("must name different axes below {}", x.rank()));
        }
        if mode == ReduceMode::Argmax && axes.len() != 1 {
            return wrong("`argmax` takes one axis".to_owned());
        }
        if mode != ReduceMode::Sum && reduced.is_empty() {
            return wrong("those hold no element, and only `sum` may reduce nothing".to_owned());
        }
        match mode {
            ReduceMode::Argmax if reduced.len() > 1 << 31 => out.expect_type(&[DType::I64])?,
            ReduceMode::Argmax => out.expect_type(INDICES)?,
            ReduceMode::Sum | ReduceMode::Mean | ReduceMode::Max | ReduceMode::Min => {
                out.expect_type(&[x.dtype])?
            }
        }
        out.expect_shape(&kept.shape)?;
        Ok(Self { x, out, mode, kept, reduced })
    }
}

/// The rows of `table` at `indices`, which are clamped into range.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gather {
    pub table: Operand,
    pub indices: Operand,
    pub out: Operand,
}

impl Gather {
    pub(super) fn parse(fields: &mut Fields<'_>) -> Checked<Self> {
        let table = fields.operand("table")?;
        let indices = fields.operand("indices")?;
        table.expect_real()?;
        table.expect_rank(1..=Layout::MAX_RANK)?;
        indices.expect_type(INDICES)?;
        let out =
            fields.exactly("out", table.dtype, &[&indices.shape, &table.shape[1..]].concat())?;
        table.expect(out.is_empty() || !table.is_empty(), || "have a row to take".to_owned())?;
        Ok(Self { table, indices, out })
    }
}

/// Replaces the rows of `out` at `indices`. An index out of range is dropped.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Scatter {
    pub updates: Operand,
    pub indices: Operand,
    pub out: Operand,
}

impl Scatter {
    pub(super) fn parse(fields: &mut Fields<'_>) -> Checked<Self> {
        let indices = fields.operand("indices")?;
        let out = fields.operand("out")?;
        out.expect_real()?;
        out.expect_rank(1..=Layout::MAX_RANK)?;
        indices.expect_type(INDICES)?;
        indices.expect_rank(1..=1)?;
        let shape = [&indices.shape, &out.shape[1..]].concat();
        Ok(Self { updates: fields.exactly("updates", out.dtype, &shape)?, indices, out })
    }
}
