//! The ops that cut, join, repeat and pad.

use stream_executor::program::PadMode;
use stream_executor::{DType, Value};

use super::layout::{Arrange, axes_of, check_rank, length_of};
use super::{Lowered, Op, axis_of, op};
use crate::error::{Checked, invalid, require};
use crate::import::Node;

pub(super) const OPS: &[Op] = &[
    op("Slice", slice).attributes(&["starts ends axes"]).static_inputs(&[1, 2, 3, 4]).foldable(),
    op("Split", split).attributes(&["axis split num_outputs"]).static_inputs(&[1]).foldable(),
    op("Concat", concat).attributes(&["axis"]).foldable(),
    op("Tile", tile).static_inputs(&[1]).foldable(),
    op("Pad", pad)
        .attributes(&["mode=constant|edge|reflect|wrap pads value"])
        .static_inputs(&[1, 3])
        .foldable(),
    op("CenterCropPad", center_crop_pad).attributes(&["axes"]).static_inputs(&[1]),
    op("DepthToSpace", depth_to_space).attributes(&["blocksize mode=DCR|CRD"]),
    op("SpaceToDepth", space_to_depth).attributes(&["blocksize mode=DCR|CRD"]),
    op("Trilu", trilu).attributes(&["upper"]).foldable(),
    op("ReverseSequence", reverse_sequence).attributes(&["batch_axis time_axis"]),
];

/// The axes that a list names, or the first `count` if there is no list.
fn listed_axes(axes: Option<&[i64]>, count: usize, rank: usize) -> Checked<Vec<usize>> {
    require!(count <= rank, "it has {count} entries for {rank} axes");
    let axes = axes.map_or(Ok((0..count).collect()), |axes| axes_of(axes, rank))?;
    require!(axes.len() == count, "it has {count} entries for {} axes", axes.len());
    Ok(axes)
}

fn slice<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let mut x = node.input_as_it_is(0)?;
    let (Some(starts), Some(ends)) =
        (node.ints_or_input("starts", 1)?, node.ints_or_input("ends", 2)?)
    else {
        invalid!("it needs starts and ends");
    };
    let axes = listed_axes(node.ints_or_input("axes", 3)?.as_deref(), starts.len(), x.rank())?;
    let steps = node.ints_or_input("steps", 4)?.unwrap_or(vec![1; axes.len()]);
    require!(ends.len() == axes.len() && steps.len() == axes.len(), "its lists differ in length");
    require!(!steps.contains(&0), "it has a step of 0");

    let shape = x.shape();
    for (at, axis) in axes.into_iter().enumerate() {
        let length = shape[axis] as i64;
        let from_start = |index: i64| if index < 0 { index + length } else { index };
        let step = steps[at].unsigned_abs() as usize;
        if steps[at] > 0 || length == 0 {
            let start = from_start(starts[at]).clamp(0, length) as usize;
            let end = from_start(ends[at]).clamp(0, length) as usize;
            x = x.slice(axis, start..end.max(start)).step_by(axis, step);
        } else {
            let end = from_start(starts[at]).clamp(0, length - 1) as usize + 1;
            // Converters write the largest integer for "to the end" in either direction, as ONNX
            // Runtime allows.
            let is_open = [i32::MAX.into(), i64::MAX].contains(&ends[at]);
            let before_start = if is_open { -1 } else { from_start(ends[at]) };
            let start = (before_start.clamp(-1, length - 1) + 1) as usize;
            x = x.slice(axis, start.min(end)..end).flip(axis).step_by(axis, step);
        }
    }
    Ok(x.into())
}

fn split<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let x = node.input_as_it_is(0)?;
    let axis = node.axis(0, x.rank())?;
    let length = x.shape()[axis];
    let count = node.count("num_outputs", Some(node.output_count()))?;
    let sizes = match node.ints_or_input("split", 1)?.filter(|sizes| !sizes.is_empty()) {
        Some(sizes) => sizes.into_iter().map(length_of).collect::<Checked<Vec<_>>>()?,
        None => {
            let size = length.div_ceil(count.max(1));
            let parts = 0..count.min(node.output_count());
            parts.map(|part| size.min(length.saturating_sub(part * size))).collect()
        }
    };
    let total = sizes.iter().fold(0, |total: usize, &size| total.saturating_add(size));
    require!(
        total == length && sizes.len() == node.output_count(),
        "it cannot split {length} into {} parts that total {total}",
        node.output_count()
    );
    let mut end = 0;
    let parts = sizes.into_iter().map(|size| {
        end += size;
        x.slice(axis, end - size..end)
    });
    Ok(parts.collect())
}

