//! The gradients of a depthwise convolution. Each is summed in the workspace, and then written.

use std::slice;

use stream_executor_sdk::ops::Conv;
use stream_executor_sdk::{Layout, NativeStream, Plan, Result};

use super::{Run, SlidingWindows, add_products, by_tap};
use crate::machine::Machine;
use crate::memory::{Address, Region, Workspace};
use crate::number::{PRODUCT_PERIOD, Real, move_to_totals};
use crate::product::{Left, ProductPlan};
use crate::view::{Transfer, View};

/// The channels of one task.
const CHANNELS: usize = 128;
/// The filters' gradient is summed in up to this many parts of the pixels. The number depends on
/// the shape alone, so that the result does not change with the number of threads.
const MAX_PARTS: usize = 32;
/// The fewest pixels that are worth a part.
const MIN_PART: usize = 256;

/// What both gradients are made of.
struct Gradient<T> {
    machine: &'static Machine,
    op: Conv,
    sliding: SlidingWindows,
    dy: View,
    /// The pixels of `dy` that one task takes.
    part: usize,
    sums: Region<T>,
    /// Writes the first of the sums to the result.
    finish: Transfer,
    workspace: Workspace,
}

impl<T: Real> Gradient<T> {
    /// Zeroes the sums. Then calls `visit(part, run, dy, spare)` for each run of `dy`. The runs of
    /// one part that have the same channels are visited by one thread.
    ///
    /// # Safety
    /// `arguments` are those of a launch.
    #[inline(always)]
    unsafe fn accumulate(
        &self,
        arguments: &[*mut u8],
        visit: impl Fn(usize, Run, &[T], &mut [T]) + Sync,
    ) {
        let Machine { isa, threads, .. } = self.machine;
        // SAFETY: no other thread is at work yet.
        unsafe { self.sums.slice(Address::workspace(arguments), 0) }.fill(T::ZERO);
        let dy = Address::of(&self.op.y, arguments);
        let channels = self.sliding.channels;
        let pixels = self.sliding.rows() * self.sliding.outputs[2];
        let blocks = channels.div_ceil(CHANNELS);
        threads.run(pixels.div_ceil(self.part) * blocks, &|task, _| {
            let part = task / blocks;
            let channel = task % blocks * CHANNELS;
            let len = CHANNELS.min(channels - channel);
            let mut values = [T::ZERO; CHANNELS];
            let mut spare = [T::ZERO; CHANNELS];
            isa.vectorize(
                #[inline(always)]
                || {
                    for pixel in part * self.part..pixels.min((part + 1) * self.part) {
                        // SAFETY: `dy` has these channels of this pixel.
                        unsafe {
                            self.dy.read(*isa, dy, pixel * channels + channel, &mut values[..len])
                        };
                        visit(part, Run { pixel, channel, len }, &values[..len], &mut spare[..len]);
                    }
                },
            );
        });
    }

    /// # Safety
    /// `arguments` are those of a launch.
    unsafe fn write(&self, arguments: &[*mut u8]) {
        let sums = self.sums.address(Address::workspace(arguments), 0);
        // SAFETY: the sums start with the whole result, which lies apart from them.
        unsafe { self.finish.run::<T>(self.machine, sums, Address::of(self.op.out(), arguments)) };
    }
}

/// Each image is one part, since the windows of its pixels overlap.
struct InputGradient<T> {
    gradient: Gradient<T>,
    /// The filters as `[tap][channel]`.
    filters: Left<T>,
}

pub(super) fn input_plan<T: Real>(machine: &'static Machine, op: &Conv) -> Box<dyn ProductPlan> {
    let mut workspace = Workspace::default();
    let dense = Layout::dense(T::DTYPE, op.x.shape.clone());
    let sliding = SlidingWindows::new(&dense, &op.windows);
    let filters = Left::dense_copy(&mut workspace, op.w.index, &by_tap(&op.w));
    let gradient = Gradient::<T> {
        machine,
        op: op.clone(),
        dy: View::new(&op.y),
        part: sliding.outputs.iter().product::<usize>().max(1),
        sliding,
        sums: workspace.shared(dense.len()),
        finish: Transfer { from: View::new(&dense), to: View::new(&op.x) },
        workspace,
    };
    Box::new(InputGradient { gradient, filters })
}

