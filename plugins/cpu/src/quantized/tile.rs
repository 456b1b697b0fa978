//! The innermost loops of the integer products: a few rows times one panel, summed in registers.

#![allow(
    clippy::needless_range_loop,
    reason = "constant indices are what keeps the sums in registers"
)]

use std::ops::Range;

use super::{Arrangement, Integers, NARROW_BITS};
use crate::product::{Strided, Vector, prefetch_run};

/// How far ahead of its use a panel is fetched.
const PREFETCH_BYTES: usize = 2048;
/// The words of 4-bit numbers whose products with bytes still add up within an `i16`.
const WORDS_IN_I16: usize = 4;

/// The arranged rows of a tile, and the panel that they meet.
#[derive(Clone, Copy)]
pub(crate) struct Operands {
    pub rows: Strided<*const u32>,
    pub panel: *const u32,
    /// The words of a column.
    pub words: usize,
}

/// What turns the numbers of a panel into weights. Each has a row of the panel's width for a block.
#[derive(Clone, Copy)]
pub(crate) struct ScaledPanel {
    pub words_in_block: usize,
    pub scales: *const f32,
    pub zero_points: Strided<*const f32>,
}

/// What a block of a row was divided by to make bytes of it.
#[derive(Clone, Copy)]
pub(crate) struct BlockScale {
    pub scale: f32,
    /// The negated sum of the block, as rounded. A zero point takes this multiple of itself off.
    pub minus_sum: f32,
}

pub(super) type IntegerKernel = unsafe fn(Operands, Strided<*mut i32>);
pub(super) type ScaledKernel =
    unsafe fn(Operands, Strided<*const BlockScale>, ScaledPanel, Range<usize>, Strided<*mut f32>);

/// Writes the sums of `M` rows times a panel of `N` vectors.
///
/// # Safety
/// The pointers hold `M` rows and the panel, and the processor has `I`.
pub(super) unsafe fn integer_sums<
    I: Integers,
    const BITS: usize,
    const M: usize,
    const N: usize,
>(
    operands: Operands,
    to: Strided<*mut i32>,
) {
    // SAFETY: the pointers hold `M` rows and the panel, and the processor has `I`.
    unsafe {
        I::enable(
            #[inline(always)]
            || {
                let sums = multiply::<I, BITS, M, N>(operands, 0..operands.words);
                for i in 0..M {
                    to.data.add(i * to.stride).cast::<[I; N]>().write_unaligned(sums[i]);
                }
            },
        );
    }
}

/// Like [`integer_sums`], for the whole blocks in `words`, with each block of the rows and of the
/// columns scaled.
///
/// # Safety
/// The pointers hold `M` rows and the panel, with all their blocks, and the processor has `I`.
pub(super) unsafe fn scaled_sums<I: Integers, const BITS: usize, const M: usize, const N: usize>(
    operands: Operands,
    of_rows: Strided<*const BlockScale>,
    of_panel: ScaledPanel,
    words: Range<usize>,
    to: Strided<*mut f32>,
) {
    // SAFETY: the pointers hold every block of `M` rows and the panel, and the processor has `I`.
    unsafe {
        I::enable(
            #[inline(always)]
            || {
                let mut totals = [[I::Floats::splat(0.0); N]; M];
                for (block, words) in of_panel.blocks(words) {
                    let sums = multiply::<I, BITS, M, N>(operands, words);
                    let [scales, zero_points] = of_panel.of_block::<I::Floats, N>(block);
                    for i in 0..M {
                        let row = of_rows.data.add(i * of_rows.stride + block).read();
                        for j in 0..N {
                            let sum = sums[i][j].to_floats().times(I::Floats::splat(row.scale));
                            let sum =
                                sum.add_product(zero_points[j], I::Floats::splat(row.minus_sum));
                            totals[i][j] = totals[i][j].add_product(sum, scales[j]);
                        }
                    }
                }
                for i in 0..M {
                    to.data.add(i * to.stride).cast::<[I::Floats; N]>().write_unaligned(totals[i]);
                }
            },
        );
    }
}

impl ScaledPanel {
    /// The number and the words of each block, or part of one, among `words`.
    #[inline(always)]
    pub(super) fn blocks(self, words: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        let size = self.words_in_block;
        let blocks = words.start / size..words.end.div_ceil(size);
        blocks.map(move |block| {
            (block, words.start.max(block * size)..words.end.min((block + 1) * size))
        })
    }

