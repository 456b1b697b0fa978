//! Where each value of a graph is defined, read and overwritten.

use std::ops::Index;

use smallvec::SmallVec;

use super::graph::{Graph, ValueId};
use crate::program::Role;

/// The uses of each value. An instruction is named by its index when the analysis was made.
pub(super) struct Uses(Vec<ValueUses>);

#[derive(Clone, Default)]
pub(super) struct ValueUses {
    /// The instruction that writes it, unless it is what its buffer starts with.
    pub definition: Option<usize>,
    /// The instructions that read it, each once and in order.
    pub readers: SmallVec<[usize; 2]>,
    /// The instruction that defines the next value in its buffer.
    pub overwritten_at: Option<usize>,
    /// Whether some of its elements outlast it: a partial write keeps them, or the host sees them
    /// after the execution.
    pub escapes: bool,
}

impl Uses {
    pub fn of(graph: &Graph<'_>) -> Self {
        let mut values = vec![ValueUses::default(); graph.value_count()];
        let mut current = graph.initial_values();
        for (index, instruction) in graph.instructions.iter().enumerate() {
            for edge in instruction.reads() {
                let readers = &mut values[edge.value.0].readers;
                if readers.last() != Some(&index) {
                    readers.push(index);
                }
            }
            for edge in instruction.writes() {
                values[edge.value.0].definition = Some(index);
                if let Some(kept) = edge.keeps {
                    values[kept.0].escapes = true;
                }
                if let Some(previous) = current[graph.buffer_of(edge.value)].replace(edge.value) {
                    values[previous.0].overwritten_at = Some(index);
                }
            }
        }
        for last in current.into_iter().flatten() {
            values[last.0].escapes = graph.spec_of(last).role != Role::Temp;
        }
        Self(values)
    }
}

impl Index<ValueId> for Uses {
    type Output = ValueUses;

    fn index(&self, value: ValueId) -> &ValueUses {
        &self.0[value.0]
    }
}

impl ValueUses {
    /// Whether it is in a temporary that is never written again. Any later instruction may read
    /// such a value, and nothing but its readers needs it.
    pub fn is_final_temp(&self) -> bool {
        self.overwritten_at.is_none() && !self.escapes
    }

    /// Whether its buffer still holds it when the instruction at `index` has run.
    pub fn outlasts(&self, index: usize) -> bool {
        self.overwritten_at.is_none_or(|overwritten| overwritten > index)
    }
}
