//! Tiles attention, and specializes `attention.cu` to it.

use stream_executor_sdk::Result;
use stream_executor_sdk::ops::Attention;

use super::estimate::{self, Launch, MEMORY_LATENCY};
use super::unit::{MAX_COPY_REGISTERS, SIDE};
use super::view::Axes;
use super::{MAX_THREADS, Unit};
use crate::kernels::attention::rows_of_group;
use crate::kernels::prelude::f32_arithmetic;
use crate::kernels::{Planner, Source};
use crate::pipeline::Tensor;

/// The most features of a query or a key. A block keeps them whole in shared memory.
const MAX_DEPTH: usize = 256;
/// The most columns of the result that one block takes.
const MAX_COLUMNS: usize = 256;
/// The most registers for sums and held copies together, beside the larger fragments of
/// multiply-adds.
const MAX_FMA_REGISTERS: usize = 112;
/// The lines of a right factor that one instruction of a warpgroup takes, and the elements in a row of
/// its panel.
const WARPGROUP_SIDE: usize = 64;
/// The most features of a head for warpgroups, which keep their queries in registers too.
const MAX_WARPGROUP_DEPTH: usize = 128;
/// The scores that a compute unit turns into weights in a cycle.
const SOFTMAX_RATE: f64 = 12.0;
/// The results that can be rescaled in the time that one weight takes.
const RESCALES_PER_WEIGHT: usize = 6;
/// The cycles that a step loses at its barriers, and to the shuffles of its softmax.
const STEP_LATENCY: f64 = 300.0;

/// One way to run `attention.cu`. The fields have the names of its macros.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AttentionTiling {
    waves: usize,
    wave_rows: usize,
    block_keys: usize,
    block_columns: usize,
    stages: usize,
}

fn padded_depth(unit: &Unit<'_>, op: &Attention) -> usize {
    op.depth.next_multiple_of(if unit.has_warpgroups() { WARPGROUP_SIDE } else { SIDE })
}

/// Whether it has a mask that is the same for every head and query of a sequence.
fn has_mask_of_keys(op: &Attention) -> bool {
    let repeats = |(size, stride)| size == 1 || stride == 0;
    op.mask.as_ref().is_some_and(|mask| mask.axes().skip(1).take(2).all(repeats))
}

/// `op`, with one length for all short self-attentions that cannot fill the GPU. Those wait for memory
/// whatever their tiling, and so had better share their compiled kernels.
fn with_typical_length(unit: &Unit<'_>, op: &Attention) -> Attention {
    const TYPICAL_LENGTH: usize = 128;
    let is_short = op.queries == op.keys && op.keys < 2 * TYPICAL_LENGTH;
    let mut typical = op.clone();
    if is_short && op.batch * op.heads <= unit.gpu.compute_units {
        typical.queries = TYPICAL_LENGTH;
        typical.keys = TYPICAL_LENGTH;
    }
    typical
}

impl AttentionTiling {
    /// The most promising tilings, the best first. There are none for heads that are too deep.
    pub fn ranked(unit: &Unit<'_>, op: &Attention) -> Vec<Self> {
        if op.depth > MAX_DEPTH {
            return Vec::new();
        }
        if unit.has_warpgroups() {
            return Self::of_warpgroups(op);
        }
        let fits = |tiling: &Self| {
            let threads = tiling.waves * unit.gpu.wave;
            // The keys and the values are never held at the same time.
            let copied = tiling.block_keys * padded_depth(unit, op).max(tiling.block_columns);
            let copy_registers = unit.copy_registers(copied, threads);
            threads <= MAX_THREADS
                && (copy_registers <= MAX_COPY_REGISTERS || tiling.block_keys == SIDE)
                && (unit.is_matrix_unit()
                    || tiling.sum_registers(unit) + copy_registers <= MAX_FMA_REGISTERS)
                && tiling.sum_registers(unit) <= unit.max_sum_registers()
                && tiling.shared_bytes(unit, op) <= unit.gpu.shared_bytes
        };
        // Where copies pass through registers, the scores of 128 keys no longer fit beside them.
        let key_counts: &[usize] =
            if unit.has_async_copies() { &[128, 64, 32, 16] } else { &[64, 32, 16] };
        let mut shapes = Vec::new();
        for waves in [8, 4, 2] {
            for wave_rows in [2 * SIDE, SIDE] {
                let mut of_shape = Vec::new();
                for &block_keys in key_counts {
                    for parts in [1, 2, 4] {
                        let columns = op.width.min(MAX_COLUMNS).div_ceil(parts);
                        let block_columns = columns.next_multiple_of(SIDE);
                        of_shape.push(Self {
                            waves,
                            wave_rows,
                            block_keys,
                            block_columns,
                            stages: 1,
                        });
                    }
                }
                of_shape.retain(fits);
                shapes.push(of_shape);
            }
        }
        let typical = with_typical_length(unit, op);
        estimate::rank(shapes, |tiling| tiling.cycles(unit, &typical))
    }

