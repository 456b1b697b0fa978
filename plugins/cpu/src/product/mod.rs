//! The blocked matrix product behind `gemm` and the convolutions.
//!
//! Element `(i, k)` of the left matrix lies at the offset of row `i` plus that of depth `k`. That
//! covers a strided matrix and the windows of a padded image alike, so a convolution builds no
//! matrix of patches. A constant right matrix is packed at initialize; any other block by block.
//!
//! A task has a block of rows and of panels. The panels stay in L2, and each tile of rows goes
//! across all of them, so that it is read once and its results are written in order.

mod blocking;
mod dots;
mod epilogue;
mod kernels;
mod left;
mod map_epilogue;
mod packed;
mod right;
mod tile;
mod vector;

use std::ops::Range;

pub(crate) use blocking::{Block, Blocking, Extent};
pub(crate) use dots::{DotKernel, DotVectors, dot_kernel};
pub(crate) use epilogue::{Columns, Epilogue, RegisterEpilogue, Targets};
use kernels::{Kernel, widening_kernels};
pub(crate) use kernels::{Kernels, Strided};
pub(crate) use left::Left;
pub(crate) use map_epilogue::{MapEpilogue, ProductPlan};
use packed::Packed;
pub(crate) use packed::{Distinct, PIECE_SPAN_BYTES};
pub(crate) use right::Right;
use stream_executor_sdk::{NativeStream, Packing, Plan, Result};
pub(crate) use tile::{MAX_WIDTH, Panels, ROWS, STREAMS, tiles, tiles_of_height};
use tile::{Prefetch, Tile};
#[cfg(target_arch = "x86_64")]
pub(crate) use vector::methods;
pub(crate) use vector::{MAX_LANES, Tiled, Vector, WithVector, prefetch_run};

use crate::machine::Machine;
use crate::memory::{Address, Region, Workspace};
use crate::number::ProductTotals;
use crate::view::{Line, Walk};

/// The most runs of neighbouring elements that a piece of the depth is made of.
const MAX_RUNS: usize = 128;
/// The most rows of a task, which stay in L2 for the next one.
const MAX_ROWS: usize = 40 * ROWS;
/// The most columns of a task.
const MAX_COLUMNS: usize = 1024;
/// The bytes of a row of the left matrix that one piece of the depth takes. A tile's rows stay in
/// L1 while the panels pass.
const ROW_BYTES: usize = 2 << 10;
/// The size of a piece of a task's panels. It stays in L2 beside the next, which is being fetched.
const PIECE_BYTES: usize = 128 << 10;
/// The depth of a piece of a streamed matrix. Its rows are far apart, and the processor follows only
/// a few at once.
const STREAMED_PIECE: usize = 16;

/// Axes, with their strides in each of `N` operands.
pub(crate) type Axes<const N: usize> = Vec<(usize, [usize; N])>;

pub(crate) fn walk<const N: usize>(axes: &[(usize, [usize; N])]) -> Walk<N> {
    let shape: Vec<_> = axes.iter().map(|&(size, _)| size).collect();
    let strides: [Vec<_>; N] =
        std::array::from_fn(|i| axes.iter().map(|(_, strides)| strides[i]).collect());
    Walk::new(&shape, strides.each_ref().map(Vec::as_slice))
}

/// A batch of products. All strides count real elements.
pub(crate) struct Problem<T> {
    /// The batch axes, with their strides in the left matrix, the right one, `out`, `c` and `bias`.
    pub batch: Axes<5>,
    /// The axes of the rows, with their strides in the left matrix, `out` and `c`.
    pub rows: Axes<3>,
    /// The axes that are summed over, with their strides in the left matrix.
    pub depth: Axes<1>,
    pub columns: usize,
    pub left: Left<T>,
    pub right: Right,
    pub right_is_constant: bool,
    pub epilogue: Epilogue,
    /// The workspace so far, which already holds what `left` needs.
    pub workspace: Workspace,
}

