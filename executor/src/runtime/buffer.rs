//! Typed memory on a device.

use std::fmt;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use smallvec::SmallVec;
use stream_executor_sdk::{Direction, quoted};

use crate::base::ranges::overlap;
use crate::base::tensors::Overflow;
use crate::runtime::allocator::Block;
use crate::runtime::order::Claim;
use crate::{DType, Device, Element, Error, Layout, Result, Tensor, Tensors};

/// A run of elements on one device.
///
/// It may be dropped, or used on another stream, while work that uses it is queued: the memory is
/// freed, and the other stream goes on, only after that work.
pub struct Buffer {
    pub(crate) block: Block,
    dtype: DType,
    len: usize,
    device: Device,
    /// Whether it is a slice that leaves out some of its buffer, which a write to it then keeps.
    is_partial: bool,
    /// Whether it is a slice of a buffer that was only borrowed to be read.
    is_shared: bool,
}

impl Device {
    /// A buffer of `len` elements that are not filled. They are safe to read, and hold any values,
    /// such as those of a dropped buffer.
    pub fn allocate(&self, dtype: DType, len: usize) -> Result<Buffer> {
        Buffer::allocate(self, dtype, len)
    }

    /// A buffer of `len` zeros.
    pub fn zeros(&self, dtype: DType, len: usize) -> Result<Buffer> {
        let buffer = Buffer::allocate(self, dtype, len)?;
        // SAFETY: the range is the claimed buffer's.
        self.open.run_now(&mut [buffer.claim_write()], |stream| unsafe {
            stream.zero(buffer.address(), buffer.bytes())
        })?;
        Ok(buffer)
    }

    /// A buffer with a copy of `values`.
    pub fn upload<T: Element>(&self, values: &[T]) -> Result<Buffer> {
        let mut buffer = Buffer::allocate(self, T::DTYPE, values.len())?;
        buffer.write(values)?;
        Ok(buffer)
    }

    /// A buffer with a copy of `tensor`.
    pub fn upload_tensor(&self, tensor: &Tensor) -> Result<Buffer> {
        let mut buffer = Buffer::allocate(self, tensor.dtype(), tensor.len())?;
        buffer.write_converted(tensor, "")?;
        Ok(buffer)
    }
}

impl Buffer {
    /// A buffer with unspecified contents.
    pub(crate) fn allocate(device: &Device, dtype: DType, len: usize) -> Result<Self> {
        let block = device.open.allocate_pooled(len.saturating_mul(dtype.size()))?;
        Ok(Self::within(block, dtype, len, device))
    }

    /// A buffer over memory that `block` covers, and that others may name too.
    pub(crate) fn within(block: Block, dtype: DType, len: usize, device: &Device) -> Self {
        Self { block, dtype, len, device: device.clone(), is_partial: false, is_shared: false }
    }

    /// Another handle to the same memory.
    pub(crate) fn alias(&self) -> Self {
        Self { block: self.block.clone(), device: self.device.clone(), ..*self }
    }

