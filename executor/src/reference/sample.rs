//! `resize` and `grid_sample`.

use stream_executor_sdk::ops::{GridSample, Interpolation, Outside, Resize};

use super::{Operands, total};

/// An element along one axis, which may lie outside the tensor, and its weight.
#[derive(Clone, Copy)]
struct Tap {
    index: i64,
    weight: f64,
}

/// The taps that have a weight at `position`, for a filter that is `stretch` times as wide.
fn taps(mode: Interpolation, position: f64, stretch: f64, cubic_a: f64) -> Vec<Tap> {
    let weight = |distance: f64| match mode {
        Interpolation::Nearest => 1.0,
        Interpolation::Linear => 1.0 - distance,
        Interpolation::Cubic if distance <= 1.0 => {
            (cubic_a + 2.0) * distance.powi(3) - (cubic_a + 3.0) * distance.powi(2) + 1.0
        }
        Interpolation::Cubic => cubic_a * (distance - 1.0) * (distance - 2.0).powi(2),
    };
    let radius = mode.radius() * stretch;
    let indices = (position - radius).floor() as i64 + 1..=(position + radius).floor() as i64;
    let tap = |index| Tap { index, weight: weight((index as f64 - position).abs() / stretch) };
    indices.map(tap).filter(|tap| tap.weight != 0.0).collect()
}

pub(super) fn resize(operands: &mut Operands<'_>, op: &Resize) {
    let x = operands.reals(&op.x);
    let inputs = op.x.shape[op.axis];
    let outputs = op.out.shape[op.axis];
    let inner: usize = op.x.shape[op.axis + 1..].iter().product();
    let out = (0..op.out.len()).map(|at| {
        let position = ((at / inner % outputs) as f64).mul_add(op.step, op.start);
        let mut taps = taps(op.mode, position, op.stretch, op.cubic_a);
        taps.retain(|tap| !op.exclude_outside || (0..inputs as i64).contains(&tap.index));
        let weights = total(taps.iter().map(|tap| tap.weight));
        total(taps.iter().map(|tap| {
            let index = tap.index.clamp(0, inputs as i64 - 1) as usize;
            tap.weight / weights * x[(at / inner / outputs * inputs + index) * inner + at % inner]
        }))
    });
    operands.store_reals(&op.out, out);
}

/// The taps inside an axis of `size` pixels, for a coordinate of the grid.
fn grid_taps(op: &GridSample, coordinate: f64, size: usize) -> Vec<Tap> {
    let last = size as i64 - 1;
    let position = if op.align_corners {
        (coordinate + 1.0) / 2.0 * last as f64
    } else {
        ((coordinate + 1.0) * size as f64 - 1.0) / 2.0
    };
    let limit = GridSample::MAX_POSITION;
    let mut position = if position.is_nan() { -limit } else { position.clamp(-limit, limit) };
    if op.mode == Interpolation::Nearest {
        position = position.round_ties_even();
    }
    let inside = |Tap { index, weight }| {
        let index = match op.outside {
            Outside::Zeros => Some(index).filter(|index| (0..=last).contains(index))?,
            Outside::Border => index.clamp(0, last),
            Outside::Reflection => {
                // A mirror at the outer edge of a pixel repeats that pixel.
                let repeated = i64::from(!op.align_corners);
                let period = (2 * (last + repeated)).max(1);
                let index = index.rem_euclid(period);
                if index > last { period - repeated - index } else { index }
            }
        };
        Some(Tap { index, weight })
    };
    taps(op.mode, position, 1.0, GridSample::CUBIC_A).into_iter().filter_map(inside).collect()
}

pub(super) fn grid_sample(operands: &mut Operands<'_>, op: &GridSample) {
    let x = operands.reals(&op.x);
    let grid = operands.reals(&op.grid);
    let rank = op.x.rank() - 2;
    let channels = op.x.shape[rank + 1];
    let points: usize = op.out.shape[1..=rank].iter().product();
    let mut out = Vec::new();
    for (number, point) in grid.chunks(rank).enumerate().filter(|_| channels > 0) {
        // The index of these taps is the row-major position of a pixel.
        let mut pixels = vec![Tap { index: (number / points) as i64, weight: 1.0 }];
        for (&coordinate, &size) in point.iter().rev().zip(&op.x.shape[1..]) {
            let along_axis = grid_taps(op, coordinate, size);
            let extend = |outer: Tap| {
                along_axis.iter().map(move |tap| Tap {
                    index: outer.index * size as i64 + tap.index,
                    weight: outer.weight * tap.weight,
                })
            };
            pixels = pixels.into_iter().flat_map(extend).collect();
        }
        for channel in 0..channels {
            let term = |pixel: &Tap| pixel.weight * x[pixel.index as usize * channels + channel];
            out.push(total(pixels.iter().map(term)));
        }
    }
    operands.store_reals(&op.out, out);
}
