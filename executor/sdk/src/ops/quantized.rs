//! The matrix products of quantized numbers.

use super::Precision;
use super::fields::{Checked, Fields, Invalid};
use super::gemm::Factors;
use crate::{DType, Operand};

/// `out = a @ wᵀ + bias`, where `w = (b - zero_points)·scales` has a scale for each block of a row.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QuantizedGemm {
    /// `[m, k]`.
    pub a: Operand,
    /// `[n, ceil(k·bits / 8)]` bytes. Of two 4-bit numbers, the first is in the low bits.
    pub b: Operand,
    /// `[n, ceil(k / block)]`.
    pub scales: Operand,
    /// Shaped like `scales`. Without it, each zero point is [`Self::default_zero_point`].
    pub zero_points: Option<Operand>,
    pub bias: Option<Operand>,
    /// `[m, n]`.
    pub out: Operand,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// 4 or 8.
    pub bits: usize,
    /// The numbers in a block, a multiple of 8.
    pub block: usize,
    /// With [`Precision::Fast`], each block of a row of `a` may be rounded to 8 bits.
    pub precision: Precision,
}

impl QuantizedGemm {
    /// The middle of the range of a quantized number.
    pub fn default_zero_point(&self) -> u8 {
        1 << (self.bits - 1)
    }

    pub(super) fn parse(fields: &mut Fields<'_>) -> Checked<Self> {
        let a = fields.operand("a")?;
        let b = fields.operand("b")?;
        a.expect_type(&[DType::F16, DType::Bf16, DType::F32])?;
        a.expect_rank(2..=2)?;
        b.expect_type(&[DType::U8])?;
        b.expect_rank(2..=2)?;
        let bits = fields.whole("bits", 0)?;
        if bits != 4 && bits != 8 {
            return Err(Invalid::new("bits", "must be 4 or 8"));
        }
        let block = fields.whole("block", 0)?;
        if block == 0 || !block.is_multiple_of(8) {
            return Err(Invalid::new("block", "must be a multiple of 8, and not 0"));
        }
        let m = a.shape[0];
        let k = a.shape[1];
        let n = b.shape[0];
        b.expect_shape(&[n, (k * bits).div_ceil(8)])?;
        let scales = fields.exactly("scales", a.dtype, &[n, k.div_ceil(block)])?;
        let zero_points = fields.optional("zero_points");
        if let Some(zero_points) = &zero_points {
            zero_points.expect_type(&[DType::U8, a.dtype])?;
            zero_points.expect_shape(&scales.shape)?;
        }
        let bias = fields.optional_exactly("bias", a.dtype, &[n])?;
        let out = fields.exactly("out", a.dtype, &[m, n])?;
        let precision = fields.precision()?;
        Ok(Self { a, b, scales, zero_points, bias, out, m, n, k, bits, block, precision })
    }
}

/// `out = (a - a_zero_point) @ (b - b_zero_point)` of 8-bit integers, in wrapping `i32`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct IntegerGemm {
    /// Broadcast to the batch axes of `out`.
    pub a: Operand,
    /// Broadcast to the batch axes of `out`.
    pub b: Operand,
    /// Broadcast to the shape of `a`. It is the same along each row.
    pub a_zero_point: Option<Operand>,
    /// Broadcast to the shape of `b`. It is the same along each column.
    pub b_zero_point: Option<Operand>,
    pub out: Operand,
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

impl IntegerGemm {
    pub(super) fn parse(fields: &mut Fields<'_>) -> Checked<Self> {
        let a = fields.operand("a")?;
        let b = fields.operand("b")?;
        a.expect_type(&[DType::I8, DType::U8])?;
        b.expect_type(&[DType::I8, DType::U8])?;
        let Factors { a, b, shape, m, n, k } = Factors::new(a, b)?;
        Ok(Self {
            a_zero_point: zero_point(fields.optional("a_zero_point"), &a, a.rank() - 1)?,
            b_zero_point: zero_point(fields.optional("b_zero_point"), &b, b.rank() - 2)?,
            out: fields.exactly("out", DType::I32, &shape)?,
            a,
            b,
            m,
            n,
            k,
        })
    }
}

/// Broadcasts the zero point of `factor`, whose axis `summed` is the one that a product sums over.
fn zero_point(given: Option<Operand>, factor: &Operand, summed: usize) -> Checked<Option<Operand>> {
    let Some(given) = given else { return Ok(None) };
    given.expect_type(&[factor.dtype])?;
    let mut shape = factor.shape.clone();
    shape[summed] = 1;
    let Some(mut layout) = given.broadcast(&shape) else {
        return Err(given.mismatch(&format!("broadcast to {shape:?}")));
    };
    layout.shape[summed] = factor.shape[summed];
    layout.strides[summed] = 0;
    Ok(Some(Operand { layout, ..given }))
}
