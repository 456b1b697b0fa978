//! Scaled dot-product attention.

use super::Precision;
use super::fields::{Checked, Fields};
use crate::{DType, Operand};

/// Attention with grouped heads, a length for each sequence, and an optional causal mask.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attention {
    /// `[batch, queries, heads, depth]`.
    pub q: Operand,
    /// `[batch, keys, groups, depth]`.
    pub k: Operand,
    /// `[batch, keys, groups, width]`.
    pub v: Operand,
    pub lengths: Option<Operand>,
    /// `[batch, queries, heads, width]`.
    pub out: Operand,
    pub batch: usize,
    pub queries: usize,
    pub keys: usize,
    pub heads: usize,
    pub groups: usize,
    pub depth: usize,
    pub width: usize,
    pub causal: bool,
    pub scale: f64,
    pub precision: Precision,
}

impl Attention {
    pub(super) fn parse(fields: &mut Fields<'_>) -> Checked<Self> {
        let q = fields.operand("q")?;
        let k = fields.operand("k")?;
        let v = fields.operand("v")?;
        q.expect_type(&[DType::F16, DType::Bf16, DType::F32])?;
        for operand in [&q, &k, &v] {
            operand.expect_type(&[q.dtype])?;
            operand.expect_rank(4..=4)?;
        }
        let [batch, queries, heads, depth] = [0, 1, 2, 3].map(|axis| q.shape[axis]);
        let keys = k.shape[1];
        let groups = k.shape[2];
        let width = v.shape[3];
        q.expect(depth > 0, || "have a last axis longer than 0".to_owned())?;
        k.expect_shape(&[batch, keys, groups, depth])?;
        k.expect(heads.is_multiple_of(groups), || {
            format!("have a number of heads that divides the {heads} of `q`")
        })?;
        v.expect_shape(&[batch, keys, groups, width])?;
        Ok(Self {
            out: fields.exactly("out", q.dtype, &[batch, queries, heads, width])?,
            lengths: fields.optional_exactly("lengths", DType::I32, &[batch])?,
            causal: fields.flag("causal")?,
            scale: fields.real("scale")?.unwrap_or(1.0 / (depth as f64).sqrt()),
            precision: fields.precision()?,
            q,
            k,
            v,
            batch,
            queries,
            keys,
            heads,
            groups,
            depth,
            width,
        })
    }
}
