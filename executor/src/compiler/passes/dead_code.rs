//! Removes the instructions whose results never reach an output, state or an op with effects.

use crate::Pass;
use crate::compiler::graph::Graph;
use crate::program::Role;

pub(super) fn run(graph: &mut Graph<'_>) {
    let mut is_live = vec![false; graph.value_count()];
    // The host sees the last value of each buffer that is not a temporary.
    let mut awaits_result: Vec<_> = graph.buffers.iter().map(|it| it.role != Role::Temp).collect();
    let mut is_dead = vec![false; graph.instructions.len()];

    for (index, instruction) in graph.instructions.iter().enumerate().rev() {
        let mut is_needed = !instruction.is_pure();
        for edge in instruction.writes() {
            let is_result = std::mem::take(&mut awaits_result[graph.buffer_of(edge.value)]);
            is_needed |= is_result || is_live[edge.value.0];
        }
        if !is_needed {
            is_dead[index] = true;
            continue;
        }
        for edge in instruction.reads() {
            is_live[edge.value.0] = true;
        }
        for kept in instruction.writes().filter_map(|edge| edge.keeps) {
            is_live[kept.0] = true;
        }
    }
    graph.remove(&is_dead, Pass::DeadCode);
}

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_keeps, assert_rewrites};
    use super::run;
    use crate::{Combine, DType::F32, ProgramBuilder};

    #[test]
    fn an_unread_chain_and_an_overwritten_state_go() {
        let p = ProgramBuilder::new();
        let x = p.input("x", F32, [4]);
        let state = p.state("s", F32, [4]);
        state.assign(x.map("exp(x)").softmax());
        state.assign(x);
        assert_rewrites(
            p,
            run,
            &[
                "%4 = map(x: %0 `x`, `exp(x)`) from thunk 0",
                "%5 = softmax(x: %4) from thunk 1",
                "%6 `s` = map(x: %5, `x`) from thunk 2",
                "%7 `s` = map(x: %0 `x`, `x`) from thunk 3",
            ],
            &["%7 `s` = map(x: %0 `x`, `x`) from thunk 3"],
        );
    }

    #[test]
    fn a_partly_overwritten_value_and_an_unread_collective_stay() {
        let p = ProgramBuilder::new();
        let x = p.input("x", F32, [2, 4]);
        let state = p.state("s", F32, [2, 4]);
        state.assign(x);
        state.at(0, 0).assign(x.at(0, 1));
        _ = x.map("exp(x)").all_reduce(Combine::Sum);
        assert_keeps(p, run);
    }
}
