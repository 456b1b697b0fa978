//! Cases for the platform itself: copies, streams, events and host callbacks.
//!
//! None asserts how long anything takes. A [`Stall`] gives wrongly ordered work the time to show,
//! and a correct platform passes however its threads are scheduled.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;

use super::{Cases, on_threads};
use crate::DType::U8;
use crate::check::draft::scramble;
use crate::check::stall::Stall;
use crate::check::{Verdict, failed, require};
use crate::{Buffer, Device, HostBuffer, Result, Stream};

/// Sizes in bytes around the widths of vector moves, and past the largest copy that drivers stage.
const SIZES: [usize; 7] = [0, 1, 3, 255, 4096, 65_537, (1 << 20) + 5];
const SIZE: usize = 4099;

pub(super) fn add(cases: &mut Cases) {
    cases.add_platform("copy/blocking", blocking_copies);
    cases.add_platform("copy/pinned-and-on-device", queued_copies);
    cases.add_platform("copy/zero-fill", zero_fill);
    cases.add_platform("stream/runs-in-order", runs_in_order);
    cases.add_platform("stream/synchronize-waits", synchronize_waits);
    cases.add_platform("stream/callbacks-in-order", callbacks_in_order);
    cases.add_platform("stream/callback-between-copies", callback_between_copies);
    cases.add_platform("stream/read-after-write-on-another", read_after_write);
    cases.add_platform("stream/write-after-read-on-another", write_after_read);
    cases.add_platform("stream/relay", ping_pong);
    cases.add_platform("stream/buffers-dropped-early", buffers_dropped_early);
    cases.add_platform("stream/one-for-each-thread", stream_for_each_thread);
    cases.add_platform("stream/shared-by-threads", stream_shared_by_threads);
    cases.add_platform("event/orders-streams", event_orders_streams);
    cases.add_platform("event/done-after-its-work", event_done_after_its_work);
    cases.add_platform("event/clock-runs-forward", clock_runs_forward);
}

/// Bytes that are never 0, and differ with `seed`.
fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| scramble((seed as u64) << 32 | at as u64) as u8 | 1).collect()
}

fn pinned(device: &Device, bytes: &[u8]) -> Result<HostBuffer<u8>> {
    let mut buffer = device.host_buffer(bytes.len())?;
    buffer.as_mut_slice()?.copy_from_slice(bytes);
    Ok(buffer)
}

fn require_equal(found: &[u8], expected: &[u8], what: &str) -> Verdict {
    let Some(at) = found.iter().zip(expected).position(|(a, b)| a != b) else { return Ok(()) };
    let len = found.len();
    let found = found[at];
    let expected = expected[at];
    Err(failed(format!("{what}: byte {at} of {len} is {found}, not {expected}")))
}

fn require_contents(buffer: &Buffer, expected: &[u8], what: &str) -> Verdict {
    require_equal(&buffer.to_vec()?, expected, what)
}

fn blocking_copies(device: &Device) -> Verdict {
    SIZES.into_iter().try_for_each(|len| {
        let bytes = pattern(len, len);
        require_contents(&device.upload(&bytes)?, &bytes, "after a copy to the device and back")
    })
}

/// Sends `bytes` from pinned memory through two buffers and back.
fn round_trip(stream: &Stream, bytes: &[u8]) -> Verdict {
    let device = stream.device();
    let len = bytes.len();
    let from = pinned(device, bytes)?;
    let mut to = device.host_buffer(len)?;
    let mut first = device.zeros(U8, len)?;
    let mut second = device.zeros(U8, len)?;
    stream.copy_to_device(&mut first, &from)?;
    stream.copy(&mut second, &first)?;
    stream.copy_to_host(&mut to, &second)?;
    require_equal(to.as_slice()?, bytes, "after three queued copies")
}

fn queued_copies(device: &Device) -> Verdict {
    let stream = device.stream()?;
    SIZES.into_iter().try_for_each(|len| round_trip(&stream, &pattern(len, len)))
}

