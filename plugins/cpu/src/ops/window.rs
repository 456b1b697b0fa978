//! Windows that keep the channels apart, and so vectorize along them: pooling, and depthwise
//! convolution, whose products would be a single column wide.

use std::marker::PhantomData;
use std::ops::Range;

use stream_executor_sdk::ops::{Conv, ConvPass, Pool, PoolMode, Window};
use stream_executor_sdk::{Layout, NativeStream, Operand, Plan, Result};

use crate::machine::Machine;
use crate::memory::{Address, Workspace};
use crate::number::{Real, each, each_with};
use crate::product::{Epilogue, Left};
use crate::view::{BLOCK, Line, Walk};

/// Windows over an image, as if it had three spatial axes.
struct Slide {
    x: Operand,
    /// Each with the image's stride along it.
    axes: [(Window, usize); 3],
    outputs: [usize; 3],
    channels: usize,
    taps: usize,
}

impl Slide {
    fn new(x: &Operand, windows: &[Window]) -> Self {
        let mut axes = [(Window::UNIT, 0); 3];
        for (axis, (&window, &stride)) in
            axes[3 - windows.len()..].iter_mut().zip(windows.iter().zip(&x.strides[1..]))
        {
            *axis = (window, stride);
        }
        let taps = windows.iter().fold(1, |taps: usize, window| taps.saturating_mul(window.size));
        Self {
            x: x.clone(),
            axes,
            outputs: axes.map(|axis| axis.0.output()),
            channels: x.shape[x.rank() - 1],
            taps,
        }
    }

    /// Calls `visit(tap, channels)` for each tap of output `pixel` that is not on the padding.
    #[inline(always)]
    fn for_each_tap(
        &self,
        x: Address,
        pixel: usize,
        channel: usize,
        mut visit: impl FnMut(usize, Line),
    ) {
        let ([depth, height, width], step) = (self.outputs, self.x.strides[self.x.rank() - 1]);
        let at = [pixel / width / height % depth, pixel / width % height, pixel % width];
        let base = pixel / width / height / depth * self.x.strides[0] + channel * step;
        let taps = |axis: usize| {
            let ((window, stride), start) = (self.axes[axis], at[axis] * self.axes[axis].0.stride);
            let reaching =
                |edge: usize| edge.saturating_sub(start).div_ceil(window.dilation).min(window.size);
            (reaching(window.before)..reaching(window.before + window.input))
                .map(move |tap| (tap, (start + tap * window.dilation - window.before) * stride))
        };
        let [outer, middle, inner] = [taps(0), taps(1), taps(2)];
        for (i, a) in outer {
            for (j, b) in middle.clone() {
                for (k, c) in inner.clone() {
                    let tap = (i * self.axes[1].0.size + j) * self.axes[2].0.size + k;
                    visit(
                        tap,
                        Line {
                            start: x.add(base + a + b + c, self.x.dtype),
                            dtype: self.x.dtype,
                            step,
                        },
                    );
                }
            }
        }
    }

    /// Calls `task(pixel, channel, values, spare)` for each block of channels of each output pixel.
    #[inline(always)]
    fn run<T: Real>(
        &self,
        machine: &Machine,
        task: impl Fn(usize, usize, &mut [T], &mut [T]) + Sync,
    ) {
        let pixels = self.x.shape[0] * self.outputs.iter().product::<usize>();
        machine.threads.split(
            pixels,
            self.channels.saturating_mul(self.taps),
            &|pixels: Range<usize>, _| {
                let (mut values, mut spare) = ([T::ZERO; BLOCK], [T::ZERO; BLOCK]);
                machine.isa.vectorize(
                    #[inline(always)]
                    || {
                        for pixel in pixels {
                            for channel in (0..self.channels).step_by(BLOCK) {
                                let len = BLOCK.min(self.channels - channel);
                                task(pixel, channel, &mut values[..len], &mut spare[..len]);
                            }
                        }
                    },
                );
            },
        );
    }
}

fn pixel_walk<const N: usize>(images: [&Layout; N]) -> Walk<N> {
    let rank = images[0].rank() - 1;
    Walk::new(&images[0].shape[..rank], images.map(|image| &image.strides[..rank]))
}

struct Pooling<T> {
    machine: &'static Machine,
    slide: Slide,
    pixels: Walk<1>,
    op: Pool,
    arithmetic: PhantomData<T>,
}

