//! The graph of a matrix product with an activation that cuBLASLt lacks, such as the exact GELU.

use stream_executor_gpu::{Call, GemmCall, Matrix};
use stream_executor_sdk::{DType, Error, Layout, Result};

use super::Cudnn;
use super::engine::Demands;
use super::graph::Graph;

pub(super) fn plan(library: &Cudnn, call: &GemmCall, variant: usize) -> Result<Box<dyn Call>> {
    let GemmCall { m, n, k, batch, a, b, out, input, .. } = *call;
    let is_aligned = |matrix: &Matrix| {
        matrix.alignment >= 16
            && ((matrix.leading | matrix.batch_stride) * input.size()).is_multiple_of(16)
    };
    if (call.alpha, call.beta) != (1.0, 0.0) || batch > 1 || ![a, b, out].iter().all(is_aligned) {
        return Err(Error::Unsupported("cuDNN takes only one plain, aligned product".to_owned()));
    }
    // It wants a row-major result, so every matrix goes as its transpose.
    let transpose = |matrix: Matrix, rows: usize, columns: usize| match matrix.transposed {
        false => {
            Layout::strided(input, [1, rows, columns], [rows * matrix.leading, matrix.leading, 1])
        }
        true => Layout::strided(
            input,
            [1, rows, columns],
            [columns * matrix.leading, 1, matrix.leading],
        ),
    };
    let mut graph = Graph::new(library);
    let (left, right) =
        (graph.operand(transpose(b, n, k), 1)?, graph.operand(transpose(a, k, m), 0)?);
    let out = graph.operand(transpose(out, n, m), 3)?;
    let bias = call.epilogue.bias.then(|| graph.operand(Layout::dense(input, [1, 1, m]), 4));
    let product = graph.like(out, DType::F32)?;
    graph.matmul([left, right, product], &[])?;
    graph.epilogue(product, bias.transpose()?.as_slice(), call.epilogue.activation, out)?;
    graph.build(call, Demands { exact_inputs: false, last_resorts: false, variant })
}