fn zero_fill(device: &Device) -> Verdict {
    const GUARD: usize = 259;
    let stream = device.stream()?;
    SIZES.into_iter().try_for_each(|len| {
        let mut expected = pattern(len, GUARD + len + GUARD);
        let whole = device.upload(&expected)?;
        let mut block = whole.block.clone();
        block.address += GUARD;
        stream.zero(&mut Buffer::within(block, U8, len, device))?;
        expected[GUARD..GUARD + len].fill(0);
        require_contents(&whole, &expected, "after a fill of the middle of a buffer")
    })
}

fn runs_in_order(device: &Device) -> Verdict {
    let old = pattern(1, SIZE);
    let new = pattern(2, SIZE);
    let mut buffer = device.upload(&old)?;
    let source = pinned(device, &new)?;
    let mut first = device.zeros(U8, SIZE)?;
    let mut second = device.host_buffer(SIZE)?;
    let stream = device.stream()?;
    let _stall = Stall::briefly(&stream)?;
    stream.copy(&mut first, &buffer)?;
    stream.copy_to_device(&mut buffer, &source)?;
    stream.copy_to_host(&mut second, &buffer)?;
    stream.zero(&mut buffer)?;
    require_contents(&first, &old, "a copy saw a later write")?;
    require_equal(second.as_slice()?, &new, "a copy ran out of turn")?;
    require_contents(&buffer, &[0; SIZE], "a fill ran out of turn")
}

fn synchronize_waits(device: &Device) -> Verdict {
    let stream = device.stream()?;
    let stall = Stall::briefly(&stream)?;
    stream.synchronize()?;
    require(stall.is_over(), "`synchronize` returned before a host callback had")
}

fn callbacks_in_order(device: &Device) -> Verdict {
    const COUNT: usize = 50;
    let stream = device.stream()?;
    let calls = Arc::new(Mutex::new(Vec::new()));
    for number in 0..COUNT {
        let calls = calls.clone();
        stream.call_host(move || calls.lock().push(number))?;
    }
    stream.synchronize()?;
    let calls = calls.lock();
    require(calls.iter().copied().eq(0..COUNT), format!("{COUNT} callbacks ran as {calls:?}"))
}

/// The callback doubles a number that one copy brings to the host and the next takes back.
fn callback_between_copies(device: &Device) -> Verdict {
    let mut number = device.upload(&[21])?;
    let mut on_host = device.host_buffer::<i32>(1)?;
    let stream = device.stream()?;
    let block = on_host.block.clone();
    let _stall = Stall::briefly(&stream)?;
    stream.copy_to_host(&mut on_host, &number)?;
    stream.call_host(move || {
        let address = ptr::with_exposed_provenance_mut(block.address);
        // SAFETY: `address` points to an aligned `i32` in pinned memory, which `block` keeps
        // allocated. Only the stream's copies also use it, and they run before and after this.
        let shared = unsafe { AtomicI32::from_ptr(address) };
        shared.store(shared.load(SeqCst).wrapping_mul(2), SeqCst);
        drop(block);
    })?;
    stream.copy_to_device(&mut number, &on_host)?;
    require(number.to_vec::<i32>()? == [42], "a host callback did not run between two copies")
}

fn read_after_write(device: &Device) -> Verdict {
    let bytes = pattern(1, SIZE);
    let source = pinned(device, &bytes)?;
    let mut result = device.host_buffer(SIZE)?;
    let mut shared = device.zeros(U8, SIZE)?;
    let writer = device.stream()?;
    let reader = device.stream()?;
    let _stall = Stall::briefly(&writer)?;
    writer.copy_to_device(&mut shared, &source)?;
    reader.copy_to_host(&mut result, &shared)?;
    require_equal(result.as_slice()?, &bytes, "a read overtook a write on another stream")
}

