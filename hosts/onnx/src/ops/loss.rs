//! The losses of classification.

use stream_executor::Value;

use super::layout::Arrange;
use super::{Floats, Lowered, Op, op};
use crate::import::Node;

pub(super) const OPS: &[Op] = &[op("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", loss)
    .attributes(&["ignore_index reduction=none|sum|mean"])
    .floats(Floats::Wide)];

fn loss<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let mut logarithms = node.floats(0, 2..)?;
    if node.op() == "SoftmaxCrossEntropyLoss" {
        logarithms = logarithms.with_last(1, Value::log_softmax);
    }
    let builder = node.builder();
    let dtype = logarithms.dtype();
    let labels = node.input(1)?;
    let chosen = logarithms.gather_elements(1, labels.unsqueeze(1)).emit().at(1, 0);
    let mut weights = match node.optional(2)? {
        Some(of_classes) => of_classes.gather(labels),
        None => builder.fill(dtype, labels.shape(), "1"),
    };
    if let Some(ignored) = node.optional_int("ignore_index")? {
        let inputs =
            [("label", labels), ("ignored", node.constant(&[], &[ignored])?), ("weight", weights)];
        weights = builder.map("select(label == ignored, 0, weight)", &inputs).dtype(dtype).emit();
    }
    let losses =
        builder.map("select(weight, -x * weight, 0)", &[("x", chosen), ("weight", weights)]).emit();

    let all: Vec<_> = (0..losses.rank()).collect();
    let loss = match node.text("reduction", "mean")? {
        "none" => losses,
        "sum" => losses.sum(&all),
        _ => losses.sum(&all) / weights.sum(&all),
    };
    Ok([loss, logarithms].into_iter().collect())
}