fn concat<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let axis = axis_of(node.required_int("axis")?, node.shape(0)?.len())?;
    let mut parts = Vec::new();
    for input in 0..node.input_count() {
        // An empty part, such as the cache before a decoder's first step, adds nothing.
        if node.shape(input)?.get(axis) != Some(&0) {
            parts.push(node.input(input)?);
        }
    }
    let joined = match parts[..] {
        [] => node.input(0)?,
        [only] => only,
        _ => node.builder().concat(axis, &parts),
    };
    Ok(joined.into())
}

fn tile<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let mut x = node.input_as_it_is(0)?;
    let repeats = node.known_ints(1)?;
    require!(repeats.len() == x.rank(), "it has {} repeats for {} axes", repeats.len(), x.rank());
    for (axis, &count) in repeats.iter().enumerate().filter(|&(_, &count)| count != 1) {
        let count = length_of(count)?;
        check_rank(x.rank() + 1)?;
        let mut shape = x.shape();
        let mut repeated = shape.clone();
        repeated.insert(axis, count);
        shape[axis] = shape[axis].saturating_mul(count);
        x = x.unsqueeze(axis).broadcast(repeated).reshape(shape);
        node.builder().check()?;
    }
    Ok(x.into())
}

/// What is left to pad of a value, once the negative amounts have been cut off.
struct Cropped<'p> {
    x: Value<'p>,
    padding: Vec<[usize; 2]>,
}

/// `amounts` has what to add before and after each axis.
fn crop<'p>(mut x: Value<'p>, amounts: &[[i64; 2]]) -> Checked<Cropped<'p>> {
    let mut padding = Vec::new();
    for (axis, (&[before, after], length)) in amounts.iter().zip(x.shape()).enumerate() {
        let total = length_of(before.saturating_add(after).saturating_add(length as i64))?;
        let cut = |amount: i64| (amount.min(0).unsigned_abs() as usize).min(length);
        let kept = cut(before)..(length - cut(after)).max(cut(before));
        // A cut that is longer than the axis also takes some of the padding at its other end.
        let before = length_of(before.max(0))?.min(total - kept.len());
        padding.push([before, total - kept.len() - before]);
        x = x.slice(axis, kept);
    }
    Ok(Cropped { x, padding })
}

/// Adds zeros before and after each axis, or cuts elements off where an amount is negative.
pub(super) fn pad_with_zeros<'p>(x: Value<'p>, amounts: &[[i64; 2]]) -> Checked<Value<'p>> {
    let Cropped { x, padding } = crop(x, amounts)?;
    let is_needed = padding.as_flattened().iter().any(|&amount| amount > 0);
    Ok(if is_needed { x.pad(padding, PadMode::Constant(0.0)) } else { x })
}

/// Cuts or pads the end of `axis`, to give it `length`.
pub(super) fn with_length(x: Value<'_>, axis: usize, length: usize) -> Checked<Value<'_>> {
    let amount = |(other, size)| [0, if other == axis { length as i64 - size as i64 } else { 0 }];
    pad_with_zeros(x, &x.shape().into_iter().enumerate().map(amount).collect::<Vec<_>>())
}

fn pad<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let x = node.input(0)?;
    let Some(pads) = node.ints_or_input("pads", 1)? else { invalid!("it needs pads") };
    let count = pads.len() / 2;
    let listed = node.ints_or_input("axes", 3)?;
    require!(
        pads.len() == 2 * listed.as_ref().map_or(x.rank(), Vec::len),
        "it has {} pads",
        pads.len()
    );
    let mut amounts = vec![[0; 2]; x.rank()];
    for (at, axis) in listed_axes(listed.as_deref(), count, x.rank())?.into_iter().enumerate() {
        amounts[axis] = [pads[at], pads[count + at]];
    }
    let Cropped { x, padding } = crop(x, &amounts)?;

    node.ignore(2);
    let mode = match node.text("mode", "constant")? {
        _ if padding.as_flattened().iter().all(|&amount| amount == 0) => return Ok(x.into()),
        "edge" => PadMode::Edge,
        "reflect" => PadMode::Reflect,
        "wrap" => PadMode::Wrap,
        _ if node.has(2) && !node.shape(2)?.contains(&0) => {
            return Ok(pad_with_value(x, &padding, node.input(2)?).into());
        }
        _ => PadMode::Constant(node.float("value", 0.0)?),
    };
    Ok(x.pad(padding, mode).into())
}

