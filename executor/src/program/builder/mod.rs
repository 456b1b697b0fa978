//! Writes a program in Rust, and infers the shape of each result.
//!
//! No call here fails or panics. The first mistake is kept, with the line that made it, and
//! [`ProgramBuilder::build`] returns it.

mod arrange;
mod call;
mod custom_call;
mod elementwise;
mod indexing;
mod layers;
mod ops;
mod random;
mod reduce;
mod view;

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;

pub use arrange::PadMode;
pub use call::Call;
pub use custom_call::CustomCall;
pub use layers::RotaryPairs;
pub use ops::op;
pub use reduce::Sorted;
use stream_executor_sdk::quoted;

use super::validate::SourceLines;
use super::{BufferSpec, Node, Program, Role, Thunk, View};
use crate::{Access, DType, Error, Layout, Result};

/// A program under construction.
///
/// ```
/// use stream_executor::{Activation::Relu, DType::F32, ProgramBuilder};
///
/// let p = ProgramBuilder::new();
/// let image = p.input("image", F32, [1, 32, 32, 3]);
/// let features = image.conv(p.constant("w", F32, [16, 3, 3, 3])).pad(1).activation(Relu).emit();
/// let pooled = features.max_pool([2, 2]).stride([2, 2]).emit().mean([1, 2]);
/// p.output("scores", pooled.matmul(p.constant("head", F32, [10, 16]).transpose()).emit().softmax());
/// let program = p.build()?;
/// # Ok::<(), stream_executor::Error>(())
/// ```
#[derive(Default)]
pub struct ProgramBuilder(RefCell<Draft>);

#[derive(Default)]
struct Draft {
    /// Temporaries are named at the end, when it is known which names are free.
    buffers: Vec<BufferSpec>,
    thunks: Vec<Node>,
    views: Vec<View>,
    lines: SourceLines,
    /// The name of the thunks to come, unless they get their own.
    thunk_name: Option<String>,
    /// The first mistake that a call made.
    mistake: Option<Error>,
}

/// A view of one of a program's buffers.
#[derive(Clone, Copy)]
pub struct Value<'p> {
    builder: &'p ProgramBuilder,
    view: usize,
}

impl ProgramBuilder {
    /// An empty program.
    pub fn new() -> Self {
        Self::default()
    }

