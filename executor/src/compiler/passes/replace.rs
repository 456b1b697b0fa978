//! Replaces instructions, and removes those that only the replaced ones had a use for.

use crate::Pass;
use crate::compiler::graph::{Graph, Insertion, Instruction};
use crate::compiler::uses::Uses;

/// Instructions keep their indices until [`Self::finish`], so `uses` stays good for definitions.
pub(super) struct Replacer<'u, 'p> {
    uses: &'u Uses,
    /// How many operands read each value. The results of helpers are not counted.
    reads: Vec<usize>,
    is_removed: Vec<bool>,
    helpers: Vec<Insertion<'p>>,
}

impl<'u, 'p> Replacer<'u, 'p> {
    pub fn new(graph: &Graph<'p>, uses: &'u Uses) -> Self {
        let mut replacer = Self {
            uses,
            reads: vec![0; graph.value_count()],
            is_removed: vec![false; graph.instructions.len()],
            helpers: Vec::new(),
        };
        for instruction in &graph.instructions {
            replacer.count_reads(instruction);
        }
        replacer
    }

    pub fn is_removed(&self, index: usize) -> bool {
        self.is_removed[index]
    }

    /// Adds a helper in front of the instruction at `before`.
    pub fn insert(&mut self, before: usize, instruction: Instruction<'p>) {
        self.count_reads(&instruction);
        self.helpers.push(Insertion { before, instruction });
    }

    pub fn replace(&mut self, graph: &mut Graph<'p>, index: usize, replacement: Instruction<'p>) {
        self.count_reads(&replacement);
        let replaced = std::mem::replace(&mut graph.instructions[index], replacement);
        let mut released: Vec<_> = replaced.reads().map(|edge| edge.value).collect();
        while let Some(value) = released.pop() {
            let Some(reads) = self.reads.get_mut(value.0) else { continue };
            *reads -= 1;
            let Some(definition) = self.uses[value].definition else { continue };
            let writer = &graph.instructions[definition];
            let is_unread = writer
                .writes()
                .all(|edge| self.reads[edge.value.0] == 0 && !self.uses[edge.value].escapes);
            if is_unread && writer.is_pure() {
                self.is_removed[definition] = true;
                released.extend(writer.reads().map(|edge| edge.value));
            }
        }
    }

    /// Notes the removed instructions as the work of `pass`.
    pub fn finish(self, graph: &mut Graph<'p>, pass: Pass) {
        graph.splice(&self.is_removed, self.helpers, pass);
    }

    fn count_reads(&mut self, instruction: &Instruction<'p>) {
        for edge in instruction.reads() {
            if let Some(reads) = self.reads.get_mut(edge.value.0) {
                *reads += 1;
            }
        }
    }
}
