//! Merges a `map` with the instruction that makes one of its inputs, when nothing else reads that.
//!
//! This file finds the pairs. Two maps become one in [`merge_maps`], and a map becomes the
//! [`epilogue`] of a product.

use super::{epilogue, merge_maps};
use crate::base::headroom::Headroom;
use crate::compiler::graph::{Graph, Instruction, ValueId};
use crate::compiler::uses::Uses;
use crate::{Layout, Pass, Result};

/// The producer moves to the place of its consumer, and its inputs have to live that much longer.
/// So the two may be only this many instructions apart.
const MAX_DISTANCE: usize = 16;

/// An instruction, and the `map` that is the only reader of its result.
#[derive(Clone, Copy)]
pub(super) struct Pair<'g, 'p> {
    pub producer: &'g Instruction<'p>,
    pub consumer: &'g Instruction<'p>,
    /// What the producer writes. The consumer reads each of its elements once.
    pub value: ValueId,
}

pub(super) fn run(graph: &mut Graph<'_>) -> Result<()> {
    merge_pairs(graph, Pass::Fusion, |graph, pair, read| {
        if pair.producer.is_op("map") {
            merge_maps::merge(graph, pair, read)
        } else if read.is_dense() {
            epilogue::merge(graph, pair)
        } else {
            None
        }
    })
}

/// Replaces each pair for which `merge` gives one instruction. It is also given the consumer's view
/// of the producer's result.
pub(super) fn merge_pairs<'p>(
    graph: &mut Graph<'p>,
    pass: Pass,
    merge: impl Fn(&Graph<'p>, Pair<'_, 'p>, &Layout) -> Option<Instruction<'p>>,
) -> Result<()> {
    let headroom = Headroom::new(graph.instructions.len());
    let uses = Uses::of(graph);
    // The latest instruction so far that writes each buffer.
    let mut last_write = vec![0; graph.buffers.len()];
    let mut is_merged = vec![false; graph.instructions.len()];

    for index in 0..graph.instructions.len() {
        headroom.check(index)?;
        let inputs: Vec<_> = graph.instructions[index].reads().map(|edge| edge.value).collect();
        for value in inputs {
            let Some(source) = uses[value].definition else { continue };
            let is_private = uses[value].readers.len() == 1 && !uses[value].escapes;
            if !is_private || is_merged[source] || index - source > MAX_DISTANCE {
                continue;
            }
            let producer = &graph.instructions[source];
            let consumer = &graph.instructions[index];
            let is_unchanged = |value| last_write[graph.buffer_of(value)] <= source;
            if !producer.reads().all(|edge| is_unchanged(edge.value)) {
                continue;
            }
            let pair = Pair { producer, consumer, value };
            let Some(mut merged) = view_of_result(pair).and_then(|read| merge(graph, pair, &read))
            else {
                continue;
            };
            // The producer is emptied now, or a chain would keep a copy of each of its prefixes.
            let producer = &mut graph.instructions[source];
            producer.edges = Vec::new();
            producer.built_expression = None;
            merged.origins = std::mem::take(&mut producer.origins);
            merged.origins.append(&mut graph.instructions[index].origins);
            merged.is_rewritten = true;
            graph.instructions[index] = merged;
            is_merged[source] = true;
        }
        for edge in graph.instructions[index].writes() {
            last_write[graph.buffer_of(edge.value)] = index;
        }
    }
    graph.remove(&is_merged, pass);
    Ok(())
}

/// The consumer's view of the producer's result, if the two really are a [`Pair`].
fn view_of_result(pair: Pair<'_, '_>) -> Option<Layout> {
    let Pair { producer, consumer, value } = pair;
    if !consumer.is_op("map") || producer.stage != consumer.stage {
        return None;
    }
    if producer.is_pinned || consumer.is_pinned {
        return None;
    }
    let made = producer.edge("out").filter(|out| out.value == value && out.replaces_buffer())?;
    let out_shape = &consumer.edge("out")?.view.shape;
    let mut reads = consumer.reads().filter(|edge| edge.value == value);
    let view = reads.next()?.view.broadcast(out_shape)?;
    let is_same = |other: &Layout| other.is_same_view(&view);
    if !reads.all(|edge| edge.view.broadcast(out_shape).as_ref().is_some_and(is_same)) {
        return None;
    }
    if view.dtype != made.view.dtype || !view.is_writable() || view.len() != made.view.len() {
        return None;
    }
    Some(view)
}

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_keeps, assert_rewrites};
    use super::Graph;
    use crate::{DType::F16, DType::F32, ProgramBuilder};

    fn run(graph: &mut Graph<'_>) {
        super::run(graph).unwrap();
    }

    #[test]
    fn a_chain_of_maps_that_ignore_their_inputs_is_cut_like_any_other() {
        let p = ProgramBuilder::new();
        p.output("y", (0..1000).fold(p.input("x", F32, [4]), |x, n| x.map(&n.to_string())));
        let program = p.build().unwrap();
        let mut graph = Graph::from_program(&program, &Default::default()).unwrap();
        run(&mut graph);
        assert!(graph.instructions.iter().all(|merged| merged.origins.len() < 200));
    }

    #[test]
    fn two_maps_become_one_that_still_rounds_between_them() {
        let p = ProgramBuilder::new();
        let x = p.input("x", F16, [4]);
        p.output("y", x.map("exp(x)") * x);
        assert_rewrites(
            p,
            run,
            &[
                "%3 = map(x: %0 `x`, `exp(x)`) from thunk 0",
                "%4 `y` = map(a: %3, b: %0 `x`, `a*b`) from thunk 1",
            ],
            &["%4 `y` = map(x0: %0 `x`, `round_f16(exp(x0))*x0`) from thunk 0, 1"],
        );
    }

    #[test]
    fn a_bias_and_an_activation_become_the_epilogue_of_a_product() {
        let p = ProgramBuilder::new();
        let x = p.input("x", F32, [4, 4]);
        let biased = x.matmul(x).emit() + p.input("bias", F32, [4]);
        p.output("y", biased.map("relu(x)"));
        assert_rewrites(
            p,
            run,
            &[
                "%5 = gemm(a: %0 `x`, b: %0 `x`) from thunk 0",
                "%6 = map(a: %5, b: %2 `bias`, `a+b`) from thunk 1",
                "%7 `y` = map(x: %6, `relu(x)`) from thunk 2",
            ],
            &[
                "%7 `y` = gemm(a: %0 `x`, b: %0 `x`, bias: %2 `bias`, activation: `relu`) from thunk 0, 1, 2",
            ],
        );
    }

    #[test]
    fn a_producer_does_not_move_past_a_write_to_its_input() {
        let p = ProgramBuilder::new();
        let state = p.state("s", F32, [4]);
        let doubled = state * 2.0;
        state.assign(p.input("x", F32, [4]));
        p.output("y", doubled + 1.0);
        assert_keeps(p, run);
    }
}
