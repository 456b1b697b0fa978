//! A thunk whose options are still being set.

use std::marker::PhantomData;

use stream_executor_sdk::ops::{Op, Schema};

use super::{ProgramBuilder, Value, View};
use crate::planning::descriptor::normalize;
use crate::program::Node;
use crate::{Attribute, DType, Descriptor};

/// Gives the shape of a result, once all options are set.
type Inference<'p> = Box<dyn FnOnce(&Descriptor) -> Vec<usize> + 'p>;

/// An op that has its main operands. Set its options, then [`emit`](Self::emit) it.
#[must_use = "a call does nothing until `emit` or `emit_into`"]
pub struct Call<'p, O> {
    builder: &'p ProgramBuilder,
    node: Node,
    /// The type of the result.
    pub(super) dtype: DType,
    shape: Inference<'p>,
    /// The operand that it updates, in place of making a result.
    pub(super) target: Option<Value<'p>>,
    op: PhantomData<O>,
}

impl<'p, O> Call<'p, O> {
    /// `shape` infers the result's shape. For wrong operands it may give any: validation follows.
    pub(super) fn new(
        builder: &'p ProgramBuilder,
        op: &str,
        dtype: DType,
        shape: impl FnOnce(&Descriptor) -> Vec<usize> + 'p,
    ) -> Self {
        let node = Node::new(op);
        Self { builder, node, dtype, shape: Box::new(shape), target: None, op: PhantomData }
    }

    #[track_caller]
    pub(super) fn operand(mut self, field: &str, value: Value<'_>) -> Self {
        add_operand(&mut self.node, field, self.builder.resolve(value));
        self
    }

    pub(super) fn attribute(mut self, field: &str, value: impl Into<Attribute>) -> Self {
        self.node.descriptor = self.node.descriptor.set(field, value);
        self
    }

    /// The number of spatial axes of its first operand.
    pub(super) fn spatial_rank(&self) -> usize {
        self.node.descriptor.operands.first().map_or(0, |operand| operand.rank().saturating_sub(2))
    }

    /// Gives the thunk a name, which errors show.
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.node.name = Some(name.into());
        self
    }

    /// Adds the thunk, and gives its result.
    #[track_caller]
    #[must_use]
    pub fn emit(self) -> Value<'p> {
        let out = match self.target {
            Some(target) => target,
            None => self.builder.temp(self.dtype, (self.shape)(&self.node.descriptor)),
        };
        finish(self.builder, self.node, out);
        out
    }

    /// Adds the thunk, with its result written to `out`, such as a state buffer or a slice.
    #[track_caller]
    pub fn emit_into(self, out: Value<'_>) {
        finish(self.builder, self.node, out);
    }
}

/// Adds the operand `field` of an op of the format, with the access that the op has to it.
fn add_operand(node: &mut Node, field: &str, view: View) {
    let access = Schema::of(&node.descriptor.op).ok().and_then(|schema| schema.access(field));
    let access = access.expect("the builder names only the ops and operands of the format");
    node.add(field, access, view.layout, view.buffer);
}

/// Gives the thunk its operand `out`, and appends it to the program.
#[track_caller]
fn finish(builder: &ProgramBuilder, mut node: Node, out: Value<'_>) {
    add_operand(&mut node, "out", builder.resolve(out));
    // A wrong op gives its result a wrong shape. Checking it now, and not only in `build`, keeps
    // the calls that use that result from being blamed first.
    let parsed = normalize(&mut node.descriptor).and_then(|()| Op::parse(&node.descriptor));
    if let Err(invalid) = parsed {
        let position = builder.0.borrow().thunks.len();
        builder.mistake(format!("{}: {invalid}", node.place(position)));
    }
    builder.add_thunk(node);
}

impl<O> std::fmt::Debug for Call<'_, O> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Call({})", self.node.descriptor)
    }
}
