//! A queue of work on a device.

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;

use parking_lot::Mutex;
use stream_executor_sdk as sdk;

use crate::base::parallel;
use crate::plugin::RawStream;
use crate::runtime::order::{Claim, HostFunction, Queue, in_callback};
use crate::{Buffer, DType, Device, HostBuffer, Result};

/// Work that runs in order, while the host goes on. Any thread may use it.
///
/// Streams are ordered with each other only where they use the same buffer or plan, or where one
/// waits for an [`Event`](crate::Event). A stream that fails stays failed, and says why at each
/// later call. Dropping a stream waits for its work.
pub struct Stream {
    queue: ManuallyDrop<Queue>,
    /// The pinned memory of [`Self::upload_all`] and [`Self::download_all`], between their calls.
    pub(super) idle_pinned: Mutex<Vec<HostBuffer<u8>>>,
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
        Self {
            queue: ManuallyDrop::new(queue),
            idle_pinned: Mutex::default(),
            device: device.clone(),
            peers: Mutex::default(),
        }
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Blocks until all its work is done.
    pub fn synchronize(&self) -> Result<()> {
        let outcome = self.queue.synchronize();
        self.device.open.retired.sweep();
        outcome
    }

    /// Enqueues a fill with zeros.
    pub fn zero(&self, buffer: &mut Buffer) -> Result<()> {
        self.device.check_owns(buffer.device(), || "the buffer".to_owned())?;
        buffer.check_writable(|| "the buffer".to_owned())?;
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
    /// A stream that has failed may skip it, and drops it at the call that reports the failure.
    /// To reach a buffer's elements, use a [`HostOp`](crate::HostOp).
    pub fn call_host(&self, function: impl FnOnce() + Send + 'static) -> Result<()> {
        let function = HostFunction::Once(Box::new(function));
        self.submit_callback(&mut [], |_| Ok(()), function, |_| Ok(()))
    }

    /// Like [`Device::zeros`], but it only enqueues the filling, and it may take over the memory
    /// of a dropped buffer whose work is still queued.
    ///
    /// The host waits only at the memory limit, for work on the device that holds dropped memory. If
    /// that would be waiting for a host callback or a collective, the error is `OutOfMemory`.
    pub fn zeros(&self, dtype: DType, len: usize) -> Result<Buffer> {
        let mut buffer = self.take_memory(dtype, len)?;
        self.zero(&mut buffer)?;
        Ok(buffer)
    }

    /// Like [`Self::zeros`], with no fill. The elements are safe to read, and hold any values, such
    /// as those of a dropped buffer.
    pub fn allocate(&self, dtype: DType, len: usize) -> Result<Buffer> {
        let buffer = self.take_memory(dtype, len)?;
        self.submit(&mut [buffer.claim_write()], |_| Ok(()))?;
        Ok(buffer)
    }

    /// A buffer whose first use has to be a write, since queued work may still use its memory.
    pub(super) fn take_memory(&self, dtype: DType, len: usize) -> Result<Buffer> {
        let bytes = len.saturating_mul(dtype.size());
        let block = self.device.open.allocate_on(&self.queue, bytes)?;
        Ok(Buffer::within(block, dtype, len, &self.device))
    }

    /// Keeps `peer` open for as long as this stream, whose work reads its memory.
    pub(super) fn keep_open(&self, peer: &Device) {
        let mut peers = self.peers.lock();
        if !peers.contains(peer) {
            peers.push(peer.clone());
        }
    }

    pub(crate) fn queue(&self) -> &Queue {
        &self.queue
    }

    pub(crate) fn submit(
        &self,
        claims: &mut [Claim],
        enqueue: impl FnOnce(&RawStream) -> sdk::Result<()>,
    ) -> Result<()> {
        self.sweep_on_error(self.queue.submit(claims, enqueue)).map(drop)
    }

    /// For large pieces of work. Another stream that needs their results then waits for them
    /// alone, not also for what follows them, which is what lets copies overlap with programs.
    pub(crate) fn submit_with_fence(
        &self,
        claims: &mut [Claim],
        enqueue: impl FnOnce(&RawStream) -> sdk::Result<()>,
    ) -> Result<()> {
        let submission = self.sweep_on_error(self.queue.submit(claims, enqueue))?;
        if self.device.open.streams.load(Relaxed) > 1 {
            self.sweep_on_error(self.queue.record_fence(&submission))?;
        }
        Ok(())
    }

    /// Submits a call of `function`, between the work of `before` and that of `after`.
    pub(crate) fn submit_callback(
        &self,
        claims: &mut [Claim],
        before: impl FnOnce(&RawStream) -> sdk::Result<()>,
        function: HostFunction,
        after: impl FnOnce(&RawStream) -> sdk::Result<()>,
    ) -> Result<()> {
        self.sweep_on_error(self.queue.submit_callback(claims, before, function, after)).map(drop)
    }

    /// Drops the callbacks that a failure has cancelled, since the host may make no further call.
    pub(super) fn sweep_on_error<T>(&self, outcome: Result<T>) -> Result<T> {
        if outcome.is_err() && self.queue.has_failed() {
            self.device.open.retired.sweep();
        }
        outcome
    }
}

/// What a stream that was dropped in a host callback leaves for another thread to drop, in this order.
struct ClosingStream {
    queue: Queue,
    _peers: Vec<Device>,
    device: Device,
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let queue = unsafe { ManuallyDrop::take(&mut self.queue) };
        let device = &self.device.open;
        device.streams.fetch_sub(1, Relaxed);
        if !in_callback() {
            drop(queue);
            device.retired.sweep();
            return;
        }
        // Waiting here could be waiting for this very callback.
        let peers = std::mem::take(self.peers.get_mut());
        let (sender, receiver) = mpsc::channel::<ClosingStream>();
        _ = parallel::detach("se-close", move || {
            if let Ok(closing) = receiver.recv() {
                drop(closing.queue);
                closing.device.open.retired.sweep();
            }
        });
        let closing = ClosingStream { queue, _peers: peers, device: self.device.clone() };
        if let Err(unsent) = sender.send(closing) {
            // No thread could be started. This keeps the device open until its next sweep.
            device.retired.defer(unsent.0);
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.device.name()).finish()
    }
}
