//! Decides whether a replay's result differs from an eager one by more than the plans explain.

use bytemuck::pod_read_unaligned as read;
use half::{bf16, f16};

use super::results::Sampled;
use crate::executable::variation::{Repeatability, Variation};
use crate::{DType, Layout};

/// The windows of a result, end to end.
pub(super) type Sample = Vec<u8>;

/// An element is off only by more than this many times the largest change between eager runs.
const MIN_ERROR_TO_NOISE: f64 = 16.0;
/// An approximate result is judged in blocks of this many elements, so that a wrong tail shows.
const BLOCK_ELEMENTS: usize = 256;
/// The share of a block that may be off. Noise can push an element over a step, as of `select`.
const MAX_OFF_IN_BLOCK: f64 = 0.01;
/// The share of an arbitrary result that may be off, as when near ties of `argmax` fall otherwise.
const MAX_OFF_IN_ARBITRARY: f64 = 0.125;
/// Eager runs agree on an arbitrary result if no more than this share of it is off.
const MAX_OFF_IN_AGREEMENT: f64 = MAX_OFF_IN_ARBITRARY / MIN_ERROR_TO_NOISE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Right,
    Wrong,
    /// The eager runs differ so much that any replay would pass.
    Unknown,
}

impl Verdict {
    fn wrong_if(is_wrong: bool) -> Self {
        if is_wrong { Self::Wrong } else { Self::Right }
    }
}

/// `repeats` are from further eager runs on the same inputs. They can only excuse a difference.
pub(super) fn judge(
    result: &Sampled<'_>,
    replayed: &Sample,
    eager: &Sample,
    repeats: &[&Sample],
) -> Verdict {
    if replayed == eager {
        return Verdict::Right;
    }
    let dtype = result.view.operand.dtype.real();
    let Some(decode) = decoder(dtype) else { return Verdict::Unknown };
    let mut variation = result.variation;
    if dtype.is_integer() {
        variation.rounding = 0.0;
    }
    let numbers = |sample: &Sample| numbers(result, sample, decode);
    let repeats: Vec<_> = repeats.iter().map(|sample| numbers(sample)).collect();
    judge_numbers(variation, &numbers(replayed), &numbers(eager), &repeats)
}

fn judge_numbers(
    variation: Variation,
    replayed: &[f64],
    eager: &[f64],
    repeats: &[Vec<f64>],
) -> Verdict {
    let largest = largest_finite(eager.iter().copied());
    let floor = variation.tolerance() * largest;
    let eager_runs_agree =
        |limit, share| repeats.iter().all(|run| share_off(run, eager, limit) <= share);
    match variation.repeatability {
        Repeatability::Exact if eager_runs_agree(0.0, 0.0) => {
            Verdict::wrong_if(share_off(replayed, eager, 0.0) > 0.0)
        }
        // A vendor's kernel may vary although its plan does not say so.
        Repeatability::Exact | Repeatability::Approximate => {
            let changes = repeats.iter().flat_map(|run| run.iter().zip(eager).map(|(a, b)| a - b));
            let limit = floor.max(MIN_ERROR_TO_NOISE * largest_finite(changes));
            let has_wrong_block = |run: &[f64]| {
                let mut blocks = run.chunks(BLOCK_ELEMENTS).zip(eager.chunks(BLOCK_ELEMENTS));
                blocks.any(|(run, eager)| share_off(run, eager, limit) > MAX_OFF_IN_BLOCK)
            };
            // A repeat has a wrong block if NaN or infinity comes and goes by itself.
            if limit > largest || repeats.iter().any(|run| has_wrong_block(run)) {
                return Verdict::Unknown;
            }
            Verdict::wrong_if(has_wrong_block(replayed))
        }
        Repeatability::Arbitrary if eager_runs_agree(floor, MAX_OFF_IN_AGREEMENT) => {
            Verdict::wrong_if(share_off(replayed, eager, floor) > MAX_OFF_IN_ARBITRARY)
        }
        Repeatability::Racing if share_off(replayed, eager, floor) == 0.0 => Verdict::Right,
        Repeatability::Arbitrary | Repeatability::Racing => Verdict::Unknown,
    }
}

