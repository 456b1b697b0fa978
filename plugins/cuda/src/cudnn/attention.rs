//! The graph of attention. cuDNN recognizes this very pattern, and runs it as one fused kernel.

use stream_executor_gpu::{AttentionCall, Call};
use stream_executor_sdk::DType::{F32, I32, U8};
use stream_executor_sdk::{Layout, Result};

use super::Cudnn;
use super::api::*;
use super::engine::Requirements;
use super::graph::{Graph, Tensor};
use crate::driver::capability;

pub(super) fn is_supported(library: &Cudnn, call: &AttentionCall) -> bool {
    let [q, _, v, _] = &call.layouts;
    // SAFETY: the call only gives a number.
    let version = unsafe { library.api.cudnnGetVersion() };
    // Earlier releases lack some of the masks, or have known faults in them.
    version >= 91002
        && capability(library.context.gpu()) >= 80
        && q.dtype.is_16_bit_float()
        // Under a negative scale, cuDNN's results are NaN.
        && call.scale as f32 > 0.0
        // The batch and the heads are each an axis of the kernel's grid.
        && q.shape[0].max(q.shape[1]) <= 65535
        && [q, v].iter().all(|layout| layout.shape[3] % 8 == 0 && layout.shape[3] <= 128)
}

pub(super) fn plan(library: &Cudnn, call: &AttentionCall) -> Result<Box<dyn Call>> {
    let mut graph = Graph::new(library);
    let [q, mut k, v, out] = call.layouts.clone();
    let batch = q.shape[0];
    let heads = q.shape[1];
    let queries = q.shape[2];
    let keys = k.shape[2];
    let dtype = q.dtype;
    k.shape.swap(2, 3);
    k.strides.swap(2, 3);
    let q = graph.operand(q, 0)?;
    let k = graph.operand(k, 1)?;
    let v = graph.operand(v, 2)?;
    let out = graph.operand(out, 3)?;
    let mut count = |pointer| graph.operand(Layout::dense(I32, [batch, 1, 1, 1]), pointer);
    let counts = if call.lengths { Some([count(4)?, count(5)?]) } else { None };
    // The counts shorten both products. The keys are `n` in the first, and `k` in the second.
    let limits = |keys_attribute| match counts {
        Some([queries, keys]) => {
            vec![
                (CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC, queries),
                (keys_attribute, keys),
            ]
        }
        None => Vec::new(),
    };

    let products = graph.tensor(Layout::dense(F32, [batch, heads, queries, keys]), None)?;
    graph.matmul([q, k, products], &limits(CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC))?;
    let scale = graph.scalar(F32, (call.scale as f32).to_bits())?;
    let mut scores = graph.pointwise(CUDNN_POINTWISE_MUL, &[products, scale], F32)?;
    if let Some(counts) = counts {
        scores = hide_padding(&mut graph, scores, counts)?;
    }
    if call.causal {
        let mut size = |size: usize| graph.scalar(I32, size as u32);
        let counts = if counts.is_none() && queries != keys {
            Some([size(queries)?, size(keys)?])
        } else {
            counts
        };
        scores = hide_future(&mut graph, scores, counts)?;
    }

    let peak = graph.reduce_rows(CUDNN_REDUCE_TENSOR_MAX, scores)?;
    let shifted = graph.pointwise(CUDNN_POINTWISE_SUB, &[scores, peak], F32)?;
    let weights = graph.pointwise(CUDNN_POINTWISE_EXP, &[shifted], F32)?;
    let total = graph.reduce_rows(CUDNN_REDUCE_TENSOR_ADD, weights)?;
    // Nothing reads these statistics, but they are part of the pattern. Without them, cuDNN builds
    // a kernel that faults whenever a mask has an addition of its own.
    let log_total = graph.pointwise(CUDNN_POINTWISE_LOG, &[total], F32)?;
    graph.pointwise(CUDNN_POINTWISE_ADD, &[peak, log_total], F32)?;
    let shares = graph.pointwise(CUDNN_POINTWISE_DIV, &[weights, total], dtype)?;
    graph.matmul([shares, v, out], &limits(CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC))?;
    graph.build(call, Requirements { exact_inputs: false, allows_fallbacks: false, variant: 0 })
}

/// The scores where `mask` is true, and minus infinity elsewhere.
fn apply_mask(graph: &mut Graph<'_>, scores: Tensor, mask: Tensor) -> Result<Tensor> {
    let hidden = graph.scalar(F32, f32::NEG_INFINITY.to_bits())?;
    graph.pointwise(CUDNN_POINTWISE_BINARY_SELECT, &[scores, hidden, mask], F32)
}

fn hide_padding(
    graph: &mut Graph<'_>,
    scores: Tensor,
    [queries, keys]: [Tensor; 2],
) -> Result<Tensor> {
    let query = graph.positions(scores, 2)?;
    let key = graph.positions(scores, 3)?;
    let is_query = graph.pointwise(CUDNN_POINTWISE_CMP_LT, &[query, queries], U8)?;
    let is_key = graph.pointwise(CUDNN_POINTWISE_CMP_LT, &[key, keys], U8)?;
    let counts = graph.pointwise(CUDNN_POINTWISE_LOGICAL_AND, &[is_query, is_key], U8)?;
    apply_mask(graph, scores, counts)
}

/// Hides from each query the keys that come after it. With `counts`, the last query is lined up
/// with the last key.
fn hide_future(
    graph: &mut Graph<'_>,
    scores: Tensor,
    counts: Option<[Tensor; 2]>,
) -> Result<Tensor> {
    let mut last_seen = graph.positions(scores, 2)?;
    let key = graph.positions(scores, 3)?;
    if let Some([queries, keys]) = counts {
        last_seen = graph.pointwise(CUDNN_POINTWISE_ADD, &[last_seen, keys], I32)?;
        last_seen = graph.pointwise(CUDNN_POINTWISE_SUB, &[last_seen, queries], I32)?;
    }
    let is_seen = graph.pointwise(CUDNN_POINTWISE_CMP_GE, &[last_seen, key], U8)?;
    apply_mask(graph, scores, is_seen)
}
