use std::f64::consts::FRAC_1_SQRT_2;

use stream_executor_sdk::expr::Unary::{self, *};

use super::{double, single};
use crate::machine::Isa;
use crate::number::Real;

type Exact = fn(f64) -> f64;

const FUNCTIONS: [(Unary, Exact); 12] = [
    (Exp, f64::exp),
    (Tanh, f64::tanh),
    (Erf, libm::erf),
    (Sigmoid, |x| 1.0 / (1.0 + (-x).exp())),
    (Silu, |x| x / (1.0 + (-x).exp())),
    (Expm1, f64::exp_m1),
    (Log, f64::ln),
    (Log1p, f64::ln_1p),
    (Softplus, |x| if x.is_nan() { x } else { x.max(0.0) + (-x.abs()).exp().ln_1p() }),
    (Sin, f64::sin),
    (Cos, f64::cos),
    (Tan, f64::tan),
];

/// Holds each result to a share of the exact one. Zeros, infinities and NaN have to be the same.
fn check<T: Real>(operation: Unary, exact: Exact, arguments: &[f64], share: f64) {
    for isa in Isa::available() {
        let given: Vec<_> = arguments.iter().map(|&x| T::from_f64(x)).collect();
        let mut results = given.clone();
        assert!(crate::number::unary(isa, operation, &mut results));
        for (x, found) in given.iter().map(|x| x.to_f64()).zip(results) {
            let found = found.to_f64();
            let expected = T::from_f64(exact(x)).to_f64();
            let is_right = if expected.is_normal() {
                (found - expected).abs() <= share * expected.abs()
            } else {
                (found.is_nan() && expected.is_nan())
                    || found.to_bits() == expected.to_bits()
                    || (expected.is_subnormal() && (found - expected).abs() <= 1e-323)
            };
            assert!(is_right, "{operation:?}({x}) is {found}, not {expected}, with {isa:?}");
        }
    }
}

/// Both signs of each power of 0.3 in `powers`.
fn magnitudes(powers: std::ops::Range<i32>) -> impl Iterator<Item = f64> {
    powers.flat_map(|power| [1.0, -1.0].map(|sign| sign * 0.3_f64.powf(power.into())))
}

const SPECIAL: [f64; 7] = [0.0, -0.0, 1.0, -1.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];

#[test]
fn each_function_of_f32_is_within_a_few_units_of_the_last_place() {
    let steps = (-87_000..88_900).map(|step| f64::from(step) / 1000.0);
    let moderate: Vec<_> = steps.chain(magnitudes(1..30)).collect();
    for (operation, exact) in FUNCTIONS {
        check::<f32>(operation, exact, &moderate, 8e-7);
        check::<f32>(operation, exact, &SPECIAL, 8e-7);
    }
}

#[test]
fn each_function_of_f64_is_within_a_few_units_of_the_last_place() {
    let steps = (-70_000..71_100).map(|step| f64::from(step) / 100.001);
    let moderate: Vec<_> = steps.chain(magnitudes(-11..600)).collect();
    for (operation, exact) in FUNCTIONS {
        check::<f64>(operation, exact, &moderate, 1e-15);
        check::<f64>(operation, exact, &SPECIAL, 1e-15);
        check::<f64>(operation, exact, &magnitudes(-580..618).collect::<Vec<_>>(), 1e-15);
    }
    check::<f64>(Exp, f64::exp, &[-708.5, -720.0, -745.0, -746.0], 1e-15);
}

#[test]
fn logarithms_and_sines_of_f32_lose_no_accuracy_at_any_magnitude() {
    let powers_of_two = (-149..128).map(|power| 2.0_f64.powi(power));
    for arguments in [powers_of_two.collect::<Vec<_>>(), magnitudes(-11..80).collect()] {
        for (operation, exact) in [(Log, f64::ln as Exact), (Sin, f64::sin), (Cos, f64::cos)] {
            check::<f32>(operation, exact, &arguments, 0.0);
        }
    }
}

