//! A depthwise convolution of many channels. A tile is a few pixels of a row by a few vectors of
//! channels, summed in registers.

#![allow(
    clippy::needless_range_loop,
    reason = "constant indices are what keeps the sums in registers"
)]

use std::ops::Range;

use stream_executor_sdk::ops::Conv;
use stream_executor_sdk::{Layout, NativeStream, Packing, Plan, Result};

use super::{SlidingWindows, by_tap, pixel_walk};
use crate::machine::Machine;
use crate::memory::{Address, Region, Workspace};
use crate::number::Real;
use crate::ops::conv;
use crate::product::{
    Epilogue, Left, MapEpilogue, ProductPlan, RegisterEpilogue, Targets, Tiled, Vector, WithVector,
};
use crate::view::{Transfer, View, Walk};

/// The pixels of a tile.
const PIXELS: usize = 4;
/// The vectors of a tile, where that many channels are left.
const VECTORS: usize = 2;

struct Depthwise<V: Vector> {
    machine: &'static Machine,
    sliding: SlidingWindows,
    x: Left<V::Real>,
    /// The offset of each pixel in `out` and in the residual.
    pixels: Walk<2>,
    /// The filters as `[tap][channel]`.
    filters: Left<V::Real>,
    /// How constant filters are brought into that form at initialize.
    packing: Option<(Packing, Transfer)>,
    epilogue: Epilogue,
    fused: Option<RegisterEpilogue<V::Real>>,
    /// Each worker's sums of a tile's pixels and a spare pixel, unless the epilogue is fused.
    sums: Region<V::Real>,
    taps: Region<RowTap>,
    workspace: Workspace,
}

/// There are at least as many channels as a vector has lanes.
pub(super) fn plan<T: Tiled>(machine: &'static Machine, op: &Conv) -> Box<dyn ProductPlan> {
    struct Build<'a>(&'static Machine, &'a Conv);
    impl<T: Real> WithVector<T> for Build<'_> {
        type Output = Box<dyn ProductPlan>;

        fn call<V: Vector<Real = T>>(self) -> Box<dyn ProductPlan> {
            Box::new(Depthwise::<V>::new(self.0, self.1))
        }
    }
    T::with_vector(machine.isa, Build(machine, op))
}

/// A tap of an output row that is not on the padding above or below the image.
#[derive(Clone, Copy)]
struct RowTap {
    /// How far along the row it is from the window's first tap.
    column: usize,
    /// The offset of its input, for a window that starts at the row's first pixel.
    input: usize,
    /// The offset of its weights.
    weights: usize,
}

/// Some neighbouring pixels of an output row.
struct PixelTile<'a> {
    taps: &'a [RowTap],
    columns: Range<usize>,
    targets: [Targets; PIXELS],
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

impl<T: Real, V: Vector<Real = T>> Depthwise<V> {
    fn new(machine: &'static Machine, op: &Conv) -> Self {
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
        Self {
            machine,
            sliding: SlidingWindows::new(&layout, &op.windows),
            x,
            pixels: pixel_walk([&op.y, op.residual.as_ref().unwrap_or(&op.y)]),
            filters,
            packing,
            sums: workspace
                .per_worker(machine, if fused.is_some() { 0 } else { (PIXELS + 1) * op.groups }),
            taps: workspace.per_worker(machine, op.w.len() / op.groups),
            epilogue,
            fused,
            workspace,
        }
    }

    /// Computes `N` vectors of channels of a tile, from `channel` on. Unless the tile is `INSIDE`
    /// the image, each pixel of each tap is checked.
    ///
    /// # Safety
    /// The addresses are those of a launch, and the processor has `V`.
    #[inline(always)]
    unsafe fn compute<const N: usize, const INSIDE: bool>(
        &self,
        launch: &Launch<'_, T>,
        tile: &PixelTile<'_>,
        channel: usize,
        unfinished: &mut [T],
    ) {
        let sliding = &self.sliding;
        let window = sliding.windows[2];
        let pixel_stride = sliding.strides[2];
        let channels = sliding.channels;
        // This wraps for a window that starts on the padding.
        let first = (tile.columns.start * window.stride).wrapping_sub(window.before);
        let pixels: [_; PIXELS] = std::array::from_fn(|i| {
            let position = first.wrapping_add(i * window.stride);
            launch
                .x
                .get::<T>()
                .wrapping_add(position.wrapping_mul(pixel_stride).wrapping_add(channel))
        });
        // SAFETY: the image is read only at positions below its width, and the filters at their taps.
        unsafe {
            let mut sums = [[V::splat(T::ZERO); N]; PIXELS];
            for tap in tile.taps {
                let weights = launch
                    .filters
                    .get::<T>()
                    .add(tap.weights + channel)
                    .cast::<[V; N]>()
                    .read_unaligned();
                for i in 0..PIXELS {
                    if INSIDE || first.wrapping_add(tap.column + i * window.stride) < window.input {
                        let inputs =
                            pixels[i].wrapping_add(tap.input).cast::<[V; N]>().read_unaligned();
                        for j in 0..N {
                            sums[i][j] = sums[i][j].add_product(inputs[j], weights[j]);
                        }
                    }
                }
            }
            if let Some(fused) = launch.fused.filter(|_| tile.columns.len() == PIXELS) {
                return fused.finish(sums, &tile.targets, channel);
            }
            for i in 0..PIXELS {
                match launch.fused {
                    _ if i >= tile.columns.len() => {}
                    Some(fused) => fused.finish([sums[i]], &tile.targets[i..], channel),
                    None => unfinished
                        .as_mut_ptr()
                        .add(i * channels + channel)
                        .cast::<[V; N]>()
                        .write_unaligned(sums[i]),
                }
            }
        }
    }

