//! Follows an undefined element through the later thunks, to see whether it reaches a result.

use std::cell::OnceCell;
use std::collections::HashSet;

use super::budget::Budget;
use super::flow::Flow;
use super::ops::flows_of;
use super::region::Region;
use crate::program::{Node, Program, Role};

/// What all traces through one program share.
pub(super) struct Tracer<'a> {
    program: &'a Program,
    /// For each buffer, the positions of the thunks that use it, in order.
    users: Vec<Vec<usize>>,
    /// The flows of each thunk, worked out when a trace first gets there.
    flows: Vec<OnceCell<Vec<Flow>>>,
}

impl<'a> Tracer<'a> {
    pub fn new(program: &'a Program) -> Self {
        let mut users = vec![Vec::new(); program.buffers.len()];
        for (position, node) in program.thunks.iter().enumerate() {
            for &buffer in &node.buffers {
                if users[buffer].last() != Some(&position) {
                    users[buffer].push(position);
                }
            }
        }
        let flows = program.thunks.iter().map(|_| OnceCell::new()).collect();
        Self { program, users, flows }
    }

    pub fn flows(&self, position: usize) -> &[Flow] {
        self.flows[position].get_or_init(|| flows_of(&self.program.thunks[position]))
    }

    pub fn trace(&self) -> Trace<'_> {
        Trace { tracer: self, pending: Vec::new(), followed: HashSet::new() }
    }
}

/// An undefined value: the element of `buffer` at `address`, as the thunk at `writer` left it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Element {
    buffer: usize,
    address: usize,
    writer: usize,
}

/// A region of undefined values, which are followed one at a time.
struct Spoiled {
    buffer: usize,
    region: Region,
    writer: usize,
    /// How many of its addresses have been taken.
    taken: usize,
}

/// A depth-first search along the flows. It follows no value twice, whichever start leads to it.
pub(super) struct Trace<'a> {
    tracer: &'a Tracer<'a>,
    pending: Vec<Spoiled>,
    followed: HashSet<Element>,
}

impl Trace<'_> {
    /// A buffer that outlasts the execution and ends up with an undefined value, because the thunk
    /// at `position` reads one at `address` through `flow`. `None` if there is no such buffer, or
    /// the budget ran out.
    pub fn result_reached(
        &mut self,
        position: usize,
        flow: &Flow,
        address: usize,
        budget: &mut Budget,
    ) -> Option<usize> {
        self.spread(position, flow, address, budget)?;
        while let Some(element) = self.next_element() {
            budget.spend()?;
            if !self.followed.insert(element) {
                continue;
            }
            let survives = self.follow(element, budget)?;
            if survives && self.tracer.program.buffers[element.buffer].role != Role::Temp {
                return Some(element.buffer);
            }
        }
        None
    }

    fn next_element(&mut self) -> Option<Element> {
        loop {
            let spoiled = self.pending.last_mut()?;
            if let Some(address) = spoiled.region.address(spoiled.taken) {
                spoiled.taken += 1;
                return Some(Element { buffer: spoiled.buffer, address, writer: spoiled.writer });
            }
            self.pending.pop();
        }
    }

    /// Queues what the readers of `element` spoil with it. Says whether it is still in its buffer
    /// when the program ends.
    fn follow(&mut self, element: Element, budget: &mut Budget) -> Option<bool> {
        let tracer = self.tracer;
        let users = &tracer.users[element.buffer];
        let first_later = users.partition_point(|&position| position <= element.writer);
        for &position in &users[first_later..] {
            budget.spend()?;
            let node = &tracer.program.thunks[position];
            for flow in tracer.flows(position) {
                if node.buffers[flow.input] == element.buffer {
                    self.spread(position, flow, element.address, budget)?;
                }
            }
            if may_overwrite(node, element) {
                return Some(false);
            }
        }
        Some(true)
    }

    /// Queues what the thunk at `position` spoils when `flow` reads the undefined `address`.
    fn spread(
        &mut self,
        position: usize,
        flow: &Flow,
        address: usize,
        budget: &mut Budget,
    ) -> Option<()> {
        let buffer = self.tracer.program.thunks[position].buffers[flow.output];
        for region in flow.spoiled_by(address, budget)? {
            self.pending.push(Spoiled { buffer, region, writer: position, taken: 0 });
        }
        Some(())
    }
}

fn may_overwrite(node: &Node, element: Element) -> bool {
    node.operands().any(|(operand, buffer)| {
        buffer == element.buffer
            && operand.is_written()
            && Region::of(operand).is_some_and(|region| region.contains(element.address))
    })
}
