//! Windows that keep the channels apart: pooling, and depthwise convolution, whose products would be
//! a single column wide. Vectors run across the channels, or along a row if there are few.

mod depthwise;
mod few_channels;
mod gradients;
mod pool;

use std::ops::Range;

pub(super) use pool::plan as pool;
use stream_executor_sdk::Layout;
use stream_executor_sdk::ops::{Conv, ConvPass, Window};

use crate::machine::Machine;
use crate::memory::Address;
use crate::number::Real;
use crate::product::{Kernels, ProductPlan, Tiled};
use crate::view::{BLOCK, Line, Walk};

/// With fewer channels than this, a run goes along a row if that is longer.
const MIN_CHANNELS: usize = 16;

/// Whether the depthwise kernels would add too many terms in a row, and so lose accuracy.
fn has_large_filters(op: &Conv) -> bool {
    const MAX_WIDTH: usize = 1024;
    const MAX_ROWS: usize = 128;
    // The gradient's other plan is far slower, so this one is kept for longer.
    const MAX_GRADIENT_TAPS: usize = 4096;
    let taps = op.w.len() / op.groups;
    if op.pass != ConvPass::Forward {
        return taps > MAX_GRADIENT_TAPS;
    }
    // The forward pass sums each row of a window apart, unless the rows have at most 7 taps.
    let width = op.windows.last().map_or(1, |window| window.size);
    width > MAX_WIDTH || taps > MAX_ROWS * width
}

pub(super) fn is_depthwise(op: &Conv) -> bool {
    // A gradient of one channel has nothing to vectorize across.
    let has_plan = match op.pass {
        ConvPass::Forward => true,
        ConvPass::GradInput => op.groups > 1 && !has_large_filters(op),
        ConvPass::GradFilter => op.groups > 1,
    };
    op.group_channels() == 1 && op.group_filters() == 1 && has_plan
}

/// A plan for any pass of a convolution that [`is_depthwise`].
pub(super) fn depthwise<T: Tiled>(machine: &'static Machine, op: &Conv) -> Box<dyn ProductPlan> {
    match op.pass {
        ConvPass::Forward
            if op.groups < Kernels::<T>::new(machine.isa).lanes || has_large_filters(op) =>
        {
            few_channels::plan::<T>(machine, op)
        }
        ConvPass::Forward => depthwise::plan::<T>(machine, op),
        ConvPass::GradInput => gradients::input_plan::<T>(machine, op),
        ConvPass::GradFilter => gradients::filter_plan::<T>(machine, op),
    }
}

/// The taps of a window that are not on the padding, for one output.
#[inline(always)]
fn taps_inside(window: &Window, output: usize) -> Range<usize> {
    let start = output * window.stride;
    // The first tap that lies at `edge` of the padded image, or past it.
    let reaching =
        |edge: usize| edge.saturating_sub(start).div_ceil(window.dilation).min(window.size);
    reaching(window.before)..reaching(window.before + window.input)
}

/// The outputs for which one tap of a window is not on the padding.
#[inline(always)]
pub(super) fn outputs_inside(window: &Window, tap: usize) -> Range<usize> {
    let reaching = |edge: usize| edge.saturating_sub(tap * window.dilation).div_ceil(window.stride);
    reaching(window.before)..reaching(window.before + window.input)
}

/// The position in the image of a tap that is not on the padding.
#[inline(always)]
pub(super) fn input_under(window: &Window, output: usize, tap: usize) -> usize {
    output * window.stride + tap * window.dilation - window.before
}

/// The same windows, as if the image had three spatial axes.
pub(super) fn in_three_axes(windows: &[Window]) -> [Window; 3] {
    let mut all = [Window::UNIT; 3];
    all[3 - windows.len()..].copy_from_slice(windows);
    all
}

/// Windows over an image, as if it had three spatial axes.
struct SlidingWindows {
    x: Layout,
    windows: [Window; 3],
    /// The image's stride along each window's axis.
    strides: [usize; 3],
    outputs: [usize; 3],
    channels: usize,
    taps: usize,
    /// Whether a [`Run`] is of pixels of one channel, and not of channels of one pixel.
    runs_along_rows: bool,
}

/// Up to a block of results that are computed together, from this channel of this output pixel on.
#[derive(Clone, Copy)]
struct Run {
    pixel: usize,
    channel: usize,
    len: usize,
}

/// What one tap gives to a [`Run`].
struct Tap {
    /// Its position in the window, in row-major order.
    index: usize,
    /// The results of the run for which it is not on the padding.
    part: Range<usize>,
    /// An input for each of those.
    line: Line,
}

/// The taps along the two outer axes that are not on the padding, for one row of the output.
#[derive(Clone)]
struct TapRows {
    /// The offset of the row's image.
    image: usize,
    at: [usize; 2],
    taps: [Range<usize>; 2],
}

impl SlidingWindows {
    /// Windows whose runs go across the channels.
    fn new(x: &Layout, windows: &[Window]) -> Self {
        let mut strides = [0; 3];
        strides[3 - windows.len()..].copy_from_slice(&x.strides[1..=windows.len()]);
        let windows = in_three_axes(windows);
        Self {
            x: x.clone(),
            windows,
            strides,
            outputs: windows.map(|window| window.output()),
            channels: x.shape[x.rank() - 1],
            taps: windows.iter().fold(1, |taps: usize, window| taps.saturating_mul(window.size)),
            runs_along_rows: false,
        }
    }

