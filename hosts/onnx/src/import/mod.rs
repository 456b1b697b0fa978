//! Translates a model into a program, for one set of input shapes.
//!
//! The importer walks the graph, and gives each value a [`Slot`]. A node whose inputs are all known
//! and small is computed at once, on the host, which is how shapes are found. Any other node adds
//! thunks to the program. The importer only translates: the executor's compiler optimizes.

mod control;
mod expression;
mod fold;
mod known;
mod node;
mod precision;
mod program;

use std::collections::HashSet;

pub(crate) use expression::literal;
pub(crate) use known::Known;
pub(crate) use node::Node;
pub use precision::Precision;
use program::Draft;
use stream_executor::{
    DType, Error, Layout, Program, ProgramBuilder, Result, Tensor, Tensors, Value,
};

use crate::error::{
    Checked, Refusal, UnsupportedNode, invalid, quoted, unsupported, unsupported_model,
};
use crate::graph::{self, Graph, ValueId};
use crate::limits::{MAX_AXIS, MAX_FOLDED, MAX_NODES};
use crate::model::{Contents, Model};
use crate::ops::Evaluation;
use crate::signature::{Bindings, Shapes, Signature};

/// How a model is translated.
#[derive(Clone, Debug, Default)]
pub struct ImportOptions {
    pub(crate) precision: Precision,
    /// The outputs that may be written into an input's own buffer.
    pub(crate) carried: Vec<Carried>,
    /// Whether any other output may be written into an input's buffer too.
    pub(crate) updates_in_place: bool,
}

/// An output that becomes an input of the next run, by their places among the model's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Carried {
    pub output: usize,
    pub input: usize,
}

impl ImportOptions {
    /// The type that an `f32` model is computed in. Its inputs and outputs keep their types.
    #[must_use]
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }
}

/// A model as a program, for one [`Signature`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Imported {
    /// Its inputs have the model's names. It lacks those whose elements it does not read, such as
    /// the static ones.
    pub program: Program,
    /// The program's constants. A name stands for the same values in all imports of one model, so
    /// their programs can share a [`Store`](stream_executor::program::Store).
    pub constants: Tensors,
    /// For each of the model's outputs, the buffer that holds it. That has the output's name,
    /// unless an input has the same.
    pub outputs: Vec<String>,
}

/// What the importer has for a value.
#[derive(Clone)]
pub(crate) enum Slot<'p> {
    /// Its elements are known before the program runs.
    Known(Known),
    /// It is an input of the model, which the program declares once a thunk reads it.
    Input { name: String, layout: Layout },
    /// Thunks compute it.
    Computed(Value<'p>),
}

impl Slot<'_> {
    pub fn dtype(&self) -> DType {
        match self {
            Self::Known(known) => known.tensor.dtype(),
            Self::Input { layout, .. } => layout.dtype,
            Self::Computed(value) => value.dtype(),
        }
    }

    pub fn shape(&self) -> Vec<usize> {
        match self {
            Self::Known(known) => known.tensor.shape().to_vec(),
            Self::Input { layout, .. } => layout.shape.clone(),
            Self::Computed(value) => value.shape(),
        }
    }
}

impl Model {
    /// Translates it into a program for the inputs of `signature`.
    ///
    /// If parts of it cannot be run, the error is `unsupported`, and names all of them.
    pub fn import(&self, signature: &Signature, options: &ImportOptions) -> Result<Imported> {
        self.0.import(&self.0.bind(signature)?, options)
    }
}

impl Contents {
    pub fn import(&self, bindings: &Bindings, options: &ImportOptions) -> Result<Imported> {
        options.precision.check(self)?;
        let builder = ProgramBuilder::new();
        let mut importer = Importer {
            model: self,
            draft: Draft::new(&builder, self, options),
            slots: vec![None; self.values.len()],
            unsupported: self.unsupported_inputs(),
            visits: 0,
            fold_budget: MAX_FOLDED,
            folded: fold::Memo::default(),
        };
        importer.bind_inputs(bindings)?;
        let walked = importer.walk(&self.graph).and_then(|()| importer.finish());
        walked.map_err(|error| match error {
            Error::InvalidProgram { place, reason, .. } => {
                self.disagreement(bindings).unwrap_or_else(|| {
                    let shapes = Shapes(self, bindings);
                    Error::program(
                        place,
                        format!("{reason}; check the model, and that it takes {shapes}"),
                    )
                })
            }
            other => other,
        })
    }
}

struct Importer<'m, 'p> {
    model: &'m Contents,
    draft: Draft<'m, 'p>,
    /// `None` for a constant, and for a value that a node which cannot be run has left undefined.
    slots: Vec<Option<Slot<'p>>>,
    unsupported: Vec<UnsupportedNode>,
    /// The nodes that have been walked.
    visits: usize,
    /// The elements that may still be computed on the host.
    fold_budget: usize,
    folded: fold::Memo,
}

