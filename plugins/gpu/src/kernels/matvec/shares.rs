//! How the threads of a thin product share its columns and its sums.

use stream_executor_sdk::ops::QuantizedGemm;

use super::Matvec;
use crate::Gpu;
use crate::kernels::source::{THREADS, common_power_of_two, is_packed};
use crate::pipeline::Tensor;

const VECTOR_BYTES: usize = 16;
/// The most sums that a thread keeps in registers.
const MAX_SUMS: usize = 64;
/// The columns of a team, which share the work on each input.
const MAX_COLUMNS: usize = 8;
const MIN_TEAM: usize = 8;
/// The most values of `k` in a piece of weights that lie across, and so take a vector for each.
const MAX_LANES_ACROSS: usize = 4;
/// With up to this many rows, the sums leave a thread registers to spare.
const FEW_ROWS: usize = 2;

/// The fields have the names of the macros of `product.cu`.
pub(super) struct Shares {
    pub is_across: bool,
    pub lanes: usize,
    pub columns: usize,
    pub halves: usize,
    pub team: usize,
}

/// The most elements of the last axis that divide `period`, and can be read as one aligned vector.
fn vector_along_rows(matrix: &Tensor, period: usize) -> usize {
    let widest = common_power_of_two([period, VECTOR_BYTES / matrix.dtype.size()]);
    let mut widths = std::iter::successors(Some(widest), |&width| (width > 2).then_some(width / 2));
    widths.find(|&width| is_packed(matrix, width)).unwrap_or(1)
}

impl Matvec {
    /// The values of `k` in one vector of weights.
    pub(super) fn lanes_along(&self) -> usize {
        let Some(QuantizedGemm { bits, block, .. }) = self.quantized else {
            return vector_along_rows(&self.w, self.k);
        };
        let in_byte = 8 / bits;
        if !self.k.is_multiple_of(in_byte) {
            return 1;
        }
        in_byte * vector_along_rows(&self.w, common_power_of_two([self.k, block]) / in_byte)
    }
}

impl Shares {
    /// `distance` is that between two columns that a team has to have together, if any.
    pub fn new(gpu: &Gpu, product: &Matvec, distance: Option<usize>) -> Self {
        let halves = if distance.is_some() { 2 } else { 1 };
        // A team's columns of one half divide this: they are neighbours, and their sums fit.
        let room = MAX_SUMS / product.rows.next_power_of_two() / halves;
        let period = common_power_of_two([distance.unwrap_or(room), room]);
        let wanted_blocks = gpu.compute_units * 3 / 2;
        let transposed = product.w.view(product.w.with_axes([1, 0]));
        let columns = vector_along_rows(&transposed, common_power_of_two([product.n, period]));
        let lanes = product.lanes_along();

        if columns > lanes && product.quantized.is_none() {
            // Four teams read 64 neighbouring bytes, and two read the least that memory gives.
            let mut shares = Self { is_across: true, lanes: 1, columns, halves, team: THREADS / 4 };
            if shares.blocks(product) < wanted_blocks {
                shares.team = THREADS / 2;
            }
            let max_lanes = (product.k / shares.team).clamp(1, MAX_LANES_ACROSS / halves);
            shares.lanes = common_power_of_two([product.k, 1 << max_lanes.ilog2()]);
            return shares;
        }

        // Quantized weights need a second sum for each result.
        let is_crowded = product.quantized.is_some() && product.rows > FEW_ROWS;
        let max_columns = if is_crowded { MAX_COLUMNS / 2 } else { MAX_COLUMNS };
        let columns = period.min(max_columns / halves);
        let pieces = product.k / lanes;
        let team = pieces.next_power_of_two().clamp(MIN_TEAM, gpu.wave);
        let mut shares = Self { is_across: false, lanes, columns, halves, team };
        while shares.blocks(product) < wanted_blocks {
            if shares.team < pieces.min(THREADS) {
                shares.team *= 2;
            } else if shares.columns > 1 {
                shares.columns /= 2;
            } else {
                break;
            }
        }
        shares
    }

    pub fn blocks(&self, product: &Matvec) -> usize {
        product.n.div_ceil(THREADS / self.team * self.halves * self.columns)
    }

    /// The rounds for which a thread holds weights before it needs them.
    pub fn ahead(&self, gpu: &Gpu, product: &Matvec) -> usize {
        // Few blocks cannot make up for each other's waits, and have a compute unit's registers to
        // themselves. Quantized weights take long to multiply as floats, and so have to be there in time.
        let blocks_of_unit = self.blocks(product).div_ceil(gpu.compute_units.max(1));
        let vectors_in_flight = match (product.quantized.is_some(), blocks_of_unit) {
            (true, _) if product.rows == 1 && !product.rounds_inputs() => 16,
            (false, 1) if product.rows <= FEW_ROWS => 24,
            (false, 2) if product.rows <= FEW_ROWS => 16,
            _ => 8,
        };
        let vectors = self.halves * if self.is_across { self.lanes } else { self.columns };
        let rounds = (product.k / self.lanes).div_ceil(self.team);
        (vectors_in_flight / vectors).clamp(1, rounds)
    }

    /// Whether the weights are read in vectors wide enough for the speed of memory.
    pub fn is_vectorized(&self, product: &Matvec) -> bool {
        let vector = if self.is_across { self.columns } else { self.lanes };
        product.quantized.is_some() || 2 * vector * product.w.dtype.size() >= VECTOR_BYTES
    }
}