    /// A read-only buffer over these elements, with no copy. It keeps the whole memory alive, and
    /// sees later writes to it.
    ///
    /// Work is ordered as if it used the whole buffer. A program needs a slice to start at a
    /// multiple of 256 bytes. A plan takes less if it [says so](crate::Descriptor::aligned_to).
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(Self { is_shared: true, ..self.part(range)? })
    }

    /// Like [`Self::slice`], but it may be written.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.check_writable(|| "the buffer".to_owned())?;
        self.part(range)
    }

    fn part(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = resolve_range(range, self.len)?;
        let mut part = self.alias();
        part.block.address += range.start * self.dtype.size();
        part.len = range.len();
        part.is_partial |= part.len < self.len;
        Ok(part)
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no element.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Waits for the work that writes it, and copies it to the host.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.check_holds(T::DTYPE, self.len, || "the buffer".to_owned())?;
        self.download()
    }

    /// Like [`Self::to_vec`], into a slice of the same length.
    pub fn read_into<T: Element>(&self, values: &mut [T]) -> Result<()> {
        self.check_holds(T::DTYPE, values.len(), || "the buffer".to_owned())?;
        self.copy_out(bytemuck::cast_slice_mut(values))
    }

    /// Waits for the work that writes it, and copies it into a tensor of this shape.
    pub fn to_tensor(&self, shape: impl Into<Vec<usize>>) -> Result<Tensor> {
        Tensor::from_bytes(self.dtype, shape, self.download()?)
    }

    /// Waits for the work that writes it, and copies it to a device of any platform, through the
    /// host. Within one platform, [`Stream::copy`](crate::Stream::copy) does not wait.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        device.upload_tensor(&self.to_tensor([self.len])?)
    }

    /// Waits for the work that uses it, and replaces its contents.
    pub fn write<T: Element>(&mut self, values: &[T]) -> Result<()> {
        self.check_holds(T::DTYPE, values.len(), || "the buffer".to_owned())?;
        self.copy_in(0, bytemuck::cast_slice(values))
    }

    /// Like [`Self::write`], with what [`Tensors::get_as`] gives for this name and shape. The host
    /// holds only a small piece of that at a time.
    pub fn write_from(&mut self, data: &Tensors, name: &str, shape: &[usize]) -> Result<()> {
        self.check_holds(self.dtype, Layout::dense(self.dtype, shape).len(), || {
            "the buffer".to_owned()
        })?;
        let tensor = data.matching(name, self.dtype, shape)?;
        if let Some(overflow) = self.write_converted(tensor, name)? {
            overflow.warn(&Tensors::subject(name));
        }
        Ok(())
    }

    /// `tensor` has as many real numbers as the buffer, in a type that converts to the buffer's.
    pub(crate) fn write_converted(
        &mut self,
        tensor: &Tensor,
        name: &str,
    ) -> Result<Option<Overflow>> {
        tensor.read_pieces(self.dtype, &|| Tensors::subject(name), |start, piece| {
            self.copy_in(start, piece)
        })
    }

    /// Like [`Self::read_into`], for a host that knows the type only at run time.
    pub fn read_bytes(&self, bytes: &mut [u8]) -> Result<()> {
        self.check_bytes(bytes.len())?;
        self.copy_out(bytes)
    }

    /// Like [`Self::write`], for a host that knows the type only at run time.
    pub fn write_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        self.check_bytes(bytes.len())?;
        self.copy_in(0, bytes)
    }

    pub(super) fn check_bytes(&self, count: usize) -> Result<()> {
        if count == self.bytes() {
            return Ok(());
        }
        Err(Error::argument("the buffer", format!("holds {} bytes, not {count}", self.bytes())))
    }

    fn download<T: Element>(&self) -> Result<Vec<T>> {
        let mut values = bytemuck::try_zeroed_vec::<T>(self.bytes() / size_of::<T>())
            .map_err(|()| Error::OutOfHostMemory { bytes: self.bytes() })?;
        self.copy_out(bytemuck::cast_slice_mut(&mut values)).map(|()| values)
    }

    /// `bytes` is as long as the buffer.
    fn copy_out(&self, bytes: &mut [u8]) -> Result<()> {
        let to = bytes.as_mut_ptr().expose_provenance();
        // SAFETY: both ranges are this long, and `run_now` returns after the copy.
        let copied = self.device.open.run_now(&mut [self.claim_read()], |stream| unsafe {
            stream.copy(Direction::ToHost, to, self.address(), self.bytes())
        });
        if copied.is_err() {
            self.block.resource.poll_write();
            return copied;
        }
        // The write that the copy waited for may have failed meanwhile.
        self.block.resource.wait_to_read()
    }

    /// Writes `bytes` from the byte `start` on, as far as the buffer reaches.
    fn copy_in(&mut self, start: usize, bytes: &[u8]) -> Result<()> {
        self.check_writable(|| "the buffer".to_owned())?;
        let from = bytes.as_ptr().expose_provenance();
        let start = start.min(self.bytes());
        let count = bytes.len().min(self.bytes() - start);
        // Waiting here keeps the failure of an old use from spreading to the new contents.
        self.block.resource.wait_to_write()?;
        // SAFETY: both ranges are this long, and `run_now` returns after the copy.
        self.device.open.run_now(&mut [self.claim_write()], |stream| unsafe {
            stream.copy(Direction::ToDevice, self.address() + start, from, count)
        })
    }

    pub(crate) fn address(&self) -> usize {
        self.block.address
    }

    pub(crate) fn bytes(&self) -> usize {
        self.len * self.dtype.size()
    }

    pub(crate) fn claim_read(&self) -> Claim {
        Claim::read(&self.block.resource)
    }

    /// The claim of work that writes all its elements.
    pub(crate) fn claim_write(&self) -> Claim {
        if self.is_partial { self.claim_update() } else { Claim::write(&self.block.resource) }
    }

    /// The claim of work that writes it, and reads or keeps some of its old elements.
    pub(crate) fn claim_update(&self) -> Claim {
        Claim::update(&self.block.resource)
    }

    /// Whether this handle, or its memory, may not be written.
    pub(crate) fn is_read_only(&self) -> bool {
        self.is_shared || self.block.resource.is_read_only
    }

    /// Refuses a handle from [`Self::slice`]. Read-only foreign memory is refused when it is claimed.
    pub(crate) fn check_writable(&self, what: impl FnOnce() -> String) -> Result<()> {
        if self.is_shared {
            return Err(Error::argument(what(), "is a read-only slice; make it with `slice_mut`"));
        }
        Ok(())
    }

    /// Refuses a buffer that is not exactly `len` elements of `dtype`.
    pub(crate) fn check_holds(
        &self,
        dtype: DType,
        len: usize,
        what: impl FnOnce() -> String,
    ) -> Result<()> {
        if self.dtype == dtype && self.len == len {
            return Ok(());
        }
        let reason =
            format!("holds {} of {}, where {len} of {dtype} are needed", self.len, self.dtype);
        Err(Error::argument(what(), reason))
    }

    /// The address of a valid `view`, if this buffer holds it.
    pub(crate) fn locate(&self, view: &Layout, what: impl FnOnce() -> String) -> Result<usize> {
        let range = view.byte_range();
        if ![self.dtype, self.dtype.real()].contains(&view.dtype) || range.end > self.bytes() {
            return Err(Error::argument(
                what(),
                format!("is {view}, which {self:?} does not hold"),
            ));
        }
        Ok(self.address() + range.start)
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let range = |buffer: &Self| buffer.address()..buffer.address() + buffer.bytes();
        // Two devices may use the same addresses for different memory.
        self.device == other.device && overlap(&range(self), &range(other))
    }
}

