//! A 3×3 convolution of stride 1 by Winograd's method, with up to four times fewer multiplications.
//!
//! Patches of the image and the filters are transformed to `N · N` points. At each point, tiles by
//! channels times channels by filters is a plain product, and a last transform gives the outputs.
//! A task takes a block of tiles and filters through all the points, so its sums stay in L2.

mod choice;
mod image;
mod matrices;
mod transforms;

use std::ops::Range;

pub(super) use choice::{SUFFIX, TileSize, algorithms, tile_size};
use image::Tiling;
use matrices::{Buffer, Matrices};
use stream_executor_sdk::ops::Conv;
use stream_executor_sdk::{NativeStream, Packing, Plan, Result};
use transforms::{FourOutputs, Transforms, TwoOutputs, both_axes};

use super::conv::filter_columns;
use crate::machine::Machine;
use crate::memory::{Address, Region, Workspace};
use crate::product::{
    Block, Blocking, Extent, Kernels, Left, MAX_WIDTH, Panels, ProductPlan, ROWS, Right, Strided,
    Targets, Tiled, Vector, WithVector,
};

/// The tiles of a block. Fewer would wait for the filters, and more would push their sums out of
/// L2.
const MIN_TILES: usize = 4 * ROWS;
const MAX_TILES: usize = 10 * ROWS;
const TASKS_PER_THREAD: usize = 4;

pub(super) fn plan<T: Tiled>(
    machine: &'static Machine,
    op: &Conv,
    size: TileSize,
) -> Box<dyn ProductPlan> {
    struct Planner<'a> {
        machine: &'static Machine,
        op: &'a Conv,
        size: TileSize,
    }
    impl<T: Tiled> WithVector<T> for Planner<'_> {
        type Output = Box<dyn ProductPlan>;

        fn call<V: Vector<Real = T>>(self) -> Box<dyn ProductPlan> {
            let Self { machine, op, size } = self;
            match size {
                TileSize::Two => Box::new(Winograd::<T, V, TwoOutputs, 4>::new(machine, op)),
                TileSize::Four => Box::new(Winograd::<T, V, FourOutputs, 6>::new(machine, op)),
            }
        }
    }
    T::with_vector(machine.isa, Planner { machine, op, size })
}

/// `V` is the vector of the machine's `Isa`, so the processor has it.
struct Winograd<T: 'static, V: Vector, F, const N: usize> {
    machine: &'static Machine,
    kernels: Kernels<T>,
    x: Left<T>,
    w: Right,
    channels: usize,
    tiling: Tiling<V, F, N>,
    blocking: Blocking,
    /// The transformed filters as `[panel][point][channel][filter]`, unless they are packed ahead.
    filters: Option<Region<T>>,
    /// The transformed patches: those of each worker's block, or else all of them.
    patches: Buffer<T>,
    shares_patches: bool,
    sums: Buffer<T>,
    spare: Region<T>,
    workspace: Workspace,
}

/// The addresses of one launch.
struct Launch {
    x: Address,
    filters: Address,
    targets: Targets,
    workspace: Address,
}

