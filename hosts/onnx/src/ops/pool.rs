//! Pooling, and the ops that are built on it.

use stream_executor::program::{Call, op::Pool};
use stream_executor::{DType, Value};

use super::arrange::pad_with_zeros;
use super::layout::{Arrange, elements, shape_of};
use super::reduce::keep_axes;
use super::window::{self, Geometry};
use super::{Floats, Lowered, Op, op};
use crate::error::{Checked, invalid, unsupported};
use crate::import::{Node, literal};

pub(super) const AVERAGE_ATTRIBUTES: &str = "ceil_mode count_include_pad";

pub(super) const OPS: &[Op] = &[
    op("MaxPool", max_pool).attributes(&[window::ATTRIBUTES, "ceil_mode storage_order"]),
    op("AveragePool", |node| Ok(average_pool(node, node.floats(0, ..)?)?.into()))
        .attributes(&[window::ATTRIBUTES, AVERAGE_ATTRIBUTES]),
    op("LpPool", lp_pool).attributes(&[window::ATTRIBUTES, "ceil_mode p"]).floats(Floats::Wide),
    op("GlobalAveragePool GlobalMaxPool", global_pool),
    op("GlobalLpPool", global_pool).attributes(&["p"]).floats(Floats::Wide),
    op("MaxUnpool", max_unpool).attributes(&["kernel_shape strides pads"]).static_inputs(&[2]),
    op("LRN", local_response_norm).attributes(&["alpha beta bias size"]).floats(Floats::Wide),
];

/// The taps of a window over the channels-first `x`.
fn taps(node: &Node<'_, '_>, x: Value<'_>) -> Checked<Vec<usize>> {
    if x.rank() > 5 {
        unsupported!("it has more than 3 spatial axes");
    }
    match node.sizes("kernel_shape", x.rank().saturating_sub(2), 1)? {
        Some(taps) => Ok(taps),
        None => invalid!("it needs the attribute `kernel_shape`"),
    }
}

struct Windows {
    taps: Vec<usize>,
    geometry: Geometry,
    /// What `ceil_mode` adds to the padding after each axis.
    overhang: Vec<usize>,
}

impl Windows {
    fn new(node: &Node<'_, '_>, x: Value<'_>) -> Checked<Self> {
        let taps = taps(node, x)?;
        let sizes = x.shape().split_off(2);
        let geometry = Geometry::new(node, &sizes, &taps)?;
        let mut overhang = vec![0; sizes.len()];
        for (axis, &size) in sizes.iter().enumerate() {
            let [before, after] = geometry.padding[axis];
            let (stride, reach) = (geometry.stride[axis], geometry.reach[axis]);
            let padded = before + size + after;
            let last_start = padded.saturating_sub(reach).next_multiple_of(stride);
            // A window that would start after the image is left out.
            if node.flag("ceil_mode")? && last_start < before + size {
                overhang[axis] = last_start + reach - padded;
            }
        }
        Ok(Self { taps, geometry, overhang })
    }

    /// Gives a call its geometry, and its result.
    fn emit<'p>(&self, call: Call<'p, Pool>) -> Checked<Value<'p>> {
        let Geometry { stride, dilation, padding, reach } = &self.geometry;
        let padding = padding
            .iter()
            .zip(&self.overhang)
            .map(|(&[before, after], more)| [before, after + more]);
        let padding: Vec<_> = padding.collect();
        if padding.iter().zip(reach).any(|(&[before, after], &reach)| before.max(after) >= reach) {
            unsupported!("its padding is as large as its window");
        }
        let mut call = call.stride(stride).padding(padding);
        if dilation.iter().any(|&step| step > 1) {
            call = call.dilation(dilation);
        }
        Ok(call.emit())
    }
}

fn max_pool<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let dtype = node.dtype(0)?;
    // An `f32` holds the 8-bit integers that the op takes.
    let x = node.input_in(0, if dtype.is_float() { dtype } else { DType::F32 })?;
    let windows = Windows::new(node, x)?;
    let pool = || x.channels_last().max_pool(&windows.taps);
    let pooled = windows.emit(pool())?;
    let out = if dtype.is_float() { pooled } else { pooled.cast(dtype) }.channels_first();
    if !node.wants(1) {
        return Ok(out.into());
    }

    let builder = node.builder();
    let in_image = builder.temp(DType::I64, pooled.shape());
    windows.emit(pool().indices_into(in_image))?;
    let shape = x.shape();
    let sizes = &shape[2..];
    let mut position = "x".to_owned();
    if node.flag("storage_order")? {
        let terms = (0..sizes.len()).map(|axis| {
            let index = format!("mod(x / {}, {})", elements(&sizes[axis + 1..]), sizes[axis]);
            format!("{index} * {}", elements(&sizes[..axis]))
        });
        position = terms.collect::<Vec<_>>().join(" + ");
    }
    let text = format!("(index(0) * {} + index(1)) * {} + {position}", shape[1], elements(sizes));
    Ok([out, in_image.channels_first().map(&text)].into_iter().collect())
}