    /// The same windows, with runs along the rows if those are better.
    fn with_longest_runs(self) -> Self {
        // A run goes through every tap between those of its first and its last window. With a
        // stride longer than the image, most of them would be on the padding.
        let are_close = self.windows[2].stride <= self.windows[2].input;
        Self {
            runs_along_rows: are_close && self.channels < MIN_CHANNELS.min(self.outputs[2]),
            ..self
        }
    }

    fn rows(&self) -> usize {
        self.x.shape[0] * self.outputs[0] * self.outputs[1]
    }

    /// The distance between the results of a run in an operand that is shaped like the output.
    fn step_in(&self, operand: &Layout) -> usize {
        operand.strides[operand.rank() - 1 - usize::from(self.runs_along_rows)]
    }

    #[inline(always)]
    fn tap_rows(&self, row: usize) -> TapRows {
        let [depth, height, _] = self.outputs;
        let at = [row / height % depth, row % height];
        let taps = [taps_inside(&self.windows[0], at[0]), taps_inside(&self.windows[1], at[1])];
        TapRows { image: row / height / depth * self.x.strides[0], at, taps }
    }

    /// Calls `visit(tap, offset)` with the first tap of each of `rows`, and the offset of the row of
    /// the image under it.
    #[inline(always)]
    fn for_each_tap_row(&self, rows: &TapRows, mut visit: impl FnMut(usize, usize)) {
        let [outer, middle, inner] = &self.windows;
        for i in rows.taps[0].clone() {
            let plane = rows.image + input_under(outer, rows.at[0], i) * self.strides[0];
            for j in rows.taps[1].clone() {
                let offset = plane + input_under(middle, rows.at[1], j) * self.strides[1];
                visit((i * middle.size + j) * inner.size, offset);
            }
        }
    }

    /// Visits each tap that is not on the padding for some result of `run`. The image lies at `x`.
    #[inline(always)]
    fn for_each_tap(&self, x: Address, run: Run, mut visit: impl FnMut(Tap)) {
        let window = &self.windows[2];
        let dtype = self.x.dtype;
        let channel_step = self.x.strides[self.x.rank() - 1];
        let column = run.pixel % self.outputs[2];
        let mut taps = taps_inside(window, column);
        let mut step = channel_step;
        if self.runs_along_rows {
            taps.start = taps_inside(window, column + run.len - 1).start;
            step = window.stride * self.strides[2];
        }
        self.for_each_tap_row(
            &self.tap_rows(run.pixel / self.outputs[2]),
            #[inline(always)]
            |first_tap, row| {
                for tap in taps.clone() {
                    let mut part = 0..run.len;
                    if self.runs_along_rows {
                        let inside = outputs_inside(window, tap);
                        part =
                            inside.start.saturating_sub(column)..run.len.min(inside.end - column);
                    }
                    if !part.is_empty() {
                        let pixel = input_under(window, column + part.start, tap) * self.strides[2];
                        let start = x.add(row + pixel + run.channel * channel_step, dtype);
                        visit(Tap {
                            index: first_tap + tap,
                            part,
                            line: Line { start, dtype, step },
                        });
                    }
                }
            },
        );
    }

    /// The row-major position in its image of the pixel under a tap of output `pixel`.
    fn input_position(&self, mut pixel: usize, mut tap: usize) -> usize {
        let mut position = 0;
        let mut pitch = 1;
        for (window, outputs) in self.windows.iter().zip(self.outputs).rev() {
            position += input_under(window, pixel % outputs, tap % window.size) * pitch;
            pitch *= window.input;
            pixel /= outputs;
            tap /= window.size;
        }
        position
    }

    /// Calls `task(run, values, spare, totals)` for runs that cover the output. The slices are as long as
    /// the run.
    #[inline(always)]
    fn for_each_run<T: Real>(
        &self,
        machine: &Machine,
        task: impl Fn(Run, &mut [T], &mut [T], &mut [f64]) + Sync,
    ) {
        let width = self.outputs[2];
        let (pixels, channels) = if self.runs_along_rows { (BLOCK, 1) } else { (1, BLOCK) };
        let in_row = width.div_ceil(pixels);
        let cost = (pixels.min(width) * self.channels).saturating_mul(self.taps);
        machine.threads.split(self.rows() * in_row, cost, &|groups, _| {
            let mut values = [T::ZERO; BLOCK];
            let mut spare = [T::ZERO; BLOCK];
            let mut totals = [0.0; BLOCK];
            machine.isa.vectorize(
                #[inline(always)]
                || {
                    for group in groups {
                        let column = group % in_row * pixels;
                        let pixel = group / in_row * width + column;
                        for channel in (0..self.channels).step_by(channels) {
                            let len =
                                pixels.min(width - column) * channels.min(self.channels - channel);
                            task(
                                Run { pixel, channel, len },
                                &mut values[..len],
                                &mut spare[..len],
                                &mut totals[..len],
                            );
                        }
                    }
                },
            );
        });
    }
}

/// The offset of each pixel in each of `images`, which have one shape.
fn pixel_walk<const N: usize>(images: [&Layout; N]) -> Walk<N> {
    let rank = images[0].rank() - 1;
    Walk::new(&images[0].shape[..rank], images.map(|image| &image.strides[..rank]))
}

/// Depthwise filters, `[channel][tap]`, seen as `[tap][channel]`.
fn by_tap(filters: &Layout) -> Layout {
    filters.with_axes((1..filters.rank()).chain([0]))
}

/// Adds the product of each pair to `sums`.
#[inline(always)]
fn add_products<T: Real>(sums: &mut [T], left: &[T], right: &[T]) {
    for ((sum, &left), &right) in sums.iter_mut().zip(left).zip(right) {
        *sum = *sum + left * right;
    }
}