/// Pads with the one element of `value`, which may be computed.
fn pad_with_value<'p>(x: Value<'p>, padding: &[[usize; 2]], value: Value<'p>) -> Value<'p> {
    let shape = x.shape();
    let padded_shape: Vec<_> =
        shape.iter().zip(padding).map(|(size, [before, after])| before + size + after).collect();
    let padded = value.reshape([]).broadcast(padded_shape).copy();
    let mut inside = padded;
    for (axis, (size, &[before, _])) in shape.into_iter().zip(padding).enumerate() {
        inside = inside.slice(axis, before..before + size);
    }
    inside.assign(x);
    padded
}

fn center_crop_pad<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let x = node.input(0)?;
    let lengths = node.known_ints(1)?;
    let mut amounts = vec![[0; 2]; x.rank()];
    for (axis, &length) in
        listed_axes(node.ints("axes")?, lengths.len(), x.rank())?.into_iter().zip(&lengths)
    {
        let added = length_of(length)? as i64 - x.shape()[axis] as i64;
        amounts[axis] = [added / 2, added - added / 2];
    }
    Ok(pad_with_zeros(x, &amounts)?.into())
}

fn depth_to_space<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let [batch, channels, height, width] = node.axes(0)?;
    let block = node.count("blocksize", None)?;
    let channels = channels / (block * block);
    let x = node.input(0)?;
    let blocks = match node.text("mode", "DCR")? {
        "DCR" => {
            x.reshape([batch, block, block, channels, height, width]).permute([0, 4, 1, 5, 2, 3])
        }
        _ => x.reshape([batch, channels, block, block, height, width]).permute([0, 4, 2, 5, 3, 1]),
    };
    // The copy is made channels-last, as a convolution around it has its data.
    Ok(blocks.reshape([batch, height * block, width * block, channels]).channels_first().into())
}

fn space_to_depth<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let [batch, channels, height, width] = node.axes(0)?;
    let block = node.count("blocksize", None)?;
    let (height, width) = (height / block, width / block);
    let blocks = node.input(0)?.reshape([batch, channels, height, block, width, block]);
    let order =
        if node.text("mode", "DCR")? == "DCR" { [0, 2, 4, 3, 5, 1] } else { [0, 2, 4, 1, 3, 5] };
    let depth = channels.saturating_mul(block * block);
    Ok(blocks.permute(order).reshape([batch, height, width, depth]).channels_first().into())
}

fn trilu<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let x = node.ranked(0, 2..)?;
    let mut map = node.expression();
    let name = map.value(x)?;
    let diagonal =
        if node.has(1) { map.value(node.input(1)?.reshape([]))? } else { "0".to_owned() };
    let comparison = if node.int("upper", 1)? != 0 { ">=" } else { "<=" };
    let distance = format!("index({}) - index({})", x.rank() - 1, x.rank() - 2);
    let text = format!("select({distance} {comparison} {diagonal}, {name}, 0)");
    Ok(map.emit_indexed(&text, x.dtype()).into())
}

/// Reverses the first `lengths` steps of each sequence of `x`, which is `[steps, batch, ..]`.
fn reverse_within<'p>(x: Value<'p>, lengths: Value<'p>) -> Value<'p> {
    let builder = x.builder();
    let sources = builder.temp(
        DType::I64,
        x.shape()
            .into_iter()
            .enumerate()
            .map(|(axis, size)| if axis < 2 { size } else { 1 })
            .collect::<Vec<_>>(),
    );
    let lengths = [("length", lengths.along(1, x.rank()))];
    builder
        .map("select(index(0) < length, length - 1 - index(0), index(0))", &lengths)
        .emit_into(sources);
    x.gather_elements(0, sources.broadcast(x.shape())).emit()
}

fn reverse_sequence<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let x = node.ranked(0, 2..)?;
    let time = node.size("time_axis", 0)?;
    require!(
        time < 2 && node.size("batch_axis", 1)? == 1 - time,
        "its two axes have to be 0 and 1"
    );
    Ok(reverse_within(x.move_axis(time, 0), node.ranked(1, 1..=1)?).move_axis(0, time).into())
}
