//! The kernels that turn a panel's numbers into `f32`, for a left matrix that is not rounded.

#![allow(
    clippy::needless_range_loop,
    reason = "constant indices are what keeps the sums in registers"
)]

use std::ops::Range;

use super::tile::load_word;
use super::{Integers, ScaledPanel};
use crate::product::Vector;

pub(super) type UnpackKernel = unsafe fn(*const u32, ScaledPanel, Range<usize>, *mut f32);
pub(super) type RowKernel = unsafe fn(&[f32], *const u32, ScaledPanel, Range<usize>, *mut f32);

/// The number at `place` in each word, less its zero point.
///
/// # Safety
/// The processor has `I`.
#[inline(always)]
unsafe fn centred<I: Integers, const BITS: usize>(
    words: I,
    place: usize,
    zero_point: I::Floats,
) -> I::Floats {
    // SAFETY: the processor has `I`, and so its floats.
    unsafe { words.field(place * BITS, (1 << BITS) - 1).to_floats().minus(zero_point) }
}

/// Writes the weights of some of the words of a panel, as a panel of floats.
///
/// # Safety
/// The panel has these words, `to` has room for their numbers, and the processor has `I`.
pub(super) unsafe fn unpack<I: Integers, const BITS: usize, const N: usize>(
    panel: *const u32,
    scaling: ScaledPanel,
    words: Range<usize>,
    mut to: *mut f32,
) {
    // SAFETY: the panel has these words, `to` has room for them, and the processor has `I`.
    unsafe {
        I::enable(
            #[inline(always)]
            || {
                for (block, words) in scaling.blocks(words) {
                    let [scales, zero_points] = scaling.of_block::<I::Floats, N>(block);
                    for word in words {
                        let columns = load_word::<I, N>(panel, word);
                        for place in 0..32 / BITS {
                            for j in 0..N {
                                centred::<I, BITS>(columns[j], place, zero_points[j])
                                    .times(scales[j])
                                    .store(to);
                                to = to.add(I::Floats::LANES);
                            }
                        }
                    }
                }
            },
        );
    }
}

/// Writes the sums of one row times some of the words of a panel. The row is padded with zeros to whole words.
///
/// # Safety
/// The row and the panel have these words, `to` has room for its width, and the processor has `I`.
pub(super) unsafe fn row_sums<I: Integers, const BITS: usize, const N: usize>(
    row: &[f32],
    panel: *const u32,
    scaling: ScaledPanel,
    words: Range<usize>,
    to: *mut f32,
) {
    let places = 32 / BITS;
    // SAFETY: the panel is as deep as the row, the processor has `I`, and `word` stays within the row.
    unsafe {
        I::enable(
            #[inline(always)]
            || {
                let mut totals = [I::Floats::splat(0.0); N];
                for (block, words) in scaling.blocks(words) {
                    let [scales, zero_points] = scaling.of_block::<I::Floats, N>(block);
                    // With two sums for each vector, a multiply-add need not wait for the last.
                    let mut sums = [[I::Floats::splat(0.0); 2]; N];
                    for word in words {
                        let columns = load_word::<I, N>(panel, word);
                        for place in 0..places {
                            let value = I::Floats::splat(*row.get_unchecked(word * places + place));
                            for j in 0..N {
                                let weights = centred::<I, BITS>(columns[j], place, zero_points[j]);
                                sums[j][place % 2] = sums[j][place % 2].add_product(weights, value);
                            }
                        }
                    }
                    for j in 0..N {
                        totals[j] = totals[j].add_product(sums[j][0].plus(sums[j][1]), scales[j]);
                    }
                }
                to.cast::<[I::Floats; N]>().write_unaligned(totals);
            },
        );
    }
}
