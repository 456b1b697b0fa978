//! Quantizing, dequantizing, and the products of quantized tensors.

use stream_executor::{DType, Value};

use super::conv::{self, convolve, convolve_quantized};
use super::layout::{Arrange, check_rank};
use super::matmul::{as_rows, with_vectors};
use super::{Floats, Lowered, Op, op};
use crate::error::{Checked, require};
use crate::file::element_type;
use crate::import::Node;

/// `saturate` is only for floats of 8 bits.
pub(super) const QUANTIZE: Op = op("QuantizeLinear", quantize_linear)
    .attributes(&["axis block_size output_dtype precision=0|1 saturate"])
    .floats(Floats::Wide);
pub(super) const DEQUANTIZE: Op = op("DequantizeLinear", dequantize_linear)
    .attributes(&["axis block_size output_dtype"])
    .inputs_of_4_bits(&[0, 2])
    .floats(Floats::Wide);

pub(super) const OPS: &[Op] = &[
    QUANTIZE,
    DEQUANTIZE,
    op("DynamicQuantizeLinear", dynamic_quantize_linear).floats(Floats::Wide),
    op("MatMulInteger", matmul_integer),
    op("QLinearMatMul", qlinear_matmul).floats(Floats::Wide),
    op("ConvInteger", conv_integer).attributes(conv::ATTRIBUTES),
    op("QLinearConv", qlinear_conv).attributes(conv::ATTRIBUTES).floats(Floats::Wide),
];

/// What an integer stands for: `(integer - zero_point) * scale`. Both broadcast to the tensor.
#[derive(Clone, Copy)]
pub(crate) struct Quantization<'p> {
    pub scale: Value<'p>,
    pub zero_point: Option<Value<'p>>,
}

impl<'p> Quantization<'p> {
    /// The scale at the input `scale`, and the zero point after it.
    pub fn at(node: &Node<'_, 'p>, scale: usize) -> Checked<Self> {
        Ok(Self { scale: node.floats(scale, ..)?, zero_point: node.optional(scale + 1)? })
    }

