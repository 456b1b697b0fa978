//! A case's data, and its right answer: that of the built-in CPU plugin in a wider type.

use std::time::Duration;

use fastrand::Rng;
use stream_executor::program::{BufferSpec, Role};
use stream_executor::{DType, Device, Options, Registry, Result, Tensor, Tensors};
use stream_executor_models::bert::Bert;
use stream_executor_models::{Harness, weights};

use super::cases::Case;
use super::workload::OUTPUT;

/// Inputs lie within this of 0, which is wide enough for attention to prefer some keys.
const INPUT_RADIUS: f32 = 2.0;

/// The CPU of a registry of its own, which no `--plugin` or `--provider` changes.
pub struct Reference(Device);

pub struct Answer {
    /// The constants and inputs of the whole case.
    pub data: Tensors,
    /// The output for the distinct items, which the whole output repeats.
    expected: Vec<f32>,
    /// As a share of the largest expected magnitude.
    tolerance: f32,
}

impl Reference {
    pub fn open() -> Result<Self> {
        let mut registry = Registry::new();
        registry.register_linked()?;
        let options = Options::default().tuning_budget(Duration::ZERO);
        Ok(Self(registry.open("cpu")?.with_options(options)))
    }

    pub fn answer(&self, case: &Case) -> Result<Answer> {
        let workload = case.workload;
        // A model has ops that take no `f64`.
        let wider = if workload.is_model() { DType::F32 } else { DType::F64 };
        let program = workload.program(wider, workload.distinct_items())?;
        let inputs = || program.buffers().iter().filter(|spec| spec.role == Role::Input);

        // Both sides start from values that the case's own type holds exactly.
        let mut rng = Rng::with_seed(1);
        let constants = weights::random(&program, &mut rng)?;
        let mut data = Tensors::new();
        for name in constants.names() {
            data.insert(name, constants.get(name)?.convert(case.dtype)?);
        }
        for spec in inputs() {
            data.insert(&spec.name, random_input(spec, case.dtype, &mut rng)?);
        }

        let mut harness = Harness::new(&program, &self.0, &data)?;
        harness.run()?;
        let expected = harness.outputs()?.get(OUTPUT)?.to_vec()?;
        for spec in inputs() {
            data.insert(&spec.name, repeat_items(data.get(&spec.name)?, workload.items())?);
        }
        Ok(Answer { data, expected, tolerance: tolerance(case) })
    }
}

/// For one op these are the limits of `check`. A model rounds after each of its layers.
fn tolerance(case: &Case) -> f32 {
    match case.dtype {
        _ if case.workload.is_model() => 2e-2,
        DType::Bf16 => 3e-2,
        DType::F16 => 4e-3,
        _ => 5e-5,
    }
}

fn random_input(spec: &BufferSpec, dtype: DType, rng: &mut Rng) -> Result<Tensor> {
    let positions = 0..spec.elements();
    if spec.dtype.is_integer() {
        let ids: Vec<_> = positions.map(|_| rng.i32(0..Bert::MINI_LM.vocab_size as i32)).collect();
        return Tensor::new(&*spec.shape, &ids);
    }
    let values: Vec<_> = positions.map(|_| INPUT_RADIUS * (2.0 * rng.f32() - 1.0)).collect();
    Tensor::new(&*spec.shape, &values)?.convert(dtype)
}

/// The tensor repeated along its first axis, to a length of `items`.
fn repeat_items(tensor: &Tensor, items: usize) -> Result<Tensor> {
    let bytes = tensor.bytes()?;
    let mut shape = tensor.shape().to_vec();
    let mut repeated = bytes.repeat(items.div_ceil(shape[0]));
    repeated.truncate(bytes.len() / shape[0] * items);
    shape[0] = items;
    Tensor::from_bytes(tensor.dtype(), shape, repeated)
}

impl Answer {
    /// Says how an output is wrong, if it is. Every element is compared.
    pub fn difference(&self, found: &[f32]) -> Option<String> {
        let largest = self.expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
        let limit = self.tolerance * largest;
        // NaN agrees with nothing.
        let agrees = |found: f32, expected: f32| (found - expected).abs() <= limit;
        let pairs = found.iter().zip(self.expected.iter().cycle()).enumerate();
        let mut wrong = pairs.filter(|&(_, (&found, &expected))| !agrees(found, expected));
        let (position, (first, expected)) = wrong.next()?;
        Some(format!(
            "{} of {} results are wrong; the first, at {position}, is {first:?}, not {expected:?} \
             within {limit:.1e}",
            1 + wrong.count(),
            found.len()
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_repeat_is_compared_and_nan_is_wrong() {
        let answer = Answer { data: Tensors::new(), expected: vec![100.0, 0.0], tolerance: 0.01 };
        assert_eq!(answer.difference(&[100.0, 0.9, 99.1, 0.0, 100.0]), None);
        let late = answer.difference(&[100.0, 0.0, 100.0, 1.1, f32::NAN]).unwrap();
        assert!(late.starts_with("2 of 5") && late.contains("at 3"), "{late}");
    }
}
