//! `Resize`, one axis at a time, and sampling on a grid.

use stream_executor::{DType, Interpolation, Outside, Value};

use super::layout::{Arrange, axes_of, length_of, shape_of};
use super::{Floats, Lowered, Op, op};
use crate::error::{Checked, invalid, require, unsupported};
use crate::import::{Node, literal};
use crate::limits::MAX_FOLDED_IN_NODE;

pub(super) const OPS: &[Op] = &[
    op("Resize", resize).static_inputs(&[1, 2, 3]).attributes(&[
        "mode=nearest|linear|cubic antialias axes cubic_coeff_a exclude_outside extrapolation_value",
        "coordinate_transformation_mode=half_pixel|half_pixel_symmetric|pytorch_half_pixel|\
         align_corners|asymmetric|tf_half_pixel_for_nn|tf_crop_and_resize",
        "keep_aspect_ratio_policy=stretch|not_larger|not_smaller",
        "nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil",
    ]),
    op("Upsample", resize).static_inputs(&[1]).attributes(&["mode=nearest|linear|bilinear scales"]),
    op("GridSample", grid_sample).attributes(&[
        "mode=nearest|linear|bilinear|cubic|bicubic padding_mode=zeros|border|reflection align_corners",
    ]),
    op("AffineGrid", affine_grid).attributes(&["align_corners"]).static_inputs(&[1]).floats(Floats::Wide),
];

fn interpolation(name: &str) -> Interpolation {
    match name.trim_start_matches("bi") {
        "linear" => Interpolation::Linear,
        "cubic" => Interpolation::Cubic,
        _ => Interpolation::Nearest,
    }
}

/// How one axis is resized.
struct Axis {
    axis: usize,
    input: usize,
    output: usize,
    scale: f64,
    /// The part of the input that `tf_crop_and_resize` takes, from 0 to 1.
    region: [f64; 2],
}

/// The position in the input of result `i`: `(i + shift) * numerator / denominator + offset`.
struct Transform {
    shift: f64,
    numerator: f64,
    denominator: f64,
    offset: f64,
}

impl Transform {
    fn new(mode: &str, axis: &Axis) -> Self {
        let input = axis.input as f64;
        let output = axis.output as f64;
        let scaled =
            |shift, offset| Self { shift, numerator: 1.0, denominator: axis.scale, offset };
        let fixed = |offset| Self { shift: 0.0, numerator: 0.0, denominator: 1.0, offset };
        let spanning = |[start, end]: [f64; 2]| Self {
            shift: 0.0,
            numerator: (end - start) * (input - 1.0),
            denominator: output - 1.0,
            offset: start * (input - 1.0),
        };
        match mode {
            "asymmetric" => scaled(0.0, 0.0),
            "tf_half_pixel_for_nn" => scaled(0.5, 0.0),
            "half_pixel_symmetric" => scaled(0.5, (input - output / axis.scale) / 2.0 - 0.5),
            "align_corners" | "pytorch_half_pixel" if axis.output == 1 => fixed(0.0),
            "align_corners" => spanning([0.0, 1.0]),
            "tf_crop_and_resize" if axis.output == 1 => {
                fixed((axis.region[0] + axis.region[1]) / 2.0 * (input - 1.0))
            }
            "tf_crop_and_resize" => spanning(axis.region),
            _ => scaled(0.5, -0.5),
        }
    }

    /// The position of a result in `f32`, in which exporters have rounded their scales.
    fn position(&self, result: usize) -> f32 {
        (result as f32 + self.shift as f32) * self.numerator as f32 / self.denominator as f32
            + self.offset as f32
    }
}

/// A static input that may also be left out by giving it no elements.
fn reals(node: &Node<'_, '_>, input: usize) -> Checked<Vec<f64>> {
    if node.has(input) { node.known(input)?.reals() } else { Ok(Vec::new()) }
}

fn resized_axes(node: &Node<'_, '_>, shape: &[usize]) -> Checked<Vec<Axis>> {
    let axes =
        node.ints("axes")?.map_or(Ok((0..shape.len()).collect()), |it| axes_of(it, shape.len()))?;
    let count = axes.len();
    let is_old = node.opset() < 11;
    let mut scales = node.float_list("scales")?;
    scales.extend(reals(node, if is_old { 1 } else { 2 })?);
    let sizes = reals(node, 3)?;
    let region = if is_old { Vec::new() } else { reals(node, 1)? };

    let mut outputs = sizes.clone();
    if sizes.len() == count {
        scales =
            axes.iter().zip(&sizes).map(|(&axis, size)| size / shape[axis].max(1) as f64).collect();
        let common = match node.text("keep_aspect_ratio_policy", "stretch")? {
            "not_larger" => scales.iter().copied().reduce(f64::min),
            "not_smaller" => scales.iter().copied().reduce(f64::max),
            _ => None,
        };
        if let Some(scale) = common {
            scales.fill(scale);
            outputs = axes.iter().map(|&axis| (scale * shape[axis] as f64).round()).collect();
        }
    } else if sizes.is_empty() && scales.len() == count && scales.iter().all(|&scale| scale > 0.0) {
        outputs = axes
            .iter()
            .zip(&scales)
            .map(|(&axis, &scale)| f64::from(scale as f32 * shape[axis] as f32))
            .collect();
    } else {
        invalid!("it needs a size or a positive scale for each of {count} axes");
    }

    let resized = axes.into_iter().enumerate().map(|(at, axis)| {
        let region =
            if region.len() == 2 * count { [region[at], region[count + at]] } else { [0.0, 1.0] };
        Ok(Axis {
            axis,
            input: shape[axis],
            output: length_of(outputs[at] as i64)?,
            scale: scales[at],
            region,
        })
    });
    resized.collect()
}