/// The average pool of the channels-first `x`.
pub(super) fn average_pool<'p>(node: &Node<'_, 'p>, x: Value<'p>) -> Checked<Value<'p>> {
    let mut windows = Windows::new(node, x)?;
    let mut image = x.channels_last();
    let mut counts_padding = node.flag("count_include_pad")?;
    if counts_padding && windows.overhang.iter().any(|&more| more > 0) {
        if windows.geometry.dilation.iter().any(|&step| step > 1) {
            unsupported!(
                "with dilation, `ceil_mode` and `count_include_pad`, ONNX's tests and ONNX Runtime \
                 divide by different counts"
            );
        }
        // The padding counts and the overhang does not, so the padding becomes part of the image.
        let padding =
            windows.geometry.padding.iter_mut().map(|it| std::mem::take(it).map(|it| it as i64));
        image = pad_with_zeros(
            image,
            &[[0, 0]].into_iter().chain(padding).chain([[0, 0]]).collect::<Vec<_>>(),
        )?;
        counts_padding = false;
    }
    let call = image.avg_pool(&windows.taps);
    Ok(windows.emit(if counts_padding { call.count_padding() } else { call })?.channels_first())
}

/// The expressions for the power of a term in a `p`-norm, and for the root of their `sum`.
fn norm_texts(node: &Node<'_, '_>, sum: &str) -> Checked<[String; 2]> {
    let p = node.count("p", Some(2))?;
    Ok([format!("pow(abs(x), {p})"), format!("pow({sum}, 1 / {p})")])
}

fn lp_pool<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let x = node.floats(0, ..)?;
    let windows = Windows::new(node, x)?;
    let [power, root] = norm_texts(node, &format!("x * {}", elements(&windows.taps)))?;
    let means =
        windows.emit(x.channels_last().map(&power).avg_pool(&windows.taps).count_padding())?;
    Ok(means.map(&root).channels_first().into())
}

fn global_pool<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let x = node.floats(0, 2..)?;
    let axes: Vec<_> = (2..x.rank()).collect();
    let pooled = match node.op() {
        "GlobalAveragePool" => x.mean(&axes),
        "GlobalMaxPool" => x.max(&axes),
        _ => {
            let [power, root] = norm_texts(node, "x")?;
            x.map(&power).sum(&axes).map(&root)
        }
    };
    Ok(keep_axes(pooled, &axes).into())
}

fn max_unpool<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let x = node.input(0)?;
    let Geometry { stride, padding, reach, .. } = Geometry::explicit(node, &taps(node, x)?)?;
    let mut shape = x.shape();
    for (axis, size) in shape.iter_mut().skip(2).enumerate() {
        *size = (size.saturating_sub(1) * stride[axis] + reach[axis])
            .saturating_sub(padding[axis].iter().sum());
    }
    if node.has(2) {
        shape = shape_of(&node.known_ints(2)?)?;
    }
    let flat = |value: Value<'p>| value.reshape([value.layout().len()]);
    let out = node.builder().fill(x.dtype(), shape, "0");
    flat(out).scatter(flat(node.input(1)?), flat(x));
    Ok(out.into())
}

fn local_response_norm<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let x = node.floats(0, 3..)?.channels_last();
    let size = node.count("size", None)?;
    // Each pixel is an image of its own, whose one spatial axis is the channels.
    let squares = node.builder().map("x * x", &[("x", x)]).dtype(x.dtype().accumulator()).emit();
    let squares = squares.flatten(x.rank() - 1).unsqueeze(2);
    let means =
        squares.avg_pool([size]).padding([[(size - 1) / 2, size / 2]]).count_padding().emit();
    let [alpha, beta, bias] =
        [node.float("alpha", 1e-4)?, node.float("beta", 0.75)?, node.float("bias", 1.0)?]
            .map(literal);
    let inputs = [("x", x), ("mean", means.reshape(x.shape()))];
    Ok(node
        .builder()
        .map(&format!("x / pow({bias} + {alpha} * mean, {beta})"), &inputs)
        .dtype(x.dtype())
        .emit()
        .channels_first()
        .into())
}
