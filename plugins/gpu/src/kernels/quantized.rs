//! `quantized_gemm` and `integer_gemm`.

use stream_executor_sdk::ops::{IntegerGemm, QuantizedGemm};
use stream_executor_sdk::{DType, Result};

use super::generate::optional;
use super::prelude::f32_arithmetic;
use super::{Planner, Source};
use crate::pipeline::Tensor;

/// The most rows for which a thread shares each of its reads of the right factor.
const MAX_ROWS: usize = 8;
/// The threads that share one sum of a `quantized_gemm`. It is the smallest wave.
const TEAM: usize = 32;

/// The rows of the left factor that one thread takes.
fn rows_together(m: usize) -> usize {
    if m == 1 { 1 } else { MAX_ROWS }
}

impl Planner<'_> {
    pub fn quantized_gemm(&mut self, op: &QuantizedGemm) -> Result<()> {
        let [a, b, scales, out] = [&op.a, &op.b, &op.scales, &op.out].map(Tensor::from);
        let rows = rows_together(op.m);
        let body = include_str!("quantized_gemm.cu");
        let mut source = Source::new("quantized_gemm", body, f32_arithmetic(a.dtype)?);
        // A run of `a` stays within one block, and within whole bytes unless it is one number.
        // The powers of two that divide `k | 8` are those that divide both.
        source.runs(op.k | 8, &[("a", Some(&a))]);
        source
            .items(op.m.div_ceil(rows) * op.n * TEAM)
            .tensor("b", &b)
            .tensor("scales", &scales)
            .tensor("zero_points", optional(&op.zero_points).as_ref())
            .tensor("bias", optional(&op.bias).as_ref())
            .tensor("out", &out)
            .argument("M", op.m)
            .sizes(&[("N", op.n), ("K", op.k), ("BITS", op.bits), ("BLOCK", op.block)])
            .sizes(&[("ROWS", rows), ("TEAM", TEAM)])
            .define("DEFAULT_ZERO_POINT", op.default_zero_point());
        self.launch(&source)
    }

    pub fn integer_gemm(&mut self, op: &IntegerGemm) -> Result<()> {
        let rows = rows_together(op.m);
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
        self.launch(&source)
    }
}
