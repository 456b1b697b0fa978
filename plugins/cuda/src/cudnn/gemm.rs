//! The graph of a matrix product with an activation that cuBLASLt lacks, such as the exact GELU.

use stream_executor_gpu::{Call, GemmCall, Matrix};
use stream_executor_sdk::{DType, Error, Layout, Result};

use super::Cudnn;
use super::engine::Requirements;
use super::graph::Graph;

pub(super) fn plan(library: &Cudnn, call: &GemmCall, variant: usize) -> Result<Box<dyn Call>> {
    let GemmCall { m, n, k, batch, a, b, out, input, .. } = *call;
    let is_aligned = |matrix: &Matrix| {
        matrix.alignment >= 16
            && ((matrix.leading | matrix.batch_stride) * input.size()).is_multiple_of(16)
    };
    let is_plain = call.alpha == 1.0 && call.beta == 0.0 && batch <= 1;
    if !is_plain || ![a, b, out].iter().all(is_aligned) {
        return Err(Error::Unsupported("cuDNN takes only one plain, aligned product".to_owned()));
    }
    // cuDNN wants a row-major result, so each matrix is given as its transpose.
    let transpose = |Matrix { transposed, leading, .. }, rows: usize, columns: usize| {
        let strides =
            if transposed { [columns * leading, 1, leading] } else { [rows * leading, leading, 1] };
        Layout::strided(input, [1, rows, columns], strides)
    };
    let mut graph = Graph::new(library);
    let left = graph.operand(transpose(b, n, k), 1)?;
    let right = graph.operand(transpose(a, k, m), 0)?;
    let out = graph.operand(transpose(out, n, m), 3)?;
    let bias = call.epilogue.bias.then(|| graph.operand(Layout::dense(input, [1, 1, m]), 4));
    let product = graph.like(out, DType::F32)?;
    graph.matmul([left, right, product], &[])?;
    graph.epilogue(product, bias.transpose()?.as_slice(), call.epilogue.activation, out)?;
    graph.build(call, Requirements { exact_inputs: false, allows_fallbacks: false, variant })
}
