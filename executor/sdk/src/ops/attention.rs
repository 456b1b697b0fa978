//! Scaled dot-product attention.

use super::fields::{Checked, Fields, Invalid};
use super::{Op, Precision};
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
    /// Broadcast to `[batch, heads, queries, keys]`. It says which keys are seen if it is `bool`,
    /// and is added to the scores otherwise; but see [`Self::MAX_HIDING_BIAS`].
    pub mask: Option<Operand>,
    /// How many keys a query sees up to the one that it lines up with, that one included.
    pub window: Option<usize>,
    /// The bound that `tanh` keeps the scaled scores within, ahead of the mask.
    pub softcap: Option<f64>,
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
        let mask = match fields.optional("mask") {
            Some(mask) => Some(broadcast_mask(mask, q.dtype, &[batch, heads, queries, keys])?),
            None => None,
        };
        let softcap = fields.real("softcap")?;
        if softcap.is_some_and(|softcap| !(softcap as f32).is_normal() || softcap < 0.0) {
            return Err(Invalid::new("softcap", "must be above 0, and in the range of f32"));
        }
        Ok(Self {
            mask,
            softcap,
            window: fields.optional_whole("window", 1)?,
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

    /// A mask's value up to this takes the place of its score, so it hides even a NaN. An `f32` sum
    /// would keep next to nothing of an ordinary score either.
    pub const MAX_HIDING_BIAS: f32 = -536_870_912.0;

    /// Whether it has a mask, a window or a soft cap.
    pub fn alters_scores(&self) -> bool {
        self.mask.is_some() || self.window.is_some() || self.softcap.is_some()
    }

    pub(super) fn into_op(self) -> Op {
        if self.alters_scores() { Op::MaskedAttention(self) } else { Op::Attention(self) }
    }
}

/// `dtype` is that of the queries, and `shape` that of the scores.
fn broadcast_mask(mask: Operand, dtype: DType, shape: &[usize]) -> Checked<Operand> {
    if mask.dtype != DType::F32 {
        mask.expect_type(&[DType::Bool, dtype])?;
    }
    let Some(layout) = mask.broadcast(shape) else {
        return Err(mask.mismatch(&format!("broadcast to the scores, {shape:?}")));
    };
    layout.validate().map_err(|reason| Invalid::new("mask", reason))?;
    Ok(Operand { layout, ..mask })
}
