//! `quantized_gemm`. The weights are never held unpacked beyond a piece of one panel.

use std::ops::Range;
use std::slice;

use stream_executor_sdk::ops::{Precision, QuantizedGemm};
use stream_executor_sdk::{NativeStream, Packing, Plan, Result};

use crate::machine::{Isa, Machine};
use crate::memory::{Address, Region, Workspace};
use crate::number::{Number, ProductTotals};
use crate::product::{
    Block, Blocking, Columns, Epilogue, Extent, Kernels, MAX_WIDTH, Panels, ProductPlan, ROWS,
    STREAMS, Strided, Targets, tiles_of_height,
};
use crate::quantized::{BlockScale, Interleaved, Operands, QuantizedKernels, ScaledPanel, Source};
use crate::view::Line;

/// The most rows and columns of a task, whose sums stay in L2.
const MAX_ROWS: usize = 24 * ROWS;
const MAX_COLUMNS: usize = STREAMS * MAX_WIDTH;
/// The depth of a piece of a panel that is unpacked at once.
const PIECE: usize = 256;
/// About the depth that is summed in `f32`. The sums of several such segments are added up in `f64`.
const SEGMENT: usize = 4096;
/// The longest block of `a` that is rounded. One large value in a longer one would drown too many.
const MAX_ROUNDED_BLOCK: usize = 256;

/// The form in which the kernels read `a`. Each row is padded with zeros to whole words.
#[derive(Clone, Copy)]
enum LeftForm {
    Floats {
        rows: Region<f32>,
        /// Each worker's unpacked piece of a panel.
        piece: Region<f32>,
    },
    /// Each block is rounded to bytes, so that the products are of integers.
    Rounded { rows: Region<u32>, scales: Region<BlockScale> },
}

struct QuantizedPlan {
    machine: &'static Machine,
    kernels: QuantizedKernels,
    float_kernels: Kernels<f32>,
    op: QuantizedGemm,
    /// The numbers in a word of a column.
    in_word: usize,
    words: usize,
    blocks: usize,
    /// The words of a segment.
    segment: usize,
    left: LeftForm,
    numbers: Interleaved,
    scales: Interleaved,
    zero_points: Option<Interleaved>,
    epilogue: Epilogue,
    blocking: Blocking,
    /// Each worker's `f32` copies of a panel's scales and of its zero points.
    widened: [Region<f32>; 2],
    sums: Region<f32>,
    /// The totals behind the sums, if there are several segments.
    totals: Region<f64>,
    workspace: Workspace,
}

pub(super) fn plan(machine: &'static Machine, op: QuantizedGemm) -> Box<dyn ProductPlan> {
    let kernels = QuantizedKernels::new(machine, op.bits);
    let width = kernels.width;
    let in_word = 32 / op.bits;
    let words = op.k.div_ceil(in_word);
    let blocks = op.scales.shape[1];
    let mut workspace = Workspace::default();
    let left = if op.precision == Precision::Fast && op.block <= MAX_ROUNDED_BLOCK {
        LeftForm::Rounded {
            rows: workspace.shared(op.m.saturating_mul(words * kernels.arrangement.parts())),
            scales: workspace.shared(op.m.saturating_mul(blocks)),
        }
    } else {
        LeftForm::Floats {
            rows: workspace.shared(op.m.saturating_mul(words * in_word)),
            piece: workspace.per_worker(machine, PIECE * width),
        }
    };
    let extent = Extent { batch: 1, rows: op.m, depth: op.k, columns: op.n };
    let blocking =
        Blocking::new(machine.threads.count(), extent, width, [MAX_ROWS, MAX_COLUMNS / width]);
    // A block that has been rounded cannot be split.
    let segment =
        if op.block <= MAX_ROUNDED_BLOCK { SEGMENT.next_multiple_of(op.block) } else { SEGMENT };
    let sums = blocking.max_rows() * blocking.max_columns();
    let mut interleave = |operand, source| Interleaved::new(operand, source, width, &mut workspace);
    Box::new(QuantizedPlan {
        machine,
        kernels,
        float_kernels: Kernels::new(machine.isa),
        in_word,
        words,
        blocks,
        segment: segment / in_word,
        left,
        numbers: interleave(&op.b, Source::Packed),
        scales: interleave(&op.scales, Source::PerBlock),
        zero_points: op.zero_points.as_ref().map(|given| interleave(given, Source::PerBlock)),
        epilogue: Epilogue {
            dtype: op.out.dtype,
            out: Columns::of(&op.out),
            c: None,
            bias: op.bias.as_ref().map(Columns::of),
            alpha: 1.0,
            beta: 1.0,
            activation: None,
        },
        widened: [(); 2].map(|()| workspace.per_worker(machine, blocks.saturating_mul(width))),
        sums: workspace.per_worker(machine, sums),
        totals: workspace.per_worker(machine, if op.k > segment { sums } else { 0 }),
        blocking,
        workspace,
        op,
    })
}

