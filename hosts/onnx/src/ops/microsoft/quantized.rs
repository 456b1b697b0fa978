//! The ops on quantized weights, and on tensors that stay quantized between ops.

use stream_executor::{DType, Value};

use crate::error::{Checked, require, unsupported};
use crate::import::{Node, literal};
use crate::ops::activations::Activation;
use crate::ops::layout::{Arrange, check_rank, length_of};
use crate::ops::matmul::{as_rows, transposed_if};
use crate::ops::pool::{AVERAGE_ATTRIBUTES, average_pool};
use crate::ops::quantize::{
    DEQUANTIZE, Factor, QUANTIZE, Quantization, dynamic_quantization, integer_product, rescale,
    unpacked,
};
use crate::ops::reduce::keep_axes;
use crate::ops::{Floats, Lowered, Op, axis_of, op, window};

const fn wide(op: Op) -> Op {
    op.floats(Floats::Wide)
}

pub(super) const OPS: &[Op] = &[
    QUANTIZE,
    DEQUANTIZE,
    op("MatMulNBits", matmul_n_bits)
        .attributes(&["K N bits=4|8 block_size accuracy_level weight_prepacked=0"])
        .floats(Floats::Narrow),
    op("GatherBlockQuantized", gather_block_quantized)
        .attributes(&["bits=4|8 block_size gather_axis=0 quantize_axis"])
        .inputs_of_4_bits(&[0, 3])
        .floats(Floats::Narrow),
    wide(op("DynamicQuantizeMatMul", dynamic_quantize_matmul)),
    wide(op("MatMulIntegerToFloat", matmul_integer_to_float)),
    wide(op("QGemm", quantized_gemm).attributes(&["alpha transA transB"])),
    wide(op("QLinearAdd QLinearMul", binary)),
    wide(op("QLinearSigmoid", unary)),
    wide(op("QLinearLeakyRelu", unary).attributes(&["alpha"])),
    wide(op("QLinearSoftmax", unary).attributes(&["axis opset"])),
    wide(op("QLinearGlobalAveragePool", unary).attributes(&["channels_last=0"])),
    wide(op("QLinearAveragePool", unary).attributes(&[
        window::ATTRIBUTES,
        AVERAGE_ATTRIBUTES,
        "channels_last=0",
    ])),
    wide(op("QLinearConcat", concat).attributes(&["axis"])),
];

fn matmul_n_bits<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let a = node.floats(0, 1..)?;
    let k = length_of(node.required_int("K")?)?;
    let n = length_of(node.required_int("N")?)?;
    let bits = node.size("bits", 4)?;
    let block = node.count("block_size", None)?;
    let blocks = k.div_ceil(block);
    require!(a.shape().last() == Some(&k), "its `K` is {k}, but its input is {:?}", a.shape());

    let packed = node
        .input(1)?
        .reshape([n, blocks * (block * bits / 8)])
        .slice(1, 0..(k * bits).div_ceil(8));
    let scales = node.input(2)?.reshape([n, blocks]);
    let zero_points = node.optional(3)?.map(|given| match given.dtype() {
        DType::U8 => unpacked(given.reshape([n, (blocks * bits).div_ceil(8)]), bits, blocks),
        _ => given.reshape([n, blocks]),
    });
    let bias = node.optional(5)?;
    // Level 4 lets the left factor be rounded to 8 bits. Full precision meets the other levels.
    let may_round = node.int("accuracy_level", 0)? == 4;
    let product = as_rows(a, |rows| {
        let mut call = rows.quantized_matmul(packed, scales, bits, block);
        if may_round {
            call = call.fast();
        }
        if let Some(zero_points) = zero_points {
            call = call.zero_points(zero_points);
        }
        if let Some(bias) = bias {
            call = call.bias(bias);
        }
        call.emit()
    });
    Ok(product.into())
}

/// Takes the rows first, so that only those are ever unpacked.
fn gather_block_quantized<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let table = node.ranked(0, 2..)?;
    let block = node.size("block_size", 128)?;
    if table.rank() > 2 || axis_of(node.int("quantize_axis", 1)?, 2)? != 1 || block == 0 {
        unsupported!("only blocks along the rows of a matrix are implemented");
    }
    let indices = node.input(1)?;
    check_rank(indices.rank() + 2)?;
    let rows = |table: Value<'p>| table.gather_along(0, indices).count_from_end().emit();
    // Integers of 4 bits have a byte each here, but a `u8` table holds two in each.
    let is_packed = !node.is_4_bit(0);
    let bits = if is_packed { node.size("bits", 4)? } else { 8 };
    let width = table.shape()[1] * 8 / bits;
    let builder = node.builder();
    let blocks = builder.fill(DType::I64, [width], &format!("index(0) / {block}"));
    let spread = |of_blocks: Value<'p>| of_blocks.gather_along(indices.rank(), blocks).emit();

    let zero_points = match node.optional(3)? {
        Some(given) => spread(unpacked(rows(given), bits, width.div_ceil(block))),
        None => {
            builder.fill(DType::U8, [], &(if is_packed { 1 << (bits - 1) } else { 0 }).to_string())
        }
    };
    let scale = spread(rows(node.floats(2, 2..=2)?));
    let quantization = Quantization { scale, zero_point: Some(zero_points) };
    Ok(quantization.dequantize(unpacked(rows(table), bits, width), scale.dtype()).into())
}

