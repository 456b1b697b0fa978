//! `quantized_gemm` and `integer_gemm`.
//!
//! The left factor is widened once. Each task then unpacks a few columns of the right one, and
//! takes their dot products with every row. So the whole right factor is never held unpacked.

use stream_executor_sdk::ops::{IntegerGemm, QuantizedGemm};
use stream_executor_sdk::{DType, Layout, NativeStream, Operand, Plan, Result};

use crate::machine::Machine;
use crate::memory::{Address, Region, Workspace};
use crate::product::Kernels;
use crate::view::{Transfer, View};

/// The columns that are unpacked together.
const COLUMNS: usize = 16;

/// An operand, to be read and written as its elements in row-major order.
struct Tensor {
    index: usize,
    view: View,
}

impl Tensor {
    fn new(operand: &Operand) -> Self {
        Self { index: operand.index, view: View::new(operand) }
    }

    fn optional(operand: &Option<Operand>) -> Option<Self> {
        operand.as_ref().map(Self::new)
    }

    fn at(&self, arguments: &[*mut u8]) -> Bound<'_> {
        Bound { view: &self.view, base: Address::new(arguments[self.index]) }
    }
}

/// A tensor of one launch.
#[derive(Clone, Copy)]
struct Bound<'a> {
    view: &'a View,
    base: Address,
}

struct WeightsPlan {
    machine: &'static Machine,
    kernels: Kernels<f32>,
    op: QuantizedGemm,
    widen_a: Transfer,
    scales: Tensor,
    zero_points: Option<Tensor>,
    bias: Option<Tensor>,
    out: Tensor,
    rows: Region<f32>,
    columns: Region<f32>,
    /// The scales of one column, and then its zero points.
    of_blocks: Region<f32>,
    workspace: Workspace,
}

pub(super) fn weights_plan(machine: &'static Machine, op: QuantizedGemm) -> Result<Box<dyn Plan>> {
    op.b.require(op.b.strides[1] == 1 || op.b.is_dense())?;
    let mut workspace = Workspace::default();
    let dense = Layout::dense(DType::F32, op.a.shape.clone());
    Ok(Box::new(WeightsPlan {
        machine,
        kernels: Kernels::new(machine.isa),
        widen_a: Transfer { from: View::new(&op.a), to: View::new(&dense) },
        scales: Tensor::new(&op.scales),
        zero_points: Tensor::optional(&op.zero_points),
        bias: Tensor::optional(&op.bias),
        out: Tensor::new(&op.out),
        rows: workspace.shared(op.a.len()),
        columns: workspace.per_worker(machine, op.k.saturating_mul(COLUMNS)),
        of_blocks: workspace.per_worker(machine, 2 * op.scales.shape[1]),
        workspace,
        op,
    }))
}

/// Turns the `packed` numbers of one block into its `weights`.
#[inline(always)]
fn unpack(bits: usize, packed: &[u8], zero_point: f32, scale: f32, weights: &mut [f32]) {
    let weight = |number: u8| (f32::from(number) - zero_point) * scale;
    if bits == 8 {
        weights.iter_mut().zip(packed).for_each(|(to, &byte)| *to = weight(byte));
        return;
    }
    let (pairs, rest) = weights.as_chunks_mut::<2>();
    for (pair, &byte) in pairs.iter_mut().zip(packed) {
        *pair = [weight(byte & 15), weight(byte >> 4)];
    }
    if let [last] = rest {
        *last = weight(packed[pairs.len()] & 15);
    }
}

impl Plan for WeightsPlan {
    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes
    }

    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let Machine { isa, threads } = self.machine;
        let op = &self.op;
        let QuantizedGemm { m, n, k, bits, block, .. } = *op;
        let workspace = Address::workspace(arguments);
        let b = Address::of(&op.b, arguments);
        let [scales, out] = [&self.scales, &self.out].map(|tensor| tensor.at(arguments));
        let [zero_points, bias] =
            [&self.zero_points, &self.bias].map(|it| it.as_ref().map(|it| it.at(arguments)));
        let blocks = op.scales.shape[1];

        // SAFETY: the host passes views that fit the descriptor, and the workspace that was asked
        // for. Each task has its own columns, and each worker its own regions.
        unsafe {
            let wide_a = self.rows.address(workspace, 0);
            self.widen_a.run::<f32>(self.machine, Address::of(&op.a, arguments), wide_a);
            let rows = &*self.rows.slice(workspace, 0);
            threads.run(n.div_ceil(COLUMNS), &|task, worker| {
                let first = task * COLUMNS;
                let count = COLUMNS.min(n - first);
                let columns = self.columns.slice(workspace, worker);
                let of_blocks = self.of_blocks.slice(workspace, worker);
                let (own_scales, own_zero_points) = of_blocks.split_at_mut(blocks);
                own_zero_points.fill(op.default_zero_point().into());
                let mut biases = [0.0f32; COLUMNS];
                if let Some(bias) = bias {
                    bias.view.read(*isa, bias.base, first, &mut biases[..count]);
                }
                isa.vectorize(
                    #[inline(always)]
                    || {
                        for (column, weights) in (first..n).zip(columns.chunks_mut(k.max(1))) {
                            scales.view.read(*isa, scales.base, column * blocks, own_scales);
                            if let Some(given) = zero_points {
                                given.view.read(*isa, given.base, column * blocks, own_zero_points);
                            }
                            let start = b.add(column * op.b.strides[0], DType::U8).get();
                            let packed = std::slice::from_raw_parts::<u8>(start, op.b.shape[1]);
                            for (i, weights) in weights.chunks_mut(block).enumerate() {
                                let packed = &packed[i * block * bits / 8..];
                                unpack(bits, packed, own_zero_points[i], own_scales[i], weights);
                            }
                        }
                        for row in 0..m {
                            let mut results = biases;
                            for (column, result) in results[..count].iter_mut().enumerate() {
                                let weights = &columns[column * k..][..k];
                                *result += self.kernels.dot(&rows[row * k..][..k], weights);
                            }
                            out.view.write(*isa, out.base, row * n + first, &results[..count]);
                        }
                    },
                );
            });
        }
        Ok(())
    }
}

