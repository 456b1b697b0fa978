//! MIOpen's descriptors of one convolution, for as many of its images as one call can take.

use std::env;
use std::ffi::c_int;

use stream_executor_gpu::ffi::{Handle, narrow};
use stream_executor_gpu::{Context, ConvCall, Owned};
use stream_executor_sdk::ops::{ConvPass, Window};
use stream_executor_sdk::{DType, Error, Layout, Result};

use super::api::*;
use crate::hip;

/// MIOpen's kernels have overflowed, silently, on offsets past 32 bits.
const MAX_TENSOR_BYTES: usize = i32::MAX as usize;
/// MIOpen's general kernel has 256 threads in a block and counts its grid's threads in 32 bits.
/// What overflows is silently left out.
const MAX_BLOCKS: usize = u32::MAX as usize / 256;

/// `MIOPEN_CONVOLUTION_ATTRIB_MATH_TYPE` and its values, which came after the headers of ROCm 7.2.
const MATH_TYPE: c_int = 3;
const MATH_ALLOWS_TF32: c_int = 0;
const MATH_IS_PEDANTIC: c_int = 1;
const LAST_RELEASE_WITHOUT_MATH_TYPE: [u64; 2] = [7, 2];

pub(super) struct Problem {
    pub pass: ConvPass,
    /// `x`, `w` and `y`.
    pub tensors: [Owned; 3],
    pub convolution: Owned,
    /// For each call that covers the batch, the offsets in bytes of `x`, `w` and `y`.
    pub offsets: Vec<[usize; 3]>,
}

impl Problem {
    pub fn new(context: Context, call: &ConvCall) -> Result<Self> {
        // MIOpen's general kernel gives each row one workgroup, so a single long row goes as a
        // column.
        let mut call = call.clone();
        if let [Window::UNIT, _] = call.windows[..] {
            call.windows.reverse();
        }
        let batch = call.batch;
        call.batch = images_in_a_call(&call)?;
        let [x, w, y] = call.layouts();
        let image_bytes = [&x, &y].map(|layout| layout.strides[0] * call.dtype.size());
        let offsets = piece_offsets(batch, call.batch, image_bytes);

        let tensor = |layout| tensor(context, layout, call.channels_first);
        let tensors = [tensor(&x)?, tensor(&w)?, tensor(&y)?];
        Ok(Self { pass: call.pass, tensors, convolution: convolution(context, &call)?, offsets })
    }

    /// Which of `x`, `w` and `y` are the pass's two inputs and its output.
    pub fn order(&self) -> [usize; 3] {
        match self.pass {
            ConvPass::Forward => [1, 0, 2],
            ConvPass::GradInput => [2, 1, 0],
            ConvPass::GradFilter => [2, 0, 1],
        }
    }

    /// The descriptors of the pass's two inputs and its output.
    pub fn operands(&self) -> [Handle; 3] {
        self.order().map(|tensor| self.tensors[tensor].get())
    }
}

/// The size of the fewest equal pieces of the batch that keep within MIOpen's limits.
fn images_in_a_call(call: &ConvCall) -> Result<usize> {
    let [x, w, y] = call.layouts();
    let image_bytes = x.strides[0].max(y.strides[0]).saturating_mul(call.dtype.size());
    let rows = match call.pass {
        ConvPass::Forward => call.windows[0].output(),
        ConvPass::GradInput => call.windows[0].input,
        ConvPass::GradFilter => 0,
    };
    let image_blocks = call.groups.saturating_mul(rows).max(1);
    let max_images = (MAX_TENSOR_BYTES / image_bytes).min(MAX_BLOCKS / image_blocks);
    // The gradient of the filters is a sum over all images, and a call cannot add to it.
    let min_images = if call.pass == ConvPass::GradFilter { call.batch } else { 1 };
    let do_filters_fit = w.byte_range().end <= MAX_TENSOR_BYTES && call.filters <= MAX_BLOCKS;
    if max_images < min_images || !do_filters_fit {
        let reason = "the convolution is too large for MIOpen, which counts in 32 bits";
        return Err(Error::Unsupported(reason.to_owned()));
    }
    Ok(call.batch.div_ceil(call.batch.div_ceil(max_images)))
}

/// The offsets in bytes of `x`, `w` and `y` for each piece of a batch, given the bytes of one image
/// of `x` and of `y`. The last piece overlaps the one before it, so that all have one shape and one
/// solver.
fn piece_offsets(batch: usize, piece: usize, [x_bytes, y_bytes]: [usize; 2]) -> Vec<[usize; 3]> {
    let mut offsets = Vec::new();
    for start in (0..batch).step_by(piece) {
        let first_image = start.min(batch - piece);
        offsets.push([first_image * x_bytes, 0, first_image * y_bytes]);
    }
    offsets
}

fn integers(values: impl IntoIterator<Item = usize>) -> Result<Vec<c_int>> {
    values.into_iter().map(|value| narrow(value, "MIOpen")).collect()
}

