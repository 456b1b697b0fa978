//! Reads the header of a safetensors file, in memory that is a small multiple of its size.
//!
//! The format's own reader first copies the header into a tree, which can take forty times that.

use std::collections::BTreeMap;
use std::fmt::Display;

use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::value::RawValue;
use stream_executor_sdk::quoted;

/// The one key of a header that does not name a tensor.
pub(super) const METADATA_KEY: &str = "__metadata__";

pub(super) struct Header<'a> {
    /// They lie end to end, and have the sizes of their shapes.
    pub tensors: Metadata,
    /// The `__metadata__`, which is for other programs.
    pub metadata: Option<&'a RawValue>,
}

pub(super) fn parse(header: &[u8]) -> Result<Header<'_>, String> {
    let mut entries: BTreeMap<String, &RawValue> = serde_json::from_slice(header).map_err(brief)?;
    let metadata = entries.remove(METADATA_KEY);
    let mut tensors = Vec::new();
    for (name, entry) in entries {
        let info = serde_json::from_str::<TensorInfo>(entry.get())
            .map_err(|error| format!("in {}, {}", quoted(&name), brief(error)))?;
        tensors.push((name, info));
    }
    tensors.sort_by_key(|(_, info)| info.data_offsets);
    Ok(Header { tensors: Metadata::new(None, tensors).map_err(brief)?, metadata })
}

/// Makes a parser's error short and printable, since it may quote any text from the file.
pub(super) fn brief(error: impl Display) -> String {
    let visible = |c: char| if c.is_control() { char::REPLACEMENT_CHARACTER } else { c };
    error.to_string().chars().take(200).map(visible).collect()
}
