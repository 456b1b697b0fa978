//! ONNX's own `Attention` and `RotaryEmbedding`.

mod scores;

pub(super) use scores::{Attention, Scores, join_heads, split_heads};

use stream_executor::program::{PadMode, RotaryPairs};
use stream_executor::{DType, Value};

use super::layout::Arrange;
use super::{Floats, Lowered, Op, op};
use crate::error::{Checked, require};
use crate::import::Node;

pub(super) const OPS: &[Op] = &[
    // The softmax is computed in at least `f32`, whatever `softmax_precision` asks for.
    op("Attention", attention).floats(Floats::Narrow).attributes(&[
        "is_causal scale softcap softmax_precision q_num_heads kv_num_heads",
        "left_window_size right_window_size qk_matmul_output_mode=0|1|2|3",
    ]),
    op("RotaryEmbedding", rotary_embedding)
        .attributes(&["interleaved num_heads rotary_embedding_dim"]),
];

/// An input as `[batch, sequence, heads, features]`. One with three axes has its heads side by side
/// in the last, and one with four has them ahead of the sequence.
pub(super) fn by_heads<'p>(node: &Node<'_, 'p>, x: Value<'p>, heads: &str) -> Checked<Value<'p>> {
    match x.rank() {
        4 => Ok(x.move_axis(1, 2)),
        _ => split_heads(x, node.count(heads, None)?),
    }
}

/// The reverse of [`by_heads`], for an input that had `rank` axes.
pub(super) fn like_input(x: Value<'_>, rank: usize) -> Value<'_> {
    if rank == 4 { x.move_axis(1, 2) } else { join_heads(x) }
}

/// Appends `new`, `[batch, sequence, heads, features]`, to any cache, which has its heads first.
/// The result has them first too.
pub(super) fn after_past<'p>(past: Option<Value<'p>>, new: Value<'p>) -> Value<'p> {
    let new = new.move_axis(1, 2);
    past.filter(|past| !past.layout().is_empty())
        .map_or(new, |past| new.builder().concat(2, &[past, new]))
}

fn attention<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let q = by_heads(node, node.floats(0, 3..=4)?, "q_num_heads")?;
    let new_keys = by_heads(node, node.ranked(1, 3..=4)?, "kv_num_heads")?;
    let keys = after_past(node.optional(4)?, new_keys);
    let values =
        after_past(node.optional(5)?, by_heads(node, node.ranked(2, 3..=4)?, "kv_num_heads")?);
    node.builder().check()?;
    let length = keys.shape()[2];

    let mut attention = Attention::new(q, keys.move_axis(1, 2), values.move_axis(1, 2))?;
    attention.scale = node.optional_float("scale")?;
    attention.softcap = node.optional_float("softcap")?.filter(|&bound| bound > 0.0);
    attention.first_query = length - new_keys.shape()[1];
    attention.lengths = node.optional(6)?;
    let window = |name| Ok::<_, crate::error::Refusal>(usize::try_from(node.int(name, -1)?).ok());
    attention.before = window("left_window_size")?;
    attention.after = if node.flag("is_causal")? { Some(0) } else { window("right_window_size")? };
    if node.has(3) {
        let mask = node.input_as_it_is(3)?;
        require!((1..=4).contains(&mask.rank()), "its mask has {} axes", mask.rank());
        // A mask that is too short hides the keys past its end.
        let mut padding = vec![[0, 0]; mask.rank()];
        padding[mask.rank() - 1][1] = length.saturating_sub(mask.shape()[mask.rank() - 1]);
        let hidden =
            PadMode::Constant(if mask.dtype() == DType::Bool { 0.0 } else { f64::NEG_INFINITY });
        attention.masks.push(if padding[mask.rank() - 1][1] > 0 {
            mask.pad(padding, hidden)
        } else {
            mask
        });
    }

    let (out, scores) = if node.wants(3) {
        let Scores { scaled, capped, masked, weights, out } = attention.spelled_out()?;
        let stages = [scaled, capped, masked, weights];
        (out, stages.get(node.size("qk_matmul_output_mode", 0)?).map(|it| it.cast(q.dtype())))
    } else {
        (attention.emit()?, None)
    };
    Ok([Some(like_input(out, node.shape(0)?.len())), Some(keys), Some(values), scores]
        .into_iter()
        .collect())
}

/// Turns `x`, `[batch, sequence, heads, features]`, by angles that are `[batch, sequence, pairs]`.
pub(super) fn rotate<'p>(
    x: Value<'p>,
    [cos, sin]: [Value<'p>; 2],
    is_interleaved: bool,
) -> Value<'p> {
    let pairs = if is_interleaved { RotaryPairs::Interleaved } else { RotaryPairs::Halves };
    x.rotary(cos.unsqueeze(2), sin.unsqueeze(2), pairs)
}

fn rotary_embedding<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    node.floats(0, 3..=4)?;
    let input = node.input_as_it_is(0)?;
    let x = by_heads(node, input, "num_heads")?;
    let mut angles = [node.input_as_it_is(1)?, node.input_as_it_is(2)?];
    if let Some(positions) = node.optional(3)? {
        angles = angles.map(|table| table.gather(positions));
    }
    let turned =
        Some(node.size("rotary_embedding_dim", 0)?).filter(|&count| count > 0).or(x.shape().pop());
    let pairs = turned.unwrap_or(0) / 2;
    require!(
        angles[0].shape().get(2..) == Some(&[pairs]),
        "it needs {pairs} angles for each position"
    );
    Ok(like_input(rotate(x, angles, node.flag("interleaved")?), input.rank()).into())
}
