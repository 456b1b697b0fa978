//! Pinned memory on the host.

use std::fmt;
use std::marker::PhantomData;

use stream_executor_sdk::Space;

use crate::runtime::allocator::Block;
use crate::{Device, Element, Result};

/// Pinned host memory for asynchronous copies. Like a [`Buffer`](crate::Buffer), it may be dropped
/// at any time.
pub struct HostBuffer<T> {
    pub(crate) block: Block,
    pub(crate) len: usize,
    pub(crate) device: Device,
    element: PhantomData<T>,
}

impl Device {
    /// `len` zeros in host memory that a stream can copy while the host goes on.
    pub fn host_buffer<T: Element>(&self, len: usize) -> Result<HostBuffer<T>> {
        let block = self.open.allocate(Space::Pinned, len.saturating_mul(size_of::<T>()))?;
        let mut buffer = HostBuffer { block, len, device: self.clone(), element: PhantomData };
        buffer.as_mut_slice()?.fill(T::zeroed());
        Ok(buffer)
    }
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
        self.block.resource.wait_to_read()?;
        // SAFETY: the memory is initialized and aligned, and a new copy into it needs `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(self.pointer(), self.len) })
    }

    /// Waits for all copies that use it, and lends its contents to be changed.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        self.block.resource.wait_to_write()?;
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
