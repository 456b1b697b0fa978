//! The convolutions and `pool`.

use stream_executor_sdk::ops::{Conv, ConvPass, Pool, PoolMode, Window};

use super::expr::activate;
use super::{Operands, largest, total};
use crate::Result;

/// A tap of the window, and the pixel under it. Both count in row-major order.
#[derive(Clone, Copy)]
struct Tap {
    tap: usize,
    pixel: usize,
}

/// For each output pixel of each image, the taps that are not on padding.
fn footprints(windows: &[Window], output_shape: &[usize]) -> Vec<Vec<Tap>> {
    let images = 0..output_shape[0];
    let mut footprints: Vec<_> = images.map(|image| vec![Tap { tap: 0, pixel: image }]).collect();
    for (window, &outputs) in windows.iter().zip(&output_shape[1..]) {
        let mut extended = Vec::new();
        for footprint in &footprints {
            for output in 0..outputs {
                extended.push(add_axis(footprint, window, output));
            }
        }
        footprints = extended;
    }
    footprints
}

/// Extends a footprint over the outer axes by one more axis, at position `output` along it.
fn add_axis(footprint: &[Tap], window: &Window, output: usize) -> Vec<Tap> {
    let mut taps = Vec::new();
    for outer in footprint {
        for tap in 0..window.size {
            let padded = output * window.stride + tap * window.dilation;
            if let Some(input) = padded.checked_sub(window.before)
                && input < window.input
            {
                let pixel = outer.pixel * window.input + input;
                taps.push(Tap { tap: outer.tap * window.size + tap, pixel });
            }
        }
    }
    taps
}

/// Evaluates a convolution or one of its gradients. The three passes add up the same terms, and
/// differ in which tensor receives them.
pub(super) fn conv(operands: &mut Operands<'_>, op: &Conv) -> Result<()> {
    let x = operands.reals(&op.x);
    let w = operands.reals(&op.w);
    let y = operands.reals(&op.y);
    let channels = op.x.shape[op.x.rank() - 1];
    let filters = op.w.shape[0];
    let group_channels = channels / op.groups;
    let group_filters = filters / op.groups;
    let taps: usize = op.windows.iter().map(|window| window.size).product();

    let mut out = vec![0.0; op.out().len()];
    for (output, footprint) in footprints(&op.windows, &op.y.shape).iter().enumerate() {
        for Tap { tap, pixel } in footprint {
            for filter in 0..filters {
                for channel in 0..group_channels {
                    let in_x = pixel * channels + filter / group_filters * group_channels + channel;
                    let in_w = (filter * taps + tap) * group_channels + channel;
                    let in_y = output * filters + filter;
                    match op.pass {
                        ConvPass::Forward => out[in_y] += x[in_x] * w[in_w],
                        ConvPass::GradInput => out[in_x] += y[in_y] * w[in_w],
                        ConvPass::GradFilter => out[in_w] += y[in_y] * x[in_x],
                    }
                }
            }
        }
    }
    let bias = operands.reals_or(&op.bias, 0.0, out.len());
    let residual = operands.reals_or(&op.residual, 0.0, out.len());
    for (at, value) in out.iter_mut().enumerate() {
        *value = activate(op.activation, *value + bias[at] + residual[at])?;
    }
    operands.store_reals(op.out(), out);
    Ok(())
}

pub(super) fn pool(operands: &mut Operands<'_>, op: &Pool) {
    let x = operands.reals(&op.x);
    let channels = op.x.shape[op.x.rank() - 1];
    let taps: usize = op.windows.iter().map(|window| window.size).product();
    let pixels: usize = op.windows.iter().map(|window| window.input).product();
    let mut out = Vec::new();
    let mut positions = Vec::new();
    for footprint in footprints(&op.windows, &op.out.shape) {
        for channel in 0..channels {
            let values = footprint.iter().map(|tap| x[tap.pixel * channels + channel]);
            let best = largest(values.clone());
            let first = values.clone().position(|value| value == best || value.is_nan());
            positions.push(first.map_or(-1.0, |first| (footprint[first].pixel % pixels) as f64));
            out.push(match op.mode {
                PoolMode::Max => best,
                PoolMode::Avg if op.count_padding => total(values) / taps as f64,
                PoolMode::Avg => total(values) / footprint.len() as f64,
            });
        }
    }
    operands.store_reals(&op.out, out);
    if let Some(indices) = &op.indices {
        operands.store_reals(indices, positions);
    }
}