pub(crate) struct Product<T: 'static> {
    machine: &'static Machine,
    kernels: Kernels<T>,
    problem: Problem<T>,
    batch: Walk<5>,
    rows: Walk<3>,
    depth: Walk<1>,
    /// The depth of a piece.
    piece: usize,
    packed: Option<Packed>,
    /// The kernels that read 16-bit packed panels where they lie, if there is a single row. More
    /// rows share a widened copy.
    widening: Option<[Kernel<T>; 4]>,
    /// Whether the tiles read whole panels of the right matrix where they lie.
    is_streamed: bool,
    fused: Option<RegisterEpilogue<T>>,
    blocking: Blocking,
    /// Each worker's spare row, followed by its sums.
    sums: Region<T>,
    /// The totals behind those sums, if there are many pieces.
    totals: Region<f64>,
    /// A piece of a task's panels, unless the tiles read them where they were packed.
    panels: Region<T>,
}

impl<T: Tiled> Product<T> {
    pub fn new(machine: &'static Machine, mut problem: Problem<T>) -> Self {
        let isa = machine.isa.for_rows_of(problem.columns.saturating_mul(size_of::<T>()));
        let kernels = Kernels::new(isa);
        let batch = walk(&problem.batch);
        let rows = walk(&problem.rows);
        let depth = walk(&problem.depth);
        let width = kernels.width(problem.columns);
        // Packing a very narrow matrix would be mostly padding.
        let full_width = Kernels::<T>::new(machine.isa).width(problem.columns);
        let is_packed = problem.right_is_constant && problem.columns * 4 >= full_width;
        let widening =
            widening_kernels(isa, problem.right.dtype).filter(|_| is_packed && rows.len == 1);
        let is_read_in_place = is_packed && (problem.right.dtype == T::DTYPE || widening.is_some());
        // A matrix of one piece and one whole panel stays in L1 as it is.
        let is_small = depth.len <= STREAMED_PIECE && problem.columns == width;
        // A single tile reads each element once, so a copy would only add to that.
        let is_streamed = !is_packed
            && (rows.len <= ROWS || is_small)
            && problem.right.row_stride::<T>().is_some();
        let max_piece = if is_streamed { STREAMED_PIECE } else { ROW_BYTES / size_of::<T>() };
        let piece = piece(&depth, max_piece);
        let extent =
            Extent { batch: batch.len, rows: rows.len, depth: depth.len, columns: problem.columns };
        // A single tile never comes back to a panel, so any number of packed ones will do.
        let in_cache = if is_read_in_place && rows.len <= ROWS {
            usize::MAX
        } else {
            PIECE_BYTES / (piece * size_of::<T>())
        };
        let max_block = [MAX_ROWS, MAX_COLUMNS.min(in_cache).div_ceil(width)];
        let blocking = Blocking::new(machine.threads.count(), extent, width, max_block);
        // With a single piece no sum is kept for a later one, so every tile reuses the same memory.
        let kept = if piece < depth.len { blocking.max_rows() } else { ROWS };
        let columns = blocking.max_columns();
        Self {
            packed: is_packed.then(|| Packed::new(&problem, &blocking, depth.len)),
            widening,
            is_streamed,
            fused: problem.epilogue.fused(),
            sums: problem.workspace.per_worker(machine, (kept + 1) * columns),
            totals: problem.workspace.per_worker(
                machine,
                ProductTotals::len_for(depth.len.div_ceil(piece), kept * columns),
            ),
            panels: problem
                .workspace
                .per_worker(machine, if is_read_in_place { 0 } else { piece * columns }),
            piece,
            blocking,
            depth,
            machine,
            kernels,
            problem,
            batch,
            rows,
        }
    }

