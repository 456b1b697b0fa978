//! `gemm` as a batch of products. A complex one is a real one of twice the depth and width.

use stream_executor_sdk::ops::Gemm;
use stream_executor_sdk::{Layout, Operand, Result};

use super::dots;
use crate::machine::Machine;
use crate::memory::Workspace;
use crate::product::{
    Axes, Columns, Epilogue, Left, MAX_WIDTH, Problem, Product, ProductPlan, ROWS, Right, Tiled,
};
use crate::view::Walk;

pub(super) fn plan<T: Tiled>(machine: &'static Machine, op: &Gemm) -> Result<Box<dyn ProductPlan>> {
    if is_better_transposed(op) {
        return products::<T>(machine, &transposed(op));
    }
    if dots::is_better(op) {
        return Ok(dots::plan::<T>(machine, op));
    }
    products::<T>(machine, op)
}

/// Whether every product of the batch has the same matrix of `operand`.
pub(super) fn is_one_matrix(operand: &Operand) -> bool {
    operand.axes().take(operand.rank() - 2).all(|(size, stride)| size == 1 || stride == 0)
}

/// Whether a few columns are computed from a column-major `a`. As rows, they stream through `a`.
fn is_better_transposed(op: &Gemm) -> bool {
    let is_column_major = op.a.strides[op.a.rank() - 2] == 1 && op.a.strides[op.a.rank() - 1] != 1;
    let keeps_bias = op.n == 1 || op.bias.is_none();
    is_column_major && op.n <= ROWS && op.m > MAX_WIDTH && keeps_bias && !op.a.dtype.is_complex()
}

/// `outᵀ = bᵀ @ aᵀ`. Any bias has one element.
fn transposed(op: &Gemm) -> Gemm {
    let mut swapped = op.clone();
    std::mem::swap(&mut swapped.a, &mut swapped.b);
    std::mem::swap(&mut swapped.m, &mut swapped.n);
    let Gemm { a, b, c, out, bias, .. } = &mut swapped;
    for matrix in [a, b, out].into_iter().chain(c) {
        let last = matrix.rank() - 1;
        matrix.layout.shape.swap(last - 1, last);
        matrix.layout.strides.swap(last - 1, last);
    }
    if let Some(bias) = bias {
        bias.layout = Layout::strided(bias.dtype, [op.m], [0]);
    }
    swapped
}

fn products<T: Tiled>(machine: &'static Machine, op: &Gemm) -> Result<Box<dyn ProductPlan>> {
    let rank = op.batch().len();
    let complex = op.a.dtype.is_complex();
    let columns = |operand: &Operand| -> Result<Columns> {
        let step = operand.strides[operand.rank() - 1];
        // The parts of a complex row only make one evenly spaced line if it has no gaps.
        operand.require(!complex || step == 1 || op.n == 1)?;
        Ok(Columns { operand: operand.index, step: if complex { 1 } else { step } })
    };
    let epilogue = Epilogue {
        dtype: op.out.dtype.real(),
        out: columns(&op.out)?,
        c: op.c.as_ref().map(columns).transpose()?,
        bias: op.bias.as_ref().map(columns).transpose()?,
        alpha: op.alpha,
        beta: op.beta,
        activation: op.activation,
    };

    let mut workspace = Workspace::default();
    let (left, a) = left(&mut workspace, &op.a, rank);
    let [b, out, c] =
        [&op.b, &op.out, op.c.as_ref().unwrap_or(&op.out)].map(|operand| operand.as_real());
    // Batch axes that share their right matrix are just more rows.
    let mut batch = Axes::new();
    let mut rows = Axes::new();
    for (axis, &size) in out.shape[..=rank].iter().enumerate() {
        let [a, b, out, c] = [&a, &b, &out, &c].map(|layout| layout.strides[axis]);
        if axis == rank || b == 0 {
            rows.push((size, [a, out, c]))
        } else {
            batch.push((size, [a, b, out, c, 0]))
        }
    }
    let right = Right {
        operand: op.b.index,
        dtype: b.dtype,
        rows: Walk::new(&[op.k], [&[b.strides[rank]]]),
        mirrored: None,
        step: b.strides[rank + 1],
        complex,
    };
    let problem = Problem::<T> {
        batch,
        rows,
        depth: a.axes().skip(rank + 1).map(|(size, stride)| (size, [stride])).collect(),
        columns: if complex { 2 * op.n } else { op.n },
        left,
        right,
        right_is_constant: op.b.constant,
        epilogue,
        workspace,
    };
    Ok(Box::new(Product::new(machine, problem)))
}

/// The left matrix and its real layout, copied if it is of another type or its rows have gaps.
fn left<T: Tiled>(workspace: &mut Workspace, a: &Operand, batch_rank: usize) -> (Left<T>, Layout) {
    let mut given = a.as_real();
    if given.dtype == T::DTYPE && (a.strides[batch_rank + 1] == 1 || a.shape[batch_rank + 1] <= 1) {
        return (Left::direct(a.index), given);
    }
    let shape = given.shape.clone();
    // What is broadcast is copied once.
    for axis in (0..=batch_rank).filter(|&axis| a.strides[axis] == 0) {
        given.shape[axis] = 1;
    }
    let copy = Layout::dense(T::DTYPE, given.shape.clone());
    let left = Left::dense_copy(workspace, a.index, &given);
    (left, copy.broadcast(&shape).unwrap_or(copy))
}
