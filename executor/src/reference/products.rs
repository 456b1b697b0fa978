//! `gemm` and `attention`.

use num_complex::Complex64;
use stream_executor_sdk::ops::{Attention, Gemm};

use super::kernels::activate;
use super::rows::log_softmax;
use super::{Array, Thunk, total};

pub(super) fn gemm(thunk: &mut Thunk<'_>, op: &Gemm) {
    let Gemm { m, n, k, .. } = *op;
    let (a, b) = (thunk.complexes(&op.a), thunk.complexes(&op.b));
    let [c, bias] = [&op.c, &op.bias].map(|operand| operand.as_ref().map(|o| thunk.complexes(o)));
    let out = (0..op.out.len()).map(|at| {
        let (batch, row, column) = (at / (m * n), at / n % m, at % n);
        let mut product = Complex64::ZERO;
        for step in 0..k {
            product += a[(batch * m + row) * k + step] * b[(batch * k + step) * n + column];
        }
        let value = op.alpha * product
            + c.as_ref().map_or(Complex64::ZERO, |c| op.beta * c[at])
            + bias.as_ref().map_or(Complex64::ZERO, |bias| bias[column]);
        Complex64::new(activate(op.activation, value.re), value.im)
    });
    thunk.store_complexes(&op.out, out.collect());
}

pub(super) fn attention(thunk: &mut Thunk<'_>, op: &Attention) {
    let Attention { batch, queries, keys, heads, groups, depth, width, .. } = *op;
    let [q, k, v] = [&op.q, &op.k, &op.v].map(|operand| thunk.reals(operand));
    let lengths = op.lengths.as_ref().map(|lengths| thunk.load(lengths, Array::integer));
    let mut out = Vec::new();
    for row in 0..batch * queries * heads {
        let (sequence, query, head) = (row / (queries * heads), row / heads % queries, row % heads);
        let length = lengths.as_ref().map_or(keys, |l| l[sequence].clamp(0, keys as i64) as usize);
        // The rows of `k` and `v` that this query sees.
        let seen: Vec<_> = (0..length)
            .filter(|key| !op.causal || key + queries <= query + length)
            .map(|key| (sequence * keys + key) * groups + head / (heads / groups))
            .collect();
        let score = |key| total((0..depth).map(|d| q[row * depth + d] * k[key * depth + d]));
        let scores: Vec<_> = seen.iter().map(|key| op.scale * score(key)).collect();
        let weights: Vec<_> = log_softmax(&scores).map(f64::exp).collect();
        out.extend((0..width).map(|column| {
            total(seen.iter().zip(&weights).map(|(key, weight)| weight * v[key * width + column]))
        }));
    }
    thunk.store_reals(&op.out, out);
}