fn nearest<'p>(
    node: &Node<'_, 'p>,
    x: Value<'p>,
    axis: &Axis,
    transform: &Transform,
) -> Checked<Value<'p>> {
    if axis.output > MAX_FOLDED_IN_NODE {
        unsupported!("it gives an axis more than the limit of {MAX_FOLDED_IN_NODE} elements");
    }
    let older = if axis.scale < 1.0 { "ceil" } else { "floor" };
    let round: fn(f32) -> f32 =
        match node.text("nearest_mode", if node.opset() < 11 { older } else { "" })? {
            "floor" => f32::floor,
            "ceil" => f32::ceil,
            "round_prefer_ceil" => |position| (position + 0.5).floor(),
            _ => |position| (position - 0.5).ceil(),
        };
    let sources: Vec<_> =
        (0..axis.output).map(|result| round(transform.position(result)) as i64).collect();
    // A gather clamps its indices.
    Ok(x.gather_along(axis.axis, node.constant(&[axis.output], &sources)?).emit())
}

fn interpolate<'p>(
    node: &Node<'_, 'p>,
    x: Value<'p>,
    axis: &Axis,
    transform: &Transform,
) -> Checked<Value<'p>> {
    let step = transform.numerator / transform.denominator;
    let mut call = x
        .resize(axis.axis, axis.output, interpolation(node.text("mode", "")?))
        .positions(transform.shift * step + transform.offset, step)
        .cubic_a(node.float("cubic_coeff_a", -0.75)?);
    if node.flag("antialias")? && axis.scale < 1.0 {
        call = call.stretch((1.0 / axis.scale).min(axis.input.max(1) as f64));
    }
    if node.flag("exclude_outside")? {
        call = call.exclude_outside();
    }
    Ok(call.emit())
}

fn resize<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let dtype = node.slot(0)?.dtype();
    let is_nearest = interpolation(node.text("mode", "")?) == Interpolation::Nearest;
    let needs_floats = !is_nearest && dtype.is_integer();
    let mut x = node.input_in(0, if needs_floats { DType::F64 } else { dtype })?;
    let older = if node.opset() < 11 { "asymmetric" } else { "half_pixel" };
    let mode = node.text("coordinate_transformation_mode", older)?;
    let crops = mode == "tf_crop_and_resize";

    // The innermost axis goes first, so that the larger pass runs along rows that lie in memory.
    let mut axes = resized_axes(node, &x.shape())?;
    axes.sort_by_key(|axis| std::cmp::Reverse(axis.axis));
    axes.retain(|it| {
        it.output != it.input || it.scale != 1.0 || (crops && it.region != [0.0, 1.0])
    });
    for axis in &axes {
        let transform = Transform::new(mode, axis);
        x = if is_nearest {
            nearest(node, x, axis, &transform)
        } else {
            interpolate(node, x, axis, &transform)
        }?;
    }
    for axis in axes.iter().filter(|_| crops) {
        let Transform { numerator, denominator, offset, .. } = Transform::new(mode, axis);
        let [numerator, denominator, offset] = [numerator, denominator, offset].map(literal);
        let position = format!("index({}) * {numerator} / {denominator} + {offset}", axis.axis);
        let outside = format!("or({position} < 0, {position} > {})", axis.input as f64 - 1.0);
        let text =
            format!("select({outside}, {}, x)", literal(node.float("extrapolation_value", 0.0)?));
        x = node.builder().map(&text, &[("x", x.cast(DType::F64))]).dtype(x.dtype()).emit();
    }
    if needs_floats {
        x = node.builder().map("round(x)", &[("x", x)]).dtype(dtype).emit();
    }
    Ok(x.into())
}

fn grid_sample<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    node.floats(0, 3..)?;
    let x = node.input_as_it_is(0)?;
    if x.rank() > 5 {
        unsupported!("it has more than 3 spatial axes");
    }
    let outside = match node.text("padding_mode", "zeros")? {
        "border" => Outside::Border,
        "reflection" => Outside::Reflection,
        _ => Outside::Zeros,
    };
    let mode = interpolation(node.text("mode", "linear")?);
    let mut call = x.channels_last().grid_sample(node.input_as_it_is(1)?, mode).outside(outside);
    if node.flag("align_corners")? {
        call = call.align_corners();
    }
    Ok(call.emit().channels_first().into())
}

fn affine_grid<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let [batch, rank, columns] = node.axes(0)?;
    let shape = shape_of(&node.known_ints(1)?)?;
    require!(
        columns == rank + 1 && shape.len() == rank + 2,
        "its matrices do not fit the shape {shape:?}"
    );
    let theta = node.floats(0, ..)?;
    let mut map = node.expression();
    // Each column of the matrices lies along the batch and along the coordinates of a point.
    let mut column = |number: usize| {
        let spread = (0..rank).fold(theta.at(2, number), |column, _| column.unsqueeze(1));
        map.value(spread.broadcast([&[batch], &shape[2..], &[rank]].concat()))
    };
    let mut text = column(rank)?;
    for (number, &size) in shape[2..].iter().rev().enumerate() {
        let index = format!("index({})", rank - number);
        let coordinate = match node.flag("align_corners")? {
            true => format!("2 * {index} / {} - 1", size.saturating_sub(1).max(1)),
            false => format!("(2 * {index} + 1) / {size} - 1"),
        };
        text += &format!(" + {} * ({coordinate})", column(number)?);
    }
    Ok(map.emit_indexed(&text, theta.dtype()).into())
}
