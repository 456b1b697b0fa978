//! Holds a buffer from a device against the reference's.

use super::array::Array;
use crate::DType;

/// How far a computed element may be from the reference's.
#[derive(Clone, Copy)]
pub(crate) enum Tolerance {
    /// For ops that only move or choose values.
    Exact,
    /// What the rounding of the result's type explains.
    OfType,
    /// What the 10-bit mantissa of `precision: fast` explains.
    Fast,
}

impl Tolerance {
    /// As a share of the largest expected magnitude.
    pub fn share(self, dtype: DType) -> f64 {
        match (self, dtype.real()) {
            (Self::Fast, _) | (Self::OfType, DType::F16) => 4e-3,
            (Self::OfType, DType::Bf16) => 3e-2,
            (Self::OfType, DType::F32) => 5e-5,
            (Self::OfType, DType::F64) => 1e-11,
            _ => 0.0,
        }
    }
}

/// Says how `found` differs, if it does. Elements that are not `written` must keep their bits.
pub(crate) fn difference(
    found: &Array,
    expected: &Array,
    written: &[bool],
    tolerance: Tolerance,
) -> Option<String> {
    let (results, others): (Vec<_>, Vec<_>) = (0..expected.len()).partition(|&at| written[at]);
    let describe = |wrong: Vec<usize>, what: &str, limit: &str| {
        let &at = wrong.first()?;
        let (count, found, expected) = (wrong.len(), found.show(at), expected.show(at));
        Some(format!("{count} of {what}; the first, at {at}, is {found}, not {expected}{limit}"))
    };

    let changed = others.into_iter().filter(|&at| found.bits(at) != expected.bits(at));
    let stray = describe(changed.collect(), "the elements that no thunk writes changed", "");

    let magnitudes = results.iter().map(|&at| expected.real(at).abs());
    let largest = magnitudes.filter(|magnitude| magnitude.is_finite()).fold(0.0, f64::max);
    let limit = tolerance.share(expected.dtype()) * largest;
    let agrees = |at: usize| {
        if expected.dtype().is_integer() {
            return found.integer(at) == expected.integer(at);
        }
        let (found, expected) = (found.real(at), expected.real(at));
        found == expected
            || (found - expected).abs() <= limit
            || (found.is_nan() && expected.is_nan())
    };
    let wrong = results.iter().copied().filter(|&at| !agrees(at)).collect();
    let within = if limit > 0.0 { format!(" within {limit:.1e}") } else { String::new() };
    stray.or_else(|| describe(wrong, &format!("{} results are wrong", results.len()), &within))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Element, Tensor};

    fn differs<T: Element>(found: [T; 2], expected: [T; 2], written: [bool; 2]) -> bool {
        let array = |values: [T; 2]| Array::of(&Tensor::new([2], &values).unwrap()).unwrap();
        difference(&array(found), &array(expected), &written, Tolerance::OfType).is_some()
    }

    #[test]
    fn the_limit_is_a_share_of_the_largest_finite_result() {
        assert!(!differs([100.0f32, 0.004], [100.0, 0.0], [true; 2]));
        assert!(differs([100.0f32, 0.006], [100.0, 0.0], [true; 2]));
        assert!(differs([100.0f32, 0.004], [100.0, 0.0], [false, true]));
        assert!(differs([f32::INFINITY, 2.0], [f32::INFINITY, 1.0], [true; 2]));
    }

    #[test]
    fn nan_matches_only_nan() {
        assert!(!differs([f32::NAN, 1.0], [-f32::NAN, 1.0], [true; 2]));
        assert!(differs([f32::NAN, 1.0], [0.0, 1.0], [true; 2]));
        assert!(differs([0.0, 1.0], [f32::NAN, 1.0], [true; 2]));
    }

    #[test]
    fn guards_and_integers_are_compared_bit_for_bit() {
        assert!(differs([-0.0f32, 1.0], [0.0, 1.0], [false, true]));
        assert!(differs([i64::MAX - 1, 0], [i64::MAX, 0], [true; 2]));
    }
}
