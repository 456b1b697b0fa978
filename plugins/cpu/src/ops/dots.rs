//! `gemm` as one dot product for each result, where tiles would be mostly padding or would have to
//! transpose a matrix that they read only once.

use stream_executor_sdk::ops::Gemm;
use stream_executor_sdk::{NativeStream, Operand, Plan, Result};

use super::gemm::is_one_matrix;
use crate::machine::Machine;
use crate::memory::Address;
use crate::product::{
    Axes, Columns, DotKernel, DotVectors, Epilogue, ProductPlan, Tiled, dot_kernel, walk,
};
use crate::view::Walk;

/// With no more rows or columns than this, a matrix is not worth packing.
const MAX_THIN: usize = 3;
/// A product of no more multiplications than this takes less time than setting up a tile.
const MAX_TINY: usize = 256;
/// The results that are finished together. Their factors stay in a cache for the next line.
const LINE: usize = 32;

pub(super) fn is_better(op: &Gemm) -> bool {
    if op.a.dtype.is_complex() {
        return false;
    }
    let last = op.a.rank() - 1;
    let are_dense = op.a.strides[last] == 1 && op.b.strides[last - 1] == 1;
    let rows = if is_one_matrix(&op.b) { op.out.len() / op.n } else { op.m };
    let is_thin = op.n <= MAX_THIN || (rows <= MAX_THIN && !op.b.constant);
    let is_tiny = rows.saturating_mul(op.n).saturating_mul(op.k) <= MAX_TINY;
    (are_dense && is_thin) || is_tiny
}

struct Dots<T> {
    machine: &'static Machine,
    kernel: DotKernel<T>,
    a: Factor,
    b: Factor,
    depth: usize,
    /// The length of the longest axis of `out`, along which the lines run.
    line_axis: usize,
    /// The other axes, with their strides in `a`, `b`, `out`, `c` and `bias`.
    others: Walk<5>,
    epilogue: Epilogue,
}

struct Factor {
    operand: Operand,
    /// The distance between the vectors of a line.
    stride: usize,
    /// The distance between the elements of a vector.
    step: usize,
}

impl Factor {
    /// The vectors of a line from its result `first` on. The line starts `offset` elements in.
    fn of_line(&self, base: Address, offset: usize, first: usize) -> DotVectors {
        let start = base.add(offset + first * self.stride, self.operand.dtype);
        DotVectors { start, stride: self.stride, step: self.step }
    }
}

pub(super) fn plan<T: Tiled>(machine: &'static Machine, op: &Gemm) -> Box<dyn ProductPlan> {
    let last = op.out.rank() - 1;
    let mut axes = Axes::<5>::new();
    for (axis, (size, in_out)) in op.out.axes().enumerate() {
        let in_a = if axis == last { 0 } else { op.a.strides[axis] };
        let in_b = if axis == last - 1 { 0 } else { op.b.strides[axis] };
        let in_c = op.c.as_ref().map_or(0, |c| c.strides[axis]);
        let in_bias = op.bias.as_ref().filter(|_| axis == last).map_or(0, |bias| bias.strides[0]);
        axes.push((size, [in_a, in_b, in_out, in_c, in_bias]));
    }
    let longest = (0..=last).max_by_key(|&axis| axes[axis].0).unwrap_or(last);
    let (line_axis, [in_a, in_b, in_out, in_c, in_bias]) = axes.remove(longest);
    let columns = |operand: &Operand, step| Columns { operand: operand.index, step };
    Box::new(Dots::<T> {
        machine,
        kernel: dot_kernel(machine.isa, op.a.dtype),
        a: Factor { operand: op.a.clone(), stride: in_a, step: op.a.strides[last] },
        b: Factor { operand: op.b.clone(), stride: in_b, step: op.b.strides[last - 1] },
        depth: op.k,
        line_axis,
        others: walk(&axes),
        epilogue: Epilogue {
            dtype: op.out.dtype,
            out: columns(&op.out, in_out),
            c: op.c.as_ref().map(|c| columns(c, in_c)),
            bias: op.bias.as_ref().map(|bias| columns(bias, in_bias)),
            alpha: op.alpha,
            beta: op.beta,
            activation: op.activation,
        },
    })
}

impl<T: Tiled> Plan for Dots<T> {
    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let Machine { isa, threads, .. } = self.machine;
        let [a, b] = [&self.a, &self.b].map(|factor| Address::of(&factor.operand, arguments));
        let targets = self.epilogue.targets(arguments);
        let lines = self.line_axis.div_ceil(LINE) * self.others.len;
        let cost = self.depth.saturating_mul(LINE.min(self.line_axis));
        threads.split(lines, cost, &|lines, _| {
            let mut sums = [T::ZERO; LINE];
            let mut spare = [T::ZERO; LINE];
            for line in lines {
                let first = line / self.others.len * LINE;
                let sums = &mut sums[..LINE.min(self.line_axis - first)];
                let [in_a, in_b, out, c, bias] = self.others.offsets(line % self.others.len);
                let a = self.a.of_line(a, in_a, first);
                let b = self.b.of_line(b, in_b, first);
                let targets = self.epilogue.advance(targets, [out, c, bias], first);
                // SAFETY: the host passes views that fit the descriptor, and each task has its own
                // lines of the result.
                unsafe {
                    (self.kernel)(a, b, self.depth, sums);
                    self.epilogue.finish(*isa, targets, sums, &mut spare);
                }
            }
        });
        Ok(())
    }
}

impl<T: Tiled> ProductPlan for Dots<T> {}
