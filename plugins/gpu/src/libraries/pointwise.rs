//! States a convolution whose filters have one tap as the matrix product that it is.

use stream_executor_sdk::ops::{Conv, ConvPass, Gemm, Op, Window};
use stream_executor_sdk::{Descriptor, Error, Layout, Operand, Result};

/// Whether each pixel of the result depends on the same pixel of the image alone.
pub(super) fn is_product(op: &Conv) -> bool {
    let is_one_tap = |window: &Window| {
        window.size == 1 && window.stride == 1 && window.before == 0 && window.after == 0
    };
    op.groups == 1 && op.windows.iter().all(is_one_tap)
}

/// Has the host stage the tensors that [`product`] takes to be dense.
pub(super) fn require_dense(op: &Conv) -> Result<()> {
    for operand in [&op.x, &op.w, &op.y].into_iter().chain(&op.residual) {
        operand.require(operand.is_dense())?;
    }
    Ok(())
}

/// A dense tensor as a matrix with a column for each channel.
fn matrix(operand: &Operand) -> Operand {
    let channels = operand.shape[operand.rank() - 1];
    let mut matrix = operand.clone();
    matrix.layout =
        Layout::dense(operand.dtype, [operand.len() / channels, channels]).at(operand.offset);
    matrix
}

fn transposed(mut matrix: Operand) -> Operand {
    matrix.layout.shape.reverse();
    matrix.layout.strides.reverse();
    matrix
}

/// The product, on the convolution's own operands. None of them is empty.
pub(super) fn product(op: &Conv) -> Result<Gemm> {
    let [x, w, y] = [&op.x, &op.w, &op.y].map(matrix);
    let [a, b, out] = match op.pass {
        ConvPass::Forward => [x, transposed(w), y],
        ConvPass::GradInput => [y, w, x],
        ConvPass::GradFilter => [transposed(y), x, w],
    };
    let descriptor = Descriptor::new("gemm")
        .read("a", a.layout.clone())
        .read("b", b.layout.clone())
        .write("out", out.layout.clone());
    let Op::Gemm(mut gemm) = Op::parse(&descriptor)? else {
        return Err(Error::Failed(format!("{descriptor} was not read as a product")));
    };
    gemm.a = a;
    gemm.b = b;
    gemm.out = out;
    gemm.c = op.residual.as_ref().map(matrix);
    gemm.bias = op.bias.clone();
    gemm.activation = op.activation;
    gemm.precision = op.precision;
    Ok(gemm)
}
