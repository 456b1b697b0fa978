//! What a wait covers, and when the memory of a dropped buffer is used again.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use stream_executor::DType::{I32, U8};
use stream_executor::{Descriptor, Device, Error, Layout, Plan, Stream};
use stream_executor_mock::{CallKind, Fault};

use crate::support::{allocations, cpu, deferring_mock, mock};

/// How long a blocked call waits before it gives up, so that a deadlock fails its test.
const PATIENCE: Duration = Duration::from_secs(20);

/// A host callback that blocks its stream until it is opened.
struct Gate {
    open: Sender<()>,
    gave_up: Arc<AtomicBool>,
}

impl Gate {
    fn on(stream: &Stream) -> Self {
        let (open, opened) = channel();
        let gave_up = Arc::new(AtomicBool::new(false));
        let flag = gave_up.clone();
        let block = move || flag.store(opened.recv_timeout(PATIENCE).is_err(), SeqCst);
        stream.call_host(block).unwrap();
        Self { open, gave_up }
    }

    #[track_caller]
    fn open(self) {
        assert!(!self.gave_up.load(SeqCst), "the host waited for the blocked callback");
        self.open.send(()).unwrap();
    }
}

fn add_one(device: &Device, len: usize) -> Plan {
    let map = Descriptor::new("map")
        .read("inputs.x", Layout::dense(I32, [len]))
        .write("out", Layout::dense(I32, [len]))
        .set("expr", "x + 1");
    device.kernels().unwrap().plan(&map).unwrap()
}

#[test]
fn an_eager_loop_that_runs_ahead_of_the_device_reuses_a_handful_of_buffers() {
    let device = cpu();
    let stream = device.stream().unwrap();
    let plan = add_one(&device, 64);
    let mut x = device.zeros(I32, 64).unwrap();
    let before = device.memory_stats().allocations;
    let gate = Gate::on(&stream);
    for _ in 0..500 {
        let mut y = stream.zeros(I32, 64).unwrap();
        stream.launch(&plan, &[("inputs.x", &x)], &mut [("out", &mut y)]).unwrap();
        x = y;
    }
    gate.open();
    assert_eq!(x.to_vec::<i32>().unwrap(), [500; 64]);
    assert_eq!(device.memory_stats().allocations - before, 1);
}

#[test]
fn waiting_for_an_event_does_not_wait_for_a_later_callback() {
    let stream = cpu().stream().unwrap();
    let event = stream.record().unwrap();
    let gate = Gate::on(&stream);
    let _later: Vec<_> = (0..20).map(|_| stream.record().unwrap()).collect();
    event.synchronize().unwrap();
    gate.open();
}

#[test]
fn reading_a_buffer_does_not_wait_for_a_later_callback() {
    let device = cpu();
    let stream = device.stream().unwrap();
    let mut y = device.upload(&[7]).unwrap();
    stream.zero(&mut y).unwrap();
    let gate = Gate::on(&stream);
    assert_eq!(y.to_vec::<i32>().unwrap(), [0]);
    gate.open();
}

#[test]
fn reading_a_buffer_does_not_wait_for_later_work_that_another_stream_holds_up() {
    let device = cpu();
    let [free, blocked] = [(); 2].map(|()| device.stream().unwrap());
    let [mut y, mut shared] = [7, 7].map(|value| device.upload(&[value]).unwrap());
    let gate = Gate::on(&blocked);
    blocked.zero(&mut shared).unwrap();
    free.zero(&mut y).unwrap();
    free.zero(&mut shared).unwrap();
    assert_eq!(y.to_vec::<i32>().unwrap(), [0]);
    gate.open();
}

