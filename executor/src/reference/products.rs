//! The matrix products and `attention`.

use num_complex::Complex64;
use stream_executor_sdk::ops::{Attention, Gemm, IntegerGemm, QuantizedGemm};

use super::expr::activate;
use super::rows::log_softmax;
use super::{Array, Operands, total};
use crate::{DType, Result};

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

pub(super) fn quantized_gemm(operands: &mut Operands<'_>, op: &QuantizedGemm) {
    let QuantizedGemm { n, k, bits, block, .. } = *op;
    let a = operands.reals(&op.a);
    let bytes = operands.load(&op.b, Array::integer);
    let scales = operands.reals(&op.scales);
    let zero_points =
        operands.reals_or(&op.zero_points, op.default_zero_point().into(), scales.len());
    let bias = operands.reals_or(&op.bias, 0.0, n);
    let weight = |column: usize, step: usize| {
        let byte = bytes[column * op.b.shape[1] + step * bits / 8];
        let number = (byte >> (step * bits % 8)) % (1 << bits);
        let block = column * op.scales.shape[1] + step / block;
        (number as f64 - zero_points[block]) * scales[block]
    };
    let out = (0..op.out.len()).map(|at| {
        total((0..k).map(|step| a[at / n * k + step] * weight(at % n, step))) + bias[at % n]
    });
    operands.store_reals(&op.out, out);
}

pub(super) fn integer_gemm(operands: &mut Operands<'_>, op: &IntegerGemm) {
    let IntegerGemm { m, n, k, .. } = *op;
    let centered = |factor, zero_point| {
        let values = operands.reals(factor);
        let zero_points = operands.reals_or(zero_point, 0.0, values.len());
        let differences =
            values.iter().zip(zero_points).map(|(value, zero)| (value - zero) as i128);
        differences.collect::<Vec<_>>()
    };
    let a = centered(&op.a, &op.a_zero_point);
    let b = centered(&op.b, &op.b_zero_point);
    let out = (0..op.out.len()).map(|at| {
        let term = |step| a[at / n * k + step] * b[(at / (m * n) * k + step) * n + at % n];
        (0..k).map(term).sum()
    });
    operands.store(&op.out, out, Array::set_integer);
}

/// The score of a key, from its product with the query and its element of any mask.
pub(super) fn attention_score(op: &Attention, product: f64, mask: impl FnOnce() -> f64) -> f64 {
    let scaled = op.scale * product;
    let score = op.softcap.map_or(scaled, |cap| cap * (scaled / cap).tanh());
    let Some(operand) = &op.mask else { return score };
    match (operand.dtype == DType::Bool, mask()) {
        (true, 0.0) => f64::NEG_INFINITY,
        (true, _) => score,
        (false, bias) if bias <= Attention::MAX_HIDING_BIAS.into() => bias,
        (false, bias) => score + bias,
    }
}

/// The weight of each of the first `length` keys for a query, from the score of each.
pub(super) fn attention_weights(
    op: &Attention,
    query: usize,
    length: usize,
    score: impl Fn(usize) -> f64,
) -> Vec<f64> {
    // Both sides of each comparison have the number of queries added, to stay above 0.
    let lined_up = query + length;
    let is_seen = |key: usize| {
        let is_too_late = op.causal && key + op.queries > lined_up;
        let is_too_early = op.window.is_some_and(|window| key + op.queries + window <= lined_up);
        !is_too_late && !is_too_early
    };
    let scores = (0..length).map(|key| if is_seen(key) { score(key) } else { f64::NEG_INFINITY });
    let scores: Vec<_> = scores.collect();
    if scores.iter().all(|&score| score == f64::NEG_INFINITY) {
        return Vec::new();
    }
    log_softmax(&scores).map(f64::exp).collect()
}

pub(super) fn attention(operands: &mut Operands<'_>, op: &Attention) {
    let Attention { batch, queries, keys, heads, groups, depth, width, .. } = *op;
    let q = operands.reals(&op.q);
    let k = operands.reals(&op.k);
    let v = operands.reals(&op.v);
    let lengths = op.lengths.as_ref().map(|lengths| operands.load(lengths, Array::integer));
    let mask = op.mask.as_ref().map_or(Vec::new(), |mask| operands.reals(mask));
    let mut out = Vec::new();
    for row in 0..batch * queries * heads {
        let sequence = row / (queries * heads);
        let query = row / heads % queries;
        let group = row % heads / (heads / groups);
        let length = match &lengths {
            Some(lengths) => lengths[sequence].clamp(0, keys as i128) as usize,
            None => keys,
        };
        let key_row = |key| (sequence * keys + key) * groups + group;
        let mask_row = (sequence * heads + row % heads) * queries + query;
        let weights = attention_weights(op, query, length, |key| {
            let terms = (0..depth).map(|d| q[row * depth + d] * k[key_row(key) * depth + d]);
            attention_score(op, total(terms), || mask[mask_row * keys + key])
        });
        for column in 0..width {
            let seen = weights.iter().enumerate().filter(|&(_, &weight)| weight != 0.0);
            out.push(total(seen.map(|(key, weight)| weight * v[key_row(key) * width + column])));
        }
    }
    operands.store_reals(&op.out, out);
}
