//! Typed memory on a device, and pinned memory on the host.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use stream_executor_sdk::{Direction, Space, quoted};

use crate::runtime::allocator::Block;
use crate::runtime::order::Claim;
use crate::{DType, Device, Element, Error, Layout, Result, Tensor};

/// A run of elements on one device.
///
/// It may be dropped, or used on another stream, while work that uses it is queued: the memory is
/// freed, and the other stream goes on, only after that work.
pub struct Buffer {
    pub(crate) block: Block,
    dtype: DType,
    len: usize,
    device: Device,
}

impl Device {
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
        buffer.write_bytes(&tensor.bytes()?)?;
        Ok(buffer)
    }

    /// `len` zeros in host memory that a stream can copy while the host goes on.
    pub fn host_buffer<T: Element>(&self, len: usize) -> Result<HostBuffer<T>> {
        let block = self.open.allocate(Space::Pinned, len.saturating_mul(size_of::<T>()))?;
        let mut buffer = HostBuffer { block, len, device: self.clone(), element: PhantomData };
        buffer.as_mut_slice()?.fill(T::zeroed());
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
        Self { block, dtype, len, device: device.clone() }
    }

    /// Another handle to the same memory.
    pub(crate) fn alias(&self) -> Self {
        Self::within(self.block.clone(), self.dtype, self.len, &self.device)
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
        self.read_bytes(bytemuck::cast_slice_mut(values))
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
        self.write_bytes(bytemuck::cast_slice(values))
    }

    fn download<T: Element>(&self) -> Result<Vec<T>> {
        let mut values = bytemuck::try_zeroed_vec::<T>(self.bytes() / size_of::<T>())
            .map_err(|()| Error::OutOfHostMemory { bytes: self.bytes() })?;
        self.read_bytes(bytemuck::cast_slice_mut(&mut values)).map(|()| values)
    }

    /// `bytes` is as long as the buffer.
    fn read_bytes(&self, bytes: &mut [u8]) -> Result<()> {
        let to = bytes.as_mut_ptr().expose_provenance();
        // SAFETY: both ranges are this long, and `run_now` returns after the copy.
        self.device.open.run_now(&mut [self.claim_read()], |stream| unsafe {
            stream.copy(Direction::ToHost, to, self.address(), self.bytes())
        })?;
        // The write that the copy waited for may have failed meanwhile.
        self.block.resource.wait(false)
    }

    fn write_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        let (from, count) = (bytes.as_ptr().expose_provenance(), bytes.len().min(self.bytes()));
        // Waiting here keeps the failure of an old use from spreading to the new contents.
        self.block.resource.wait(true)?;
        // SAFETY: both ranges are this long, and `run_now` returns after the copy.
        self.device.open.run_now(&mut [self.claim_write()], |stream| unsafe {
            stream.copy(Direction::ToDevice, self.address(), from, count)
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

    pub(crate) fn claim_write(&self) -> Claim {
        Claim::write(&self.block.resource)
    }

    /// Refuses a buffer that is not exactly `len` elements of `dtype`.
    pub(crate) fn check_holds(
        &self,
        dtype: DType,
        len: usize,
        what: impl FnOnce() -> String,
    ) -> Result<()> {
        if (self.dtype, self.len) == (dtype, len) {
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

    fn overlaps(&self, other: &Self) -> bool {
        let range =
            |buffer: &Self| -> Range<_> { buffer.address()..buffer.address() + buffer.bytes() };
        // Two devices may use the same addresses for different memory.
        self.device == other.device
            && range(self).start.max(range(other).start) < range(self).end.min(range(other).end)
    }
}

/// Each named buffer of a call, and whether it is written.
pub(crate) fn bindings<'a>(
    reads: &'a [(&str, &Buffer)],
    writes: &'a [(&str, &mut Buffer)],
) -> impl Iterator<Item = (&'a str, &'a Buffer, bool)> + Clone {
    let reads = reads.iter().map(|&(name, buffer)| (name, buffer, false));
    reads.chain(writes.iter().map(|(name, buffer)| (*name, &**buffer, true)))
}

/// Refuses a call in which a written buffer shares memory with another.
///
/// The borrow checker rules that out, except for foreign memory and among handles that alias a
/// program's own.
pub(crate) fn check_disjoint<'a>(
    bindings: impl Iterator<Item = (&'a str, &'a Buffer, bool)> + Clone,
) -> Result<()> {
    let has_foreign = bindings.clone().any(|(_, buffer, _)| buffer.block.resource.is_foreign);
    let shared = (bindings.enumerate())
        .filter(|(_, (_, b, _))| has_foreign || Arc::strong_count(&b.block.resource) > 1);
    for (i, (name, written, _)) in shared.clone().filter(|(_, (.., writes))| *writes) {
        if let Some((_, (other, ..))) =
            shared.clone().find(|(j, (_, b, _))| i != *j && b.overlaps(written))
        {
            return Err(Error::argument(
                quoted(name),
                format!("shares memory with {}", quoted(other)),
            ));
        }
    }
    Ok(())
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} of {} on {})", self.len, self.dtype, self.device.name())
    }
}

/// Pinned host memory for asynchronous copies. Like a [`Buffer`], it may be dropped at any time.
pub struct HostBuffer<T> {
    pub(crate) block: Block,
    pub(crate) len: usize,
    pub(crate) device: Device,
    element: PhantomData<T>,
}

impl<T: Element> HostBuffer<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Waits for the copies into it, and lends its contents.
    pub fn as_slice(&self) -> Result<&[T]> {
        self.block.resource.wait(false)?;
        // SAFETY: the memory is initialized and aligned, and a new copy into it needs `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(self.pointer(), self.len) })
    }

    /// Waits for all copies that use it, and lends its contents to be changed.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        self.block.resource.wait(true)?;
        self.block.resource.forget_finished_write();
        // SAFETY: the memory is initialized and aligned, and any new copy needs to borrow `self`.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.pointer(), self.len) })
    }

    fn pointer(&self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.block.address)
    }
}

impl<T: Element> fmt::Debug for HostBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostBuffer({} of {} for {})", self.len, T::DTYPE, self.device.name())
    }
}
