//! The ops of the domain `com.microsoft`, which ONNX Runtime's optimizers and exporters write.

mod attention;
mod fused;
mod quantized;

use super::Op;

pub(super) const FAMILIES: &[&[Op]] = &[attention::OPS, fused::OPS, quantized::OPS];
