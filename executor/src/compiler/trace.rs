//! Follows a value back through the maps that compute it, as if they were one expression.
//!
//! A trace has a *root*, the instruction that a pass would like to replace. Each [`Term::Input`] of
//! a trace is a tensor that the root could read. Opening such a term gives the expression of the
//! map that wrote the tensor, over that map's inputs as they line up with it. So reshapes,
//! transposes and broadcasts between maps disappear, and equal formulas are the same [`TermId`].

use std::collections::HashMap;

use indexmap::IndexSet;

use super::expression::{Term, TermId, Terms};
use super::graph::{Graph, Instruction, Tensor, ValueId};
use super::polynomial::Part;
use super::uses::Uses;
use super::views::compose_positions;
use crate::{Attribute, DType, Layout};

/// The most casts and copies in a row that are looked through.
const MAX_CASTS: usize = 8;
/// No step of a layer has a longer expression, and each root would parse one again.
const MAX_EXPRESSION_BYTES: usize = 320;

pub(super) struct Trace<'g, 'p> {
    graph: &'g Graph<'p>,
    uses: &'g Uses,
    /// The index of the root.
    root: usize,
    pub terms: Terms,
    tensors: IndexSet<Tensor>,
    /// What each input that was to be opened has given.
    definitions: HashMap<TermId, Option<TermId>>,
    /// The indices of the root and of the maps that were opened.
    opened: Vec<usize>,
}

impl<'g, 'p> Trace<'g, 'p> {
    pub fn new(graph: &'g Graph<'p>, uses: &'g Uses, root: usize) -> Self {
        Self {
            graph,
            uses,
            root,
            terms: Terms::default(),
            tensors: IndexSet::new(),
            definitions: HashMap::new(),
            opened: vec![root],
        }
    }

    /// The term for a view of a value, unless that is overwritten before the root has run.
    pub fn input(&mut self, value: ValueId, mut view: Layout) -> Option<TermId> {
        if !self.uses[value].outlasts(self.root) {
            return None;
        }
        // Views that name the same elements have to compare equal.
        for (size, stride) in view.shape.iter().zip(&mut view.strides) {
            if *size == 1 {
                *stride = 0;
            }
        }
        let place = self.tensors.insert_full(Tensor { value, view }).0;
        Some(self.terms.add(Term::Input(place)))
    }

    /// The tensor that a term is, if it is an input.
    pub fn tensor(&self, id: TermId) -> Option<&Tensor> {
        match self.terms.get(id) {
            Term::Input(place) => Some(&self.tensors[place]),
            _ => None,
        }
    }

    /// The instruction that wrote all of an input's buffer, in order and in the input's type.
    pub fn writer(&self, id: TermId) -> Option<&'g Instruction<'p>> {
        let tensor = self.tensor(id)?;
        let writer = &self.graph.instructions[self.uses[tensor.value].definition?];
        let out = writer.edge("out")?;
        let is_whole = out.value == tensor.value && out.replaces_buffer();
        (is_whole && out.view.dtype == tensor.view.dtype).then_some(writer)
    }

    /// The expression of the map that wrote an input, before it is stored in the input's type.
    pub fn definition(&mut self, id: TermId) -> Option<TermId> {
        if let Some(&known) = self.definitions.get(&id) {
            return known;
        }
        let definition = self.inline_writer(id);
        self.definitions.insert(id, definition);
        definition
    }

    fn inline_writer(&mut self, id: TermId) -> Option<TermId> {
        let map = self.writer(id).filter(|map| !is_long(map))?;
        let expression = map.expression()?;
        let Tensor { value, view } = self.tensor(id)?.clone();
        let made = &map.edge("out")?.view;
        // A program that widens a step to `f64` needs the range or the bits.
        let root_type = self.graph.instructions[self.root].edge("out")?.view.dtype;
        let is_widened = expression.arithmetic == DType::F64 && root_type != DType::F64;
        if expression.arithmetic.is_integer() || is_widened {
            return None;
        }
        if expression.has_index() && !view.is_same_view(made) {
            return None;
        }
        let mut inputs = Vec::new();
        for edge in map.reads() {
            let aligned = compose_positions(&edge.view.broadcast(&made.shape)?, &view)?;
            inputs.push(self.input(edge.value, aligned)?);
        }
        self.opened.extend(self.uses[value].definition);
        Some(self.terms.inline(&expression, &inputs))
    }

    /// Like [`Self::definition`], for floats only: storing an integer changes a value.
    fn float_definition(&mut self, id: TermId) -> Option<TermId> {
        if self.tensor(id)?.view.dtype.is_integer() {
            return None;
        }
        let definition = self.definition(id)?;
        Some(self.terms.unrounded(definition))
    }

    /// The input that an input is a copy of, or a cast of to a float.
    pub fn cast_source(&mut self, id: TermId) -> Option<TermId> {
        self.float_definition(id).filter(|&source| self.tensor(source).is_some())
    }

    /// A term, and then each that it is a copy or a cast of.
    pub fn casts(&mut self, id: TermId) -> Vec<TermId> {
        let first = self.terms.unrounded(id);
        let sources = std::iter::successors(Some(first), |&id| self.cast_source(id));
        sources.take(MAX_CASTS).collect()
    }

    /// What is left of a term without its copies, casts and roundings.
    pub fn uncast(&mut self, id: TermId) -> TermId {
        self.casts(id).pop().unwrap_or(id)
    }

    /// The operation that computes a term, or else the input that it is a cast of.
    pub fn open(&mut self, id: TermId) -> TermId {
        let source = self.uncast(id);
        self.float_definition(source).unwrap_or(source)
    }

    /// The [opened](Self::open) term.
    pub fn operation(&mut self, id: TermId) -> Term {
        let opened = self.open(id);
        self.terms.get(opened)
    }

    /// The opened term, for expanding it into a polynomial.
    pub fn part(&mut self, id: TermId) -> Part {
        let opened = self.open(id);
        match self.terms.number(opened) {
            Some(value) => Part::Number(value),
            None => Part::Term(opened, self.terms.get(opened)),
        }
    }

    /// The tensor of this type that a term is, or is a cast of.
    pub fn tensor_of_type(&mut self, id: TermId, dtype: DType) -> Option<Tensor> {
        let casts = self.casts(id);
        let mut tensors = casts.into_iter().filter_map(|id| self.tensor(id));
        tensors.find(|tensor| tensor.view.dtype == dtype).cloned()
    }

    /// Whether only the root and the opened maps need a term and those that it is a cast of.
    pub fn is_private(&mut self, id: TermId) -> bool {
        self.casts(id).into_iter().filter_map(|id| self.tensor(id)).all(|tensor| {
            let uses = &self.uses[tensor.value];
            !uses.escapes && uses.readers.iter().all(|reader| self.opened.contains(reader))
        })
    }

    /// Counts the writer of an input among the instructions that the root is to replace.
    pub fn absorb_writer(&mut self, id: TermId) {
        let writer = self.tensor(id).and_then(|tensor| self.uses[tensor.value].definition);
        self.opened.extend(writer);
    }
}

fn is_long(map: &Instruction<'_>) -> bool {
    matches!(map.attribute("expr"), Some(Attribute::Text(text)) if text.len() > MAX_EXPRESSION_BYTES)
}