    /// The scales and the zero points of a block.
    ///
    /// # Safety
    /// The panel has that block, and is `N` vectors wide.
    #[inline(always)]
    pub(super) unsafe fn of_block<V: Vector<Real = f32>, const N: usize>(
        self,
        block: usize,
    ) -> [[V; N]; 2] {
        let scales = self.scales.wrapping_add(block * N * V::LANES);
        let zero_points = self.zero_points.data.wrapping_add(block * self.zero_points.stride);
        // SAFETY: both hold a row for the block.
        unsafe {
            [
                scales.cast::<[V; N]>().read_unaligned(),
                zero_points.cast::<[V; N]>().read_unaligned(),
            ]
        }
    }
}

/// One word of each column of a panel. What follows it is fetched meanwhile.
///
/// # Safety
/// The panel has that word, and is `N` vectors wide.
#[inline(always)]
pub(super) unsafe fn load_word<I: Integers, const N: usize>(
    panel: *const u32,
    word: usize,
) -> [I; N] {
    let at = panel.cast::<[I; N]>().wrapping_add(word);
    prefetch_run(at.wrapping_byte_add(PREFETCH_BYTES), 1);
    // SAFETY: the panel has this word.
    unsafe { at.read_unaligned() }
}

/// The sums over some of the words.
///
/// # Safety
/// The pointers hold `M` rows and the panel, and the processor has `I`.
#[inline(always)]
unsafe fn multiply<I: Integers, const BITS: usize, const M: usize, const N: usize>(
    Operands { rows, panel, .. }: Operands,
    words: Range<usize>,
) -> [[I; N]; M] {
    let arrangement = const { Arrangement::of::<I>(BITS) };
    let parts = arrangement.parts();
    let mask = match arrangement {
        Arrangement::Nibbles => 0x0f0f_0f0f,
        Arrangement::Quads => 0xffff_ffff,
        Arrangement::Pairs => 0x00ff_00ff,
    };
    // SAFETY: the rows and the panel hold these words. `add_quads` is called only with VNNI.
    unsafe {
        macro_rules! accumulate {
            ($sums:ident, $words:expr, |$sum:ident, $numbers:ident, $row:ident| $add:expr) => {
                for word in $words {
                    let columns = load_word::<I, N>(panel, word);
                    for part in 0..parts {
                        let mut numbers = columns;
                        for j in 0..N {
                            numbers[j] = columns[j].field(part * BITS, mask);
                        }
                        for i in 0..M {
                            let row =
                                I::splat(*rows.data.add(i * rows.stride + word * parts + part));
                            for j in 0..N {
                                let $sum = $sums[i][j];
                                let $numbers = numbers[j];
                                let $row = row;
                                $sums[i][j] = $add;
                            }
                        }
                    }
                }
            };
        }
        let ones = I::splat(0x0001_0001);
        let mut sums = [[I::splat(0); N]; M];
        if I::HAS_VNNI {
            accumulate!(sums, words, |sum, numbers, row| sum.add_quads(numbers, row));
        } else if BITS == 8 {
            accumulate!(sums, words, |sum, numbers, row| sum.add_pairs(numbers, row));
        } else if BITS == NARROW_BITS {
            accumulate!(sums, words, |sum, numbers, row| {
                sum.add_pairs(I::splat(0).add_byte_pairs(numbers, row), ones)
            });
        } else {
            macro_rules! add_chunk {
                ($first:expr) => {
                    let mut short = [[I::splat(0); N]; M];
                    let chunk = $first..words.end.min($first + WORDS_IN_I16);
                    accumulate!(short, chunk, |sum, numbers, row| sum.add_byte_pairs(numbers, row));
                    for i in 0..M {
                        for j in 0..N {
                            sums[i][j] = sums[i][j].add_pairs(short[i][j], ones);
                        }
                    }
                };
            }
            // A block of 32 is one chunk, and then no earlier sums take up registers.
            add_chunk!(words.start);
            for first in (words.start + WORDS_IN_I16..words.end).step_by(WORDS_IN_I16) {
                add_chunk!(first);
            }
        }
        sums
    }
}
