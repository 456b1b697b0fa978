//! A case's data, and its right answer: that of the built-in CPU plugin in a wider type.

use std::time::Duration;

use fastrand::Rng;
use stream_executor::program::{BufferSpec, Role};
use stream_executor::{DType, Device, Options, Program, Registry, Result, Tensor, Tensors, check};
use stream_executor_models::bert::Bert;
use stream_executor_models::weights;

use super::cases::Case;
use super::execute::execute_once;

/// Inputs lie within this of 0, which is wide enough for attention to prefer some keys.
const FIRST_RADIUS: f32 = 2.0;
/// The last execution's inputs lie within this of 0. It differs from `FIRST_RADIUS`, because a model
/// that averages over an image gives nearly the same answer for any noise of the same size.
const LAST_RADIUS: f32 = 1.0;
/// The tolerance of a whole model, which rounds after each of its layers.
const MODEL_TOLERANCE: f32 = 2e-2;

/// The CPU of a registry of its own, which no `--plugin` or `--provider` changes.
pub struct Reference(Device);

/// A case's constants, and two sets of inputs with different answers.
pub struct Answers {
    pub constants: Tensors,
    /// The inputs and the answer of the first execution and of the timed ones.
    pub first: Answer,
    /// The inputs and the answer of one more execution, after the timed ones.
    pub last: Answer,
}

pub struct Answer {
    /// The inputs for the whole batch.
    pub inputs: Tensors,
    /// The output for the distinct items, which the whole output repeats.
    pub expected: Vec<f32>,
    /// The largest error, as a share of the largest expected magnitude.
    pub tolerance: f32,
}

impl Reference {
    pub fn open() -> Result<Self> {
        let mut registry = Registry::new();
        registry.register_linked()?;
        let options = Options::default().tuning_budget(Duration::ZERO);
        Ok(Self(registry.open("cpu")?.with_options(options)))
    }

    pub fn answers(&self, case: &Case) -> Result<Answers> {
        let workload = case.workload;
        // A model has ops that take no `f64`.
        let wider = if workload.is_model() { DType::F32 } else { DType::F64 };
        let program = workload.program(wider, workload.distinct_items())?;

        // Both sides start from values that the case's own type holds exactly.
        let mut rng = Rng::with_seed(1);
        let wide_constants = weights::random(&program, &mut rng)?;
        let mut constants = Tensors::new();
        for name in wide_constants.names() {
            constants.insert(name, wide_constants.get(name)?.convert(case.dtype)?);
        }

        let mut executable = program.initialize(&self.0, &constants)?;
        let mut answer = |radius: f32| -> Result<Answer> {
            let distinct = random_inputs(&program, case.dtype, radius, &mut rng)?;
            let expected = execute_once(&program, &mut executable, &distinct)?;
            let mut inputs = Tensors::new();
            for name in distinct.names() {
                inputs.insert(name, repeat_items(distinct.get(name)?, workload.items())?);
            }
            Ok(Answer { inputs, expected, tolerance: tolerance(case)? })
        };
        let first = answer(FIRST_RADIUS)?;
        let last = answer(LAST_RADIUS)?;
        Ok(Answers { constants, first, last })
    }
}

fn tolerance(case: &Case) -> Result<f32> {
    if case.workload.is_model() {
        return Ok(MODEL_TOLERANCE);
    }
    Ok(check::tolerance(case.dtype)? as f32)
}

fn random_inputs(program: &Program, dtype: DType, radius: f32, rng: &mut Rng) -> Result<Tensors> {
    let specs = program.buffers().iter().filter(|spec| spec.role == Role::Input);
    specs.map(|spec| Ok((&spec.name, random_input(spec, dtype, radius, rng)?))).collect()
}

fn random_input(spec: &BufferSpec, dtype: DType, radius: f32, rng: &mut Rng) -> Result<Tensor> {
    let positions = 0..spec.elements();
    // The only integer inputs are a model's token ids.
    if spec.dtype == DType::I32 {
        let ids: Vec<_> = positions.map(|_| rng.i32(0..Bert::MINI_LM.vocab_size as i32)).collect();
        return Tensor::new(&*spec.shape, &ids);
    }
    let values: Vec<_> = positions.map(|_| radius * (2.0 * rng.f32() - 1.0)).collect();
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
    use crate::bench::cases::{self, Size};

    #[test]
    fn the_first_answer_of_a_model_does_not_pass_for_the_last() {
        let cases = cases::all(Size::Small);
        let case = cases.iter().find(|case| case.name == "model/resnet50-single/f16").unwrap();
        let answers = Reference::open().unwrap().answers(case).unwrap();
        assert!(answers.last.difference(&answers.first.expected).is_some());
    }

    #[test]
    fn every_repeat_is_compared_and_nan_is_wrong() {
        let answer = Answer { inputs: Tensors::new(), expected: vec![100.0, 0.0], tolerance: 0.01 };
        assert_eq!(answer.difference(&[100.0, 0.9, 99.1, 0.0, 100.0]), None);
        let late = answer.difference(&[100.0, 0.0, 100.0, 1.1, f32::NAN]).unwrap();
        assert!(late.starts_with("2 of 5") && late.contains("at 3"), "{late}");
    }
}
