//! Products, activations and norms that an optimizer has merged with their neighbours.
//!
//! They are taken apart again here, and the executor's compiler merges what pays on each device.

use stream_executor::{DType, Value};

use crate::error::{Checked, require};
use crate::import::Node;
use crate::ops::activations::Activation;
use crate::ops::conv::{self, convolve};
use crate::ops::layout::Arrange;
use crate::ops::matmul::{GEMM_ATTRIBUTES, gemm, matmul, scaled_matmul, transposed_if};
use crate::ops::norm::{RowNorm, group_norm};
use crate::ops::{Floats, Lowered, Op, op, window};

pub(super) const OPS: &[Op] = &[
    op("FusedMatMul", fused_matmul)
        .attributes(&["alpha transA transB transBatchA transBatchB"])
        .floats(Floats::Narrow),
    op("FusedGemm", fused_gemm)
        .attributes(&[
            GEMM_ATTRIBUTES,
            "activation activation_alpha activation_beta activation_gamma",
        ])
        .floats(Floats::Narrow),
    op("GemmFastGelu", gemm_fast_gelu).floats(Floats::Narrow),
    op("FusedConv", fused_conv)
        .attributes(&[window::ATTRIBUTES, "group activation activation_params"])
        .floats(Floats::Narrow),
    op("NhwcConv", nhwc_conv).attributes(conv::ATTRIBUTES).floats(Floats::Narrow),
    op("Gelu BiasGelu", |node| Ok(plus(node, node.floats(0, ..)?, 1)?.map("gelu(x)").into())),
    op("FastGelu", |node| Ok(plus(node, node.floats(0, ..)?, 1)?.map("gelu_tanh(x)").into())),
    op("QuickGelu", quick_gelu).attributes(&["alpha"]),
    op("BiasSplitGelu", bias_split_gelu),
    op("BiasAdd", |node| Ok(plus(node, plus(node, node.input(0)?, 1)?, 2)?.into())),
    op("SkipLayerNormalization SkipSimplifiedLayerNormalization", skip_norm)
        .attributes(&["epsilon"]),
    op("EmbedLayerNormalization", embed_norm)
        .attributes(&["epsilon mask_index_type"])
        .floats(Floats::Narrow),
    op("GroupNorm SkipGroupNorm", fused_group_norm)
        .attributes(&["activation=0|1 channels_last epsilon groups"]),
];

/// `x` plus an input, if the node has that.
fn plus<'p>(node: &Node<'_, 'p>, x: Value<'p>, input: usize) -> Checked<Value<'p>> {
    Ok(node.optional(input)?.map_or(x, |addend| x + addend))
}

fn fused_matmul<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let factor = |input, batch_flag, flag| {
        let x = node.floats(input, ..)?;
        let x =
            if node.flag(batch_flag)? && x.rank() > 2 { x.move_axis(0, x.rank() - 2) } else { x };
        transposed_if(node, flag, x)
    };
    let a = factor(0, "transBatchA", "transA")?;
    Ok(scaled_matmul(a, factor(1, "transBatchB", "transB")?, node.float("alpha", 1.0)?)?.into())
}

/// Applies the activation that the node names, if it names one.
fn activate<'p>(
    node: &Node<'_, 'p>,
    x: Value<'p>,
    alpha: Option<f64>,
    beta: Option<f64>,
) -> Lowered<'p> {
    match node.text("activation", "")? {
        "" => Ok(x.into()),
        name => Ok(x.map(&Activation { name, alpha, beta }.of("x")?).into()),
    }
}

fn fused_gemm<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let beta = node.optional_float("activation_beta")?.or(node.optional_float("activation_gamma")?);
    activate(node, gemm(node)?, node.optional_float("activation_alpha")?, beta)
}

fn gemm_fast_gelu<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    Ok(plus(node, matmul(node.floats(0, ..)?, node.input(1)?)?, 2)?.map("gelu_tanh(x)").into())
}

fn fused_conv<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let image = convolve(node, node.floats(0, ..)?, node.input(1)?, node.optional(2)?)?;
    let parameters = node.float_list("activation_params")?;
    activate(node, plus(node, image, 3)?, parameters.first().copied(), parameters.get(1).copied())
}

fn nhwc_conv<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let [x, w] = [node.floats(0, 3..)?, node.ranked(1, 3..)?].map(Arrange::channels_first);
    Ok(convolve(node, x, w, node.optional(2)?)?.channels_last().into())
}

fn quick_gelu<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let swish = Activation { name: "Swish", alpha: Some(node.float("alpha", 1.702)?), beta: None };
    Ok(node.floats(0, ..)?.map(&swish.of("x")?).into())
}

fn bias_split_gelu<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let [_, _, width] = node.axes(0)?;
    let sum = plus(node, node.floats(0, ..)?, 1)?;
    let inputs = [("x", sum.slice(2, 0..width / 2)), ("gate", sum.slice(2, width / 2..width))];
    Ok(node.builder().map("x * gelu(gate)", &inputs).emit().into())
}

fn skip_norm<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let is_rms = node.op() == "SkipSimplifiedLayerNormalization";
    let sum = plus(node, node.floats(0, 1..)?, if is_rms { 3 } else { 4 })? + node.input(1)?;
    let bias = if is_rms { None } else { node.optional(3)? };
    let norm = RowNorm {
        is_rms,
        epsilon: node.float("epsilon", 1e-12)?,
        scale: Some(node.input(2)?),
        bias,
    };
    Ok([Some(norm.apply(sum)), None, None, Some(sum)].into_iter().collect())
}

fn embed_norm<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let [batch, length] = node.axes(0)?;
    let builder = node.builder();
    let positions = match node.optional(8)? {
        Some(given) => node.input(3)?.gather(given),
        None => node.input(3)?.slice(0, 0..length),
    };
    let mut sum = node.floats(2, 2..=2)?.gather(node.input(0)?) + positions;
    node.ignore(4);
    if let Some(segments) = node.optional(1)? {
        sum = sum + node.input(4)?.gather(segments);
    }
    let epsilon = node.float("epsilon", 1e-12)?;
    let norm =
        RowNorm { is_rms: false, epsilon, scale: Some(node.input(5)?), bias: Some(node.input(6)?) };
    let lengths = match node.optional(7)? {
        Some(mask) => mask.map("x == 1").sum([1]),
        None => builder.fill(DType::I32, [batch], "0"),
    };
    Ok([norm.apply(sum), lengths, sum].into_iter().collect())
}

fn fused_group_norm<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let is_channels_last = node.int("channels_last", 1)? != 0;
    let mut sum = node.floats(0, 4..=4)?;
    if node.op() == "SkipGroupNorm" {
        require!(is_channels_last, "it needs its channels last");
        let skip = node.input(3)?;
        sum = plus(
            node,
            sum + if skip.rank() == 2 { skip.unsqueeze(1).unsqueeze(1) } else { skip },
            4,
        )?;
    }
    let x = if is_channels_last { sum.channels_first() } else { sum };
    let groups = node.count("groups", None)?;
    let mut out =
        group_norm(x, groups, node.float("epsilon", 1e-5)?, node.input(1)?, node.input(2)?)?;
    if node.flag("activation")? {
        out = out.map("silu(x)");
    }
    Ok([if is_channels_last { out.channels_last() } else { out }, sum].into_iter().collect())
}
