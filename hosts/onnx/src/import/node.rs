//! What an op's translation sees of its node: inputs, attributes, and the program to add to.

use std::cell::Cell;
use std::ops::RangeBounds;

use stream_executor::{DType, Element, ProgramBuilder, Tensor, Value};

use super::program::Draft;
use super::{Known, Slot};
use crate::analysis::depends_on_data;
use crate::error::{Checked, Refusal, invalid, require, unsupported};
use crate::graph::{self, Attribute};
use crate::limits::{MAX_FOLDED_IN_NODE, MAX_GEOMETRY};
use crate::ops::{Floats, Quantized, axis_of};

pub(crate) struct Node<'a, 'p> {
    stored: &'a graph::Node,
    inputs: &'a [Option<Slot<'p>>],
    draft: &'a Draft<'a, 'p>,
    /// Whether the translation has looked at each input.
    is_read: Vec<Cell<bool>>,
    /// The type that stands for `f32` in this node, if the model runs in 16 bits.
    float_type: Option<DType>,
}

impl<'a, 'p> Node<'a, 'p> {
    pub(super) fn new(
        stored: &'a graph::Node,
        inputs: &'a [Option<Slot<'p>>],
        draft: &'a Draft<'a, 'p>,
    ) -> Self {
        let is_read = vec![Cell::new(false); inputs.len()];
        Self { stored, inputs, draft, is_read, float_type: None }
    }

    /// Translates it, and gives its outputs. An input that its op does not look at is refused.
    pub(super) fn lower(mut self) -> Checked<Vec<Option<Slot<'p>>>> {
        let Some(op) = self.stored.op else { return Ok(Vec::new()) };
        let mut outputs = self.stored.outputs.iter().flatten();
        let gives_angle = outputs.any(|&id| self.draft.model.analysis.leads_to_angle(id));
        let floats = if gives_angle { Floats::Wide } else { op.floats };
        self.float_type = self.draft.float_type(floats, self.stored, self.inputs)?;
        let outputs = (op.lower)(&self);
        // A mistake in a call of the builder comes before whatever it has led to.
        self.draft.builder.check()?;
        let outputs = outputs?;
        if let Some(unread) =
            (0..self.inputs.len()).find(|&at| self.has(at) && !self.is_read[at].get())
        {
            unsupported!("its input {unread} is not implemented");
        }
        Ok(outputs.0)
    }

    /// The op's name without its domain.
    pub fn op(&self) -> &str {
        self.stored.op_name.rsplit('.').next().unwrap_or_default()
    }

    pub fn opset(&self) -> i64 {
        self.stored.opset
    }

    pub fn builder(&self) -> &'p ProgramBuilder {
        self.draft.builder
    }

    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    pub fn output_count(&self) -> usize {
        self.stored.outputs.len()
    }

    /// Whether anything reads this output.
    pub fn wants(&self, output: usize) -> bool {
        let id = self.stored.outputs.get(output).copied().flatten();
        id.is_some_and(|id| self.draft.model.values[id.0].is_used)
    }

    /// Whether an `Atan` reads its result, and nothing else does.
    pub fn feeds_only_atan(&self) -> bool {
        let mut outputs = self.stored.outputs.iter().flatten();
        outputs.any(|&id| self.draft.model.analysis.feeds_only_atan(id))
    }

    pub fn has(&self, input: usize) -> bool {
        self.inputs.get(input).is_some_and(Option::is_some)
    }

    /// Accepts an input that has no effect here.
    pub fn ignore(&self, input: usize) {
        if let Some(is_read) = self.is_read.get(input) {
            is_read.set(true);
        }
    }

    pub fn slot(&self, input: usize) -> Checked<&'a Slot<'p>> {
        let Some(Some(slot)) = self.inputs.get(input) else {
            invalid!("it needs an input {input}")
        };
        self.ignore(input);
        Ok(slot)
    }

    /// The type that the model gives a value of the type `found`. It is `f32` for the 16-bit type
    /// that stands for that.
    pub fn model_type(&self, found: DType) -> DType {
        self.draft.options.precision.model_type(found)
    }

    /// The type in which it takes an input.
    pub fn dtype(&self, input: usize) -> Checked<DType> {
        let found = self.slot(input)?.dtype();
        Ok(self.float_type.filter(|_| self.model_type(found) == DType::F32).unwrap_or(found))
    }

    /// Whether its first two inputs are one value.
    pub fn has_same_inputs(&self) -> bool {
        self.stored.input(0) == self.stored.input(1)
    }

    pub fn shape(&self, input: usize) -> Checked<Vec<usize>> {
        Ok(self.slot(input)?.shape())
    }

    pub fn input(&self, input: usize) -> Checked<Value<'p>> {
        self.input_in(input, self.dtype(input)?)
    }

    pub fn input_in(&self, input: usize, dtype: DType) -> Checked<Value<'p>> {
        self.draft.value(self.slot(input)?, dtype)
    }

    /// An input in the type that it has, whatever type the node computes in.
    pub fn input_as_it_is(&self, input: usize) -> Checked<Value<'p>> {
        self.input_in(input, self.slot(input)?.dtype())
    }

    pub fn optional(&self, input: usize) -> Checked<Option<Value<'p>>> {
        self.has(input).then(|| self.input(input)).transpose()
    }

    /// An input with a number of axes in `ranks`.
    pub fn ranked(&self, input: usize, ranks: impl RangeBounds<usize>) -> Checked<Value<'p>> {
        let shape = self.shape(input)?;
        require!(ranks.contains(&shape.len()), "its input {input} cannot have the shape {shape:?}");
        self.input(input)
    }

    /// An input of floats, with a number of axes in `ranks`.
    pub fn floats(&self, input: usize, ranks: impl RangeBounds<usize>) -> Checked<Value<'p>> {
        let dtype = self.dtype(input)?;
        if !dtype.is_float() {
            unsupported!("it is implemented for floats, and not for {dtype}");
        }
        self.ranked(input, ranks)
    }

    /// The lengths of an input that has `N` axes.
    pub fn axes<const N: usize>(&self, input: usize) -> Checked<[usize; N]> {
        match self.shape(input)?.try_into() {
            Ok(axes) => Ok(axes),
            Err(shape) => invalid!("its input {input} has the shape {shape:?}, but needs {N} axes"),
        }
    }

    /// Whether an input is a constant of 4-bit integers. Its value has a byte for each.
    pub fn is_4_bit(&self, input: usize) -> bool {
        let stored = self.stored.input(input).and_then(|id| self.draft.model.values[id.0].stored());
        stored.is_some_and(|stored| stored.unpacked.is_some())
    }

    /// An input's elements, if they are known.
    pub fn if_known(&self, input: usize) -> Option<&'a Known> {
        match self.inputs.get(input)? {
            Some(Slot::Known(known)) => Some(known),
            _ => None,
        }
    }

    /// An input's elements, if they are known and may be searched for a pattern that saves time.
    pub fn if_searchable(&self, input: usize) -> Option<&'a Known> {
        let is_small = |known: &&Known| known.tensor.len() <= MAX_FOLDED_IN_NODE;
        self.if_known(input).filter(is_small).filter(|known| self.draft.may_search(&known.tensor))
    }

    /// Whether one of its first few inputs is not known, and is computed in `arithmetic`.
    pub(super) fn has_unknown_input(&self, arithmetic: DType) -> bool {
        let mut inputs = self.inputs.iter().take(3).flatten();
        inputs
            .any(|slot| !matches!(slot, Slot::Known(_)) && slot.dtype().arithmetic() == arithmetic)
    }

    /// An input that the op lists as static.
    pub fn known(&self, input: usize) -> Checked<&'a Known> {
        match self.slot(input)? {
            Slot::Known(known) if known.tensor.len() <= MAX_FOLDED_IN_NODE => Ok(known),
            Slot::Known(_) => invalid!("its input {input} is far too long"),
            _ => {
                let name = self.stored.input(input).map(|id| &*self.draft.model.values[id.0].name);
                Err(Refusal::Unsupported(depends_on_data(name.unwrap_or_default())))
            }
        }
    }

    pub fn known_ints(&self, input: usize) -> Checked<Vec<i64>> {
        self.known(input)?.integers()
    }

    pub fn known_int(&self, input: usize) -> Checked<i64> {
        only(input, self.known_ints(input)?)
    }

    pub fn known_real(&self, input: usize) -> Checked<f64> {
        only(input, self.known(input)?.reals()?)
    }

    /// A list that older opsets give as the attribute `name`, and newer ones as a static input.
    pub fn ints_or_input(&self, name: &str, input: usize) -> Checked<Option<Vec<i64>>> {
        match self.ints(name)? {
            Some(list) => Ok(Some(list.to_vec())),
            None => self.has(input).then(|| self.known_ints(input)).transpose(),
        }
    }

    /// A constant of the program with these elements.
    pub fn constant<T: Element>(&self, shape: &[usize], elements: &[T]) -> Checked<Value<'p>> {
        self.constant_in(Tensor::new(shape, elements)?, T::DTYPE)
    }

    pub fn constant_in(&self, tensor: Tensor, dtype: DType) -> Checked<Value<'p>> {
        self.draft.value(&Slot::Known(Known::derived(tensor)), dtype)
    }

    /// A value with the elements of `input`, which the op may change and then gives as `output`. It
    /// is the input's own buffer where the host has allowed that, and a copy otherwise.
    pub fn updatable(&self, input: usize, output: usize) -> Checked<Value<'p>> {
        if let Slot::Input { layout, .. } = self.slot(input)?
            && let Some(from) = self.stored.input(input)
            && let Some(&Some(to)) = self.stored.outputs.get(output)
            && let Some(own) = self.draft.in_place(from, to, layout)
        {
            return Ok(own);
        }
        Ok(self.input_as_it_is(input)?.copy())
    }

    /// Notes the integers that its output stands for, for [`Self::dequantized`].
    pub fn note_dequantized(&self, source: Quantized<'p>) {
        let output = self.stored.outputs.first().copied().flatten();
        self.draft.dequantized.borrow_mut().extend(output.map(|id| (id, source)));
    }

    /// The integers of 4 or 8 bits that an input has been made from, if it has.
    pub fn dequantized(&self, input: usize) -> Option<Quantized<'p>> {
        self.draft.dequantized.borrow().get(&self.stored.input(input)?).copied()
    }

    /// A seed for random numbers, which differs between nodes, iterations and executions.
    pub fn seed(&self) -> Checked<Value<'p>> {
        let own = match self.optional_float("seed")? {
            Some(seed) => seed.to_bits() >> 1,
            None => self.stored.outputs.iter().flatten().next().map_or(0, |id| id.0 as u64),
        };
        let number = self.draft.random_nodes.replace(self.draft.random_nodes.get() + 1);
        Ok(self.draft.executions().map(&format!("random_bits(random_bits({own}, {number}), x)")))
    }

    fn attribute<T>(
        &self,
        name: &str,
        kind: &str,
        read: impl FnOnce(&'a Attribute) -> Option<T>,
    ) -> Checked<Option<T>> {
        let Some(attribute) = self.stored.attribute(name) else { return Ok(None) };
        match read(attribute) {
            Some(value) => Ok(Some(value)),
            None => invalid!("its attribute `{name}` has to be {kind}"),
        }
    }

    pub fn optional_int(&self, name: &str) -> Checked<Option<i64>> {
        self.attribute(name, "an integer", |attribute| match attribute {
            Attribute::Int(number) => Some(*number),
            _ => None,
        })
    }

    pub fn int(&self, name: &str, default: i64) -> Checked<i64> {
        Ok(self.optional_int(name)?.unwrap_or(default))
    }

    pub fn required_int(&self, name: &str) -> Checked<i64> {
        required(name, self.optional_int(name)?)
    }

    pub fn flag(&self, name: &str) -> Checked<bool> {
        Ok(self.int(name, 0)? != 0)
    }

    /// An attribute from 0 to [`MAX_GEOMETRY`].
    pub fn size(&self, name: &str, default: usize) -> Checked<usize> {
        self.optional_int(name)?.map_or(Ok(default), |number| geometry(name, number, 0))
    }

    /// An attribute from 1 to [`MAX_GEOMETRY`], which has to be given unless it has a default.
    pub fn count(&self, name: &str, default: Option<usize>) -> Checked<usize> {
        let given = self.optional_int(name)?.map(|number| geometry(name, number, 1));
        required(name, given.transpose()?.or(default))
    }

    /// The attribute `axis`, for a tensor with `rank` axes.
    pub fn axis(&self, default: i64, rank: usize) -> Checked<usize> {
        axis_of(self.int("axis", default)?, rank)
    }

    pub fn optional_float(&self, name: &str) -> Checked<Option<f64>> {
        self.attribute(name, "a float", |attribute| match attribute {
            Attribute::Float(number) => Some(f64::from(*number)),
            _ => None,
        })
    }

    pub fn float(&self, name: &str, default: f64) -> Checked<f64> {
        Ok(self.optional_float(name)?.unwrap_or(default))
    }

    pub fn text(&self, name: &str, default: &'a str) -> Checked<&'a str> {
        let text = self.attribute(name, "a string", |attribute| match attribute {
            Attribute::Text(text) => Some(text.as_str()),
            _ => None,
        });
        Ok(text?.unwrap_or(default))
    }

    pub fn ints(&self, name: &str) -> Checked<Option<&'a [i64]>> {
        self.attribute(name, "a list of integers", |attribute| match attribute {
            Attribute::Ints(list) => Some(&list[..]),
            _ => None,
        })
    }

    /// A list of `count` numbers from `least` to [`MAX_GEOMETRY`].
    pub fn sizes(&self, name: &str, count: usize, least: usize) -> Checked<Option<Vec<usize>>> {
        let Some(list) = self.ints(name)?.filter(|list| !list.is_empty()) else { return Ok(None) };
        require!(
            list.len() == count,
            "its attribute `{name}` needs {count} numbers, not {}",
            list.len()
        );
        list.iter().map(|&number| geometry(name, number, least)).collect::<Checked<_>>().map(Some)
    }

    pub fn float_list(&self, name: &str) -> Checked<Vec<f64>> {
        let list = self.attribute(name, "a list of floats", |attribute| match attribute {
            Attribute::Floats(list) => Some(list.iter().copied().map(f64::from).collect()),
            _ => None,
        });
        Ok(list?.unwrap_or_default())
    }

    pub fn texts(&self, name: &str) -> Checked<Option<&'a [String]>> {
        self.attribute(name, "a list of strings", |attribute| match attribute {
            Attribute::Texts(list) => Some(&list[..]),
            _ => None,
        })
    }

    pub fn tensor(&self, name: &str) -> Checked<Option<&'a Tensor>> {
        self.attribute(name, "a tensor", |attribute| match attribute {
            Attribute::Tensor(stored) if stored.unpacked.is_none() => Some(&stored.tensor),
            _ => None,
        })
    }
}

fn only<T: Copy>(input: usize, elements: Vec<T>) -> Checked<T> {
    match elements[..] {
        [element] => Ok(element),
        _ => invalid!("its input {input} needs one element, not {}", elements.len()),
    }
}

fn required<T>(name: &str, value: Option<T>) -> Checked<T> {
    value.ok_or_else(|| Refusal::Invalid(format!("it needs the attribute `{name}`")))
}

fn geometry(name: &str, number: i64, least: usize) -> Checked<usize> {
    require!(number >= least as i64, "its attribute `{name}` has {number}, which is below {least}");
    if number > MAX_GEOMETRY as i64 {
        unsupported!(
            "its attribute `{name}` has {number}, which is past the limit of {MAX_GEOMETRY}"
        );
    }
    Ok(number as usize)
}
