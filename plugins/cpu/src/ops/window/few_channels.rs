//! A depthwise convolution of fewer channels than a vector has lanes, such as a FIR filter, or
//! of very large filters.

use std::slice;

use stream_executor_sdk::ops::Conv;
use stream_executor_sdk::{NativeStream, Operand, Plan, Result};

use super::{SlidingWindows, Tap, add_products, by_tap, pixel_walk};
use crate::machine::Machine;
use crate::memory::{Address, Workspace};
use crate::number::{ProductTotals, Real, each_with};
use crate::ops::conv;
use crate::product::{Columns, Epilogue, Left, ProductPlan};
use crate::view::Walk;

struct FewChannels<T> {
    machine: &'static Machine,
    x: Operand,
    sliding: SlidingWindows,
    /// The offset of each pixel in `out` and in the residual.
    pixels: Walk<2>,
    /// The filters as `[tap][channel]`.
    filters: Left<T>,
    /// Finds a channel of a pixel.
    across_channels: Epilogue,
    /// Finishes a run.
    along_runs: Epilogue,
    workspace: Workspace,
}

pub(super) fn plan<T: Real>(machine: &'static Machine, op: &Conv) -> Box<dyn ProductPlan> {
    let sliding = SlidingWindows::new(&op.x, &op.windows).with_longest_runs();
    let mut along_runs = conv::epilogue(op);
    if sliding.runs_along_rows {
        let columns =
            |operand: &Operand| Columns { operand: operand.index, step: sliding.step_in(operand) };
        along_runs.out.step = sliding.step_in(&op.y);
        along_runs.c = op.residual.as_ref().map(columns);
        along_runs.bias = op.bias.as_ref().map(|bias| Columns { operand: bias.index, step: 0 });
    }
    let mut workspace = Workspace::default();
    Box::new(FewChannels::<T> {
        machine,
        x: op.x.clone(),
        sliding,
        pixels: pixel_walk([&op.y, op.residual.as_ref().unwrap_or(&op.y)]),
        filters: Left::dense_copy(&mut workspace, op.w.index, &by_tap(&op.w)),
        across_channels: conv::epilogue(op),
        along_runs,
        workspace,
    })
}

impl<T: Real> Plan for FewChannels<T> {
    fn workspace_bytes(&self) -> usize {
        self.workspace.bytes
    }

    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let isa = self.machine.isa;
        let sliding = &self.sliding;
        let x = Address::of(&self.x, arguments);
        let targets = self.along_runs.targets(arguments);
        // SAFETY: the host passes views that fit the descriptor, and the workspace that was asked
        // for. The copy has every tap of every channel.
        let filters: &[T] = unsafe {
            let copy = self.filters.prepare(self.machine, arguments);
            slice::from_raw_parts(copy.get(), sliding.taps * sliding.channels)
        };
        sliding.for_each_run(
            self.machine,
            #[inline(always)]
            |run, sums: &mut [T], spare, totals| {
                let mut totals = ProductTotals::new(
                    &mut totals[..ProductTotals::len_for(sliding.taps, run.len)],
                );
                sums.fill(T::ZERO);
                sliding.for_each_tap(
                    x,
                    run,
                    #[inline(always)]
                    |Tap { index, part, line }| {
                        // SAFETY: `for_each_tap` gives only lines inside the image.
                        let inputs = unsafe { line.borrow(isa, &mut spare[..part.len()]) };
                        let weights = &filters[index * sliding.channels + run.channel..];
                        if sliding.runs_along_rows {
                            let weight = weights[0];
                            each_with(&mut sums[part], inputs, |sum, input| sum + input * weight);
                        } else {
                            add_products(sums, inputs, weights);
                        }
                        totals.count_step(sums);
                    },
                );
                totals.add_to(sums);
                let [out, residual] = self.pixels.offsets(run.pixel);
                let targets =
                    self.across_channels.advance(targets, [out, residual, 0], run.channel);
                // SAFETY: only this task has this run.
                unsafe { self.along_runs.finish(isa, targets, sums, spare) };
            },
        );
        Ok(())
    }
}

impl<T: Real> ProductPlan for FewChannels<T> {}
