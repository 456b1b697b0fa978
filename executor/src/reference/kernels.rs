//! `map`, `reduce`, `gather` and `scatter`.

use stream_executor_sdk::Operand;
use stream_executor_sdk::ops::{Gather, Map, Reduce, ReduceMode, Scatter};

use super::expr::{Number, evaluate};
use super::{Array, Operands, largest, min, total, unknown};
use crate::{DType, Layout, Result};

pub(super) fn map(operands: &mut Operands<'_>, op: &Map) -> Result<()> {
    match op.arithmetic {
        DType::I64 => {
            let out = evaluate_all(operands, op, Array::integer)?;
            operands.store(&op.out, out, Array::set_integer);
        }
        DType::F32 | DType::F64 => {
            let out = evaluate_all(operands, op, Array::real)?;
            operands.store_reals(&op.out, out);
        }
        other => return Err(unknown("arithmetic in", other.name())),
    }
    Ok(())
}

fn evaluate_all<N: Number>(
    operands: &Operands<'_>,
    op: &Map,
    get: fn(&Array, usize) -> N,
) -> Result<Vec<N>> {
    let inputs: Vec<_> = op.inputs.iter().map(|input| operands.load(input, get)).collect();
    let dense = Layout::dense(op.out.dtype, op.out.shape.clone());
    (0..op.out.len()).map(|at| evaluate(&op.expr, &inputs, &dense, at)).collect()
}

pub(super) fn reduce(operands: &mut Operands<'_>, op: &Reduce) {
    // With the reduced axes last, each result comes from one run of values.
    let mut x = op.x.clone();
    (x.layout.shape, x.layout.strides) = op.kept.axes().chain(op.reduced.axes()).unzip();
    let x = operands.reals(&x);
    let len = op.reduced.len();
    let out = (0..op.out.len()).map(|at| {
        let values = || x[at * len..(at + 1) * len].iter().copied();
        match op.mode {
            ReduceMode::Sum => total(values()),
            ReduceMode::Mean => total(values()) / len as f64,
            ReduceMode::Max => largest(values()),
            ReduceMode::Min => values().fold(f64::INFINITY, min),
            ReduceMode::Argmax => {
                let best = largest(values());
                values().take_while(|&value| !value.is_nan() && value != best).count() as f64
            }
        }
    });
    operands.store_reals(&op.out, out);
}

/// The bits of each element, so that no value passes through a float.
fn elements(operands: &Operands<'_>, operand: &Operand) -> Vec<Vec<u8>> {
    operands.load(operand, |array, at| array.bits(at).to_vec())
}

pub(super) fn gather(operands: &mut Operands<'_>, op: &Gather) {
    let table = elements(operands, &op.table);
    let width = op.table.shape[1..].iter().product();
    let last_row = op.table.shape[0].saturating_sub(1) as i64;
    let mut out = Vec::new();
    for index in operands.load(&op.indices, Array::integer) {
        let row = index.clamp(0, last_row) as usize;
        out.extend(&table[row * width..][..width]);
    }
    operands.store(&op.out, out, |array, at, bits| array.set_bits(at, bits));
}

pub(super) fn scatter(operands: &mut Operands<'_>, op: &Scatter) {
    let updates = elements(operands, &op.updates);
    let mut out = elements(operands, &op.out);
    let width = op.out.shape[1..].iter().product();
    for (update, index) in operands.load(&op.indices, Array::integer).into_iter().enumerate() {
        if (0..op.out.shape[0] as i64).contains(&index) {
            let row = &updates[update * width..][..width];
            out[index as usize * width..][..width].clone_from_slice(row);
        }
    }
    operands.store(&op.out, out, |array, at, bits| array.set_bits(at, &bits));
}
