//! A program in SSA form.
//!
//! A value is the contents of a buffer between two writes. Each write defines a new value, so an
//! instruction names exactly the data that it reads. A temporary that is wholly overwritten gets a
//! new buffer each time. Only state, outputs, partial writes and in-place ops put several values
//! into one buffer, and there a value can be read only until the next one is defined.

use std::borrow::Cow;
use std::sync::Arc;

use smallvec::SmallVec;
use stream_executor_sdk::expr::{Expr, Scope};
use stream_executor_sdk::ops::{Map, Schema};

use super::expression::Expression;
use crate::program::thunk::AnyThunk;
use crate::program::{BufferSpec, Role};
use crate::{Access, Attribute, DType, Kind, Layout, Pass};

/// A program in SSA form. What no pass has changed is borrowed from the program, for `'p`.
pub(super) struct Graph<'p> {
    /// The program's buffers, and then those that the compiler has added.
    pub buffers: Vec<BufferSpec>,
    /// The value that each buffer starts with. One whose first write replaces it needs none.
    initial_values: Vec<Option<ValueId>>,
    /// The buffer of each value.
    value_buffers: Vec<usize>,
    /// In the order in which they run.
    pub instructions: Vec<Instruction<'p>>,
    pub removals: Vec<Removal>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct ValueId(pub usize);

/// A thunk of the program that a pass has found no need for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Removal {
    pub position: usize,
    pub pass: Pass,
}

/// When an instruction runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// Once, because it depends on constants alone.
    Initialize,
    /// At each execution.
    Execute,
}

/// Who knows what an instruction's op means.
#[derive(Clone, Copy)]
pub(super) enum Callee<'p> {
    /// The program format defines it.
    Format,
    /// A plugin of this kind.
    Custom(&'p Kind),
    /// The host's own code.
    Host(&'p Arc<dyn AnyThunk>),
}

#[derive(Clone)]
pub(super) struct Instruction<'p> {
    pub op: &'p str,
    pub callee: Callee<'p>,
    /// One for each operand, in the order of a launch's arguments.
    pub edges: Vec<Edge<'p>>,
    pub attributes: Cow<'p, [(String, Attribute)]>,
    /// The expression of a `map` that a pass has built. Any other has it as the attribute `expr`.
    pub built_expression: Option<Box<Expression>>,
    /// The positions of the program's thunks whose work it does. It stands where the last one
    /// stood, and the first is pinned if it is refused. Only a helper may have none.
    pub origins: SmallVec<[usize; 2]>,
    /// For a helper, which a pass has added, the position of the thunk whose operand it computes.
    pub helps: Option<usize>,
    /// Whether it scales `f16` weights, which may then overflow where the program's product did not.
    pub may_overflow: bool,
    pub stage: Stage,
    /// Whether a library is asked for anything but what the program says.
    pub is_rewritten: bool,
    /// Whether passes have to leave its op and its views alone, since a rewrite was refused.
    pub is_pinned: bool,
}

/// Connects an operand of an instruction to a value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Edge<'p> {
    /// The operand's name, as in `bias`.
    pub name: Cow<'p, str>,
    pub access: Access,
    /// A view of the value's buffer.
    pub view: Cow<'p, Layout>,
    /// The value that is read, or the one that the write defines.
    pub value: ValueId,
    /// For a write that leaves some elements as they were, the value that those come from.
    pub keeps: Option<ValueId>,
}

impl<'p> Graph<'p> {
    /// A graph with no instructions. Buffer `n` starts with value `n`.
    pub fn new(buffers: Vec<BufferSpec>) -> Self {
        Self {
            initial_values: (0..buffers.len()).map(|buffer| Some(ValueId(buffer))).collect(),
            value_buffers: (0..buffers.len()).collect(),
            buffers,
            instructions: Vec::new(),
            removals: Vec::new(),
        }
    }

    /// The value that each buffer starts with, if it has one.
    pub fn initial_values(&self) -> Vec<Option<ValueId>> {
        self.initial_values.clone()
    }

    /// Adds a temporary with no initial value, and gives its index.
    pub fn add_temp(&mut self, dtype: DType, shape: Vec<usize>) -> usize {
        let index = self.buffers.len();
        let name = format!("temp.{index}");
        self.buffers.push(BufferSpec { name, dtype, shape, role: Role::Temp });
        self.initial_values.push(None);
        index
    }

