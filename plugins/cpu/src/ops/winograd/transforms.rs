//! The three transforms of Winograd's F(m, 3), which gives `m` outputs with `m + 2` products.

use crate::number::Number;
use crate::product::Vector;

/// The transforms along one axis, for patches of `N` inputs and so tiles of `N - 2` outputs.
///
/// Each method needs the instructions that `V` belongs to.
pub(super) trait Transforms<const N: usize>: Send + Sync + 'static {
    /// Transforms a filter, whose taps are the first three values.
    unsafe fn filter<V: Vector>(taps: [V; N]) -> [V; N];
    unsafe fn input<V: Vector>(patch: [V; N]) -> [V; N];
    /// Transforms the products. All but the last two results are the outputs.
    unsafe fn output<V: Vector>(products: [V; N]) -> [V; N];
}

/// Evaluates at 0, ±1 and infinity.
pub(super) struct TwoOutputs;

/// Evaluates at 0, ±[`A`], ±[`B`] and infinity.
pub(super) struct FourOutputs;

// These two points lose several times less to rounding than the usual 1 and 2, and their powers are
// exact.
const A: f64 = 0.625;
const B: f64 = 1.5;

/// `x · factor`.
#[inline(always)]
unsafe fn scaled<V: Vector>(factor: f64, x: V) -> V {
    // SAFETY: the caller runs on a processor that has `V`.
    unsafe { x.times(V::splat(V::Real::from_f64(factor))) }
}

/// `sum + factor · x`.
#[inline(always)]
unsafe fn add<V: Vector>(sum: V, factor: f64, x: V) -> V {
    // SAFETY: the caller runs on a processor that has `V`.
    unsafe { sum.add_product(V::splat(V::Real::from_f64(factor)), x) }
}

/// The taps as a polynomial, at `point` and at `-point`, over `divisor`.
#[inline(always)]
unsafe fn evaluate<V: Vector>([g0, g1, g2]: [V; 3], point: f64, divisor: f64) -> [V; 2] {
    // SAFETY: the caller runs on a processor that has `V`.
    unsafe {
        let even = scaled(1.0 / divisor, add(g0, point * point, g2));
        [add(even, point / divisor, g1), add(even, -point / divisor, g1)]
    }
}

impl Transforms<4> for TwoOutputs {
    #[inline(always)]
    unsafe fn filter<V: Vector>([g0, g1, g2, _]: [V; 4]) -> [V; 4] {
        // SAFETY: the caller runs on a processor that has `V`.
        let [at_one, at_minus_one] = unsafe { evaluate([g0, g1, g2], 1.0, 2.0) };
        [g0, at_one, at_minus_one, g2]
    }

    #[inline(always)]
    unsafe fn input<V: Vector>([d0, d1, d2, d3]: [V; 4]) -> [V; 4] {
        // SAFETY: the caller runs on a processor that has `V`.
        unsafe { [d0.minus(d2), d2.plus(d1), d2.minus(d1), d3.minus(d1)] }
    }

    #[inline(always)]
    unsafe fn output<V: Vector>([m0, m1, m2, m3]: [V; 4]) -> [V; 4] {
        // SAFETY: the caller runs on a processor that has `V`.
        unsafe { [m1.plus(m2).plus(m0), m1.minus(m2).plus(m3), m2, m3] }
    }
}

impl Transforms<6> for FourOutputs {
    #[inline(always)]
    unsafe fn filter<V: Vector>([g0, g1, g2, ..]: [V; 6]) -> [V; 6] {
        // SAFETY: the caller runs on a processor that has `V`.
        unsafe {
            let [u1, u2] = evaluate([g0, g1, g2], A, 2.0 * A * A * (A * A - B * B));
            let [u3, u4] = evaluate([g0, g1, g2], B, 2.0 * B * B * (B * B - A * A));
            [scaled(1.0 / (A * A * B * B), g0), u1, u2, u3, u4, g2]
        }
    }

    #[inline(always)]
    unsafe fn input<V: Vector>([d0, d1, d2, d3, d4, d5]: [V; 6]) -> [V; 6] {
        let product = A * A * B * B;
        let sum = A * A + B * B;
        // SAFETY: the caller runs on a processor that has `V`.
        unsafe {
            let even_a = add(d4, -B * B, d2);
            let odd_a = add(d3, -B * B, d1);
            let even_b = add(d4, -A * A, d2);
            let odd_b = add(d3, -A * A, d1);
            [
                add(add(d4, -sum, d2), product, d0),
                add(even_a, A, odd_a),
                add(even_a, -A, odd_a),
                add(even_b, B, odd_b),
                add(even_b, -B, odd_b),
                add(add(d5, -sum, d3), product, d1),
            ]
        }
    }

    #[inline(always)]
    unsafe fn output<V: Vector>([m0, m1, m2, m3, m4, m5]: [V; 6]) -> [V; 6] {
        // SAFETY: the caller runs on a processor that has `V`.
        unsafe {
            let even_a = m1.plus(m2);
            let odd_a = m1.minus(m2);
            let even_b = m3.plus(m4);
            let odd_b = m3.minus(m4);
            [
                even_a.plus(even_b).plus(m0),
                add(scaled(A, odd_a), B, odd_b),
                add(scaled(A * A, even_a), B * B, even_b),
                add(add(m5, A * A * A, odd_a), B * B * B, odd_b),
                m4,
                m5,
            ]
        }
    }
}

/// Applies `transform` down the first `from` columns of a square, and then along the first `to`
/// rows of the result. `load` and `store` take a row, and `load` a column too.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indices keep a line in registers")]
pub(super) fn both_axes<V: Copy, const N: usize>(
    [from, to]: [usize; 2],
    load: impl Fn(usize, usize) -> V,
    transform: impl Fn([V; N]) -> [V; N],
    mut store: impl FnMut(usize, [V; N]),
) {
    let unused = [load(0, 0); N];
    let mut columns = [unused; N];
    for column in 0..from {
        let mut line = unused;
        for row in 0..from {
            line[row] = load(row, column);
        }
        columns[column] = transform(line);
    }
    for row in 0..to {
        let mut line = unused;
        for column in 0..from {
            line[column] = columns[column][row];
        }
        store(row, transform(line));
    }
}
