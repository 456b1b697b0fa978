//! `gemm` and `attention`.

use num_complex::Complex64;
use stream_executor_sdk::ops::{Attention, Gemm};

use super::expr::activate;
use super::rows::log_softmax;
use super::{Array, Operands, total};
use crate::Result;

pub(super) fn gemm(operands: &mut Operands<'_>, op: &Gemm) -> Result<()> {
    let Gemm { m, n, k, .. } = *op;
    let a = operands.complexes(&op.a);
    let b = operands.complexes(&op.b);
    let c = op.c.as_ref().map(|c| operands.complexes(c));
    let bias = op.bias.as_ref().map(|bias| operands.complexes(bias));
    let mut out = Vec::new();
    for at in 0..op.out.len() {
        let batch = at / (m * n);
        let row = at / n % m;
        let column = at % n;
        let mut product = Complex64::ZERO;
        for step in 0..k {
            product += a[(batch * m + row) * k + step] * b[(batch * k + step) * n + column];
        }
        let value = op.alpha * product
            + c.as_ref().map_or(Complex64::ZERO, |c| op.beta * c[at])
            + bias.as_ref().map_or(Complex64::ZERO, |bias| bias[column]);
        out.push(Complex64::new(activate(op.activation, value.re)?, value.im));
    }
    operands.store_complexes(&op.out, out);
    Ok(())
}

pub(super) fn attention(operands: &mut Operands<'_>, op: &Attention) {
    let Attention { batch, queries, keys, heads, groups, depth, width, .. } = *op;
    let q = operands.reals(&op.q);
    let k = operands.reals(&op.k);
    let v = operands.reals(&op.v);
    let lengths = op.lengths.as_ref().map(|lengths| operands.load(lengths, Array::integer));
    let mut out = Vec::new();
    for row in 0..batch * queries * heads {
        let sequence = row / (queries * heads);
        let query = row / heads % queries;
        let group = row % heads / (heads / groups);
        let length = match &lengths {
            Some(lengths) => lengths[sequence].clamp(0, keys as i64) as usize,
            None => keys,
        };
        // The rows of `k` and `v` that this query attends to.
        let visible: Vec<_> = (0..length)
            .filter(|key| !op.causal || key + queries <= query + length)
            .map(|key| (sequence * keys + key) * groups + group)
            .collect();
        let score = |key| total((0..depth).map(|d| q[row * depth + d] * k[key * depth + d]));
        let scores: Vec<_> = visible.iter().map(|key| op.scale * score(key)).collect();
        let weights: Vec<_> = log_softmax(&scores).map(f64::exp).collect();
        for column in 0..width {
            let values = visible.iter().map(|key| v[key * width + column]);
            out.push(total(values.zip(&weights).map(|(value, weight)| weight * value)));
        }
    }
    operands.store_reals(&op.out, out);
}