/// The largest magnitude among the finite values, or 0.
fn largest_finite(values: impl Iterator<Item = f64>) -> f64 {
    values.filter(|value| value.is_finite()).map(f64::abs).fold(0.0, f64::max)
}

/// The share of the elements of `run` that are further than `limit` from those of `eager`.
fn share_off(run: &[f64], eager: &[f64], limit: f64) -> f64 {
    let agree = |a: f64, b: f64| a == b || (a - b).abs() <= limit || (a.is_nan() && b.is_nan());
    let off = run.iter().zip(eager).filter(|&(&a, &b)| !agree(a, b));
    off.count() as f64 / eager.len().max(1) as f64
}

/// The sampled numbers of the view, without what lies in its gaps.
fn numbers(result: &Sampled<'_>, sample: &Sample, decode: Decoder) -> Vec<f64> {
    let layout = result.view.operand.as_real();
    let size = layout.dtype.size();
    let axes = axes_by_stride(&layout);
    let offsets = result.windows.iter().flat_map(|window| window.start / size..window.end / size);
    let elements = offsets.zip(sample.chunks_exact(size));
    elements
        .filter(|&(offset, _)| is_in_view(&axes, offset))
        .map(|(_, bytes)| decode(bytes))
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

/// Reads one element from its bytes.
type Decoder = fn(&[u8]) -> f64;

/// `None` unless `dtype` is a real type that is known here.
fn decoder(dtype: DType) -> Option<Decoder> {
    match dtype {
        DType::F16 => Some(|bytes| read::<f16>(bytes).into()),
        DType::Bf16 => Some(|bytes| read::<bf16>(bytes).into()),
        DType::F32 => Some(|bytes| read::<f32>(bytes).into()),
        DType::F64 => Some(read::<f64>),
        DType::I32 => Some(|bytes| read::<i32>(bytes).into()),
        DType::I64 => Some(|bytes| read::<i64>(bytes) as f64),
        DType::I16 => Some(|bytes| read::<i16>(bytes).into()),
        DType::I8 => Some(|bytes| read::<i8>(bytes).into()),
        DType::U64 => Some(|bytes| read::<u64>(bytes) as f64),
        DType::U32 => Some(|bytes| read::<u32>(bytes).into()),
        DType::U16 => Some(|bytes| read::<u16>(bytes).into()),
        DType::U8 | DType::Bool => Some(|bytes| read::<u8>(bytes).into()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use xxhash_rust::xxh3::xxh3_64;

    use super::Repeatability::{Approximate, Arbitrary, Exact, Racing};
    use super::Verdict::{Right, Unknown, Wrong};
    use super::*;
    use crate::executable::variation::rounding;

    const EAGER: [f64; 3] = [3.0, 4.0, f64::NAN];

    fn in_f32(repeatability: Repeatability) -> Variation {
        Variation { repeatability, rounding: rounding(DType::F32), depth: 0 }
    }

    /// 4,096 ones, of which the last `count` are `value` instead.
    fn with_tail(count: usize, value: f64) -> Vec<f64> {
        [vec![1.0; 4096 - count], vec![value; count]].concat()
    }

    #[test]
    fn a_race_that_always_ends_otherwise_in_the_graph_is_no_fault() {
        let judge = |run: &[f64]| judge_numbers(in_f32(Racing), run, &EAGER, &[EAGER.to_vec()]);
        assert_eq!(judge(&[3.0, 4.000001, f64::NAN]), Right);
        assert_eq!(judge(&[7.0, 8.0, 9.0]), Unknown);
    }

    #[test]
    fn every_type_can_be_compared() {
        assert!(DType::ALL.iter().all(|dtype| decoder(dtype.real()).is_some()));
    }

    #[test]
    fn an_exact_result_may_differ_only_in_the_bits_of_a_nan() {
        let judge = |run: &[f64]| judge_numbers(in_f32(Exact), run, &EAGER, &[EAGER.to_vec()]);
        assert_eq!(judge(&[3.0, 4.0, -f64::NAN]), Right);
        assert_eq!(judge(&[3.0, 4.000001, f64::NAN]), Wrong);
        assert_eq!(judge(&[3.0, 4.0, 0.0]), Wrong);
    }

    #[test]
    fn an_approximate_result_has_the_tolerance_of_its_type_up_to_its_tail() {
        let eager = with_tail(0, 1.0);
        let judge = |run: Vec<f64>| judge_numbers(in_f32(Approximate), &run, &eager, &[]);
        assert_eq!(judge(with_tail(4096, 1.00001)), Right);
        assert_eq!(judge(with_tail(1, 0.0)), Right);
        assert_eq!(judge(with_tail(3, 1.001)), Wrong);
        assert_eq!(judge(with_tail(3, f64::NAN)), Wrong);
    }

    #[test]
    fn what_varies_between_eager_runs_is_no_fault_of_the_graph() {
        let judge = |replayed: f64, repeat: f64| {
            let repeats = [EAGER.to_vec(), vec![3.0, repeat, f64::NAN]];
            judge_numbers(in_f32(Exact), &[3.0, replayed, f64::NAN], &EAGER, &repeats)
        };
        assert_eq!(judge(4.1, 4.01), Right);
        assert_eq!(judge(5.0, 4.01), Wrong);
        assert_eq!(judge(5.0, 4.5), Unknown);
        assert_eq!(judge(f64::NAN, f64::NAN), Unknown);
    }

    #[test]
    fn an_arbitrary_result_is_compared_if_the_eager_runs_agree() {
        let eager = with_tail(0, 1.0);
        let judge = |off_in_replay, off_in_repeat| {
            let repeats = [with_tail(off_in_repeat, 7.0)];
            judge_numbers(in_f32(Arbitrary), &with_tail(off_in_replay, 7.0), &eager, &repeats)
        };
        assert_eq!(judge(100, 0), Right);
        assert_eq!(judge(1000, 4), Wrong);
        assert_eq!(judge(1000, 500), Unknown);
    }

    const LAYERS: usize = 100;

    /// A residual network whose sums are added four terms at a time in 16 bits, as atomics would.
    fn deep_model(round: fn(f64) -> f64, is_reversed: bool) -> Vec<f64> {
        const WIDTH: usize = 64;
        let random = |seed: usize| xxh3_64(&seed.to_le_bytes()) as i64 as f64 / i64::MAX as f64;
        let mut x: Vec<_> = (0..WIDTH).map(random).collect();
        for layer in 1..=LAYERS {
            let output = |row: usize| {
                let weight = |column| random((layer * WIDTH + row) * WIDTH + column) / 16.0;
                let term = |column: usize| weight(column) * x[column].max(0.0);
                let mut terms: Vec<_> = (0..WIDTH).map(term).collect();
                if is_reversed {
                    terms.reverse();
                }
                let parts = terms.chunks(4).map(|part| part.iter().sum::<f64>());
                round(x[row] + parts.fold(0.0, |sum, part| round(sum + part)))
            };
            x = (0..WIDTH).map(output).collect();
        }
        x
    }

    #[test]
    fn a_deep_16_bit_model_may_add_in_another_order_than_every_eager_run() {
        let assert_passes = |dtype, round| {
            let eager = deep_model(round, false);
            let replayed = deep_model(round, true);
            assert_ne!(replayed, eager);
            let variation =
                Variation { repeatability: Approximate, rounding: rounding(dtype), depth: LAYERS };
            assert_eq!(judge_numbers(variation, &replayed, &eager, &[]), Right);
            assert_eq!(judge_numbers(variation, &vec![0.0; eager.len()], &eager, &[]), Wrong);
        };
        assert_passes(DType::F16, |value| f16::from_f64(value).into());
        assert_passes(DType::Bf16, |value| bf16::from_f64(value).into());
    }

    #[test]
    fn the_gaps_of_a_view_are_left_out() {
        let axes = axes_by_stride(&Layout::strided(DType::F32, [2, 1, 2], [2, 0, 5]));
        let offsets: Vec<_> = (0..12).filter(|&offset| is_in_view(&axes, offset)).collect();
        assert_eq!(offsets, [0, 2, 5, 7]);
    }
}
