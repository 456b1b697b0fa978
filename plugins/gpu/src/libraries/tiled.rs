//! The algorithms of the tiled portable kernels, which the tuner times against a vendor's calls.
//!
//! A name says which unit the kernel runs on, and which of the ranked tilings it has, as in
//! `portable-mfma` and `portable-mfma#2`.

use stream_executor_sdk::ops::{Attention, Conv, ConvPass, Op};
use stream_executor_sdk::{Algorithm, Error, Result};

use super::{PORTABLE, variant_of, variants};
use crate::Gpu;
use crate::kernels::{AttentionTiling, Planner, Problem, ProductTiling, Unit};

/// Part of a library's version. It changes with the list of algorithms, so that a choice that was
/// made without some of them is made again.
pub(super) const REVISION: &str = "algorithms 3";

/// The convolution that has a kernel of its own, since a tile would hold only one of its channels.
const DEPTHWISE: &str = "portable-depthwise";

/// The unit for `op`, if a tiled kernel computes it. The tiled kernels take no complex numbers or
/// empty sums.
fn unit_for<'a>(gpu: &'a Gpu, op: &Op) -> Option<Unit<'a>> {
    let factors = match op {
        Op::Gemm(op) => [&op.a, &op.b],
        Op::Conv(op) if !op.y.is_empty() => [&op.x, &op.w],
        Op::Attention(op) => [&op.k, &op.v],
        _ => return None,
    };
    if factors.iter().any(|factor| factor.is_empty()) {
        return None;
    }
    Unit::new(gpu, factors[0].dtype)
}

fn is_depthwise(op: &Conv) -> bool {
    op.pass == ConvPass::Forward && op.groups > 1 && op.group_channels() * op.group_filters() == 1
}

/// Whether each group has so few channels and filters that a tile would be nearly all padding.
/// The filters' gradient has few results and long sums, and needs the tiled kernel even so.
fn has_narrow_groups(op: &Conv) -> bool {
    op.groups > 1
        && op.group_channels() * op.group_filters() < 16
        && op.pass != ConvPass::GradFilter
}

/// Whether nearly all of a tile's rows would be padding, as in decoding.
fn has_few_rows(op: &Attention) -> bool {
    op.queries * op.heads / op.groups <= 4
}

/// Whether each of the op's matrix products is too small to fill a useful part of one tile.
fn is_tiny(op: &Op) -> bool {
    const MIN_MULTIPLICATIONS: usize = 256;
    let sizes = match op {
        // Matrices that share their right factor are tiled as one.
        Op::Gemm(op) if op.b.strides[..op.batch().len()].iter().all(|&stride| stride > 0) => {
            [op.m, op.n, op.k]
        }
        Op::Attention(op) => [op.queries * op.heads / op.groups, op.keys, op.depth],
        _ => return false,
    };
    sizes.into_iter().fold(1, usize::saturating_mul) < MIN_MULTIPLICATIONS
}

fn name_of(unit: &Unit<'_>) -> String {
    format!("{PORTABLE}-{}", unit.name())
}

/// The portable algorithms that are worth timing for `op` on `gpu`, the most promising first.
pub(super) fn algorithms(gpu: &Gpu, op: &Op) -> Vec<Algorithm> {
    let Some(unit) = unit_for(gpu, op) else { return Vec::new() };
    if is_tiny(op) {
        return Vec::new();
    }
    let tilings = match op {
        Op::Gemm(op) => ProductTiling::ranked(&unit, &Problem::of_gemm(op)).len(),
        Op::Conv(op) => ProductTiling::ranked(&unit, &Problem::like_conv(op)).len(),
        Op::Attention(op) => AttentionTiling::ranked(&unit, op).len(),
        _ => 0,
    };
    if tilings == 0 {
        return Vec::new();
    }
    let mut names = variants(&name_of(&unit), tilings);
    let untiled = PORTABLE.to_owned();
    match op {
        Op::Conv(op) if is_depthwise(op) => names = vec![DEPTHWISE.to_owned()],
        Op::Conv(op) if has_narrow_groups(op) => names.insert(0, untiled),
        Op::Attention(op) if has_few_rows(op) && unit.is_matrix_unit() => names.push(untiled),
        Op::Attention(op) if has_few_rows(op) => names.insert(0, untiled),
        _ => {}
    }
    names.into_iter().map(Algorithm::from).collect()
}

/// Whether [`plan`] builds `algorithm` for `op` on `gpu`.
pub(super) fn builds(gpu: &Gpu, op: &Op, algorithm: &str) -> bool {
    if matches!(op, Op::Conv(op) if is_depthwise(op)) {
        return algorithm == DEPTHWISE;
    }
    unit_for(gpu, op).is_some_and(|unit| name_of(&unit) == variant_of(algorithm).name)
}

pub(super) fn plan(planner: &mut Planner<'_>, op: &Op, algorithm: &str) -> Result<()> {
    let absent = || Error::Unsupported(format!("there is no {algorithm} for this operation"));
    let unit = unit_for(planner.gpu(), op).ok_or_else(absent)?;
    let index = variant_of(algorithm).index;
    let problem = match op {
        Op::Gemm(op) => Problem::of_gemm(op),
        Op::Conv(op) if is_depthwise(op) => return planner.depthwise(op),
        Op::Conv(op) => planner.conv_problem(op)?,
        Op::Attention(op) => {
            let tiling = *AttentionTiling::ranked(&unit, op).get(index).ok_or_else(absent)?;
            return planner.flash_attention(&unit, op, &tiling);
        }
        _ => return Err(absent()),
    };
    let tiling = *ProductTiling::ranked(&unit, &problem).get(index).ok_or_else(absent)?;
    planner.tiled_product(&unit, &problem, &tiling)
}
