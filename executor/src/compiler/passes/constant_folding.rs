//! Moves the instructions that depend on constants alone to initialize.
//!
//! Their results become derived constants, which plans may pack like any other. Whole buffers are
//! folded, so a weight that several thunks fill in parts is folded too.

use crate::compiler::graph::{Edge, Graph, Instruction, Stage};
use crate::compiler::uses::Uses;
use crate::program::Role;

/// A result of this size may be kept, whatever it is made from.
const SMALL_BYTES: usize = 1 << 20;
/// A larger one may be this many times the size of its inputs. Past that, as for a broadcast,
/// computing it costs less than reading it.
const MAX_EXPANSION: usize = 4;
/// Folding may add one part in this many of the memory that the program leaves free.
const FREE_MEMORY_SHARE: usize = 4;

/// `memory_limit` is that of the device.
pub(super) fn run(graph: &mut Graph<'_>, memory_limit: u64) {
    let stages = stages(graph);
    let lasting = graph.buffers.iter().filter(|spec| spec.role != Role::Temp);
    let lasting_bytes = lasting.map(|spec| spec.bytes()).fold(0, usize::saturating_add);
    let free_bytes = (memory_limit as usize).saturating_sub(lasting_bytes);
    let added_bytes = added_bytes(graph, &stages);
    if added_bytes > free_bytes / FREE_MEMORY_SHARE {
        tracing::info!(
            "folding no constants, since the results would take {added_bytes} more bytes"
        );
        return;
    }
    for (instruction, stage) in graph.instructions.iter_mut().zip(stages) {
        instruction.stage = stage;
    }
}

/// The earliest stage in which each instruction can run.
///
/// It starts from all that have to run at each execution, and spreads that through their buffers.
fn stages(graph: &Graph<'_>) -> Vec<Stage> {
    let uses = Uses::of(graph);
    let mut users = vec![Vec::new(); graph.buffers.len()];
    let mut pending = Vec::new();
    for (index, instruction) in graph.instructions.iter().enumerate() {
        for edge in &instruction.edges {
            users[graph.buffer_of(edge.value)].push(index);
        }
        if !can_be_folded(graph, instruction) {
            pending.push(index);
        }
    }

    let mut stages = vec![Stage::Initialize; graph.instructions.len()];
    while let Some(index) = pending.pop() {
        if stages[index] == Stage::Execute {
            continue;
        }
        stages[index] = Stage::Execute;
        for edge in &graph.instructions[index].edges {
            // A derived constant holds only the last value of its buffer.
            let needs_earlier_value = uses[edge.value].overwritten_at.is_some();
            if edge.is_write() || needs_earlier_value {
                pending.append(&mut users[graph.buffer_of(edge.value)]);
            }
        }
    }
    stages
}

/// Whether an instruction could run at initialize, if all that it reads were known by then.
fn can_be_folded(graph: &Graph<'_>, instruction: &Instruction<'_>) -> bool {
    let may_be_constant =
        |edge: &Edge<'_>| matches!(graph.spec_of(edge.value).role, Role::Constant | Role::Temp);
    let read_bytes = instruction.reads().map(distinct_bytes).fold(0, usize::saturating_add);
    let max_bytes = read_bytes.saturating_mul(MAX_EXPANSION).max(SMALL_BYTES);
    instruction.is_pure()
        && instruction.edges.iter().all(may_be_constant)
        && instruction.writes().all(|edge| distinct_bytes(edge) <= max_bytes)
}

/// The size of the elements that a view names, without those that it repeats.
fn distinct_bytes(edge: &Edge<'_>) -> usize {
    edge.view.len().min(edge.view.span()) * edge.view.dtype.size()
}

/// How much more the derived constants take than the given ones that they make needless.
fn added_bytes(graph: &Graph<'_>, stages: &[Stage]) -> usize {
    let mut is_used_at_initialize = vec![false; graph.buffers.len()];
    let mut is_used_at_execute = vec![false; graph.buffers.len()];
    for (instruction, stage) in graph.instructions.iter().zip(stages) {
        let is_used = match stage {
            Stage::Initialize => &mut is_used_at_initialize,
            Stage::Execute => &mut is_used_at_execute,
        };
        for edge in &instruction.edges {
            is_used[graph.buffer_of(edge.value)] = true;
        }
    }
    let mut kept_bytes = 0usize;
    let mut freed_bytes = 0usize;
    for (buffer, spec) in graph.buffers.iter().enumerate() {
        if !is_used_at_initialize[buffer] {
            continue;
        }
        if spec.role == Role::Temp && is_used_at_execute[buffer] {
            kept_bytes = kept_bytes.saturating_add(spec.bytes());
        } else if spec.role == Role::Constant && !is_used_at_execute[buffer] {
            freed_bytes = freed_bytes.saturating_add(spec.bytes());
        }
    }
    kept_bytes.saturating_sub(freed_bytes)
}

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_keeps, assert_rewrites};
    use super::{Graph, run};
    use crate::{DType::F16, DType::F32, ProgramBuilder};

    fn with_ample_memory(graph: &mut Graph<'_>) {
        run(graph, 1 << 40);
    }

    #[test]
    fn a_weight_that_is_put_together_from_constants_is_computed_at_initialize() {
        let p = ProgramBuilder::new();
        let joined = p.temp(F32, [2, 4]);
        joined.at(0, 0).assign(p.constant("v", F32, [4]));
        joined.at(0, 1).assign(p.constant("w", F32, [4]).softmax());
        p.output("y", p.input("x", F32, [3, 2]).matmul(joined).emit());
        assert_rewrites(
            p,
            with_ample_memory,
            &[
                "%6 over %0 = map(x: %1 `v`, `x`) from thunk 0",
                "%7 = softmax(x: %2 `w`) from thunk 1",
                "%8 over %6 = map(x: %7, `x`) from thunk 2",
                "%9 `y` = gemm(a: %4 `x`, b: %8) from thunk 3",
            ],
            &[
                "%6 over %0 = map(x: %1 `v`, `x`) from thunk 0, at initialize",
                "%7 = softmax(x: %2 `w`) from thunk 1, at initialize",
                "%8 over %6 = map(x: %7, `x`) from thunk 2, at initialize",
                "%9 `y` = gemm(a: %4 `x`, b: %8) from thunk 3",
            ],
        );
    }

    #[test]
    fn a_buffer_that_an_execution_writes_or_reads_half_done_is_not_folded() {
        let p = ProgramBuilder::new();
        let x = p.input("x", F32, [4]);
        let w = p.constant("w", F32, [2, 4]);
        let written = w.softmax();
        written.at(0, 0).assign(x);
        let half_done = w * 2.0;
        let early = half_done + x;
        half_done.at(0, 0).assign(w.at(0, 1));
        p.output("y", written + early + half_done);
        assert_keeps(p, with_ample_memory);
    }

    #[test]
    fn a_large_broadcast_is_not_folded() {
        let p = ProgramBuilder::new();
        let grid = p.constant("column", F32, [1024, 1]) * p.constant("row", F32, [1024]);
        p.output("y", grid + p.input("x", F32, [1024]));
        assert_keeps(p, with_ample_memory);
    }

    #[test]
    fn weights_are_not_widened_for_good_where_memory_is_short() {
        let p = ProgramBuilder::new();
        let wide = p.constant("w", F16, [1024, 1024]).cast(F32);
        p.output("y", p.input("x", F32, [1, 1024]).matmul(wide).emit());
        assert_keeps(p, |graph| run(graph, 8 << 20));
    }
}