#[test]
fn a_launch_records_no_event_and_a_change_of_stream_creates_none() {
    let (mock, device) = mock();
    let streams = [(); 2].map(|()| device.stream().unwrap());
    let plan = add_one(&device, 1);
    let [x, mut y] = [(); 2].map(|()| device.zeros(I32, 1).unwrap());
    let mut launch = |stream: &Stream| {
        stream.launch(&plan, &[("inputs.x", &x)], &mut [("out", &mut y)]).unwrap();
    };
    mock.take_calls();
    (0..100).for_each(|_| launch(&streams[0]));
    assert_eq!(mock.calls().len(), mock.count(CallKind::Launch));
    streams.iter().cycle().take(100).for_each(launch);
    assert_eq!(mock.count(CallKind::CreateEvent), 0);
}

#[test]
fn launches_that_change_streams_allocate_nothing() {
    let device = cpu();
    let streams = [(); 2].map(|()| device.stream().unwrap());
    let plan = add_one(&device, 1);
    let [x, mut y] = [(); 2].map(|()| device.zeros(I32, 1).unwrap());
    let count = allocations(|| {
        for stream in streams.iter().cycle().take(500) {
            stream.launch(&plan, &[("inputs.x", &x)], &mut [("out", &mut y)]).unwrap();
        }
    });
    assert_eq!(count, 0);
}

#[test]
fn at_the_memory_limit_a_stream_takes_over_dropped_memory_and_waits_for_no_callback() {
    let device = cpu();
    device.set_memory_limit(1500).unwrap();
    let [blocked, other] = [(); 2].map(|()| device.stream().unwrap());
    let source = device.upload(&[7u8; 500]).unwrap();
    let mut dropped = [(); 2].map(|()| device.zeros(U8, 500).unwrap());
    let gate = Gate::on(&blocked);
    dropped.iter_mut().for_each(|buffer| blocked.copy(buffer, &source).unwrap());
    drop(dropped);

    let too_large = other.zeros(U8, 1000);
    let taken_over = other.zeros(U8, 500).unwrap();
    gate.open();
    assert!(matches!(too_large, Err(Error::OutOfMemory { .. })), "{too_large:?}");
    assert!(too_large.unwrap_err().to_string().contains("synchronize its stream"));
    blocked.synchronize().unwrap();
    assert_eq!(taken_over.to_vec::<u8>().unwrap(), [0; 500]);
}

#[test]
fn a_refused_callback_that_holds_its_stream_does_not_leak_it() {
    let (mock, device) = mock();
    let stream = Arc::new(device.stream().unwrap());
    let own = stream.clone();
    mock.fail_next(CallKind::CallHost, Fault::Failed("a page fault".into()));
    assert!(stream.call_host(move || drop(own)).is_err());
    drop((stream, device));
    assert_eq!(mock.live_objects(), 0);
}

#[test]
fn a_skipped_callback_that_holds_its_stream_does_not_leak_it() {
    let (mock, device) = deferring_mock();
    let stream = Arc::new(device.stream().unwrap());
    let plan = add_one(&device, 1);
    let [x, mut y] = [(); 2].map(|()| device.zeros(I32, 1).unwrap());
    mock.fail_next(CallKind::Launch, Fault::Failed("a page fault".into()));
    stream.launch(&plan, &[("inputs.x", &x)], &mut [("out", &mut y)]).unwrap();
    let own = stream.clone();
    stream.call_host(move || drop(own)).unwrap();
    drop(stream);
    assert!(y.to_vec::<i32>().is_err());
    drop((x, y, plan, device));
    assert_eq!(mock.live_objects(), 0);
}

#[test]
fn a_host_that_stays_ahead_and_never_waits_still_sees_memory_become_free() {
    const LEAD: usize = 100;
    let (mock, device) = deferring_mock();
    let stream = device.stream().unwrap();
    for step in 0..2000 {
        stream.zero(&mut device.allocate(U8, 64).unwrap()).unwrap();
        if step >= LEAD {
            // A step is a fill, and the fence that the next allocation records.
            assert!(mock.run_next(0) && mock.run_next(0));
        }
    }
    assert!(device.memory_stats().allocations < 3 * LEAD as u64, "{:?}", device.memory_stats());
}

