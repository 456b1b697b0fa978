//! `integer_gemm`, and what the kernels of `quantized_gemm` share.

use stream_executor_sdk::ops::{IntegerGemm, QuantizedGemm};
use stream_executor_sdk::{DType, Error, Result};

use super::generate::optional;
use super::{Planner, Source};
use crate::pipeline::Tensor;

/// The most rows for which a thread shares each of its reads of the right factor.
const MAX_ROWS: usize = 8;

impl Source {
    /// Specializes `quantized.cu`, which also needs the size `K`.
    pub(super) fn quantization(&mut self, op: &QuantizedGemm) -> &mut Self {
        self.tensor("scales", &Tensor::from(&op.scales))
            .tensor("zero_points", optional(&op.zero_points).as_ref())
            .sizes(&[("BLOCK", op.block)])
            .define("BITS", op.bits)
            .define("DEFAULT_ZERO_POINT", op.default_zero_point())
    }
}

impl Planner<'_> {
    /// Launches a `quantized_gemm` whose sums have no terms. The tiled kernel takes any other.
    pub fn empty_quantized_gemm(&mut self, op: &QuantizedGemm) -> Result<()> {
        if op.k > 0 {
            return Err(Error::Unsupported(
                "only an empty quantized product is untiled".to_owned(),
            ));
        }
        match optional(&op.bias) {
            Some(bias) => self.copy(&Tensor::from(&op.out), &bias),
            None => self.assign(&Tensor::from(&op.out), "0", &[]),
        }
    }

    pub fn integer_gemm(&mut self, op: &IntegerGemm) -> Result<()> {
        let rows = if op.m == 1 { 1 } else { MAX_ROWS };
        let matrices = op.out.len() / (op.m * op.n);
        let mut source = Source::new("integer_gemm", include_str!("integer_gemm.cu"), DType::I64);
        source
            .items(matrices * op.m.div_ceil(rows) * op.n)
            .tensor("a", &Tensor::from(&op.a))
            .tensor("b", &Tensor::from(&op.b))
            .tensor("a_zero_point", optional(&op.a_zero_point).as_ref())
            .tensor("b_zero_point", optional(&op.b_zero_point).as_ref())
            .tensor("out", &Tensor::from(&op.out))
            .argument("MATRICES", matrices)
            .argument("M", op.m)
            .sizes(&[("N", op.n), ("K", op.k), ("ROWS", rows)]);
        self.launch(source)
    }
}
