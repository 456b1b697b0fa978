//! Memory and streams that another framework owns, and the handles that it needs of ours.

use std::any::Any;
use std::ffi::c_void;

use smallvec::SmallVec;

use crate::runtime::allocator::Block;
use crate::runtime::order::{Claim, Queue, Resource, refuse_misuse};
use crate::{Buffer, DType, Device, Error, Result, Stream};

impl Device {
    /// A buffer over `len` elements at `start`, with no copy. `owner` is dropped, on any thread, once
    /// the buffer is and no queued work uses it. Any later call may do that, so hold no lock that its
    /// drop needs, such as Python's GIL.
    ///
    /// Programs need memory aligned to 256 bytes, as allocators give it. A plan takes less if its
    /// descriptor [says so](crate::Descriptor::aligned_to).
    ///
    /// # Safety
    /// The memory is this device's, is initialized, and stays valid while `owner` lives. The caller
    /// orders any other use of it, through another buffer too, with the work that uses this one:
    /// being on the same stream does that.
    pub unsafe fn adopt_buffer(
        &self,
        start: *mut c_void,
        dtype: DType,
        len: usize,
        owner: impl Any + Send + Sync,
    ) -> Result<Buffer> {
        Buffer::foreign(self, start, dtype, len, false, || owner)
    }

    /// A stream that enqueues on the vendor's own `handle`, such as a `hipStream_t`, and never
    /// destroys it. Null is the default stream. `owner` is dropped after the last use of the handle.
    ///
    /// # Safety
    /// It is a stream of this device, which is valid while `owner` lives and is not being captured.
    pub unsafe fn adopt_stream(
        &self,
        handle: *mut c_void,
        owner: impl Any + Send + Sync,
    ) -> Result<Stream> {
        refuse_misuse()?;
        // SAFETY: the handle is this device's, and the result holds the owner that keeps it valid.
        let stream = unsafe { self.open.raw.adopt_stream(handle, Box::new(owner)) };
        let queue = stream.and_then(|stream| Queue::new(stream, &self.open.retired));
        Ok(Stream::new(self, queue.map_err(|error| self.open.error(error))?))
    }
}

impl Buffer {
    /// `owner` is called only if this succeeds. The caller has made the promises of `adopt_buffer`.
    pub(crate) fn foreign<O: Any + Send + Sync>(
        device: &Device,
        start: *mut c_void,
        dtype: DType,
        len: usize,
        is_read_only: bool,
        owner: impl FnOnce() -> O,
    ) -> Result<Self> {
        refuse_misuse()?;
        let address =
            if len == 0 { stream_executor_sdk::ALIGNMENT } else { start.expose_provenance() };
        let end = len.checked_mul(dtype.size()).and_then(|bytes| address.checked_add(bytes));
        if address == 0 || !address.is_multiple_of(dtype.size()) || end.is_none() {
            let reason = format!("cannot hold {len} aligned elements of {dtype}");
            return Err(Error::argument(format!("the memory at {start:p}"), reason));
        }
        // A host that only adopts and launches makes no other call that would give memory back.
        device.open.retired.poll();
        let resource = Resource::foreign(owner(), is_read_only, &device.open.retired);
        Ok(Self::within(Block { resource, address }, dtype, len, device))
    }

    /// The address of its first element on the device. [`Stream::record_use`] makes work on it safe.
    pub fn as_ptr(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.address())
    }
}

impl Stream {
    /// The vendor's own handle, such as a `hipStream_t`. The CPU has none.
    pub fn as_raw(&self) -> Result<*mut c_void> {
        refuse_misuse()?;
        self.queue().raw().native().map_err(|error| self.device().open.error(error))
    }

    /// Counts as work that reads and writes these buffers, and does nothing.
    ///
    /// Call it before and after enqueueing work of your own on [`Self::as_raw`]. The first call
    /// makes that wait for earlier uses. The second makes later uses, and freeing, wait for it.
    pub fn record_use(&self, reads: &[&Buffer], writes: &mut [&mut Buffer]) -> Result<()> {
        let mut claims = SmallVec::<[Claim; 8]>::new();
        for buffer in reads {
            self.device().check_owns(buffer.device(), || "the buffer".to_owned())?;
            claims.push(buffer.claim_read());
        }
        for buffer in writes {
            self.device().check_owns(buffer.device(), || "the buffer".to_owned())?;
            buffer.check_writable(|| "the buffer".to_owned())?;
            claims.push(buffer.claim_update());
        }
        self.submit(&mut claims, |_| Ok(()))
    }
}
