//! Tiles a convolution that has one channel and one filter in each group.

use stream_executor_sdk::Result;
use stream_executor_sdk::ops::{Conv, Map, Window};

use super::generate::optional;
use super::prelude::float_arithmetic;
use super::source::longest_run;
use super::{Planner, Source};
use crate::Gpu;
use crate::pipeline::Tensor;

/// How many tilings are offered to the tuner.
const MAX_CANDIDATES: usize = 4;
/// The most input pixels under a tile whose loops are unrolled.
const MAX_UNROLLED_PIXELS: usize = 256;
/// The most multiply-adds in a thread's unrolled code, which has to stay in the instruction cache.
const MAX_UNROLLED_PRODUCTS: usize = 3000;
/// The most registers for a tile's sums, one row of its pixels, and the weights that are in use.
const MAX_REGISTERS: usize = 160;
/// The threads that keep one compute unit busy while others wait for memory.
const BUSY_THREADS: usize = 384;
/// What reading one piece costs, and what starting a tile costs, in arithmetic instructions.
const READ_COST: usize = 8;
const START_COST: usize = 60;
const THREADS: usize = 128;

/// The output pixels, and the channels of each, that one thread sums.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DepthwiseTiling {
    rows: usize,
    columns: usize,
    lanes: usize,
}

/// The windows along the last two spatial axes.
fn plane(op: &Conv) -> [Window; 2] {
    let from_end = |place| op.windows.iter().rev().nth(place).copied().unwrap_or(Window::UNIT);
    [from_end(1), from_end(0)]
}

/// The inputs that lie under `outputs` neighbouring windows.
fn span(window: &Window, outputs: usize) -> usize {
    window.stride.saturating_mul(outputs - 1).saturating_add(window.reach())
}

impl DepthwiseTiling {
    /// The most promising tilings, the best first.
    pub fn ranked(gpu: &Gpu, op: &Conv) -> Vec<Self> {
        let tensors = [Some(&op.x), Some(&op.y), op.residual.as_ref(), op.bias.as_ref()];
        let tensors: Vec<_> = tensors.into_iter().flatten().map(Tensor::from).collect();
        let max_lanes = longest_run(op.groups, &tensors);
        let mut tilings = Vec::new();
        for lanes in [8, 4, 2, 1].into_iter().filter(|&it| it <= max_lanes && 2 * it >= max_lanes) {
            let mut of_lanes = Vec::new();
            for rows in [1, 2, 4, 7] {
                of_lanes.extend([1, 2, 4, 7, 8].map(|columns| Self { rows, columns, lanes }));
            }
            of_lanes.retain(|tiling| tiling.is_unrolled(op));
            of_lanes.sort_by_key(|tiling| tiling.cost(gpu, op));
            // Tilings with the same lanes take similar times.
            tilings.extend(of_lanes.into_iter().take(MAX_CANDIDATES / 2));
        }
        tilings.sort_by_key(|tiling| tiling.cost(gpu, op));
        if tilings.is_empty() {
            tilings.push(Self { rows: 1, columns: 1, lanes: max_lanes });
        }
        tilings
    }

    fn pixels(&self, op: &Conv) -> usize {
        let [height, width] = plane(op);
        span(&height, self.rows).saturating_mul(span(&width, self.columns))
    }

    fn products(&self, op: &Conv) -> usize {
        let [height, width] = plane(op);
        self.rows * self.columns * self.lanes * height.size * width.size
    }

    fn is_unrolled(&self, op: &Conv) -> bool {
        if self.pixels(op) > MAX_UNROLLED_PIXELS || self.products(op) > MAX_UNROLLED_PRODUCTS {
            return false;
        }
        let [height, width] = plane(op);
        let weights = if self.rows == 1 { 1 } else { self.rows.min(height.size) * width.size };
        let pieces = self.rows * self.columns + span(&width, self.columns) + weights;
        pieces * self.lanes * op.x.dtype.accumulator().size() / 4 <= MAX_REGISTERS
    }

    fn tiles(&self, op: &Conv) -> usize {
        let [height, width] = plane(op);
        let planes = op.y.len() / (height.output() * width.output() * self.lanes);
        planes * height.output().div_ceil(self.rows) * width.output().div_ceil(self.columns)
    }

    /// Roughly the instructions of all threads. Too few threads take as long as enough would.
    fn cost(&self, gpu: &Gpu, op: &Conv) -> usize {
        let [height, width] = plane(op);
        let moved = self.pixels(op) + height.size * width.size + self.rows * self.columns;
        let of_thread = START_COST + self.products(op) + moved * (self.lanes + READ_COST);
        of_thread.saturating_mul(self.tiles(op).max(gpu.compute_units * BUSY_THREADS))
    }
}

impl Planner<'_> {
    pub fn depthwise(
        &mut self,
        op: &Conv,
        epilogue: Option<&Map>,
        tiling: &DepthwiseTiling,
    ) -> Result<()> {
        let taps = self.derived(&op.w, |planner| {
            let mut channels_last = Tensor::from(&op.w);
            channels_last.layout.shape.rotate_left(1);
            channels_last.layout.strides.rotate_left(1);
            let taps = planner.pipeline.scratch(op.w.dtype, channels_last.shape.clone());
            planner.copy(&taps, &channels_last).map(|()| taps)
        })?;
        let x = Tensor::from(&op.x);
        let tensors = [
            ("x", Some(x.clone())),
            ("taps", Some(taps)),
            ("residual", optional(&op.residual)),
            ("bias", optional(&op.bias)),
            ("out", Some(Tensor::from(&op.y))),
        ];
        let mut source =
            Source::new("depthwise", include_str!("depthwise.cu"), float_arithmetic(x.dtype)?);
        source.threads = THREADS;
        // With few registers, the compiler would wait for a few reads before it starts the next.
        source.resident_blocks = Some(1);
        // The tiling's lanes divide the channels, so runs that stay within them are no longer.
        source.runs(tiling.lanes, &tensors.each_ref().map(|(name, it)| (*name, it.as_ref())));
        let step = |from_end| {
            if from_end <= op.windows.len() { x.strides[x.rank() - 1 - from_end] } else { 0 }
        };
        for window in &op.windows {
            source.allow_index(window.padded());
        }
        source
            .items(tiling.tiles(op))
            .argument("TILES", tiling.tiles(op))
            .sizes(&[("CHANNELS", op.groups)])
            .define("TILE_ROWS", tiling.rows)
            .define("TILE_COLUMNS", tiling.columns)
            .define("ROW_STEP", format_args!("{}ll", step(2)))
            .define("COLUMN_STEP", format_args!("{}ll", step(1)))
            .flag("IS_UNROLLED", tiling.is_unrolled(op))
            .windows(&op.windows)
            .image_indices("x", &x)
            .activation(op.activation, op.y.dtype)?
            .epilogue(epilogue, tiling.lanes)?;
        self.launch(source)
    }
}
