//! `MatMul` and `Gemm`.

use stream_executor::Value;

use super::layout::{Arrange, check_rank};
use super::{Floats, Lowered, Op, op};
use crate::error::{Checked, require};
use crate::import::{Node, literal};

pub(super) const GEMM_ATTRIBUTES: &str = "alpha beta transA transB";

pub(super) const OPS: &[Op] = &[
    op("MatMul", matmul_node).floats(Floats::Narrow),
    op("Gemm", |node| Ok(gemm(node)?.into())).attributes(&[GEMM_ATTRIBUTES]).floats(Floats::Narrow),
];

fn matmul_node<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let a = node.input(0)?;
    if let Some(product) = node.dequantized(1).and_then(|weights| weights.packed_product(a)) {
        node.ignore(1);
        return Ok(product.into());
    }
    Ok(matmul(a, node.input(1)?)?.into())
}

/// NumPy's product, in which a vector is a row or a column, from `multiply` for matrices.
pub(super) fn with_vectors<'p>(
    a: Value<'p>,
    b: Value<'p>,
    multiply: impl FnOnce(Value<'p>, Value<'p>) -> Checked<Value<'p>>,
) -> Checked<Value<'p>> {
    let (left, right) = (a.shape(), b.shape());
    let depth = right.get(right.len().saturating_sub(2));
    require!(depth.is_some() && depth == left.last(), "it cannot multiply {left:?} by {right:?}");
    let columns = if right.len() == 1 { b.unsqueeze(1) } else { b };
    let product = multiply(if left.len() == 1 { a.unsqueeze(0) } else { a }, columns)?;
    let mut shape = product.shape();
    require!(shape.len() >= 2, "it cannot multiply {left:?} by {right:?}");
    if left.len() == 1 {
        shape.remove(shape.len() - 2);
    }
    if right.len() == 1 {
        shape.pop();
    }
    Ok(product.reshape(shape))
}

/// Applies `multiply` to all the rows of `a` as one matrix, and gives the result the axes of `a`.
pub(super) fn as_rows<'p>(
    a: Value<'p>,
    multiply: impl FnOnce(Value<'p>) -> Value<'p>,
) -> Value<'p> {
    let mut shape = a.shape();
    shape.pop();
    let product = multiply(a.flatten(shape.len()));
    shape.extend(product.shape().pop());
    product.reshape(shape)
}

pub(super) fn matmul<'p>(a: Value<'p>, b: Value<'p>) -> Checked<Value<'p>> {
    scaled_matmul(a, b, 1.0)
}

pub(super) fn scaled_matmul<'p>(a: Value<'p>, b: Value<'p>, alpha: f64) -> Checked<Value<'p>> {
    with_vectors(a, b, |a, b| {
        if a.dtype().is_integer() {
            // No library multiplies wide integers, so each term is written out.
            check_rank(a.rank().max(b.rank()) + 1)?;
            let terms = a.unsqueeze(a.rank()) * b.unsqueeze(b.rank() - 2);
            let product = terms.sum([terms.rank().saturating_sub(2)]);
            return Ok(if alpha == 1.0 { product } else { product * alpha });
        }
        let multiply = |a: Value<'p>| {
            let mut call = a.matmul(b);
            if alpha != 1.0 {
                call = call.alpha(alpha);
            }
            call.emit()
        };
        Ok(if b.rank() == 2 { as_rows(a, multiply) } else { multiply(a) })
    })
}

pub(super) fn transposed_if<'p>(
    node: &Node<'_, 'p>,
    flag: &str,
    x: Value<'p>,
) -> Checked<Value<'p>> {
    Ok(if node.flag(flag)? && x.rank() >= 2 { x.transpose() } else { x })
}

pub(super) fn gemm<'p>(node: &Node<'_, 'p>) -> Checked<Value<'p>> {
    let a = transposed_if(node, "transA", node.ranked(0, 1..)?)?;
    let b = transposed_if(node, "transB", node.ranked(1, 2..=2)?)?;
    let product = scaled_matmul(a, b, node.float("alpha", 1.0)?)?;
    let beta = node.float("beta", 1.0)?;
    let Some(c) = node.optional(2)?.filter(|_| beta != 0.0) else { return Ok(product) };
    let c = if beta == 1.0 { c } else { c.map(&format!("x * {}", literal(beta))) };
    Ok(product + c.broadcast(product.shape()))
}
