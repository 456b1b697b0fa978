//! Has an instruction write its result where a copy would put it, as in a part of a concatenation.

use std::borrow::Cow;

use super::copy_elimination::copied;
use crate::compiler::graph::{Edge, Graph, Instruction, ValueId};
use crate::compiler::lower::to_node;
use crate::compiler::uses::Uses;
use crate::compiler::views::{compose, has_dense_rows};
use crate::program::Role;
use crate::{Layout, Pass};

/// The ops that read and write rows with gaps between them as quickly as dense ones.
const TAKES_ANY_ROWS: &[&str] =
    &["map", "gemm", "norm", "softmax", "attention", "pool", "gather", "resize"];

/// An instruction as it is once the result has moved, and its index.
type Rewrite<'p> = (usize, Instruction<'p>);

pub(super) fn run(graph: &mut Graph<'_>) {
    let uses = Uses::of(graph);
    let mut is_removed = vec![false; graph.instructions.len()];
    // The last instruction so far that names each buffer.
    let mut last_use = vec![None; graph.buffers.len()];
    for index in 0..graph.instructions.len() {
        let mut users = vec![index];
        // The uses of a value that a removed copy wrote are out of date.
        let is_moved =
            |edge: &Edge<'_>| uses[edge.value].definition.is_some_and(|it| is_removed[it]);
        if !graph.instructions[index].reads().any(is_moved)
            && let Some(rewrites) = place(graph, &uses, &last_use, index)
        {
            users = rewrites.iter().map(|&(user, _)| user).collect();
            for (user, instruction) in rewrites {
                graph.instructions[user] = instruction;
            }
            is_removed[index] = true;
        }
        for user in users {
            for edge in &graph.instructions[user].edges {
                let last = &mut last_use[graph.buffer_of(edge.value)];
                *last = Some(user).max(*last);
            }
        }
    }
    graph.remove(&is_removed, Pass::Placement);
}

/// The writer and the other readers of what the instruction at `index` copies, if they can use its
/// destination instead.
fn place<'p>(
    graph: &Graph<'p>,
    uses: &Uses,
    last_use: &[Option<usize>],
    index: usize,
) -> Option<Vec<Rewrite<'p>>> {
    let copy = &graph.instructions[index];
    let source = copied(copy).filter(|_| !copy.is_pinned)?;
    let destination = copy.edge("out")?;
    let source_uses = &uses[source.value];
    let first = source_uses.definition?;
    let writer = &graph.instructions[first];
    let written = writer.writes().find(|edge| edge.value == source.value)?;
    let is_whole = source.view.is_writable() && source.view.len() == written.view.len();
    if !is_whole || !written.replaces_buffer() || !source_uses.is_final_temp() {
        return None;
    }
    // From the writer to the copy, the destination has to be free.
    let is_free = last_use[graph.buffer_of(destination.value)].is_none_or(|last| last < first);
    let is_temp = graph.spec_of(destination.value).role == Role::Temp;
    if !is_free || !is_temp || source_uses.readers.last() != Some(&index) {
        return None;
    }

    // The destination's element for each of the source's, in their order in memory.
    let moved = destination.view.with_axes(source.view.axes_by_stride());
    let users = [first].into_iter().chain(source_uses.readers.iter().copied());
    let rewrite = |user: usize| {
        let instruction = &graph.instructions[user];
        // Initialize looks for an overflow in the whole buffer that such an instruction writes.
        let is_fixed = instruction.is_pinned || instruction.may_overflow || !instruction.is_pure();
        if is_fixed || instruction.stage != copy.stage {
            return None;
        }
        let rewritten = redirected(instruction, source.value, &moved, destination)?;
        to_node(graph, &rewritten).is_ok().then_some((user, rewritten))
    };
    users.filter(|&user| user != index).map(rewrite).collect()
}

/// `instruction`, with each of its views of `source` moved into the destination of a copy.
fn redirected<'p>(
    instruction: &Instruction<'p>,
    source: ValueId,
    moved: &Layout,
    destination: &Edge<'p>,
) -> Option<Instruction<'p>> {
    let mut rewritten = instruction.clone();
    for edge in rewritten.edges.iter_mut().filter(|edge| edge.value == source) {
        let view = compose(moved, &edge.view)?;
        // A vendor's convolution needs a dense copy. For its result, that only replaces the removed one.
        let is_convolved = edge.is_write() && instruction.op.starts_with("conv");
        let takes_rows = TAKES_ANY_ROWS.contains(&instruction.op) || is_convolved;
        if !(view.is_dense() || (takes_rows && has_dense_rows(&view))) {
            return None;
        }
        edge.view = Cow::Owned(view);
        edge.value = destination.value;
        edge.keeps = destination.keeps.filter(|_| edge.is_write());
    }
    rewritten.is_rewritten = true;
    Some(rewritten)
}

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_keeps, assert_leaves};
    use super::run;
    use crate::{DType::F32, ProgramBuilder};

    #[test]
    fn the_parts_of_a_concatenation_are_written_in_place() {
        let p = ProgramBuilder::new();
        let x = p.input("x", F32, [4, 4]);
        let first = x.softmax();
        let second = first.softmax().matmul(x).emit();
        p.output("y", p.concat(1, &[first, second]).softmax());
        assert_leaves(
            p,
            run,
            &[
                "%9 over %4 = softmax(x: %0 `x`) from thunk 0",
                "%7 = softmax(x: %9) from thunk 1",
                "%10 over %9 = gemm(a: %7, b: %0 `x`) from thunk 2",
                "%11 `y` = softmax(x: %10) from thunk 5",
            ],
        );
    }

    #[test]
    fn a_result_that_is_checked_for_overflow_keeps_its_own_buffer() {
        let p = ProgramBuilder::new();
        let x = p.input("x", F32, [4, 4]);
        p.output("y", p.concat(1, &[x * 2.0, x]).softmax());
        assert_keeps(p, |graph| {
            graph.instructions[0].may_overflow = true;
            run(graph);
            graph.instructions[0].may_overflow = false;
        });
    }

    #[test]
    fn a_copy_stays_if_it_would_scatter_rows_or_its_source_is_read_later() {
        let p = ProgramBuilder::new();
        let x = p.input("x", F32, [4, 4]);
        p.output("transposed", x.softmax().transpose().map("x").softmax());
        let part = x.matmul(x).emit();
        p.output("joined", p.concat(1, &[part, x]).softmax());
        p.output("later", part.softmax());
        assert_keeps(p, run);
    }
}
