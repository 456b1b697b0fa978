//! Where a device looks for memory, and what it does when there is none.

use stream_executor_sdk::{self as sdk, Space};

use crate::Result;
use crate::runtime::allocator::{Allocation, Block};
use crate::runtime::device::OpenDevice;
use crate::runtime::order::{Queue, Resource, refuse_misuse};

fn is_out_of_memory(outcome: &sdk::Result<Allocation>) -> bool {
    matches!(outcome, Err(sdk::Error::OutOfMemory(_)))
}

impl OpenDevice {
    /// Refuses at once what could never be allocated.
    pub fn check_fits(&self, bytes: usize) -> Result<()> {
        refuse_misuse()?;
        if bytes as u64 <= self.heap.stats().limit {
            return Ok(());
        }
        Err(self.error(sdk::Error::OutOfMemory(format!("{bytes} bytes are needed"))))
    }

    /// Memory with unspecified contents. No bytes take no allocation.
    pub fn allocate(&self, space: Space, bytes: usize) -> Result<Block> {
        self.allocate_as(space, bytes, false)
    }

    /// Memory that comes from the pool if it can, and goes back there.
    pub fn allocate_pooled(&self, bytes: usize) -> Result<Block> {
        self.allocate_as(Space::Device, bytes, true)
    }

    fn allocate_as(&self, space: Space, bytes: usize, is_pooled: bool) -> Result<Block> {
        refuse_misuse()?;
        if bytes == 0 {
            // Like a dangling Rust pointer, it is aligned and not null.
            let resource = Resource::new((), &self.retired);
            return Ok(Block { resource, address: sdk::ALIGNMENT });
        }
        self.retired.poll();
        let freed = self.retired.freed();
        let mut outcome = self.heap.allocate(space, bytes, is_pooled);
        if is_out_of_memory(&outcome) {
            self.retired.drain(|_| true);
            if self.heap.trim() || self.retired.freed() != freed {
                outcome = self.heap.allocate(space, bytes, is_pooled);
            }
        }
        self.track(outcome)
    }

    /// Like [`Self::allocate_pooled`], for memory that `queue` writes before any other use. That may
    /// be memory which queued work still uses. It never waits for blocking work.
    pub fn allocate_on(&self, queue: &Queue, bytes: usize) -> Result<Block> {
        if bytes == 0 {
            return self.allocate_pooled(0);
        }
        refuse_misuse()?;
        if let Some(block) = self.retired.reuse(bytes, |earlier| queue.owns(earlier)) {
            return Ok(block);
        }
        self.retired.poll();
        let freed = self.retired.freed();
        let mut outcome = self.heap.allocate(Space::Device, bytes, true);
        let may_free = !self.retired.free_may_block();
        if is_out_of_memory(&outcome) && may_free && self.heap.trim() {
            outcome = self.heap.allocate(Space::Device, bytes, true);
        }
        if is_out_of_memory(&outcome) {
            // The stream will wait for the others that use this memory, and the host goes on.
            if let Some(block) = self.retired.reuse(bytes, |_| true) {
                return Ok(block);
            }
            if may_free {
                self.retired.drain(|earlier| !earlier.may_block());
                if self.heap.trim() || self.retired.freed() != freed {
                    outcome = self.heap.allocate(Space::Device, bytes, true);
                }
            }
        }
        if let Err(sdk::Error::OutOfMemory(reason)) = &mut outcome
            && (!self.retired.is_empty() || self.heap.stats().pooled > 0)
        {
            reason.push_str(
                ", and a pending host callback or collective keeps dropped memory from being freed \
                 (synchronize its stream and try again, or allocate through the device, which waits)",
            );
        }
        self.track(outcome)
    }

    fn track(&self, outcome: sdk::Result<Allocation>) -> Result<Block> {
        let allocation = outcome.map_err(|error| self.error(error))?;
        let address = allocation.address();
        Ok(Block { resource: Resource::new(allocation, &self.retired), address })
    }
}
