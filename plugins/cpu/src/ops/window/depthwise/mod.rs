//! A depthwise convolution of many channels, a tile of each output row at a time.

mod tile;

use std::ops::Range;

use stream_executor_sdk::ops::Conv;
use stream_executor_sdk::{Layout, NativeStream, Packing, Plan, Result};
use tile::{MAX_PIXELS, PixelKernels, PixelTile, WindowRow};

use super::{SlidingWindows, by_tap, pixel_walk};
use crate::machine::Machine;
use crate::memory::{Address, Region, Workspace};
use crate::number::Real;
use crate::ops::conv;
use crate::product::{
    Epilogue, Left, MapEpilogue, ProductPlan, RegisterEpilogue, Targets, Tiled, Vector, WithVector,
};
use crate::view::{Transfer, View, Walk};

struct Depthwise<T> {
    machine: &'static Machine,
    kernels: PixelKernels<T>,
    sliding: SlidingWindows,
    x: Left<T>,
    /// The offset of each pixel in `out` and in the residual.
    pixels: Walk<2>,
    /// The filters as `[tap][channel]`.
    filters: Left<T>,
    /// How constant filters are brought into that form at initialize.
    packing: Option<(Packing, Transfer)>,
    epilogue: Epilogue,
    fused: Option<RegisterEpilogue<T>>,
    /// Each worker's spare pixel, followed by the sums of a tile unless the epilogue is fused.
    sums: Region<T>,
    window_rows: Region<WindowRow>,
    workspace: Workspace,
}

/// There are at least as many channels as a vector has lanes.
pub(super) fn plan<T: Tiled>(machine: &'static Machine, op: &Conv) -> Box<dyn ProductPlan> {
    struct Build<'a>(&'static Machine, &'a Conv);
    impl<T: Real> WithVector<T> for Build<'_> {
        type Output = Box<dyn ProductPlan>;

        fn call<V: Vector<Real = T>>(self) -> Box<dyn ProductPlan> {
            Box::new(Depthwise::new::<V>(self.0, self.1))
        }
    }
    T::with_vector(machine.isa, Build(machine, op))
}

/// The addresses of one launch.
struct Launch<'a, T> {
    x: Address,
    filters: Address,
    targets: Targets,
    fused: Option<RegisterEpilogue<T>>,
    map: Option<MapEpilogue<'a>>,
    workspace: Address,
}

impl<T: Real> Depthwise<T> {
    fn new<V: Vector<Real = T>>(machine: &'static Machine, op: &Conv) -> Self {
        let mut workspace = Workspace::default();
        let (x, layout) = Left::with_dense_rows(&mut workspace, &op.x);
        let by_tap = by_tap(&op.w);
        let mut filters = Left::direct(op.w.index);
        let mut packing = None;
        if op.w.constant {
            let dense = Layout::dense(T::DTYPE, by_tap.shape.clone());
            let transfer = Transfer { from: View::new(&by_tap), to: View::new(&dense) };
            packing = Some((Packing::new(op.w.index, dense.byte_range().end, "by tap"), transfer));
        } else {
            filters = Left::dense_copy(&mut workspace, op.w.index, &by_tap);
        }
        let epilogue = conv::epilogue(op);
        let fused = epilogue.fused().filter(|_| op.groups.is_multiple_of(V::LANES));
        let sliding = SlidingWindows::new(&layout, &op.windows);
        let [outer, middle, inner] = &sliding.windows;
        let kernels = tile::kernels::<V>(inner);
        let unfinished = if fused.is_some() { 0 } else { kernels.pixels };
        Self {
            machine,
            kernels,
            x,
            pixels: pixel_walk([&op.y, op.residual.as_ref().unwrap_or(&op.y)]),
            filters,
            packing,
            sums: workspace.per_worker(machine, (1 + unfinished) * op.groups),
            window_rows: workspace.per_worker(machine, outer.size * middle.size),
            sliding,
            epilogue,
            fused,
            workspace,
        }
    }

