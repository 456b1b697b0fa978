//! Shapes `fft` into what vendors take: dense batches, unscaled, and free to overwrite their input.

use stream_executor_sdk::ops::{self, FftMode};
use stream_executor_sdk::{DType, Layout, Result};

use super::Fft;
use crate::kernels::Planner;
use crate::pipeline::Tensor;

/// A batch of unscaled transforms on dense data.
#[derive(Clone, Debug)]
pub struct FftCall {
    /// Which transform.
    pub mode: FftMode,
    /// `f32` or `f64`.
    pub real: DType,
    /// One to three lengths of the signal, the slowest axis first. Each is at least 2.
    pub lengths: Vec<usize>,
    /// The number of transforms.
    pub batch: usize,
    /// Whether the output is the input. Only complex transforms are.
    pub in_place: bool,
}

pub(super) fn plan(planner: &mut Planner<'_>, library: &dyn Fft, op: &ops::Fft) -> Result<()> {
    let x = Tensor::from(&op.x);
    let out = Tensor::from(&op.out);
    let real = op.x.dtype.real();
    // Vendors read even real data as pairs, so a tensor has to be aligned to a complex element.
    let is_usable = |tensor: &Tensor| tensor.is_dense() && tensor.alignment() >= 2 * real.size();
    op.out.require(is_usable(&out))?;
    // An axis of one point changes nothing, and libraries are not reliable with it.
    let lengths: Vec<_> = op.lengths.iter().copied().filter(|&length| length > 1).collect();
    let transform = |planner: &mut Planner<'_>, mode, from: Option<&Tensor>, to: &Tensor| {
        if !lengths.is_empty() {
            let lengths = lengths.clone();
            let batch = op.batch().iter().product();
            let call =
                library.fft(&FftCall { mode, real, lengths, batch, in_place: from.is_none() })?;
            planner.pipeline.push(call, [from.unwrap_or(to), to]);
        }
        Ok(())
    };
    let scaled = format!("x * {:?}", 1.0 / op.lengths.iter().product::<usize>() as f64);
    let can_read_x = is_usable(&x) && library.preserves_input(op.mode) && op.x.same_as.is_none();
    let ends_in_one_point = op.lengths.ends_with(&[1]);

    match op.mode {
        FftMode::Fft if can_read_x && !lengths.is_empty() => {
            transform(planner, op.mode, Some(&x), &out)
        }
        FftMode::Fft | FftMode::Ifft => {
            if op.mode == FftMode::Ifft {
                planner.assign(&out, &scaled, &[("x", &x)])?;
            } else if op.x.same_as.is_none() {
                planner.copy(&out, &x)?;
            }
            transform(planner, op.mode, None, &out)
        }
        // With a last axis of one point, a real transform is a complex one of the converted input.
        FftMode::Rfft if ends_in_one_point => {
            planner.assign(&out, "0", &[])?;
            planner.copy(&real_parts(&out), &x)?;
            transform(planner, FftMode::Fft, None, &out)
        }
        FftMode::Rfft if can_read_x => transform(planner, op.mode, Some(&x), &out),
        FftMode::Rfft => {
            let copy = planner.pipeline.scratch(x.dtype, x.shape.clone());
            planner.copy(&copy, &x)?;
            transform(planner, op.mode, Some(&copy), &out)
        }
        FftMode::Irfft => {
            let spectrum = planner.pipeline.scratch(x.dtype, x.shape.clone());
            planner.hermitian(op, &spectrum)?;
            if ends_in_one_point {
                transform(planner, FftMode::Ifft, None, &spectrum)?;
                return planner.copy(&out, &real_parts(&spectrum));
            }
            transform(planner, op.mode, Some(&spectrum), &out)
        }
    }
}

fn real_parts(complex: &Tensor) -> Tensor {
    let Layout { dtype, mut strides, offset, .. } = complex.layout.as_real();
    strides.pop();
    complex.view(Layout::strided(dtype, complex.shape.clone(), strides).at(offset))
}
