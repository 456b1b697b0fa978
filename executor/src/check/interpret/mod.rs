//! Runs a whole program on the reference.

#[cfg(test)]
mod tests;

use crate::reference::Memory;
use crate::{Program, Result, Tensors};

/// The buffers after `executions` executions.
pub(super) fn run(program: &Program, data: &Tensors, executions: usize) -> Result<Memory> {
    let mut memory = program.initial_memory(data)?;
    for _ in 0..executions {
        program.evaluate_in(&mut memory)?;
    }
    Ok(memory)
}
