//! Moves the arrays of one run between ordinary host memory and a device.
//!
//! For a small array, waiting for a copy takes far longer than the copy. So the arrays of a run are
//! packed into pinned memory, which the run's own stream copies, and the host waits only once.

use std::ops::Range;

use stream_executor_sdk::{ALIGNMENT, Direction};

use crate::runtime::dlpack;
use crate::runtime::order::{Claim, refuse_misuse};
use crate::{Buffer, DType, Error, HostBuffer, Result, Stream};

/// Above this total, each array is copied on its own, and the vendor stages it in pieces.
const MAX_PACKED_BYTES: usize = 4 << 20;
/// The least pinned memory that is made. Each size is a power of two, so it is seldom made again.
const MIN_PINNED_BYTES: usize = 64 << 10;

/// The places of arrays that lie in a row, each of them aligned.
struct Places {
    ranges: Vec<Range<usize>>,
    bytes: usize,
}

impl Places {
    fn of(lengths: impl Iterator<Item = usize>) -> Self {
        let mut places = Self { ranges: Vec::new(), bytes: 0 };
        for length in lengths {
            let start = places.bytes.next_multiple_of(ALIGNMENT);
            places.bytes = start + length;
            places.ranges.push(start..places.bytes);
        }
        places
    }
}

impl Stream {
    /// Copies the bytes of one array of `dtype` into a buffer from [`Self::allocate`].
    pub fn upload_bytes(&self, dtype: DType, bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = self.allocate(dtype, bytes.len() / dtype.size())?;
        buffer.write_bytes(bytes)?;
        Ok(buffer)
    }

    /// Copies each array, a type and its bytes, to the device. Gives a read-only buffer for each.
    ///
    /// It is the quickest way to bring a run its inputs. The host may wait for the stream's earlier
    /// work.
    pub fn upload_all(&self, arrays: &[(DType, &[u8])]) -> Result<Vec<Buffer>> {
        refuse_misuse()?;
        for (index, (dtype, bytes)) in arrays.iter().enumerate() {
            if !bytes.len().is_multiple_of(dtype.size()) {
                let reason = format!("has {} bytes; give a whole number of {dtype}", bytes.len());
                return Err(Error::argument(format!("the array {index}"), reason));
            }
        }
        let places = Places::of(arrays.iter().map(|(_, bytes)| bytes.len()));
        if !self.is_worth_packing(&places) {
            return arrays
                .iter()
                .map(|&(dtype, bytes)| self.upload_bytes(dtype, bytes)?.slice(..))
                .collect();
        }

        let mut pinned = self.take_pinned(places.bytes)?;
        let staged = pinned.as_mut_slice()?;
        for ((_, bytes), range) in arrays.iter().zip(&places.ranges) {
            staged[range.clone()].copy_from_slice(bytes);
        }
        let packed = self.take_memory(DType::U8, places.bytes)?;
        let mut claims = [packed.claim_write(), Claim::read(&pinned.block.resource)];
        // SAFETY: both are claimed, are this device's, and hold this many bytes.
        self.submit(&mut claims, |stream| unsafe {
            stream.copy(Direction::ToDevice, packed.address(), pinned.block.address, places.bytes)
        })?;
        self.idle_pinned.lock().push(pinned);

        let parts = arrays.iter().zip(&places.ranges).map(|(&(dtype, _), range)| {
            let len = range.len() / dtype.size();
            Buffer::within(packed.block.at(range.start), dtype, len, self.device()).slice(..)
        });
        parts.collect()
    }

    /// Waits for all the stream's work, and copies each buffer into the bytes beside it.
    ///
    /// It is the quickest way to end a run whose outputs the host needs.
    pub fn download_all(&self, arrays: &mut [(&Buffer, &mut [u8])]) -> Result<()> {
        refuse_misuse()?;
        for (buffer, bytes) in arrays.iter() {
            self.device().check_owns(buffer.device(), || "the buffer".to_owned())?;
            buffer.check_bytes(bytes.len())?;
        }
        let places = Places::of(arrays.iter().map(|(_, bytes)| bytes.len()));
        if !self.is_worth_packing(&places) {
            self.synchronize()?;
            return arrays.iter_mut().try_for_each(|(buffer, bytes)| buffer.read_bytes(bytes));
        }

        let pinned = self.take_pinned(places.bytes)?;
        let mut claims: Vec<_> = arrays.iter().map(|(buffer, _)| buffer.claim_read()).collect();
        claims.push(Claim::write(&pinned.block.resource));
        let submitted = self.submit(&mut claims, |stream| {
            for ((buffer, _), range) in arrays.iter().zip(&places.ranges) {
                let to = pinned.block.address + range.start;
                // SAFETY: both are claimed and are this device's, and the range is the buffer's size.
                unsafe { stream.copy(Direction::ToHost, to, buffer.address(), range.len()) }?;
            }
            Ok(())
        });
        submitted.and(self.synchronize())?;

        let staged = pinned.as_slice()?;
        for ((buffer, bytes), range) in arrays.iter_mut().zip(&places.ranges) {
            // A write on another stream, which the copy waited for, may have failed meanwhile.
            buffer.block.resource.wait_to_read()?;
            bytes.copy_from_slice(&staged[range.clone()]);
        }
        self.idle_pinned.lock().push(pinned);
        Ok(())
    }

    /// A device whose memory is the host's would only gain a second copy.
    fn is_worth_packing(&self, places: &Places) -> bool {
        let is_host = dlpack::has_host_memory(self.device().info());
        !is_host && (1..=MAX_PACKED_BYTES).contains(&places.bytes)
    }

    /// Pinned memory of at least `bytes`, which no other call has. A copy from it may be queued.
    fn take_pinned(&self, bytes: usize) -> Result<HostBuffer<u8>> {
        // Memory that is too small is kept, since freeing it would wait for the whole device.
        let mut idle = self.idle_pinned.lock();
        if let Some(index) = idle.iter().position(|pinned| pinned.len() >= bytes) {
            return Ok(idle.remove(index));
        }
        drop(idle);
        self.device().host_buffer(bytes.next_power_of_two().max(MIN_PINNED_BYTES))
    }
}
