//! The platform: any number of devices, which share the cores and the memory.

use std::fs;
use std::ptr::NonNull;

use memmap2::MmapOptions;
use stream_executor_sdk::{Device, DeviceInfo, Error, Memory, Platform, Result, Space};

use crate::machine::Machine;
use crate::stream::{CpuEvent, CpuStream};

const DLPACK_CPU: i32 = 1;
/// From this size on, memory comes straight from the system, which gets it back when it is freed.
/// The global allocator would keep the holes that repacking a model's weights leaves.
const MIN_MAPPED_BYTES: usize = 128 << 10;

/// The smallest page of any system.
const PAGE_BYTES: usize = 4096;

pub(crate) struct Cpu;

impl Platform for Cpu {
    type Device = Self;

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let (isa, threads) = Machine::settings()?;
        let model =
            field("/proc/cpuinfo", "model name").unwrap_or_else(|| std::env::consts::ARCH.into());
        let mut info = DeviceInfo::new(model, format!("{} x{threads}", isa.name()), memory_bytes());
        info.dlpack_type = DLPACK_CPU;
        Ok(vec![info])
    }

    fn open(&self, _ordinal: usize) -> Result<Self> {
        Machine::get().map(|_| Self)
    }
}

impl Device for Cpu {
    type Stream = CpuStream;

    fn allocate(&self, _: Space, bytes: usize) -> Result<Memory> {
        if bytes < MIN_MAPPED_BYTES { Memory::host(bytes) } else { mapped_memory(bytes) }
    }

    fn create_stream(&self) -> Result<CpuStream> {
        CpuStream::start()
    }

    fn create_event(&self, timed: bool) -> Result<CpuEvent> {
        Ok(CpuEvent::new(timed))
    }
}

/// Zeroed pages, which are all present, so that no execution waits for a page fault.
fn mapped_memory(bytes: usize) -> Result<Memory> {
    let refused = |error| Error::OutOfMemory(format!("the system refused the allocation: {error}"));
    let mut pages = MmapOptions::new().len(bytes).map_anon().map_err(refused)?;
    // Huge pages spare a walk through large weights most of its misses in the TLB. A system that
    // has none refuses the advice, and loses nothing else.
    #[cfg(target_os = "linux")]
    let _ = pages.advise(memmap2::Advice::HugePage);
    for page in pages.chunks_mut(PAGE_BYTES) {
        // SAFETY: the page is mapped, and the write is only there to make it present.
        unsafe { page.as_mut_ptr().write_volatile(0) };
    }
    let address = NonNull::from(&mut pages[..]).cast();
    // SAFETY: the pages are fresh and zeroed, a page is larger than the alignment, and moving
    // `pages` does not move them.
    Ok(unsafe { Memory::new(address, bytes, pages) })
}

/// The value of the first `name: value` line of a file.
fn field(path: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim().to_owned())
}

/// The machine's memory, or a container's share of it.
pub(crate) fn memory_bytes() -> u64 {
    let total = field("/proc/meminfo", "MemTotal")
        .and_then(|value| value.trim_end_matches(" kB").parse::<u64>().ok()?.checked_mul(1024));
    let limit = fs::read_to_string("/sys/fs/cgroup/memory.max").ok();
    let limit = limit.and_then(|limit| limit.trim().parse().ok());
    total.into_iter().chain(limit).min().unwrap_or(u64::MAX)
}
