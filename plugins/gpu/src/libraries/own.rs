//! Our own kernels for products, convolutions and attention, which the tuner times against a vendor's
//! calls. Each applies its op's whole epilogue.
//!
//! A tiled kernel's name says which unit it runs on. A number says which of the ranked tilings a
//! kernel has, as in `portable-mfma` and `portable-mfma#2`.

use stream_executor_sdk::ops::{Conv, ConvPass, Op};
use stream_executor_sdk::{Algorithm, Error, Result};

use super::{Candidates, PORTABLE, Problem, RankedName, gemm, pointwise, variant_of, variants};
use crate::Gpu;
use crate::kernels::{
    AttentionTiling, DepthwiseTiling, KeySplit, Matvec, Planner, ProductTiling, Products, Unit,
};

/// Part of a library's version. It changes with the list of algorithms, so that a choice that was
/// made without some of them is made again.
pub(super) const REVISION: &str = "algorithms 5";

/// The convolution that has a kernel of its own, since a tile would hold only one of its channels.
const DEPTHWISE: &str = "portable-depthwise";
/// The product of a few rows with one matrix.
pub(super) const MATVEC: &str = "portable-matvec";
/// The `gemm` that is one dot product for each result.
const DOTS: &str = "portable-dots";
/// The attention of a few queries, with their keys split among blocks.
const SPLIT: &str = "portable-split";

/// The unit for `op`, if a tiled kernel computes it. The tiled kernels take no complex numbers or
/// empty sums.
fn unit_for<'a>(gpu: &'a Gpu, op: &Op) -> Option<Unit<'a>> {
    let factors = match op {
        Op::Gemm(op) => [&op.a, &op.b],
        Op::QuantizedGemm(op) => [&op.a, &op.b],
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

/// The problem as a thin product, if it is one. A convolution of a few pixels may be.
pub(super) fn matvec_of(Problem { op, epilogue }: &Problem) -> Option<Matvec> {
    let mut product = match op {
        Op::Gemm(op) => Matvec::of_gemm(op),
        Op::QuantizedGemm(op) => Matvec::of_quantized(op),
        Op::Conv(op) if pointwise::is_product(op) && !op.x.is_empty() && !op.w.is_empty() => {
            pointwise::require_dense(op).ok()?;
            Matvec::of_gemm(&pointwise::product(op).ok()?)
        }
        _ => None,
    }?;
    product.epilogue.clone_from(epilogue);
    Some(product)
}

/// The products of `op`, for ranking tilings.
fn products_like(op: &Op) -> Option<Products> {
    match op {
        Op::Gemm(op) => Some(Products::of_gemm(op)),
        Op::QuantizedGemm(op) => Some(Products::of_quantized(op)),
        Op::Conv(op) => Some(Products::like_conv(op)),
        _ => None,
    }
}

/// The tiled kernels that are worth timing for `op`, the most promising first.
pub(super) fn tiled(gpu: &Gpu, op: &Op) -> Vec<Algorithm> {
    let Some(unit) = unit_for(gpu, op).filter(|_| !is_tiny(op)) else { return Vec::new() };
    let tilings = match op {
        Op::Conv(op) if is_depthwise(op) => 0,
        Op::Attention(op) => AttentionTiling::ranked(&unit, op).len(),
        op => products_like(op).map_or(0, |it| ProductTiling::ranked(&unit, &it).len()),
    };
    let mut names = numbered(&name_of(&unit), tilings);
    if matches!(op, Op::Conv(op) if has_narrow_groups(op) && tilings > 0) {
        names.insert(0, PORTABLE.into());
    }
    names
}

fn numbered(name: &str, count: usize) -> Vec<Algorithm> {
    variants(name, count).into_iter().take(count).map(Algorithm::from).collect()
}

/// The kernels for special problems, by their place around all other algorithms.
pub(super) fn special(gpu: &Gpu, problem: &Problem) -> Candidates {
    let mut candidates = Candidates::default();
    if let Some(product) = matvec_of(problem) {
        // Its code depends on the rows, so a first choice for several would be compiled for each count.
        let is_quantized = matches!(problem.op, Op::QuantizedGemm(_));
        let is_fast = product.is_vectorized(gpu).unwrap_or(false);
        candidates.add(is_quantized || (is_fast && product.rows == 1), [MATVEC.into()]);
    }
    match &problem.op {
        Op::Gemm(op) if gemm::is_thin(op) => candidates.add(false, [DOTS.into()]),
        Op::Conv(op) if is_depthwise(op) && unit_for(gpu, &problem.op).is_some() => {
            candidates.add(true, numbered(DEPTHWISE, DepthwiseTiling::ranked(gpu, op).len()));
        }
        Op::Attention(op) if !is_tiny(&problem.op) => {
            let splits = KeySplit::ranked(gpu, op);
            let is_ahead =
                splits.first().is_some_and(|it| op.queries == 1 && it.reads_cache_once(op));
            candidates.add(is_ahead, numbered(SPLIT, splits.len()));
            if let Some(unit) = unit_for(gpu, &problem.op).and_then(Unit::in_warpgroups) {
                let tilings = AttentionTiling::ranked(&unit, op).len();
                candidates.add(false, numbered(&name_of(&unit), tilings));
            }
        }
        _ => {}
    }
    candidates
}

/// Whether [`plan`] is what builds `algorithm`.
pub(super) fn builds(algorithm: &str) -> bool {
    algorithm.starts_with(PORTABLE) && algorithm != PORTABLE && algorithm != super::ORDERED
}

pub(super) fn plan(planner: &mut Planner<'_>, problem: &Problem, algorithm: &str) -> Result<()> {
    let absent = || Error::Unsupported(format!("there is no {algorithm} for this operation"));
    let RankedName { name, index } = variant_of(algorithm);
    let gpu = planner.gpu();
    let epilogue = problem.epilogue.as_ref();
    match (name, &problem.op) {
        (MATVEC, _) => return planner.matvec(&matvec_of(problem).ok_or_else(absent)?),
        (DOTS, Op::Gemm(op)) if gemm::is_thin(op) => return planner.dots(op, epilogue),
        (DEPTHWISE, Op::Conv(op)) if is_depthwise(op) => {
            let tiling = *DepthwiseTiling::ranked(gpu, op).get(index).ok_or_else(absent)?;
            return planner.depthwise(op, epilogue, &tiling);
        }
        (SPLIT, Op::Attention(op)) => {
            let split = *KeySplit::ranked(gpu, op).get(index).ok_or_else(absent)?;
            return planner.split_attention(op, &split);
        }
        _ => {}
    }

    let plain = unit_for(gpu, &problem.op);
    let is_attention = matches!(problem.op, Op::Attention(_));
    let grouped = plain.and_then(Unit::in_warpgroups).filter(|_| is_attention);
    let unit =
        plain.into_iter().chain(grouped).find(|unit| name_of(unit) == name).ok_or_else(absent)?;
    let products = match &problem.op {
        Op::Attention(op) => {
            let tiling = *AttentionTiling::ranked(&unit, op).get(index).ok_or_else(absent)?;
            return planner.flash_attention(&unit, op, &tiling);
        }
        Op::Conv(op) => planner.conv_products(op)?,
        op => products_like(op).ok_or_else(absent)?,
    };
    let tiling = *ProductTiling::ranked(&unit, &products).get(index).ok_or_else(absent)?;
    planner.tiled_product(&unit, &products.followed_by(epilogue), &tiling)
}