/// The addresses of one launch. Those of the weights' parts are where their panels start.
#[derive(Clone, Copy)]
struct Launch {
    a: Address,
    numbers: Address,
    scales: Address,
    zero_points: Option<Address>,
    targets: Targets,
    workspace: Address,
}

/// Some of the words of a panel.
struct Segment {
    panel: *const u32,
    scaling: ScaledPanel,
    words: Range<usize>,
}

/// Rounds a block to bytes, with its largest magnitude as 127. Its scale is NaN or infinite if any
/// value is.
#[inline(always)]
fn round_block(values: &[f32], numbers: &mut [i8]) -> BlockScale {
    // Adding this leaves a number's nearest integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    // The bits of magnitudes sort as the magnitudes do, with NaN last.
    let largest =
        f32::from_bits(values.iter().fold(0, |bits, value| bits.max(value.abs().to_bits())));
    let factor = (127.0 / largest).smaller(f32::MAX);
    let mut sum = 0;
    for (number, value) in numbers.iter_mut().zip(values) {
        *number = (value * factor + ROUNDER).to_bits() as i8;
        sum += i32::from(*number);
    }
    let scale = 1.0 / factor;
    BlockScale { scale, minus_sum: -scale * sum as f32 }
}

impl QuantizedPlan {
    fn weight_parts(&self) -> impl Iterator<Item = &Interleaved> {
        [&self.numbers, &self.scales].into_iter().chain(&self.zero_points)
    }

    fn arranged_words(&self) -> usize {
        self.words * self.kernels.arrangement.parts()
    }

    /// Brings one row of `a` into its [`LeftForm`].
    ///
    /// # Safety
    /// The addresses are those of a launch, and no other thread has this row.
    #[inline(always)]
    unsafe fn prepare_row(&self, isa: Isa, launch: Launch, row: usize) {
        let QuantizedGemm { a, k, block, .. } = &self.op;
        let line = Line {
            start: launch.a.add(row * a.strides[0], a.dtype),
            dtype: a.dtype,
            step: a.strides[1],
        };
        match &self.left {
            // SAFETY: `a` and the region have this row.
            LeftForm::Floats { rows, .. } => unsafe {
                let (values, padding) =
                    rows.row(launch.workspace, row, self.words * self.in_word).split_at_mut(*k);
                line.read(isa, values);
                padding.fill(0.0);
            },
            LeftForm::Rounded { rows, scales } => {
                // SAFETY: both regions have this row.
                let (words, scales) = unsafe {
                    (
                        rows.row(launch.workspace, row, self.arranged_words()),
                        scales.row(launch.workspace, row, self.blocks),
                    )
                };
                let arrangement = self.kernels.arrangement;
                let blocks =
                    words.chunks_mut(block / self.in_word * arrangement.parts()).zip(scales);
                let mut buffer = [0.0; MAX_ROUNDED_BLOCK];
                let mut numbers = [0; MAX_ROUNDED_BLOCK];
                for (first, (words, scale)) in (0..*k).step_by(*block).zip(blocks) {
                    let len = (k - first).min(*block);
                    // SAFETY: the row has these elements.
                    let values = unsafe { line.skip(first).borrow(isa, &mut buffer[..len]) };
                    *scale = round_block(values, &mut numbers);
                    numbers[len..*block].fill(0);
                    arrangement.arrange(&numbers, words);
                }
            }
        }
    }

