use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};
use std::thread;

use stream_executor::DType::{F32, I32, U8};
use stream_executor::{Descriptor, Error, Layout, Registry, Replicas, Tensors};
use stream_executor_mock::{CallKind, Fault};

use crate::support::{cpu, hold, mock, mocks, summing};

#[test]
fn a_buffer_that_is_dropped_with_work_queued_is_freed_after_that_work() {
    let device = cpu();
    let (stream, from, mut to) = (
        device.stream().unwrap(),
        device.upload(&[7u8; 1000]).unwrap(),
        device.zeros(U8, 1000).unwrap(),
    );
    let release = hold(&stream);
    stream.copy(&mut to, &from).unwrap();
    drop(from);
    assert_eq!(device.memory_stats().in_use, 2000);
    drop(release);
    stream.synchronize().unwrap();
    assert_eq!((device.memory_stats().in_use, to.to_vec::<u8>().unwrap()), (1000, vec![7; 1000]));
}

#[test]
fn another_stream_waits_for_a_write_and_for_a_read_but_the_host_does_not() {
    let device = cpu();
    let (first, second) = (device.stream().unwrap(), device.stream().unwrap());
    let [mut source, mut middle, mut end] = [5, 0, 0].map(|value| device.upload(&[value]).unwrap());
    let release = hold(&first);
    first.copy(&mut middle, &source).unwrap();
    second.zero(&mut source).unwrap();
    second.copy(&mut end, &middle).unwrap();
    let done = second.record().unwrap();
    assert!(!done.is_done().unwrap());
    drop(release);
    done.synchronize().unwrap();
    assert_eq!([source, end].map(|buffer| buffer.to_vec::<i32>().unwrap()), [[0], [5]]);
}

#[test]
fn two_streams_may_read_one_buffer_at_once() {
    let device = cpu();
    let (first, second) = (device.stream().unwrap(), device.stream().unwrap());
    let [shared, mut a, mut b] = [5, 0, 0].map(|value| device.upload(&[value]).unwrap());
    let _release = hold(&first);
    first.copy(&mut a, &shared).unwrap();
    second.copy(&mut b, &shared).unwrap();
    assert_eq!(b.to_vec::<i32>().unwrap(), [5]);
}

#[test]
fn an_event_orders_two_streams() {
    let device = cpu();
    let (first, second, order) =
        (device.stream().unwrap(), device.stream().unwrap(), Arc::new(Mutex::new(Vec::new())));
    let note = |name| {
        let order = order.clone();
        move || order.lock().unwrap().push(name)
    };
    let release = hold(&first);
    first.call_host(note("first")).unwrap();
    second.wait(&first.record().unwrap()).unwrap();
    second.call_host(note("second")).unwrap();
    drop(release);
    second.synchronize().unwrap();
    assert_eq!(*order.lock().unwrap(), ["first", "second"]);
}

#[test]
fn pinned_memory_is_lent_only_when_its_copies_are_done() {
    let device = cpu();
    let (stream, mut buffer) = (device.stream().unwrap(), device.zeros(I32, 2).unwrap());
    let [mut up, mut down] = [(); 2].map(|()| device.host_buffer::<i32>(2).unwrap());
    up.as_mut_slice().unwrap().copy_from_slice(&[1, 2]);
    let release = hold(&stream);
    stream.copy_to_device(&mut buffer, &up).unwrap();
    stream.copy_to_host(&mut down, &buffer).unwrap();
    thread::spawn(move || drop(release));
    up.as_mut_slice().unwrap().fill(9);
    assert_eq!(down.as_slice().unwrap(), [1, 2]);
}

#[test]
fn a_failed_stream_stays_failed_and_so_do_its_results() {
    let (mock, device) = mock();
    let (stream, other) = (device.stream().unwrap(), device.stream().unwrap());
    let [mut earlier, mut later, mut copy] = [(); 3].map(|()| device.zeros(F32, 1).unwrap());
    stream.zero(&mut earlier).unwrap();
    stream.synchronize().unwrap();

    mock.fail_next(CallKind::Zero, Fault::Failed("a page fault".into()));
    assert!(matches!(stream.zero(&mut later), Err(Error::DeviceFailure { .. })));
    for error in [
        stream.synchronize(),
        stream.zero(&mut copy),
        other.copy(&mut copy, &later),
        later.to_vec::<f32>().map(drop),
    ] {
        assert!(
            matches!(error, Err(Error::StreamFailed { cause, .. }) if cause.to_string().contains("page fault"))
        );
    }
    other.copy(&mut copy, &earlier).unwrap();
    later.write(&[3.0f32]).unwrap();
    assert_eq!(later.to_vec::<f32>().unwrap(), [3.0]);
}

#[test]
fn a_callback_that_uses_a_device_or_panics_gets_an_error_and_no_hang() {
    let device = cpu();
    let (stream, (report, reported)) = (Arc::new(device.stream().unwrap()), channel());
    let (own, buffer, spare) =
        (stream.clone(), device.zeros(F32, 1).unwrap(), device.stream().unwrap());
    let misbehave = move || {
        report
            .send([
                own.synchronize(),
                buffer.to_vec::<f32>().map(drop),
                own.device().zeros(F32, 1).map(drop),
            ])
            .unwrap();
        drop(spare);
        panic!("a bug");
    };
    stream.call_host(misbehave).unwrap();
    assert!(
        reported
            .recv()
            .unwrap()
            .iter()
            .all(|outcome| matches!(outcome, Err(Error::InHostCallback)))
    );
    assert!(stream.synchronize().unwrap_err().to_string().contains("a bug"));
    assert_eq!(device.memory_stats().in_use, 0);
}

