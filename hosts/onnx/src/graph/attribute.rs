//! The value of a node's attribute.

use std::hash::{Hash, Hasher};

use stream_executor::Result;

use super::Graph;
use crate::error::quoted;
use crate::file::{StoredTensor, proto};

pub(crate) enum Attribute {
    Int(i64),
    Float(f32),
    Text(String),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Texts(Vec<String>),
    Tensor(StoredTensor),
    Graph(Graph),
    /// One that cannot be used, with the reason.
    Unsupported(String),
}

impl Attribute {
    /// The value of an attribute that is neither a tensor nor a graph.
    pub(super) fn plain(stored: &proto::Attribute) -> Self {
        let text = |bytes: &Vec<u8>| String::from_utf8_lossy(bytes).into_owned();
        // A writer may leave out the kind, and may leave out a value that is 0 or empty.
        match (stored.kind, stored) {
            (1, _) | (0, proto::Attribute { float: Some(_), .. }) => {
                Self::Float(stored.float.unwrap_or(0.0))
            }
            (2, _) | (0, proto::Attribute { int: Some(_), .. }) => {
                Self::Int(stored.int.unwrap_or(0))
            }
            (3, _) | (0, proto::Attribute { text: Some(_), .. }) => {
                Self::Text(stored.text.as_ref().map(text).unwrap_or_default())
            }
            (6, _) => Self::Floats(stored.floats.clone()),
            (8, _) => Self::Texts(stored.texts.iter().map(text).collect()),
            (0, _) if !stored.floats.is_empty() => Self::Floats(stored.floats.clone()),
            (0, _) if !stored.texts.is_empty() => {
                Self::Texts(stored.texts.iter().map(text).collect())
            }
            (0 | 7, _) => Self::Ints(stored.ints.clone()),
            _ => Self::Unsupported(format!(
                "its attribute {} is of a kind that no op here takes",
                quoted(&stored.name)
            )),
        }
    }

    /// Hashes its kind and its value. It takes all graphs for equal.
    pub fn hash_into(&self, hasher: &mut impl Hasher) -> Result<()> {
        std::mem::discriminant(self).hash(hasher);
        match self {
            Self::Int(number) => number.hash(hasher),
            Self::Float(number) => number.to_bits().hash(hasher),
            Self::Text(text) | Self::Unsupported(text) => text.hash(hasher),
            Self::Ints(list) => list.hash(hasher),
            Self::Floats(list) => bytemuck::cast_slice::<f32, u32>(list).hash(hasher),
            Self::Texts(list) => list.hash(hasher),
            Self::Tensor(StoredTensor { tensor, .. }) => {
                (tensor.dtype(), tensor.bytes()?).hash(hasher)
            }
            Self::Graph(_) => {}
        }
        Ok(())
    }

    /// The text of a whole number or a word, which an op may list the choices for.
    pub fn as_choice(&self) -> Option<String> {
        match self {
            Self::Int(number) => Some(number.to_string()),
            Self::Text(text) => Some(text.clone()),
            _ => None,
        }
    }
}
