//! The ways to share a batch of products among blocks and waves.

use super::estimate::{self, Launch, MEMORY_LATENCY};
use super::unit::{MAX_COPY_REGISTERS, SIDE};
use super::{MAX_THREADS, Products, Unit};

/// The rows and the columns of results that a block can take.
const BLOCK_SHAPES: [[usize; 2]; 14] = [
    [256, 128],
    [128, 128],
    [128, 96],
    [256, 64],
    [256, 32],
    [128, 64],
    [64, 128],
    [64, 64],
    [128, 32],
    [64, 32],
    [32, 64],
    [32, 32],
    [64, 16],
    [16, 64],
];
/// The choices for how many bytes of each row or column one step along `k` takes.
const STEP_BYTES: [usize; 2] = [128, 64];
const MAX_SPLITS: usize = 256;
const MAX_WAVE_SIDE: usize = 64;
const MIN_WAVES: usize = 4;
/// The cycles that a step loses at its barrier.
const BARRIER_CYCLES: f64 = 60.0;
/// The cycles that one more launch costs.
const LAUNCH_CYCLES: f64 = 4000.0;
/// The gap after each row of results in shared memory.
pub(super) const RESULT_PADDING_BYTES: usize = 32;

/// One way to run `product.cu`. The fields have the names of its macros.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ProductTiling {
    pub(super) block_rows: usize,
    pub(super) block_columns: usize,
    pub(super) block_depth: usize,
    pub(super) wave_rows: usize,
    pub(super) wave_columns: usize,
    pub(super) stages: usize,
    pub(super) splits: usize,
    pub(super) steps: usize,
}

impl ProductTiling {
    /// The most promising tilings, the best first.
    pub fn ranked(unit: &Unit<'_>, products: &Products) -> Vec<Self> {
        let fits = |tiling: &Self| {
            let threads = tiling.waves() * unit.gpu.wave;
            let copied = (tiling.block_rows + tiling.block_columns) * tiling.block_depth;
            // Without a matrix unit, a wave that is three tiles wide spills its registers on RDNA 2.
            let is_regular = tiling.wave_columns.is_power_of_two();
            threads <= MAX_THREADS
                && (is_regular || unit.is_matrix_unit())
                && tiling.wave_columns.is_multiple_of(SIDE)
                && unit.copy_registers(copied, threads) <= MAX_COPY_REGISTERS
                && tiling.shared_bytes(unit, products) <= unit.gpu.shared_bytes
        };
        let mut shapes = Vec::new();
        for shape in BLOCK_SHAPES {
            let mut of_shape = Vec::new();
            for bytes in STEP_BYTES {
                let depth = bytes / unit.dtype.size();
                let max_splits = products.k.div_ceil(depth).min(MAX_SPLITS);
                let splits = (0..=max_splits.ilog2()).map(|power| 1 << power);
                of_shape
                    .extend(splits.map(|splits| Self::new(unit, products, shape, depth, splits)));
            }
            of_shape.retain(fits);
            shapes.push(of_shape);
        }
        estimate::rank(shapes, |tiling| tiling.cycles(unit, products))
    }

    fn new(
        unit: &Unit<'_>,
        products: &Products,
        [block_rows, block_columns]: [usize; 2],
        block_depth: usize,
        splits: usize,
    ) -> Self {
        let all_steps = products.k.div_ceil(block_depth);
        let steps = all_steps.div_ceil(splits);
        let mut tiling = Self {
            block_rows,
            block_columns,
            block_depth,
            wave_rows: block_rows.min(MAX_WAVE_SIDE),
            wave_columns: block_columns / block_columns.div_ceil(MAX_WAVE_SIDE),
            stages: 1,
            splits: all_steps.div_ceil(steps),
            steps,
        };
        while tiling.waves() < MIN_WAVES || tiling.sum_registers(unit) > unit.max_sum_registers() {
            if tiling.wave_rows >= tiling.wave_columns {
                tiling.wave_rows /= 2;
            } else {
                tiling.wave_columns /= 2;
            }
        }
        // Copies that pass through registers are one step ahead with a single stage.
        if unit.has_async_copies() {
            tiling.stages = if block_rows + block_columns > 128 { 3 } else { 4 };
        }
        tiling
    }

    pub(super) fn waves(&self) -> usize {
        self.block_rows / self.wave_rows * (self.block_columns / self.wave_columns)
    }

    fn sum_registers(&self, unit: &Unit<'_>) -> usize {
        unit.registers_for(self.wave_rows * self.wave_columns)
    }

    pub(super) fn blocks(&self, products: &Products) -> usize {
        let tiles = products.m.div_ceil(self.block_rows) * products.n.div_ceil(self.block_columns);
        products.batch * self.splits * tiles
    }

    pub(super) fn shared_bytes(&self, unit: &Unit<'_>, products: &Products) -> usize {
        let left =
            unit.panel_bytes(self.block_rows, self.block_depth, !products.left.is_row_major());
        let right =
            unit.panel_bytes(self.block_columns, self.block_depth, products.is_right_across());
        let result_row =
            self.block_columns * unit.dtype.accumulator().size() + RESULT_PADDING_BYTES;
        let results = self.block_rows / self.wave_rows * SIDE * result_row;
        results.max(self.stages.min(self.steps) * (left + right))
    }

    fn cycles(&self, unit: &Unit<'_>, products: &Products) -> f64 {
        let size = unit.dtype.size();
        // A factor that is read in narrow pieces takes as many instructions as a wide one.
        let read = |lines: usize, vector: usize| {
            let bytes = lines * self.block_depth * size;
            estimate::transfer_cycles(bytes) * (16.0 / (vector * size) as f64).sqrt()
        };
        let reading = read(self.block_rows, products.left.vector())
            + read(self.block_columns, products.right.vector().min(16 / size));
        let multiplying = self.waves() as f64
            * estimate::multiply_cycles(unit, self.wave_rows, self.wave_columns, self.block_depth);
        let step = multiplying.hypot(reading);

        let result_size = if self.splits > 1 { unit.dtype.accumulator().size() } else { size };
        let results = self.block_rows.min(products.m) * self.block_columns.min(products.n);
        let ahead = self.stages.saturating_sub(1).max(1);
        let stall = (MEMORY_LATENCY / ahead as f64 - step).max(0.0) + BARRIER_CYCLES;
        let rounds = self.wave_rows / SIDE;
        let launch = Launch {
            blocks: self.blocks(products),
            waves: self.waves(),
            sum_registers: self.sum_registers(unit),
            shared_bytes: self.shared_bytes(unit, products),
            busy: self.steps as f64 * step + 2.0 * estimate::transfer_cycles(results * result_size),
            waiting: self.steps as f64 * stall + (1 + rounds) as f64 * MEMORY_LATENCY,
        };
        if self.splits == 1 {
            return launch.cycles(unit);
        }
        let partial_bytes = self.splits * products.batch * products.m * products.n * result_size;
        let combining =
            2.0 * estimate::transfer_cycles(partial_bytes / unit.gpu.compute_units.max(1));
        launch.cycles(unit) + LAUNCH_CYCLES + combining
    }
}
