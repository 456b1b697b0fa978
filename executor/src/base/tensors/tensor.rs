//! One tensor on the host, whose data is in memory or is read when it is needed.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use super::convert::{self, Misfit};
use crate::{DType, Element, Error, Layout, Result};

/// Going through a tensor in pieces of this size keeps it from ever being whole in the host's memory.
const PIECE_BYTES: usize = 2 << 20;

/// A dense, row-major tensor on the host. Clones share its data.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    data: Data,
    /// The byte of `data` at which it starts.
    start: usize,
}

#[derive(Clone)]
enum Data {
    Memory(Arc<Vec<u8>>),
    Lazy(Arc<AssertUnwindSafe<Box<Read>>>),
}

type Read = dyn Fn(usize, &mut [u8]) -> Result<()> + Send + Sync;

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
        Ok(Self { dtype, shape: layout.shape, data: Data::Memory(Arc::new(bytes)), start: 0 })
    }

    /// A tensor that holds no data. `read(start, bytes)` fills `bytes` with its elements from the
    /// byte `start` on. Loading and saving ask for a few megabytes at a time.
    pub fn from_reader(
        dtype: DType,
        shape: impl Into<Vec<usize>>,
        read: impl Fn(usize, &mut [u8]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let data = Data::Lazy(Arc::new(AssertUnwindSafe(Box::new(read))));
        Self { dtype, shape: shape.into(), data, start: 0 }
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

    fn byte_len(&self) -> usize {
        self.len().saturating_mul(self.dtype.size())
    }

    /// Its elements as bytes.
    pub fn bytes(&self) -> Result<Cow<'_, [u8]>> {
        match &self.data {
            Data::Memory(bytes) => Ok(Cow::Borrowed(&bytes[self.start..][..self.byte_len()])),
            Data::Lazy(read) => {
                let mut bytes = zeroed(self.byte_len())?;
                (read.0)(self.start, &mut bytes).map(|()| Cow::Owned(bytes))
            }
        }
    }

    /// The tensor at `position` along its first axis, which shares its data.
    pub fn index(&self, position: usize) -> Result<Self> {
        let Some((&count, shape)) =
            self.shape.split_first().filter(|(count, _)| position < **count)
        else {
            return Err(Error::argument(
                format!("the position {position}"),
                format!("is not in {self:?}"),
            ));
        };
        let start = self.start + self.byte_len() / count * position;
        Ok(Self { dtype: self.dtype, shape: shape.to_vec(), data: self.data.clone(), start })
    }

    /// Some of its real numbers, in a row. A complex element counts as two.
    pub(crate) fn reals(&self, range: Range<usize>) -> Self {
        let dtype = self.dtype.real();
        let start = self.start + range.start * dtype.size();
        Self { dtype, shape: vec![range.len()], data: self.data.clone(), start }
    }

    /// Its elements, converted as by [`Self::convert`].
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        Ok(bytemuck::pod_collect_to_vec(&self.convert(T::DTYPE)?.bytes()?))
    }

    /// The same values in another type: floats as floats, complex numbers as complex numbers,
    /// integers as integers, and `bool` as any real type.
    ///
    /// An integer that does not fit is an error. A finite float that becomes infinite is logged as a
    /// warning.
    pub fn convert(&self, dtype: DType) -> Result<Self> {
        let subject = || format!("a tensor of {}", self.dtype);
        if !convert::is_possible(self.dtype, dtype) {
            return Err(Error::data(subject(), format!("cannot be read as {dtype}")));
        }
        self.converted(dtype, self.shape(), &subject)
    }

    /// Its real numbers, converted to those of `dtype` and given this shape.
    pub(super) fn converted(
        &self,
        dtype: DType,
        shape: &[usize],
        subject: &dyn Fn() -> String,
    ) -> Result<Self> {
        if self.dtype.real() == dtype.real() {
            return Ok(Self { dtype, shape: shape.to_vec(), ..self.clone() });
        }
        let mut bytes = zeroed(Layout::dense(dtype, shape).byte_range().end)?;
        let overflow = self.read_pieces(dtype, subject, |start, piece| {
            bytes[start..][..piece.len()].copy_from_slice(piece);
            Ok(())
        })?;
        if let Some(overflow) = overflow {
            overflow.warn(&subject());
        }
        Self::from_bytes(dtype, shape, bytes)
    }

    /// Calls `take(start, bytes)` for each piece in order, with its real numbers converted to those
    /// of `dtype`. `subject` names the tensor in an error. Returns the first value that overflowed, if any.
    pub(crate) fn read_pieces(
        &self,
        dtype: DType,
        subject: &dyn Fn() -> String,
        mut take: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<Option<Overflow>> {
        let [from, to] = [self.dtype, dtype].map(DType::real);
        if from == to && matches!(self.data, Data::Memory(_)) {
            return take(0, &self.bytes()?).map(|()| None);
        }
        let count = self.byte_len() / from.size();
        let in_piece = PIECE_BYTES / from.size().max(to.size());
        let mut overflow = None;
        for first in (0..count).step_by(in_piece) {
            let piece = self.reals(first..count.min(first + in_piece));
            let mut bytes = piece.bytes()?;
            if from != to {
                let mut converted = zeroed(piece.len() * to.size())?;
                match convert::convert(&bytes, from, &mut converted, to) {
                    Some(Misfit::Integer(value)) => {
                        let reason =
                            format!("holds {value}, which does not fit {to}; use a wider type");
                        return Err(Error::data(subject(), reason));
                    }
                    Some(Misfit::Float(value)) => {
                        overflow = overflow.or(Some(Overflow { value, to }))
                    }
                    None => {}
                }
                bytes = Cow::Owned(converted);
            }
            take(first * to.size(), &bytes)?;
        }
        Ok(overflow)
    }
}

/// A finite value that has become infinite in a narrower type.
pub(crate) struct Overflow {
    value: f64,
    to: DType,
}

impl Overflow {
    /// `subject` names the tensor.
    pub fn warn(self, subject: &str) {
        let Self { value, to } = self;
        tracing::warn!(
            "{subject} holds {value:e}, which becomes infinite as {to}; use a wider type, or scale it"
        );
    }
}

pub(super) fn zeroed(bytes: usize) -> Result<Vec<u8>> {
    bytemuck::try_zeroed_vec(bytes).map_err(|()| Error::OutOfHostMemory { bytes })
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({}{:?})", self.dtype, self.shape)
    }
}
