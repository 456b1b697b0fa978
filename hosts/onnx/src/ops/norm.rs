//! The normalizations.

use stream_executor::{DType, Value};

use super::layout::{Arrange, axes_of, elements};
use super::reduce::keep_axes;
use super::{Floats, Lowered, Op, op};
use crate::error::{Checked, require};
use crate::import::{Node, literal};

// Every norm is computed in at least `f32`, whatever its `stash_type` asks for.
pub(super) const OPS: &[Op] = &[
    op("LayerNormalization RMSNormalization SimplifiedLayerNormalization", layer_norm)
        .attributes(&["axis epsilon stash_type"]),
    op("BatchNormalization", batch_norm)
        .attributes(&["epsilon momentum spatial=1 training_mode=0"]),
    op("InstanceNormalization", |node| grouped(node, node.shape(0)?.get(1).copied().unwrap_or(1)))
        .attributes(&["epsilon"]),
    op("GroupNormalization", |node| grouped(node, node.count("num_groups", None)?))
        .attributes(&["epsilon num_groups stash_type"]),
    op("LpNormalization", lp_norm).attributes(&["axis p=1|2"]).floats(Floats::Wide),
    op("MeanVarianceNormalization", mean_variance_norm)
        .attributes(&["axes epsilon"])
        .floats(Floats::Wide),
];

/// A norm along the last axis.
pub(super) struct RowNorm<'p> {
    pub is_rms: bool,
    pub epsilon: f64,
    pub scale: Option<Value<'p>>,
    pub bias: Option<Value<'p>>,
}

impl<'p> RowNorm<'p> {
    pub fn apply(&self, rows: Value<'p>) -> Value<'p> {
        let mut call =
            if self.is_rms { rows.rms_norm() } else { rows.layer_norm() }.epsilon(self.epsilon);
        if let Some(scale) = self.scale {
            call = call.scale(scale);
        }
        if let Some(bias) = self.bias {
            call = call.bias(bias);
        }
        call.emit()
    }
}

fn layer_norm<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let x = node.floats(0, 1..)?;
    let shape = x.shape();
    let axis = node.axis(-1, shape.len())?;
    let is_rms = node.op() != "LayerNormalization";
    let epsilon = node.float("epsilon", 1e-5)?;
    let rows = x.reshape([&shape[..axis], &[elements(&shape[axis..])]].concat());

    // A scale or a bias that differs between the rows is applied apart.
    let scale = node.input_in(1, x.dtype())?;
    let bias = node.has(2).then(|| node.input_in(2, x.dtype())).transpose()?;
    let is_per_column = |value: Value<'p>| value.rank() <= shape.len() - axis;
    let mut out = if is_per_column(scale) && bias.is_none_or(is_per_column) {
        let as_row =
            |value: Value<'p>| value.broadcast(&shape[axis..]).reshape([elements(&shape[axis..])]);
        RowNorm { is_rms, epsilon, scale: Some(as_row(scale)), bias: bias.map(as_row) }
            .apply(rows)
            .reshape(&*shape)
    } else {
        let scaled =
            RowNorm { is_rms, epsilon, scale: None, bias: None }.apply(rows).reshape(&*shape)
                * scale;
        bias.map_or(scaled, |bias| scaled + bias)
    };
    // The result of these two has the type of the scale.
    if is_rms && node.dtype(1)? != out.dtype() {
        out = out.cast(node.dtype(1)?);
    }
    if !node.wants(1) && !node.wants(2) {
        return Ok(out.into());
    }

    let axes: Vec<_> = (axis..shape.len()).collect();
    let wide = x.cast(DType::F32);
    let mean = (!is_rms).then(|| keep_axes(wide.mean(&axes), &axes));
    let variance = mean.map_or(wide, |mean| wide - mean).map("x * x").mean(&axes);
    let inverse = keep_axes(variance.map(&format!("rsqrt(x + {})", literal(epsilon))), &axes);
    Ok([out].into_iter().chain(mean).chain([inverse]).collect())
}

/// `x * scale + bias`, with a scale and a bias for each channel of the channels-first `x`.
fn per_channel<'p>(x: Value<'p>, scale: Value<'p>, bias: Value<'p>) -> Value<'p> {
    let [scale, bias] = [scale, bias].map(|vector| vector.along(1.min(x.rank() - 1), x.rank()));
    let out = x.builder().temp(x.dtype(), x.shape());
    x.builder()
        .map("x * scale + bias", &[("x", x), ("scale", scale), ("bias", bias)])
        .emit_into(out);
    out
}

fn batch_norm<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let x = node.floats(0, 1..)?;
    let builder = node.builder();
    let statistic = |input| node.input_in(input, x.dtype().accumulator());
    let text = format!("gain / sqrt(variance + {})", literal(node.float("epsilon", 1e-5)?));
    let scale = builder.map(&text, &[("gain", statistic(1)?), ("variance", statistic(4)?)]).emit();
    let inputs = [("bias", statistic(2)?), ("mean", statistic(3)?), ("scale", scale)];
    Ok(per_channel(x, scale, builder.map("bias - mean * scale", &inputs).emit()).into())
}

/// Normalizes each of `groups` runs of channels of each image of the channels-first `x`. The scale
/// and the bias have an entry for each channel, or for each group.
pub(super) fn group_norm<'p>(
    x: Value<'p>,
    groups: usize,
    epsilon: f64,
    scale: Value<'p>,
    bias: Value<'p>,
) -> Checked<Value<'p>> {
    let shape = x.shape();
    require!(
        shape.len() >= 2 && shape[1].is_multiple_of(groups),
        "it cannot make {groups} groups of {shape:?}"
    );
    let rows = x.reshape([shape[0], groups, elements(&shape[1..]) / groups.max(1)]);
    let normalized = rows.layer_norm().epsilon(epsilon).emit();
    Ok(if scale.layout().len() == groups {
        per_channel(normalized, scale, bias).reshape(shape)
    } else {
        per_channel(normalized.reshape(shape), scale, bias)
    })
}

fn grouped<'p>(node: &Node<'_, 'p>, groups: usize) -> Lowered<'p> {
    let epsilon = node.float("epsilon", 1e-5)?;
    Ok(group_norm(node.floats(0, ..)?, groups, epsilon, node.input(1)?, node.input(2)?)?.into())
}

fn lp_norm<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let x = node.floats(0, ..)?;
    let axis = node.axis(-1, x.rank())?;
    let [term, norm] =
        if node.int("p", 2)? == 1 { ["abs(x)", "sum"] } else { ["x * x", "sqrt(sum)"] };
    let builder = node.builder();
    let sum = builder.map(term, &[("x", x)]).dtype(x.dtype().accumulator()).emit().sum([axis]);
    let inputs = [("x", x), ("sum", sum.unsqueeze(axis))];
    Ok(builder.map(&format!("select(sum, x / {norm}, 0)"), &inputs).dtype(x.dtype()).emit().into())
}

fn mean_variance_norm<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let x = node.floats(0, ..)?;
    let axes = axes_of(node.ints("axes")?.unwrap_or(&[0, 2, 3]), x.rank())?;
    let wide = x.cast(x.dtype().accumulator());
    let centered = wide - keep_axes(wide.mean(&axes), &axes);
    let inputs =
        [("x", centered), ("variance", keep_axes(centered.map("x * x").mean(&axes), &axes))];
    let text = format!("x / (sqrt(variance) + {})", literal(node.float("epsilon", 1e-9)?));
    Ok(node.builder().map(&text, &inputs).dtype(x.dtype()).emit().into())
}
