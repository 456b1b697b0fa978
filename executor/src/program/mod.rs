//! Programs: named buffers and a list of thunks.
//!
//! A [`ProgramBuilder`] or a JSON file gives a [`Program`], and both go through one validation.
//! [`Program::initialize`] builds every plan and gives an [`Executable`]. Only that can execute:
//!
//! ```
//! # use stream_executor::{Program, Result, Stream, Tensors};
//! fn run(program: Program, stream: &Stream) -> Result<()> {
//!     let mut program = program.initialize(stream.device(), &Tensors::new())?;
//!     program.execute(stream, &[], &mut [])
//! }
//! ```
//!
//! ```compile_fail,E0599
//! # use stream_executor::{Program, Result, Stream, Tensors};
//! fn run(mut program: Program, stream: &Stream) -> Result<()> {
//!     program.execute(stream, &[], &mut [])
//! }
//! ```

mod builder;
mod custom_call;
mod evaluate;
mod host_op;
mod json;
pub(crate) mod thunk;
mod unwritten;
pub(crate) mod validate;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

pub use builder::{Call, CustomCall, PadMode, ProgramBuilder, RotaryPairs, Sorted, Value, op};
use stream_executor_sdk::ops::Schema;
use stream_executor_sdk::{Operand, quoted};
pub use thunk::{InitializedThunk, Thunk};

pub use crate::executable::{Executable, Store, ThunkInfo};
use crate::{Access, DType, Descriptor, Kind, Layout};

/// A valid program, not yet tied to a device.
#[derive(Clone, Debug)]
pub struct Program {
    pub(crate) buffers: Vec<BufferSpec>,
    pub(crate) thunks: Vec<Node>,
}

/// Who fills a buffer, and who sees it afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// Given at each execution.
    Input,
    /// Given once, at initialize.
    Constant,
    /// Given at initialize or zero, written by thunks, and kept between executions.
    State,
    /// Written by thunks into a buffer that is given at each execution.
    Output,
    /// Written and read by thunks alone.
    Temp,
    /// Given at each execution, among the outputs. Thunks may read what it held, and write it.
    InOut,
}

impl Role {
    const ALL: [Self; 6] =
        [Self::Input, Self::Constant, Self::State, Self::InOut, Self::Output, Self::Temp];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Input => "input",
            Self::Constant => "constant",
            Self::State => "state",
            Self::InOut => "inout",
            Self::Output => "output",
            Self::Temp => "temp",
        }
    }

    /// Whether a buffer holds values before the first thunk runs.
    fn starts_filled(self) -> bool {
        match self {
            Self::Input | Self::Constant | Self::State | Self::InOut => true,
            Self::Output | Self::Temp => false,
        }
    }

    /// Whether thunks may write a buffer.
    fn is_writable(self) -> bool {
        match self {
            Self::Input | Self::Constant => false,
            Self::State | Self::InOut | Self::Output | Self::Temp => true,
        }
    }
}

/// A buffer that a program declares. It is dense and row-major.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BufferSpec {
    /// Its name.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// Who fills it.
    pub role: Role,
}

impl BufferSpec {
    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.shape.iter().fold(1, |count, &size| count.saturating_mul(size))
    }

    pub(crate) fn layout(&self) -> Layout {
        Layout::dense(self.dtype, self.shape.clone())
    }

    /// Whether writing `view`, a valid view of it, leaves nothing of its old contents.
    pub(crate) fn is_replaced_by(&self, view: &Operand) -> bool {
        view.access == Access::Write && view.is_dense() && view.byte_range() == (0..self.bytes())
    }

    pub(crate) fn bytes(&self) -> usize {
        self.elements().saturating_mul(self.dtype.size())
    }
}

/// Some elements of one of a program's buffers.
#[derive(Clone)]
struct View {
    buffer: usize,
    layout: Layout,
}

