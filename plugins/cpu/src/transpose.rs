//! Transposes a block of memory, a square of vectors at a time.

use crate::machine::Isa;
use crate::product::Strided;

/// The side of the squares.
pub(crate) const SIDE: usize = 8;

/// Writes the `rows` and `columns` of `from` as the columns and rows of `to`.
///
/// # Safety
/// Both matrices have those elements, and lie apart.
#[inline(always)]
pub(crate) unsafe fn transpose<T: Copy>(
    isa: Isa,
    [rows, columns]: [usize; 2],
    from: Strided<*const T>,
    to: Strided<*mut T>,
) {
    for row in (0..rows).step_by(SIDE) {
        for column in (0..columns).step_by(SIDE) {
            let source = from.data.wrapping_add(row * from.stride + column);
            let target = to.data.wrapping_add(column * to.stride + row);
            let height = SIDE.min(rows - row);
            let width = SIDE.min(columns - column);
            if height == SIDE && width == SIDE && size_of::<T>() == 4 && isa != Isa::Portable {
                #[cfg(target_arch = "x86_64")]
                {
                    // SAFETY: both matrices hold this square, and each other `Isa` has AVX.
                    unsafe { square(source.cast(), from.stride, target.cast(), to.stride) };
                    continue;
                }
            }
            for i in 0..height {
                for j in 0..width {
                    // SAFETY: both matrices hold this part of a square.
                    unsafe { *target.add(j * to.stride + i) = *source.add(i * from.stride + j) };
                }
            }
        }
    }
}

/// # Safety
/// Each pointer has 8 rows of 8 elements, and the processor has AVX.
#[cfg(target_arch = "x86_64")]
#[inline]
#[target_feature(enable = "avx")]
unsafe fn square(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
    use std::arch::x86_64::*;

    for first in [0, 4] {
        // Each half of a vector holds a row of a 4×4 square. The shuffles stay within the halves.
        let load = |row: usize| {
            let upper = from.wrapping_add(row * from_stride + first);
            // SAFETY: these are four elements of the rows `row` and `row + 4`.
            unsafe { _mm256_loadu2_m128(upper.add(4 * from_stride), upper) }
        };
        let [a, b, c, d] = [load(0), load(1), load(2), load(3)];
        let [low_ab, high_ab] = [_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b)];
        let [low_cd, high_cd] = [_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d)];
        let columns = [
            _mm256_shuffle_ps::<0x44>(low_ab, low_cd),
            _mm256_shuffle_ps::<0xee>(low_ab, low_cd),
            _mm256_shuffle_ps::<0x44>(high_ab, high_cd),
            _mm256_shuffle_ps::<0xee>(high_ab, high_cd),
        ];
        for (index, column) in columns.into_iter().enumerate() {
            // SAFETY: `to` has this row.
            unsafe { _mm256_storeu_ps(to.add((first + index) * to_stride), column) };
        }
    }
}