    /// # Safety
    /// As for [`Self::compute`]. No other thread has this tile.
    #[inline(always)]
    unsafe fn run_tile<const INSIDE: bool>(
        &self,
        launch: &Launch<'_, T>,
        tile: &PixelTile<'_>,
        unfinished: &mut [T],
    ) {
        let isa = self.machine.isa;
        let channels = self.sliding.channels;
        let wide = VECTORS * V::LANES;
        let in_wide_tiles = channels / wide * wide;
        // SAFETY: each call names only channels that the image has. The last vector may overlap the
        // one before it, and then the epilogue is not fused, so nothing is finished twice.
        unsafe {
            for channel in (0..in_wide_tiles).step_by(wide) {
                self.compute::<VECTORS, INSIDE>(launch, tile, channel, unfinished);
            }
            for channel in (in_wide_tiles..channels).step_by(V::LANES) {
                self.compute::<1, INSIDE>(
                    launch,
                    tile,
                    channel.min(channels - V::LANES),
                    unfinished,
                );
            }
            let targets = &tile.targets[..tile.columns.len()];
            if let Some(fused) = launch.fused {
                return fused.activate(isa, targets, channels);
            }
            let (sums, spare) = unfinished.split_at_mut(PIXELS * channels);
            for (&targets, sums) in targets.iter().zip(sums.chunks_mut(channels)) {
                self.epilogue.finish(isa, targets, sums, spare);
            }
        }
    }

    /// # Safety
    /// As for [`Self::compute`]. No other thread is `worker` or has these tiles of this row.
    #[inline(always)]
    unsafe fn run_row(
        &self,
        launch: &Launch<'_, T>,
        row: usize,
        tiles: Range<usize>,
        worker: usize,
    ) {
        let window = &self.sliding.windows[2];
        let width = self.sliding.outputs[2];
        // SAFETY: only this worker uses its regions.
        let (unfinished, taps) = unsafe {
            (self.sums.slice(launch.workspace, worker), self.taps.slice(launch.workspace, worker))
        };
        let mut count = 0;
        self.sliding.for_each_tap_row(&self.sliding.tap_rows(row), |first_tap, offset| {
            for tap in 0..window.size {
                let column = tap * window.dilation;
                // The offset of a tap that is only ever on the padding may wrap.
                let input = offset.wrapping_add(column.wrapping_mul(self.sliding.strides[2]));
                taps[count] =
                    RowTap { column, input, weights: (first_tap + tap) * self.sliding.channels };
                count += 1;
            }
        });
        let taps = &taps[..count];
        let mut offsets = self.pixels.offsets_from(row * width + tiles.start * PIXELS);
        for first in tiles.map(|tile| tile * PIXELS) {
            let columns = first..width.min(first + PIXELS);
            let mut tile = PixelTile { taps, columns, targets: [launch.targets; PIXELS] };
            for (targets, [out, residual]) in
                tile.targets[..tile.columns.len()].iter_mut().zip(&mut offsets)
            {
                *targets = self.epilogue.advance(launch.targets, [out, residual, 0], 0);
            }
            let end = (first + PIXELS - 1) * window.stride + window.reach();
            if first * window.stride >= window.before && end <= window.before + window.input {
                // SAFETY: every tap of every pixel of a whole tile is in the image.
                unsafe { self.run_tile::<true>(launch, &tile, unfinished) };
            } else {
                // SAFETY: this form checks each pixel of each tap.
                unsafe { self.run_tile::<false>(launch, &tile, unfinished) };
            }
            self.epilogue.apply_map(
                launch.map,
                &tile.targets[..tile.columns.len()],
                self.sliding.channels,
                worker,
            );
        }
    }
}

impl<T: Real, V: Vector<Real = T>> Plan for Depthwise<V> {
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

impl<T: Real, V: Vector<Real = T>> ProductPlan for Depthwise<V> {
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
        let in_row = sliding.outputs[2].div_ceil(PIXELS);
        let cost = sliding.channels.saturating_mul(sliding.taps);
        self.machine.threads.split(sliding.rows() * in_row, cost, &|tiles, worker| {
            // SAFETY: the plan was made for this machine's vector, and each task has its own tiles.
            unsafe {
                V::enable(
                    #[inline(always)]
                    || {
                        for row in tiles.start / in_row..tiles.end.div_ceil(in_row) {
                            let before = row * in_row;
                            let part =
                                tiles.start.saturating_sub(before)..in_row.min(tiles.end - before);
                            self.run_row(launch, row, part, worker);
                        }
                    },
                );
            }
        });
        Ok(applies_map)
    }
}