    /// The scales and zero points of the panel that starts at `column`, as `f32`.
    ///
    /// # Safety
    /// The addresses are those of a launch, and no other thread is `worker`.
    #[inline(always)]
    unsafe fn scaling(
        &self,
        launch: Launch,
        column: usize,
        default: &[f32],
        worker: usize,
    ) -> ScaledPanel {
        let as_floats = |part: &Interleaved, panels, copy: Region<f32>| {
            let line = Line { start: part.panel(panels, 0, column), dtype: part.dtype(), step: 1 };
            // SAFETY: the panel is as long as the copy, which only this worker uses.
            unsafe { line.borrow(self.machine.isa, copy.slice(launch.workspace, worker)).as_ptr() }
        };
        let zero_points = match self.zero_points.as_ref().zip(launch.zero_points) {
            Some((given, panels)) => Strided {
                data: as_floats(given, panels, self.widened[1]),
                stride: self.kernels.width,
            },
            None => Strided { data: default.as_ptr(), stride: 0 },
        };
        let scales = as_floats(&self.scales, launch.scales, self.widened[0]);
        ScaledPanel { words_in_block: self.op.block / self.in_word, scales, zero_points }
    }

    /// Writes the sums of `rows` times one segment of a panel.
    ///
    /// # Safety
    /// The addresses are those of a launch whose rows are prepared, and no other thread is
    /// `worker`. `sums` has room for a panel's width in each of the rows.
    #[inline(always)]
    unsafe fn multiply(
        &self,
        launch: Launch,
        rows: Range<usize>,
        Segment { panel, scaling, words: summed }: Segment,
        sums: Strided<*mut f32>,
        worker: usize,
    ) {
        let Self { kernels, words, in_word, .. } = *self;
        match self.left {
            LeftForm::Rounded { rows: arranged, scales } => {
                for tile in tiles_of_height(rows.len(), kernels.scaled_height) {
                    let first = rows.start + tile.start;
                    let rows = arranged.rows_from(launch.workspace, first, self.arranged_words());
                    let scales = scales.rows_from(launch.workspace, first, self.blocks);
                    let to =
                        Strided { data: sums.data.wrapping_add(tile.start * sums.stride), ..sums };
                    // SAFETY: the regions hold this tile's rows.
                    unsafe {
                        kernels.scaled_sums[tile.len() - 1](
                            Operands { rows, panel, words },
                            scales,
                            scaling,
                            summed.clone(),
                            to,
                        )
                    };
                }
            }
            LeftForm::Floats { rows: floats, .. } if self.op.m == 1 => {
                let row = floats.address(launch.workspace, 0).get();
                // SAFETY: the region is the one row, and no thread writes it any more.
                unsafe {
                    (kernels.row_sums)(
                        slice::from_raw_parts(row, floats.len),
                        panel,
                        scaling,
                        summed,
                        sums.data,
                    )
                };
            }
            LeftForm::Floats { rows: floats, piece } => {
                let a = floats.rows_from(launch.workspace, rows.start, words * in_word);
                let start = piece.address(launch.workspace, worker).get::<f32>();
                let width = kernels.width;
                let b =
                    Panels { start, count: 1, columns: width, row_stride: width, panel_stride: 0 };
                let depth = summed.start * in_word..self.op.k.min(summed.end * in_word);
                // A depth of 0 still takes one piece, whose sums are 0.
                for first in (depth.start..depth.end.max(1)).step_by(PIECE) {
                    let end = depth.end.min(first + PIECE);
                    let a = Strided { data: a.data.wrapping_add(first), ..a };
                    // SAFETY: this worker's piece has room for these words, and `a` has this depth.
                    unsafe {
                        (kernels.unpack)(
                            panel,
                            scaling,
                            first / in_word..end.div_ceil(in_word),
                            start,
                        );
                        self.float_kernels.run_rows(
                            [rows.len(), end - first],
                            a,
                            b,
                            None,
                            sums,
                            first > depth.start,
                        );
                    }
                }
            }
        }
    }

