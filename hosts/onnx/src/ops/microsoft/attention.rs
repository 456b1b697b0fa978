//! The fused attentions, and their rotary embedding.

use stream_executor::{DType, Value};

use crate::error::{Checked, invalid, require, unsupported};
use crate::import::{Node, literal};
use crate::ops::arrange::with_length;
use crate::ops::attention::{
    Attention, after_past, by_heads, join_heads, like_input, rotate, split_heads,
};
use crate::ops::layout::{Arrange, length_of};
use crate::ops::matmul::matmul;
use crate::ops::norm::RowNorm;
use crate::ops::{Floats, Lowered, Op, op};

const MASKED: &str = "num_heads scale unidirectional mask_filter_value";

pub(super) const OPS: &[Op] = &[
    op("Attention", projected_attention)
        .attributes(&[MASKED, "qkv_hidden_sizes do_rotary=0 past_present_share_buffer=0 rotary_embedding_dim=0"])
        .floats(Floats::Narrow),
    op("MultiHeadAttention", multi_head_attention).attributes(&[MASKED]).floats(Floats::Narrow),
    op("GroupQueryAttention", group_query_attention).static_inputs(&[6]).floats(Floats::Narrow).attributes(&[
        "num_heads kv_num_heads scale softcap causal local_window_size do_rotary rotary_interleaved",
        "qk_norm_epsilon q_norm_epsilon k_norm_epsilon smooth_softmax=0|-1 qk_output=0",
        "sliding_window_cache=0 k_quant_type=NONE v_quant_type=NONE kv_cache_bit_width=0",
    ]),
    op("RotaryEmbedding", rotary_embedding)
        .attributes(&["interleaved num_heads rotary_embedding_dim scale is_packed_batching=0"]),
];

/// The scale of the scores, for which 0 asks for the default.
fn scale(node: &Node<'_, '_>) -> Checked<Option<f64>> {
    Ok(node.optional_float("scale")?.filter(|&scale| scale != 0.0))
}

/// The bias for a mask of padding, in any of the forms that these ops take.
fn padding_bias<'p>(
    node: &Node<'_, 'p>,
    mask: Value<'p>,
    batch: usize,
    keys: usize,
) -> Checked<Value<'p>> {
    let builder = node.builder();
    let hidden = literal(node.float("mask_filter_value", -10000.0)?);
    let bound = |range| mask.slice(0, range).along(0, 4).broadcast([batch, 1, 1, keys]);
    let (is_seen, inputs) = match mask.shape()[..] {
        [length] if length == batch => ("index(3) < end", vec![("end", bound(0..batch))]),
        [length] if length == 2 * batch => (
            "and(index(3) < end, index(3) >= start)",
            vec![("end", bound(0..batch)), ("start", bound(batch..length))],
        ),
        [_, _] => ("mask > 0", vec![("mask", mask.unsqueeze(1).unsqueeze(1))]),
        [_, _, _] => ("mask > 0", vec![("mask", mask.unsqueeze(1))]),
        _ => unsupported!("its mask has the shape {:?}", mask.shape()),
    };
    Ok(builder.map(&format!("select({is_seen}, 0, {hidden})"), &inputs).dtype(DType::F32).emit())
}

/// The places of a node's optional inputs.
struct AttentionInputs {
    padding_mask: usize,
    bias: usize,
    /// The earlier keys, whose last axis but one counts them.
    past: usize,
}

/// The attention of `q` to `keys` and `values`, which have their heads first.
fn attend<'p>(
    node: &Node<'_, 'p>,
    [q, keys, values]: [Value<'p>; 3],
    AttentionInputs { padding_mask, bias, past }: AttentionInputs,
) -> Checked<Value<'p>> {
    node.builder().check()?;
    let mut attention = Attention::new(q, keys.move_axis(1, 2), values.move_axis(1, 2))?;
    attention.scale = scale(node)?;
    if node.flag("unidirectional")? {
        let past_shape = if node.has(past) { node.shape(past)? } else { Vec::new() };
        let past_keys = past_shape.iter().nth_back(1).copied().unwrap_or(0);
        let new_keys = keys.shape()[2].saturating_sub(past_keys);
        let queries = q.shape()[1];
        // The op does not say which key the first query then lines up with.
        if queries > 1 && new_keys != queries {
            unsupported!("it is unidirectional, but has {new_keys} new keys for {queries} queries");
        }
        attention.after = Some(0);
    }
    if let Some(mask) = node.optional(padding_mask)? {
        attention.masks.push(padding_bias(node, mask, q.shape()[0], keys.shape()[2])?);
    }
    if node.has(bias) {
        attention.masks.push(node.input_as_it_is(bias)?);
    }
    Ok(join_heads(attention.emit()?))
}