#[test]
fn a_logarithm_of_f32_is_hardly_further_off_than_the_nearest_f32() {
    let given: Vec<_> = (1..f32::INFINITY.to_bits()).step_by(4099).map(f32::from_bits).collect();
    for isa in Isa::available() {
        let mut results = given.clone();
        single::apply(isa, Log, &mut results);
        for (&x, found) in given.iter().zip(results) {
            let unit = f64::from(found.abs().next_up() - found.abs());
            assert!((f64::from(found) - f64::from(x).ln()).abs() <= 0.55 * unit, "{x}: {found}");
        }
    }
}

#[test]
fn gelu_is_close_in_absolute_terms() {
    let given: Vec<_> = (-9000..9000).map(|step| step as f32 / 1000.0).collect();
    for isa in Isa::available() {
        let mut results = given.clone();
        single::apply(isa, Gelu, &mut results);
        for (x, found) in given.iter().map(|&x| f64::from(x)).zip(results) {
            let expected = x * 0.5 * libm::erfc(-x * FRAC_1_SQRT_2);
            assert!((f64::from(found) - expected).abs() <= 4e-7 * x.abs(), "{x}: {found}");
        }
    }
}

#[test]
fn powers_are_those_of_the_standard_library_and_exact_where_they_can_be() {
    let bases = [0.3_f32, 1.0, 2.0, 3.0, 10.0, 10_000.0, 1e-40, 3e38];
    let odd_bases = [-2.0, 0.0, -0.0, f32::INFINITY, f32::NAN, 5.0];
    for isa in Isa::available() {
        for exponent in [0.0, 0.5, -0.75, 1.0, 2.0, 3.0, 5.0, -7.0, 1e30, f32::INFINITY, f32::NAN] {
            for bases in [&bases[..], &odd_bases] {
                let mut results = bases.to_vec();
                double::pow(isa, &mut results, &vec![exponent; bases.len()]);
                for (&base, found) in bases.iter().zip(results) {
                    let expected = f64::from(base).powf(exponent.into()) as f32;
                    assert!(
                        found == expected || (found.is_nan() && expected.is_nan()),
                        "{base}^{exponent}: {found}"
                    );
                }
            }
        }
    }
}

#[test]
fn the_weights_of_a_softmax_are_summed_at_every_length_and_a_masked_one_is_zero() {
    for isa in Isa::available() {
        for len in (1..150).chain([5000]) {
            let mut values: Vec<_> = (0..len).map(|at| ((at * 7) % 23) as f32 - 9.0).collect();
            values.push(f32::NEG_INFINITY);
            let largest = single::largest(isa, &values);
            assert_eq!(largest, values.iter().copied().fold(f32::MIN, f32::max));
            let expected: f64 = values.iter().map(|&x| f64::from(x - largest).exp()).sum();
            let sum = single::exponentiate(isa, &mut values, largest);
            assert!((f64::from(sum) / expected - 1.0).abs() < 1e-6 && values[len] == 0.0);
        }
        assert!(single::exponentiate(isa, &mut [1.0, f32::NAN], 1.0).is_nan());
    }
}

#[test]
fn a_result_does_not_depend_on_its_neighbours() {
    let given: Vec<_> = (1..500).map(|step| f64::from(step) / 7.0).collect();
    for isa in Isa::available() {
        for operation in [Sin, Cos, Tan] {
            let [mut alone, mut beside] = [given.clone(), [&given[..], &[1e9]].concat()];
            double::apply(isa, operation, &mut alone);
            double::apply(isa, operation, &mut beside);
            assert!(alone == beside[..given.len()], "{operation:?}");
        }
        let [mut alone, mut beside] = [given.clone(), [&given[..], &[-1.0]].concat()];
        double::pow(isa, &mut alone, &[3.0; 499]);
        double::pow(isa, &mut beside, &[&[3.0; 499][..], &[0.5]].concat());
        assert!(alone == beside[..given.len()]);
    }
}
