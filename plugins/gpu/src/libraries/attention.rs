//! Keeps a vendor's fused attention to the sequences in which every query sees a key. On the others
//! its result is undefined, so the portable kernel does those.

use stream_executor_sdk::ops::Attention;
use stream_executor_sdk::{Algorithm, DType, Layout, Result};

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
fn fewest_keys(op: &Attention) -> usize {
    if op.causal { op.queries } else { 1 }
}

pub(super) fn algorithms(dnn: &dyn Dnn, op: &Attention) -> Vec<Algorithm> {
    let fits = op.keys >= fewest_keys(op) && op.queries.max(op.keys) <= i32::MAX as usize;
    dnn.attention_algorithm(&AttentionCall::new(op))
        .filter(|_| fits)
        .map(Algorithm::from)
        .into_iter()
        .collect()
}

pub(super) fn plan(planner: &mut Planner<'_>, dnn: &dyn Dnn, op: &Attention) -> Result<()> {
    let (call, operands) = (AttentionCall::new(op), [&op.q, &op.k, &op.v, &op.out]);
    for (operand, layout) in operands.iter().zip(&call.layouts) {
        let is_aligned =
            |&stride: &usize| stride > 0 && (stride * layout.dtype.size()).is_multiple_of(16);
        operand.require(
            operand.alignment >= 16
                && layout.strides[3] == 1
                && layout.strides[..3].iter().all(is_aligned),
        )?;
    }
    let (prepared, [q, k, v, out]) = (dnn.attention(&call)?, operands.map(Tensor::from));
    let (Attention { batch, queries, keys, .. }, lengths) =
        (op, op.lengths.as_ref().map(Tensor::from));
    let (mut counts, fewest) = ([None, None], fewest_keys(op));
    if let Some(lengths) = &lengths {
        // Rows of four keep both lists aligned.
        let both = planner.pipeline.scratch(DType::I32, [2, batch.next_multiple_of(4)]);
        let used = both.view(Layout::strided(DType::I32, [2, *batch], both.strides.clone()));
        planner.assign(
            &used,
            &format!("select(index(0), min(max(n, {fewest}), {keys}), {queries})"),
            &[("n", lengths)],
        )?;
        counts = [0, both.strides[0]]
            .map(|offset| Some(both.view(Layout::dense(DType::I32, [*batch]).at(offset))));
    }
    planner.pipeline.push(
        prepared,
        [&q, &k, &v, &out].map(Some).into_iter().chain(counts.each_ref().map(Option::as_ref)),
    );

    if lengths.is_some() { planner.attention(op, Some(fewest)) } else { Ok(()) }
}