    /// # Safety
    /// The addresses are those of a launch whose rows are prepared. No other thread is `worker` or
    /// has this block.
    #[inline(always)]
    unsafe fn run_task(&self, launch: Launch, Block { rows, columns, .. }: Block, worker: usize) {
        let stride = self.blocking.max_columns();
        let default_zero_points = [f32::from(self.op.default_zero_point()); MAX_WIDTH];
        // SAFETY: only this worker uses its sums.
        let sums = unsafe { self.sums.slice(launch.workspace, worker) };
        // SAFETY: only this worker uses its totals.
        let mut totals = ProductTotals::new(unsafe { self.totals.slice(launch.workspace, worker) });
        if self.totals.len > 0 {
            // Each segment moves the sums of all the panels, written or not.
            sums.fill(0.0);
        }
        for column in columns.clone().step_by(self.kernels.width) {
            let panel = self.numbers.panel(launch.numbers, 0, column).get();
            // SAFETY: the addresses are those of a launch.
            let scaling = unsafe { self.scaling(launch, column, &default_zero_points, worker) };
            for first in (0..self.words.max(1)).step_by(self.segment) {
                let words = first..self.words.min(first + self.segment);
                let to = Strided { data: sums[column - columns.start..].as_mut_ptr(), stride };
                // SAFETY: the sums have room for whole panels.
                unsafe {
                    self.multiply(
                        launch,
                        rows.clone(),
                        Segment { panel, scaling, words },
                        to,
                        worker,
                    )
                };
                totals.take(sums);
            }
        }
        totals.add_to(sums);
        let mut spare = [0.0; MAX_COLUMNS];
        for (row, sums) in rows.zip(sums.chunks_mut(stride)) {
            let offsets = [row * self.op.out.strides[0], 0, 0];
            let targets = self.epilogue.advance(launch.targets, offsets, columns.start);
            // SAFETY: only this task has these columns of this row.
            unsafe {
                self.epilogue.finish(
                    self.machine.isa,
                    targets,
                    &mut sums[..columns.len()],
                    &mut spare,
                )
            };
        }
    }
}

impl Plan for QuantizedPlan {
    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes
    }

    fn packings(&self) -> Vec<Packing> {
        self.weight_parts().filter_map(Interleaved::packing).collect()
    }

    unsafe fn pack_part(
        &self,
        _: NativeStream,
        operand: usize,
        from: *const u8,
        starts: Range<usize>,
        to: *mut u8,
    ) -> Result<()> {
        for part in self.weight_parts() {
            // SAFETY: `from` is the operand, and `to` its packing.
            unsafe { part.pack(self.machine, operand, from, starts.clone(), to) };
        }
        Ok(())
    }

    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let Machine { isa, threads, .. } = self.machine;
        // SAFETY: the host passes views that fit the descriptor, and the workspace.
        let prepare = |part: &Interleaved| unsafe { part.prepare(self.machine, arguments) };
        let launch = Launch {
            a: Address::of(&self.op.a, arguments),
            numbers: prepare(&self.numbers),
            scales: prepare(&self.scales),
            zero_points: self.zero_points.as_ref().map(prepare),
            targets: self.epilogue.targets(arguments),
            workspace: Address::workspace(arguments),
        };
        threads.split(self.op.m, self.op.k, &|rows, _| {
            isa.vectorize(
                #[inline(always)]
                || {
                    for row in rows {
                        // SAFETY: each task has its own rows.
                        unsafe { self.prepare_row(*isa, launch, row) };
                    }
                },
            );
        });
        threads.run(self.blocking.count(), &|task, worker| {
            // SAFETY: the rows are prepared, and each task has its own block.
            isa.vectorize(
                #[inline(always)]
                || unsafe { self.run_task(launch, self.blocking.block(task), worker) },
            );
        });
        Ok(())
    }
}

impl ProductPlan for QuantizedPlan {}
