//! Whether a convolution is faster by Winograd's method, and with which tiles.
//!
//! The estimate depends on the shape and the instruction set alone, so that results do not change
//! with the load or the number of threads.

use stream_executor_sdk::ops::{Conv, ConvPass, Op};
use stream_executor_sdk::{Algorithm, Descriptor};

use crate::machine::Isa;
use crate::number::Arithmetic;
use crate::product::Kernels;

/// Ends the name of the algorithm.
pub(in crate::ops) const SUFFIX: &str = "+winograd";

// Each cost is in units of one multiply-add of vectors in a tile.

/// The cost of transforming one vector of inputs or of outputs.
const TRANSFORM: f64 = 12.0;
/// The cost of starting and storing one vector of sums.
const SUM: f64 = 4.0;
/// The cost of fetching one byte of a weight from memory, as far as arithmetic does not hide it.
const FETCH_BYTE: f64 = 0.2;
/// The cost of gathering one weight at each launch, if the weights are not constant.
const GATHER: f64 = 6.0;
/// The cost of transforming and storing one weight at each launch, if the weights are not constant.
const PREPARE: f64 = 6.0;

/// The outputs along each side of a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::ops) enum TileSize {
    Two = 2,
    Four = 4,
}

/// The methods for `descriptor`. A host that refuses Winograd's gets the direct product.
pub(in crate::ops) fn algorithms(isa: Isa, descriptor: &Descriptor) -> Vec<Algorithm> {
    match Op::parse(descriptor) {
        Ok(Op::Conv(op)) if tile_size(isa, &op).is_some() => {
            let winograd = format!("{}{SUFFIX}", isa.name());
            vec![winograd.into(), Algorithm::last_resort(isa.name())]
        }
        _ => vec![isa.name().into()],
    }
}

/// The fastest tile, unless the direct product is faster still or the only way.
pub(in crate::ops) fn tile_size(isa: Isa, op: &Conv) -> Option<TileSize> {
    let [down, across] = op.windows[..] else { return None };
    let is_plain = [down, across].iter().all(|w| (w.size, w.stride, w.dilation) == (3, 1, 1));
    if op.pass != ConvPass::Forward || op.groups != 1 || !is_plain || op.x.is_empty() {
        return None;
    }
    let (lanes, bytes) = match Arithmetic::of(op.x.dtype).ok()? {
        Arithmetic::F32 => (Kernels::<f32>::new(isa).lanes, 4.0),
        Arithmetic::F64 => (Kernels::<f64>::new(isa).lanes, 8.0),
        Arithmetic::I64 | Arithmetic::U64 => return None,
    };
    let channels = op.group_channels();
    let filters = op.group_filters();
    // The channels that fill no vector are transformed one by one.
    let inputs = (channels / lanes + channels % lanes) as f64;
    let outputs = filters.div_ceil(lanes) as f64;
    let channels = channels as f64;
    let weights = channels * outputs * lanes as f64;
    let tiles = |side: usize| {
        op.y.shape[0] as f64
            * down.output().div_ceil(side) as f64
            * across.output().div_ceil(side) as f64
    };
    let (gather, prepare) = if op.w.constant { (0.0, 0.0) } else { (GATHER, PREPARE) };

    let direct = 9.0 * (tiles(1) * channels * outputs + weights * (FETCH_BYTE * bytes + gather));
    let cost = |size: TileSize| {
        let products = (size as usize + 2).pow(2) as f64;
        let per_tile = (channels + SUM) * outputs + TRANSFORM * (inputs + outputs);
        products * (tiles(size as usize) * per_tile + weights * (FETCH_BYTE * bytes + prepare))
            + 9.0 * weights * gather
    };
    // In a close call the direct product wins, being more accurate and needing less memory.
    let best =
        if cost(TileSize::Four) < cost(TileSize::Two) { TileSize::Four } else { TileSize::Two };
    (cost(best) < 0.9 * direct).then_some(best)
}
