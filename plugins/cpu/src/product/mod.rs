//! The blocked matrix product behind `gemm` and the convolutions.
//!
//! Element `(i, k)` of the left matrix lies at the offset of row `i` plus that of depth `k`. That
//! covers a strided matrix and the windows of a padded image alike, so a convolution builds no
//! matrix of patches. A constant right matrix is packed at initialize; any other block by block.

mod epilogue;
mod left;
mod right;
mod tile;

use std::ops::Range;

pub(crate) use epilogue::{Columns, Epilogue};
pub(crate) use left::Left;
pub(crate) use right::Right;
use stream_executor_sdk::{Layout, NativeStream, Packing, Plan, Result};
pub(crate) use tile::{Kernels, Tiled};
use tile::{ROWS, Tile, prefetch};

use crate::machine::Machine;
use crate::memory::{Address, Region, Workspace};
use crate::view::Walk;

/// The most rows that a task takes.
const BLOCK_ROWS: usize = 32 * ROWS;
/// The size of the piece of a panel that stays in L1 while all of a task's rows meet it.
const PIECE_BYTES: usize = 32 << 10;
const MOST_DEPTH: usize = 256;

/// Axes, with their strides in each of `N` operands.
pub(crate) type Axes<const N: usize> = Vec<(usize, [usize; N])>;

fn walk<const N: usize>(axes: &[(usize, [usize; N])]) -> Walk<N> {
    let shape: Vec<_> = axes.iter().map(|axis| axis.0).collect();
    let strides: [Vec<_>; N] = std::array::from_fn(|i| axes.iter().map(|axis| axis.1[i]).collect());
    Walk::new(&shape, strides.each_ref().map(Vec::as_slice))
}

/// A batch of products. All strides count real elements.
pub(crate) struct Problem<T> {
    /// With strides in the left matrix, the right one, `out`, `c` and `bias`.
    pub batch: Axes<5>,
    /// With strides in the left matrix, `out` and `c`.
    pub rows: Axes<3>,
    /// With strides in the left matrix.
    pub depth: Axes<1>,
    pub columns: usize,
    pub left: Left<T>,
    pub right: Right,
    pub right_is_constant: bool,
    pub epilogue: Epilogue,
    /// Already holds what `left` needs.
    pub workspace: Workspace,
}

/// The right matrices that differ, when they are packed ahead.
struct Packed {
    /// The offset of each in the operand.
    sources: Walk<1>,
    /// Which of them each product of the batch uses.
    choice: Walk<1>,
    key: String,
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
    /// The columns of a panel.
    width: usize,
    packed: Option<Packed>,
    /// A task takes this many rows, and this many panels.
    block: [usize; 2],
    sums: Region<T>,
    panel: Region<T>,
}

impl<T: Tiled> Product<T> {
    pub fn new(machine: &'static Machine, mut problem: Problem<T>) -> Self {
        let kernels = T::kernels(machine.isa);
        let (batch, rows, depth) =
            (walk(&problem.batch), walk(&problem.rows), walk(&problem.depth));
        let width = kernels.width().min(problem.columns.next_multiple_of(kernels.lanes));
        let most = MOST_DEPTH.min(PIECE_BYTES / (width * size_of::<T>()));
        // Packing a very narrow matrix would be mostly padding.
        let is_packed = problem.right_is_constant && problem.columns * 4 >= width;
        Self {
            packed: is_packed.then(|| Packed::new(&problem, width)),
            piece: depth
                .len
                .div_ceil(depth.len.div_ceil(most).max(1))
                .next_multiple_of(16)
                .clamp(16, most),
            block: block(
                machine,
                batch.len,
                [rows.len, problem.columns.div_ceil(width)],
                depth.len.saturating_mul(width),
            ),
            sums: problem.workspace.per_worker(machine, (BLOCK_ROWS + 1) * width),
            panel: problem.workspace.per_worker(machine, if is_packed { 0 } else { most * width }),
            depth,
            machine,
            kernels,
            problem,
            batch,
            rows,
            width,
        }
    }

    fn panels(&self) -> usize {
        self.problem.columns.div_ceil(self.width)
    }

    fn columns_of(&self, panel: usize) -> Range<usize> {
        panel * self.width..self.problem.columns.min((panel + 1) * self.width)
    }

