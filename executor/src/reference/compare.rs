//! Compares a buffer from a device with the reference's.

use stream_executor_sdk::ops::Precision;

use super::array::Array;
use super::unknown;
use crate::{DType, Result};

/// How far a computed element may be from the reference's.
#[derive(Clone, Copy)]
pub(crate) enum Tolerance {
    /// For ops that only move or choose values.
    Exact,
    /// What the rounding of the result's type explains.
    OfType,
    /// What the 10-bit mantissa of `precision: fast` explains.
    Fast,
    /// What rounding a factor to 8 bits explains, as a fast `quantized_gemm` may.
    Bytes,
}

impl Tolerance {
    /// The tolerance for a result of `dtype` from products at this `precision`.
    pub fn of_products(dtype: DType, precision: Precision) -> Result<Self> {
        match precision {
            Precision::Fast if dtype == DType::F32 => Ok(Self::Fast),
            Precision::Fast | Precision::Full => Ok(Self::OfType),
            other => Err(unknown("precision", other.name())),
        }
    }

    /// The largest error in a result of `dtype`, as a share of the largest expected magnitude.
    pub fn share(self, dtype: DType) -> Result<f64> {
        match self {
            Self::Exact => Ok(0.0),
            Self::Fast => Self::OfType.share(DType::F16),
            // A `bf16` has 8 bits too.
            Self::Bytes => Self::OfType.share(DType::Bf16),
            Self::OfType => match dtype {
                DType::F16 => Ok(4e-3),
                DType::Bf16 => Ok(3e-2),
                DType::F32 | DType::C64 => Ok(5e-5),
                DType::F64 | DType::C128 => Ok(1e-11),
                integer if integer.is_integer() => Ok(0.0),
                other => Err(unknown("tolerance for the type", other.name())),
            },
        }
    }
}

/// Says how `found` differs, if it does. Elements that are not `written` must keep their bits.
pub(crate) fn difference(
    found: &Array,
    expected: &Array,
    written: &[bool],
    tolerance: Tolerance,
) -> Result<Option<String>> {
    let (results, unwritten): (Vec<_>, Vec<_>) = (0..expected.len()).partition(|&at| written[at]);
    let describe =
        |at: usize| format!("the first, at {at}, is {}, not {}", found.show(at), expected.show(at));

    let changed: Vec<_> =
        unwritten.into_iter().filter(|&at| found.bits(at) != expected.bits(at)).collect();
    if let Some(&first) = changed.first() {
        return Ok(Some(format!(
            "{} of the elements that no thunk writes changed; {}",
            changed.len(),
            describe(first)
        )));
    }

    let magnitudes = results.iter().map(|&at| expected.real(at).abs());
    let largest = magnitudes.filter(|magnitude| magnitude.is_finite()).fold(0.0, f64::max);
    let limit = tolerance.share(expected.dtype())? * largest;
    let wrong: Vec<_> = results.iter().filter(|&&at| !agree(found, expected, at, limit)).collect();
    let Some(&&first) = wrong.first() else { return Ok(None) };
    let mut message =
        format!("{} of {} results are wrong; {}", wrong.len(), results.len(), describe(first));
    if limit > 0.0 {
        message += &format!(" within {limit:.1e}");
    }
    Ok(Some(message))
}

/// Whether two arrays agree at a position. Integers must be equal, and NaN agrees only with NaN.
fn agree(found: &Array, expected: &Array, at: usize, limit: f64) -> bool {
    if expected.dtype().is_integer() {
        return found.bits(at) == expected.bits(at);
    }
    let found = found.real(at);
    let expected = expected.real(at);
    found == expected || (found - expected).abs() <= limit || (found.is_nan() && expected.is_nan())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Element, Tensor};

    fn differs<T: Element>(found: [T; 2], expected: [T; 2], written: [bool; 2]) -> bool {
        let array = |values: [T; 2]| Array::of(&Tensor::new([2], &values).unwrap()).unwrap();
        difference(&array(found), &array(expected), &written, Tolerance::OfType).unwrap().is_some()
    }

    #[test]
    fn every_type_and_precision_has_a_tolerance() {
        for &dtype in DType::ALL {
            let share = Tolerance::OfType.share(dtype).unwrap();
            assert_eq!(share == 0.0, dtype.is_integer(), "{dtype}");
            for &precision in Precision::ALL {
                let tolerance = Tolerance::of_products(dtype, precision).unwrap();
                assert!(tolerance.share(dtype).unwrap() >= share, "{dtype}, {precision:?}");
            }
        }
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