impl<T: Real> Plan for InputGradient<T> {
    fn workspace_bytes(&self) -> usize {
        self.gradient.workspace.bytes
    }

    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let Gradient { machine, sliding, sums, .. } = &self.gradient;
        let sums = sums.address(Address::workspace(arguments), 0);
        // SAFETY: the host passes views that fit the descriptor, and the workspace. The copy has
        // every tap of every channel, and one thread has these channels of this image's sums.
        unsafe {
            let filters = self.filters.prepare(machine, arguments).get::<T>();
            let filters = slice::from_raw_parts(filters, sliding.taps * sliding.channels);
            self.gradient.accumulate(
                arguments,
                #[inline(always)]
                |_, run, dy, _| {
                    sliding.for_each_tap(
                        sums,
                        run,
                        #[inline(always)]
                        |tap| {
                            let sums = slice::from_raw_parts_mut(tap.line.start.get(), run.len);
                            add_products(
                                sums,
                                dy,
                                &filters[tap.index * sliding.channels + run.channel..],
                            );
                        },
                    );
                },
            );
            self.gradient.write(arguments);
        }
        Ok(())
    }
}

/// Each part has sums of its own, as `[tap][channel]`.
struct FilterGradient<T> {
    gradient: Gradient<T>,
    /// A total for each sum, into which that is moved every few pixels.
    totals: Region<f64>,
}

pub(super) fn filter_plan<T: Real>(machine: &'static Machine, op: &Conv) -> Box<dyn ProductPlan> {
    let mut workspace = Workspace::default();
    let by_tap = by_tap(&op.w);
    let dense = Layout::dense(T::DTYPE, by_tap.shape.clone());
    let pixels = op.y.len() / op.groups;
    let part = pixels.div_ceil(MAX_PARTS).max(MIN_PART);
    let sums = dense.len().saturating_mul(pixels.div_ceil(part).max(1));
    let totals = workspace.shared(sums);
    let gradient = Gradient::<T> {
        machine,
        op: op.clone(),
        sliding: SlidingWindows::new(&op.x, &op.windows),
        dy: View::new(&op.y),
        part,
        sums: workspace.shared(sums),
        finish: Transfer { from: View::new(&dense), to: View::new(&by_tap) },
        workspace,
    };
    Box::new(FilterGradient { gradient, totals })
}

impl<T: Real> Plan for FilterGradient<T> {
    fn workspace_bytes(&self) -> usize {
        self.gradient.workspace.bytes
    }

    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let Gradient { machine, op, sliding, sums, .. } = &self.gradient;
        let workspace = Address::workspace(arguments);
        let x = Address::of(&op.x, arguments);
        // SAFETY: the host passes views that fit the descriptor, and the workspace. `for_each_tap`
        // gives only lines inside the image, and one thread has these channels of this part's sums.
        unsafe {
            self.totals.slice(workspace, 0).fill(0.0);
            self.gradient.accumulate(
                arguments,
                #[inline(always)]
                |part, run, dy, spare| {
                    let offset =
                        |tap: usize| (part * sliding.taps + tap) * sliding.channels + run.channel;
                    let sums_of = |tap| {
                        slice::from_raw_parts_mut(
                            sums.address(workspace, 0).get::<T>().add(offset(tap)),
                            run.len,
                        )
                    };
                    sliding.for_each_tap(
                        x,
                        run,
                        #[inline(always)]
                        |tap| {
                            add_products(
                                sums_of(tap.index),
                                tap.line.borrow(machine.isa, spare),
                                dy,
                            )
                        },
                    );
                    if (run.pixel + 1).is_multiple_of(PRODUCT_PERIOD) {
                        let totals = self.totals.address(workspace, 0).get::<f64>();
                        for tap in 0..sliding.taps {
                            move_to_totals(
                                slice::from_raw_parts_mut(totals.add(offset(tap)), run.len),
                                sums_of(tap),
                            );
                        }
                    }
                },
            );
            let sums = sums.slice(workspace, 0);
            let totals = self.totals.slice(workspace, 0);
            move_to_totals(totals, sums);
            let (total, later_parts) = totals.split_at_mut(op.w.len());
            for part in later_parts.chunks_mut(op.w.len()) {
                move_to_totals(total, part);
            }
            for (sum, &total) in sums.iter_mut().zip(&*total) {
                *sum = T::from_f64(total);
            }
            self.gradient.write(arguments);
        }
        Ok(())
    }
}

impl<T: Real> ProductPlan for InputGradient<T> {}

impl<T: Real> ProductPlan for FilterGradient<T> {}
