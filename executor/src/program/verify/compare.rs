//! Decides whether a replay's result differs from an eager one by more than the plans explain.

use bytemuck::pod_read_unaligned as read;
use half::{bf16, f16};

use super::Repeatability;
use super::results::Sampled;
use crate::{DType, Layout};

/// The windows of a result, end to end.
pub(super) type Sample = Vec<u8>;

/// A result that varies by itself is wrong only if it is off by this share of its norm...
const MIN_RELATIVE_ERROR: f64 = 0.1;
/// ...and by this many times the distance between two eager runs.
const MIN_ERROR_TO_NOISE: f64 = 16.0;

/// `repeats` are from further eager runs on the same inputs.
pub(super) fn is_wrong(
    result: &Sampled<'_>,
    replayed: &Sample,
    eager: &Sample,
    repeats: &[&Sample],
) -> bool {
    if replayed == eager {
        return false;
    }
    let repeats: Vec<_> = repeats.iter().map(|sample| numbers(result, sample)).collect();
    differs(result.repeatability, &numbers(result, replayed), &numbers(result, eager), &repeats)
}

fn differs(
    repeatability: Repeatability,
    replayed: &[f64],
    eager: &[f64],
    repeats: &[Vec<f64>],
) -> bool {
    let equals_eager =
        |run: &[f64]| run.iter().zip(eager).all(|(a, b)| a == b || (a.is_nan() && b.is_nan()));
    // A vendor's kernel may vary although its plan does not say so.
    if repeatability == Repeatability::Exact && repeats.iter().all(|run| equals_eager(run)) {
        return !equals_eager(replayed);
    }
    let norm = distance(&vec![0.0; eager.len()], eager);
    let noise = repeats.iter().map(|run| distance(run, eager)).fold(0.0, f64::max);
    distance(replayed, eager) > (MIN_RELATIVE_ERROR * norm).max(MIN_ERROR_TO_NOISE * noise)
}

/// The Euclidean distance over the finite elements of `eager`. In `run`, the others count as 0.
fn distance(run: &[f64], eager: &[f64]) -> f64 {
    let finite = |value: f64| if value.is_finite() { value } else { 0.0 };
    let pairs = run.iter().zip(eager).filter(|(_, eager)| eager.is_finite());
    pairs.map(|(&run, eager)| (finite(run) - eager).powi(2)).sum::<f64>().sqrt()
}

/// The sampled numbers of the view, without what lies in its gaps.
fn numbers(result: &Sampled<'_>, sample: &Sample) -> Vec<f64> {
    let layout = result.view.operand.as_real();
    let size = layout.dtype.size();
    let axes = axes_by_stride(&layout);
    let offsets = result.windows.iter().flat_map(|window| window.start / size..window.end / size);
    let elements = offsets.zip(sample.chunks_exact(size));
    elements
        .filter(|&(offset, _)| is_in_view(&axes, offset))
        .map(|(_, bytes)| number(layout.dtype, bytes))
        .collect()
}

/// The size and stride of each axis that is longer than 1, the largest stride first.
fn axes_by_stride(layout: &Layout) -> Vec<(usize, usize)> {
    let mut axes: Vec<_> = layout.axes().filter(|&(size, _)| size > 1).collect();
    axes.sort_unstable_by_key(|&(_, stride)| std::cmp::Reverse(stride));
    axes
}

/// Each axis of a written view steps past all those of smaller stride, so division finds its index.
fn is_in_view(axes: &[(usize, usize)], mut offset: usize) -> bool {
    for &(size, stride) in axes {
        if offset / stride >= size {
            return false;
        }
        offset %= stride;
    }
    offset == 0
}

/// `dtype` is real.
fn number(dtype: DType, bytes: &[u8]) -> f64 {
    match dtype {
        DType::F16 => read::<f16>(bytes).into(),
        DType::Bf16 => read::<bf16>(bytes).into(),
        DType::F32 => read::<f32>(bytes).into(),
        DType::F64 => read(bytes),
        DType::I32 => read::<i32>(bytes).into(),
        DType::I64 => read::<i64>(bytes) as f64,
        _ => bytes[0].into(),
    }
}

#[cfg(test)]
mod tests {
    use super::Repeatability::{Approximate, Exact};
    use super::*;

    const EAGER: [f64; 3] = [3.0, 4.0, f64::NAN];

    #[test]
    fn an_exact_result_may_differ_only_in_the_bits_of_a_nan() {
        let repeats = [EAGER.to_vec()];
        assert!(!differs(Exact, &[3.0, 4.0, -f64::NAN], &EAGER, &repeats));
        assert!(differs(Exact, &[3.0, 4.000001, f64::NAN], &EAGER, &repeats));
        assert!(differs(Exact, &[3.0, 4.0, 0.0], &EAGER, &repeats));
    }

    #[test]
    fn a_result_that_may_vary_is_wrong_only_if_it_is_far_off() {
        let repeats = [EAGER.to_vec()];
        assert!(!differs(Approximate, &[3.0, 4.1, 0.0], &EAGER, &repeats));
        assert!(differs(Approximate, &[3.0, 5.0, f64::NAN], &EAGER, &repeats));
        assert!(differs(Approximate, &[f64::NAN; 3], &EAGER, &repeats));
    }

    #[test]
    fn what_varies_between_eager_runs_is_no_fault_of_the_graph() {
        let repeats = [EAGER.to_vec(), vec![3.0, 4.5, f64::NAN]];
        assert!(!differs(Exact, &[3.0, 5.0, f64::NAN], &EAGER, &repeats));
        assert!(differs(Exact, &[3.0, 50.0, f64::NAN], &EAGER, &repeats));
    }

    #[test]
    fn the_gaps_of_a_view_are_left_out() {
        let axes = axes_by_stride(&Layout::strided(DType::F32, [2, 1, 2], [2, 0, 5]));
        let offsets: Vec<_> = (0..12).filter(|&offset| is_in_view(&axes, offset)).collect();
        assert_eq!(offsets, [0, 2, 5, 7]);
    }
}
