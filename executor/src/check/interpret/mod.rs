//! Runs a whole program on the reference.

#[cfg(test)]
mod tests;

use crate::reference::Memory;
use crate::reference::array::Array;
use crate::{Program, Result, Tensors};

/// The buffers after `executions` executions. A buffer that `data` lacks starts as zeros.
pub(super) fn run(program: &Program, data: &Tensors, executions: usize) -> Result<Memory> {
    let mut arrays = Vec::new();
    for spec in program.buffers() {
        if data.contains(&spec.name) {
            arrays.push(Array::of(data.get(&spec.name)?)?);
        } else {
            arrays.push(Array::zeros(spec.dtype, spec.elements())?);
        }
    }
    let mut memory = Memory::new(arrays);
    for _ in 0..executions {
        for (descriptor, buffers) in program.operations() {
            memory.evaluate(descriptor, buffers)?;
        }
    }
    Ok(memory)
}
