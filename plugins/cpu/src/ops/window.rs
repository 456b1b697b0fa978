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
struct SlidingWindows {
    x: Operand,
    windows: [Window; 3],
    /// The image's stride along each window's axis.
    strides: [usize; 3],
    outputs: [usize; 3],
    channels: usize,
    taps: usize,
}

impl SlidingWindows {
    fn new(x: &Operand, windows: &[Window]) -> Self {
        let added = 3 - windows.len();
        let mut all_windows = [Window::UNIT; 3];
        all_windows[added..].copy_from_slice(windows);
        let mut strides = [0; 3];
        strides[added..].copy_from_slice(&x.strides[1..=windows.len()]);
        let taps = windows.iter().fold(1, |taps: usize, window| taps.saturating_mul(window.size));
        Self {
            x: x.clone(),
            windows: all_windows,
            strides,
            outputs: all_windows.map(|window| window.output()),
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
        let [depth, height, width] = self.outputs;
        let step = self.x.strides[self.x.rank() - 1];
        let at = [pixel / width / height % depth, pixel / width % height, pixel % width];
        let base = pixel / width / height / depth * self.x.strides[0] + channel * step;
        let taps = |axis: usize| {
            let window = self.windows[axis];
            let stride = self.strides[axis];
            let start = at[axis] * window.stride;
            // The first tap that lies at `edge` of the padded image, or past it.
            let reaching =
                |edge: usize| edge.saturating_sub(start).div_ceil(window.dilation).min(window.size);
            (reaching(window.before)..reaching(window.before + window.input))
                .map(move |tap| (tap, (start + tap * window.dilation - window.before) * stride))
        };
        let [outer, middle, inner] = [taps(0), taps(1), taps(2)];
        for (i, a) in outer {
            for (j, b) in middle.clone() {
                for (k, c) in inner.clone() {
                    let tap = (i * self.windows[1].size + j) * self.windows[2].size + k;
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

    /// The row-major position in its image of the pixel under a tap of output `pixel`.
    fn input_position(&self, mut pixel: usize, mut tap: usize) -> usize {
        let mut position = 0;
        let mut pitch = 1;
        for (window, outputs) in self.windows.iter().zip(self.outputs).rev() {
            let padded = pixel % outputs * window.stride + tap % window.size * window.dilation;
            position += (padded - window.before) * pitch;
            pitch *= window.input;
            pixel /= outputs;
            tap /= window.size;
        }
        position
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
                let mut values = [T::ZERO; BLOCK];
                let mut spare = [T::ZERO; BLOCK];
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
    sliding: SlidingWindows,
    /// The offset of each pixel in `out` and in the indices.
    pixels: Walk<2>,
    op: Pool,
    arithmetic: PhantomData<T>,
}

pub(super) fn pool<T: Real>(machine: &'static Machine, op: Pool) -> Box<dyn Plan> {
    let sliding = SlidingWindows::new(&op.x, &op.windows);
    let pixels = pixel_walk([&op.out, op.indices.as_ref().unwrap_or(&op.out)]);
    Box::new(Pooling::<T> { machine, sliding, pixels, op, arithmetic: PhantomData })
}

impl<T: Real> Pooling<T> {
    /// Writes where the first maximum of each window is, or -1 if the window is all padding.
    ///
    /// # Safety
    /// The image lies at `x`, and `indices` at `base`.
    unsafe fn find_maxima(&self, x: Address, indices: &Operand, base: Address) {
        let isa = self.machine.isa;
        let sliding = &self.sliding;
        let step = indices.strides[indices.rank() - 1];
        sliding.run(self.machine, |pixel, channel, best: &mut [T], spare| {
            let mut found = [-1i64; BLOCK];
            let found = &mut found[..best.len()];
            sliding.for_each_tap(x, pixel, channel, |tap, line| {
                let position = sliding.input_position(pixel, tap) as i64;
                // SAFETY: `for_each_tap` gives only lines inside the image.
                let values = unsafe { line.borrow(isa, spare) };
                for ((best, found), &value) in best.iter_mut().zip(&mut *found).zip(values) {
                    if *found < 0 || value > *best || (value.is_unordered() && !best.is_unordered())
                    {
                        *best = value;
                        *found = position;
                    }
                }
            });
            let start = base.add(self.pixels.offsets(pixel)[1] + channel * step, indices.dtype);
            // SAFETY: only this task has these channels of this pixel.
            unsafe { Line { start, dtype: indices.dtype, step }.write(isa, found) };
        });
    }
}

impl<T: Real> Plan for Pooling<T> {
    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let op = &self.op;
        let isa = self.machine.isa;
        let [x, out] = [&op.x, &op.out].map(|operand| Address::of(operand, arguments));
        if let Some(indices) = &op.indices {
            // SAFETY: the host passes views that fit the descriptor.
            unsafe { self.find_maxima(x, indices, Address::of(indices, arguments)) };
        }
        let whole_window = op.windows.iter().map(|window| window.size as f64).product();
        let dtype = op.out.dtype;
        let step = op.out.strides[op.out.rank() - 1];
        self.sliding.run(
            self.machine,
            #[inline(always)]
            |pixel, channel, values: &mut [T], spare| {
                values.fill(match op.mode {
                    PoolMode::Max => T::LOWEST,
                    PoolMode::Avg => T::ZERO,
                });
                let mut seen = 0;
                self.sliding.for_each_tap(
                    x,
                    pixel,
                    channel,
                    #[inline(always)]
                    |_, line| {
                        // SAFETY: `for_each_tap` gives only lines inside the image, which the host
                        // passed.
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
                // SAFETY: the host passed `out`, and only this task has these channels of this
                // pixel.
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
    sliding: SlidingWindows,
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
    let dense = Layout::dense(T::DTYPE, by_tap.shape.clone());
    let mut workspace = Workspace::default();
    Box::new(Depthwise::<T> {
        machine,
        sliding: SlidingWindows::new(&op.x, &op.windows),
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
        let isa = self.machine.isa;
        let x = Address::of(&self.sliding.x, arguments);
        let targets = self.epilogue.targets(arguments);
        // SAFETY: the host passes views that fit the descriptor, and the workspace that was asked
        // for. Each task has its own pixels, and the filters' copy has every tap of every channel.
        unsafe {
            let filters = self.filters.prepare(self.machine, arguments);
            self.sliding.run(
                self.machine,
                #[inline(always)]
                |pixel, channel, sums: &mut [T], spare| {
                    sums.fill(T::ZERO);
                    self.sliding.for_each_tap(
                        x,
                        pixel,
                        channel,
                        #[inline(always)]
                        |tap, line| {
                            let weights =
                                filters.get::<T>().add(tap * self.sliding.channels + channel);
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