impl<T: Tiled, V: Vector<Real = T>, F: Transforms<N>, const N: usize> Winograd<T, V, F, N> {
    fn new(machine: &'static Machine, op: &Conv) -> Self {
        let kernels = Kernels::new(machine.isa);
        let mut workspace = Workspace::default();
        let (x, layout) = Left::with_dense_rows(&mut workspace, &op.x);
        let tiling = Tiling::new(op, &layout);
        let channels = op.group_channels();
        let columns = op.group_filters();
        let rows = tiling.count();
        let width = kernels.width(columns);
        let extent = Extent { batch: 1, rows, depth: channels.saturating_mul(N * N), columns };
        // Given enough tiles, a task takes all the filters, and its patches never leave its core.
        let per_task = rows / (TASKS_PER_THREAD * machine.threads.count());
        let shares_patches = per_task < MIN_TILES && machine.threads.count() > 1;
        let max_panels = MAX_WIDTH / width;
        let blocking = if shares_patches {
            Blocking::new(machine.threads.count(), extent, width, [MAX_TILES, max_panels])
        } else {
            Blocking::new(1, extent, width, [per_task.clamp(MIN_TILES, MAX_TILES), max_panels])
        };
        let patches = if shares_patches {
            Buffer::new([N * N, rows, channels], |len| workspace.shared(len))
        } else {
            let shape = [N * N, blocking.max_rows(), channels];
            Buffer::new(shape, |len| workspace.per_worker(machine, len))
        };
        let sums = [N * N, blocking.max_rows(), blocking.max_columns()];
        Self {
            filters: (!op.w.constant)
                .then(|| workspace.shared(Self::filters_len(&blocking, channels))),
            sums: Buffer::new(sums, |len| workspace.per_worker(machine, len)),
            spare: workspace.per_worker(machine, blocking.max_columns()),
            w: filter_columns(op),
            machine,
            kernels,
            x,
            channels,
            tiling,
            blocking,
            patches,
            shares_patches,
            workspace,
        }
    }

    fn filters_len(blocking: &Blocking, channels: usize) -> usize {
        [blocking.panels(), N * N, channels, blocking.width]
            .into_iter()
            .fold(1, usize::saturating_mul)
    }

    /// # Safety
    /// The filters lie at `from`, and `to` has room for their transform.
    unsafe fn transform_filters(&self, from: Address, to: Address) {
        let channels = self.channels;
        let width = self.blocking.width;
        self.machine.threads.split(self.blocking.panels() * channels, N * N * width, &|rows, _| {
            let mut taps = [[T::ZERO; MAX_WIDTH]; 9];
            // SAFETY: the filters lie at `from`, `to` has room for every panel, and the processor
            // has `V`. Each task writes its own channels of its own panels.
            unsafe {
                V::enable(
                    #[inline(always)]
                    || {
                        for (panel, channel) in rows.map(|row| (row / channels, row % channels)) {
                            for (tap, row) in taps.iter_mut().enumerate() {
                                let k = tap * channels + channel;
                                let columns = self.blocking.columns_of(panel..panel + 1);
                                self.w.gather(
                                    self.machine.isa,
                                    from,
                                    k..k + 1,
                                    columns,
                                    row,
                                    width,
                                );
                            }
                            let start = to.get::<T>().add(panel * N * N * channels * width);
                            let to = Matrices {
                                start,
                                row_stride: width,
                                point_stride: channels * width,
                            };
                            for column in (0..width).step_by(V::LANES) {
                                both_axes(
                                    [3, N],
                                    #[inline(always)]
                                    |i, j| V::load(taps[3 * i + j][column..].as_ptr()),
                                    #[inline(always)]
                                    |line| F::filter(line),
                                    #[inline(always)]
                                    |i, line| to.store(i, line, channel, column),
                                );
                            }
                        }
                    },
                );
            }
        });
    }

    /// Computes some blocks that have the same tiles.
    ///
    /// # Safety
    /// The addresses are those of a launch, and no other thread is `worker` or has these blocks.
    #[inline(always)]
    unsafe fn run_task(&self, launch: &Launch, blocks: Range<usize>, worker: usize) {
        let tiles = self.blocking.block(blocks.start).rows;
        let (first, owner) = if self.shares_patches { (tiles.start, 0) } else { (0, worker) };
        let patches = self.patches.rows_from(first, launch.workspace, owner);
        // SAFETY: the addresses are those of a launch, and no other thread has these blocks or this
        // worker's patches.
        unsafe {
            if !self.shares_patches {
                self.tiling.read(launch.x.get(), tiles, patches);
            }
            for block in blocks {
                self.run_block(launch, patches, self.blocking.block(block), worker);
            }
        }
    }

