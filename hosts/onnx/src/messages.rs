//! A model as the messages of `onnx.proto`, for the execution provider, which is given a graph and no
//! file. This is no public API.

use stream_executor::{DType, Result, Tensors};

use crate::file::Source;
pub use crate::file::proto::*;

/// The type with this number in `TensorProto.DataType`, if a buffer can have it.
pub fn element_type(code: i32) -> Option<DType> {
    crate::file::element_type(code.into()).ok()
}

/// Checks a model whose tensors all have their data in `external`. `angles` has the places of the outputs
/// that lead to a sine or a cosine outside it, and so are not computed in 16 bits.
pub fn read(
    model: &Model,
    external: &Tensors,
    name: String,
    angles: &[usize],
) -> Result<crate::Model> {
    crate::Model::new(model, Source::Memory { bytes: &[], external }, name, angles)
}
