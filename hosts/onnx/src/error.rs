//! Why a model, or one of its nodes, is refused.

use std::fmt::{self, Display};

use indexmap::IndexMap;
use stream_executor::Error;

/// Why one node or one tensor cannot be imported. The caller adds which one it is.
#[derive(Clone, Debug)]
pub(crate) enum Refusal {
    /// It breaks the rules of ONNX.
    Invalid(String),
    /// It is valid, but this crate cannot run it.
    Unsupported(String),
    /// Something else failed, such as reading a file.
    Failed(Error),
}

pub(crate) type Checked<T = ()> = Result<T, Refusal>;

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error {
            // The place is a line of this crate, which means nothing to the model's user.
            Error::InvalidProgram { reason, .. } => Self::Invalid(reason),
            other => Self::Failed(other),
        }
    }
}

impl Refusal {
    /// The error for a refusal of `place`, as in "the initializer `w`".
    pub fn at(self, place: impl Into<String>) -> Error {
        match self {
            Self::Invalid(reason) => Error::program(place, reason),
            Self::Unsupported(reason) => Error::unsupported(place, reason),
            Self::Failed(error) => error,
        }
    }
}

/// Returns a [`Refusal::Invalid`] with this text.
macro_rules! invalid {
    ($($text:tt)+) => { return Err($crate::error::Refusal::Invalid(format!($($text)+))) };
}

/// Returns a [`Refusal::Unsupported`] with this text.
macro_rules! unsupported {
    ($($text:tt)+) => { return Err($crate::error::Refusal::Unsupported(format!($($text)+))) };
}

/// Returns a [`Refusal::Invalid`] with this text, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($text:tt)+) => {
        if !$condition {
            $crate::error::invalid!($($text)+);
        }
    };
}

pub(crate) use {invalid, require, unsupported};

/// Quotes text from a model for a message: escaped, and cut if it is long.
pub(crate) fn quoted(text: &str) -> String {
    const MAX_CHARS: usize = 160;
    let shown: String = text.chars().take(MAX_CHARS).flat_map(char::escape_debug).collect();
    let cut = if text.chars().nth(MAX_CHARS).is_some() { "..." } else { "" };
    format!("`{shown}{cut}`")
}

/// A part of a model that cannot be run.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct UnsupportedNode {
    /// The node's name, or that of its first output if it has none.
    pub name: String,
    /// Its op, with the domain ahead of it unless that is ONNX's own. For a value that no node
    /// makes, it is `input` or `output`.
    pub op: String,
    /// Why it cannot be run.
    pub reason: String,
}

impl Display for UnsupportedNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}: {}", quoted(&self.op), quoted(&self.name), self.reason)
    }
}

/// The one error that names all of `nodes`, with a line for each op and reason.
pub(crate) fn unsupported_model(model: &str, nodes: &[UnsupportedNode]) -> Error {
    let mut groups = IndexMap::<_, Vec<_>>::new();
    for node in nodes {
        groups.entry((&node.op, &node.reason)).or_default().push(quoted(&node.name));
    }
    let mut text = "these parts cannot be run; export the model without them, or do their work \
                    outside it"
        .to_owned();
    for ((op, reason), names) in groups {
        text += &format!("\n  {} ({}): {reason}", quoted(op), names.join(", "));
    }
    Error::unsupported(model, text)
}
