//! Finds a read of an element that no thunk wrote, whose value reaches a result of the program.
//!
//! The search refuses a program only with a witness: one unwritten element, and a chain of thunks
//! that surely carries it into an output, state or `inout` buffer. So a program may still compute
//! on padding that it later slices off, masks or overwrites.
//!
//! The search works on views, so its cost does not grow with the size of a buffer. It gives up
//! when its [`Budget`] is spent, and the program is then accepted.

mod budget;
mod coverage;
mod expression;
mod flow;
mod ops;
mod region;
mod trace;

use budget::Budget;
use coverage::Coverage;
use stream_executor_sdk::ops::Invalid;
use stream_executor_sdk::quoted;
use trace::Tracer;

use super::{BufferSpec, Program};

/// A read that makes a result of the program undefined.
pub(super) struct UnwrittenRead {
    /// The position of the thunk that reads.
    pub position: usize,
    pub invalid: Invalid,
}

/// The first such read that can be shown. All else about `program` has been validated.
pub(super) fn find(program: &Program) -> Option<UnwrittenRead> {
    let mut coverage: Vec<_> = program.buffers.iter().map(Coverage::at_start).collect();
    let mut budget = Budget::new(program.thunks.len());
    // Most programs write each buffer whole, and never need a tracer.
    let mut tracer = None;

    for (position, node) in program.thunks.iter().enumerate() {
        let reads_partly_written = node
            .operands()
            .any(|(operand, buffer)| !operand.is_written() && !coverage[buffer].is_whole());
        if reads_partly_written {
            let tracer = tracer.get_or_insert_with(|| Tracer::new(program));
            if let Some(invalid) = check_reads(program, position, &coverage, tracer, &mut budget) {
                return Some(UnwrittenRead { position, invalid });
            }
        }
        for (operand, buffer) in node.operands() {
            if operand.is_written() {
                coverage[buffer].add(operand, &program.buffers[buffer]);
            }
        }
    }
    None
}

/// Looks for a witness among the elements that the thunk at `position` reads.
fn check_reads(
    program: &Program,
    position: usize,
    coverage: &[Coverage],
    tracer: &Tracer<'_>,
    budget: &mut Budget,
) -> Option<Invalid> {
    let node = &program.thunks[position];
    for flow in tracer.flows(position) {
        let buffer = node.buffers[flow.input];
        budget.start_search();
        let mut gaps = coverage[buffer].gaps(&flow.from);
        let mut trace = tracer.trace();
        while let Some(address) = gaps.next(budget) {
            if let Some(result) = trace.result_reached(position, flow, address, budget) {
                let reason = describe(&program.buffers[buffer], address, &program.buffers[result]);
                return Some(Invalid::new(&node.descriptor.operands[flow.input].name, reason));
            }
        }
    }
    None
}

fn describe(buffer: &BufferSpec, address: usize, result: &BufferSpec) -> String {
    let element = if buffer.dtype.is_complex() { address / 2 } else { address };
    let index: Vec<_> =
        buffer.layout().axes().map(|(size, stride)| element / stride % size).collect();
    format!(
        "reads element {index:?} of {}, which no earlier thunk wrote, and its value reaches the {} \
         {}; write that element first, or read a smaller view",
        quoted(&buffer.name),
        result.role.name(),
        quoted(&result.name)
    )
}
