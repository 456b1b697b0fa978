//! Allocates a device's memory within a limit, and keeps what buffers give back for the next ones.
//!
//! A vendor's allocator is slow, and freeing waits for the whole device. Memory only comes back here
//! once no queued work uses it, so any stream may have it next.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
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
    /// How often the pool served instead.
    pub reuses: u64,
}

pub(crate) struct Heap {
    device: Arc<RawDevice>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    stats: MemoryStats,
    /// By size. No list is empty.
    pool: BTreeMap<usize, Vec<RawMemory>>,
}

/// Memory that counts against its device until it is dropped.
pub(crate) struct Allocation {
    memory: Option<RawMemory>,
    /// 0 for pinned memory.
    counted: usize,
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
            allocation.returns_to_pool.store(false, Relaxed);
        }
    }
}

impl Heap {
    pub fn new(device: &Arc<RawDevice>, limit: u64) -> Arc<Self> {
        let state =
            State { stats: MemoryStats { limit, ..Default::default() }, ..Default::default() };
        Arc::new(Self { device: device.clone(), state: state.into() })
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
        let refused = |why: &str| sdk::Error::OutOfMemory(format!("{bytes} bytes are needed{why}"));
        let mut state = self.state.lock();
        let reused = if is_pooled { state.take(bytes) } else { None };
        let fresh = if space == Space::Device { bytes } else { 0 };
        let (counted, memory) = reused.map_or((fresh, None), |(size, memory)| (size, Some(memory)));
        // A system that overcommits would grant too much, and kill the process later.
        let MemoryStats { in_use, pooled, limit, .. } = state.stats;
        if memory.is_none()
            && counted > 0
            && (in_use + pooled).saturating_add(counted as u64) > limit
        {
            return Err(refused(""));
        }
        state.stats.in_use += counted as u64;
        drop(state);

        let (is_fresh, heap) = (memory.is_none(), self.clone());
        let mut allocation =
            Allocation { memory, counted, returns_to_pool: is_pooled.into(), heap };
        if is_fresh {
            allocation.memory =
                Some(self.device.allocate(space, bytes).map_err(|error| match error {
                    sdk::Error::OutOfMemory(reason) => refused(&format!(", but {reason}")),
                    other => other,
                })?);
        }
        let stats = &mut self.state.lock().stats;
        stats.peak = stats.peak.max(stats.in_use);
        *(if is_fresh { &mut stats.allocations } else { &mut stats.reuses }) +=
            u64::from(counted > 0);
        Ok(allocation)
    }
}

impl State {
    /// The smallest that holds `bytes`, unless much of it would be wasted.
    fn take(&mut self, bytes: usize) -> Option<(usize, RawMemory)> {
        let (&size, list) = self.pool.range_mut(bytes..=bytes.saturating_add(bytes / 4)).next()?;
        let memory = list.pop()?;
        if list.is_empty() {
            self.pool.remove(&size);
        }
        self.stats.pooled -= size as u64;
        Some((size, memory))
    }
}

impl Allocation {
    pub fn address(&self) -> usize {
        self.memory.as_ref().map_or(0, RawMemory::address)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let (mut state, size) = (self.heap.state.lock(), self.counted as u64);
        let MemoryStats { in_use, pooled, limit, .. } = state.stats;
        let has_room = pooled + size <= limit / POOL_SHARE && in_use + pooled <= limit;
        if let Some(memory) =
            self.memory.take_if(|_| has_room && self.returns_to_pool.load(Relaxed))
        {
            state.pool.entry(self.counted).or_default().push(memory);
            state.stats.pooled += size;
        } else {
            parking_lot::MutexGuard::unlocked(&mut state, || self.memory = None);
        }
        state.stats.in_use -= size;
    }
}
