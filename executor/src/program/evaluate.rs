//! Runs a program on the host, with the reference.

use super::{Program, Role};
use crate::reference::Memory;
use crate::reference::array::Array;
use crate::{Error, Result, Tensors};

impl Program {
    /// Executes it once on the host, with no device, and gives its outputs and its state. `data`
    /// has the inputs, the constants and any initial state.
    ///
    /// These are the plain loops that [`check`](crate::check) holds devices to, so they suit only
    /// small programs, such as arithmetic on shapes. Each thunk is computed in `f64` or in exact
    /// integers, and then rounded.
    pub fn evaluate(&self, data: &Tensors) -> Result<Tensors> {
        let mut memory = self.initial_memory(data)?;
        self.evaluate_in(&mut memory)?;
        let mut results = Tensors::new();
        for (spec, array) in self.buffers.iter().zip(&memory.arrays) {
            if spec.role.is_writable() && spec.role != Role::Temp {
                results.insert(&spec.name, array.to_tensor(spec.dtype, &spec.shape)?);
            }
        }
        Ok(results)
    }

    /// The contents of its buffers before the first execution.
    pub(crate) fn initial_memory(&self, data: &Tensors) -> Result<Memory> {
        let mut arrays = Vec::new();
        for spec in &self.buffers {
            let is_given = !spec.role.is_writable() || data.contains(&spec.name);
            arrays.push(if spec.role.starts_filled() && is_given {
                Array::of(&data.get_as(&spec.name, spec.dtype, &spec.shape)?)?
            } else {
                Array::zeros(spec.dtype, spec.elements())?
            });
        }
        Ok(Memory::new(arrays))
    }

    pub(crate) fn evaluate_in(&self, memory: &mut Memory) -> Result<()> {
        for (position, node) in self.thunks.iter().enumerate() {
            if !node.is_of_the_format() {
                let reason = "only the ops of the program format can be evaluated; use a device";
                return Err(Error::unsupported(node.place(position), reason));
            }
            memory.evaluate(&node.descriptor, &node.buffers)?;
        }
        Ok(())
    }
}
