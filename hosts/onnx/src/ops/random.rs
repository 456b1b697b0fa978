//! Random numbers. They are the same on every device, and differ between executions.

use stream_executor::DType;

use super::layout::shape_of;
use super::{Floats, Lowered, Op, op};
use crate::error::{Checked, invalid};
use crate::file::element_type;
use crate::import::{Node, literal};

pub(super) const OPS: &[Op] = &[
    op("RandomUniform", random).attributes(&["dtype seed low high shape"]),
    op("RandomUniformLike", random).attributes(&["dtype seed low high"]).floats(Floats::Wide),
    op("RandomNormal", random).attributes(&["dtype seed mean scale shape"]),
    op("RandomNormalLike", random).attributes(&["dtype seed mean scale"]).floats(Floats::Wide),
    op("Bernoulli", bernoulli).attributes(&["dtype seed"]).floats(Floats::Wide),
];

fn result_type(node: &Node<'_, '_>) -> Checked<DType> {
    match node.optional_int("dtype")? {
        Some(code) => element_type(code),
        None if node.has(0) => node.dtype(0),
        None => Ok(DType::F32),
    }
}

fn random<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let shape = match node.ints("shape")? {
        Some(shape) => shape_of(shape)?,
        None if node.has(0) => node.shape(0)?,
        None => invalid!("it needs a shape"),
    };
    let dtype = result_type(node)?;
    let (standard, offset, scale) = if node.op().contains("Uniform") {
        let low = node.float("low", 0.0)?;
        (node.seed()?.random_uniform(dtype, shape), low, node.float("high", 1.0)? - low)
    } else {
        (
            node.seed()?.random_normal(dtype, shape),
            node.float("mean", 0.0)?,
            node.float("scale", 1.0)?,
        )
    };
    Ok(standard.map(&format!("x * {} + {}", literal(scale), literal(offset))).into())
}

fn bernoulli<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let chance = node.floats(0, ..)?;
    let inputs =
        [("draw", node.seed()?.random_uniform(DType::F32, chance.shape())), ("chance", chance)];
    Ok(node.builder().map("draw < chance", &inputs).dtype(result_type(node)?).emit().into())
}
