//! Sorting, and the first few of a sorted row.

use super::fields::{Checked, Fields};
use crate::{Layout, Operand};

/// A stable sort along the last axis, in which NaN is the largest value.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sort {
    pub x: Operand,
    /// The first `kept` values of each sorted row.
    pub out: Operand,
    /// Where in its row each of those was.
    pub indices: Option<Operand>,
    pub descending: bool,
    /// The length of a row of `x`.
    pub length: usize,
    /// The length of a row of `out`.
    pub kept: usize,
}

impl Sort {
    pub(super) fn parse(fields: &mut Fields<'_>) -> Checked<Self> {
        let x = fields.operand("x")?;
        let out = fields.operand("out")?;
        x.expect_real()?;
        x.expect_rank(1..=Layout::MAX_RANK)?;
        out.expect_type(&[x.dtype])?;
        out.expect_rank(x.rank()..=x.rank())?;
        let last = x.rank() - 1;
        let length = x.shape[last];
        let kept = out.shape[last];
        out.expect(out.shape[..last] == x.shape[..last] && kept <= length, || {
            format!("have the shape {:?}, or that with a shorter last axis", x.shape)
        })?;
        let indices = fields.optional("indices");
        if let Some(indices) = &indices {
            indices.expect_positions_below(length)?;
            indices.expect_shape(&out.shape)?;
        }
        Ok(Self { x, out, indices, descending: fields.flag("descending")?, length, kept })
    }
}