/// The elements that `range` names among `len`.
pub(super) fn resolve_range(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    if start > end || end > len {
        let reason = format!("does not lie within the buffer's {len} elements");
        return Err(Error::argument(format!("the range {start}..{end}"), reason));
    }
    Ok(start..end)
}

/// Each named buffer of a call, and whether it is written.
pub(crate) fn bindings<'a>(
    reads: &'a [(&str, &Buffer)],
    writes: &'a [(&str, &mut Buffer)],
) -> impl Iterator<Item = (&'a str, &'a Buffer, bool)> + Clone {
    let reads = reads.iter().map(|&(name, buffer)| (name, buffer, false));
    reads.chain(writes.iter().map(|(name, buffer)| (*name, &**buffer, true)))
}

/// Room for [`check_disjoint`] to sort a call's buffers in. It allocates only for more than a plan has.
pub(crate) type Spans = SmallVec<[Span; stream_executor_abi::MAX_ARGUMENTS]>;

/// The memory of one buffer of a call.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    /// Two devices may use the same addresses for different memory.
    device: usize,
    start: usize,
    end: usize,
    is_written: bool,
    /// Its place among the bindings.
    index: usize,
}

/// Refuses a call in which a written buffer shares memory with another, or is a read-only slice.
///
/// The borrow checker rules sharing out, except for slices, foreign memory, and handles to a
/// program's own memory.
pub(crate) fn check_disjoint<'a>(
    bindings: impl Iterator<Item = (&'a str, &'a Buffer, bool)> + Clone,
    spans: &mut Spans,
) -> Result<()> {
    spans.clear();
    for (index, (name, buffer, is_written)) in bindings.clone().enumerate() {
        if is_written {
            buffer.check_writable(|| quoted(name))?;
        }
        if !buffer.is_empty() {
            let device = Arc::as_ptr(&buffer.device.open).addr();
            let start = buffer.address();
            spans.push(Span { device, start, end: start + buffer.bytes(), is_written, index });
        }
    }
    spans.sort_unstable_by_key(|span| (span.device, span.start, span.index));

    // Until an overlap with a written span is found, only the span that reaches furthest can have one.
    let mut furthest: Option<Span> = None;
    for &span in &*spans {
        let earlier = furthest.filter(|it| it.device == span.device && it.end > span.start);
        if let Some(earlier) = earlier.filter(|it| it.is_written || span.is_written) {
            let [written, other] =
                if earlier.is_written { [earlier, span] } else { [span, earlier] };
            let name =
                |span: Span| quoted(bindings.clone().nth(span.index).map_or("", |(name, ..)| name));
            return Err(Error::argument(
                name(written),
                format!("shares memory with {}", name(other)),
            ));
        }
        if earlier.is_none_or(|it| it.end < span.end) {
            furthest = Some(span);
        }
    }
    Ok(())
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} of {} on {})", self.len, self.dtype, self.device.name())
    }
}