/// Cuts the last axis of `[batch, sequence, _]` into three parts of these widths.
fn three_parts(x: Value<'_>, [first, second, third]: [usize; 3]) -> [Value<'_>; 3] {
    let middle = first + second;
    [0..first, first..middle, middle..middle + third].map(|range| x.slice(2, range))
}

fn projected_attention<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let [_, width] = node.axes(1)?;
    let heads = node.count("num_heads", None)?;
    let widths =
        node.sizes("qkv_hidden_sizes", 3, 1)?.map_or([width / 3; 3], |it| [it[0], it[1], it[2]]);
    let projected = matmul(node.floats(0, 3..=3)?, node.input(1)?)?;
    let [q, k, v] =
        three_parts(node.optional(2)?.map_or(projected, |bias| projected + bias), widths);
    let past = node.has(4).then(|| node.ranked(4, 5..=5)).transpose()?;
    let keys = after_past(past.map(|past| past.at(0, 0)), split_heads(k, heads)?);
    let values = after_past(past.map(|past| past.at(0, 1)), split_heads(v, heads)?);
    let inputs = AttentionInputs { padding_mask: 3, past: 4, bias: 5 };
    let out = attend(node, [split_heads(q, heads)?, keys, values], inputs)?;
    let present =
        node.wants(1).then(|| node.builder().concat(0, &[keys.unsqueeze(0), values.unsqueeze(0)]));
    Ok([Some(out), present].into_iter().collect())
}

fn multi_head_attention<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let heads = node.count("num_heads", None)?;
    let query = node.floats(0, ..)?;
    let mut parts = match (node.optional(1)?, node.optional(2)?) {
        (None, None) if query.rank() == 5 => [0, 1, 2].map(|part| query.at(3, part)),
        (Some(both), None) if both.rank() == 5 => {
            [split_heads(query, heads)?, both.at(3, 0), both.at(3, 1)]
        }
        (Some(k), Some(v)) => [
            split_heads(query, heads)?,
            by_heads(node, k, "num_heads")?,
            by_heads(node, v, "num_heads")?,
        ],
        _ => invalid!("it lacks its keys or its values"),
    };
    node.builder().check()?;
    if let Some(bias) = node.optional(3)? {
        // Keys and values that come with their heads first have had their bias.
        let count = if node.has(1) && node.shape(1)?.len() == 4 { 1 } else { 3 };
        let mut start = 0;
        for part in &mut parts[..count] {
            let shape = part.shape().split_off(2);
            let end = start + shape[0] * shape[1];
            *part = *part + bias.slice(0, start..end).reshape(shape);
            start = end;
        }
    }
    let keys = after_past(node.optional(6)?, parts[1]);
    let values = after_past(node.optional(7)?, parts[2]);
    let inputs = AttentionInputs { padding_mask: 4, bias: 5, past: 6 };
    Ok([attend(node, [parts[0], keys, values], inputs)?, keys, values].into_iter().collect())
}

/// The position of each of `count` tokens, from that of each sequence's first.
fn positions_from(first: Value<'_>, count: usize) -> Value<'_> {
    let first = first.along(0, 2);
    let positions = first.builder().temp(DType::I64, [first.shape()[0], count]);
    first.builder().map("first + index(1)", &[("first", first)]).emit_into(positions);
    positions
}

/// The new queries, keys and values, each `[batch, sequence, heads, features]`.
fn grouped_inputs<'p>(node: &Node<'_, 'p>) -> Checked<[Value<'p>; 3]> {
    /// The input that scales the norm of the queries. That of the keys follows it.
    const FIRST_NORM_SCALE: usize = 14;
    let heads = node.count("num_heads", None)?;
    let groups = node.count("kv_num_heads", None)?;
    let query = node.floats(0, 3..=3)?;
    let [q, k, v] = if node.has(1) {
        [query, node.input(1)?, node.input(2)?]
    } else {
        let features = query.shape()[2] / (heads + 2 * groups);
        three_parts(query, [heads, groups, groups].map(|count| count * features))
    };
    let mut parts = [split_heads(q, heads)?, split_heads(k, groups)?, split_heads(v, groups)?];
    for (part, name) in ["q_norm_epsilon", "k_norm_epsilon"].into_iter().enumerate() {
        if let Some(scale) = node.optional(FIRST_NORM_SCALE + part)? {
            let epsilon = node.float(name, node.float("qk_norm_epsilon", 1e-6)?)?;
            parts[part] = RowNorm { is_rms: true, epsilon, scale: Some(scale), bias: None }
                .apply(parts[part]);
        }
    }
    Ok(parts)
}

