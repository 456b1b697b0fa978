//! A rough model of a GPU's time, in cycles. It only has to rank the tilings of one problem.

use super::Unit;

/// How many tilings are offered to the tuner.
const MAX_CANDIDATES: usize = 4;
/// The registers of a compute unit.
const REGISTERS: usize = 1 << 16;
/// The registers that a thread needs beside its sums.
const OTHER_REGISTERS: usize = 64;
/// The waves that it takes to give every part of a compute unit some work.
const BUSY_WAVES: usize = 4;
/// The bytes that one compute unit moves in a cycle, when most come from the GPU's cache.
const TRANSFER_RATE: f64 = 32.0;
/// The cycles from asking for global memory to having it.
pub(super) const MEMORY_LATENCY: f64 = 800.0;

/// One launch of a tiled kernel.
pub(super) struct Launch {
    pub blocks: usize,
    pub waves: usize,
    pub sum_registers: usize,
    pub shared_bytes: usize,
    /// The time for which one block keeps a compute unit busy.
    pub busy: f64,
    /// The time for which a block only waits, and other blocks can run.
    pub waiting: f64,
}

impl Launch {
    pub fn cycles(&self, unit: &Unit<'_>) -> f64 {
        let registers = self.waves * unit.gpu.wave * (self.sum_registers + OTHER_REGISTERS);
        let resident =
            (REGISTERS / registers).min(unit.gpu.shared_bytes / self.shared_bytes).max(1);
        let per_unit = self.blocks.div_ceil(unit.gpu.compute_units.max(1));
        let alone = self.busy * BUSY_WAVES.div_ceil(self.waves) as f64 + self.waiting;
        // Each round of blocks takes as long as one alone, and longer for sharing the unit.
        let rounds = per_unit.div_ceil(resident);
        (rounds as f64 * alone)
            .hypot((per_unit - rounds) as f64 * self.busy)
            .max(per_unit as f64 * self.busy)
    }
}

/// The time for one wave to multiply `rows` by `depth` with `depth` by `columns`.
pub(super) fn multiply_cycles(unit: &Unit<'_>, rows: usize, columns: usize, depth: usize) -> f64 {
    let arithmetic = (rows * columns * depth) as f64 / unit.rate();
    let loads = ((rows + columns) * depth) as f64 / unit.load_rate();
    arithmetic.hypot(loads)
}

/// The time for one compute unit to read or write global memory.
pub(super) fn transfer_cycles(bytes: usize) -> f64 {
    bytes as f64 / TRANSFER_RATE
}

/// The tilings that are offered to the tuner, the most promising first. `shapes` has the tilings of
/// each shape of block. Only the best of each is ranked, since similar tilings take similar times.
pub(super) fn rank<T>(shapes: Vec<Vec<T>>, cycles: impl Fn(&T) -> f64) -> Vec<T> {
    let faster = |a: &T, b: &T| cycles(a).total_cmp(&cycles(b));
    let best_of_each = shapes.into_iter().filter_map(|tilings| tilings.into_iter().min_by(faster));
    let mut ranked: Vec<_> = best_of_each.collect();
    ranked.sort_by(faster);
    ranked.truncate(MAX_CANDIDATES);
    ranked
}
