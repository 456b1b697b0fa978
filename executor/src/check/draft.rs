//! The notation that cases are written in. A draft becomes a program and its data.
//!
//! Each operand is a view into a buffer of its own. A written one lies in a `state` buffer, the
//! only kind whose other elements the format promises to keep, with guards on both sides.

use std::sync::Arc;

use indexmap::IndexMap;
use serde_json::{Map, Value, json};
use stream_executor_sdk::ALIGNMENT;
use stream_executor_sdk::ops::Schema;

use crate::program::Role;
use crate::reference::array::{Array, positions};
use crate::reference::{Tolerance, split_mix};
use crate::{DType, Error, Kind, Layout, Program, Result, Tensor, Tensors};

/// An operand: its view, who fills it, and with what.
#[derive(Clone)]
pub(super) struct Arg {
    view: Layout,
    /// The type of the buffer, which is complex behind a real view.
    stored: DType,
    role: Role,
    fill: Fill,
}

#[derive(Clone)]
enum Fill {
    /// Floats from -1 to 1, and integers of any bits.
    Random,
    /// NaN, which shows in any result that depends on it.
    Poison,
    With(Arc<dyn Fn(usize, f64) -> f64 + Send + Sync>),
}

/// A dense input of random values.
pub(super) fn arg(dtype: DType, shape: &[usize]) -> Arg {
    Arg { view: Layout::dense(dtype, shape), stored: dtype, role: Role::Input, fill: Fill::Random }
}

impl Arg {
    pub fn role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    /// Makes the operand a constant, which is bound at initialize, so that a plan may pack it.
    pub fn constant(self) -> Self {
        self.role(Role::Constant)
    }

    pub fn strides(mut self, strides: &[usize]) -> Self {
        self.view.strides = strides.to_vec();
        self
    }

    /// Lays the axes out in this order, the outermost first, with `gap` elements after each run
    /// of the innermost.
    fn laid_out(mut self, order: impl DoubleEndedIterator<Item = usize>, mut gap: usize) -> Self {
        let mut stride = 1;
        for axis in order.rev() {
            self.view.strides[axis] = stride;
            stride = stride * self.view.shape[axis] + std::mem::take(&mut gap);
        }
        self
    }

    /// Swaps `axis` and the axis before it in memory. The shape stays the same.
    pub fn swapped(self, axis: usize) -> Self {
        let mut order: Vec<_> = (0..self.view.rank()).collect();
        order.swap(axis - 1, axis);
        self.laid_out(order.into_iter(), 0)
    }

    pub fn transposed(self) -> Self {
        let last = self.view.rank() - 1;
        self.swapped(last)
    }

    pub fn channels_first(self) -> Self {
        let last = self.view.rank() - 1;
        self.laid_out([0, last].into_iter().chain(1..last), 0)
    }

    /// Leaves a gap after each row.
    pub fn padded(self, gap: usize) -> Self {
        let rank = self.view.rank();
        self.laid_out(0..rank, gap)
    }

    /// Leaves a gap after each element, so that no axis has a stride of 1.
    pub fn spaced(mut self) -> Self {
        for stride in &mut self.view.strides {
            *stride *= 2;
        }
        self
    }

    /// Starts one element past an aligned address.
    pub fn misaligned(mut self) -> Self {
        self.view.offset = 1;
        self
    }

    pub fn broadcast(mut self, axis: usize) -> Self {
        self.view.strides[axis] = 0;
        self
    }

    /// Makes the operand the real (0) or imaginary (1) parts of a buffer of the type `complex`.
    pub fn part_of(mut self, complex: DType, part: usize) -> Self {
        self.stored = complex;
        self.view.offset = part;
        self.spaced()
    }

    /// Computes each value from its row-major position and a random number from -1 to 1.
    pub fn fill(self, value: impl Fn(usize, f64) -> f64 + Send + Sync + 'static) -> Self {
        Self { fill: Fill::With(Arc::new(value)), ..self }
    }

    pub fn range(self, low: f64, high: f64) -> Self {
        self.fill(move |_, random| low + (high - low) * (random + 1.0) / 2.0)
    }

    /// Fills the operand with these values, repeated.
    pub fn values(self, values: &[f64]) -> Self {
        let values = values.to_vec();
        self.fill(move |position, _| values[position % values.len()])
    }

    /// Fills the operand with random values, except for the given value at each given position.
    pub fn except(self, special: &[(usize, f64)]) -> Self {
        let special = special.to_vec();
        self.fill(move |at, random| match special.iter().find(|(position, _)| *position == at) {
            Some(&(_, value)) => value,
            None => random,
        })
    }