fn tensor(context: Context, layout: &Layout, channels_first: bool) -> Result<Owned> {
    let dtype = match layout.dtype {
        DType::F16 => miopenHalf,
        DType::Bf16 => miopenBFloat16,
        DType::F32 => miopenFloat,
        other => return Err(Error::Unsupported(format!("MIOpen has no {other} convolution"))),
    };
    let is_flat = layout.rank() == 4;
    let order = match (channels_first, is_flat) {
        (true, true) => miopenTensorNCHW,
        (true, false) => miopenTensorNCDHW,
        (false, true) => miopenTensorNHWC,
        (false, false) => miopenTensorNDHWC,
    };
    let api = api()?;
    let lengths = integers(layout.shape.iter().copied())?;
    let rank = lengths.len() as c_int;
    // SAFETY: only its owner destroys the descriptor, and there are `rank` lengths.
    unsafe {
        let tensor = Owned::new(
            context,
            |out| api.miopenCreateTensorDescriptor(out),
            |tensor| api.miopenDestroyTensorDescriptor(tensor),
        )?;
        api.miopenSetNdTensorDescriptorWithLayout(
            tensor.get(),
            dtype,
            order,
            lengths.as_ptr(),
            rank,
        )?;
        Ok(tensor)
    }
}

fn convolution(context: Context, call: &ConvCall) -> Result<Owned> {
    let api = api()?;
    let each = |field: fn(&Window) -> usize| integers(call.windows.iter().map(field));
    let padding = each(|window| window.before)?;
    let stride = each(|window| window.stride)?;
    let dilation = each(|window| window.dilation)?;
    // SAFETY: only its owner destroys the descriptor, and each list has a number for each axis.
    unsafe {
        let owner = Owned::new(
            context,
            |out| api.miopenCreateConvolutionDescriptor(out),
            |convolution| api.miopenDestroyConvolutionDescriptor(convolution),
        )?;
        let convolution = owner.get();
        api.miopenInitConvolutionNdDescriptor(
            convolution,
            stride.len() as c_int,
            padding.as_ptr(),
            stride.as_ptr(),
            dilation.as_ptr(),
            miopenConvolution,
        )?;
        api.miopenSetConvolutionGroupCount(convolution, narrow(call.groups, "MIOpen")?)?;
        // On gfx90a, `f16` gradients would otherwise be rounded through `bf16`.
        api.miopenSetConvolutionAttribute(convolution, MIOPEN_CONVOLUTION_ATTRIB_FP16_ALT_IMPL, 0)?;
        if let Some(math_type) = math_type(call)? {
            match api.miopenSetConvolutionAttribute(convolution, MATH_TYPE, math_type) {
                // A MIOpen without the attribute has no TF32 either.
                Err(Error::Vendor { status, .. }) if status == miopenStatusBadParm.into() => {}
                outcome => outcome?,
            }
        }
        Ok(owner)
    }
}

/// The math type to set. A MIOpen that lacks the attribute prints an error, so up to ROCm 7.2 it is
/// set only against the variable that turns TF32 on.
fn math_type(call: &ConvCall) -> Result<Option<c_int>> {
    if call.dtype != DType::F32 {
        return Ok(None);
    }
    let has_attribute = hip::version()? > LAST_RELEASE_WITHOUT_MATH_TYPE;
    let may_matter = has_attribute || env::var_os("MIOPEN_TF32_OVERRIDE").is_some();
    if !may_matter {
        return Ok(None);
    }
    Ok(Some(if call.precision.allows_tf32() { MATH_ALLOWS_TF32 } else { MATH_IS_PEDANTIC }))
}

#[test]
fn a_batch_past_2_gib_is_cut_evenly_unless_the_pass_sums_over_it() {
    // The first layer of ResNet, whose result in `f32` takes 3.06 MiB for each image.
    let window = Window { input: 224, size: 7, stride: 2, dilation: 1, before: 3, after: 3 };
    let images = |pass, batch| {
        let call = ConvCall {
            pass,
            dtype: DType::F32,
            channels_first: false,
            batch,
            channels: 3,
            filters: 64,
            groups: 1,
            windows: vec![window; 2],
            precision: stream_executor_sdk::ops::Precision::Full,
            residual: false,
            epilogue: Default::default(),
        };
        images_in_a_call(&call).ok()
    };
    assert_eq!(images(ConvPass::Forward, 668), Some(668));
    assert_eq!(images(ConvPass::Forward, 669), Some(335));
    assert_eq!(images(ConvPass::GradInput, 2000), Some(667));
    assert_eq!(images(ConvPass::GradFilter, 668), Some(668));
    assert_eq!(images(ConvPass::GradFilter, 669), None);
}

#[test]
fn the_pieces_of_a_batch_cover_it_and_end_within_it() {
    assert_eq!(piece_offsets(4, 4, [100, 10]), [[0, 0, 0]]);
    assert_eq!(piece_offsets(4, 2, [100, 10]), [[0, 0, 0], [200, 0, 20]]);
    assert_eq!(piece_offsets(8, 3, [100, 10]), [[0, 0, 0], [300, 0, 30], [500, 0, 50]]);
    assert_eq!(piece_offsets(5, 1, [1 << 30, 4])[4], [1 << 32, 0, 16]);
}