#[test]
fn running_out_of_memory_leaves_the_device_usable() {
    let (mock, device) = mock();
    let kept = device.zeros(U8, 100).unwrap();
    for len in [1 << 30, usize::MAX] {
        assert!(matches!(device.zeros(F32, len), Err(Error::OutOfMemory { in_use: 100, .. })));
    }
    mock.fail_next(CallKind::Allocate, Fault::OutOfMemory("another process has it".into()));
    assert!(matches!(device.zeros(U8, 1), Err(Error::OutOfMemory { .. })));
    assert_eq!((device.zeros(U8, 1).unwrap().len(), kept.len()), (1, 100));
}

#[test]
fn what_belongs_to_another_device_or_has_another_size_is_refused() {
    let registry = Registry::discover().unwrap();
    let [ours, theirs] = ["cpu:0", "cpu:1"].map(|name| registry.open(name).unwrap());
    let (stream, mut buffer) = (ours.stream().unwrap(), ours.zeros(F32, 4).unwrap());
    for outcome in [
        stream.copy(&mut theirs.zeros(F32, 4).unwrap(), &buffer),
        stream.copy(&mut buffer, &cpu().zeros(F32, 4).unwrap()),
        stream.copy(&mut buffer, &ours.zeros(F32, 5).unwrap()),
        stream.copy(&mut buffer, &ours.zeros(I32, 4).unwrap()),
        stream.wait(&theirs.stream().unwrap().record().unwrap()),
        buffer.write(&[1.0f32]),
        buffer.to_vec::<i32>().map(drop),
    ] {
        assert!(matches!(outcome, Err(Error::InvalidArgument { .. })), "{outcome:?}");
    }
    stream.synchronize().unwrap();
}

#[test]
fn threads_that_share_a_plan_and_a_buffer_lose_no_update() {
    let device = cpu();
    let add = Descriptor::new("map")
        .in_place("inputs.x", "out", Layout::dense(I32, [3000]))
        .set("expr", "x + 1");
    let (plan, total) = (
        device.kernels().unwrap().plan(&add).unwrap(),
        Mutex::new(device.zeros(I32, 3000).unwrap()),
    );
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let stream = device.stream().unwrap();
                // More than a queue holds.
                for _ in 0..3000 {
                    stream.launch(&plan, &[], &mut [("out", &mut total.lock().unwrap())]).unwrap();
                }
            });
        }
    });
    assert_eq!(total.lock().unwrap().to_vec::<i32>().unwrap(), [12_000; 3000]);
}

#[test]
fn waiting_through_an_event_or_a_read_also_frees_what_was_dropped() {
    let (mock, device) = mock();
    let (stream, mut buffer) = (device.stream().unwrap(), device.zeros(F32, 1).unwrap());
    let live = mock.live_objects();
    for _ in 0..10 {
        drop(stream.record().unwrap());
        stream.zero(&mut buffer).unwrap();
        buffer.to_vec::<f32>().unwrap();
    }
    assert_eq!(mock.live_objects(), live);
}

#[test]
fn a_callback_that_a_failed_stream_skips_is_dropped() {
    let (mock, device) = mock();
    let (stream, (report, reported)) = (device.stream().unwrap(), channel());
    mock.fail_next(CallKind::CallHost, Fault::Failed("a page fault".into()));
    assert!(
        stream.call_host(move || report.send(()).unwrap()).is_err()
            && stream.synchronize().is_err()
    );
    assert_eq!(reported.try_recv(), Err(std::sync::mpsc::TryRecvError::Disconnected));
}

#[test]
fn a_device_closes_when_a_callback_drops_its_last_stream() {
    let (mock, device) = mock();
    let (last, other) = (device.stream().unwrap(), cpu().stream().unwrap());
    drop(device);
    other.call_host(move || drop(last)).unwrap();
    other.synchronize().unwrap();
    // Another thread ends it. The bound is only there so that a leak does not hang the test.
    let is_closed = |_| {
        thread::sleep(std::time::Duration::from_millis(1));
        mock.live_objects() == 0
    };
    assert!((0..60_000).any(is_closed));
}

#[test]
fn a_lost_device_is_told_from_a_failed_call() {
    let (mock, device) = mock();
    let [first, second] = [(); 2].map(|()| device.stream().unwrap());
    let mut buffer = device.zeros(F32, 1).unwrap();
    mock.fail_next(CallKind::Zero, Fault::Failed("a bad argument".into()));
    assert!(!first.zero(&mut buffer).unwrap_err().is_device_lost());
    assert!(!first.synchronize().unwrap_err().is_device_lost());

    mock.lose_devices();
    let direct = second.zero(&mut buffer).unwrap_err();
    assert!(matches!(direct, Error::DeviceFailure { .. }) && direct.is_device_lost());
    let later = second.zero(&mut buffer).unwrap_err();
    assert!(matches!(later, Error::StreamFailed { .. }) && later.is_device_lost());
}

#[test]
fn a_replica_tells_of_its_lost_device() {
    let (mock, devices) = mocks(2);
    mock.fail_next(CallKind::Plan, Fault::DeviceLost("it fell off the bus".into()));
    let error =
        summing(1).initialize_replicas(&Replicas::new(devices), &Tensors::new()).unwrap_err();
    assert!(matches!(error, Error::ReplicaFailed { .. }) && error.is_device_lost(), "{error}");
}
