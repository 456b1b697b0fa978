//! The matrix product.

use super::fields::{Checked, FLOATS, Fields, Invalid};
use super::{Activation, Precision};
use crate::{DType, Layout, Operand};

/// `out = activation(alpha·a@b + beta·c + bias)`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gemm {
    /// Broadcast to the batch axes of `out`.
    pub a: Operand,
    /// Broadcast to the batch axes of `out`.
    pub b: Operand,
    /// `None` also when `beta` is 0, since it must not be read then.
    pub c: Option<Operand>,
    pub bias: Option<Operand>,
    pub out: Operand,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub alpha: f64,
    pub beta: f64,
    pub activation: Option<Activation>,
    pub precision: Precision,
}

impl Gemm {
    /// The batch axes of `out`.
    pub fn batch(&self) -> &[usize] {
        &self.out.shape[..self.out.rank() - 2]
    }

    /// The shape of the product of two shapes, if they have one.
    #[doc(hidden)]
    pub fn shape(a: &[usize], b: &[usize]) -> Option<Vec<usize>> {
        let ([a_batch @ .., m, k], [b_batch @ .., depth, n]) = (a, b) else { return None };
        let batch = super::Map::shape([a_batch, b_batch])?;
        (k == depth).then(|| [&batch[..], &[*m, *n]].concat())
    }

    pub(super) fn parse(fields: &mut Fields<'_>) -> Checked<Self> {
        let a = fields.operand("a")?;
        let b = fields.operand("b")?;
        a.expect_type(&[FLOATS, &[DType::C64, DType::C128]].concat())?;
        b.expect_type(&[a.dtype])?;
        let Factors { a, b, shape, m, n, k } = Factors::new(a, b)?;
        let out = fields.operand("out")?;
        if out.dtype != a.dtype.accumulator() {
            out.expect_type(&[a.dtype])?;
        }
        out.expect_shape(&shape)?;
        let beta = fields.real("beta")?.unwrap_or(1.0);
        let activation = fields.activation()?;
        if activation.is_some() && a.dtype.is_complex() {
            return Err(Invalid::new("activation", "cannot be applied to complex numbers"));
        }
        let c = fields.optional_exactly("c", out.dtype, &shape)?;
        Ok(Self {
            c: if beta == 0.0 { None } else { c },
            bias: fields.optional_exactly("bias", out.dtype, &[n])?,
            alpha: fields.real("alpha")?.unwrap_or(1.0),
            precision: fields.precision()?,
            a,
            b,
            out,
            m,
            n,
            k,
            beta,
            activation,
        })
    }
}

/// The two factors of a product, broadcast to its batch axes.
pub(super) struct Factors {
    pub a: Operand,
    pub b: Operand,
    /// The shape of the product.
    pub shape: Vec<usize>,
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

impl Factors {
    pub fn new(mut a: Operand, mut b: Operand) -> Checked<Self> {
        a.expect_rank(2..=Layout::MAX_RANK)?;
        b.expect_rank(2..=Layout::MAX_RANK)?;
        let shape = Gemm::shape(&a.shape, &b.shape).unwrap_or_default();
        b.expect(!shape.is_empty(), || {
            format!("be [.., K, N] with batch axes that broadcast, for `a` {:?}", a.shape)
        })?;
        let batch = &shape[..shape.len() - 2];
        let k = a.shape[a.rank() - 1];
        let m = shape[batch.len()];
        let n = shape[batch.len() + 1];
        for (operand, matrix) in [(&mut a, [m, k]), (&mut b, [k, n])] {
            if let Some(layout) = operand.broadcast(&[batch, &matrix].concat()) {
                layout.validate().map_err(|reason| Invalid::new(&operand.name, reason))?;
                operand.layout = layout;
            }
        }
        Ok(Self { a, b, shape, m, n, k })
    }
}
