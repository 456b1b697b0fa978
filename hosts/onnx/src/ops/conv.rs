//! Convolutions. ONNX has the channels first, and the executor last, so each is between two views.

use stream_executor::{DType, ScatterMode, Value};

use super::arrange::pad_with_zeros;
use super::layout::{Arrange, elements, length_of, shape_of};
use super::quantize::Quantized;
use super::window::{self, Geometry, split_padding};
use super::{Floats, Lowered, Op, op};
use crate::error::{Checked, require, unsupported};
use crate::import::Node;

pub(super) const ATTRIBUTES: &[&str] = &[window::ATTRIBUTES, "group"];

pub(super) const OPS: &[Op] = &[
    op("Conv", conv).attributes(ATTRIBUTES).floats(Floats::Narrow),
    op("ConvTranspose", transposed)
        .attributes(&[window::ATTRIBUTES, "group output_padding output_shape"])
        .floats(Floats::Narrow),
    op("CausalConvWithState", causal)
        .attributes(&["activation=none|silu|swish dilation"])
        .floats(Floats::Narrow),
    op("Col2Im", col2im).attributes(&["strides dilations pads"]).static_inputs(&[1, 2]),
];

/// The taps of the filters `w` along each spatial axis of `x`.
fn taps(node: &Node<'_, '_>, x: Value<'_>, w: Value<'_>) -> Checked<Vec<usize>> {
    require!(
        x.rank() >= 3 && w.rank() == x.rank(),
        "it cannot apply {:?} to {:?}",
        w.shape(),
        x.shape()
    );
    if x.rank() > 5 {
        unsupported!("it has more than 3 spatial axes");
    }
    let taps = w.shape().split_off(2);
    let stated = node.sizes("kernel_shape", taps.len(), 1)?;
    require!(
        stated.is_none_or(|it| it == taps),
        "its `kernel_shape` is not that of its filters, {taps:?}"
    );
    Ok(taps)
}

/// The convolution of channels-first tensors, with the node's geometry.
pub(super) fn convolve<'p>(
    node: &Node<'_, 'p>,
    x: Value<'p>,
    w: Value<'p>,
    bias: Option<Value<'p>>,
) -> Checked<Value<'p>> {
    let taps = taps(node, x, w)?;
    let Geometry { stride, dilation, padding, .. } = Geometry::new(node, &x.shape()[2..], &taps)?;
    // The copy of constant filters is made once, at initialize.
    let call = x.channels_last().conv(w.channels_last().copy());
    let mut call = call
        .stride(stride)
        .dilation(dilation)
        .padding(padding)
        .groups(node.count("group", Some(1))?);
    if let Some(bias) = bias {
        call = call.bias(bias);
    }
    Ok(call.emit().channels_first())
}

fn conv<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let x = node.floats(0, ..)?;
    let w = node.input(1)?;
    let bias = node.optional(2)?;
    match node.dequantized(0).zip(node.dequantized(1)) {
        Some((image, filters))
            if x.dtype() == DType::F32
                && image.block.or(filters.block).is_none()
                && image.axis.is_none()
                && filters.axis.is_none_or(|axis| axis == 0) =>
        {
            Ok(convolve_quantized(node, image, filters, bias)?.into())
        }
        _ => Ok(convolve(node, x, w, bias)?.into()),
    }
}

/// Convolves the integers themselves, and scales the sums. Those are then exact in any order, so all
/// devices round them to the same step when they are quantized again.
pub(super) fn convolve_quantized<'p>(
    node: &Node<'_, 'p>,
    image: Quantized<'p>,
    filters: Quantized<'p>,
    bias: Option<Value<'p>>,
) -> Checked<Value<'p>> {
    let sums = convolve(node, image.centered(DType::F32), filters.centered(DType::F32), None)?;
    let per_channel = |vector: Value<'p>| vector.along(1, sums.rank());
    let scale = per_channel(image.quantization.scale) * per_channel(filters.quantization.scale);
    let scaled = node.builder().map("round(x) * scale", &[("x", sums), ("scale", scale)]).emit();
    Ok(bias.map_or(scaled, |bias| scaled + per_channel(bias)))
}

