//! Named tensors on the host: a model's weights, a run's inputs and its results.

mod file;
mod header;
mod nearest;

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use bytemuck::{pod_read_unaligned, try_cast_slice, try_cast_slice_mut};
pub use file::TensorFile;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use indexmap::IndexMap;
use stream_executor_sdk::quoted;

use super::error::list;
use crate::{DType, Element, Error, Layout, Result};

/// A dense, row-major tensor on the host. Clones share its data.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    data: Data,
}

#[derive(Clone)]
enum Data {
    Memory(Arc<Vec<u8>>),
    /// The data is read when it is needed, so a model never has to fit in the host's memory at once.
    File(file::Extent),
}

impl Tensor {
    /// A tensor with a copy of `values`.
    pub fn new<T: Element>(shape: impl Into<Vec<usize>>, values: &[T]) -> Result<Self> {
        Self::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(values).to_vec())
    }

    /// A tensor of elements in the machine's byte order.
    pub fn from_bytes(dtype: DType, shape: impl Into<Vec<usize>>, bytes: Vec<u8>) -> Result<Self> {
        let layout = Layout::dense(dtype, shape);
        if layout.byte_range().end != bytes.len() {
            let reason =
                format!("has {} elements, not {}", layout.len(), bytes.len() / dtype.size());
            return Err(Error::InvalidData { subject: format!("a tensor of {layout}"), reason });
        }
        Ok(Self { dtype, shape: layout.shape, data: Data::Memory(Arc::new(bytes)) })
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        Layout::dense(self.dtype, self.shape()).len()
    }

    /// Whether it has no element.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// Its elements as bytes.
    pub fn bytes(&self) -> Result<Cow<'_, [u8]>> {
        match &self.data {
            Data::Memory(bytes) => Ok(Cow::Borrowed(bytes)),
            Data::File(extent) => extent.read().map(Cow::Owned),
        }
    }

    /// Its elements in order, as tensors that are small if it lies in a file. Reading those one at a
    /// time keeps a large tensor from ever being whole in the host's memory.
    pub(crate) fn pieces(&self) -> Vec<Self> {
        const PIECE_BYTES: usize = 2 << 20;
        let Data::File(extent) = &self.data else { return vec![self.clone()] };
        let piece = |part: file::Extent| Self {
            dtype: self.dtype,
            shape: vec![part.len() / self.dtype.size()],
            data: Data::File(part),
        };
        extent.split(PIECE_BYTES).map(piece).collect()
    }

    /// Its elements, converted if they are floats of another width.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        Ok(bytemuck::pod_collect_to_vec(&self.convert(T::DTYPE)?.bytes()?))
    }

    /// As [`Self::convert`], except that reals stay reals, as the parts of a complex `dtype`.
    pub(crate) fn convert_parts(&self, dtype: DType) -> Result<Self> {
        self.convert(if self.dtype.is_complex() { dtype } else { dtype.real() })
    }

    /// The same values in another float type, or another complex one.
    pub fn convert(&self, dtype: DType) -> Result<Self> {
        if self.dtype == dtype {
            return Ok(self.clone());
        }
        let refusal = || Error::InvalidData {
            subject: format!("a tensor of {}", self.dtype),
            reason: format!("cannot be read as {dtype}"),
        };
        if !converts(self.dtype, dtype) {
            return Err(refusal());
        }
        let from_codec = FloatCodec::of(self.dtype).ok_or_else(refusal)?;
        let to_codec = FloatCodec::of(dtype).ok_or_else(refusal)?;
        let from_size = self.dtype.real().size();
        let to_size = dtype.real().size();
        let source = self.bytes()?;
        let mut bytes = zeroed(source.len() / from_size * to_size)?;
        // Checkpoints are mostly `f32`, and large enough for vector instructions to matter.
        if self.dtype == DType::F32
            && dtype == DType::F16
            && let Ok(from) = try_cast_slice(&source)
            && let Ok(to) = try_cast_slice_mut::<_, f16>(&mut bytes)
        {
            to.convert_from_f32_slice(from);
            return Self::from_bytes(dtype, self.shape(), bytes);
        }
        for (to, from) in bytes.chunks_exact_mut(to_size).zip(source.chunks_exact(from_size)) {
            (to_codec.write)(to, (from_codec.read)(from));
        }
        Self::from_bytes(dtype, self.shape(), bytes)
    }
}

