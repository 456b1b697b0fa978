//! Removes a copy into a temporary, where its readers can take a view of its source instead.

use std::borrow::Cow;

use crate::compiler::expression::Term;
use crate::compiler::graph::{Graph, Instruction, Tensor, ValueId};
use crate::compiler::lower::to_node;
use crate::compiler::uses::Uses;
use crate::compiler::views::{VECTOR_BYTES, compose};
use crate::program::Role;
use crate::{Layout, Pass};

/// A part of a larger temporary keeps all of that alive, so it is viewed only this many
/// instructions after the copy.
const MAX_DISTANCE: usize = 16;

/// An instruction that fills a temporary with the elements of a view.
struct CopyOp {
    source: ValueId,
    /// The source's element for each of the result's.
    view: Layout,
    result: ValueId,
}

pub(super) fn run(graph: &mut Graph<'_>) {
    remove_copies(graph, Pass::CopyElimination);
}

/// Removes the copies, and notes that as the work of `pass`.
pub(super) fn remove_copies(graph: &mut Graph<'_>, pass: Pass) {
    let uses = Uses::of(graph);
    let mut is_removed = vec![false; graph.instructions.len()];
    for (index, is_removed) in is_removed.iter_mut().enumerate() {
        let Some(copy) = CopyOp::of(&graph.instructions[index], &uses) else { continue };
        if !copy.is_worth_removing(graph, &uses, index) {
            continue;
        }
        let readers = &uses[copy.result].readers;
        let rewritten = readers.iter().map(|&reader| copy.bypass(graph, &uses, reader));
        let Some(rewritten) = rewritten.collect::<Option<Vec<_>>>() else { continue };
        for (&reader, instruction) in readers.iter().zip(rewritten) {
            graph.instructions[reader] = instruction;
        }
        *is_removed = true;
    }
    graph.remove(&is_removed, pass);
}

/// What an instruction copies, in the shape of its result, if it does nothing else.
pub(super) fn copied(instruction: &Instruction<'_>) -> Option<Tensor> {
    let input = instruction.reads().next()?;
    let out = instruction.edge("out")?;
    if out.view.is_empty() || input.view.dtype != out.view.dtype {
        return None;
    }
    let expression = instruction.expression()?;
    if instruction.reads().count() > 1 || expression.term(expression.root) != Term::Input(0) {
        return None;
    }
    Some(Tensor { value: input.value, view: input.view.broadcast(&out.view.shape)? })
}

impl CopyOp {
    fn of(instruction: &Instruction<'_>, uses: &Uses) -> Option<Self> {
        let Tensor { value, view } = copied(instruction)?;
        let out = instruction.edge("out")?;
        if !out.replaces_buffer() || !uses[out.value].is_final_temp() {
            return None;
        }
        Some(Self { source: value, view, result: out.value })
    }

    /// Whether reading the source costs no more than making and reading the copy at `index`.
    fn is_worth_removing(&self, graph: &Graph<'_>, uses: &Uses, index: usize) -> bool {
        let readers = &uses[self.result].readers;
        let source = graph.spec_of(self.source);
        let is_part_of_temp =
            source.role == Role::Temp && source.bytes() > graph.spec_of(self.result).bytes();
        if is_part_of_temp && readers.last().is_some_and(|last| last - index > MAX_DISTANCE) {
            return false;
        }
        if self.view.is_dense() && self.view.byte_range().start.is_multiple_of(VECTOR_BYTES) {
            return true;
        }
        // A library may stage any other view, which repeats the copy for each reader. A copy of a
        // constant is better folded.
        let [reader] = readers[..] else { return false };
        let reader = &graph.instructions[reader];
        let has_dense_rows = self.view.strides.last() == Some(&1);
        let reads_well = has_dense_rows || reader.is_op("map") || reader.is_op("gemm");
        source.role != Role::Constant && reads_well
    }

    /// The instruction at `index`, reading the source where it read the copy.
    fn bypass<'p>(&self, graph: &Graph<'p>, uses: &Uses, index: usize) -> Option<Instruction<'p>> {
        let reader = &graph.instructions[index];
        // Only the ops of the format are known to take every view.
        if reader.is_pinned || !reader.is_pure() || !uses[self.source].outlasts(index) {
            return None;
        }
        let mut reader = reader.clone();
        for edge in reader.edges.iter_mut().filter(|edge| edge.value == self.result) {
            edge.view = Cow::Owned(compose(&self.view, &edge.view)?);
            edge.value = self.source;
        }
        reader.is_rewritten = true;
        to_node(graph, &reader).is_ok().then_some(reader)
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_keeps, assert_rewrites};
    use super::*;
    use crate::{DType::F32, ProgramBuilder};

    #[test]
    fn a_product_reads_the_transposed_source_of_a_chain_of_copies() {
        let p = ProgramBuilder::new();
        let x = p.input("x", F32, [4, 4]);
        p.output("y", x.matmul(x.transpose().map("x").map("x")).emit());
        assert_rewrites(
            p,
            run,
            &[
                "%4 = map(x: %0 `x`, `x`) from thunk 0",
                "%5 = map(x: %4, `x`) from thunk 1",
                "%6 `y` = gemm(a: %0 `x`, b: %5) from thunk 2",
            ],
            &["%6 `y` = gemm(a: %0 `x`, b: %0 `x`) from thunk 2"],
        );
    }

    #[test]
    fn a_copy_stays_if_its_source_changes_before_it_is_read() {
        let p = ProgramBuilder::new();
        let state = p.state("s", F32, [4]);
        let saved = state.map("x");
        state.assign(p.input("x", F32, [4]));
        p.output("y", saved.softmax());
        assert_keeps(p, run);
    }

    #[test]
    fn a_transposing_copy_stays_if_it_has_two_readers_or_is_flattened() {
        let p = ProgramBuilder::new();
        let x = p.input("x", F32, [4, 4]);
        let shared = x.transpose().map("x");
        p.output("y", (shared * 2.0).matmul(shared).emit());
        p.output("z", x.transpose().map("x").reshape([16]) * 2.0);
        assert_keeps(p, run);
    }
}
