//! `pool`.

use std::marker::PhantomData;

use stream_executor_sdk::ops::{Pool, PoolMode};
use stream_executor_sdk::{NativeStream, Operand, Plan, Result};

use super::{Run, SlidingWindows, Tap, pixel_walk};
use crate::machine::Machine;
use crate::memory::Address;
use crate::number::{PlainTotals, Real, each, each_with};
use crate::view::{BLOCK, Line, Walk};

struct Pooling<T> {
    machine: &'static Machine,
    sliding: SlidingWindows,
    /// The offset of each pixel in `out` and in the indices.
    pixels: Walk<2>,
    op: Pool,
    arithmetic: PhantomData<T>,
}

pub(in crate::ops) fn plan<T: Real>(machine: &'static Machine, op: Pool) -> Box<dyn Plan> {
    let mut sliding = SlidingWindows::new(&op.x, &op.windows);
    if op.indices.is_none() {
        sliding = sliding.with_longest_runs();
    }
    let pixels = pixel_walk([&op.out, op.indices.as_ref().unwrap_or(&op.out)]);
    Box::new(Pooling::<T> { machine, sliding, pixels, op, arithmetic: PhantomData })
}

impl<T: Real> Pooling<T> {
    /// Where the results of `run` go in an operand whose pixel is `offset` elements from `base`.
    #[inline(always)]
    fn results(&self, operand: &Operand, base: Address, offset: usize, run: Run) -> Line {
        let dtype = operand.dtype;
        let start = base.add(offset + run.channel * operand.strides[operand.rank() - 1], dtype);
        Line { start, dtype, step: self.sliding.step_in(operand) }
    }

    /// Writes where the first maximum of each window is, or -1 if the window is all padding.
    ///
    /// # Safety
    /// The image lies at `x`, and `indices` at `base`.
    unsafe fn find_maxima(&self, x: Address, indices: &Operand, base: Address) {
        let isa = self.machine.isa;
        let sliding = &self.sliding;
        sliding.for_each_run(self.machine, |run, best: &mut [T], spare, _| {
            let mut found = [-1i64; BLOCK];
            let found = &mut found[..run.len];
            sliding.for_each_tap(x, run, |tap| {
                let position = sliding.input_position(run.pixel, tap.index) as i64;
                // SAFETY: `for_each_tap` gives only lines inside the image.
                let values = unsafe { tap.line.borrow(isa, spare) };
                for ((best, found), &value) in best.iter_mut().zip(&mut *found).zip(values) {
                    if *found < 0 || value > *best || (value.is_unordered() && !best.is_unordered())
                    {
                        *best = value;
                        *found = position;
                    }
                }
            });
            let line = self.results(indices, base, self.pixels.offsets(run.pixel)[1], run);
            // SAFETY: only this task has this run.
            unsafe { line.write(isa, found) };
        });
    }

    /// Divides each sum of `run` by the number of its window's taps that count.
    #[inline(always)]
    fn average(&self, run: Run, sums: &mut [T]) {
        let sliding = &self.sliding;
        let windows = &sliding.windows;
        if self.op.count_padding || windows.iter().all(|window| window.before + window.after == 0) {
            let count = T::from_f64(windows.iter().map(|window| window.size as f64).product());
            return each(sums, |sum| sum / count);
        }
        let width = sliding.outputs[2];
        let [planes, rows] = sliding.tap_rows(run.pixel / width).taps.map(|taps| taps.len());
        let in_pixel = if sliding.runs_along_rows { 1 } else { run.len };
        for (column, sums) in (run.pixel % width..).zip(sums.chunks_mut(in_pixel)) {
            let count = planes * rows * super::taps_inside(&windows[2], column).len();
            each(sums, |sum| sum / T::from_u64(count as u64));
        }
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
        self.sliding.for_each_run(
            self.machine,
            #[inline(always)]
            |run, values: &mut [T], spare, totals| {
                let summed_taps = if op.mode == PoolMode::Avg { self.sliding.taps } else { 0 };
                let mut totals =
                    PlainTotals::new(&mut totals[..PlainTotals::len_for(summed_taps, run.len)]);
                values.fill(match op.mode {
                    PoolMode::Max => T::LOWEST,
                    PoolMode::Avg => T::ZERO,
                });
                self.sliding.for_each_tap(
                    x,
                    run,
                    #[inline(always)]
                    |Tap { part, line, .. }| {
                        // SAFETY: `for_each_tap` gives only lines inside the image, which the host
                        // passed.
                        let inputs = unsafe { line.borrow(isa, &mut spare[..part.len()]) };
                        match op.mode {
                            PoolMode::Max => each_with(&mut values[part], inputs, T::larger),
                            PoolMode::Avg => each_with(&mut values[part], inputs, T::add),
                        }
                        totals.count_step(values);
                    },
                );
                if op.mode == PoolMode::Avg {
                    totals.add_to(values);
                    self.average(run, values);
                }
                let line = self.results(&op.out, out, self.pixels.offsets(run.pixel)[0], run);
                // SAFETY: the host passed `out`, and only this task has this run.
                unsafe { line.write(isa, values) };
            },
        );
        Ok(())
    }
}
