//! Removes an instruction that computes what an earlier one has, from the same values.

use std::collections::HashMap;

use crate::compiler::graph::{Edge, Graph, Instruction, ValueId};
use crate::compiler::uses::Uses;
use crate::{Attribute, DType, Layout, Pass};

/// A result of this size is shared however long that keeps it alive.
const SMALL_BYTES: usize = 64 << 10;
/// A larger one is kept for at most this many instructions after its last reader. A program may
/// compute it again in order to save memory.
const MAX_DISTANCE: usize = 16;

/// The instruction whose results stand for those of its repeats.
#[derive(Clone, Copy)]
struct Original {
    index: usize,
    /// The last instruction that reads one of those results.
    last_use: usize,
}

/// All that decides the results of a pure instruction.
#[derive(PartialEq, Eq, Hash)]
struct Computation<'g> {
    op: &'g str,
    attributes: &'g [(String, Attribute)],
    operands: Vec<OperandKey<'g>>,
}

#[derive(PartialEq, Eq, Hash)]
struct OperandKey<'g> {
    name: &'g str,
    view: &'g Layout,
    /// The value of an operand that is read.
    source: Option<ValueId>,
    /// The type of its buffer, which decides what views a reader may take of a result.
    buffer_type: DType,
}

pub(super) fn run(graph: &mut Graph<'_>) {
    let uses = Uses::of(graph);
    // The value that stands for each value.
    let mut canonical: Vec<_> = (0..graph.value_count()).map(ValueId).collect();
    let mut is_repeat = vec![false; graph.instructions.len()];
    // Whether each value may have an equal that another instruction computes.
    let mut may_repeat = vec![false; graph.value_count()];
    let mut known = HashMap::new();

    for (index, instruction) in graph.instructions.iter().enumerate() {
        // An instruction that is the only reader of a value with no equal is not even hashed.
        let is_private = |value: ValueId| !may_repeat[value.0] && uses[value].readers.len() == 1;
        let has_private_input = instruction.reads().any(|edge| is_private(edge.value));
        if has_private_input || !can_be_shared(instruction, &uses) {
            continue;
        }
        for edge in instruction.writes() {
            may_repeat[edge.value.0] = true;
        }
        let key = |edge| operand_key(graph, edge, &canonical);
        let computation = Computation {
            op: instruction.op,
            attributes: &instruction.attributes,
            operands: instruction.edges.iter().map(key).collect(),
        };
        let last_readers = instruction.writes().filter_map(|edge| uses[edge.value].readers.last());
        let own = Original { index, last_use: last_readers.copied().max().unwrap_or(index) };
        let original = known.entry(computation).or_insert(own);
        let is_small =
            instruction.writes().all(|it| graph.spec_of(it.value).bytes() <= SMALL_BYTES);
        let is_near = index <= original.last_use + MAX_DISTANCE;
        if original.index == index || !(is_small || is_near) {
            *original = own;
            continue;
        }
        is_repeat[index] = true;
        original.last_use = original.last_use.max(own.last_use);
        let earlier_writes = graph.instructions[original.index].writes();
        for (write, earlier) in instruction.writes().zip(earlier_writes) {
            canonical[write.value.0] = earlier.value;
        }
    }

    graph.remove(&is_repeat, Pass::CommonSubexpressions);
    for edge in graph.instructions.iter_mut().flat_map(|instruction| &mut instruction.edges) {
        edge.value = canonical[edge.value.0];
    }
}

/// Whether its attributes describe it fully, and its results stay in temporaries of their own.
fn can_be_shared(instruction: &Instruction<'_>, uses: &Uses) -> bool {
    let is_lasting = |edge: &Edge<'_>| edge.replaces_buffer() && uses[edge.value].is_final_temp();
    instruction.is_pure()
        && instruction.built_expression.is_none()
        && instruction.writes().all(is_lasting)
}

fn operand_key<'g>(graph: &Graph<'_>, edge: &'g Edge<'_>, canonical: &[ValueId]) -> OperandKey<'g> {
    OperandKey {
        name: &edge.name,
        view: &edge.view,
        source: (!edge.is_write()).then(|| canonical[edge.value.0]),
        buffer_type: graph.spec_of(edge.value).dtype,
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_keeps, assert_rewrites};
    use super::run;
    use crate::{DType::F32, ProgramBuilder};

    #[test]
    fn a_repeated_chain_is_computed_once() {
        let p = ProgramBuilder::new();
        let x = p.input("x", F32, [4]);
        p.output("y", x.map("exp(x)").softmax() + x.map("exp(x)").softmax());
        assert_rewrites(
            p,
            run,
            &[
                "%6 = map(x: %0 `x`, `exp(x)`) from thunk 0",
                "%7 = softmax(x: %6) from thunk 1",
                "%8 = map(x: %0 `x`, `exp(x)`) from thunk 2",
                "%9 = softmax(x: %8) from thunk 3",
                "%10 `y` = map(a: %7, b: %9, `a+b`) from thunk 4",
            ],
            &[
                "%6 = map(x: %0 `x`, `exp(x)`) from thunk 0",
                "%7 = softmax(x: %6) from thunk 1",
                "%10 `y` = map(a: %7, b: %7, `a+b`) from thunk 4",
            ],
        );
    }

    #[test]
    fn the_same_op_on_another_view_or_on_a_later_value_stays() {
        let p = ProgramBuilder::new();
        let state = p.state("s", F32, [4, 4]);
        let before = state.softmax() + state.transpose().softmax();
        state.assign(before);
        p.output("y", state.softmax() + before);
        assert_keeps(p, run);
    }

    #[test]
    fn a_large_result_is_computed_again_long_after_its_last_use() {
        let p = ProgramBuilder::new();
        let x = p.input("x", F32, [1 << 20]);
        let later = (0..20).fold(x.softmax().sum([0]), |sum, _| sum + 1.0);
        p.output("y", x.softmax() * later);
        assert_keeps(p, run);
    }

    #[test]
    fn a_result_that_is_changed_in_place_is_not_shared() {
        let p = ProgramBuilder::new();
        let x = p.input("x", F32, [2, 4]);
        let changed = x.softmax();
        changed.at(0, 0).assign(x.at(0, 1));
        p.output("y", x.softmax() + changed);
        assert_keeps(p, run);
    }
}