    fn of_warpgroups(op: &Attention) -> Vec<Self> {
        if op.depth.max(op.width) > MAX_WARPGROUP_DEPTH || rows_of_group(op) < WARPGROUP_SIDE {
            return Vec::new();
        }
        let block_columns = op.width.next_multiple_of(WARPGROUP_SIDE);
        // Large blocks read the keys least often, and the others suit few blocks or short sequences.
        let tiling = |waves, block_keys, stages| Self {
            waves,
            wave_rows: SIDE,
            block_keys,
            block_columns,
            stages,
        };
        vec![tiling(8, 64, 3), tiling(4, 64, 2), tiling(4, 128, 2)]
    }

    fn block_rows(&self) -> usize {
        self.waves * self.wave_rows
    }

    fn blocks(&self, op: &Attention) -> usize {
        let tiles =
            rows_of_group(op).div_ceil(self.block_rows()) * op.width.div_ceil(self.block_columns);
        op.batch * op.groups * tiles
    }

    fn sum_registers(&self, unit: &Unit<'_>) -> usize {
        unit.registers_for(self.wave_rows * (self.block_keys + self.block_columns))
    }

    fn shared_bytes(&self, unit: &Unit<'_>, op: &Attention) -> usize {
        if unit.has_warpgroups() {
            let stage = self.block_keys * (padded_depth(unit, op) + self.block_columns);
            let queries = unit.panel_bytes(self.block_rows(), padded_depth(unit, op), false);
            return self.stages * stage * unit.dtype.size() + queries;
        }
        let queries_and_keys = self.block_rows() + self.block_keys;
        unit.panel_bytes(queries_and_keys, padded_depth(unit, op), false)
            + unit.panel_bytes(self.block_columns, self.block_keys, true)
    }

    fn cycles(&self, unit: &Unit<'_>, op: &Attention) -> f64 {
        let scores = estimate::multiply_cycles(
            unit,
            self.wave_rows,
            self.block_keys,
            padded_depth(unit, op),
        );
        let sums =
            estimate::multiply_cycles(unit, self.wave_rows, self.block_columns, self.block_keys);
        let weights = self.wave_rows * (self.block_keys + self.block_columns / RESCALES_PER_WEIGHT);
        let computing = self.waves as f64 * (scores + sums + weights as f64 / SOFTMAX_RATE);
        let read_bytes =
            self.block_keys * (padded_depth(unit, op) + self.block_columns) * unit.dtype.size();
        let step = computing.hypot(estimate::transfer_cycles(read_bytes));
        // A step waits for memory twice, each time behind half of its work.
        let stall = (2.0 * MEMORY_LATENCY - step).max(0.0) + STEP_LATENCY;

        let hidden = if op.causal { op.queries.min(op.keys) / 2 } else { 0 };
        let steps = (op.keys - hidden).div_ceil(self.block_keys) as f64;
        let launch = Launch {
            blocks: self.blocks(op),
            waves: self.waves,
            sum_registers: self.sum_registers(unit),
            shared_bytes: self.shared_bytes(unit, op),
            busy: steps * step,
            waiting: steps * stall + 2.0 * MEMORY_LATENCY,
        };
        // Under a causal mask blocks differ in length, and the longest end after the others.
        let tail = (hidden / self.block_keys) as f64 * (step + stall);
        launch.cycles(unit) + tail
    }
}

impl Planner<'_> {
    pub fn flash_attention(
        &mut self,
        unit: &Unit<'_>,
        op: &Attention,
        tiling: &AttentionTiling,
    ) -> Result<()> {
        let mut source = Source::new(
            "flash_attention",
            concat!(include_str!("../scores.cu"), include_str!("attention.cu")),
            f32_arithmetic(op.q.dtype)?,
        );
        unit.define_in(&mut source);
        source.threads = tiling.waves * unit.gpu.wave;
        source.blocks = tiling.blocks(op);
        if unit.has_warpgroups() && tiling.sum_registers(unit) <= 64 {
            // While one warpgroup waits for its products, three others have weights to compute.
            source.resident_blocks = Some(16 / tiling.waves);
        }
        source.share_memory(tiling.shared_bytes(unit, op));
        for (name, operand) in [("q", &op.q), ("k", &op.k), ("v", &op.v), ("out", &op.out)] {
            let tensor = Tensor::from(operand);
            let vector = Axes::of(&tensor, [3]).vector_width(&tensor, &[&Axes::of(&tensor, 0..3)]);
            source
                .pointer(name, Some(&tensor))
                .define(&format!("{}_VECTOR", name.to_uppercase()), vector);
        }
        source
            .attention(op)
            .summing(op.q.dtype, op.keys)
            .flag("MASK_IS_OF_KEYS", has_mask_of_keys(op))
            .flag("HAS_WARPGROUPS", unit.has_warpgroups())
            .define("STAGES", tiling.stages)
            .define("PADDED_DEPTH", padded_depth(unit, op))
            .define("BLOCK_ROWS", tiling.block_rows())
            .define("BLOCK_KEYS", tiling.block_keys)
            .define("BLOCK_COLUMNS", tiling.block_columns);
        self.launch(source)
    }
}
