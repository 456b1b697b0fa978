//! The ops that work along the last axis: normalization and softmax.

use super::fields::{Checked, FLOATS, Fields, Invalid};
use crate::expr::named;
use crate::{Layout, Operand};

named! {
    /// Whether a row's mean is taken off (`layer`) or not (`rms`).
    NormMode { Layer "layer", Rms "rms" }
}

/// Normalizes each row of `x + residual`, then scales and shifts it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Norm {
    pub x: Operand,
    pub residual: Option<Operand>,
    pub scale: Option<Operand>,
    pub bias: Option<Operand>,
    pub out: Operand,
    /// Receives `x + residual`.
    pub sum: Option<Operand>,
    pub mode: NormMode,
    pub epsilon: f64,
}

fn rows(fields: &Fields<'_>) -> Checked<(Operand, Operand)> {
    let x = fields.operand("x")?;
    x.expect_type(FLOATS)?;
    x.expect_rank(1..=Layout::MAX_RANK)?;
    let out = fields.exactly("out", x.dtype, &x.shape)?;
    Ok((x, out))
}

impl Norm {
    pub(super) fn parse(fields: &mut Fields<'_>) -> Checked<Self> {
        let (x, out) = rows(fields)?;
        let row = &x.shape[x.rank() - 1..];
        let epsilon = fields.real("epsilon")?.unwrap_or(1e-5);
        if epsilon < 0.0 {
            return Err(Invalid::new("epsilon", format!("is {epsilon}, but must not be negative")));
        }
        Ok(Self {
            residual: fields.optional_exactly("residual", x.dtype, &x.shape)?,
            sum: fields.optional_exactly("sum", x.dtype, &x.shape)?,
            scale: fields.optional_exactly("scale", x.dtype, row)?,
            bias: fields.optional_exactly("bias", x.dtype, row)?,
            mode: fields.mode()?,
            x,
            out,
            epsilon,
        })
    }
}

/// The softmax of each row, or its logarithm.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Softmax {
    pub x: Operand,
    pub out: Operand,
    pub log: bool,
}

impl Softmax {
    pub(super) fn parse(fields: &mut Fields<'_>) -> Checked<Self> {
        let (x, out) = rows(fields)?;
        Ok(Self { x, out, log: fields.flag("log")? })
    }
}
