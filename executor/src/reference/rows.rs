//! `norm` and `softmax`.

use stream_executor_sdk::ops::{Norm, NormMode, Softmax};

use super::{Operands, largest, total};
use crate::Layout;

fn rows<'a>(values: &'a [f64], layout: &Layout) -> impl Iterator<Item = &'a [f64]> + use<'a> {
    values.chunks(layout.shape[layout.rank() - 1].max(1))
}

pub(super) fn norm(operands: &mut Operands<'_>, op: &Norm) {
    let len = op.x.len();
    let residual = operands.reals_or(&op.residual, 0.0, len);
    let scale = operands.reals_or(&op.scale, 1.0, len);
    let bias = operands.reals_or(&op.bias, 0.0, len);
    let sum: Vec<_> = operands.reals(&op.x).iter().zip(residual).map(|(x, r)| x + r).collect();
    let normalized = rows(&sum, &op.x).flat_map(|row| {
        let mean = match op.mode {
            NormMode::Layer => total(row.iter().copied()) / row.len() as f64,
            NormMode::Rms => 0.0,
        };
        let variance = total(row.iter().map(|x| (x - mean).powi(2))) / row.len() as f64;
        row.iter().map(move |x| (x - mean) / (variance + op.epsilon).sqrt())
    });
    operands.store_reals(&op.out, normalized.enumerate().map(|(at, x)| x * scale[at] + bias[at]));
    if let Some(operand) = &op.sum {
        operands.store_reals(operand, sum);
    }
}

pub(super) fn softmax(operands: &mut Operands<'_>, op: &Softmax) {
    let x = operands.reals(&op.x);
    let logarithms = rows(&x, &op.x).flat_map(log_softmax);
    operands.store_reals(&op.out, logarithms.map(|log| if op.log { log } else { log.exp() }));
}

pub(super) fn log_softmax(row: &[f64]) -> impl Iterator<Item = f64> {
    let top = largest(row.iter().copied());
    // The largest value's own weight of 1 is left to `ln_1p`, so that it rounds no tiny weight away.
    let first_top = row.iter().position(|&x| x == top && top.is_finite());
    let others = row.iter().enumerate().filter(|&(at, _)| Some(at) != first_top);
    let log_sum = total(others.map(|(_, x)| (x - top).exp())).ln_1p();
    row.iter().map(move |x| x - top - log_sum)
}
