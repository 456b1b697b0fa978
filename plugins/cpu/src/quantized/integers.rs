//! SIMD registers of 32-bit integers behind one trait, with the products of their narrower parts.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::array::from_fn;

use crate::product::Vector;

/// One SIMD register. Each method needs the instructions that the type belongs to. Sums wrap.
pub(crate) trait Integers: Copy {
    /// The vector of as many floats.
    type Floats: Vector<Real = f32>;
    /// Whether [`Self::add_quads`] may be called.
    const HAS_VNNI: bool;

    /// Calls `body`, compiled for these instructions as far as inlining reaches.
    unsafe fn enable(body: impl FnOnce());
    unsafe fn splat(word: u32) -> Self;
    /// `(lane >> shift) & mask` for each lane.
    unsafe fn field(self, shift: usize, mask: u32) -> Self;
    /// Adds the four products of bytes in each lane.
    unsafe fn add_quads(self, unsigned: Self, signed: Self) -> Self;
    /// Adds the two products of `i16` in each lane.
    unsafe fn add_pairs(self, a: Self, b: Self) -> Self;
    /// Treats `self` as lanes of `i16`, and adds the two products of bytes in each. Their sum has
    /// to fit an `i16`.
    unsafe fn add_byte_pairs(self, unsigned: Self, signed: Self) -> Self;
    unsafe fn to_floats(self) -> Self::Floats;
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Portable<const VNNI: bool>([i32; 4]);

/// The sum of the products of some of the bytes of two lanes.
#[inline(always)]
fn byte_products(unsigned: i32, signed: i32, bytes: std::ops::Range<usize>) -> i32 {
    let product = |byte: usize| {
        i32::from(unsigned.to_le_bytes()[byte]) * i32::from(signed.to_le_bytes()[byte] as i8)
    };
    bytes.map(product).sum()
}

impl<const VNNI: bool> Integers for Portable<VNNI> {
    type Floats = [f32; 4];
    const HAS_VNNI: bool = VNNI;

    #[inline(always)]
    unsafe fn enable(body: impl FnOnce()) {
        body();
    }

    #[inline(always)]
    unsafe fn splat(word: u32) -> Self {
        Self([word.cast_signed(); 4])
    }

    #[inline(always)]
    unsafe fn field(self, shift: usize, mask: u32) -> Self {
        Self(from_fn(|lane| (self.0[lane].cast_unsigned() >> shift & mask).cast_signed()))
    }

    #[inline(always)]
    unsafe fn add_quads(self, unsigned: Self, signed: Self) -> Self {
        Self(from_fn(|i| self.0[i].wrapping_add(byte_products(unsigned.0[i], signed.0[i], 0..4))))
    }

    #[inline(always)]
    unsafe fn add_pairs(self, a: Self, b: Self) -> Self {
        let low = |word: i32| i32::from(word as i16);
        Self(from_fn(|lane| {
            let a = a.0[lane];
            let b = b.0[lane];
            self.0[lane].wrapping_add(low(a) * low(b)).wrapping_add((a >> 16) * (b >> 16))
        }))
    }

    #[inline(always)]
    unsafe fn add_byte_pairs(self, unsigned: Self, signed: Self) -> Self {
        Self(from_fn(|lane| {
            let products = |bytes| byte_products(unsigned.0[lane], signed.0[lane], bytes);
            let low = self.0[lane].wrapping_add(products(0..2));
            let high = (self.0[lane] >> 16) + products(2..4);
            (low & 0xffff) | high << 16
        }))
    }

    #[inline(always)]
    unsafe fn to_floats(self) -> [f32; 4] {
        self.0.map(|lane| lane as f32)
    }
}

#[cfg(target_arch = "x86_64")]
macro_rules! integers {
    ($name:ident($register:ty) $floats:ty, $features:literal, $vnni_features:literal;
     $splat:ident $shift:ident $and:ident $add:ident $add_16:ident
     $quads:ident $pairs:ident $byte_pairs:ident $convert:ident) => {
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        pub(super) struct $name<const VNNI: bool>($register);

        impl<const VNNI: bool> Integers for $name<VNNI> {
            type Floats = $floats;
            const HAS_VNNI: bool = VNNI;

            #[inline(always)]
            unsafe fn enable(body: impl FnOnce()) {
                #[inline]
                #[target_feature(enable = $features)]
                fn plain(body: impl FnOnce()) {
                    body();
                }
                #[inline]
                #[target_feature(enable = $vnni_features)]
                fn with_vnni(body: impl FnOnce()) {
                    body();
                }
                // SAFETY: the processor has the instructions of this type.
                unsafe { if VNNI { with_vnni(body) } else { plain(body) } }
            }

            integers! {
                splat(word: u32) -> Self = Self($splat(word.cast_signed()));
                field(self, shift: usize, mask: u32) -> Self =
                    Self($and($shift(self.0, _mm_cvtsi32_si128(shift as i32)), Self::splat(mask).0));
                add_quads(self, unsigned: Self, signed: Self) -> Self =
                    Self($quads(self.0, unsigned.0, signed.0));
                add_pairs(self, a: Self, b: Self) -> Self = Self($add(self.0, $pairs(a.0, b.0)));
                add_byte_pairs(self, unsigned: Self, signed: Self) -> Self =
                    Self($add_16(self.0, $byte_pairs(unsigned.0, signed.0)));
                to_floats(self) -> $floats = $convert(self.0);
            }
        }
    };
    ($($method:ident($($parameter:tt)*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        unsafe fn $method($($parameter)*) -> $result {
            // SAFETY: these methods are called only on a processor that has the instructions.
            unsafe { $body }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
integers! {
    Avx512(__m512i) __m512, "avx512f,avx512bw", "avx512f,avx512bw,avx512vnni";
    _mm512_set1_epi32 _mm512_srl_epi32 _mm512_and_si512 _mm512_add_epi32 _mm512_add_epi16
    _mm512_dpbusd_epi32 _mm512_madd_epi16 _mm512_maddubs_epi16 _mm512_cvtepi32_ps
}

#[cfg(target_arch = "x86_64")]
integers! {
    Avx2(__m256i) __m256, "avx2,fma", "avx2,fma,avxvnni";
    _mm256_set1_epi32 _mm256_srl_epi32 _mm256_and_si256 _mm256_add_epi32 _mm256_add_epi16
    _mm256_dpbusd_avx_epi32 _mm256_madd_epi16 _mm256_maddubs_epi16 _mm256_cvtepi32_ps
}
