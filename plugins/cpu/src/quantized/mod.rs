//! The kernels of products whose right matrix holds numbers of 4 or 8 bits.
//!
//! The matrix is cut into panels of a few vectors of columns. A lane of a vector holds one *word*
//! of its column: 32 bits, and so 8 or 4 neighbouring numbers. The numbers are unsigned, and are
//! never stored wider. The left matrix is signed, because that is what the processors multiply.

mod exact;
mod integers;
mod interleaved;
mod tile;

pub(crate) use integers::Integers;
pub(crate) use interleaved::{Interleaved, Source};
pub(crate) use tile::{BlockScale, Operands, ScaledPanel};

use crate::machine::Machine;
use crate::product::{ROWS, Vector};

/// Two products of a signed byte with numbers up to this add up within an `i16`. Quantizers keep
/// weights in such a range for the sake of processors without VNNI.
pub(crate) const MAX_NARROW: u16 = 128;

/// The size of number by which a kernel is told that none is above [`MAX_NARROW`].
const NARROW_BITS: usize = 7;

/// The kernels of one machine, for numbers of one size.
#[derive(Clone, Copy)]
pub(crate) struct QuantizedKernels {
    /// The columns of a panel.
    pub width: usize,
    pub arrangement: Arrangement,
    /// [`tile::integer_sums`] for each number of rows.
    pub integer_sums: [tile::IntegerKernel; ROWS],
    /// Like `integer_sums`, for rows of [`Arrangement::Quads`] and numbers up to [`MAX_NARROW`].
    pub narrow_sums: [tile::IntegerKernel; ROWS],
    /// [`tile::scaled_sums`] for each number of rows.
    pub scaled_sums: [tile::ScaledKernel; ROWS],
    /// The most rows for which those do not run out of registers.
    pub scaled_height: usize,
    pub unpack: exact::UnpackKernel,
    pub row_sums: exact::RowKernel,
}

impl QuantizedKernels {
    /// `bits` is 4 or 8.
    pub fn new(machine: &Machine, bits: usize) -> Self {
        if machine.has_vnni {
            Self::of_isa::<true>(machine, bits)
        } else {
            Self::of_isa::<false>(machine, bits)
        }
    }

    fn of_isa<const VNNI: bool>(machine: &Machine, bits: usize) -> Self {
        use crate::machine::Isa;
        match machine.isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => Self::of_vector::<integers::Avx512<VNNI>, 4>(bits),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => Self::of_vector::<integers::Avx2<VNNI>, 2>(bits),
            Isa::Portable => Self::of_vector::<integers::Portable<VNNI>, 2>(bits),
        }
    }

    /// `N` is the number of vectors in a panel.
    fn of_vector<I: Integers, const N: usize>(bits: usize) -> Self {
        if bits == 4 { Self::of_size::<I, N, 4>() } else { Self::of_size::<I, N, 8>() }
    }

    fn of_size<I: Integers, const N: usize, const BITS: usize>() -> Self {
        macro_rules! for_each_height {
            ($kernel:ident, $bits:tt) => {
                for_each_height!($kernel, $bits, 1 2 3 4 5 6)
            };
            ($kernel:ident, $bits:tt, $($rows:literal)*) => {
                [$(tile::$kernel::<I, $bits, $rows, N>),*]
            };
        }
        Self {
            width: N * I::Floats::LANES,
            arrangement: Arrangement::of::<I>(BITS),
            integer_sums: for_each_height!(integer_sums, 8),
            narrow_sums: for_each_height!(integer_sums, NARROW_BITS),
            scaled_sums: for_each_height!(scaled_sums, BITS),
            // Only a set with 32 registers has panels of four vectors.
            scaled_height: if N == 4 { ROWS } else { 4 },
            unpack: exact::unpack::<I, BITS, N>,
            row_sums: exact::row_sums::<I, BITS, N>,
        }
    }
}

/// How a row of the left matrix is stored, so that its words meet the right parts of a column's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arrangement {
    /// For 4 bits: of eight numbers, the even ones as bytes and then the odd ones.
    Nibbles,
    /// For narrow numbers, and for 8 with VNNI: the bytes in order.
    Quads,
    /// For 8 bits without it: of four numbers, the even ones as `i16` and then the odd ones.
    /// Multiplying them as bytes would add pairs of products in an `i16`, and saturate.
    Pairs,
}

impl Arrangement {
    const fn of<I: Integers>(bits: usize) -> Self {
        match (bits, I::HAS_VNNI) {
            (4, _) => Self::Nibbles,
            (NARROW_BITS, _) | (_, true) => Self::Quads,
            (_, false) => Self::Pairs,
        }
    }

    /// The words of a row that belong to one word of a column.
    pub const fn parts(self) -> usize {
        match self {
            Self::Quads => 1,
            Self::Nibbles | Self::Pairs => 2,
        }
    }

    /// Fills `words` with `numbers`, which make whole words of a column.
    #[inline(always)]
    pub fn arrange(self, numbers: &[i8], words: &mut [u32]) {
        let bytes = |numbers: [i8; 4]| u32::from_le_bytes(numbers.map(i8::cast_unsigned));
        match self {
            Self::Nibbles => {
                for (to, n) in words.as_chunks_mut().0.iter_mut().zip(numbers.as_chunks::<8>().0) {
                    *to = [bytes([n[0], n[2], n[4], n[6]]), bytes([n[1], n[3], n[5], n[7]])];
                }
            }
            Self::Quads => {
                for (to, &quad) in words.iter_mut().zip(numbers.as_chunks().0) {
                    *to = bytes(quad);
                }
            }
            Self::Pairs => {
                let pair = |low: i8, high: i8| (low as u32 & 0xffff) | (high as u32) << 16;
                for (to, n) in words.as_chunks_mut().0.iter_mut().zip(numbers.as_chunks::<4>().0) {
                    *to = [pair(n[0], n[2]), pair(n[1], n[3])];
                }
            }
        }
    }
}