/// A factor of an integer product, as rows along the axis that is summed.
struct IntegerFactor {
    values: Tensor,
    zero_points: Option<Tensor>,
}

impl IntegerFactor {
    /// `order` puts the axis that is summed last.
    fn new(values: &Operand, zero_points: &Option<Operand>, order: &[usize]) -> Self {
        let rows = |operand: &Operand| Tensor {
            index: operand.index,
            view: View::new(&operand.with_axes(order.iter().copied())),
        };
        Self { values: rows(values), zero_points: zero_points.as_ref().map(rows) }
    }

    fn at(&self, arguments: &[*mut u8]) -> BoundFactor<'_> {
        let zero_points = self.zero_points.as_ref().map(|tensor| tensor.at(arguments));
        BoundFactor { values: self.values.at(arguments), zero_points }
    }
}

#[derive(Clone, Copy)]
struct BoundFactor<'a> {
    values: Bound<'a>,
    zero_points: Option<Bound<'a>>,
}

impl BoundFactor<'_> {
    /// Reads row number `row`, less its zero point. `spare` is as long as `to`.
    ///
    /// # Safety
    /// The factor has that row, and its rows are as long as `to`.
    unsafe fn read(self, machine: &Machine, row: usize, spare: &mut [f32], to: &mut [i16]) {
        let mut zero_point = [0.0f32];
        // SAFETY: the factor has the row, and its zero points have its shape.
        unsafe {
            self.values.view.read(machine.isa, self.values.base, row * to.len(), spare);
            if let Some(given) = self.zero_points.filter(|_| !to.is_empty()) {
                given.view.read(machine.isa, given.base, row * to.len(), &mut zero_point);
            }
        }
        for (to, value) in to.iter_mut().zip(spare) {
            *to = (*value - zero_point[0]) as i16;
        }
    }
}

struct IntegerPlan {
    machine: &'static Machine,
    op: IntegerGemm,
    a: IntegerFactor,
    b: IntegerFactor,
    out: Tensor,
    rows: Region<i16>,
    columns: Region<i16>,
    spare: Region<f32>,
    workspace: Workspace,
}

pub(super) fn integer_plan(machine: &'static Machine, op: IntegerGemm) -> Box<dyn Plan> {
    let rank = op.out.rank();
    let mut order: Vec<_> = (0..rank).collect();
    let a = IntegerFactor::new(&op.a, &op.a_zero_point, &order);
    order.swap(rank - 2, rank - 1);
    let mut workspace = Workspace::default();
    Box::new(IntegerPlan {
        machine,
        a,
        b: IntegerFactor::new(&op.b, &op.b_zero_point, &order),
        out: Tensor::new(&op.out),
        rows: workspace.shared(op.a.len()),
        columns: workspace.per_worker(machine, op.k.saturating_mul(COLUMNS)),
        spare: workspace.per_worker(machine, op.k),
        workspace,
        op,
    })
}

#[inline(always)]
fn integer_dot(a: &[i16], b: &[i16]) -> i32 {
    a.iter().zip(b).fold(0, |sum: i32, (&a, &b)| sum.wrapping_add(i32::from(a) * i32::from(b)))
}

impl Plan for IntegerPlan {
    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes
    }

    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let Machine { isa, threads } = self.machine;
        let IntegerGemm { m, n, k, .. } = self.op;
        let workspace = Address::workspace(arguments);
        let [a, b] = [&self.a, &self.b].map(|factor| factor.at(arguments));
        let out = self.out.at(arguments);
        let matrices = self.op.out.len() / (m * n);
        let tasks_of_matrix = n.div_ceil(COLUMNS);

        // SAFETY: the host passes views that fit the descriptor, and the workspace that was asked
        // for. Each task has its own rows or columns, and each worker its own regions.
        unsafe {
            threads.split(matrices * m, k, &|rows, worker| {
                for row in rows {
                    let start = self.rows.address(workspace, 0).get::<i16>().add(row * k);
                    let to = std::slice::from_raw_parts_mut(start, k);
                    a.read(self.machine, row, self.spare.slice(workspace, worker), to);
                }
            });
            let rows = &*self.rows.slice(workspace, 0);
            threads.run(matrices * tasks_of_matrix, &|task, worker| {
                let matrix = task / tasks_of_matrix;
                let first = task % tasks_of_matrix * COLUMNS;
                let count = COLUMNS.min(n - first);
                let columns = self.columns.slice(workspace, worker);
                let spare = self.spare.slice(workspace, worker);
                for column in 0..count {
                    let to = &mut columns[column * k..][..k];
                    b.read(self.machine, matrix * n + first + column, spare, to);
                }
                isa.vectorize(
                    #[inline(always)]
                    || {
                        for row in matrix * m..(matrix + 1) * m {
                            let mut results = [0i64; COLUMNS];
                            for (column, result) in results[..count].iter_mut().enumerate() {
                                let column = &columns[column * k..][..k];
                                *result = integer_dot(&rows[row * k..][..k], column).into();
                            }
                            out.view.write(*isa, out.base, row * n + first, &results[..count]);
                        }
                    },
                );
            });
        }
        Ok(())
    }
}