impl<'p> Importer<'_, 'p> {
    fn bind_inputs(&mut self, Bindings(bindings): &Bindings) -> Result<()> {
        let model = self.model;
        for ((port, id), binding) in model.inputs.iter().zip(&model.graph.inputs).zip(bindings) {
            let Some(binding) = binding else { continue };
            let layout = binding.layout.clone();
            self.slots[id.0] = Some(match &binding.value {
                Some(bytes) => {
                    let tensor = Tensor::from_bytes(layout.dtype, layout.shape, bytes.clone())?;
                    Slot::Known(Known::derived(tensor))
                }
                None => Slot::Input { name: port.name.clone(), layout },
            });
        }
        Ok(())
    }

    fn slot(&self, id: ValueId) -> Option<Slot<'p>> {
        self.slots[id.0].clone().or_else(|| {
            let stored = self.model.values[id.0].stored()?;
            Some(match &stored.unpacked {
                Some(layout) => {
                    Slot::Computed(self.draft.unpack_4_bits(&stored.tensor, id, layout))
                }
                None => Slot::Known(Known { tensor: stored.tensor.clone(), stored: Some(id) }),
            })
        })
    }

    /// The slots of the values that a graph gives. `None` if one cannot be had, which has been noted.
    fn outputs_of(&mut self, graph: &Graph) -> Option<Vec<Slot<'p>>> {
        for id in &graph.outputs {
            let value = &self.model.values[id.0];
            let reason = match &value.constant {
                Some(Err(reason)) => reason.clone(),
                Some(Ok(stored)) if stored.unpacked.is_some() => {
                    "it has integers of 4 bits".to_owned()
                }
                _ => continue,
            };
            self.unsupported.push(UnsupportedNode {
                name: value.name.clone(),
                op: "output".to_owned(),
                reason,
            });
            return None;
        }
        graph.outputs.iter().map(|&id| self.slot(id)).collect()
    }

    /// Counts work toward the limit, in which a node weighs as much as 8 values. They are its own,
    /// and any `other_values` of the subgraph that it is calling.
    fn visit(&mut self, node: &graph::Node, other_values: usize) -> Result<()> {
        self.visits += 1 + (node.inputs.len() + node.outputs.len() + other_values) / 8;
        if self.visits > MAX_NODES || self.draft.builder.thunk_count() > Program::MAX_THUNKS {
            let limits = format!("{MAX_NODES} nodes or {} thunks", Program::MAX_THUNKS);
            let reason = format!("with its loops written out, the model has more than {limits}");
            return Err(Error::unsupported(node.place(), reason));
        }
        Ok(())
    }

    /// Imports each node of `graph`. It notes those that are unsupported, and goes on past them.
    fn walk(&mut self, graph: &Graph) -> Result<()> {
        let Contents { analysis, values, .. } = self.model;
        for node in &graph.nodes {
            self.visit(node, 0)?;
            let inputs = node.inputs.iter().map(|input| match input {
                Some(id) => self.slot(*id).map(Some),
                None => Some(None),
            });
            let outcome = match (analysis.refusal(node, values), inputs.collect::<Option<Vec<_>>>())
            {
                (Some(reason), _) => Err(Refusal::Unsupported(reason)),
                (None, Some(inputs)) => self.import_node(node, &inputs),
                (None, None) => Ok(None),
            };
            let outputs = match outcome {
                Ok(Some(outputs)) => outputs,
                Ok(None) => self.skip_subgraphs(node),
                Err(Refusal::Unsupported(reason)) => {
                    self.unsupported.push(node.unsupported(reason));
                    self.skip_subgraphs(node)
                }
                Err(refusal) => return Err(refusal.at(node.place())),
            };
            let mut outputs = outputs.into_iter();
            for id in &node.outputs {
                let slot = outputs.next().flatten();
                if let Some(id) = id {
                    self.slots[id.0] = slot;
                }
            }
        }
        Ok(())
    }

    /// Notes what is unsupported inside a node that cannot be imported. Gives its outputs: none.
    fn skip_subgraphs(&mut self, node: &graph::Node) -> Vec<Option<Slot<'p>>> {
        for graph in node.subgraphs() {
            self.unsupported.extend(self.model.analysis.refusals(graph, &self.model.values));
        }
        Vec::new()
    }

    /// The outputs of a node, or `None` if something inside it is unsupported.
    fn import_node(
        &mut self,
        node: &graph::Node,
        inputs: &[Option<Slot<'p>>],
    ) -> Checked<Option<Vec<Option<Slot<'p>>>>> {
        let Some(op) = node.op else { return Ok(None) };
        self.draft.builder.name_thunks(Some(&node.name));
        let outputs = if op.evaluation == Evaluation::ControlFlow {
            let Some(outputs) = self.control_flow(node, inputs)? else { return Ok(None) };
            outputs.into_iter().map(Some).collect()
        } else if let Some(folded) = self.fold(node, inputs)? {
            folded
        } else {
            Node::new(node, inputs, &self.draft).lower()?
        };
        self.draft.builder.check()?;

        for (position, id) in node.outputs.iter().enumerate() {
            match outputs.get(position).and_then(Option::as_ref) {
                Some(slot) if slot.shape().iter().any(|&size| size > MAX_AXIS) => {
                    invalid!("it gives the shape {:?}, which is too large", slot.shape());
                }
                None if id.is_some_and(|id| self.model.values[id.0].is_used) => {
                    unsupported!("its output {position} is not implemented");
                }
                _ => {}
            }
        }
        Ok(Some(outputs))
    }

    fn finish(mut self) -> Result<Imported> {
        let model = self.model;
        let slots = self.outputs_of(&model.graph).filter(|_| self.unsupported.is_empty());
        let Some(slots) = slots else {
            // A loop, or a branch that is passed over, may have noted a node several times.
            let mut seen = HashSet::new();
            self.unsupported.retain(|node| seen.insert(node.clone()));
            return Err(unsupported_model(&model.name, &self.unsupported));
        };
        self.draft.builder.name_thunks(None);
        let inputs: HashSet<_> = model.graph.inputs.iter().collect();
        let mut outputs = Vec::new();
        for ((port, &id), slot) in model.outputs.iter().zip(&model.graph.outputs).zip(&slots) {
            let buffer = self.draft.output(port, id, slot, inputs.contains(&id));
            outputs.push(buffer.map_err(|it| it.at(format!("the output {}", quoted(&port.name))))?);
        }
        let (program, constants) = self.draft.finish().map_err(|it| it.at(&model.name))?;
        Ok(Imported { program, constants, outputs })
    }
}