pub(super) fn pool<T: Real>(machine: &'static Machine, op: Pool) -> Box<dyn Plan> {
    let (slide, pixels) = (Slide::new(&op.x, &op.windows), pixel_walk([&op.out]));
    Box::new(Pooling::<T> { machine, slide, pixels, op, arithmetic: PhantomData })
}

impl<T: Real> Plan for Pooling<T> {
    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let (op, isa) = (&self.op, self.machine.isa);
        let [x, out] = [&op.x, &op.out].map(|operand| Address::of(operand, arguments));
        let whole_window = op.windows.iter().map(|window| window.size as f64).product();
        let (dtype, step) = (op.out.dtype, op.out.strides[op.out.rank() - 1]);
        self.slide.run(
            self.machine,
            #[inline(always)]
            |pixel, channel, values: &mut [T], spare| {
                values.fill(match op.mode {
                    PoolMode::Max => T::LOWEST,
                    PoolMode::Avg => T::ZERO,
                });
                let mut seen = 0;
                self.slide.for_each_tap(
                    x,
                    pixel,
                    channel,
                    #[inline(always)]
                    |_, line| {
                        // SAFETY: see the parent module.
                        let tap = unsafe { line.borrow(isa, spare) };
                        match op.mode {
                            PoolMode::Max => each_with(values, tap, T::larger),
                            PoolMode::Avg => each_with(values, tap, T::add),
                        }
                        seen += 1;
                    },
                );
                if op.mode == PoolMode::Avg {
                    let count =
                        T::from_f64(if op.count_padding { whole_window } else { seen as f64 });
                    each(values, |sum| sum / count);
                }
                let start = out.add(self.pixels.offsets(pixel)[0] + channel * step, dtype);
                // SAFETY: see the parent module.
                unsafe { Line { start, dtype, step }.write(isa, values) };
            },
        );
        Ok(())
    }
}

pub(super) fn is_depthwise(op: &Conv) -> bool {
    op.pass == ConvPass::Forward
        && op.groups > 1
        && op.group_channels() == 1
        && op.group_filters() == 1
}

struct Depthwise<T> {
    machine: &'static Machine,
    slide: Slide,
    /// The offset of each pixel in `out` and in the residual.
    pixels: Walk<2>,
    /// The filters as `[tap][channel]`.
    filters: Left<T>,
    epilogue: Epilogue,
    workspace: Workspace,
}

pub(super) fn depthwise<T: Real>(machine: &'static Machine, op: &Conv) -> Box<dyn Plan> {
    let mut by_tap = op.w.layout.clone();
    by_tap.shape.rotate_left(1);
    by_tap.strides.rotate_left(1);
    let (dense, mut workspace) =
        (Layout::dense(T::DTYPE, by_tap.shape.clone()), Workspace::default());
    Box::new(Depthwise::<T> {
        machine,
        slide: Slide::new(&op.x, &op.windows),
        pixels: pixel_walk([&op.y, op.residual.as_ref().unwrap_or(&op.y)]),
        filters: Left::staged(&mut workspace, op.w.index, &by_tap, &dense, dense.len()),
        epilogue: super::conv::epilogue(op),
        workspace,
    })
}

impl<T: Real> Plan for Depthwise<T> {
    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes
    }

    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let (isa, x) = (self.machine.isa, Address::of(&self.slide.x, arguments));
        let targets = self.epilogue.targets(arguments);
        // SAFETY: see the parent module.
        unsafe {
            let filters = self.filters.prepare(self.machine, arguments);
            self.slide.run(
                self.machine,
                #[inline(always)]
                |pixel, channel, sums: &mut [T], spare| {
                    sums.fill(T::ZERO);
                    self.slide.for_each_tap(
                        x,
                        pixel,
                        channel,
                        #[inline(always)]
                        |tap, line| {
                            let weights =
                                filters.get::<T>().add(tap * self.slide.channels + channel);
                            let weights = std::slice::from_raw_parts(weights, sums.len());
                            for ((sum, &value), &weight) in
                                sums.iter_mut().zip(line.borrow(isa, spare)).zip(weights)
                            {
                                *sum = *sum + value * weight;
                            }
                        },
                    );
                    let [out, residual] = self.pixels.offsets(pixel);
                    self.epilogue.finish(
                        isa,
                        self.epilogue.advance(targets, [out, residual, 0], channel),
                        sums,
                        spare,
                    );
                },
            );
        }
        Ok(())
    }
}
