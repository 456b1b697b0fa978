//! Dot products, for results that are too few to fill the lanes of a tile.

use half::{bf16, f16};
use stream_executor_sdk::DType;

use super::vector::{Stored, Tiled, Vector, WithVector};
use crate::machine::Isa;
use crate::memory::Address;
use crate::number::{Number, Real};

/// The sums that are kept apart, so that no multiply-add waits for the one before it.
const CHAINS: usize = 4;
/// A longer sum is added up in parts of this length, which keeps its rounding error small.
const PART: usize = 4096;

/// One factor of several dot products.
#[derive(Clone, Copy)]
pub(crate) struct DotVectors {
    pub start: Address,
    /// The distance between the vectors of two dot products.
    pub stride: usize,
    /// The distance between the elements of a vector.
    pub step: usize,
}

/// Fills a slice with the dot products of `a` and `b`, whose vectors have a given length.
///
/// # Safety
/// Both have those vectors, in the type that the kernel was chosen for.
pub(crate) type DotKernel<T> = unsafe fn(DotVectors, DotVectors, usize, &mut [T]);

/// The kernel for factors of `dtype`, which is `T` or a 16-bit float.
pub(crate) fn dot_kernel<T: Tiled>(isa: Isa, dtype: DType) -> DotKernel<T> {
    struct Choose(DType);
    impl<T: Real> WithVector<T> for Choose {
        type Output = DotKernel<T>;

        fn call<V: Vector<Real = T>>(self) -> DotKernel<T> {
            match self.0 {
                DType::F16 => dots::<V, f16, T>,
                DType::Bf16 => dots::<V, bf16, T>,
                _ => dots::<V, T, T>,
            }
        }
    }
    T::with_vector(isa, Choose(dtype))
}

/// # Safety
/// As for a [`DotKernel`], and the processor has `V`.
unsafe fn dots<V: Vector<Real = T>, S: Stored<T>, T: Real>(
    a: DotVectors,
    b: DotVectors,
    len: usize,
    results: &mut [T],
) {
    let in_vectors = if a.step == 1 && b.step == 1 { len / V::LANES * V::LANES } else { 0 };
    // SAFETY: the processor has `V`, and each factor has `len` elements for each result.
    unsafe {
        V::enable(
            #[inline(always)]
            || {
                let [left, right] = [a, b].map(|factors| factors.start.get::<S>());
                for (i, sum) in results.iter_mut().enumerate() {
                    let [left, right] =
                        [left.wrapping_add(i * a.stride), right.wrapping_add(i * b.stride)];
                    let mut total = 0.0;
                    for first in (0..in_vectors).step_by(PART) {
                        let count = PART.min(in_vectors - first) / V::LANES;
                        total += dot::<V, S>(left.add(first), right.add(first), count).to_f64();
                    }
                    *sum = T::from_f64(total);
                }
                // The results take turns, so that no addition waits for the one before it.
                for k in in_vectors..len {
                    let [left, right] = [left.add(k * a.step), right.add(k * b.step)];
                    for (i, sum) in results.iter_mut().enumerate() {
                        *sum = *sum
                            + (*left.add(i * a.stride)).widen()
                                * (*right.add(i * b.stride)).widen();
                    }
                }
            },
        );
    }
}

/// # Safety
/// Each pointer holds `count` vectors, and the processor has `V`.
#[inline(always)]
unsafe fn dot<V: Vector, S: Stored<V::Real>>(a: *const S, b: *const S, count: usize) -> V::Real {
    // SAFETY: only the first `count` vectors are read.
    unsafe {
        let mut sums = [V::splat(V::Real::ZERO); CHAINS];
        for group in 0..count / CHAINS {
            for (chain, sum) in sums.iter_mut().enumerate() {
                let at = (group * CHAINS + chain) * V::LANES;
                *sum = sum.add_product(S::load(a.add(at)), S::load(b.add(at)));
            }
        }
        for at in (count / CHAINS * CHAINS..count).map(|index| index * V::LANES) {
            sums[0] = sums[0].add_product(S::load(a.add(at)), S::load(b.add(at)));
        }
        sums[0].plus(sums[1]).plus(sums[2].plus(sums[3])).total()
    }
}
