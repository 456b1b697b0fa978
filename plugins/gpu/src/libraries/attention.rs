//! Keeps a vendor's fused attention to the sequences in which every query sees a key. On the others
//! its result is undefined, so the portable kernel does those.

use stream_executor_sdk::ops::Attention;
use stream_executor_sdk::{Algorithm, DType, Error, Layout, Result};

use super::Dnn;
use crate::kernels::Planner;
use crate::pipeline::Tensor;

/// Attention whose tensors have a dense last axis, and every row aligned to 16 bytes. No size is 0.
#[derive(Clone, Debug)]
pub struct AttentionCall {
    /// `q`, `k`, `v` and `out`, each as `[batch, heads, sequence, features]`.
    pub layouts: [Layout; 4],
    /// Whether each sequence has its own number of keys. Every query sees at least one.
    pub lengths: bool,
    /// Whether a query sees no later key, with the last query lined up with the last key.
    pub causal: bool,
    /// The factor of the scores.
    pub scale: f64,
}

impl AttentionCall {
    fn new(op: &Attention) -> Self {
        let layouts = [&op.q, &op.k, &op.v, &op.out].map(|operand| {
            // The stride of an axis of length 1 may be anything, but vendors check it.
            let dense = Layout::dense(operand.dtype, operand.shape.clone());
            let stride = |axis: usize| {
                if operand.shape[axis] == 1 { dense.strides[axis] } else { operand.strides[axis] }
            };
            let order = [0, 2, 1, 3];
            Layout::strided(operand.dtype, order.map(|axis| operand.shape[axis]), order.map(stride))
        });
        // A lone query is the last one, and sees every key.
        Self {
            layouts,
            lengths: op.lengths.is_some(),
            causal: op.causal && op.queries > 1,
            scale: op.scale,
        }
    }
}

/// The fewest keys with which every query sees one.
fn min_keys(op: &Attention) -> usize {
    if op.causal { op.queries } else { 1 }
}

pub(super) fn algorithms(dnn: &dyn Dnn, op: &Attention) -> Vec<Algorithm> {
    let fits = op.keys >= min_keys(op) && op.queries.max(op.keys) <= i32::MAX as usize;
    match dnn.attention_algorithm(&AttentionCall::new(op)) {
        Some(name) if fits && !op.alters_scores() => vec![name.into()],
        _ => Vec::new(),
    }
}

pub(super) fn plan(planner: &mut Planner<'_>, dnn: &dyn Dnn, op: &Attention) -> Result<()> {
    if op.alters_scores() {
        let reason = "a vendor's attention is not used with a mask, a window or a soft cap";
        return Err(Error::Unsupported(reason.to_owned()));
    }
    let call = AttentionCall::new(op);
    let operands = [&op.q, &op.k, &op.v, &op.out];
    for (operand, layout) in operands.iter().zip(&call.layouts) {
        let is_aligned =
            |&stride: &usize| stride > 0 && (stride * layout.dtype.size()).is_multiple_of(16);
        operand.require(
            operand.alignment >= 16
                && layout.strides[3] == 1
                && layout.strides[..3].iter().all(is_aligned),
        )?;
    }
    let prepared = dnn.attention(&call)?;
    let [q, k, v, out] = operands.map(Tensor::from);
    let Some(lengths) = &op.lengths else {
        planner.pipeline.push(prepared, [Some(&q), Some(&k), Some(&v), Some(&out), None, None]);
        return Ok(());
    };
    let [query_counts, key_counts] = sequence_counts(planner, op, &Tensor::from(lengths))?;
    planner.pipeline.push(prepared, [&q, &k, &v, &out, &query_counts, &key_counts]);
    planner.attention(op, Some(min_keys(op)))
}

/// Computes the number of queries and the number of keys that the vendor is told for each sequence.
/// A sequence with too few keys is said to have more, and the portable kernel computes it again.
fn sequence_counts(
    planner: &mut Planner<'_>,
    op: &Attention,
    lengths: &Tensor,
) -> Result<[Tensor; 2]> {
    let Attention { batch, queries, keys, .. } = *op;
    // Each list is padded to a multiple of four, so that both are aligned to 16 bytes.
    let both = planner.pipeline.scratch(DType::I32, [2, batch.next_multiple_of(4)]);
    let unpadded = both.view(Layout::strided(DType::I32, [2, batch], both.strides.clone()));
    let expr = format!("select(index(0), min(max(n, {}), {keys}), {queries})", min_keys(op));
    planner.assign(&unpadded, &expr, &[("n", lengths)])?;
    let list_at = |offset| both.view(Layout::dense(DType::I32, [batch]).at(offset));
    Ok([list_at(0), list_at(both.strides[0])])
}
