//! Puts a program into SSA form.

use std::borrow::Cow;
use std::collections::HashSet;

use smallvec::smallvec;

use super::graph::{Callee, Edge, Graph, Instruction, Stage, ValueId};
use crate::base::headroom::Headroom;
use crate::program::{Node, Role};
use crate::{Program, Result};

impl<'p> Graph<'p> {
    /// One instruction for each thunk. Those at the `pinned` positions will not be rewritten.
    pub fn from_program(program: &'p Program, pinned: &HashSet<usize>) -> Result<Self> {
        let headroom = Headroom::new(program.thunks.len() + program.buffers.len());
        let mut buffers = Vec::new();
        for (index, spec) in program.buffers.iter().enumerate() {
            headroom.check(index)?;
            buffers.push(spec.clone());
        }
        let mut converter = Converter {
            program,
            graph: Self::new(buffers),
            current: (0..program.buffers.len()).map(ValueId).collect(),
            is_used: vec![false; program.buffers.len()],
        };
        for (position, node) in program.thunks.iter().enumerate() {
            headroom.check(position)?;
            let instruction = Instruction {
                op: &node.descriptor.op,
                callee: callee(node),
                edges: converter.edges(node),
                attributes: Cow::Borrowed(&node.descriptor.attributes),
                built_expression: None,
                origins: smallvec![position],
                helps: None,
                may_overflow: false,
                stage: Stage::Execute,
                is_rewritten: false,
                is_pinned: pinned.contains(&position),
            };
            converter.graph.instructions.push(instruction);
        }
        Ok(converter.graph)
    }
}

fn callee(node: &Node) -> Callee<'_> {
    match (&node.host, &node.custom_kind) {
        (Some(thunk), _) => Callee::Host(thunk),
        (None, Some(kind)) => Callee::Custom(kind),
        (None, None) => Callee::Format,
    }
}

struct Converter<'p> {
    program: &'p Program,
    graph: Graph<'p>,
    /// The latest value of each of the program's buffers.
    current: Vec<ValueId>,
    /// Whether a thunk so far has named each of the program's buffers.
    is_used: Vec<bool>,
}

impl<'p> Converter<'p> {
    fn edges(&mut self, node: &'p Node) -> Vec<Edge<'p>> {
        // A thunk reads the values from before its own writes.
        let edge = |(operand, buffer): (&'p crate::Operand, usize)| Edge {
            name: Cow::Borrowed(&operand.name),
            access: operand.access,
            view: Cow::Borrowed(&operand.layout),
            value: self.current[buffer],
            keeps: None,
        };
        let mut edges: Vec<_> = node.operands().map(edge).collect();

        for (operand, buffer) in node.operands().filter(|(operand, _)| operand.is_written()) {
            let spec = &self.program.buffers[buffer];
            let previous = self.current[buffer];
            // A host's thunk may read what it writes, or write only a part.
            let replaces_all = node.host.is_none() && spec.is_replaced_by(operand);
            let is_in_place = node.buffers.iter().filter(|&&other| other == buffer).count() > 1;
            let is_reused_temp = spec.role == Role::Temp && self.is_used[buffer];
            let storage = if is_reused_temp && replaces_all && !is_in_place {
                self.graph.add_temp(spec.dtype, spec.shape.clone())
            } else {
                self.graph.buffer_of(previous)
            };
            let edge = &mut edges[operand.index];
            edge.value = self.graph.add_value(storage);
            edge.keeps = (!replaces_all).then_some(previous);
            self.current[buffer] = edge.value;
        }
        for &buffer in &node.buffers {
            self.is_used[buffer] = true;
        }
        edges
    }
}
