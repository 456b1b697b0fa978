//! Refuses a program whose plans the host has no memory for.
//!
//! Initializing makes many small allocations, and the process would abort at the one that fails.

use std::collections::HashSet;
use std::hash::BuildHasher;

use crate::program::{Node, Program};
use crate::{Attribute, Error, Result};

// What initializing takes on the CPU platform with operands of 8 axes, rounded up.
const BUFFER_BYTES: usize = 1536;
const THUNK_BYTES: usize = 1024;
const OPERAND_BYTES: usize = 448;
const PLAN_BYTES: usize = 1536;
const PLAN_OPERAND_BYTES: usize = 768;
const PLAN_TEXT_BYTES: usize = 32;

impl Program {
    /// Asks for all that running `nodes` will take in one piece, which is never touched.
    pub(super) fn check_headroom<'a>(&self, nodes: impl Iterator<Item = &'a Node>) -> Result<()> {
        let (mut bytes, mut planned) = (self.buffers.len() * BUFFER_BYTES, HashSet::new());
        for Node { descriptor, .. } in nodes {
            let operands = descriptor.operands.len();
            bytes += THUNK_BYTES + operands * OPERAND_BYTES;
            planned.try_reserve(1).map_err(|_| Error::OutOfHostMemory { bytes })?;
            if planned.insert(planned.hasher().hash_one(descriptor)) {
                bytes += PLAN_BYTES + operands * PLAN_OPERAND_BYTES;
                if let Some(Attribute::Text(text)) = descriptor.attribute("expr") {
                    bytes += text.len() * PLAN_TEXT_BYTES;
                }
            }
        }
        let mut room = Vec::<u8>::new();
        room.try_reserve_exact(bytes).map_err(|_| Error::OutOfHostMemory { bytes })?;
        // An allocation that nothing uses may be optimized away.
        std::hint::black_box(room);
        Ok(())
    }
}