    fn viewed(self, view: impl Fn(Value<'p>) -> Value<'p>) -> Self {
        Self { scale: view(self.scale), zero_point: self.zero_point.map(view) }
    }

    /// Lays any vectors along `axis` of a tensor with `rank` axes.
    pub fn along(self, axis: usize, rank: usize) -> Self {
        self.viewed(|vector| vector.along(axis, rank))
    }

    /// A map of `x`, `scale` and `zero`.
    fn apply(self, text: &str, x: Value<'p>, dtype: DType) -> Value<'p> {
        let mut inputs = vec![("x", x), ("scale", self.scale)];
        inputs.extend(self.zero_point.map(|zero| ("zero", zero)));
        let text =
            if self.zero_point.is_some() { text.to_owned() } else { text.replace("zero", "0") };
        let out = x.builder().temp(dtype, x.shape());
        x.builder().map(&text, &inputs).emit_into(out);
        out
    }

    pub fn dequantize(self, x: Value<'p>, dtype: DType) -> Value<'p> {
        self.apply("(x - zero) * scale", x, dtype)
    }

    /// The result has the type of the zero point, and `otherwise` without one. Storing saturates.
    pub fn quantize(self, x: Value<'p>, otherwise: DType) -> Value<'p> {
        self.apply("round(x / scale) + zero", x, self.zero_point.map_or(otherwise, Value::dtype))
    }
}

/// A tensor of integers, and what they stand for.
#[derive(Clone, Copy)]
pub(crate) struct Quantized<'p> {
    pub values: Value<'p>,
    pub quantization: Quantization<'p>,
    /// The axis along which the scale changes, if it does.
    pub axis: Option<usize>,
    /// The elements along `axis` that share a scale. Without it, each place along `axis` has one.
    pub block: Option<usize>,
    /// How many bits each integer needs: 4 or 8.
    pub bits: usize,
}

impl<'p> Quantized<'p> {
    /// The integers less their zero point, as floats of `dtype`.
    pub fn centered(self, dtype: DType) -> Value<'p> {
        let Self { values, quantization, axis, .. } = self;
        let Some(zero_point) = quantization.zero_point else { return values.cast(dtype) };
        let inputs = [("x", values), ("zero", zero_point.along(axis.unwrap_or(0), values.rank()))];
        values.builder().map("x - zero", &inputs).dtype(dtype).emit()
    }

    /// The product of `a` with it, in which it stays packed. `None` unless it is a matrix with blocks
    /// along its columns, as a language model's weights are.
    pub fn packed_product(self, a: Value<'p>) -> Option<Value<'p>> {
        let Self { values, quantization, axis, block, bits } = self;
        let [depth, width] = values.shape()[..] else { return None };
        let block = block.filter(|block| axis == Some(0) && block.is_multiple_of(8))?;
        let fits = a.shape().last() == Some(&depth) && depth.is_multiple_of(2);
        if !fits || a.dtype() == DType::F64 {
            return None;
        }
        // `quantized_gemm` takes unsigned numbers, with a row for each column of the result.
        let builder = a.builder();
        let shift = if values.dtype() == DType::I8 { 1 << (bits - 1) } else { 0 };
        let shifted = format!("x + {shift}");
        let unsigned =
            |x: Value<'p>| builder.map(&shifted, &[("x", x.transpose())]).dtype(DType::U8).emit();
        let mut packed = unsigned(values);
        if bits == 4 {
            let pairs = packed.reshape([width, depth / 2, 2]);
            let halves = [("low", pairs.at(2, 0)), ("high", pairs.at(2, 1))];
            packed = builder.map("low + 16 * high", &halves).emit();
        }
        let scales = quantization.scale.transpose().cast(a.dtype());
        let zero_points = match quantization.zero_point {
            Some(given) => Some(unsigned(given)),
            None if shift == 0 => Some(builder.fill(DType::U8, scales.shape(), "0")),
            // The op's default is the shift.
            None => None,
        };
        Some(as_rows(a, |rows| {
            let mut call = rows.quantized_matmul(packed, scales, bits, block);
            if let Some(zero_points) = zero_points {
                call = call.zero_points(zero_points);
            }
            call.emit()
        }))
    }
}

/// The first `count` numbers of each row of bytes, which hold numbers of 4 or 8 `bits`.
pub(crate) fn unpacked(packed: Value<'_>, bits: usize, count: usize) -> Value<'_> {
    let mut shape = packed.shape();
    let last = shape.len().saturating_sub(1);
    if bits == 8 {
        return packed.slice(last, 0..count);
    }
    let halves = packed.unsqueeze(shape.len()).broadcast([&shape[..], &[2]].concat());
    let numbers = halves.map(&format!("bit_and(shift_right(x, 4 * index({})), 15)", shape.len()));
    if let Some(length) = shape.last_mut() {
        *length *= 2;
    }
    numbers.reshape(shape).slice(last, 0..count)
}

/// Applies `call` to the first input, with the scale and zero point of each of its elements.
fn per_element<'p>(
    node: &Node<'_, 'p>,
    call: impl FnOnce(Quantization<'p>, Value<'p>) -> Value<'p>,
) -> Lowered<'p> {
    let x = node.input_as_it_is(0)?;
    let quantization = Quantization::at(node, 1)?;
    if quantization.scale.layout().len() == 1 {
        return Ok(call(quantization.viewed(|one| one.reshape([])), x).into());
    }
    let axis = node.axis(1, x.rank())?;
    let block = node.size("block_size", 0)?;
    if block == 0 {
        return Ok(call(quantization.along(axis, x.rank()), x).into());
    }

    let shape = x.shape();
    require!(quantization.scale.rank() == shape.len(), "its scales need the axes of its input");
    if !shape[axis].is_multiple_of(block) {
        let blocks = node.builder().fill(DType::I64, [shape[axis]], &format!("index(0) / {block}"));
        return Ok(call(quantization.viewed(|it| it.gather_along(axis, blocks).emit()), x).into());
    }
    check_rank(shape.len() + 1)?;
    let mut blocked = shape.clone();
    blocked.splice(axis..=axis, [shape[axis] / block, block]);
    Ok(call(quantization.viewed(|it| it.unsqueeze(axis + 1)), x.reshape(blocked))
        .reshape(shape)
        .into())
}

fn stated_type(node: &Node<'_, '_>) -> Checked<Option<DType>> {
    node.optional_int("output_dtype")?.filter(|&code| code != 0).map(element_type).transpose()
}

fn quantize_linear<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let dtype = stated_type(node)?.unwrap_or(DType::U8);
    per_element(node, |quantization, x| quantization.quantize(x, dtype))
}

fn dequantize_linear<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let dtype = stated_type(node)?.unwrap_or(node.dtype(1)?);
    let values = node.input_as_it_is(0)?;
    if matches!(values.dtype(), DType::I8 | DType::U8) {
        let quantization = Quantization::at(node, 1)?;
        let axis = (quantization.scale.layout().len() > 1).then(|| node.axis(1, values.rank()));
        let block = Some(node.size("block_size", 0)?).filter(|&block| block > 0);
        let bits = if node.is_4_bit(0) { 4 } else { 8 };
        node.note_dequantized(Quantized {
            values,
            quantization,
            axis: axis.transpose()?,
            block,
            bits,
        });
    }
    per_element(node, |quantization, x| quantization.dequantize(x, dtype))
}