    /// Adds a temporary that is going to be written in parts, and gives its unwritten contents.
    pub fn add_unwritten(&mut self, dtype: DType, shape: Vec<usize>) -> ValueId {
        let buffer = self.add_temp(dtype, shape);
        let value = self.add_value(buffer);
        self.initial_values[buffer] = Some(value);
        value
    }

    /// Adds a temporary, and gives the operand `out` that writes all of it.
    pub fn add_result(&mut self, dtype: DType, shape: Vec<usize>) -> Edge<'p> {
        let buffer = self.add_temp(dtype, shape.clone());
        Edge::write("out", Layout::dense(dtype, shape), self.add_value(buffer))
    }

    pub fn add_value(&mut self, buffer: usize) -> ValueId {
        self.value_buffers.push(buffer);
        ValueId(self.value_buffers.len() - 1)
    }

    pub fn value_count(&self) -> usize {
        self.value_buffers.len()
    }

    /// The index of the buffer that holds a value.
    pub fn buffer_of(&self, value: ValueId) -> usize {
        self.value_buffers[value.0]
    }

    pub fn spec_of(&self, value: ValueId) -> &BufferSpec {
        &self.buffers[self.buffer_of(value)]
    }

    /// Deletes each instruction whose entry in `is_removed` is set, and notes its origins as
    /// removed by `pass`.
    pub fn remove(&mut self, is_removed: &[bool], pass: Pass) {
        let mut flags = is_removed.iter();
        self.instructions.retain(|instruction| {
            let is_removed = flags.next() == Some(&true);
            if is_removed {
                let positions = instruction.origins.iter();
                self.removals.extend(positions.map(|&position| Removal { position, pass }));
            }
            !is_removed
        });
    }

    /// Like [`Self::remove`], and adds `helpers`.
    pub fn splice(&mut self, is_removed: &[bool], mut helpers: Vec<Insertion<'p>>, pass: Pass) {
        helpers.sort_by_key(|helper| helper.before);
        let mut helpers = helpers.into_iter().peekable();
        let mut flags = Vec::new();
        for (index, instruction) in std::mem::take(&mut self.instructions).into_iter().enumerate() {
            while let Some(helper) = helpers.next_if(|helper| helper.before == index) {
                self.instructions.push(helper.instruction);
                flags.push(false);
            }
            self.instructions.push(instruction);
            flags.push(is_removed[index]);
        }
        self.remove(&flags, pass);
    }
}

/// An instruction that is yet to be put in front of the one at the index `before`.
pub(super) struct Insertion<'p> {
    pub before: usize,
    pub instruction: Instruction<'p>,
}

impl<'p> Instruction<'p> {
    /// A `map` that computes an operand for the thunk at the position `helps`.
    pub fn helper(
        expression: Expression,
        inputs: impl IntoIterator<Item = Tensor>,
        out: Edge<'p>,
        helps: usize,
        stage: Stage,
    ) -> Self {
        let named = |(place, input): (usize, Tensor)| {
            input.read_as(format!("{}x{place}", Map::INPUT_PREFIX))
        };
        Self {
            op: "map",
            callee: Callee::Format,
            edges: inputs.into_iter().enumerate().map(named).chain([out]).collect(),
            attributes: Cow::Borrowed(&[]),
            built_expression: Some(Box::new(expression)),
            origins: SmallVec::new(),
            helps: Some(helps),
            may_overflow: false,
            stage,
            is_rewritten: true,
            is_pinned: false,
        }
    }

    /// Another op of the format, to run in its place.
    pub fn replaced_by(
        &self,
        op: &'static str,
        edges: Vec<Edge<'p>>,
        attributes: Vec<(String, Attribute)>,
    ) -> Self {
        Self {
            op,
            edges,
            attributes: Cow::Owned(attributes),
            built_expression: None,
            origins: self.origins.clone(),
            is_rewritten: true,
            ..*self
        }
    }

    /// The position of the program's thunk in whose place it runs.
    pub fn position(&self) -> usize {
        self.helps.unwrap_or_else(|| self.origins[self.origins.len() - 1])
    }

    /// Gives a `map` another expression over the same inputs.
    pub fn set_expression(&mut self, expression: Expression) {
        self.attributes = Cow::Borrowed(&[]);
        self.built_expression = Some(Box::new(expression));
        self.is_rewritten = true;
    }