/// The keys or the values that a node takes at the input `past`, and gives at the output `present`.
struct Cache {
    past: usize,
    present: usize,
    /// The least length that it has afterwards.
    total: usize,
}

impl Cache {
    /// The cache with the `new` entries written at their `places`.
    fn with<'p>(
        self,
        node: &Node<'_, 'p>,
        new: Value<'p>,
        places: Value<'p>,
    ) -> Checked<Value<'p>> {
        let Self { past, present, total } = self;
        let room = if node.has(past) { node.axes::<4>(past)?[2] } else { 0 };
        let cache = if room >= total && node.has(past) {
            node.updatable(past, present)?
        } else if room > 0 {
            with_length(node.input_as_it_is(past)?, 2, total)?
        } else {
            let dtype = if node.has(past) { node.slot(past)?.dtype() } else { new.dtype() };
            let shape = new.shape();
            node.builder().fill(dtype, [shape[0], shape[2], total, shape[3]], "0")
        };
        let updates = new.in_type(cache.dtype());
        _ = cache.move_axis(1, 2).scatter_nd(1, places.unsqueeze(2), updates).emit();
        Ok(cache)
    }
}

/// Each sequence's keys lie at the start of the cache, and the new ones are written after them. A
/// cache with room for them keeps its shape, so all steps of a decoder can share one executable.
fn group_query_attention<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let [mut q, mut k, v] = grouped_inputs(node)?;
    let builder = node.builder();
    builder.check()?;
    let (batch, count) = (q.shape()[0], q.shape()[1]);
    let total = length_of(node.known_int(6)?)?;
    // A prompt may be padded at its end, and so have more tokens than its length.
    let last = node.input(5)?.reshape([batch]);
    let first = last.map(&format!("max(x + 1 - {count}, 0)"));
    let places = positions_from(first, count);

    for input in [7, 8, 9] {
        node.ignore(input);
    }
    if node.flag("do_rotary")? {
        let positions = match node.optional(9)? {
            Some(given) if count == total => positions_from(given.flatten(0).at(1, 0), count),
            Some(given) => given,
            None => places,
        };
        let angles =
            [node.input_as_it_is(7)?, node.input_as_it_is(8)?].map(|table| table.gather(positions));
        let is_interleaved = node.flag("rotary_interleaved")?;
        [q, k] = [q, k].map(|x| rotate(x, angles, is_interleaved));
    }

    let caches = [
        Cache { past: 3, present: 1, total }.with(node, k, places)?,
        Cache { past: 4, present: 2, total }.with(node, v, places)?,
    ];
    builder.check()?;

    let [keys, values] = caches.map(|cache| cache.slice(2, 0..total).move_axis(1, 2));
    let mut attention = Attention::new(q.in_type(keys.dtype()), keys, values)?;
    attention.scale = scale(node)?;
    attention.softcap = node.optional_float("softcap")?.filter(|&bound| bound > 0.0);
    let is_causal = node.int("causal", 1)? != 0;
    attention.lengths =
        Some(if is_causal { first.map(&format!("x + {count}")) } else { last.map("x + 1") });
    attention.after = is_causal.then_some(0);
    attention.before = usize::try_from(node.int("local_window_size", -1)?.saturating_sub(1)).ok();
    if node.has(10) {
        attention.masks.push(node.input_as_it_is(10)?);
    }
    Ok([join_heads(attention.emit()?), caches[0], caches[1]].into_iter().collect())
}

fn rotary_embedding<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    if node.float("scale", 1.0)? != 1.0 {
        unsupported!("it has a `scale`");
    }
    node.floats(0, 3..=4)?;
    let input = node.input_as_it_is(0)?;
    let [_, pairs] = node.axes(2)?;
    let pairs = Some(node.size("rotary_embedding_dim", 0)? / 2)
        .filter(|&stated| stated > 0)
        .unwrap_or(pairs);
    require!(pairs > 0, "it has no angles");
    let x = match (input.rank(), node.size("num_heads", 0)?) {
        (3, 0) => split_heads(input, input.shape()[2] / (2 * pairs))?,
        _ => by_heads(node, input, "num_heads")?,
    };
    let given = node.input(1)?;
    let positions = if given.rank() < 2 { positions_from(given, x.shape()[1]) } else { given };
    let tables = [node.input_as_it_is(2)?, node.input_as_it_is(3)?];
    let angles = tables.map(|table| table.slice(1, 0..pairs).gather(positions));
    Ok(like_input(rotate(x, angles, node.flag("interleaved")?), input.rank()).into())
}
