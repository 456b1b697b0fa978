//! `map`, `reduce`, `scan` and `sort`.

use std::cmp::Ordering;

use stream_executor_sdk::expr::Binary;
use stream_executor_sdk::ops::{Map, Reduction, ReductionMode, Scan, ScanMode, Sort};

use super::array::Number;
use super::expr::{binary, convert, evaluate};
use super::{Array, Operands};
use crate::{Layout, Result};

pub(super) fn map(operands: &mut Operands<'_>, op: &Map) -> Result<()> {
    let inputs: Vec<_> =
        op.inputs.iter().map(|input| operands.load(input, Array::number)).collect();
    let dense = Layout::dense(op.out.dtype, op.out.shape.clone());
    let out =
        (0..op.out.len()).map(|at| evaluate(&op.typed, |place| inputs[place][at], &dense, at));
    operands.store(&op.out, out.collect::<Result<Vec<_>>>()?, Array::set_number);
    Ok(())
}

pub(super) fn reduce(operands: &mut Operands<'_>, op: &Reduction) -> Result<()> {
    // With the reduced axes last, each result comes from one run of values.
    let mut x = op.x.clone();
    (x.layout.shape, x.layout.strides) = op.kept.axes().chain(op.reduced.axes()).unzip();
    let x = operands.load(&x, Array::number);
    let len = op.reduced.len();
    let dtype = op.x.dtype.arithmetic();
    let number = |value: usize| convert(Number::Integer(value as i128), dtype);

    let mut out = Vec::new();
    for at in 0..op.out.len() {
        let values = &x[at * len..(at + 1) * len];
        let (operator, start) = match op.mode {
            ReductionMode::Sum | ReductionMode::Mean => (Binary::Add, number(0)),
            ReductionMode::Product => (Binary::Multiply, number(1)),
            ReductionMode::Max | ReductionMode::Argmax => (Binary::Max, values[0]),
            ReductionMode::Min | ReductionMode::Argmin => (Binary::Min, values[0]),
        };
        let mut result = values.iter().try_fold(start, |a, &b| binary(operator, a, b, dtype))?;
        if op.mode == ReductionMode::Mean {
            result = binary(Binary::Divide, result, number(len), dtype)?;
        } else if op.mode.is_position() {
            let before = values.iter().take_while(|&&value| !value.is_nan() && value != result);
            result = Number::Integer(before.count() as i128);
        }
        out.push(result);
    }
    operands.store(&op.out, out, Array::set_number);
    Ok(())
}

pub(super) fn scan(operands: &mut Operands<'_>, op: &Scan) -> Result<()> {
    let dtype = op.x.dtype.arithmetic();
    let (operator, start) = match op.mode {
        ScanMode::Sum => (Binary::Add, 0),
        ScanMode::Product => (Binary::Multiply, 1),
    };
    let mut values = operands.load(&op.x, Array::number);
    for row in values.chunks_mut(op.x.shape[op.x.rank() - 1].max(1)) {
        let mut total = convert(Number::Integer(start), dtype);
        for step in 0..row.len() {
            let at = if op.reverse { row.len() - 1 - step } else { step };
            let before = total;
            total = binary(operator, total, row[at], dtype)?;
            row[at] = if op.exclusive { before } else { total };
        }
    }
    operands.store(&op.out, values, Array::set_number);
    Ok(())
}

pub(super) fn sort(operands: &mut Operands<'_>, op: &Sort) {
    let ascending = |a: Number, b: Number| a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()));
    let mut values = Vec::new();
    let mut positions = Vec::new();
    for row in operands.load(&op.x, Array::number).chunks(op.length.max(1)) {
        let mut order: Vec<_> = (0..row.len()).collect();
        order.sort_by(|&a, &b| {
            let ordering: Ordering = ascending(row[a], row[b]);
            if op.descending { ordering.reverse() } else { ordering }
        });
        values.extend(order[..op.kept].iter().map(|&at| row[at]));
        positions.extend(order[..op.kept].iter().map(|&at| at as i128));
    }
    operands.store(&op.out, values, Array::set_number);
    if let Some(indices) = &op.indices {
        operands.store(indices, positions, Array::set_integer);
    }
}
