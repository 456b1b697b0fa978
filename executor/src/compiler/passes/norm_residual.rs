//! Has a `norm` add its own residual, where a `map` before it does nothing else.
//!
//! If the sum has other readers, as in a transformer that normalizes first, the norm writes it too.

use stream_executor_sdk::expr::Binary;

use crate::Pass;
use crate::compiler::expression::Term;
use crate::compiler::graph::{Edge, Graph, Instruction, Tensor};
use crate::compiler::lower::to_node;
use crate::compiler::trace::Trace;
use crate::compiler::uses::Uses;
use crate::compiler::views::{has_dense_rows, is_broadcast};

/// The summands have to live until the norm, so that may be only this many instructions later.
const MAX_DISTANCE: usize = 16;

pub(super) fn run(graph: &mut Graph<'_>) {
    if !graph.instructions.iter().any(|instruction| instruction.is_op("norm")) {
        return;
    }
    let uses = Uses::of(graph);
    let mut is_merged = vec![false; graph.instructions.len()];
    for index in 0..graph.instructions.len() {
        let norm = &graph.instructions[index];
        let Some(x) = norm.edge("x").filter(|_| norm.is_op("norm")) else { continue };
        let Some(source) = uses[x.value].definition else { continue };
        let Some(mut merged) = merge(graph, &uses, source, index) else { continue };
        merged.origins.insert_many(0, std::mem::take(&mut graph.instructions[source].origins));
        graph.instructions[index] = merged;
        is_merged[source] = true;
    }
    graph.remove(&is_merged, Pass::Norms);
}

/// The norm at `index`, doing the work of the instruction at `source` that writes its input.
fn merge<'p>(
    graph: &Graph<'p>,
    uses: &Uses,
    source: usize,
    index: usize,
) -> Option<Instruction<'p>> {
    let norm = &graph.instructions[index];
    let map = &graph.instructions[source];
    let x = norm.edge("x")?;
    let sum = &uses[x.value];
    if norm.is_pinned || map.is_pinned || index - source > MAX_DISTANCE {
        return None;
    }
    let reads_all = x.view.is_dense() && x.view.len() == map.edge("out")?.view.len();
    let reads_once = norm.reads().filter(|edge| edge.value == x.value).count() == 1;
    if !reads_all || !reads_once || sum.readers.first() != Some(&index) {
        return None;
    }

    let mut trace = Trace::new(graph, uses, index);
    let input = trace.input(x.value, x.view.as_ref().clone())?;
    let definition = trace.definition(input)?;
    let Term::Binary(Binary::Add, summands) = trace.terms.get(definition) else { return None };
    let has_own_rows = |it: &&Tensor| has_dense_rows(&it.view) && !is_broadcast(&it.view);
    let mut merged = norm.clone();
    merged.edges.retain(|edge| edge.name != "x");
    for (place, name) in ["x", "residual"].into_iter().enumerate() {
        let summand = trace.tensor(summands[place]).filter(has_own_rows)?;
        merged.edges.insert(place, summand.clone().read_as(name));
    }
    if sum.escapes || sum.readers.len() > 1 {
        merged.edges.push(Edge::write("sum", x.view.as_ref().clone(), x.value));
    }
    merged.is_rewritten = true;
    // Validation refuses a field that the norm already had, and a summand of another type.
    to_node(graph, &merged).is_ok().then_some(merged)
}

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_keeps, assert_leaves};
    use super::run;
    use crate::{DType::F32, ProgramBuilder};

    #[test]
    fn a_norm_adds_the_residual_and_writes_a_sum_that_is_read_again() {
        let p = ProgramBuilder::new();
        let x = p.input("x", F32, [2, 4]);
        let sum = x + x.softmax();
        p.output("y", (sum.rms_norm().emit() + sum).rms_norm().emit());
        assert_leaves(
            p,
            run,
            &[
                "%6 = softmax(x: %0 `x`) from thunk 0",
                "%8, %7 = norm(x: %0 `x`, residual: %6, mode: `rms`) from thunk 1, 2",
                "%10 `y` = norm(x: %8, residual: %7, mode: `rms`) from thunk 3, 4",
            ],
        );
    }

    #[test]
    fn a_sum_that_is_read_first_or_that_broadcasts_stays() {
        let p = ProgramBuilder::new();
        let x = p.input("x", F32, [2, 4]);
        let sum = x + x.softmax();
        p.output("early", sum.softmax());
        p.output("y", sum.rms_norm().emit());
        p.output("z", (x + x.at(0, 0)).rms_norm().emit());
        assert_keeps(p, run);
    }
}
