//! Runs a whole program on the reference.

#[cfg(test)]
mod tests;

use crate::reference::Memory;
use crate::reference::array::Array;
use crate::{Program, Result, Tensors};

/// The buffers after `executions` executions. A buffer that `data` lacks starts as zeros.
pub(super) fn run(program: &Program, data: &Tensors, executions: usize) -> Result<Memory> {
    let arrays = program.buffers().iter().map(|spec| match data.get(&spec.name) {
        Ok(tensor) => Array::of(tensor),
        Err(_) => Ok(Array::zeros(spec.dtype, spec.elements())),
    });
    let mut memory = Memory::new(arrays.collect::<Result<_>>()?);
    for _ in 0..executions {
        for (descriptor, buffers) in program.operations() {
            memory.evaluate(descriptor, buffers)?;
        }
    }
    Ok(memory)
}
