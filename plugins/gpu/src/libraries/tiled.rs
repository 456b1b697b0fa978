//! The algorithms of the tiled portable kernels, which are rivals to a vendor's calls.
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
pub(super) const REVISION: &str = "algorithms 2";

/// The unit for `op`, if a tiled kernel computes it. Those take no complex numbers or empty sums.
fn unit_for<'a>(gpu: &'a Gpu, op: &Op) -> Option<Unit<'a>> {
    let factors = match op {
        Op::Gemm(op) => [&op.a, &op.b],
        Op::Conv(op) if !op.y.is_empty() => [&op.x, &op.w],
        Op::Attention(op) => [&op.k, &op.v],
        _ => return None,
    };
    let has_terms = factors.iter().all(|factor| !factor.is_empty());
    (has_terms && factors[0].dtype.is_float()).then(|| Unit::new(gpu, factors[0].dtype))
}

/// Whether each group has so few channels and filters that a tile would be nearly all padding.
/// The filters' gradient has few results and long sums, and needs the tiled kernel even so.
fn has_narrow_groups(op: &Conv) -> bool {
    op.groups > 1
        && op.group_channels() * op.group_filters() < 16
        && op.pass != ConvPass::GradFilter
}

/// Whether a tile's rows would be nearly all padding, with no matrix unit to make up for it.
fn has_few_rows(unit: &Unit<'_>, op: &Attention) -> bool {
    !unit.is_matrix_unit() && op.queries * op.heads / op.groups <= 2
}

/// Those that can compute `op` on `gpu`, the most promising first.
pub(super) fn algorithms(gpu: &Gpu, op: &Op) -> Vec<Algorithm> {
    let Some(unit) = unit_for(gpu, op) else { return Vec::new() };
    let product_tilings = |problem| ProductTiling::ranked(&unit, &problem).len();
    let (tilings, suits_untiled) = match op {
        Op::Gemm(op) => (product_tilings(Problem::of_gemm(op)), false),
        Op::Conv(op) => {
            let problem = Problem::of_conv(op, (&op.x).into(), (&op.w).into());
            (product_tilings(problem), has_narrow_groups(op))
        }
        Op::Attention(op) => (AttentionTiling::ranked(&unit, op).len(), has_few_rows(&unit, op)),
        _ => (0, false),
    };
    let untiled = suits_untiled.then(|| PORTABLE.to_owned());
    let tiled = variants(&format!("{PORTABLE}-{}", unit.name()), tilings).into_iter().take(tilings);
    untiled.into_iter().chain(tiled).map(Algorithm::from).collect()
}

pub(super) fn is_named_by(algorithm: &str) -> bool {
    let (name, _) = variant_of(algorithm);
    ["portable-mma", "portable-mfma", "portable-wmma", "portable-fma"].contains(&name)
}

pub(super) fn plan(planner: &mut Planner<'_>, op: &Op, algorithm: &str) -> Result<()> {
    let absent = || Error::Unsupported(format!("there is no {algorithm} for this operation"));
    let unit = unit_for(planner.gpu(), op).ok_or_else(absent)?;
    let (_, place) = variant_of(algorithm);
    let problem = match op {
        Op::Gemm(op) => Problem::of_gemm(op),
        Op::Conv(op) => planner.conv_problem(op)?,
        Op::Attention(op) => {
            let tiling = *AttentionTiling::ranked(&unit, op).get(place).ok_or_else(absent)?;
            return planner.flash_attention(&unit, op, &tiling);
        }
        _ => return Err(absent()),
    };
    let tiling = *ProductTiling::ranked(&unit, &problem).get(place).ok_or_else(absent)?;
    planner.tiled_product(&unit, &problem, &tiling)
}