    pub fn reads(&self) -> impl Iterator<Item = &Edge<'p>> {
        self.edges.iter().filter(|edge| !edge.is_write())
    }

    pub fn writes(&self) -> impl Iterator<Item = &Edge<'p>> {
        self.edges.iter().filter(|edge| edge.is_write())
    }

    pub fn edge(&self, name: &str) -> Option<&Edge<'p>> {
        self.edges.iter().find(|edge| edge.name == name)
    }

    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|(known, _)| known == name).map(|(_, value)| value)
    }

    /// An attribute that is a number, however the program has spelled it.
    pub fn number(&self, name: &str) -> Option<f64> {
        match self.attribute(name)? {
            Attribute::Real(value) => Some(*value),
            Attribute::Integer(value) => Some(*value as f64),
            _ => None,
        }
    }

    pub fn has_text(&self, name: &str, text: &str) -> bool {
        matches!(self.attribute(name), Some(Attribute::Text(given)) if given == text)
    }

    /// The axes that a `reduce` reduces.
    pub fn reduced_axes(&self) -> Option<Vec<usize>> {
        match self.attribute("axes").filter(|_| self.is_op("reduce"))? {
            Attribute::Integers(axes) => Some(axes.iter().map(|&axis| axis as usize).collect()),
            _ => None,
        }
    }

    /// The axes of a `reduce`'s input that its result has too.
    pub fn kept_axes(&self) -> Option<Vec<usize>> {
        let reduced = self.reduced_axes()?;
        Some((0..self.edge("x")?.view.rank()).filter(|axis| !reduced.contains(axis)).collect())
    }

    /// Whether it is this op of the program format.
    pub fn is_op(&self, op: &str) -> bool {
        matches!(self.callee, Callee::Format) && self.op == op
    }

    /// Whether it does nothing but compute what it writes from what it reads. A collective also
    /// serves the other replicas, and the compiler cannot see into a plugin's or a host's op.
    pub fn is_pure(&self) -> bool {
        matches!(self.callee, Callee::Format)
            && Schema::of(self.op).is_ok_and(|schema| schema.kind != Kind::COLLECTIVES)
    }

    /// The expression of a `map`. Its inputs are counted as [`Self::reads`] gives them.
    pub fn expression(&self) -> Option<Cow<'_, Expression>> {
        if !self.is_op("map") {
            return None;
        }
        if let Some(built) = &self.built_expression {
            return Some(Cow::Borrowed(built));
        }
        let Attribute::Text(text) = self.attribute("expr")? else { return None };
        let arithmetic = Map::arithmetic(self.edges.iter().map(|edge| edge.view.dtype));
        let scope = Scope {
            inputs: &self.input_names(),
            rank: self.edge("out")?.view.rank(),
            integer: arithmetic.is_integer(),
        };
        let parsed = Expr::parse(text, scope).ok()?;
        Expression::from_steps(arithmetic, parsed.steps()).map(Cow::Owned)
    }

    /// What the expression of a `map` calls each input.
    pub fn input_names(&self) -> Vec<&str> {
        self.reads().filter_map(|edge| edge.name.strip_prefix(Map::INPUT_PREFIX)).collect()
    }
}

impl<'p> Edge<'p> {
    pub fn read(name: impl Into<Cow<'p, str>>, view: Layout, value: ValueId) -> Self {
        Self { name: name.into(), access: Access::Read, view: Cow::Owned(view), value, keeps: None }
    }

    /// An operand that writes every element of its buffer.
    pub fn write(name: &'p str, view: Layout, value: ValueId) -> Self {
        Self { access: Access::Write, ..Self::read(name, view, value) }
    }

    /// The elements that it reads or writes.
    pub fn tensor(&self) -> Tensor {
        Tensor { value: self.value, view: self.view.as_ref().clone() }
    }

    pub fn is_write(&self) -> bool {
        self.access != Access::Read
    }

    /// Whether it writes every element of its buffer, in row-major order.
    pub fn replaces_buffer(&self) -> bool {
        self.is_write() && self.keeps.is_none() && self.view.is_dense()
    }
}

/// A view of a value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tensor {
    pub value: ValueId,
    pub view: Layout,
}

impl Tensor {
    pub fn read_as<'p>(self, name: impl Into<Cow<'p, str>>) -> Edge<'p> {
        Edge::read(name, self.view, self.value)
    }
}
