//! Weights under other names, and made-up ones.

use fastrand::Rng;
use stream_executor::program::Role;
use stream_executor::{Program, Result, Tensor, Tensors};

/// The same tensors under new names. None is read.
pub fn renamed(tensors: &Tensors, rename: impl Fn(&str) -> String) -> Tensors {
    // One that cannot be got has a type that no program could ask for, such as a boolean mask.
    let names = tensors.names();
    names.filter_map(|name| Some((rename(name), tensors.get(name).ok()?.clone()))).collect()
}

/// Values for every constant of `program`, scaled so that activations stay in range for `f16`.
pub fn random(program: &Program, rng: &mut Rng) -> Result<Tensors> {
    let constants = program.buffers().iter().filter(|spec| spec.role == Role::Constant);
    constants
        .map(|spec| {
            let (center, radius) = match &*spec.shape {
                // The scale of a norm.
                [_] if spec.name.ends_with("weight") => (1.0, 0.1),
                [] | [_] => (0.0, 0.1),
                [_, fan_in @ ..] => (0.0, (3.0 / fan_in.iter().product::<usize>() as f32).sqrt()),
            };
            let values = (0..spec.elements()).map(|_| center + radius * (2.0 * rng.f32() - 1.0));
            Ok((&spec.name, Tensor::new(&*spec.shape, &values.collect::<Vec<_>>())?))
        })
        .collect()
}