    /// The part `depth` of a task's panels, and how many bytes on lies what is needed after it.
    ///
    /// # Safety
    /// The addresses are those of a launch, and no other thread is `worker`.
    #[inline(always)]
    unsafe fn panels(
        &self,
        launch: &Launch<'_>,
        Block { product, columns, .. }: &Block,
        depth: Range<usize>,
        worker: usize,
    ) -> (Panels<T>, Option<usize>) {
        let right = &self.problem.right;
        let width = self.blocking.width;
        let count = columns.len().div_ceil(width);
        let panels = |start: *mut T, row_stride, panel_stride| Panels {
            start,
            count,
            columns: width.min(columns.len()),
            row_stride,
            panel_stride,
        };
        if let Some(packed) = &self.packed {
            let first = packed.offset(*product, columns.start / width) + depth.start * width;
            let start = launch.right.add(first, right.dtype);
            let panel_len = self.depth.len * width;
            if right.dtype == T::DTYPE || self.widening.is_some() {
                let next =
                    if depth.end < self.depth.len { depth.end } else { count * self.depth.len };
                let distance = (next - depth.start) * width * right.dtype.size();
                return (panels(start.get(), width, panel_len), Some(distance));
            }
            // SAFETY: only this worker uses its region of panels.
            let copy = unsafe { self.panels.slice(launch.workspace, worker) };
            let len = depth.len() * width;
            for panel in 0..count {
                let line = Line { start, dtype: right.dtype, step: 1 }.skip(panel * panel_len);
                // SAFETY: the packing holds this piece of each of the block's panels.
                unsafe { line.read(self.machine.isa, &mut copy[panel * len..][..len]) };
            }
            return (panels(copy.as_mut_ptr(), width, len), None);
        }
        let source = launch.right.add(self.batch.offsets(*product)[1], right.dtype);
        if let Some(stride) = right.row_stride::<T>()
            && self.is_streamed
            && columns.len() >= width
        {
            let start = source.get::<T>().wrapping_add(depth.start * stride + columns.start);
            return (panels(start, stride, width), Some(depth.len() * stride * size_of::<T>()));
        }
        // SAFETY: only this worker uses its region of panels, and the right matrix at `source` has
        // the block's rows and columns.
        unsafe {
            let copy = self.panels.slice(launch.workspace, worker);
            right.pack(self.machine.isa, source, depth.clone(), columns.clone(), copy, width);
            (panels(copy.as_mut_ptr(), width, depth.len() * width), None)
        }
    }

    /// # Safety
    /// The addresses are those of a launch, and no other thread is `worker` or has this block.
    #[inline(always)]
    unsafe fn run_block(
        &self,
        launch: &Launch<'_>,
        block: &Block,
        runs: &mut [Range<usize>],
        worker: usize,
    ) {
        let epilogue = &self.problem.epilogue;
        let columns = block.columns.len();
        let [left, _, out, c, bias] = self.batch.offsets(block.product);
        let left = launch.left.get::<T>().wrapping_add(left).cast_const();
        let origin = epilogue.advance(launch.targets, [out, c, bias], block.columns.start);
        let row_targets = epilogue.row_targets(origin);
        let mut map = launch.map;
        let fused = self.fused.filter(|_| columns.is_multiple_of(self.kernels.lanes));
        let fused = fused.map(|fused| fused.absorbing(&mut map));
        let stride = self.blocking.max_columns();
        let count = tiles(block.rows.len()).len();
        let mut a = [left; ROWS];
        let mut targets = [origin; ROWS];

        // SAFETY: the walks name only elements of the operands, and panels are padded to vectors.
        unsafe {
            let (spare, sums) = self.sums.slice(launch.workspace, worker).split_at_mut(stride);
            let mut totals = ProductTotals::new(self.totals.slice(launch.workspace, worker));
            // A depth of 0 still takes one piece, whose sums are 0.
            for first in (0..self.depth.len.max(1)).step_by(self.piece) {
                let depth = first..self.depth.len.min(first + self.piece);
                let runs = runs_of(&self.depth, depth.clone(), runs);
                let (b, next) = self.panels(launch, block, depth.clone(), worker);
                let is_last = depth.end == self.depth.len;
                if is_last {
                    totals.add_to(sums);
                } else if depth.start > 0 {
                    totals.count_step(sums);
                }
                let piece = [depth.len(), b.row_stride * size_of::<T>()];
                let mut offsets = self.rows.offsets_from(block.rows.start);
                for (rows, prefetch) in
                    tiles(block.rows.len()).zip(Prefetch::shares(next, piece, count))
                {
                    for (i, [in_left, in_out, in_c]) in (0..rows.len()).zip(&mut offsets) {
                        a[i] = left.wrapping_add(in_left);
                        targets[i] = row_targets([in_out, in_c]);
                    }
                    let targets = &targets[..rows.len()];
                    let keeps_sums = self.piece < self.depth.len;
                    let first_sum = if keeps_sums { rows.start * stride } else { 0 };
                    let sums = &mut sums[first_sum..];
                    let tile = Tile {
                        a: &a[..rows.len()],
                        runs,
                        b,
                        sums: sums.as_mut_ptr(),
                        sums_stride: stride,
                        accumulate: depth.start > 0,
                        prefetch,
                        finish: fused.as_ref().filter(|_| is_last).map(|fused| (fused, targets)),
                    };
                    match &self.widening {
                        Some(kernels) => kernels[self.kernels.last_vector(b.columns)](&tile),
                        None => self.kernels.run(&tile),
                    }
                    if !is_last {
                        continue;
                    }
                    if let Some(fused) = &fused {
                        fused.activate(self.machine.isa, targets, columns);
                    } else {
                        for (&targets, sums) in targets.iter().zip(sums.chunks_mut(stride)) {
                            epilogue.finish(self.machine.isa, targets, &mut sums[..columns], spare);
                        }
                    }
                    epilogue.apply_map(map, targets, columns, worker);
                }
            }
        }
    }
}

