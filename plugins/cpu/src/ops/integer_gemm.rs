//! `integer_gemm`.
//!
//! The kernels multiply signed bytes `a` by unsigned bytes `b`. Each factor is moved into that range,
//! together with its zero point. The zero points then come off the sums:
//! `Σ(a − za)(b − zb) = Σab − zb·Σ(a − za) − za·Σb`.

use std::ops::Range;
use std::slice;

use stream_executor_sdk::ops::IntegerGemm;
use stream_executor_sdk::{DType, NativeStream, Operand, Packing, Plan, Result};

use super::gemm::is_one_matrix;
use crate::machine::Machine;
use crate::memory::{Address, Region, Workspace};
use crate::product::{Block, Blocking, Extent, MAX_WIDTH, ROWS, STREAMS, Strided, tiles};
use crate::quantized::{Arrangement, Interleaved, MAX_NARROW, Operands, QuantizedKernels, Source};
use crate::view::{BLOCK, View};

/// The most rows and columns of a task, whose sums and factors stay in L2.
const MAX_ROWS: usize = 12 * ROWS;
const MAX_COLUMNS: usize = STREAMS * MAX_WIDTH;

/// What the correction for the zero points needs to know of a row.
#[derive(Clone, Copy)]
struct RowTerms {
    zero_point: i32,
    /// `Σ(a − za)`.
    centred_sum: i32,
}

struct IntegerPlan {
    machine: &'static Machine,
    kernels: QuantizedKernels,
    op: IntegerGemm,
    /// Where each row of `a`, of its zero points and of `out` starts.
    a_rows: View,
    a_zero_points: Option<View>,
    out_rows: View,
    /// The zero point of each column of each product.
    b_zero_points: Option<View>,
    b: Interleaved,
    /// The rows of one product. If all products have the same `b`, they count as one.
    rows: usize,
    /// The words of a column of `b`.
    words: usize,
    blocking: Blocking,
    arranged: Region<u32>,
    terms: Region<RowTerms>,
    sums: Region<i32>,
    workspace: Workspace,
}

pub(super) fn plan(machine: &'static Machine, op: IntegerGemm) -> Result<Box<dyn Plan>> {
    let last = op.out.rank() - 1;
    for operand in [&op.a, &op.out] {
        operand.require(operand.strides[last] == 1 || operand.shape[last] <= 1)?;
    }
    let kernels = QuantizedKernels::new(machine, 8);
    let all_rows = op.out.len() / op.n;
    let rows = if is_one_matrix(&op.b) && op.b_zero_point.iter().all(is_one_matrix) {
        all_rows
    } else {
        op.m
    };
    let extent = Extent { batch: all_rows / rows, rows, depth: op.k, columns: op.n };
    let max_block = [MAX_ROWS, MAX_COLUMNS / kernels.width];
    let blocking = Blocking::new(machine.threads.count(), extent, kernels.width, max_block);
    let words = op.k.div_ceil(4);
    let row_words = words * kernels.arrangement.parts();
    let of_rows = |operand: &Operand| View::of_axes(operand, 0..last);
    let of_columns = |operand: &Operand| View::new(&operand.with_axes((0..last - 1).chain([last])));
    let mut workspace = Workspace::default();
    Ok(Box::new(IntegerPlan {
        machine,
        kernels,
        a_rows: of_rows(&op.a),
        a_zero_points: op.a_zero_point.as_ref().map(of_rows),
        out_rows: of_rows(&op.out),
        b_zero_points: op.b_zero_point.as_ref().map(of_columns),
        b: Interleaved::new(&op.b, Source::Integers, kernels.width, &mut workspace),
        rows,
        words,
        arranged: workspace.shared(all_rows.saturating_mul(row_words)),
        terms: workspace.shared(all_rows),
        sums: workspace.per_worker(machine, blocking.max_rows() * blocking.max_columns()),
        blocking,
        workspace,
        op,
    }))
}

