//! What follows a product: an addend, a bias and an activation.

use stream_executor_sdk::ops::Activation;
use stream_executor_sdk::{DType, Operand, Result};

use crate::kernels::Planner;
use crate::pipeline::Tensor;

/// The part of an epilogue that a vendor's call does itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Epilogue {
    /// Whether the call adds a bias, which is dense and aligned to 16 bytes.
    pub bias: bool,
    /// The activation that the call applies last.
    pub activation: Option<Activation>,
}

/// A tensor that is added to a product, after it is multiplied by `factor`.
#[derive(Clone, Copy)]
pub(super) struct Addend<'a> {
    pub operand: &'a Operand,
    pub factor: f64,
}

/// The part of an epilogue that is left to a portable kernel.
pub(super) struct UnfusedEpilogue<'a> {
    pub out: &'a Operand,
    pub addend: Option<Addend<'a>>,
    pub bias: Option<&'a Operand>,
    pub activation: Option<Activation>,
}

impl UnfusedEpilogue<'_> {
    pub fn is_empty(&self) -> bool {
        self.addend.is_none() && self.bias.is_none() && self.activation.is_none()
    }

    /// The bias and the activation, as a vendor would be asked for them.
    pub fn epilogue(&self) -> Epilogue {
        Epilogue { bias: self.bias.is_some(), activation: self.activation }
    }

    /// Whether the product has to stay in `f32` until this has added to it. Rounded to 16 bits, it
    /// could overflow, or lose the digits that are left once a bias has cancelled the others.
    pub fn needs_wide_product(&self) -> bool {
        self.out.dtype.is_16_bit_float() && (self.addend.is_some() || self.bias.is_some())
    }

    /// Leaves the bias to the vendor.
    pub fn fuse_bias(&mut self) -> Result<Epilogue> {
        let bias = self.bias.take();
        if let Some(bias) = bias {
            bias.require(bias.is_dense() && bias.alignment >= 16)?;
        }
        Ok(Epilogue { bias: bias.is_some(), activation: None })
    }

    /// Leaves the bias and the activation to the vendor.
    pub fn fuse(&mut self) -> Result<Epilogue> {
        Ok(Epilogue { activation: self.activation.take(), ..self.fuse_bias()? })
    }

    /// Where the product goes: straight to `out`, unless that would round it too soon or overwrite
    /// the addend.
    pub fn target(&self, planner: &mut Planner<'_>) -> Tensor {
        let shape = self.out.shape.clone();
        if self.needs_wide_product() {
            planner.pipeline.scratch(DType::F32, shape)
        } else if self.addend.is_some_and(|addend| addend.operand.same_as.is_some()) {
            planner.pipeline.scratch(self.out.dtype, shape)
        } else {
            self.out.into()
        }
    }

    /// Computes `out` from the product, which is `out` itself or a scratch tensor.
    pub fn finish(&self, planner: &mut Planner<'_>, product: &Tensor) -> Result<()> {
        if self.is_empty() && !product.is_scratch() {
            return Ok(());
        }
        let addend = self.addend.map(|addend| (Tensor::from(addend.operand), addend.factor));
        let bias = self.bias.map(Tensor::from);
        let mut text = "product".to_owned();
        let mut inputs = vec![("product", product)];
        if let Some((addend, factor)) = &addend {
            text += &format!(" + {factor:?} * addend");
            inputs.push(("addend", addend));
        }
        if let Some(bias) = &bias {
            text += " + bias";
            inputs.push(("bias", bias));
        }
        planner.assign_activated(&self.out.into(), &text, &inputs, self.activation)
    }
}