/// The depth that a tile goes through at once: equal pieces of no more than `max_len`.
fn piece(depth: &Walk<1>, max_len: usize) -> usize {
    let (run, [step]) = depth.inner();
    // A piece may start and end within a run.
    let in_runs = (MAX_RUNS - 2).saturating_mul(if step == 1 { run.max(1) } else { 1 });
    let max_len = max_len.min(in_runs) / 16 * 16;
    depth.len.div_ceil(depth.len.div_ceil(max_len).max(1)).next_multiple_of(16).max(16)
}

/// Fills `runs` with the offsets in a row of the left matrix that `piece` of the depth stands for.
#[inline(always)]
fn runs_of<'a>(
    depth: &Walk<1>,
    piece: Range<usize>,
    runs: &'a mut [Range<usize>],
) -> &'a [Range<usize>] {
    let (size, [step]) = depth.inner();
    let mut k = piece.start;
    let mut count = 0;
    while k < piece.end {
        let [start] = depth.offsets(k);
        let len = if step == 1 { (size - k % size).min(piece.end - k) } else { 1 };
        runs[count] = start..start + len;
        k += len;
        count += 1;
    }
    &runs[..count]
}

/// The addresses of one launch.
struct Launch<'a> {
    left: Address,
    right: Address,
    targets: Targets,
    map: Option<MapEpilogue<'a>>,
    workspace: Address,
}

impl<T: Tiled> Plan for Product<T> {
    fn workspace_bytes(&self) -> usize {
        self.problem.workspace.bytes
    }

    fn packings(&self) -> Vec<Packing> {
        self.packed.iter().map(|packed| packed.packing.clone()).collect()
    }

    unsafe fn pack_part(
        &self,
        _: NativeStream,
        _: usize,
        from: *const u8,
        starts: Range<usize>,
        to: *mut u8,
    ) -> Result<()> {
        if let Some(packed) = &self.packed {
            let from = Address::new(from.cast_mut());
            let to = Address::new(to);
            // SAFETY: `from` is the operand, and `to` the packing.
            unsafe {
                packed.fill::<T>(
                    self.machine,
                    &self.problem.right,
                    &self.blocking,
                    from,
                    starts,
                    to,
                )
            }
        }
        Ok(())
    }

    unsafe fn execute(&self, stream: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        // SAFETY: the host passes views that fit the descriptor, and the workspace.
        unsafe { self.execute_with(stream, arguments, None) }.map(drop)
    }
}

impl<T: Tiled> ProductPlan for Product<T> {
    unsafe fn execute_with(
        &self,
        _: NativeStream,
        arguments: &[*mut u8],
        map: Option<MapEpilogue<'_>>,
    ) -> Result<bool> {
        let map = map.filter(|_| self.problem.epilogue.out.step == 1);
        let applies_map = map.is_some();
        let launch = Launch {
            // SAFETY: the host passes views that fit the descriptor, and the workspace that was
            // asked for.
            left: unsafe { self.problem.left.prepare(self.machine, arguments) },
            right: Address::new(arguments[self.problem.right.operand]),
            targets: self.problem.epilogue.targets(arguments),
            map,
            workspace: Address::workspace(arguments),
        };
        let count = self.blocking.count();
        let together = self.blocking.blocks_in_task();
        self.machine.threads.run(count.div_ceil(together), &|task, worker| {
            let mut runs = [const { 0..0 }; MAX_RUNS];
            self.machine.isa.vectorize(
                #[inline(always)]
                || {
                    for index in task * together..count.min((task + 1) * together) {
                        // SAFETY: the blocks are different parts of the result.
                        unsafe {
                            self.run_block(&launch, &self.blocking.block(index), &mut runs, worker)
                        };
                    }
                },
            );
        });
        Ok(applies_map)
    }
}