    #[inline(always)]
    unsafe fn run_block(
        &self,
        launch: &Launch,
        patches: Matrices<T>,
        Block { rows, columns, .. }: Block,
        worker: usize,
    ) {
        let workspace = launch.workspace;
        let width = self.blocking.width;
        let sums = self.sums.rows_from(0, workspace, worker);
        let piece = self.channels * width;
        let count = columns.len().div_ceil(width);
        let panel_stride = N * N * piece;
        // SAFETY: the addresses are those of a launch, and no other thread has this block or this
        // worker's sums. Panels and sums are padded to whole vectors.
        unsafe {
            for point in 0..N * N {
                let start = launch
                    .filters
                    .get::<T>()
                    .add(columns.start / width * panel_stride + point * piece);
                let b = Panels {
                    start,
                    count,
                    columns: width.min(columns.len()),
                    row_stride: width,
                    panel_stride,
                };
                let next =
                    if point + 1 < N * N { piece } else { count * panel_stride - point * piece };
                self.kernels.run_rows(
                    [rows.len(), self.channels],
                    Strided { data: patches.at(point, 0, 0), stride: patches.row_stride },
                    b,
                    Some(next * size_of::<T>()),
                    Strided { data: sums.at(point, 0, 0), stride: sums.row_stride },
                    false,
                );
            }
            let origin = self.tiling.epilogue.advance(launch.targets, [0; 3], columns.start);
            let spare = self.spare.slice(workspace, worker);
            self.tiling.write(self.machine.isa, sums, spare, rows, origin, columns.len());
        }
    }
}

impl<T: Tiled, V: Vector<Real = T>, F: Transforms<N>, const N: usize> Plan
    for Winograd<T, V, F, N>
{
    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes
    }

    fn spreads_values(&self) -> bool {
        true
    }

    fn packings(&self) -> Vec<Packing> {
        let packing = Packing::new(
            self.w.operand,
            Self::filters_len(&self.blocking, self.channels).saturating_mul(size_of::<T>()),
            format!("winograd at {N} points, {} of {}", self.blocking.width, T::DTYPE),
        );
        if self.filters.is_none() { vec![packing] } else { Vec::new() }
    }

    unsafe fn pack(&self, _: NativeStream, _: usize, from: *const u8, to: *mut u8) -> Result<()> {
        // SAFETY: `from` is the operand, and `to` the packing.
        unsafe { self.transform_filters(Address::new(from.cast_mut()), Address::new(to)) };
        Ok(())
    }

    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let threads = &self.machine.threads;
        let workspace = Address::workspace(arguments);
        let w = Address::new(arguments[self.w.operand]);
        // SAFETY: the host passes views that fit the descriptor, and the workspace that was asked
        // for. Each task has its own tiles or blocks, and `V` is the vector of the machine's `Isa`.
        unsafe {
            let launch = Launch {
                x: self.x.prepare(self.machine, arguments),
                filters: self.filters.map_or(w, |region| region.address(workspace, 0)),
                targets: self.tiling.epilogue.targets(arguments),
                workspace,
            };
            if self.filters.is_some() {
                self.transform_filters(w, launch.filters);
            }
            if self.shares_patches {
                threads.split(
                    self.tiling.count(),
                    N * N * self.channels,
                    &|tiles: Range<usize>, _| {
                        let patches = self.patches.rows_from(tiles.start, workspace, 0);
                        V::enable(
                            #[inline(always)]
                            || self.tiling.read(launch.x.get(), tiles, patches),
                        );
                    },
                );
            }
            let blocks = if self.shares_patches { 1 } else { self.blocking.grid()[1] };
            threads.run(self.blocking.count() / blocks, &|task, worker| {
                V::enable(
                    #[inline(always)]
                    || self.run_task(&launch, task * blocks..(task + 1) * blocks, worker),
                );
            });
        }
        Ok(())
    }
}

impl<T: Tiled, V: Vector<Real = T>, F: Transforms<N>, const N: usize> ProductPlan
    for Winograd<T, V, F, N>
{
}