/// A thunk of a program.
#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub name: Option<String>,
    pub descriptor: Descriptor,
    /// The buffer behind each operand.
    pub buffers: Vec<usize>,
    /// What runs it, if that is the host's own code and not a library.
    pub host: Option<Arc<dyn thunk::AnyThunk>>,
    /// The kind of library that runs it, if it is a custom call. Its target is `descriptor.op`.
    pub custom_kind: Option<Kind>,
}

/// How an error names a thunk.
struct Place<'a> {
    position: usize,
    op: &'a str,
    name: Option<&'a str>,
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "thunk {} ({}", self.position, quoted(self.op).trim_matches('`'))?;
        if let Some(name) = self.name {
            write!(f, " named {}", quoted(name))?;
        }
        f.write_str(")")
    }
}

impl Node {
    /// An unnamed thunk with no operands or attributes yet.
    pub(crate) fn new(op: &str) -> Self {
        Self {
            name: None,
            descriptor: Descriptor::new(op),
            buffers: Vec::new(),
            host: None,
            custom_kind: None,
        }
    }

    /// Each operand, with the buffer behind it.
    pub(crate) fn operands(&self) -> impl Iterator<Item = (&Operand, usize)> {
        self.descriptor.operands.iter().zip(self.buffers.iter().copied())
    }

    /// Adds an operand, which is a view of `buffer`.
    pub(crate) fn add(&mut self, field: &str, access: Access, view: Layout, buffer: usize) {
        let descriptor = std::mem::replace(&mut self.descriptor, Descriptor::new(""));
        self.descriptor = descriptor.with(field, access, view);
        self.buffers.push(buffer);
    }

    /// How an error names it, as the thunk at `position`.
    pub(crate) fn place(&self, position: usize) -> String {
        Place { position, op: &self.descriptor.op, name: self.name.as_deref() }.to_string()
    }

    /// Whether the program format defines its op, and neither a plugin nor the host does.
    pub(crate) fn is_of_the_format(&self) -> bool {
        let is_in_format = |kind| Schema::in_library(kind, &self.descriptor.op).is_some();
        self.host.is_none() && self.custom_kind.as_ref().is_none_or(is_in_format)
    }

    /// The kind of library that runs it. A host's thunk has none.
    pub(crate) fn kind(&self) -> Option<&Kind> {
        if self.host.is_some() {
            return None;
        }
        match &self.custom_kind {
            Some(kind) => Some(kind),
            None => Schema::of(&self.descriptor.op).ok().map(|schema| &schema.kind),
        }
    }
}

impl Program {
    /// The most thunks that a program may have.
    pub const MAX_THUNKS: usize = 1_000_000;

    /// Its buffers.
    pub fn buffers(&self) -> &[BufferSpec] {
        &self.buffers
    }

    /// How an error names the thunk at `position`.
    pub(crate) fn place(&self, position: usize) -> String {
        self.thunks[position].place(position)
    }

    /// Each thunk's descriptor, and the buffer behind each of its operands.
    #[cfg(test)]
    pub(crate) fn operations(&self) -> impl Iterator<Item = (&Descriptor, &[usize])> {
        self.thunks.iter().map(|node| (&node.descriptor, node.buffers.as_slice()))
    }

    /// A number that programs share only if they do the same, whatever they call their parts.
    pub(crate) fn fingerprint(&self) -> u64 {
        let mut hasher = xxhash_rust::xxh3::Xxh3Default::new();
        for BufferSpec { dtype, shape, role, .. } in &self.buffers {
            (dtype, shape, role.name()).hash(&mut hasher);
        }
        for node in &self.thunks {
            node.descriptor.hash(&mut hasher);
            node.buffers.hash(&mut hasher);
            if let Some(kind) = &node.custom_kind {
                kind.hash(&mut hasher);
            }
        }
        hasher.finish()
    }

    /// The kinds of library that its thunks need.
    pub fn kinds(&self) -> Vec<Kind> {
        let kinds: std::collections::BTreeSet<_> =
            self.thunks.iter().filter_map(Node::kind).collect();
        kinds.into_iter().cloned().collect()
    }
}