/// The addresses of one launch.
#[derive(Clone, Copy)]
struct Launch {
    a: Address,
    panels: Address,
    a_zero_points: Option<Address>,
    b_zero_points: Option<Address>,
    out: Address,
    workspace: Address,
    /// Whether the numbers of `b` are all small enough for the narrow kernels.
    is_narrow: bool,
}

impl IntegerPlan {
    fn arrangement(&self, launch: Launch) -> Arrangement {
        if launch.is_narrow { Arrangement::Quads } else { self.kernels.arrangement }
    }

    /// Fills `to` with the zero points from `first` on. An empty factor has none to read.
    ///
    /// # Safety
    /// The view lies at its address, and has these positions.
    unsafe fn read_zero_points(
        &self,
        given: Option<(&View, Address)>,
        first: usize,
        to: &mut [i64],
    ) {
        if let Some((view, base)) = given.filter(|_| self.op.k > 0) {
            // SAFETY: the view lies at `base`, and has these positions.
            unsafe { view.read(self.machine.isa, base, first, to) }
        }
    }

    /// # Safety
    /// The addresses are those of a launch, and no other thread has this row.
    #[inline(always)]
    unsafe fn arrange_row(&self, launch: Launch, row: usize) {
        let offset = if self.op.a.dtype == DType::U8 { 128 } else { 0 };
        let arrangement = self.arrangement(launch);
        let row_words = self.words * arrangement.parts();
        let mut zero_point = [0];
        // SAFETY: `a`, its zero points and the region have this row, and the rows of `a` are dense.
        let (bytes, words) = unsafe {
            self.read_zero_points(
                self.a_zero_points.as_ref().zip(launch.a_zero_points),
                row,
                &mut zero_point,
            );
            let bytes = slice::from_raw_parts::<u8>(self.a_rows.at(launch.a, row).get(), self.op.k);
            (bytes, self.arranged.row(launch.workspace, row, row_words))
        };
        let mut numbers = [0; BLOCK];
        let mut sum = 0_i32;
        for (bytes, words) in
            bytes.chunks(BLOCK).zip(words.chunks_mut(BLOCK / 4 * arrangement.parts()))
        {
            for (number, &byte) in numbers.iter_mut().zip(bytes) {
                *number = byte.wrapping_sub(offset).cast_signed();
                sum = sum.wrapping_add((*number).into());
            }
            numbers[bytes.len()..].fill(0);
            arrangement.arrange(&numbers, words);
        }
        let zero_point = zero_point[0] as i32 - i32::from(offset);
        let centred_sum = sum.wrapping_sub(zero_point.wrapping_mul(self.op.k as i32));
        // SAFETY: the region has an element for each row, and only this thread has this row.
        let terms = unsafe { self.terms.row(launch.workspace, row, 1) };
        terms[0] = RowTerms { zero_point, centred_sum };
    }