    /// # Safety
    /// The addresses are those of a launch, and no other thread is `worker` or has these tiles of this row.
    #[inline(always)]
    unsafe fn run_row(
        &self,
        launch: &Launch<'_, T>,
        row: usize,
        tiles: Range<usize>,
        worker: usize,
    ) {
        let Self { sliding, epilogue, kernels, .. } = self;
        let isa = self.machine.isa;
        let window = sliding.windows[2];
        let width = sliding.outputs[2];
        let channels = sliding.channels;
        // SAFETY: only this worker uses its regions.
        let (sums, window_rows) = unsafe {
            (
                self.sums.slice(launch.workspace, worker),
                self.window_rows.slice(launch.workspace, worker),
            )
        };
        let (spare, sums) = sums.split_at_mut(channels);
        let mut count = 0;
        sliding.for_each_tap_row(&sliding.tap_rows(row), |first_tap, input| {
            window_rows[count] = WindowRow { input, weights: first_tap * channels };
            count += 1;
        });
        let mut tile = PixelTile {
            x: launch.x.get(),
            pixel_stride: sliding.strides[2],
            filters: launch.filters.get(),
            channels,
            window,
            rows: &window_rows[..count],
            first_column: 0,
            fused: launch.fused,
            targets: [launch.targets; MAX_PIXELS],
            sums: std::ptr::null_mut(),
        };

        let row_targets = epilogue.row_targets(launch.targets);
        let mut offsets = self.pixels.offsets_from(row * width + tiles.start * kernels.pixels);
        for first in tiles.map(|tile| tile * kernels.pixels) {
            let pixels = kernels.pixels.min(width - first);
            for (targets, offsets) in tile.targets[..pixels].iter_mut().zip(&mut offsets) {
                *targets = row_targets(offsets);
            }
            // A pixel past the end of the row is computed like the others, into the spare one.
            let [_, residual, bias] = tile.targets[0];
            let discarded = [Address::new(spare.as_mut_ptr().cast()), residual, bias];
            tile.targets[pixels..kernels.pixels].fill(discarded);
            tile.sums = sums.as_mut_ptr();
            tile.first_column = (first * window.stride).wrapping_sub(window.before);
            let end = (first + kernels.pixels - 1) * window.stride + window.reach();
            let is_inside =
                first * window.stride >= window.before && end <= window.before + window.input;
            let kernel = if is_inside { kernels.inside } else { kernels.at_edge };

            let targets = &tile.targets[..pixels];
            // SAFETY: the kernel is for this machine and this place in the image. Only this task has
            // these pixels.
            unsafe {
                kernel(&tile);
                if let Some(fused) = &launch.fused {
                    fused.activate(isa, targets, channels);
                } else {
                    for (&targets, sums) in targets.iter().zip(sums.chunks_mut(channels)) {
                        epilogue.finish(isa, targets, sums, spare);
                    }
                }
            }
            epilogue.apply_map(launch.map, targets, channels, worker);
        }
    }
}

impl<T: Real> Plan for Depthwise<T> {
    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes
    }

    fn packings(&self) -> Vec<Packing> {
        self.packing.iter().map(|(packing, _)| packing.clone()).collect()
    }

    unsafe fn pack(&self, _: NativeStream, _: usize, from: *const u8, to: *mut u8) -> Result<()> {
        if let Some((_, transfer)) = &self.packing {
            // SAFETY: `from` is the operand, and `to` the packing.
            unsafe {
                transfer.run::<T>(self.machine, Address::new(from.cast_mut()), Address::new(to))
            }
        }
        Ok(())
    }

    unsafe fn execute(&self, stream: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        // SAFETY: the host passes views that fit the descriptor, and the workspace.
        unsafe { self.execute_with(stream, arguments, None) }.map(drop)
    }
}

impl<T: Real> ProductPlan for Depthwise<T> {
    unsafe fn execute_with(
        &self,
        _: NativeStream,
        arguments: &[*mut u8],
        map: Option<MapEpilogue<'_>>,
    ) -> Result<bool> {
        let mut map = map.filter(|_| self.epilogue.out.step == 1);
        let applies_map = map.is_some();
        // SAFETY: the host passes views that fit the descriptor, and the workspace.
        let [x, filters] =
            [&self.x, &self.filters].map(|it| unsafe { it.prepare(self.machine, arguments) });
        let targets = self.epilogue.targets(arguments);
        let fused = self.fused.map(|fused| fused.absorbing(&mut map));
        let launch =
            &Launch { x, filters, targets, fused, map, workspace: Address::workspace(arguments) };
        let sliding = &self.sliding;
        let in_row = sliding.outputs[2].div_ceil(self.kernels.pixels);
        let cost = sliding.channels.saturating_mul(sliding.taps);
        self.machine.threads.split(sliding.rows() * in_row, cost, &|tiles, worker| {
            self.machine.isa.vectorize(
                #[inline(always)]
                || {
                    for row in tiles.start / in_row..tiles.end.div_ceil(in_row) {
                        let before = row * in_row;
                        let part =
                            tiles.start.saturating_sub(before)..in_row.min(tiles.end - before);
                        // SAFETY: each task has its own tiles.
                        unsafe { self.run_row(launch, row, part, worker) };
                    }
                },
            );
        });
        Ok(applies_map)
    }
}
