//! Hands a product the whole `map` after it, as a [`Fused`] op. No rounding changes.
//!
//! This pass runs last. The others know only the epilogues that the program format has.

use std::borrow::Cow;

use stream_executor_sdk::ops::{Fused, Map, Schema};

use super::epilogue::reshaped;
use super::fusion::{Pair, merge_pairs};
use crate::compiler::graph::{Edge, Graph, Instruction};
use crate::compiler::lower::to_node;
use crate::{Kind, Pass, Result};

pub(super) fn run(graph: &mut Graph<'_>, takes_epilogues: impl Fn(&Kind) -> bool) -> Result<()> {
    merge_pairs(graph, Pass::Epilogues, |graph, pair, read| {
        let op = Fused::PRODUCTS.iter().find(|op| pair.producer.is_op(op))?;
        let has_epilogue = pair.producer.attribute(Fused::EXPRESSION).is_some();
        // A helper stays on its own, since initialize may have to check its result for overflow.
        let is_helper = pair.consumer.helps.is_some();
        if !has_epilogue
            && !is_helper
            && read.is_dense()
            && takes_epilogues(&Schema::of(op).ok()?.kind)
        {
            merge(graph, pair)
        } else {
            None
        }
    })
}

fn merge<'p>(graph: &Graph<'p>, pair: Pair<'_, 'p>) -> Option<Instruction<'p>> {
    let Pair { producer, consumer, value } = pair;
    let out = consumer.edge("out")?;
    let in_product = reshaped(&out.view, &producer.edge("out")?.view)?;
    let mut merged = producer.clone();
    merged.edges.retain(|edge| !edge.is_write());
    merged.edges.push(Edge { view: Cow::Owned(in_product), ..out.clone() });

    let mut names = Vec::new();
    for (place, input) in consumer.reads().enumerate() {
        if input.value == value {
            names.push(Fused::RESULT.to_owned());
        } else {
            names.push(format!("x{place}"));
            merged.edges.push(input.tensor().read_as(format!("{}x{place}", Map::INPUT_PREFIX)));
        }
    }
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let attributes = merged.attributes.to_mut();
    attributes.push((Fused::EXPRESSION.to_owned(), consumer.expression()?.to_text(&names).into()));
    attributes.push((Fused::SHAPE.to_owned(), out.view.shape.clone().into()));
    // Validation refuses a result that is not dense, and one that overlaps an input.
    to_node(graph, &merged).is_ok().then_some(merged)
}

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_keeps, assert_leaves};
    use super::Graph;
    use crate::{DType::F16, DType::F32, ProgramBuilder};

    fn run(graph: &mut Graph<'_>) {
        super::run(graph, |_| true).unwrap();
    }

    fn gated() -> ProgramBuilder {
        let p = ProgramBuilder::new();
        let x = p.input("x", F32, [4, 4]);
        let inputs = [
            ("gate", p.input("gate", F32, [2, 1, 4])),
            ("up", x.matmul(x).emit().reshape([2, 2, 4])),
        ];
        p.output("y", p.map("min(up, 6) * gate", &inputs).emit());
        p
    }

    #[test]
    fn a_map_of_another_shape_becomes_an_epilogue_if_the_library_takes_one() {
        let fused = "%5 `y` = gemm(a: %0 `x`, b: %0 `x`, x0: %1 `gate`, \
                     epilogue: `min(result,6.0)*x0`, epilogue_shape: [2, 2, 4]) from thunk 0, 1";
        assert_leaves(gated(), run, &[fused]);
        assert_keeps(gated(), |graph| super::run(graph, |_| false).unwrap());
    }

    #[test]
    fn a_map_stays_if_it_transposes_converts_or_reads_what_the_product_would_overwrite() {
        let p = ProgramBuilder::new();
        let x = p.input("x", F32, [4, 4]);
        p.output("transposed", x.matmul(x).emit().transpose().map("exp(x)"));
        p.output("converted", x.matmul(x).emit().cast(F16));
        let state = p.state("s", F32, [4, 4]);
        p.map("a * b", &[("a", state), ("b", x.matmul(x).emit())]).emit_into(state);
        assert_keeps(p, run);
    }
}
