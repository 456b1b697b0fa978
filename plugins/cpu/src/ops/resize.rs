//! `resize`, with the taps of each result worked out when it is planned.

use stream_executor_sdk::ops::{Interpolation, Resize};
use stream_executor_sdk::{Error, Layout, NativeStream, Plan, Result};

use crate::machine::Machine;
use crate::memory::Address;
use crate::number::{PlainTotals, Real, each_with};
use crate::view::{BLOCK, Line, Walk};

/// An element that a result is made from.
#[derive(Clone, Copy, Default)]
pub(super) struct Tap<T> {
    /// Its offset along the axis that is sampled.
    pub offset: usize,
    pub weight: T,
}

/// The weight of an element that is `distance` away from the position that is sampled.
pub(super) fn weight(mode: Interpolation, distance: f64, cubic_a: f64) -> f64 {
    match mode {
        Interpolation::Nearest => 1.0,
        _ if distance >= mode.radius() => 0.0,
        Interpolation::Linear => 1.0 - distance,
        Interpolation::Cubic if distance <= 1.0 => {
            ((cubic_a + 2.0) * distance - (cubic_a + 3.0)) * distance * distance + 1.0
        }
        Interpolation::Cubic => cubic_a * (distance - 1.0) * (distance - 2.0) * (distance - 2.0),
    }
}

struct ResizePlan<T> {
    machine: &'static Machine,
    op: Resize,
    /// The offsets of each result in `out` and in `x`, apart from its taps, and its position along
    /// the axis.
    walk: Walk<3>,
    /// [`Resize::taps`] for each position along the axis. Those with a weight of 0 are not read.
    taps: Vec<Tap<T>>,
}

pub(super) fn plan<T: Real>(machine: &'static Machine, op: Resize) -> Result<Box<dyn Plan>> {
    let last = op.x.shape[op.axis] as i64 - 1;
    let mut taps = Vec::new();
    let count = op.out.shape[op.axis].saturating_mul(op.taps());
    taps.try_reserve_exact(count).map_err(|_| {
        Error::OutOfMemory(format!("the host has no room for {count} taps; lower `stretch`"))
    })?;
    for result in 0..op.out.shape[op.axis] {
        let position = (result as f64).mul_add(op.step, op.start);
        let first = (position - op.radius()).floor() as i64 + 1;
        let weight_of = |index: i64| {
            let is_left_out = op.exclude_outside && !(0..=last).contains(&index);
            let distance = (index as f64 - position).abs() / op.stretch;
            if is_left_out { 0.0 } else { weight(op.mode, distance, op.cubic_a) }
        };
        let indices = first..first + op.taps() as i64;
        let total: f64 = indices.clone().map(weight_of).sum();
        taps.extend(indices.map(|index| Tap {
            offset: index.clamp(0, last) as usize * op.x.strides[op.axis],
            weight: T::from_f64(if total == 0.0 { 0.0 } else { weight_of(index) / total }),
        }));
    }

    let mut in_x = Layout { shape: op.out.shape.clone(), ..op.x.layout.clone() };
    in_x.strides[op.axis] = 0;
    let mut along_axis = Layout { strides: vec![0; op.x.rank()], ..in_x.clone() };
    along_axis.strides[op.axis] = 1;
    let order = op.out.axes_by_stride();
    let [out, in_x, along_axis] =
        [&op.out.layout, &in_x, &along_axis].map(|view| view.with_axes(order.iter().copied()));
    let walk = Walk::new(&out.shape, [&out.strides, &in_x.strides, &along_axis.strides]);
    Ok(Box::new(ResizePlan { machine, op, walk, taps }))
}

impl<T: Real> ResizePlan<T> {
    /// Computes neighbouring results at one position along the axis. `x` is their line in the
    /// first slice along it.
    ///
    /// # Safety
    /// The line of each tap has as many elements as `results`.
    #[inline(always)]
    unsafe fn sample(
        &self,
        x: Line,
        position: usize,
        results: &mut [T],
        spare: &mut [T],
        totals: &mut [f64],
    ) {
        let count = self.taps.len() / self.op.out.shape[self.op.axis];
        results.fill(T::ZERO);
        let mut totals =
            PlainTotals::new(&mut totals[..PlainTotals::len_for(count, results.len())]);
        for tap in self.taps[position * count..][..count].iter().filter(|it| it.weight != T::ZERO) {
            let line = Line { start: x.start.add(tap.offset, x.dtype), ..x };
            // SAFETY: the tap's offset is that of a slice of `x`.
            let values = unsafe { line.borrow(self.machine.isa, &mut spare[..results.len()]) };
            each_with(results, values, |sum, value| sum + tap.weight * value);
            totals.count_step(results);
        }
        totals.add_to(results);
    }
}

impl<T: Real> Plan for ResizePlan<T> {
    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let Machine { isa, threads, .. } = self.machine;
        let dtype = self.op.x.dtype;
        let [x, out] = [&self.op.x, &self.op.out].map(|operand| Address::of(operand, arguments));
        let (_, [out_step, x_step, axis_step]) = self.walk.inner();
        threads.split(self.walk.len, self.op.taps(), &|part, _| {
            let mut results = [T::ZERO; BLOCK];
            let mut spare = [T::ZERO; BLOCK];
            let mut totals = [0.0; BLOCK];
            self.walk.for_each_run(part, |[in_out, in_x, position], len| {
                // Where the innermost loop is the axis itself, each result has taps of its own.
                let step = if axis_step == 0 { x_step } else { 1 };
                let x = Line { start: x.add(in_x, dtype), dtype, step };
                let out = Line { start: out.add(in_out, dtype), dtype, step: out_step };
                // SAFETY: the host passes views that fit the descriptor, and each task has its own
                // results.
                isa.vectorize(
                    #[inline(always)]
                    || unsafe {
                        for first in (0..len).step_by(BLOCK) {
                            let results = &mut results[..BLOCK.min(len - first)];
                            if axis_step == 0 {
                                self.sample(
                                    x.skip(first),
                                    position,
                                    results,
                                    &mut spare,
                                    &mut totals,
                                );
                            } else {
                                for (i, result) in results.chunks_mut(1).enumerate() {
                                    self.sample(
                                        x,
                                        position + first + i,
                                        result,
                                        &mut spare,
                                        &mut totals,
                                    );
                                }
                            }
                            out.skip(first).write(*isa, results);
                        }
                    },
                );
            });
        });
        Ok(())
    }
}
