//! Checks that a pass has left a graph in which each instruction finds the values that it names.

use super::graph::{Graph, Stage, ValueId};
use crate::program::Role;

/// Gives the position of the first thunk whose instruction names a value that is not in its
/// buffer at that point, or not at that stage.
pub(super) fn first_broken(graph: &Graph<'_>) -> Option<usize> {
    let mut current = graph.initial_values();
    // The stage of the instructions that write each buffer. All of them share one.
    let mut written_in = vec![None; graph.buffers.len()];
    // Whether an execution reads each buffer, which has to be complete by then.
    let mut is_read_later = vec![false; graph.buffers.len()];

    for instruction in &graph.instructions {
        let stage = instruction.stage;
        let mut is_sound = true;
        for edge in instruction.reads() {
            let buffer = graph.buffer_of(edge.value);
            is_sound &= current[buffer] == Some(edge.value);
            match stage {
                Stage::Initialize => {
                    is_sound &= can_be_constant(graph, edge.value);
                    is_sound &= written_in[buffer] != Some(Stage::Execute);
                }
                Stage::Execute => is_read_later[buffer] = true,
            }
        }
        for edge in instruction.writes() {
            let buffer = graph.buffer_of(edge.value);
            is_sound &= edge.keeps.is_none() || edge.keeps == current[buffer];
            is_sound &= *written_in[buffer].get_or_insert(stage) == stage;
            if stage == Stage::Initialize {
                is_sound &= can_be_constant(graph, edge.value) && !is_read_later[buffer];
            }
            current[buffer] = Some(edge.value);
        }
        if !is_sound {
            return Some(instruction.position());
        }
    }
    None
}

fn can_be_constant(graph: &Graph<'_>, value: ValueId) -> bool {
    matches!(graph.spec_of(value).role, Role::Constant | Role::Temp)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::{DType::F32, ProgramBuilder};

    #[test]
    fn a_read_of_a_value_that_is_overwritten_or_of_a_later_stage_is_found() {
        let p = ProgramBuilder::new();
        let state = p.state("state", F32, [4]);
        let doubled = state * 2.0;
        state.assign(doubled);
        p.output("y", doubled + 1.0);
        let program = p.build().unwrap();
        let graph = || Graph::from_program(&program, &HashSet::new()).unwrap();
        assert_eq!(first_broken(&graph()), None);

        let mut stale = graph();
        let edges = &mut stale.instructions[2].edges;
        edges.iter_mut().find(|edge| !edge.is_write()).unwrap().value = ValueId(0);
        assert_eq!(first_broken(&stale), Some(2));

        let mut early = graph();
        early.instructions[0].stage = Stage::Initialize;
        assert_eq!(first_broken(&early), Some(0));
    }
}