/// Reads and writes the bytes of one float, or of one part of a complex number.
struct FloatCodec {
    read: fn(&[u8]) -> f64,
    write: fn(&mut [u8], f64),
}

impl FloatCodec {
    /// `None` for an integer type, and for any type that is not named here.
    fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F16 => Some(Self {
                read: |bytes| pod_read_unaligned::<f16>(bytes).into(),
                write: |bytes, value| bytes.copy_from_slice(&f16::from_f64(value).to_ne_bytes()),
            }),
            DType::Bf16 => Some(Self {
                read: |bytes| pod_read_unaligned::<bf16>(bytes).into(),
                write: |bytes, value| bytes.copy_from_slice(&bf16::from_f64(value).to_ne_bytes()),
            }),
            DType::F32 | DType::C64 => Some(Self {
                read: |bytes| pod_read_unaligned::<f32>(bytes).into(),
                write: |bytes, value| bytes.copy_from_slice(&(value as f32).to_ne_bytes()),
            }),
            DType::F64 | DType::C128 => Some(Self {
                read: pod_read_unaligned,
                write: |bytes, value| bytes.copy_from_slice(&value.to_ne_bytes()),
            }),
            _ => None,
        }
    }
}

/// Whether [`Tensor::convert`] turns the one type into the other.
fn converts(from: DType, to: DType) -> bool {
    from == to || (from.is_float() && to.is_float()) || (from.is_complex() && to.is_complex())
}

fn zeroed(bytes: usize) -> Result<Vec<u8>> {
    bytemuck::try_zeroed_vec(bytes).map_err(|()| Error::OutOfHostMemory { bytes })
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({}{:?})", self.dtype, self.shape)
    }
}

/// Tensors by name, in memory or in safetensors files.
#[derive(Clone, Debug, Default)]
pub struct Tensors {
    /// A tensor, or the name of its type in the file if that is no [`DType`]. Such a tensor is an
    /// error only when it is asked for.
    entries: IndexMap<String, Result<Tensor, String>>,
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
    /// Floats of another width are converted, and reals with a last axis of 2 are read as complex.
    pub fn get_as(&self, name: &str, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let tensor = self.matching(name, dtype, shape)?;
        Ok(Tensor { dtype, shape: shape.to_vec(), data: tensor.convert_parts(dtype)?.data })
    }

    /// The tensor that [`Self::get_as`] would convert. No data is read.
    pub(crate) fn matching(&self, name: &str, dtype: DType, shape: &[usize]) -> Result<&Tensor> {
        let tensor = self.get(name)?;
        let declared = Layout::dense(dtype, shape);
        let wanted = if tensor.dtype.is_complex() { declared } else { declared.as_real() };
        if converts(tensor.dtype, wanted.dtype) && tensor.shape == wanted.shape {
            return Ok(tensor);
        }
        // A file may give any number of axes, and the message must stay short.
        let found = match tensor.shape.len() {
            axes if axes > 2 * Layout::MAX_RANK => format!("has {axes} axes"),
            _ => format!("is {}{:?}", tensor.dtype, tensor.shape),
        };
        Err(invalid(name, format!("{found}, but the program needs {wanted}")))
    }
}

fn invalid(name: &str, reason: String) -> Error {
    Error::InvalidData { subject: format!("the tensor {}", quoted(name)), reason }
}

impl<Name: Into<String>> FromIterator<(Name, Tensor)> for Tensors {
    fn from_iter<I: IntoIterator<Item = (Name, Tensor)>>(tensors: I) -> Self {
        Self {
            entries: tensors.into_iter().map(|(name, tensor)| (name.into(), Ok(tensor))).collect(),
        }
    }
}
