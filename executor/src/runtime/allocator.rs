//! Allocates a device's memory within a limit, and keeps what buffers give back for the next ones.
//!
//! A vendor's allocator is slow, and freeing waits for the whole device. Memory only comes back to
//! the pool once no queued work uses it, so any stream may have it next.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard};
use stream_executor_sdk::{self as sdk, Space};

use crate::plugin::{RawDevice, RawMemory, is_forked};
use crate::runtime::order::Resource;

/// The pool keeps no more than one part in this many of the limit.
const POOL_SHARE: u64 = 8;

/// How a device's memory is used. Pinned memory on the host does not count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// The bytes that buffers, plans and programs hold, or that queued work still keeps.
    pub in_use: u64,
    /// The most that `in_use` has been.
    pub peak: u64,
    /// The bytes that dropped buffers have left for new ones.
    pub pooled: u64,
    /// The most that `in_use` and `pooled` may be together.
    pub limit: u64,
    /// How often the platform was asked for memory.
    pub allocations: u64,
    /// How often the memory of a dropped buffer served instead.
    pub reuses: u64,
}

pub(crate) struct Heap {
    device: Arc<RawDevice>,
    state: Mutex<State>,
}

struct State {
    stats: MemoryStats,
    /// By size. No list is empty.
    pool: BTreeMap<usize, Vec<RawMemory>>,
}

/// Memory that counts against its device until it is dropped.
pub(crate) struct Allocation {
    memory: Option<RawMemory>,
    /// 0 for pinned memory.
    counted_bytes: usize,
    returns_to_pool: AtomicBool,
    heap: Arc<Heap>,
}

/// An allocation, and what tracks its use.
#[derive(Clone)]
pub(crate) struct Block {
    pub resource: Arc<Resource>,
    pub address: usize,
}

impl Block {
    /// The same allocation, from `offset` bytes further on.
    pub fn at(&self, offset: usize) -> Self {
        Self { resource: self.resource.clone(), address: self.address + offset }
    }

    /// Has it freed for real, which also waits for any work on it that the executor never saw.
    pub fn keep_out_of_pool(&self) {
        if let Some(allocation) = self.resource.contents::<Allocation>() {
            allocation.keep_out_of_pool();
        }
    }
}

/// The sizes that hold `bytes`, and do not waste much.
fn sizes_for(bytes: usize) -> RangeInclusive<usize> {
    bytes..=bytes.saturating_add(bytes / 4)
}

impl Heap {
    pub fn new(device: &Arc<RawDevice>, limit: u64) -> Arc<Self> {
        let stats = MemoryStats { limit, ..Default::default() };
        let state = Mutex::new(State { stats, pool: BTreeMap::new() });
        Arc::new(Self { device: device.clone(), state })
    }

    pub fn stats(&self) -> MemoryStats {
        if is_forked() { MemoryStats::default() } else { self.state.lock().stats }
    }

    pub fn set_limit(&self, limit: u64) {
        self.state.lock().stats.limit = limit;
        self.trim();
    }

    /// Frees the pool. Says whether it held anything.
    pub fn trim(&self) -> bool {
        let mut state = self.state.lock();
        state.stats.pooled = 0;
        let pool = std::mem::take(&mut state.pool);
        drop(state);
        !pool.is_empty()
    }

    /// `bytes` is not 0. The contents are unspecified.
    pub fn allocate(
        self: &Arc<Self>,
        space: Space,
        bytes: usize,
        is_pooled: bool,
    ) -> sdk::Result<Allocation> {
        if is_pooled && let Some(allocation) = self.take_from_pool(bytes) {
            return Ok(allocation);
        }
        let counted_bytes = if space == Space::Device { bytes } else { 0 };
        let needed = || format!("{bytes} bytes are needed");
        if !self.state.lock().reserve(counted_bytes as u64) {
            return Err(sdk::Error::OutOfMemory(needed()));
        }
        // If the platform refuses, dropping this gives the reserved bytes back.
        let mut allocation = Allocation {
            memory: None,
            counted_bytes,
            returns_to_pool: AtomicBool::new(is_pooled),
            heap: self.clone(),
        };
        let memory = self.device.allocate(space, bytes).map_err(|error| match error {
            sdk::Error::OutOfMemory(reason) => {
                sdk::Error::OutOfMemory(format!("{}, but {reason}", needed()))
            }
            other => other,
        })?;
        allocation.memory = Some(memory);
        if counted_bytes > 0 {
            let stats = &mut self.state.lock().stats;
            stats.peak = stats.peak.max(stats.in_use);
            stats.allocations += 1;
        }
        Ok(allocation)
    }

    /// The smallest memory in the pool that serves `bytes`.
    fn take_from_pool(self: &Arc<Self>, bytes: usize) -> Option<Allocation> {
        let State { stats, pool } = &mut *self.state.lock();
        let (&size, list) = pool.range_mut(sizes_for(bytes)).next()?;
        let memory = list.pop()?;
        if list.is_empty() {
            pool.remove(&size);
        }
        stats.pooled -= size as u64;
        stats.in_use += size as u64;
        stats.peak = stats.peak.max(stats.in_use);
        stats.reuses += 1;
        Some(Allocation {
            memory: Some(memory),
            counted_bytes: size,
            returns_to_pool: AtomicBool::new(true),
            heap: self.clone(),
        })
    }
}

impl State {
    /// Whether the pool takes `bytes` that are now in use.
    fn has_room_in_pool(&self, bytes: u64) -> bool {
        let MemoryStats { in_use, pooled, limit, .. } = self.stats;
        pooled + bytes <= limit / POOL_SHARE && in_use + pooled <= limit
    }

    /// Counts `bytes` as in use, if the limit allows. A system that overcommits would grant too
    /// much, and kill the process later.
    fn reserve(&mut self, bytes: u64) -> bool {
        let MemoryStats { in_use, pooled, limit, .. } = self.stats;
        if bytes > 0 && (in_use + pooled).saturating_add(bytes) > limit {
            return false;
        }
        self.stats.in_use += bytes;
        true
    }
}

impl Allocation {
    pub fn address(&self) -> usize {
        self.memory.as_ref().map_or(0, RawMemory::address)
    }

    pub fn keep_out_of_pool(&self) {
        self.returns_to_pool.store(false, Relaxed);
    }

    /// Whether dropping it now would put it in the pool.
    pub fn would_be_pooled(&self) -> bool {
        self.returns_to_pool.load(Relaxed)
            && self.heap.state.lock().has_room_in_pool(self.counted_bytes as u64)
    }

    /// Whether a buffer of `bytes` may have it next.
    pub fn serves(&self, bytes: usize) -> bool {
        self.returns_to_pool.load(Relaxed) && sizes_for(bytes).contains(&self.counted_bytes)
    }

    /// Counts that it goes straight to another buffer, and gives its address.
    pub fn reuse(&self) -> usize {
        self.heap.state.lock().stats.reuses += 1;
        self.address()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let size = self.counted_bytes as u64;
        let mut state = self.heap.state.lock();
        let has_room = state.has_room_in_pool(size);
        match self.memory.take() {
            Some(memory) if has_room && self.returns_to_pool.load(Relaxed) => {
                state.pool.entry(self.counted_bytes).or_default().push(memory);
                state.stats.pooled += size;
            }
            memory => MutexGuard::unlocked(&mut state, || drop(memory)),
        }
        state.stats.in_use -= size;
    }
}
