//! Plans a vendor's convolution, with the copies that put its tensors as the vendor takes them.

use stream_executor_sdk::ops::{Conv, ConvPass, Window};
use stream_executor_sdk::{Error, Layout, Operand, Result};

use super::variant::Variant;
use super::{
    ConvCall, POINTWISE, is_residual_in_place, needs_explicit_padding, padded_length,
    unfused_epilogue,
};
use crate::kernels::Planner;
use crate::libraries::{Dnn, gemm, pointwise};
use crate::pipeline::Tensor;

pub(in crate::libraries) fn plan(
    planner: &mut Planner<'_>,
    dnn: &dyn Dnn,
    op: &Conv,
    algorithm: &str,
) -> Result<()> {
    if let Some(algorithm) = algorithm.strip_suffix(POINTWISE) {
        let blas = if pointwise::is_product(op) { dnn.products() } else { None };
        let Some(blas) = blas else {
            return Err(Error::Unsupported(format!(
                "{algorithm}{POINTWISE} needs a library of products, and filters of one tap with \
                 no stride, padding or groups"
            )));
        };
        pointwise::require_dense(op)?;
        return gemm::plan(planner, blas, &pointwise::product(op)?, algorithm);
    }
    let (algorithm, variant) = Variant::parse(algorithm)?;
    let call = variant.call(op);
    let gathered = variant.widening.map(|widening| widening.gathered(op));
    let mut unfused = unfused_epilogue(op);
    if variant.is_fused {
        unfused.addend = None;
        unfused.fuse()?;
    }
    let copies_all = variant.is_wide || variant.channels_first;
    let copies_x = copies_all || needs_explicit_padding(op);
    let residual = if call.residual { op.residual.as_ref() } else { None };
    let mut used_in_place = Vec::new();
    if !copies_x {
        used_in_place.push(&op.x);
    }
    if !copies_all {
        used_in_place.extend([&op.w, &op.y]);
    }
    used_in_place.extend(residual);
    for operand in used_in_place {
        operand.require(operand.is_dense() && operand.alignment >= 16)?;
    }
    let prepared = dnn.conv(&call, algorithm)?;

    let x = match gathered {
        Some(window) => planner.unfold(&op.x, window, op.group_channels(), call.channels)?,
        None if copies_x => padded_image(planner, op, &call)?,
        None => Tensor::from(&op.x),
    };
    let w = match gathered {
        Some(window) => planner.derived(&op.w, |planner| {
            planner.unfold(&op.w, Window::UNIT, op.group_channels() * window.size, call.channels)
        })?,
        None if copies_all => planner.derived(&op.w, |planner| staged(planner, &op.w, &call))?,
        None => Tensor::from(&op.w),
    };
    let y = if copies_all || (variant.is_fused && is_residual_in_place(op)) {
        staged(planner, &op.y, &call)?
    } else if op.pass == ConvPass::Forward {
        unfused.target(planner)
    } else {
        Tensor::from(&op.y)
    };
    let residual = residual.map(Tensor::from);
    let bias = if call.epilogue.bias { op.bias.as_ref().map(Tensor::from) } else { None };
    planner
        .pipeline
        .push(prepared, [Some(&x), Some(&w), Some(&y), residual.as_ref(), bias.as_ref()]);

    let result = match op.pass {
        ConvPass::Forward => y,
        ConvPass::GradInput if copies_x => without_padding(&x, op),
        ConvPass::GradInput => x,
        ConvPass::GradFilter => w,
    };
    unfused.finish(planner, &result)
}

/// Room for a tensor as `call` takes it, seen with its channels last.
fn scratch(planner: &mut Planner<'_>, mut shape: Vec<usize>, call: &ConvCall) -> Tensor {
    if !call.channels_first {
        return planner.pipeline.scratch(call.dtype, shape);
    }
    shape[1..].rotate_right(1);
    let mut tensor = planner.pipeline.scratch(call.dtype, shape);
    tensor.layout.shape[1..].rotate_left(1);
    tensor.layout.strides[1..].rotate_left(1);
    tensor
}

/// Room for `operand` as `call` takes it, with its values unless it is the result.
fn staged(planner: &mut Planner<'_>, operand: &Operand, call: &ConvCall) -> Result<Tensor> {
    let copy = scratch(planner, operand.shape.clone(), call);
    if !operand.is_written() {
        planner.copy(&copy, &operand.into())?;
    }
    Ok(copy)
}

/// As [`staged`], for the image with any padding that the vendor cannot add.
fn padded_image(planner: &mut Planner<'_>, op: &Conv, call: &ConvCall) -> Result<Tensor> {
    if !needs_explicit_padding(op) {
        return staged(planner, &op.x, call);
    }
    let mut shape = op.x.shape.clone();
    for (size, window) in shape[1..].iter_mut().zip(&op.windows) {
        *size = padded_length(window);
    }
    let whole = scratch(planner, shape, call);
    if !op.x.is_written() {
        planner.assign(&whole, "0", &[])?;
        planner.copy(&without_padding(&whole, op), &(&op.x).into())?;
    }
    Ok(whole)
}

/// The view of the image within what [`padded_image`] gave.
fn without_padding(whole: &Tensor, op: &Conv) -> Tensor {
    if !needs_explicit_padding(op) {
        return whole.clone();
    }
    let steps = op.windows.iter().zip(&whole.strides[1..]);
    let offset = steps.map(|(window, stride)| window.before * stride).sum();
    whole.view(Layout::strided(whole.dtype, op.x.shape.clone(), whole.strides.clone()).at(offset))
}
