//! Lists a vendor's algorithms for a convolution, in the order in which they are tried.

use stream_executor_sdk::ops::{Conv, ConvPass};
use stream_executor_sdk::{Algorithm, Error, Result};

use super::variant::{Variant, Widening};
use super::{POINTWISE, is_residual_in_place, needs_explicit_padding, unfused_epilogue};
use crate::libraries::{Candidates, Dnn, MAX_UNLIKELY_CANDIDATES, gemm, pointwise, with_suffix};

pub(in crate::libraries) fn algorithms(dnn: &dyn Dnn, op: &Conv) -> Result<Candidates> {
    let mut candidates = Candidates::default();
    if [&op.x, &op.w, &op.y].iter().any(|operand| operand.is_empty()) {
        return Ok(candidates);
    }
    if pointwise::is_product(op)
        && let Some(blas) = dnn.products()
    {
        let products = gemm::algorithms(blas, &pointwise::product(op)?);
        let named = |algorithm| with_suffix(algorithm, POINTWISE);
        candidates.add(true, products.ahead.into_iter().map(named));
        candidates.add(false, products.behind.into_iter().map(named));
    }

    let unfused = unfused_epilogue(op);
    let is_wide = unfused.needs_wide_product();
    let fused = Variant { is_fused: true, ..Variant::default() };
    // With a residual in place a fused call needs a second pass too, and only saves a wide product.
    let is_worth_fusing = !unfused.is_empty() && (is_wide || !is_residual_in_place(op));
    let fused_algorithms = if is_worth_fusing { list(dnn, op, fused)? } else { Vec::new() };
    let can_fuse = !fused_algorithms.is_empty();
    candidates.add(true, fused_algorithms);

    let mut two_pass = two_pass_algorithms(dnn, op, is_wide)?;
    // A second pass over the result seldom beats a fused call, nor does `f32` beat 16 bits.
    if can_fuse || is_wide {
        // A second pass in `f32` is not expected to beat the tiled kernels either, unless groups
        // leave their tiles narrow.
        let max_timed =
            if can_fuse && is_wide && op.groups == 1 { 0 } else { MAX_UNLIKELY_CANDIDATES };
        two_pass.time_only(max_timed);
    }
    let is_ahead = unfused.is_empty() || (!is_wide && dnn.leads_with_a_second_pass());
    candidates.add(is_ahead, two_pass.ahead);

    if can_fuse {
        candidates.add(false, widened_algorithms(dnn, op, fused)?);
    } else if !is_wide {
        candidates.add(false, widened_algorithms(dnn, op, Variant::default())?);
    }
    candidates.add(false, two_pass.behind);
    Ok(candidates)
}

/// The vendor's algorithms for one variant.
fn list(dnn: &dyn Dnn, op: &Conv, variant: Variant) -> Result<Vec<Algorithm>> {
    let suffix = variant.to_string();
    match dnn.conv_algorithms(&variant.call(op)) {
        Ok(listed) => Ok(listed.into_iter().map(|it| with_suffix(it, &suffix)).collect()),
        Err(Error::Unsupported(reason)) => {
            tracing::debug!("{reason}");
            Ok(Vec::new())
        }
        Err(error @ Error::Vendor { .. }) => {
            tracing::warn!("passing over the vendor's convolutions: {error}");
            Ok(Vec::new())
        }
        Err(error) => Err(error),
    }
}

/// As [`list`] without the last resorts, for a call that needs copies of the tensors. A last resort
/// is not worth the copies.
fn list_good(dnn: &dyn Dnn, op: &Conv, variant: Variant) -> Result<Vec<Algorithm>> {
    let mut algorithms = list(dnn, op, variant)?;
    algorithms.retain(|algorithm| !algorithm.is_last_resort);
    Ok(algorithms)
}

/// The vendor's search among its kernels for one variant, if it has one.
fn search(dnn: &dyn Dnn, op: &Conv, variant: Variant) -> Option<Algorithm> {
    let name = dnn.conv_search(&variant.call(op))?;
    Some(format!("{name}{variant}").into())
}

/// The algorithms that leave the epilogue to a portable kernel.
fn two_pass_algorithms(dnn: &dyn Dnn, op: &Conv, is_wide: bool) -> Result<Candidates> {
    let variant = Variant { is_wide, ..Variant::default() };
    let ahead = list(dnn, op, variant)?;
    if ahead.is_empty() {
        return Ok(Candidates::default());
    }
    let mut behind = Vec::new();
    if dnn.takes_channels_first() && ahead.iter().all(|algorithm| algorithm.is_last_resort) {
        let transposed = Variant { channels_first: true, ..variant };
        behind = list_good(dnn, op, transposed)?;
        behind.extend(search(dnn, op, transposed));
    }
    behind.extend(search(dnn, op, variant));
    Ok(Candidates { ahead, behind })
}

/// The algorithms that first give an image with very few channels more of them.
fn widened_algorithms(dnn: &dyn Dnn, op: &Conv, base: Variant) -> Result<Vec<Algorithm>> {
    let channels = base.call(op).channels;
    let is_narrow = op.pass == ConvPass::Forward
        && op.groups == 1
        && op.x.dtype.is_16_bit_float()
        && !channels.is_multiple_of(8)
        && !needs_explicit_padding(op);
    if !is_narrow {
        return Ok(Vec::new());
    }
    let mut algorithms = Vec::new();
    for widening in [Widening::Pad, Widening::Unfold] {
        let variant = Variant { widening: Some(widening), ..base };
        let helps = match widening {
            Widening::Pad => variant.call(op).channels > channels,
            Widening::Unfold => widening.gathered(op).size > 1 && channels < 8,
        };
        if helps {
            algorithms.extend(list_good(dnn, op, variant)?);
        }
    }
    Ok(algorithms)
}
