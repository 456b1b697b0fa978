//! Named tensors on the host: a model's weights, a run's inputs and its results.

mod convert;
mod file;
mod fp8;
mod header;
mod nearest;
pub(crate) mod shards;
mod source;
mod tensor;

use std::path::{Path, PathBuf};

pub use file::TensorFile;
use indexmap::IndexMap;
use serde_json::value::RawValue;
use stream_executor_sdk::quoted;
pub(crate) use tensor::Overflow;
pub use tensor::Tensor;

use super::error::list;
use crate::{DType, Error, Layout, Result};

/// Tensors by name, in memory or in safetensors files.
#[derive(Clone, Debug, Default)]
pub struct Tensors {
    /// A tensor, or the name of its type in the file if that is no [`DType`]. Such a tensor is an
    /// error only when it is asked for.
    entries: IndexMap<String, Result<Tensor, String>>,
    files: Vec<PathBuf>,
    /// The `__metadata__` of a file that is going to be saved again.
    metadata: Option<Box<RawValue>>,
}

impl Tensors {
    /// No tensors.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tensor, in place of any of that name.
    pub fn insert(&mut self, name: impl Into<String>, tensor: Tensor) {
        self.entries.insert(name.into(), Ok(tensor));
    }

    /// Adds all of `other`, in place of any of the same names.
    pub fn merge(&mut self, other: Self) {
        self.entries.extend(other.entries);
        self.files.extend(other.files);
    }

    /// The files that were opened for it, any index of shards among them.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(PathBuf::as_path)
    }

    /// Whether there is a tensor of this name.
    pub fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// The names of the tensors.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// The tensor of this name. If there is none, the error gives the nearest name.
    pub fn get(&self, name: &str) -> Result<&Tensor> {
        match self.entries.get(name) {
            Some(Ok(tensor)) => Ok(tensor),
            Some(Err(dtype)) => {
                Err(invalid(name, format!("has the type {dtype}, which no buffer has")))
            }
            None => Err(self.missing(name)),
        }
    }

    fn missing(&self, name: &str) -> Error {
        let reason = match nearest::nearest(name, self.names()) {
            // `quoted` cuts a long name short, and the two names may differ only at their ends.
            Some(nearest) => format!(
                "is missing from the data, where the nearest name is `{}`",
                nearest.escape_debug()
            ),
            None => {
                format!("is missing from the data, which has [{}]", list(self.names().map(quoted)))
            }
        };
        invalid(name, reason)
    }

    /// The tensor of this name as the contents of a buffer of `dtype` and `shape`.
    ///
    /// Another type is [converted](Tensor::convert), and reals with a last axis of 2 are read as complex.
    pub fn get_as(&self, name: &str, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        self.matching(name, dtype, shape)?.converted(dtype, shape, &|| Self::subject(name))
    }

    /// What an error calls the tensor of this name.
    pub(crate) fn subject(name: &str) -> String {
        format!("the tensor {}", quoted(name))
    }

    /// The tensor that [`Self::get_as`] would convert. No data is read.
    pub fn matching(&self, name: &str, dtype: DType, shape: &[usize]) -> Result<&Tensor> {
        let tensor = self.get(name)?;
        let declared = Layout::dense(dtype, shape);
        let wanted = if tensor.dtype().is_complex() { declared } else { declared.as_real() };
        if convert::is_possible(tensor.dtype(), wanted.dtype) && tensor.shape() == wanted.shape {
            return Ok(tensor);
        }
        // A file may give any number of axes, and the message must stay short.
        let found = match tensor.shape().len() {
            axes if axes > 2 * Layout::MAX_RANK => format!("has {axes} axes"),
            _ => format!("is {}{:?}", tensor.dtype(), tensor.shape()),
        };
        Err(invalid(name, format!("{found}, but the program needs {wanted}")))
    }
}

fn invalid(name: &str, reason: String) -> Error {
    Error::InvalidData { subject: Tensors::subject(name), reason }
}

impl<Name: Into<String>> FromIterator<(Name, Tensor)> for Tensors {
    fn from_iter<I: IntoIterator<Item = (Name, Tensor)>>(tensors: I) -> Self {
        Self {
            entries: tensors.into_iter().map(|(name, tensor)| (name.into(), Ok(tensor))).collect(),
            ..Self::default()
        }
    }
}
