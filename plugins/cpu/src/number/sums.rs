//! Keeps long sums accurate.
//!
//! The error of a running sum grows with its length. So only a few terms are added in a row, and
//! such partial sums are then added up in `f64`. Sums of `f64` gain less, since their totals are no wider.

use super::{Real, fold};

/// The steps between two moves into the totals, where a step adds one value. NumPy adds 16 in a row.
pub(crate) const PLAIN_PERIOD: usize = 8;
/// The same for sums of products, where a BLAS adds a few hundred in a row.
pub(crate) const PRODUCT_PERIOD: usize = 32;

/// The sum of `term` of every value.
#[inline(always)]
pub(crate) fn sum_of<T: Real>(values: &[T], term: impl Fn(T) -> T) -> f64 {
    let mut total = 0.0;
    for part in values.chunks(1024) {
        total += fold(part, T::ZERO, &term, T::add).to_f64();
    }
    total
}

/// The `f64` totals behind a slice of running sums, which are moved there every `PERIOD` steps.
///
/// Short sums need none. Their totals are empty, and every method then leaves the sums alone.
pub(crate) struct Totals<'a, const PERIOD: usize> {
    values: &'a mut [f64],
    steps_left: usize,
}

pub(crate) type PlainTotals<'a> = Totals<'a, PLAIN_PERIOD>;
pub(crate) type ProductTotals<'a> = Totals<'a, PRODUCT_PERIOD>;

impl<'a, const PERIOD: usize> Totals<'a, PERIOD> {
    /// The totals that `len` sums of this many steps need.
    #[inline(always)]
    pub fn len_for(steps: usize, len: usize) -> usize {
        if steps > 2 * PERIOD { len } else { 0 }
    }

    /// Starts from zero.
    #[inline(always)]
    pub fn new(values: &'a mut [f64]) -> Self {
        if !values.is_empty() {
            values.fill(0.0);
        }
        Self { values, steps_left: PERIOD }
    }

    /// Notes that one more step has been added to `sums`.
    #[inline(always)]
    pub fn count_step<T: Real>(&mut self, sums: &mut [T]) {
        self.steps_left -= 1;
        if self.steps_left == 0 {
            self.steps_left = PERIOD;
            self.take(sums);
        }
    }

    /// Moves `sums` into the totals now, and leaves zeros.
    #[inline(always)]
    pub fn take<T: Real>(&mut self, sums: &mut [T]) {
        move_to_totals(self.values, sums);
    }

    /// Makes `sums` whole again.
    #[inline(always)]
    pub fn add_to<T: Real>(&self, sums: &mut [T]) {
        for (sum, total) in sums.iter_mut().zip(&*self.values) {
            *sum = T::from_f64(total + sum.to_f64());
        }
    }

    /// The totals themselves, for a sum that is rescaled on the way.
    #[inline(always)]
    pub fn values(&mut self) -> &mut [f64] {
        self.values
    }
}

/// Adds each of `sums` that has a total to that, and leaves a zero.
#[inline(always)]
pub(crate) fn move_to_totals<T: Real>(totals: &mut [f64], sums: &mut [T]) {
    for (total, sum) in totals.iter_mut().zip(sums) {
        *total += sum.to_f64();
        *sum = T::ZERO;
    }
}