/// The quantization to `u8` whose range just holds 0 and all of `x`.
pub(super) fn dynamic_quantization(x: Value<'_>) -> Quantization<'_> {
    let builder = x.builder();
    let all: Vec<_> = (0..x.rank()).collect();
    let low = x.min(&all);
    let text = "select(or(high > 0, low < 0), (max(high, 0) - min(low, 0)) / 255, 1)";
    let scale = builder.map(text, &[("high", x.max(&all)), ("low", low)]).emit();
    let zero_point = builder.map("round(-min(low, 0) / scale)", &[("low", low), ("scale", scale)]);
    Quantization { scale, zero_point: Some(zero_point.dtype(DType::U8).emit()) }
}

fn dynamic_quantize_linear<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let x = node.floats(0, ..)?;
    let quantization = dynamic_quantization(x);
    Ok([
        Some(quantization.quantize(x, DType::U8)),
        Some(quantization.scale),
        quantization.zero_point,
    ]
    .into_iter()
    .collect())
}

/// An 8-bit tensor, and what is taken off its elements.
#[derive(Clone, Copy)]
pub(super) struct Factor<'p> {
    pub values: Value<'p>,
    pub zero_point: Option<Value<'p>>,
}

/// A scale or a zero point of the left factor, of which a vector has an entry for each row.
pub(super) fn per_row(value: Value<'_>) -> Value<'_> {
    match value.shape()[..] {
        [1] => value.reshape([]),
        [_] => value.unsqueeze(1),
        _ => value,
    }
}

/// NumPy's product of two quantized tensors, in `i32`.
pub(super) fn integer_product<'p>(a: Factor<'p>, b: Factor<'p>) -> Checked<Value<'p>> {
    let a_zero_point = a.zero_point.map(per_row);
    with_vectors(a.values, b.values, |left, right| {
        let multiply = |left: Value<'p>| {
            let mut call = left.integer_matmul(right);
            if let Some(zero_point) = a_zero_point {
                call = call.a_zero_point(zero_point);
            }
            if let Some(zero_point) = b.zero_point {
                call = call.b_zero_point(zero_point);
            }
            call.emit()
        };
        let rows_are_alike = a_zero_point.is_none_or(|it| it.rank() == 0);
        Ok(if right.rank() == 2 && rows_are_alike {
            as_rows(left, multiply)
        } else {
            multiply(left)
        })
    })
}

fn matmul_integer<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let a = Factor { values: node.input(0)?, zero_point: node.optional(2)? };
    Ok(integer_product(a, Factor { values: node.input(1)?, zero_point: node.optional(3)? })?.into())
}

/// The `f32` values of the sums of an integer product, whose factors have these scales.
pub(super) fn rescale<'p>(sums: Value<'p>, a: Value<'p>, b: Value<'p>) -> Value<'p> {
    let builder = sums.builder();
    let out = builder.temp(DType::F32, sums.shape());
    builder.map("x * (a * b)", &[("x", sums), ("a", per_row(a)), ("b", b)]).emit_into(out);
    out
}

fn qlinear_matmul<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let a = Factor { values: node.input(0)?, zero_point: node.optional(2)? };
    let sums =
        integer_product(a, Factor { values: node.input(3)?, zero_point: node.optional(5)? })?;
    let product = rescale(sums, node.input(1)?, node.input(4)?);
    Ok(Quantization::at(node, 6)?.quantize(product, a.values.dtype()).into())
}

/// An image, or filters that may have a scale and a zero point for each, from a node's inputs.
fn quantized_input<'p>(
    node: &Node<'_, 'p>,
    values: usize,
    scale: Value<'p>,
    zero_point: usize,
) -> Checked<Quantized<'p>> {
    let quantization = Quantization { scale, zero_point: node.optional(zero_point)? };
    let axis = (values > 0).then_some(0);
    Ok(Quantized { values: node.input(values)?, quantization, axis, block: None, bits: 8 })
}

/// It is computed in `f64`, which holds every sum exactly.
fn conv_integer<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let one = node.constant(&[], &[1f64])?;
    let x = quantized_input(node, 0, one, 2)?.centered(DType::F64);
    let sums = convolve(node, x, quantized_input(node, 1, one, 3)?.centered(DType::F64), None)?;
    Ok(node.builder().map("round(x)", &[("x", sums)]).dtype(DType::I32).emit().into())
}

fn qlinear_conv<'p>(node: &Node<'_, 'p>) -> Lowered<'p> {
    let image = quantized_input(node, 0, node.floats(1, ..)?, 2)?;
    let filters = quantized_input(node, 3, node.floats(4, ..)?, 5)?;
    let bias = node.optional(8)?.map(|bias| {
        rescale(bias, image.quantization.scale.along(0, 1), filters.quantization.scale)
    });
    let real = convolve_quantized(node, image, filters, bias)?;
    Ok(Quantization::at(node, 6)?.quantize(real, node.dtype(0)?).into())
}
