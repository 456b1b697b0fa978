//! Adds a plugin's own op to a program.

use std::fmt;

use super::{ProgramBuilder, Value};
use crate::program::Node;
use crate::program::custom_call::sort_by_name;
use crate::{Access, Attribute, Kind};

/// A call of a plugin's own op. Give it operands and attributes, then [`emit`](Self::emit) it.
#[must_use = "a call does nothing until `emit`"]
pub struct CustomCall<'p> {
    builder: &'p ProgramBuilder,
    node: Node,
}

impl ProgramBuilder {
    /// Starts a call of the op `target` in the library of `kind`. The builder cannot infer the
    /// results of a plugin's op, so declare them first, as with [`Self::temp`].
    ///
    /// The plugin sees the operands and the attributes in the order of their names.
    ///
    /// ```
    /// use stream_executor::{DType::I32, Kind, ProgramBuilder};
    ///
    /// let p = ProgramBuilder::new();
    /// let x = p.input("x", I32, [100]);
    /// let sorted = p.temp(I32, [100]);
    /// p.custom_call(&Kind::new("sorting"), "sort")
    ///     .read("x", x)
    ///     .write("out", sorted)
    ///     .set("descending", true)
    ///     .emit();
    /// p.output("largest", sorted.slice(0, 0..10));
    /// let program = p.build()?;
    /// # Ok::<(), stream_executor::Error>(())
    /// ```
    pub fn custom_call(&self, kind: &Kind, target: &str) -> CustomCall<'_> {
        let node = Node { custom_kind: Some(kind.clone()), ..Node::new(target) };
        CustomCall { builder: self, node }
    }
}

impl CustomCall<'_> {
    /// Adds an operand that the op only reads.
    #[track_caller]
    pub fn read(self, name: &str, value: Value<'_>) -> Self {
        self.operand(name, Access::Read, value)
    }

    /// Adds an operand of which the op writes every element, and reads none.
    #[track_caller]
    pub fn write(self, name: &str, value: Value<'_>) -> Self {
        self.operand(name, Access::Write, value)
    }

    /// Adds an operand that the op changes in place. Elements that it does not write are kept.
    #[track_caller]
    pub fn update(self, name: &str, value: Value<'_>) -> Self {
        self.operand(name, Access::Update, value)
    }

    #[track_caller]
    fn operand(mut self, name: &str, access: Access, value: Value<'_>) -> Self {
        let view = self.builder.resolve(value);
        self.node.add(name, access, view.layout, view.buffer);
        self
    }

    /// Sets an attribute, replacing an earlier value.
    pub fn set(mut self, name: &str, value: impl Into<Attribute>) -> Self {
        self.node.descriptor = self.node.descriptor.set(name, value);
        self
    }

    /// Gives the thunk a name, which errors show.
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.node.name = Some(name.into());
        self
    }

    /// Adds the thunk.
    #[track_caller]
    pub fn emit(mut self) {
        sort_by_name(&mut self.node);
        self.builder.add_thunk(self.node);
    }
}

impl fmt::Debug for CustomCall<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CustomCall({})", self.node.descriptor)
    }
}
