//! `grid_sample`, which vectorizes along the channels.

use std::marker::PhantomData;

use stream_executor_sdk::ops::{GridSample, Interpolation, Outside};
use stream_executor_sdk::{NativeStream, Plan, Result};

use super::resize::{Tap, weight};
use crate::machine::Machine;
use crate::memory::Address;
use crate::number::{Real, each_with};
use crate::view::{BLOCK, Line, View};

/// The taps along one axis. Those with a weight of 0 are not read.
type Taps = [Tap<f64>; 4];

struct GridSamplePlan<T> {
    machine: &'static Machine,
    op: GridSample,
    grid: View,
    out: View,
    arithmetic: PhantomData<T>,
}

pub(super) fn plan<T: Real>(machine: &'static Machine, op: GridSample) -> Box<dyn Plan> {
    let grid = View::new(&op.grid);
    let out = View::new(&op.out);
    Box::new(GridSamplePlan::<T> { machine, op, grid, out, arithmetic: PhantomData })
}

impl<T: Real> GridSamplePlan<T> {
    /// The pixel that stands for `index` along an axis of `size`, unless a zero does.
    fn pixel(&self, index: i64, size: i64) -> Option<i64> {
        match self.op.outside {
            Outside::Zeros => (0..size).contains(&index).then_some(index),
            Outside::Border => Some(index.clamp(0, size - 1)),
            Outside::Reflection if self.op.align_corners => {
                let last = size - 1;
                Some(last - (index.rem_euclid((2 * last).max(1)) - last).abs())
            }
            Outside::Reflection => {
                let index = index.rem_euclid(2 * size);
                Some(index.min(2 * size - 1 - index))
            }
        }
    }

    fn taps(&self, axis: usize, coordinate: f64) -> Taps {
        let op = &self.op;
        let size = op.x.shape[axis] as f64;
        let share = (coordinate + 1.0) / 2.0;
        let position = if op.align_corners { share * (size - 1.0) } else { share * size - 0.5 };
        // `f64::max` passes over a NaN.
        let position = position.max(-GridSample::MAX_POSITION);
        let mut position = position.min(GridSample::MAX_POSITION);
        if op.mode == Interpolation::Nearest {
            position = position.round_ties_even();
        }
        let first = (position - op.mode.radius()).floor() as i64 + 1;
        let mut taps = Taps::default();
        for (tap, index) in taps.iter_mut().zip(first..).take((2.0 * op.mode.radius()) as usize) {
            if let Some(pixel) = self.pixel(index, size as i64) {
                tap.offset = pixel as usize * op.x.strides[axis];
                tap.weight = weight(op.mode, (index as f64 - position).abs(), GridSample::CUBIC_A);
            }
        }
        taps
    }
}

impl<T: Real> Plan for GridSamplePlan<T> {
    unsafe fn execute(&self, _: NativeStream, arguments: &[*mut u8]) -> Result<()> {
        let Machine { isa, threads, .. } = self.machine;
        let op = &self.op;
        let [x, grid, out] = [&op.x, &op.grid, &op.out].map(|it| Address::of(it, arguments));
        let rank = op.x.rank() - 2;
        let channels = op.x.shape[rank + 1];
        let points = op.out.len() / channels;
        let dtype = op.x.dtype;
        let used = |taps: Taps| taps.into_iter().filter(|tap| tap.weight != 0.0);

        // SAFETY: the host passes views that fit the descriptor, each tap is a pixel of the image,
        // and each task has its own points.
        threads.split(points, 64 + 4 * channels, &|part, _| unsafe {
            let mut results = [T::ZERO; BLOCK];
            let mut spare = [T::ZERO; BLOCK];
            for point in part {
                let mut coordinates = [0.0; 3];
                self.grid.read(*isa, grid, point * rank, &mut coordinates[..rank]);
                // An axis that the image lacks has one tap.
                let mut taps = [Taps::default(); 3];
                for (number, taps) in taps.iter_mut().enumerate() {
                    if number < rank {
                        *taps = self.taps(rank - number, coordinates[number]);
                    } else {
                        taps[0].weight = 1.0;
                    }
                }
                let image = point / (points / op.x.shape[0]) * op.x.strides[0];

                for first in (0..channels).step_by(BLOCK) {
                    let results = &mut results[..BLOCK.min(channels - first)];
                    results.fill(T::ZERO);
                    for outer in used(taps[2]) {
                        for middle in used(taps[1]) {
                            for inner in used(taps[0]) {
                                let start = image + outer.offset + middle.offset + inner.offset;
                                let step = op.x.strides[rank + 1];
                                let line = Line { start: x.add(start, dtype), dtype, step };
                                let values =
                                    line.skip(first).borrow(*isa, &mut spare[..results.len()]);
                                let weight =
                                    T::from_f64(outer.weight * middle.weight * inner.weight);
                                each_with(results, values, |sum, value| sum + weight * value);
                            }
                        }
                    }
                    self.out.write(*isa, out, point * channels + first, results);
                }
            }
        });
        Ok(())
    }
}