#[test]
fn at_the_memory_limit_a_stream_waits_for_device_work_if_no_dropped_buffer_fits() {
    let (_mock, device) = deferring_mock();
    device.set_memory_limit(1000).unwrap();
    let stream = device.stream().unwrap();
    drop(stream.zeros(U8, 500).unwrap());
    assert_eq!(stream.zeros(U8, 1000).unwrap().len(), 1000);
}

#[test]
fn a_write_that_could_not_be_ordered_does_not_free_what_an_earlier_read_uses() {
    let (mock, device) = deferring_mock();
    let [reader, writer] = [(); 2].map(|()| device.stream().unwrap());
    let [mut shared, mut copy] = [5, 0].map(|value| device.upload(&[value]).unwrap());
    reader.copy(&mut copy, &shared).unwrap();
    mock.fail_next(CallKind::Wait, Fault::Failed("it gave up".into()));
    assert!(writer.zero(&mut shared).is_err());
    drop(writer);
    shared.write(&[9]).unwrap();
    assert_eq!(copy.to_vec::<i32>().unwrap(), [5]);
}

#[test]
fn a_blocked_enqueue_does_not_keep_other_threads_from_reading_its_source() {
    let (mock, device) = mock();
    let stream = device.stream().unwrap();
    let [shared, mut copy] = [5, 0].map(|value| device.upload(&[value]).unwrap());
    let (enter, entered) = channel();
    let (open, opened) = channel();
    let opened = Mutex::new(Some(opened));
    // The first copy blocks, as it does when the stream's queue is full.
    mock.on_call(move |call| {
        let Some(opened) = opened.lock().unwrap().take_if(|_| call.kind == CallKind::Copy) else {
            return Ok(());
        };
        enter.send(()).unwrap();
        opened.recv_timeout(PATIENCE).map_err(|_| Fault::Failed("the reader was blocked".into()))
    });
    thread::scope(|scope| {
        let blocked = scope.spawn(|| stream.copy(&mut copy, &shared));
        entered.recv().unwrap();
        assert_eq!(shared.to_vec::<i32>().unwrap(), [5]);
        _ = open.send(());
        blocked.join().unwrap().unwrap();
    });
}

#[test]
fn memory_that_a_failed_wait_leaves_in_doubt_is_not_pooled() {
    for is_dropped_first in [false, true] {
        let (mock, device) = mock();
        let stream = device.stream().unwrap();
        let mut buffer = Some(stream.zeros(U8, 1000).unwrap());
        buffer.take_if(|_| is_dropped_first);
        mock.fail_next(CallKind::Synchronize, Fault::Failed("it gave up".into()));
        assert!(stream.synchronize().is_err());
        drop(buffer);
        assert_eq!((device.memory_stats().pooled, mock.count(CallKind::Free)), (0, 1));
    }
}

#[test]
fn what_another_stream_makes_of_work_behind_a_failed_callback_fails_too() {
    let device = cpu();
    let [first, second, third] = [(); 3].map(|()| device.stream().unwrap());
    let [mut y, mut copy, mut last] = [(); 3].map(|()| device.zeros(I32, 1).unwrap());
    let gate = Gate::on(&first);
    first.call_host(|| panic!("a bug")).unwrap();
    first.zero(&mut y).unwrap();
    second.copy(&mut copy, &y).unwrap();
    third.copy(&mut last, &copy).unwrap();
    gate.open();
    assert!(last.to_vec::<i32>().unwrap_err().to_string().contains("a bug"));
}

#[test]
fn what_another_stream_makes_of_a_skipped_host_op_fails_too() {
    let (mock, device) = deferring_mock();
    let [first, second] = [(); 2].map(|()| device.stream().unwrap());
    let [mut y, mut copy] = [(); 2].map(|()| device.zeros(I32, 1).unwrap());
    let operands = Descriptor::new("seven").write("y", Layout::dense(I32, [1]));
    let seven = device.host_op(&operands, |operands| operands.write("y").map(|y| y[0] = 7));
    first.launch_host_op(&seven.unwrap(), &[], &mut [("y", &mut y)]).unwrap();
    second.copy(&mut copy, &y).unwrap();
    mock.fail_next(CallKind::Record, Fault::Failed("it gave up".into()));
    assert!(first.record().is_err());
    assert!(copy.to_vec::<i32>().is_err());
}