    fn placement(&self) -> Placement {
        let view = &self.view;
        let guard = if self.role == Role::State { ALIGNMENT / view.dtype.size() } else { 0 };
        if guard == 0 && *view == Layout::dense(self.stored, view.shape.clone()) {
            // The buffer ends where the view does, so a sanitizer sees any read past the view's end.
            return Placement { view: view.clone(), buffer_shape: view.shape.clone() };
        }
        let bytes = (guard + view.offset + view.span() + guard) * view.dtype.size();
        Placement {
            view: view.clone().at(guard + view.offset),
            buffer_shape: vec![bytes.div_ceil(self.stored.size())],
        }
    }

    /// The initial contents of the operand's whole buffer.
    fn contents(&self, seed: u64) -> Result<Tensor> {
        let Placement { view, buffer_shape } = self.placement();
        let mut array = Array::zeros(self.stored, buffer_shape.iter().product())?;
        let len = array.len();
        // `position` counts within the view, and `at` within the buffer.
        let mut set = |fill: &Fill, position: usize, at: usize| {
            let bits = scramble(seed << 32 | at as u64);
            let random = bits as i64 as f64 / i64::MAX as f64;
            match fill {
                Fill::With(value) => array.set_real(at, value(position, random)),
                Fill::Random | Fill::Poison if self.stored.is_integer() => {
                    // A `bool` is true for all but one of the patterns of bits.
                    let bits = if self.stored == DType::Bool { bits >> 63 } else { bits };
                    array.set_integer(at, bits.into());
                }
                Fill::Random => array.set_real(at, random),
                Fill::Poison => array.set_real(at, f64::NAN),
            }
        };
        // Guards differ from each other, so that copying one over another shows too.
        let background = if self.role == Role::State { Fill::Random } else { Fill::Poison };
        for at in 0..len {
            set(&background, at, at);
        }
        for (position, at) in positions(&view).into_iter().enumerate() {
            set(&self.fill, position, at);
        }
        array.to_tensor(self.stored, &buffer_shape)
    }
}

/// Where an operand lies in its buffer.
struct Placement {
    view: Layout,
    buffer_shape: Vec<usize>,
}

/// The output function of SplitMix64.
pub(super) fn scramble(counter: u64) -> u64 {
    split_mix(0, counter)
}

/// A program under construction. Operands and fields go to its last thunk.
#[derive(Clone)]
pub(super) struct Draft {
    args: IndexMap<String, Arg>,
    /// The thunks in the program format, except that a name stands for the view of its [`Arg`].
    thunks: Vec<Value>,
    /// A name that was used but never declared.
    unknown: Option<String>,
    pub tolerance: Tolerance,
    pub executions: usize,
}

impl Draft {
    pub fn new() -> Self {
        Self {
            args: IndexMap::new(),
            thunks: Vec::new(),
            unknown: None,
            tolerance: Tolerance::OfType,
            executions: 1,
        }
    }

    pub fn of(op: &str) -> Self {
        Self::new().then(json!({"op": op}))
    }

    pub fn declare(mut self, name: &str, arg: Arg) -> Self {
        self.args.insert(name.to_owned(), arg);
        self
    }

    pub fn then(mut self, thunk: Value) -> Self {
        self.thunks.push(thunk);
        self
    }

    pub fn set(mut self, field: &str, value: impl Into<Value>) -> Self {
        if let Some(thunk) = self.thunks.last_mut() {
            thunk[field] = value.into();
        }
        self
    }

    pub fn read(self, field: &str, arg: Arg) -> Self {
        self.declare(field, arg).bind(field, field)
    }

    /// Adds a written operand. It starts as NaN, since its old values must not matter.
    pub fn write(self, field: &str, arg: Arg) -> Self {
        self.update(field, Arg { fill: Fill::Poison, ..arg })
    }

    /// Adds a written operand that starts with the values of `arg`.
    pub fn update(self, field: &str, arg: Arg) -> Self {
        self.declare(field, arg.role(Role::State)).set(field, field)
    }

    fn bind(mut self, field: &str, name: &str) -> Self {
        match self.thunks.last_mut() {
            Some(thunk) if thunk["op"] == "map" => {
                thunk["inputs"][field] = name.into();
                self
            }
            _ => self.set(field, name),
        }
    }

    /// Moves the read operand `field`, with its values, into the written operand `target`.
    pub fn in_place(mut self, field: &str, target: &str) -> Self {
        let draft = match self.args.shift_remove(field) {
            Some(Arg { fill, .. }) => self.vary(target, |arg| Arg { fill, ..arg }),
            None => Self { unknown: Some(field.to_owned()), ..self },
        };
        draft.bind(field, target)
    }

