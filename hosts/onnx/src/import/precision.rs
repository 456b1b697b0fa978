//! Runs an `f32` model in 16 bits.
//!
//! Products round their inputs to 16 bits, and give 16 bits. Most other ops follow their inputs, so
//! a value is narrow once it has been through a product. What never meets a product stays `f32`:
//! positions, angles and masks. Ops whose results grow quickly widen their inputs again.

use std::str::FromStr;

use stream_executor::{DType, Error, f16};

use super::Slot;
use crate::error::{Checked, quoted};
use crate::ops::Floats;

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

    /// The type that a node takes those of its `inputs` in that are `f32` or stand for it.
    pub(super) fn choose(
        self,
        floats: Floats,
        inputs: &[Option<Slot<'_>>],
    ) -> Checked<Option<DType>> {
        let Some(narrow) = self.narrow_type() else { return Ok(None) };
        let inputs = || inputs.iter().flatten();
        let is_narrow = match floats {
            Floats::Narrow => true,
            Floats::Wide => false,
            Floats::Table => match inputs().next() {
                Some(table @ Slot::Known(known)) => {
                    known.tensor.shape().len() > 1 && fits(table, narrow)?
                }
                other => other.is_some_and(|slot| slot.dtype() == narrow),
            },
            Floats::Follow => {
                let mut is_narrow = inputs().any(|slot| slot.dtype() == narrow);
                for slot in inputs().filter(|slot| slot.dtype() == DType::F32) {
                    is_narrow = is_narrow && fits(slot, narrow)?;
                }
                is_narrow
            }
        };
        Ok(Some(if is_narrow { narrow } else { DType::F32 }))
    }
}

/// Whether `slot` is known, and none of its finite `f32` elements would become infinite in `narrow`.
fn fits(slot: &Slot<'_>, narrow: DType) -> Checked<bool> {
    /// A larger tensor is taken for weights. No mask is that large, and reading it takes long.
    const MAX_CHECKED: usize = 1 << 22;
    let Slot::Known(known) = slot else { return Ok(false) };
    if known.tensor.dtype() != DType::F32 || known.tensor.len() > MAX_CHECKED {
        return Ok(true);
    }
    // The least `f32`, which masks are made of, is past the range of `bf16` too.
    let largest = if narrow == DType::F16 { f16::MAX.to_f32() } else { f32::MAX / 2.0 };
    Ok(known.tensor.to_vec::<f32>()?.iter().all(|it| it.is_infinite() || it.abs() <= largest))
}
