//! What follows a product: an addend, a bias and an activation.

use stream_executor_sdk::ops::Activation;
use stream_executor_sdk::{Operand, Result};

use crate::kernels::Planner;
use crate::pipeline::Tensor;

/// The part of an epilogue that a vendor's call does itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Epilogue {
    /// Whether it adds a bias, which is dense and aligned to 16 bytes.
    pub bias: bool,
    /// What it applies last.
    pub activation: Option<Activation>,
}

/// The part that is left to a portable kernel.
pub(super) struct Leftover<'a> {
    pub out: &'a Operand,
    /// With its factor.
    pub addend: Option<(&'a Operand, f64)>,
    pub bias: Option<&'a Operand>,
    pub activation: Option<Activation>,
}

impl Leftover<'_> {
    pub fn is_empty(&self) -> bool {
        self.addend.is_none() && self.bias.is_none() && self.activation.is_none()
    }

    /// The bias and the activation, as a vendor would be asked for them.
    pub fn epilogue(&self) -> Epilogue {
        Epilogue { bias: self.bias.is_some(), activation: self.activation }
    }

    /// Leaves the bias and the activation to the vendor.
    pub fn fuse(&mut self) -> Result<Epilogue> {
        if let Some(bias) = self.bias {
            bias.require(bias.is_dense() && bias.alignment >= 16)?;
        }
        let epilogue = self.epilogue();
        (self.bias, self.activation) = (None, None);
        Ok(epilogue)
    }

    /// Where the product goes: straight to `out`, unless that would overwrite the addend.
    pub fn target(&self, planner: &mut Planner<'_>) -> Tensor {
        match self.addend {
            Some((addend, _)) if addend.same_as.is_some() => {
                planner.pipeline.scratch(self.out.dtype, self.out.shape.clone())
            }
            _ => self.out.into(),
        }
    }

    pub fn finish(&self, planner: &mut Planner<'_>, product: &Tensor) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let (addend, bias) =
            (self.addend.map(|(addend, _)| Tensor::from(addend)), self.bias.map(Tensor::from));
        let (mut text, mut inputs) = ("product".to_owned(), vec![("product", product)]);
        if let Some((addend, (_, factor))) = addend.as_ref().zip(self.addend) {
            text += &format!(" + {factor:?} * addend");
            inputs.push(("addend", addend));
        }
        if let Some(bias) = &bias {
            text += " + bias";
            inputs.push(("bias", bias));
        }
        let function = self.activation.map_or("", Activation::name);
        planner.assign(&self.out.into(), &format!("{function}({text})"), &inputs)
    }
}
