//! `fft`, by the definition of the discrete Fourier transform.

use std::f64::consts::TAU;

use num_complex::Complex64;
use stream_executor_sdk::ops::{Fft, FftMode};

use super::Operands;

pub(super) fn fft(operands: &mut Operands<'_>, op: &Fft) {
    let Some((&length, outer)) = op.lengths.split_last() else { return };
    let inverse = op.mode.is_inverse();
    let last = op.x.rank() - 1;
    let mut values = operands.complexes(&op.x);

    // The outer axes are transformed before the last one. That order defines the result of `irfft`
    // for input that is not Hermitian.
    let mut stride = op.x.shape[last];
    for &length in outer.iter().rev() {
        for start in (0..values.len()).filter(|start| (start / stride).is_multiple_of(length)) {
            let line: Vec<_> = (0..length).map(|step| values[start + step * stride]).collect();
            for (step, value) in dft(&line, inverse).into_iter().enumerate() {
                values[start + step * stride] = value;
            }
        }
        stride *= length;
    }
    let rows = values.chunks(op.x.shape[last]).flat_map(|row| {
        let mut row = row.to_vec();
        if op.mode == FftMode::Irfft {
            // The input holds half of a spectrum, and the other half is its conjugate mirror image.
            for missing in row.len()..length {
                row.push(row[length - missing].conj());
            }
        }
        dft(&row, inverse).into_iter().take(op.out.shape[last])
    });
    operands.store_complexes(&op.out, rows.collect());
}

fn dft(line: &[Complex64], inverse: bool) -> Vec<Complex64> {
    let n = line.len();
    let turn = if inverse { TAU } else { -TAU };
    let scale = if inverse { 1.0 / n as f64 } else { 1.0 };
    let roots: Vec<_> = (0..n).map(|k| Complex64::cis(turn * k as f64 / n as f64)).collect();
    // Leaving the zeros out makes a very long signal affordable, if it is sparse.
    let terms: Vec<_> = line.iter().enumerate().filter(|(_, x)| **x != Complex64::ZERO).collect();
    let bin = |k: usize| terms.iter().map(|&(j, x)| x * roots[j * k % n]).sum::<Complex64>();
    (0..n).map(|k| scale * bin(k)).collect()
}
