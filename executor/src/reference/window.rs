//! The convolutions and `pool`.

use stream_executor_sdk::ops::{Conv, ConvPass, Pool, PoolMode, Window};

use super::kernels::activate;
use super::{Thunk, largest, total};

/// A tap of the window, and the pixel under it. Both count in row-major order.
#[derive(Clone, Copy)]
struct Tap {
    tap: usize,
    pixel: usize,
}

/// For each output pixel of each image, the taps that are not on padding.
fn footprints(windows: &[Window], output_shape: &[usize]) -> Vec<Vec<Tap>> {
    let images = (0..output_shape[0]).map(|pixel| vec![Tap { tap: 0, pixel }]).collect();
    windows.iter().zip(&output_shape[1..]).fold(images, |outer: Vec<_>, (window, &outputs)| {
        let widen = |outer: Tap, output: usize| {
            (0..window.size).filter_map(move |tap| {
                let padded = output * window.stride + tap * window.dilation;
                let input = padded.checked_sub(window.before).filter(|&at| at < window.input)?;
                let pixel = outer.pixel * window.input + input;
                Some(Tap { tap: outer.tap * window.size + tap, pixel })
            })
        };
        let footprint =
            |taps: &[Tap], output| taps.iter().flat_map(|&t| widen(t, output)).collect();
        outer.iter().flat_map(|taps| (0..outputs).map(move |at| footprint(taps, at))).collect()
    })
}

/// The three passes add up the same terms, and differ in which tensor receives them.
pub(super) fn conv(thunk: &mut Thunk<'_>, op: &Conv) {
    let [x, w, y] = [&op.x, &op.w, &op.y].map(|operand| thunk.reals(operand));
    let (channels, filters) = (op.x.shape[op.x.rank() - 1], op.w.shape[0]);
    let (group_channels, group_filters) = (channels / op.groups, filters / op.groups);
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
    let [bias, residual] = [&op.bias, &op.residual].map(|o| thunk.reals_or(o, 0.0, out.len()));
    let result = |at: usize| activate(op.activation, out[at] + bias[at] + residual[at]);
    thunk.store_reals(op.out(), (0..out.len()).map(result));
}

pub(super) fn pool(thunk: &mut Thunk<'_>, op: &Pool) {
    let (x, channels) = (thunk.reals(&op.x), op.x.shape[op.x.rank() - 1]);
    let taps: usize = op.windows.iter().map(|window| window.size).product();
    let mut out = Vec::new();
    for footprint in footprints(&op.windows, &op.out.shape) {
        for channel in 0..channels {
            let values = footprint.iter().map(|tap| x[tap.pixel * channels + channel]);
            out.push(match op.mode {
                PoolMode::Max => largest(values),
                PoolMode::Avg if op.count_padding => total(values) / taps as f64,
                PoolMode::Avg => total(values) / footprint.len() as f64,
            });
        }
    }
    thunk.store_reals(&op.out, out);
}