    /// Declares a buffer that is given at each execution.
    #[track_caller]
    pub fn input(&self, name: &str, dtype: DType, shape: impl Into<Vec<usize>>) -> Value<'_> {
        self.buffer(name, Role::Input, dtype, shape)
    }

    /// Declares a buffer that is given at initialize.
    #[track_caller]
    pub fn constant(&self, name: &str, dtype: DType, shape: impl Into<Vec<usize>>) -> Value<'_> {
        self.buffer(name, Role::Constant, dtype, shape)
    }

    /// Declares a buffer that is kept between executions.
    #[track_caller]
    pub fn state(&self, name: &str, dtype: DType, shape: impl Into<Vec<usize>>) -> Value<'_> {
        self.buffer(name, Role::State, dtype, shape)
    }

    /// Declares a buffer that is given at each execution, among the outputs, and that thunks may
    /// read and write. It is like state that the caller keeps, such as one conversation's cache.
    #[track_caller]
    pub fn inout(&self, name: &str, dtype: DType, shape: impl Into<Vec<usize>>) -> Value<'_> {
        self.buffer(name, Role::InOut, dtype, shape)
    }

    /// Declares a buffer for thunks to write in parts. A result gets its own without this.
    #[track_caller]
    pub fn temp(&self, dtype: DType, shape: impl Into<Vec<usize>>) -> Value<'_> {
        self.buffer("", Role::Temp, dtype, shape)
    }

    /// Declares a buffer of any role.
    #[track_caller]
    pub fn buffer(
        &self,
        name: &str,
        role: Role,
        dtype: DType,
        shape: impl Into<Vec<usize>>,
    ) -> Value<'_> {
        let mut spec = BufferSpec { name: name.to_owned(), dtype, shape: shape.into(), role };
        if let Err(reason) = spec.layout().validate() {
            self.mistake(format!("the shape {reason}"));
            spec.shape.clear();
        }
        let layout = spec.layout();
        let buffer = self.add_buffer(spec);
        self.value(View { buffer, layout })
    }

    /// Makes `value` an output. A whole result is written straight there; any other view is copied.
    #[track_caller]
    pub fn output(&self, name: &str, value: Value<'_>) {
        let View { buffer, layout } = self.resolve(value);
        let mut draft = self.0.borrow_mut();
        let spec = &mut draft.buffers[buffer];
        let is_whole =
            layout.dtype == spec.dtype && layout.is_dense() && layout.len() == spec.elements();
        if spec.role == Role::Temp && is_whole {
            spec.name = name.to_owned();
            spec.shape = layout.shape;
            spec.role = Role::Output;
            draft.lines.buffers[buffer] = Location::caller();
        } else {
            drop(draft);
            self.buffer(name, Role::Output, layout.dtype, layout.shape).assign(value);
        }
    }

    /// Adds a thunk of the host's own. Each operand is a whole buffer, of any shape: declare what
    /// it writes with [`Self::temp`] or [`Self::state`], and [copy](Value::copy) a view first.
    #[track_caller]
    pub fn thunk(
        &self,
        name: &str,
        thunk: impl Thunk,
        reads: &[(&str, Value<'_>)],
        writes: &[(&str, Value<'_>)],
    ) {
        let mut node = Node { host: Some(Arc::new(thunk)), ..Node::new(name) };
        for (access, operands) in [(Access::Read, reads), (Access::Write, writes)] {
            for &(field, value) in operands {
                let View { buffer, layout } = self.resolve(value);
                let bytes = self.0.borrow().buffers[buffer].bytes();
                if !layout.is_dense() || layout.byte_range() != (0..bytes) {
                    let field = quoted(field);
                    self.mistake(format!("{field} is {layout}, not a whole buffer; copy it"));
                }
                node.add(field, access, layout, buffer);
            }
        }
        self.add_thunk(node);
    }

    /// Names each thunk that is added from now on, unless it is [named](Call::named) itself.
    pub fn name_thunks(&self, name: Option<&str>) {
        self.0.borrow_mut().thunk_name = name.map(str::to_owned);
    }

    /// The number of thunks so far.
    pub fn thunk_count(&self) -> usize {
        self.0.borrow().thunks.len()
    }

    /// Fails if a call so far has made a mistake. It is quick, and finds less than [`Self::build`].
    pub fn check(&self) -> Result<()> {
        self.0.borrow().mistake.clone().map_or(Ok(()), Err)
    }

    /// Validates the program as it stands. An error has the source line of the call at fault.
    pub fn build(&self) -> Result<Program> {
        self.check()?;
        let draft = self.0.borrow();
        let taken: HashSet<_> = draft.buffers.iter().map(|buffer| buffer.name.as_str()).collect();
        let mut free_names =
            (0..).map(|number| format!("t{number}")).filter(|name| !taken.contains(name.as_str()));
        let mut buffers = draft.buffers.clone();
        for buffer in &mut buffers {
            if buffer.role == Role::Temp && buffer.name.is_empty() {
                buffer.name = free_names.next().unwrap_or_default();
            }
        }
        Program::new(buffers, draft.thunks.iter().cloned().map(Ok), &draft.lines)
    }

    /// Declares a buffer at the caller's source line, and gives its index.
    #[track_caller]
    fn add_buffer(&self, spec: BufferSpec) -> usize {
        let mut draft = self.0.borrow_mut();
        draft.buffers.push(spec);
        draft.lines.buffers.push(Location::caller());
        draft.buffers.len() - 1
    }

    /// Appends a thunk at the caller's source line.
    #[track_caller]
    fn add_thunk(&self, mut node: Node) {
        let mut draft = self.0.borrow_mut();
        node.name = node.name.or_else(|| draft.thunk_name.clone());
        draft.thunks.push(node);
        draft.lines.thunks.push(Location::caller());
    }

    fn value(&self, view: View) -> Value<'_> {
        let views = &mut self.0.borrow_mut().views;
        views.push(view);
        Value { builder: self, view: views.len() - 1 }
    }

    /// The view that `value` is in this program.
    #[track_caller]
    fn resolve(&self, mut value: Value<'_>) -> View {
        if !std::ptr::eq(self, value.builder) {
            self.mistake("a value of another program is used");
            let stand_in = self.temp(value.dtype(), value.shape());
            value.view = stand_in.view;
        }
        self.0.borrow().views[value.view].clone()
    }

    /// Keeps a mistake with the caller's source line, unless an earlier one is kept.
    #[track_caller]
    fn mistake(&self, reason: impl fmt::Display) {
        let mut draft = self.0.borrow_mut();
        if draft.mistake.is_none() {
            draft.mistake = Some(Error::program(Location::caller().to_string(), reason));
        }
    }
}

impl<'p> Value<'p> {
    /// The type of its elements.
    pub fn dtype(self) -> DType {
        self.layout().dtype
    }

    /// The length of each axis.
    pub fn shape(self) -> Vec<usize> {
        self.layout().shape
    }

    /// Where its elements lie in its buffer.
    pub fn layout(self) -> Layout {
        self.builder.resolve(self).layout
    }

    /// The number of axes.
    pub fn rank(self) -> usize {
        self.builder.0.borrow().views[self.view].layout.rank()
    }

    /// The program that it belongs to.
    pub fn builder(self) -> &'p ProgramBuilder {
        self.builder
    }
}

impl fmt::Debug for ProgramBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ProgramBuilder({} thunks)", self.0.borrow().thunks.len())
    }
}

impl fmt::Debug for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Value({})", self.layout())
    }
}