/// The product in the type of its scales, plus the input `bias` if the node has that.
fn real_product<'p>(
    node: &Node<'_, 'p>,
    [a, b]: [Factor<'p>; 2],
    [a_scale, b_scale]: [Value<'p>; 2],
    bias: usize,
) -> Lowered<'p> {
    let product = rescale(integer_product(a, b)?, a_scale, b_scale).in_type(b_scale.dtype());
    Ok(node.optional(bias)?.map_or(product, |bias| product + bias).into())
}

fn dynamic_quantize_matmul<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let x = node.floats(0, ..)?;
    let quantization = dynamic_quantization(x);
    let a =
        Factor { values: quantization.quantize(x, DType::U8), zero_point: quantization.zero_point };
    let b = Factor { values: node.input(1)?, zero_point: node.optional(3)? };
    real_product(node, [a, b], [quantization.scale, node.floats(2, ..)?], 4)
}

fn matmul_integer_to_float<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let a = Factor { values: node.input(0)?, zero_point: node.optional(4)? };
    let b = Factor { values: node.input(1)?, zero_point: node.optional(5)? };
    real_product(node, [a, b], [node.floats(2, ..)?, node.floats(3, ..)?], 6)
}

fn quantized_gemm<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let a = Factor {
        values: transposed_if(node, "transA", node.input(0)?)?,
        zero_point: node.optional(2)?,
    };
    let b = Factor {
        values: transposed_if(node, "transB", node.input(3)?)?,
        zero_point: node.optional(5)?,
    };
    let sums = integer_product(a, b)?;
    let sums = node.optional(6)?.map_or(sums, |bias| sums + bias);
    let scale = node.floats(1, ..)?.map(&format!("x * {}", literal(node.float("alpha", 1.0)?)));
    let product = rescale(sums, scale, node.input(4)?);
    if !node.has(7) {
        return Ok(product.into());
    }
    Ok(Quantization::at(node, 7)?.quantize(product, a.values.dtype()).into())
}

/// The real values of an input whose scale and zero point follow it.
fn real<'p>(node: &Node<'_, 'p>, input: usize) -> Checked<Value<'p>> {
    let x = node.input(input)?;
    Ok(Quantization::at(node, input + 1)?.along(0, x.rank()).dequantize(x, DType::F32))
}

/// Quantizes the result, with the scale at the input `scale`, to the type of the input `like`.
fn quantized<'p>(node: &Node<'_, 'p>, x: Value<'p>, scale: usize, like: usize) -> Lowered<'p> {
    Ok(Quantization::at(node, scale)?.along(0, x.rank()).quantize(x, node.dtype(like)?).into())
}

fn binary<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let (a, b) = (real(node, 0)?, real(node, 3)?);
    quantized(node, if node.op() == "QLinearAdd" { a + b } else { a * b }, 6, 0)
}

fn unary<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let x = real(node, 0)?;
    let result = match node.op().trim_start_matches("QLinear") {
        "AveragePool" => average_pool(node, x)?,
        "GlobalAveragePool" => {
            let axes: Vec<_> = (2..x.rank()).collect();
            keep_axes(x.mean(&axes), &axes)
        }
        "Softmax" if node.int("opset", 13)? < 13 => {
            x.flatten(node.axis(-1, x.rank())?).softmax().reshape(x.shape())
        }
        "Softmax" => x.with_last(node.axis(-1, x.rank())?, Value::softmax),
        name => {
            x.map(&Activation { name, alpha: node.optional_float("alpha")?, beta: None }.of("x")?)
        }
    };
    quantized(node, result, 3, 0)
}

fn concat<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let parts = (2..node.input_count()).step_by(3).map(|input| real(node, input));
    let axis = axis_of(node.required_int("axis")?, node.shape(2)?.len())?;
    quantized(node, node.builder().concat(axis, &parts.collect::<Checked<Vec<_>>>()?), 0, 2)
}