    /// # Safety
    /// The addresses are those of a launch whose rows are arranged. No other thread is `worker` or
    /// has this block.
    #[inline(always)]
    unsafe fn run_task(
        &self,
        launch: Launch,
        Block { product, rows, columns }: Block,
        worker: usize,
    ) {
        let width = self.kernels.width;
        let stride = self.blocking.max_columns();
        let first_row = product * self.rows + rows.start;
        // SAFETY: only this worker uses its sums.
        let sums = unsafe { self.sums.slice(launch.workspace, worker) };
        let row_words = self.words * self.arrangement(launch).parts();
        let kernels =
            if launch.is_narrow { &self.kernels.narrow_sums } else { &self.kernels.integer_sums };
        let mut given = [0; MAX_COLUMNS];
        let view = self.b_zero_points.as_ref().zip(launch.b_zero_points);
        // SAFETY: the zero points have these columns of this product.
        unsafe {
            self.read_zero_points(
                view,
                product * self.op.n + columns.start,
                &mut given[..columns.len()],
            )
        };
        let mut zero_points = [0; MAX_COLUMNS];
        let mut column_sums = [0; MAX_COLUMNS];
        for first in (0..columns.len()).step_by(width) {
            let panel = self.b.panel(launch.panels, product, columns.start + first);
            for tile in tiles(rows.len()) {
                let rows =
                    self.arranged.rows_from(launch.workspace, first_row + tile.start, row_words);
                let to = Strided { data: sums[tile.start * stride + first..].as_mut_ptr(), stride };
                let operands = Operands { rows, panel: panel.get(), words: self.words };
                // SAFETY: the regions hold this tile's rows, and a whole panel of their sums.
                unsafe { kernels[tile.len() - 1](operands, to) };
            }
            // SAFETY: a panel ends with a summary of each of its columns.
            let summaries = unsafe { slice::from_raw_parts(self.b.summaries(panel), width) };
            for (column, summary) in (first..).zip(summaries) {
                zero_points[column] = given[column] as i32 - i32::from(summary.least);
                column_sums[column] = summary.sum;
            }
        }

        for (row, sums) in (first_row..).zip(sums.chunks(stride).take(rows.len())) {
            let out = self.out_rows.at(launch.out, row).get::<i32>();
            // SAFETY: the terms have this row, and no thread writes them any more.
            let terms = unsafe { self.terms.rows_from(launch.workspace, row, 1).data.read() };
            // SAFETY: `out` has this row, and only this task has these columns of it.
            let out = unsafe { slice::from_raw_parts_mut(out.add(columns.start), columns.len()) };
            let of_columns = zero_points.iter().zip(&column_sums);
            for ((out, sum), (zero_point, column_sum)) in out.iter_mut().zip(sums).zip(of_columns) {
                *out = sum
                    .wrapping_sub(zero_point.wrapping_mul(terms.centred_sum))
                    .wrapping_sub(terms.zero_point.wrapping_mul(*column_sum));
            }
        }
    }
}

impl Plan for IntegerPlan {
    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes
    }

    fn packings(&self) -> Vec<Packing> {
        self.b.packing().into_iter().collect()
    }

    unsafe fn pack_part(
        &self,
        _: NativeStream,
        operand: usize,
        from: *const u8,
        starts: Range<usize>,
        to: *mut u8,
    ) -> Result<()> {
        // SAFETY: `from` is the operand, and `to` the packing.
        unsafe { self.b.pack(self.machine, operand, from, starts, to) };
        Ok(())
    }

    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let Machine { isa, threads, .. } = self.machine;
        let address = |operand: &Operand| Address::of(operand, arguments);
        // SAFETY: the host passes views that fit the descriptor, and the workspace.
        let panels = unsafe { self.b.prepare(self.machine, arguments) };
        let launch = Launch {
            a: address(&self.op.a),
            panels,
            // SAFETY: the panels have just been made, or were at initialize.
            is_narrow: !self.machine.has_vnni && unsafe { self.b.is_within(panels, MAX_NARROW) },
            a_zero_points: self.op.a_zero_point.as_ref().map(address),
            b_zero_points: self.op.b_zero_point.as_ref().map(address),
            out: address(&self.op.out),
            workspace: Address::workspace(arguments),
        };
        threads.split(self.terms.len, self.op.k / 4, &|rows, _| {
            isa.vectorize(
                #[inline(always)]
                || {
                    for row in rows {
                        // SAFETY: each task has its own rows.
                        unsafe { self.arrange_row(launch, row) };
                    }
                },
            );
        });
        threads.run(self.blocking.count(), &|task, worker| {
            // SAFETY: the rows are arranged, and each task has its own block.
            isa.vectorize(
                #[inline(always)]
                || unsafe { self.run_task(launch, self.blocking.block(task), worker) },
            );
        });
        Ok(())
    }
}
