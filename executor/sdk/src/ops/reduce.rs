//! Reductions, and the running ones of `scan`.

use super::Op;
use super::fields::{Checked, Fields, INDICES, Invalid, required};
use crate::expr::named;
use crate::{DType, Layout, Operand};

named! {
    /// What a [`Reduce`] keeps. NaN wins `max`, `min` and `argmax`.
    ReduceMode { Sum "sum", Mean "mean", Max "max", Min "min", Argmax "argmax" }
}

named! {
    /// What a [`Reduction`] keeps. NaN wins the extremes and their positions.
    ReductionMode {
        Sum "sum", Mean "mean", Product "product", Max "max", Min "min", Argmax "argmax",
        Argmin "argmin",
    }
}

impl ReductionMode {
    /// Whether the result is a position, and not a value.
    pub fn is_position(self) -> bool {
        matches!(self, Self::Argmax | Self::Argmin)
    }
}

impl From<ReduceMode> for ReductionMode {
    fn from(mode: ReduceMode) -> Self {
        match mode {
            ReduceMode::Sum => Self::Sum,
            ReduceMode::Mean => Self::Mean,
            ReduceMode::Max => Self::Max,
            ReduceMode::Min => Self::Min,
            ReduceMode::Argmax => Self::Argmax,
        }
    }
}

/// A reduction of floats over some axes, in one of the common modes.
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

/// A reduction of any real type, in any mode.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Reduction {
    pub x: Operand,
    pub out: Operand,
    pub mode: ReductionMode,
    /// The axes of `x` that `out` has too.
    pub kept: Layout,
    /// The axes of `x` that are reduced.
    pub reduced: Layout,
}

impl From<Reduce> for Reduction {
    fn from(Reduce { x, out, mode, kept, reduced }: Reduce) -> Self {
        Self { x, out, mode: mode.into(), kept, reduced }
    }
}

impl Reduction {
    pub(super) fn parse(fields: &mut Fields<'_>) -> Checked<Self> {
        let x = fields.operand("x")?;
        let out = fields.operand("out")?;
        let mode: ReductionMode = fields.mode()?;
        let axes = required("axes", fields.list("axes", 0)?)?;
        x.expect_real()?;
        x.expect(mode != ReductionMode::Mean || x.dtype.is_float(), || {
            "be a float to have a mean".to_owned()
        })?;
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
        if mode.is_position() && axes.len() != 1 {
            return wrong(format!("`{}` takes one axis", mode.name()));
        }
        if reduced.is_empty() && !matches!(mode, ReductionMode::Sum | ReductionMode::Product) {
            let rule = "those hold no element, and only `sum` and `product` may reduce nothing";
            return wrong(rule.to_owned());
        }
        if mode.is_position() {
            out.expect_positions_below(reduced.len())?;
        } else {
            out.expect_type(&[x.dtype])?;
        }
        out.expect_shape(&kept.shape)?;
        Ok(Self { x, out, mode, kept, reduced })
    }

    pub(super) fn into_op(self) -> Op {
        let common = ReduceMode::ALL.iter().find(|&&mode| self.mode == mode.into());
        match common {
            Some(&mode) if self.x.dtype.is_float() => {
                let Self { x, out, kept, reduced, .. } = self;
                Op::Reduce(Reduce { x, out, mode, kept, reduced })
            }
            _ => Op::Reduction(self),
        }
    }
}

impl Operand {
    /// Checks that it has an index type which holds each position below `count`.
    pub(super) fn expect_positions_below(&self, count: usize) -> Checked {
        self.expect_type(if count > 1 << 31 { &[DType::I64] } else { INDICES })
    }
}

named! {
    /// What a scan accumulates.
    ScanMode { Sum "sum", Product "product" }
}

/// The running sum or product along the last axis.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Scan {
    pub x: Operand,
    pub out: Operand,
    pub mode: ScanMode,
    /// Whether it runs from the end of each row.
    pub reverse: bool,
    /// Whether each result leaves its own element out.
    pub exclusive: bool,
}

impl Scan {
    pub(super) fn parse(fields: &mut Fields<'_>) -> Checked<Self> {
        let x = fields.operand("x")?;
        x.expect_real()?;
        x.expect_rank(1..=Layout::MAX_RANK)?;
        Ok(Self {
            out: fields.exactly("out", x.dtype, &x.shape)?,
            mode: fields.mode()?,
            reverse: fields.flag("reverse")?,
            exclusive: fields.flag("exclusive")?,
            x,
        })
    }
}
