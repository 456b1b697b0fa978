//! Reads an ONNX file. The data of large tensors stays where it is, and is read when it is used.

mod input;
pub mod proto;
mod tensors;

use std::io::{Read, Seek};

use input::Input;
use prost::Message;
use stream_executor::{Error, FORMAT_BYTES, Result, Wanted, mistaken_format};
pub(crate) use tensors::{Source, StoredTensor, element_type};

use crate::limits::MAX_FIELDS;

/// Decodes the `bytes` that `reader` has. Errors call it `name`.
pub(crate) fn decode(mut reader: impl Read + Seek, bytes: u64, name: &str) -> Result<proto::Model> {
    let mut start = Vec::new();
    let read = (&mut reader).take(FORMAT_BYTES as u64).read_to_end(&mut start);
    read.and_then(|_| reader.rewind()).map_err(|error| Error::io("read", name.as_ref(), error))?;
    if let Some(reason) = mistaken_format(&start, Wanted::Model) {
        return Err(Error::program(name, format!("it {reason}")));
    }
    let mut input = Input::new(reader, bytes as usize);
    let decoded = proto::Model::decode(&mut input);
    if let Some(error) = input.error.take() {
        return Err(Error::io("read", name.as_ref(), error));
    }
    if input.is_past_limit() {
        return Err(Error::program(
            name,
            format!("it has more than the limit of {MAX_FIELDS} fields"),
        ));
    }
    decoded.map_err(|error| {
        let detail: String = error.to_string().chars().take(200).collect();
        Error::program(
            name,
            format!("it is no ONNX model, or is cut short ({detail}); get it again"),
        )
    })
}
