//! A queue of work on a device.

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use stream_executor_sdk::{self as sdk, Direction};

use crate::base::parallel;
use crate::plugin::RawStream;
use crate::runtime::allocator::Block;
use crate::runtime::buffer::check_disjoint;
use crate::runtime::order::{Claim, Queue, in_callback, refuse_misuse};
use crate::{Buffer, Device, Element, HostBuffer, Result};

/// Work that runs in order, while the host goes on. Any thread may use it.
///
/// Streams are ordered with each other only where they use the same buffer or plan, or where one
/// waits for an [`Event`](crate::Event). A stream that fails stays failed, and says why at each
/// later call. Dropping a stream waits for its work.
pub struct Stream {
    queue: ManuallyDrop<Queue>,
    device: Device,
    /// The other devices whose memory it has read. They must outlive its work.
    peers: Mutex<Vec<Device>>,
}

impl Device {
    /// A new stream.
    pub fn stream(&self) -> Result<Stream> {
        Ok(Stream::new(self, self.open.queue()?))
    }
}

impl Stream {
    pub(crate) fn new(device: &Device, queue: Queue) -> Self {
        device.open.streams.fetch_add(1, Relaxed);
        Self { queue: ManuallyDrop::new(queue), device: device.clone(), peers: Mutex::default() }
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Blocks until all its work is done.
    pub fn synchronize(&self) -> Result<()> {
        let outcome = self.queue.synchronize();
        if !in_callback() {
            self.device.open.retired.sweep();
        }
        outcome
    }

    /// Enqueues a copy between two buffers of one type and length. The source may be on another
    /// device of the same platform.
    pub fn copy(&self, to: &mut Buffer, from: &Buffer) -> Result<()> {
        refuse_misuse()?;
        let (own, source) = (&self.device, from.device());
        let mut direction = Direction::OnDevice;
        if source != own && Arc::ptr_eq(&source.open.raw.platform, &own.open.raw.platform) {
            direction = Direction::FromPeer;
            let mut peers = self.peers.lock();
            if !peers.contains(source) {
                peers.push(source.clone());
            }
        } else {
            own.check_owns(source, || "the source".to_owned())?;
        }
        check_disjoint([("from", from, false), ("to", &*to, true)].into_iter())?;
        self.check_side(to, from.dtype(), from.len())?;
        self.transfer(direction, &to.block, &from.block, to.bytes())
    }

    /// Enqueues a copy from the host.
    pub fn copy_to_device<T: Element>(&self, to: &mut Buffer, from: &HostBuffer<T>) -> Result<()> {
        self.device.check_owns(&from.device, || "the host buffer".to_owned())?;
        self.check_side(to, T::DTYPE, from.len)?;
        self.transfer(Direction::ToDevice, &to.block, &from.block, to.bytes())
    }

    /// Enqueues a copy to the host.
    pub fn copy_to_host<T: Element>(&self, to: &mut HostBuffer<T>, from: &Buffer) -> Result<()> {
        self.device.check_owns(&to.device, || "the host buffer".to_owned())?;
        self.check_side(from, T::DTYPE, to.len)?;
        self.transfer(Direction::ToHost, &to.block, &from.block, from.bytes())
    }

    /// Enqueues a fill with zeros.
    pub fn zero(&self, buffer: &mut Buffer) -> Result<()> {
        self.device.check_owns(buffer.device(), || "the buffer".to_owned())?;
        // SAFETY: the range is the claimed buffer's, on this device.
        self.submit(&mut [buffer.claim_write()], |stream| unsafe {
            stream.zero(buffer.address(), buffer.bytes())
        })
    }

    /// Has `function` called on another thread when the work before it is done. Later work waits
    /// for it to return.
    ///
    /// It may not use a device: such a call fails with
    /// [`Error::InHostCallback`](crate::Error::InHostCallback). If it panics, the stream fails.
    pub fn call_host(&self, function: impl FnOnce() + Send + 'static) -> Result<()> {
        self.queue.call_host(function)
    }

    /// Like [`Device::zeros`], but it only enqueues the filling, so the host does not wait.
    pub fn zeros(&self, dtype: crate::DType, len: usize) -> Result<Buffer> {
        let mut buffer = Buffer::allocate(&self.device, dtype, len)?;
        self.zero(&mut buffer).map(|()| buffer)
    }

    fn check_side(&self, buffer: &Buffer, dtype: crate::DType, len: usize) -> Result<()> {
        self.device.check_owns(buffer.device(), || "the buffer".to_owned())?;
        buffer.check_holds(dtype, len, || "the buffer".to_owned())
    }

    /// Both blocks hold `bytes`, and lie where `direction` says.
    fn transfer(&self, direction: Direction, to: &Block, from: &Block, bytes: usize) -> Result<()> {
        let mut claims = [Claim::write(&to.resource), Claim::read(&from.resource)];
        // SAFETY: the callers have checked the above, and both blocks are claimed.
        self.submit_marked(&mut claims, |stream| unsafe {
            stream.copy(direction, to.address, from.address, bytes)
        })
    }

    pub(crate) fn queue(&self) -> &Queue {
        &self.queue
    }

    pub(crate) fn submit(
        &self,
        claims: &mut [Claim],
        enqueue: impl FnOnce(&RawStream) -> sdk::Result<()>,
    ) -> Result<()> {
        self.queue.submit(claims, enqueue).map(drop)
    }

    /// For large pieces of work. Another stream that needs their results then waits for them
    /// alone, not also for what follows them, which is what lets copies overlap with programs.
    pub(crate) fn submit_marked(
        &self,
        claims: &mut [Claim],
        enqueue: impl FnOnce(&RawStream) -> sdk::Result<()>,
    ) -> Result<()> {
        let submission = self.queue.submit(claims, enqueue)?;
        if self.device.open.streams.load(Relaxed) > 1 {
            self.queue.mark(&submission)
        } else {
            Ok(())
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let queue = unsafe { ManuallyDrop::take(&mut self.queue) };
        let device = &self.device.open;
        device.streams.fetch_sub(1, Relaxed);
        if in_callback() {
            // Waiting here could be waiting for this very callback.
            let parts = (queue, self.device.clone(), std::mem::take(self.peers.get_mut()));
            // The device's own list is a last resort: there, it keeps the device open until a sweep.
            let (sender, receiver) = std::sync::mpsc::channel();
            _ = parallel::detach("se-close", move || drop(receiver.recv()));
            _ = sender.send(parts).map_err(|unsent| device.retired.defer(unsent.0));
        } else {
            drop(queue);
            device.retired.sweep();
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.device.name()).finish()
    }
}
