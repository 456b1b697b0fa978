//! Copies that a stream makes while the host goes on.

use std::ops::RangeBounds;
use std::sync::Arc;

use stream_executor_sdk::Direction;

use crate::runtime::buffer::{Spans, check_disjoint, resolve_range};
use crate::runtime::order::{Claim, refuse_misuse};
use crate::{Buffer, DType, Element, HostBuffer, Result, Stream};

impl Stream {
    /// Enqueues a copy between two buffers of one type and length. The source may be on another
    /// device of the same platform. Copy a part through [`Buffer::slice`] or [`Buffer::slice_mut`].
    pub fn copy(&self, to: &mut Buffer, from: &Buffer) -> Result<()> {
        refuse_misuse()?;
        let own = self.device();
        let source = from.device();
        let is_peer =
            source != own && Arc::ptr_eq(&source.open.raw.platform, &own.open.raw.platform);
        let direction = if is_peer {
            self.keep_open(source);
            Direction::FromPeer
        } else {
            own.check_owns(source, || "the source".to_owned())?;
            Direction::OnDevice
        };
        check_disjoint([("from", from, false), ("to", &*to, true)].into_iter(), &mut Spans::new())?;
        self.check_buffer(to, from.dtype(), from.len())?;
        // SAFETY: both buffers are claimed, are this long, do not overlap, and are on the devices
        // that `direction` says.
        self.submit_with_fence(&mut [to.claim_write(), from.claim_read()], |stream| unsafe {
            stream.copy(direction, to.address(), from.address(), to.bytes())
        })
    }

    /// Enqueues a copy from the host.
    pub fn copy_to_device<T: Element>(&self, to: &mut Buffer, from: &HostBuffer<T>) -> Result<()> {
        self.copy_range_to_device(to, from, ..)
    }

    /// Enqueues a copy from the elements `range` of a host buffer, which are as many as `to` has.
    pub fn copy_range_to_device<T: Element>(
        &self,
        to: &mut Buffer,
        from: &HostBuffer<T>,
        range: impl RangeBounds<usize>,
    ) -> Result<()> {
        self.device().check_owns(&from.device, || "the host buffer".to_owned())?;
        let range = resolve_range(range, from.len)?;
        self.check_buffer(to, T::DTYPE, range.len())?;
        to.check_writable(|| "the buffer".to_owned())?;
        let source = from.block.address + range.start * size_of::<T>();
        let mut claims = [to.claim_write(), Claim::read(&from.block.resource)];
        // SAFETY: both are claimed and are this device's, and the range is as long as the buffer.
        self.submit_with_fence(&mut claims, |stream| unsafe {
            stream.copy(Direction::ToDevice, to.address(), source, to.bytes())
        })
    }

    /// Enqueues a copy to the host.
    pub fn copy_to_host<T: Element>(&self, to: &mut HostBuffer<T>, from: &Buffer) -> Result<()> {
        self.copy_range_to_host(to, .., from)
    }

    /// Enqueues a copy into the elements `range` of a host buffer, which are as many as `from` has.
    pub fn copy_range_to_host<T: Element>(
        &self,
        to: &mut HostBuffer<T>,
        range: impl RangeBounds<usize>,
        from: &Buffer,
    ) -> Result<()> {
        self.device().check_owns(&to.device, || "the host buffer".to_owned())?;
        let range = resolve_range(range, to.len)?;
        self.check_buffer(from, T::DTYPE, range.len())?;
        let target = to.block.address + range.start * size_of::<T>();
        let resource = &to.block.resource;
        let claim =
            if range.len() == to.len { Claim::write(resource) } else { Claim::update(resource) };
        // SAFETY: both are claimed and are this device's, and the range is as long as the buffer.
        self.submit_with_fence(&mut [claim, from.claim_read()], |stream| unsafe {
            stream.copy(Direction::ToHost, target, from.address(), from.bytes())
        })
    }

    fn check_buffer(&self, buffer: &Buffer, dtype: DType, len: usize) -> Result<()> {
        self.device().check_owns(buffer.device(), || "the buffer".to_owned())?;
        buffer.check_holds(dtype, len, || "the buffer".to_owned())
    }
}