#[test]
fn memory_in_doubt_is_not_pooled_after_another_stream_has_rewritten_it() {
    let (mock, device) = mock();
    let [failing, other] = [(); 2].map(|()| device.stream().unwrap());
    let mut buffer = failing.zeros(U8, 1000).unwrap();
    mock.fail_next(CallKind::Synchronize, Fault::Failed("it gave up".into()));
    assert!(failing.synchronize().is_err());
    other.zero(&mut buffer).unwrap();
    other.synchronize().unwrap();
    drop(buffer);
    assert_eq!(device.memory_stats().pooled, 0);
}

#[test]
fn at_the_memory_limit_a_stream_waits_for_work_that_comes_before_a_callback() {
    let device = cpu();
    device.set_memory_limit(16 << 20).unwrap();
    let stream = device.stream().unwrap();
    let mut dropped = stream.zeros(U8, 8 << 20).unwrap();
    (0..20).for_each(|_| stream.zero(&mut dropped).unwrap());
    drop(dropped);
    let gate = Gate::on(&stream);
    assert!(stream.zeros(U8, 16 << 20).is_ok());
    gate.open();
}

#[test]
fn nothing_is_freed_while_a_callback_is_pending_since_a_gpus_free_would_wait_for_it() {
    let (mock, device) = deferring_mock();
    let stream = device.stream().unwrap();
    let mut y = device.zeros(I32, 1).unwrap();
    let [used, unused] = [(); 2].map(|()| device.host_buffer::<i32>(1).unwrap());
    stream.copy_to_device(&mut y, &used).unwrap();
    drop(used);
    stream.call_host(|| {}).unwrap();
    drop(unused);
    assert_eq!(y.to_vec::<i32>().unwrap(), [0]);
    assert_eq!(mock.count(CallKind::Free), 0);
    stream.synchronize().unwrap();
    assert_eq!(mock.count(CallKind::Free), 2);
}

#[test]
fn a_host_that_always_has_a_callback_pending_still_frees() {
    let (mock, device) = deferring_mock();
    let stream = device.stream().unwrap();
    stream.call_host(|| {}).unwrap();
    (0..1000).for_each(|_| drop(device.host_buffer::<i32>(1).unwrap()));
    assert!(mock.count(CallKind::Free) > 700);
}

#[test]
fn what_overflows_the_pool_is_not_freed_while_a_callback_is_pending() {
    let (mock, device) = deferring_mock();
    device.set_memory_limit(64 << 10).unwrap();
    let stream = device.stream().unwrap();
    drop([(); 2].map(|()| stream.zeros(U8, 6 << 10).unwrap()));
    let event = stream.record().unwrap();
    stream.call_host(|| {}).unwrap();
    (0..300).for_each(|_| drop(stream.record().unwrap()));
    event.synchronize().unwrap();
    assert_eq!((device.memory_stats().pooled, mock.count(CallKind::Free)), (6 << 10, 0));
    stream.synchronize().unwrap();
    assert_eq!(mock.count(CallKind::Free), 1);
}

#[test]
fn at_a_gpus_memory_limit_a_stream_frees_nothing_while_a_callback_is_pending() {
    let (_mock, device) = deferring_mock();
    device.set_memory_limit(1000).unwrap();
    let stream = device.stream().unwrap();
    drop(stream.zeros(U8, 500).unwrap());
    stream.call_host(|| {}).unwrap();
    let refused = stream.zeros(U8, 1000).unwrap_err();
    assert!(matches!(refused, Error::OutOfMemory { .. }), "{refused}");
    stream.synchronize().unwrap();
    assert!(stream.zeros(U8, 1000).is_ok());
}