fn write_after_read(device: &Device) -> Verdict {
    let bytes = pattern(1, SIZE);
    let mut shared = device.upload(&bytes)?;
    let mut result = device.host_buffer(SIZE)?;
    let reader = device.stream()?;
    let writer = device.stream()?;
    let _stall = Stall::briefly(&reader)?;
    reader.copy_to_host(&mut result, &shared)?;
    writer.zero(&mut shared)?;
    writer.synchronize()?;
    require_equal(result.as_slice()?, &bytes, "a write overtook a read on another stream")
}

/// Two streams pass bytes along for so long that events are recorded again while still awaited.
fn ping_pong(device: &Device) -> Verdict {
    let bytes = pattern(1, SIZE);
    let mut current = device.upload(&bytes)?;
    let mut stages = (0..40).map(|_| device.zeros(U8, SIZE)).collect::<Result<Vec<_>>>()?;
    let streams = [device.stream()?, device.stream()?];
    let _stall = Stall::briefly(&streams[0])?;
    for (stage, stream) in stages.iter_mut().zip(streams.iter().cycle()) {
        stream.copy(stage, &current)?;
        std::mem::swap(stage, &mut current);
    }
    require_contents(&current, &bytes, "after copies on two streams in turn")
}

fn buffers_dropped_early(device: &Device) -> Verdict {
    let bytes = pattern(1, SIZE);
    let others = pattern(2, SIZE);
    let source = pinned(device, &bytes)?;
    let mut between = device.zeros(U8, SIZE)?;
    let mut result = device.zeros(U8, SIZE)?;
    let stream = device.stream()?;
    let stall = Stall::briefly(&stream)?;
    stream.copy_to_device(&mut between, &source)?;
    stream.copy(&mut result, &between)?;
    drop((source, between));
    // New buffers would get the dropped buffers' memory, if that were freed too early.
    let _on_host = pinned(device, &others)?;
    let newcomer = device.upload(&others)?;
    drop(stall);
    require_contents(&result, &bytes, "a queued copy lost its source")?;
    require_contents(&newcomer, &others, "a queued copy wrote into a newer buffer")
}

fn stream_for_each_thread(device: &Device) -> Verdict {
    on_threads(4, |thread| {
        let stream = device.stream()?;
        (0..8).try_for_each(|round| round_trip(&stream, &pattern(8 * thread + round, SIZE)))
    })
}

fn stream_shared_by_threads(device: &Device) -> Verdict {
    let stream = device.stream()?;
    on_threads(4, |thread| {
        (0..8).try_for_each(|round| round_trip(&stream, &pattern(8 * thread + round, SIZE)))
    })
}

fn event_orders_streams(device: &Device) -> Verdict {
    let mut buffer = device.zeros(U8, SIZE)?;
    let first = device.stream()?;
    let second = device.stream()?;
    let stall = Stall::briefly(&first)?;
    second.wait(&first.record()?)?;
    second.zero(&mut buffer)?;
    second.synchronize()?;
    require(stall.is_over(), "a stream finished ahead of an event that it had to wait for")
}

fn event_done_after_its_work(device: &Device) -> Verdict {
    let stream = device.stream()?;
    let stall = Stall::briefly(&stream)?;
    let event = stream.record()?;
    require(!event.is_done()? || stall.is_over(), "an event was done before the work ahead of it")?;
    event.synchronize()?;
    require(stall.is_over(), "waiting for an event ended before the work ahead of it")
}

fn clock_runs_forward(device: &Device) -> Verdict {
    let mut buffer = device.zeros(U8, 1 << 20)?;
    let stream = device.stream()?;
    let mut step = || stream.zero(&mut buffer).and_then(|()| stream.record());
    let start = step()?;
    let middle = step()?;
    let end = step()?;
    let part = middle.elapsed_since(&start)?;
    let whole = end.elapsed_since(&start)?;
    require(part <= whole, format!("two fills took {whole:?}, but the first of them {part:?}"))
}