fn transposed<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let x = node.floats(0, ..)?;
    let w = node.input(1)?;
    let taps = taps(node, x, w)?;
    let rank = taps.len();
    let geometry = Geometry::explicit(node, &taps)?;
    let groups = node.count("group", Some(1))?;
    let extra = node.sizes("output_padding", rank, 0)?.unwrap_or(vec![0; rank]);
    // The shape may start with the batch and the channels.
    let stated = node.ints("output_shape")?.filter(|shape| !shape.is_empty());
    let stated =
        stated.map(|shape| shape_of(&shape[shape.len().saturating_sub(rank)..])).transpose()?;
    require!(stated.as_ref().is_none_or(|it| it.len() == rank), "its `output_shape` is too short");
    let mode = node.text("auto_pad", "NOTSET")?;

    // The filters reach `full` elements. The result is a range of those, which may also reach past
    // their end, where it is zeros.
    let input = x.shape();
    let mut shape = vec![input[0]];
    let mut cropped = Vec::new();
    let mut zeros = vec![[0, 0]];
    for axis in 0..rank {
        let stride = geometry.stride[axis];
        let full = (input[axis + 2].saturating_sub(1) * stride + geometry.reach[axis]) as i64;
        let extra = extra[axis] as i64;
        let same = mode.starts_with("SAME").then(|| input[axis + 2] * stride);
        let wanted = stated.as_ref().map(|shape| shape[axis]).or(same);
        let [before, after] = match wanted {
            Some(length) => {
                split_padding((full + extra - length as i64).max(0), mode == "SAME_UPPER")
            }
            None => geometry.padding[axis].map(|amount| amount as i64),
        };
        let end = wanted.map_or(full + extra - after, |length| before + length as i64);
        shape.push(length_of(end.min(full) - before)?);
        cropped.push([before as usize, (full - end).max(0) as usize]);
        zeros.push([0, (end - full).max(0)]);
    }
    shape.push(w.shape()[1].saturating_mul(groups));
    zeros.push([0, 0]);

    let call = x.channels_last().conv_grad_input(w.channels_last().copy(), shape).groups(groups);
    let image = call.stride(geometry.stride).dilation(geometry.dilation).padding(cropped).emit();
    node.builder().check()?;
    let image = pad_with_zeros(image, &zeros)?;
    Ok(node.optional(2)?.map_or(image, |bias| image + bias.along(0, 1)).channels_first().into())
}

fn causal<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let [_, channels, length] = node.axes(0)?;
    let [_, _, taps] = node.axes(1)?;
    let dilation = node.count("dilation", Some(1))?;
    let history = taps.saturating_sub(1) * dilation;
    let x = node.floats(0, ..)?;
    let padded = match node.optional(3)? {
        Some(past) => node.builder().concat(2, &[past, x]),
        None => pad_with_zeros(x, &[[0, 0], [0, 0], [length_of(history as i64)? as i64, 0]])?,
    };
    let mut call = padded.channels_last().conv(node.input(1)?.channels_last().copy());
    call = call.dilation([dilation]).groups(channels);
    if let Some(bias) = node.optional(2)? {
        call = call.bias(bias);
    }
    let mut out = call.emit().channels_first();
    if node.text("activation", "none")? != "none" {
        out = out.map("silu(x)");
    }
    Ok([out, padded.slice(2, length..length + history)].into_iter().collect())
}

/// Adds each column's elements to the pixels that its window covers, in an image with its padding.
fn col2im<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let [batch, rows, _] = node.axes(0)?;
    let sizes = shape_of(&node.known_ints(1)?)?;
    let taps = shape_of(&node.known_ints(2)?)?;
    let rank = sizes.len();
    require!(rank > 0 && taps.len() == rank && !taps.contains(&0), "it has a block of {taps:?}");
    if rank > 3 {
        unsupported!("it has more than 3 spatial axes");
    }
    let Geometry { stride, dilation, padding, reach } = Geometry::explicit(node, &taps)?;
    let channels = rows / elements(&taps);
    let padded: Vec<_> =
        (0..rank).map(|axis| padding[axis][0] + sizes[axis] + padding[axis][1]).collect();

    let mut shape = taps.clone();
    let mut position = "0".to_owned();
    for axis in 0..rank {
        shape.push(padded[axis].checked_sub(reach[axis]).map_or(0, |room| room / stride[axis] + 1));
        let along = format!(
            "index({axis}) * {} + index({}) * {}",
            dilation[axis],
            rank + axis,
            stride[axis]
        );
        position = format!("({position}) * {} + {along}", padded[axis]);
    }
    let builder = node.builder();
    let count = elements(&shape);
    let positions = builder.fill(DType::I64, shape, &position).reshape([count]);
    let columns = node.input(0)?.reshape([batch, channels, count]);
    let image = builder.fill(columns.dtype(), [batch, channels, elements(&padded)], "0");
    let image = image.scatter_along(2, positions, columns).mode(ScatterMode::Add).emit();
    let mut image = image.reshape([&[batch, channels][..], &padded].concat());
    for axis in 0..rank {
        image = image.slice(axis + 2, padding[axis][0]..padding[axis][0] + sizes[axis]);
    }
    Ok(image.into())
}