    /// # Safety
    /// The addresses are those of a launch, and no other thread is `worker` or has this task.
    #[inline(always)]
    unsafe fn run_task(
        &self,
        launch: &Launch,
        product: usize,
        rows: Range<usize>,
        panels: Range<usize>,
        worker: usize,
    ) {
        let (Problem { right, epilogue, .. }, isa, width) =
            (&self.problem, self.machine.isa, self.width);
        let [left_offset, right_offset, out, c, bias] = self.batch.offsets(product);
        let (mut a, mut offsets) = ([std::ptr::null(); BLOCK_ROWS], [[0; 2]; BLOCK_ROWS]);
        for (i, row) in rows.clone().enumerate() {
            let [in_left, in_out, in_c] = self.rows.offsets(row);
            a[i] = launch.left.get::<T>().wrapping_add(left_offset + in_left).cast_const();
            offsets[i] = [out + in_out, c + in_c];
        }
        let first_panel =
            self.packed.as_ref().map(|packed| packed.choice.offsets(product)[0] * self.panels());
        let mut runs = [const { 0..0 }; MOST_DEPTH];
        // Equal tiles, since one of a single row would take nearly as long as a full one.
        let tiles = rows.len().div_ceil(ROWS);
        let (short, longer) = (rows.len() / tiles, rows.len() % tiles);

        // SAFETY: the walks name only elements of the operands, and panels are padded to `width`.
        unsafe {
            let (spare, sums) = self.sums.slice(launch.workspace, worker).split_at_mut(width);
            for panel in panels {
                let columns = self.columns_of(panel);
                let targets = |i: usize| {
                    epilogue.advance(
                        launch.targets,
                        [offsets[i][0], offsets[i][1], bias],
                        columns.start,
                    )
                };
                // Even no depth is one piece, whose sums are 0.
                for first in (0..self.depth.len.max(1)).step_by(self.piece) {
                    let depth = first..self.depth.len.min(first + self.piece);
                    let runs = runs_of(&self.depth, depth.clone(), &mut runs);
                    let source = launch.right.add(right_offset, right.dtype);
                    let (b, b_stride) = match (first_panel, right.row_stride::<T>()) {
                        (Some(first), _) => (
                            launch
                                .right
                                .get::<T>()
                                .add(((first + panel) * self.depth.len + depth.start) * width),
                            width,
                        ),
                        // A single tile reads each element once, so a copy would only add to that.
                        (None, Some(stride)) if tiles == 1 && columns.len() == width => {
                            (source.get::<T>().add(depth.start * stride + columns.start), stride)
                        }
                        (None, _) => {
                            let piece = self.panel.slice(launch.workspace, worker);
                            right.pack(isa, source, depth.clone(), columns.clone(), piece, width);
                            (piece.as_mut_ptr(), width)
                        }
                    };
                    let (is_last, piece_bytes) =
                        (depth.end == self.depth.len, depth.len() * width * size_of::<T>());
                    for index in 0..tiles {
                        let start = index * short + index.min(longer);
                        let tile_rows = start..start + short + usize::from(index < longer);
                        // With a single piece nothing is kept, so every tile reuses the same lines.
                        let sums = &mut sums
                            [if depth.len() == self.depth.len { 0 } else { start * width }..];
                        if is_last {
                            tile_rows.clone().for_each(|i| self.prefetch_row(targets(i)));
                        }
                        // The first tiles fetch the next piece between them, while they compute.
                        let ahead = index * depth.len() * 64;
                        let ahead = if first_panel.is_some() && ahead < piece_bytes {
                            piece_bytes + ahead
                        } else {
                            0
                        };
                        let tile = Tile {
                            a: &a[tile_rows.clone()],
                            runs,
                            b,
                            b_stride,
                            sums: sums.as_mut_ptr(),
                            sums_stride: width,
                            accumulate: depth.start > 0,
                            prefetch: b.cast::<u8>().wrapping_add(ahead),
                        };
                        self.kernels.run(&tile, columns.len());
                        if is_last {
                            for (i, sums) in tile_rows.zip(sums.chunks_mut(width)) {
                                epilogue.finish(isa, targets(i), &mut sums[..columns.len()], spare);
                            }
                        }
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn prefetch_row(&self, [out, c, _]: epilogue::Targets) {
        for line in (0..self.width * size_of::<T>()).step_by(64) {
            prefetch(out.get::<u8>().wrapping_add(line));
            if self.problem.epilogue.c.is_some() {
                prefetch(c.get::<u8>().wrapping_add(line));
            }
        }
    }
}

/// Fills `runs` with the offsets in a row of the left matrix that `piece` of the depth stands for.
#[inline(always)]
fn runs_of<'a>(
    depth: &Walk<1>,
    piece: Range<usize>,
    runs: &'a mut [Range<usize>],
) -> &'a [Range<usize>] {
    let (size, [step]) = depth.inner();
    let (mut k, mut count) = (piece.start, 0);
    while k < piece.end {
        let ([start], len) =
            (depth.offsets(k), if step == 1 { (size - k % size).min(piece.end - k) } else { 1 });
        runs[count] = start..start + len;
        (k, count) = (k + len, count + 1);
    }
    &runs[..count]
}

/// The rows and panels of a task: as large as the caches allow, yet enough tasks to share evenly.
fn block(
    machine: &Machine,
    batch: usize,
    [rows, panels]: [usize; 2],
    panel_len: usize,
) -> [usize; 2] {
    /// Fewer multiplications than this are not worth a task.
    const LEAST_WORK: usize = 1 << 18;
    let work = [batch, rows, panels, panel_len].into_iter().fold(1, usize::saturating_mul);
    let wanted = (12 * machine.threads.count()).min(work / LEAST_WORK).max(1).div_ceil(batch);
    let mut row_blocks = rows.div_ceil(BLOCK_ROWS);
    // Panels are shared out first, since each further block of rows reads the right matrix again.
    let groups = wanted.div_ceil(row_blocks).min(panels);
    row_blocks = row_blocks.max(wanted.div_ceil(groups).min(rows.div_ceil(4 * ROWS)));
    [rows.div_ceil(row_blocks).next_multiple_of(ROWS), panels.div_ceil(groups)]
}

impl Packed {
    fn new<T: Tiled>(problem: &Problem<T>, width: usize) -> Self {
        let differing: Axes<1> = problem
            .batch
            .iter()
            .map(|&(size, s)| (if s[1] == 0 { 1 } else { size }, [s[1]]))
            .collect();
        let shape: Vec<_> = differing.iter().map(|axis| axis.0).collect();
        let numbers = Layout::dense(T::DTYPE, shape.clone());
        let choice: Axes<1> = (problem.batch.iter().zip(numbers.axes()))
            .map(|(axis, (size, stride))| (axis.0, [if size == 1 { 0 } else { stride }]))
            .collect();
        let Right { rows, mirrored, step, .. } = &problem.right;
        // Besides the view, these fix how it is read, and so what the panels hold.
        let sources = walk(&differing);
        let key = format!(
            "{sources:?} {rows:?} {mirrored:?} {} by {step}, {width} of {}",
            problem.columns,
            T::DTYPE
        );
        Self { sources, choice: walk(&choice), key }
    }
}

struct Launch {
    left: Address,
    right: Address,
    targets: epilogue::Targets,
    workspace: Address,
}

impl<T: Tiled> Plan for Product<T> {
    fn workspace_bytes(&self) -> usize {
        self.problem.workspace.bytes
    }

    fn packings(&self) -> Vec<Packing> {
        let packing = |packed: &Packed| Packing {
            operand: self.problem.right.operand,
            bytes: [packed.sources.len, self.panels(), self.depth.len, self.width]
                .into_iter()
                .fold(size_of::<T>(), usize::saturating_mul),
            key: packed.key.clone(),
        };
        self.packed.iter().map(packing).collect()
    }

    unsafe fn pack(&self, _: NativeStream, _: usize, from: *const u8, to: *mut u8) -> Result<()> {
        let Some(Packed { sources, .. }) = &self.packed else { return Ok(()) };
        let (from, to, len) =
            (Address::new(from.cast_mut()), Address::new(to), self.depth.len * self.width);
        let right = &self.problem.right;
        self.machine.threads.run(sources.len * self.panels(), &|index, _| {
            let source = from.add(sources.offsets(index / self.panels())[0], right.dtype);
            // SAFETY: `to` holds every panel, and each task fills its own.
            unsafe {
                let panel = std::slice::from_raw_parts_mut(to.get::<T>().add(index * len), len);
                right.pack(
                    self.machine.isa,
                    source,
                    0..self.depth.len,
                    self.columns_of(index % self.panels()),
                    panel,
                    self.width,
                );
            }
        });
        Ok(())
    }

    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let launch = Launch {
            // SAFETY: these are the arguments of a launch.
            left: unsafe { self.problem.left.prepare(self.machine, arguments) },
            right: Address::new(arguments[self.problem.right.operand]),
            targets: self.problem.epilogue.targets(arguments),
            workspace: Address::workspace(arguments),
        };
        let [rows, panels] = self.block;
        let (row_blocks, groups) = (self.rows.len.div_ceil(rows), self.panels().div_ceil(panels));
        self.machine.threads.run(self.batch.len * row_blocks * groups, &|task, worker| {
            let (product, row, panel) = (
                task / groups / row_blocks,
                task / groups % row_blocks * rows,
                task % groups * panels,
            );
            let (rows, panels) =
                (row..self.rows.len.min(row + rows), panel..self.panels().min(panel + panels));
            // SAFETY: the tasks write different parts of the result.
            self.machine.isa.vectorize(
                #[inline(always)]
                || unsafe { self.run_task(&launch, product, rows, panels, worker) },
            );
        });
        Ok(())
    }
}
