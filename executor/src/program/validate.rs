//! The one validation that every program goes through.

use std::collections::HashSet;

use stream_executor_sdk::ops::{Invalid, Op};
use stream_executor_sdk::{Operand, quoted};

use super::{BufferSpec, Node, Program, Role};
use crate::planning::library::normalize;
use crate::{Error, Result};

impl Program {
    /// Each thunk is checked before the next is asked for, so only valid ones pile up in memory.
    pub(super) fn new(
        buffers: Vec<BufferSpec>,
        given: impl ExactSizeIterator<Item = Result<Node>>,
    ) -> Result<Self> {
        if given.len() > Self::MAX_THUNKS {
            return Err(too_many_thunks());
        }
        let mut names = HashSet::new();
        for buffer in &buffers {
            if !names.insert(&buffer.name) {
                return Err(buffer_error(&buffer.name, "its name is given twice"));
            }
            let too_large = |reason| buffer_error(&buffer.name, Invalid::new("shape", reason));
            buffer.layout().validate().map_err(too_large)?;
        }
        let mut filled: Vec<_> = buffers.iter().map(|buffer| buffer.role.starts_filled()).collect();
        let mut thunks = Vec::with_capacity(given.len());
        for (position, node) in given.enumerate() {
            let mut node = node?;
            check_thunk(&mut node, &buffers, &mut filled)
                .map_err(|invalid| Error::program(node.place(position), invalid))?;
            thunks.push(node);
        }
        match buffers.iter().zip(filled).find(|(b, filled)| b.role == Role::Output && !filled) {
            Some((buffer, _)) => Err(buffer_error(&buffer.name, "no thunk writes this output")),
            None => Ok(Self { buffers, thunks }),
        }
    }
}

pub(super) fn too_many_thunks() -> Error {
    Error::program("`thunks`", format!("there are more than the limit of {}", Program::MAX_THUNKS))
}

pub(super) fn buffer_error(name: &str, reason: impl std::fmt::Display) -> Error {
    Error::program(format!("buffer {}", quoted(name)), reason)
}

/// Checks what does not depend on the other thunks. Gives the op, unless it is the host's own.
pub(crate) fn check_alone(node: &mut Node, buffers: &[BufferSpec]) -> Result<Option<Op>, Invalid> {
    normalize(&mut node.descriptor)?;
    for (operand, &buffer) in node.descriptor.operands.iter().zip(&node.buffers) {
        check_view(operand, &buffers[buffer])
            .map_err(|reason| Invalid::new(&operand.name, reason))?;
    }
    find_in_place(node, buffers)?;
    node.host.is_none().then(|| Op::parse(&node.descriptor)).transpose()
}

fn check_thunk(
    node: &mut Node,
    buffers: &[BufferSpec],
    filled: &mut [bool],
) -> Result<(), Invalid> {
    let op = check_alone(node, buffers)?;
    // With a `beta` of 0, `c` is named but not read.
    let unread = matches!(op, Some(Op::Gemm(gemm)) if gemm.c.is_none()).then_some("c");

    let operands = node.descriptor.operands.iter().zip(&node.buffers);
    for (operand, &buffer) in operands.clone().filter(|(operand, _)| !operand.is_written()) {
        if !filled[buffer] && unread != Some(&operand.name) {
            let reason =
                format!("reads {}, which no earlier thunk wrote", quoted(&buffers[buffer].name));
            return Err(Invalid::new(&operand.name, reason));
        }
    }
    operands
        .filter(|(operand, _)| operand.is_written())
        .for_each(|(_, &buffer)| filled[buffer] = true);
    Ok(())
}

fn check_view(operand: &Operand, buffer: &BufferSpec) -> Result<(), String> {
    let name = || quoted(&buffer.name);
    if ![buffer.dtype, buffer.dtype.real()].contains(&operand.dtype) {
        return Err(format!(
            "views {}, which holds {}, as {}",
            name(),
            buffer.dtype,
            operand.dtype
        ));
    }
    if operand.byte_range().end > buffer.bytes() {
        let size = buffer.bytes() / operand.dtype.size();
        return Err(format!(
            "is {}, which reaches past the {size} elements of {}",
            operand.layout,
            name()
        ));
    }
    if operand.is_written() && !buffer.role.is_writable() {
        return Err(format!("writes the {} {}, which is read-only", buffer.role.name(), name()));
    }
    Ok(())
}

/// Marks the read operands that are the very same view as a written one. Any other overlap with a
/// written view is an error.
fn find_in_place(node: &mut Node, buffers: &[BufferSpec]) -> Result<(), Invalid> {
    let operands = &mut node.descriptor.operands;
    for written in 0..operands.len() {
        for other in (0..operands.len()).filter(|&other| other != written) {
            let (target, operand) = (&operands[written], &operands[other]);
            if !target.is_written() || node.buffers[other] != node.buffers[written] {
                continue;
            }
            let (a, b) = (target.byte_range(), operand.byte_range());
            if a.start.max(b.start) >= a.end.min(b.end) {
                continue;
            }
            if operand.is_written() || node.host.is_some() || !operand.is_same_view(target) {
                let (target, buffer) =
                    (quoted(&target.name), quoted(&buffers[node.buffers[other]].name));
                let reason =
                    format!("overlaps {target}, which writes {buffer}; write to another buffer");
                return Err(Invalid::new(&operand.name, reason));
            }
            operands[other].same_as = Some(written);
        }
    }
    Ok(())
}
