//! Runs an `f32` model in 16 bits.
//!
//! Products round their inputs to 16 bits, and give 16 bits. Most other ops follow their inputs, so
//! a value is narrow once it has been through a product. What never meets a product stays `f32`,
//! as masks do, and so does all that leads to an angle. Ops whose results grow quickly widen their inputs again.

use std::str::FromStr;

use stream_executor::{DType, Error, f16};

use super::program::Draft;
use super::{Known, Slot};
use crate::error::{Checked, quoted};
use crate::graph::{Node, ValueInfo};
use crate::model::Contents;
use crate::ops::Floats;

/// The ops whose results have only elements of their first input.
const REARRANGING: &[&str] = &[
    "Identity",
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Transpose",
    "Expand",
    "Tile",
    "Slice",
    "Split",
];

/// The type that a model's `f32` values are computed in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Each value has the type that the model gives it.
    #[default]
    Model,
    /// Products and what follows them are `f16`. Sums, norms and softmax are computed in `f32`.
    F16,
    /// The same with `bf16`, which has fewer bits than `f16` but the range of `f32`.
    Bf16,
}

/// Reads `model`, `f16` or `bf16`.
impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name {
            "model" => Ok(Self::Model),
            "f16" => Ok(Self::F16),
            "bf16" => Ok(Self::Bf16),
            _ => Err(Error::argument(quoted(name), "is no precision; choose model, f16 or bf16")),
        }
    }
}

impl Precision {
    /// The type that stands for `f32`, if another does.
    pub(crate) fn narrow_type(self) -> Option<DType> {
        match self {
            Self::Model => None,
            Self::F16 => Some(DType::F16),
            Self::Bf16 => Some(DType::Bf16),
        }
    }

    /// The type that the model gives a value of the type `found`.
    pub(super) fn model_type(self, found: DType) -> DType {
        if self.narrow_type() == Some(found) { DType::F32 } else { found }
    }

    /// Refuses a model that has values of the narrow type, since they would be taken for `f32`.
    pub(super) fn check(self, model: &Contents) -> Result<(), Error> {
        let Some(narrow) = self.narrow_type() else { return Ok(()) };
        let mut stored = model.values.iter().filter_map(ValueInfo::stored);
        let mut has_narrow = stored.any(|it| it.tensor.dtype() == narrow)
            || model.inputs.iter().any(|port| port.dtype == Ok(narrow));
        model.graph.for_each_node(&mut |node| {
            has_narrow |= node.stated_types().any(|dtype| dtype.is_ok_and(|it| it == narrow));
        });
        if !has_narrow {
            return Ok(());
        }
        let reason =
            format!("is for a model in f32, and {} has {narrow}; leave it out", model.name);
        Err(Error::argument(format!("the precision `{narrow}`"), reason))
    }
}

impl Draft<'_, '_> {
    /// The type that a node takes those of its `inputs` in that are `f32` or stand for it.
    pub(super) fn float_type(
        &self,
        floats: Floats,
        node: &Node,
        inputs: &[Option<Slot<'_>>],
    ) -> Checked<Option<DType>> {
        /// A larger table is taken for weights, since reading it would take long at each shape.
        const MAX_CHECKED_TABLE: usize = 1 << 22;
        let Some(narrow) = self.options.precision.narrow_type() else { return Ok(None) };
        let origins = self.origins(node, inputs);
        self.note_results(node, origins.first());
        let inputs = || origins.iter();
        let is_narrow = match floats {
            Floats::Narrow => true,
            Floats::Wide => false,
            Floats::Table => match inputs().next() {
                Some(table @ Slot::Known(Known { tensor, .. })) => {
                    tensor.shape().len() > 1
                        && (tensor.len() > MAX_CHECKED_TABLE || self.fits(table, narrow)?)
                }
                other => other.is_some_and(|slot| slot.dtype() == narrow),
            },
            Floats::Follow => {
                let mut is_narrow = inputs().any(|slot| slot.dtype() == narrow);
                for slot in inputs().filter(|slot| slot.dtype() == DType::F32) {
                    is_narrow = is_narrow && self.fits(slot, narrow)?;
                }
                is_narrow
            }
        };
        Ok(Some(if is_narrow { narrow } else { DType::F32 }))
    }

    /// The inputs that a node has, each as the known tensor that it was rearranged from, if any.
    fn origins<'p>(&self, node: &Node, inputs: &[Option<Slot<'p>>]) -> Vec<Slot<'p>> {
        let rearranged = self.rearranged.borrow();
        let origin = |(place, slot): (usize, &Option<Slot<'p>>)| {
            let known = node.input(place).and_then(|id| rearranged.get(&id));
            Some(match (slot.as_ref()?, known) {
                (Slot::Computed(value), Some(known)) if value.dtype() == DType::F32 => {
                    Slot::Known(known.clone())
                }
                (own, _) => own.clone(),
            })
        };
        inputs.iter().enumerate().filter_map(origin).collect()
    }

    /// Notes whether a node's results are rearranged from a known tensor, given its first origin.
    fn note_results(&self, node: &Node, origin: Option<&Slot<'_>>) {
        let mut rearranged = self.rearranged.borrow_mut();
        for &id in node.outputs.iter().flatten() {
            // In a loop, a value may have been known in an earlier iteration.
            rearranged.remove(&id);
            if let Some(Slot::Known(known)) = origin
                && REARRANGING.contains(&node.op_name.as_str())
            {
                rearranged.insert(id, known.clone());
            }
        }
    }

    /// Whether `slot` is known, and none of its finite `f32` elements would be infinite in `narrow`.
    fn fits(&self, slot: &Slot<'_>, narrow: DType) -> Checked<bool> {
        let Slot::Known(Known { tensor, stored }) = slot else { return Ok(false) };
        if tensor.dtype() != DType::F32 {
            return Ok(true);
        }
        if let Some(fits) = stored.and_then(|id| self.fitting.borrow().get(&id).copied()) {
            return Ok(fits);
        }
        // The least `f32`, which masks are made of, is past the range of `bf16` too.
        let largest = if narrow == DType::F16 { f16::MAX.to_f32() } else { f32::MAX / 2.0 };
        let fits = tensor.to_vec::<f32>()?.iter().all(|it| it.is_infinite() || it.abs() <= largest);
        self.fitting.borrow_mut().extend(stored.map(|id| (id, fits)));
        Ok(fits)
    }
}
