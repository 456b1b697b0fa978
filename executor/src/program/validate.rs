//! The one validation that every program goes through.

use std::collections::HashSet;
use std::fmt::Display;
use std::panic::Location;

use stream_executor_sdk::ops::{Fused, Invalid, Op};
use stream_executor_sdk::{Operand, quoted};

use super::{BufferSpec, Node, Program, Role, custom_call, unwritten};
use crate::base::ranges::overlap;
use crate::planning::descriptor::normalize;
use crate::{Error, Result};

/// The line of the host's source that added each buffer and each thunk. A file has none.
#[derive(Default)]
pub(super) struct SourceLines {
    pub buffers: Vec<&'static Location<'static>>,
    pub thunks: Vec<&'static Location<'static>>,
}

impl SourceLines {
    fn buffer_error(&self, index: usize, buffer: &BufferSpec, reason: impl Display) -> Error {
        error_at(self.buffers.get(index).copied(), buffer_place(&buffer.name), reason)
    }

    fn thunk_error(&self, position: usize, node: &Node, reason: impl Display) -> Error {
        error_at(self.thunks.get(position).copied(), node.place(position), reason)
    }
}

fn error_at(line: Option<&Location<'_>>, place: String, reason: impl Display) -> Error {
    match line {
        Some(line) => Error::program(format!("{line}: {place}"), reason),
        None => Error::program(place, reason),
    }
}

/// How an error names a buffer.
pub(super) fn buffer_place(name: &str) -> String {
    format!("buffer {}", quoted(name))
}

impl Program {
    /// Validates a program. Each thunk is checked before the next is taken from `given`, so only
    /// valid ones pile up in memory.
    pub(super) fn new(
        buffers: Vec<BufferSpec>,
        given: impl ExactSizeIterator<Item = Result<Node>>,
        lines: &SourceLines,
    ) -> Result<Self> {
        check_thunk_count(given.len(), lines)?;
        check_buffers(&buffers, lines)?;

        let mut filled: Vec<_> = buffers.iter().map(|buffer| buffer.role.starts_filled()).collect();
        let mut thunks = Vec::with_capacity(given.len());
        for (position, node) in given.enumerate() {
            let mut node = node?;
            check_thunk(&mut node, &buffers, &mut filled)
                .map_err(|invalid| lines.thunk_error(position, &node, invalid))?;
            thunks.push(node);
        }
        for (index, buffer) in buffers.iter().enumerate() {
            if buffer.role == Role::Output && !filled[index] {
                return Err(lines.buffer_error(index, buffer, "no thunk writes this output"));
            }
        }

        let program = Self { buffers, thunks };
        if let Some(read) = unwritten::find(&program) {
            let node = &program.thunks[read.position];
            return Err(lines.thunk_error(read.position, node, read.invalid));
        }
        Ok(program)
    }
}

pub(super) fn check_thunk_count(count: usize, lines: &SourceLines) -> Result<()> {
    if count > Program::MAX_THUNKS {
        let first_too_many = lines.thunks.get(Program::MAX_THUNKS).copied();
        let reason = format!("there are more than the limit of {} thunks", Program::MAX_THUNKS);
        return Err(error_at(first_too_many, "`thunks`".to_owned(), reason));
    }
    Ok(())
}

fn check_buffers(buffers: &[BufferSpec], lines: &SourceLines) -> Result<()> {
    let mut names = HashSet::new();
    for (index, buffer) in buffers.iter().enumerate() {
        if !names.insert(&buffer.name) {
            return Err(lines.buffer_error(index, buffer, "its name is given twice"));
        }
        if let Err(reason) = buffer.layout().validate() {
            return Err(lines.buffer_error(index, buffer, Invalid::new("shape", reason)));
        }
    }
    Ok(())
}

/// Checks a thunk that the compiler has made. Unlike a program's, it may have an epilogue.
pub(crate) fn check_compiled(node: &mut Node, buffers: &[BufferSpec]) -> Result<(), Invalid> {
    check_operands(node, buffers)?;
    if node.is_of_the_format() && Fused::parse(&node.descriptor)?.is_none() {
        Op::parse(&node.descriptor)?;
    }
    Ok(())
}

/// Checks what depends neither on the other thunks nor on the op.
fn check_operands(node: &mut Node, buffers: &[BufferSpec]) -> Result<(), Invalid> {
    if let Some(kind) = &node.custom_kind {
        custom_call::check(kind, &node.descriptor)?;
    }
    normalize(&mut node.descriptor)?;
    for (operand, buffer) in node.operands() {
        check_view(operand, &buffers[buffer])
            .map_err(|reason| Invalid::new(&operand.name, reason))?;
    }
    find_in_place(node, buffers)
}

/// Checks the next thunk, and marks the buffers that it writes in `filled`.
fn check_thunk(
    node: &mut Node,
    buffers: &[BufferSpec],
    filled: &mut [bool],
) -> Result<(), Invalid> {
    check_operands(node, buffers)?;
    // Plugins trust the descriptor of any op of the format, so a custom call with such a target
    // is checked as that op.
    let op = node.is_of_the_format().then(|| Op::parse(&node.descriptor)).transpose()?;
    // With a `beta` of 0, a product names `c` but does not read it.
    let ignores_c = matches!(op, Some(Op::Gemm(gemm)) if gemm.c.is_none());

    for (operand, buffer) in node.operands() {
        let is_ignored = ignores_c && operand.name == "c";
        if !operand.is_written() && !is_ignored && !filled[buffer] {
            let reason =
                format!("reads {}, which no earlier thunk wrote", quoted(&buffers[buffer].name));
            return Err(Invalid::new(&operand.name, reason));
        }
    }
    for (operand, buffer) in node.operands() {
        if operand.is_written() {
            filled[buffer] = true;
        }
    }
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
        if !operands[written].is_written() {
            continue;
        }
        let buffer = node.buffers[written];
        for other in 0..operands.len() {
            let target = &operands[written];
            let operand = &operands[other];
            let shares_buffer = other != written && node.buffers[other] == buffer;
            if !shares_buffer || !overlap(&target.byte_range(), &operand.byte_range()) {
                continue;
            }
            if operand.is_written() || node.host.is_some() || !operand.is_same_view(target) {
                let reason = format!(
                    "overlaps {}, which writes {}; write to another buffer",
                    quoted(&target.name),
                    quoted(&buffers[buffer].name)
                );
                return Err(Invalid::new(&operand.name, reason));
            }
            operands[other].same_as = Some(written);
        }
    }
    Ok(())
}