    /// Changes the operand of this name.
    pub fn vary(self, name: &str, change: impl FnOnce(Arg) -> Arg) -> Self {
        // Boxing keeps the compiler from making a copy of the work for each of the many callers.
        self.vary_boxed(name, Box::new(change))
    }

    fn vary_boxed(mut self, name: &str, change: Box<dyn FnOnce(Arg) -> Arg + '_>) -> Self {
        match self.args.get_mut(name) {
            Some(arg) => *arg = change(arg.clone()),
            None => self.unknown = Some(name.to_owned()),
        }
        self
    }

    pub fn vary_all(mut self, change: impl Fn(Arg) -> Arg) -> Self {
        for arg in self.args.values_mut() {
            *arg = change(arg.clone());
        }
        self
    }

    /// Adds a read operand with the type and shape of `out`.
    pub fn like_out(self, field: &str) -> Self {
        self.along_out(field, |shape| shape)
    }

    /// Adds a read operand with a value for each position along the last axis of `out`.
    pub fn per_column(self, field: &str) -> Self {
        self.along_out(field, |shape| &shape[shape.len().saturating_sub(1)..])
    }

    fn along_out(self, field: &str, axes: fn(&[usize]) -> &[usize]) -> Self {
        match self.args.get("out").map(|out| arg(out.view.dtype, axes(&out.view.shape))) {
            Some(arg) => self.read(field, arg),
            None => Self { unknown: Some("out".to_owned()), ..self },
        }
    }

    pub fn exact(self) -> Self {
        Self { tolerance: Tolerance::Exact, ..self }
    }

    /// A `quantized_gemm` that may round its left factor.
    pub fn in_bytes(self) -> Self {
        Self { tolerance: Tolerance::Bytes, ..self.fast() }
    }

    pub fn fast(self) -> Self {
        Self { tolerance: Tolerance::Fast, ..self }.set("precision", "fast")
    }

    pub fn executed(self, executions: usize) -> Self {
        Self { executions, ..self }
    }

    /// The type of its first operand.
    pub fn dtype(&self) -> Option<DType> {
        self.args.first().map(|(_, arg)| arg.view.dtype)
    }

    pub fn has_only_empty_results(&self) -> bool {
        self.args
            .values()
            .all(|arg| matches!(arg.role, Role::Input | Role::Constant) || arg.view.is_empty())
    }

    pub fn kinds(&self) -> Vec<Kind> {
        self.thunks.iter().filter_map(schema).map(|schema| schema.kind.clone()).collect()
    }

    pub fn program(&self) -> Result<Program> {
        if let Some(name) = &self.unknown {
            return Err(Error::program("the case", format!("it has no operand `{name}`")));
        }
        let buffers = self.args.iter().map(|(name, arg)| {
            let dtype = arg.stored.name();
            let shape = arg.placement().buffer_shape;
            (name.clone(), json!({"dtype": dtype, "shape": shape, "role": arg.role.name()}))
        });
        let buffers: Map<_, _> = buffers.collect();
        let thunks: Vec<_> = self.thunks.iter().map(|thunk| self.with_views(thunk)).collect();
        Program::from_json(json!({"version": 1, "buffers": buffers, "thunks": thunks}).to_string())
    }

    /// The thunk with each operand's name replaced by that operand's view.
    fn with_views(&self, thunk: &Value) -> Value {
        let resolve = |operand: &mut Value| {
            if let Some((name, arg)) = operand.as_str().and_then(|n| self.args.get_key_value(n)) {
                let Layout { dtype, shape, strides, offset } = arg.placement().view;
                *operand = json!({
                    "buffer": name, "dtype": dtype.name(),
                    "offset": offset, "shape": shape, "strides": strides,
                });
            }
        };
        let schema = schema(thunk);
        let mut thunk = thunk.clone();
        for (field, value) in thunk.as_object_mut().into_iter().flatten() {
            match value {
                Value::Object(inputs) if field == "inputs" => inputs.values_mut().for_each(resolve),
                _ if schema.is_some_and(|schema| schema.access(field).is_some()) => resolve(value),
                _ => {}
            }
        }
        thunk
    }

    /// The inputs, constants and initial state.
    pub fn data(&self) -> Result<Tensors> {
        let mut data = Tensors::new();
        for ((name, arg), seed) in self.args.iter().zip(0..) {
            if !matches!(arg.role, Role::Temp | Role::Output) {
                data.insert(name, arg.contents(seed)?);
            }
        }
        Ok(data)
    }
}

fn schema(thunk: &Value) -> Option<&'static Schema> {
    Schema::of(thunk["op"].as_str()?).ok()
}
