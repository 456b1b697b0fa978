//! The pool, the limit and their statistics.

use std::sync::mpsc::channel;
use std::thread;
use std::time::Duration;

use stream_executor::DType::{F32, U8};
use stream_executor::Error;
use stream_executor_mock::{CallKind, Fault};

use crate::support::{cpu, hold, mock};

#[test]
fn a_dropped_buffer_serves_the_next_of_about_its_size() {
    let (mock, device) = mock();
    drop(device.upload(&[7u8; 1000]).unwrap());
    assert_eq!((device.memory_stats().in_use, device.memory_stats().pooled), (0, 1000));

    let [_small, _large] = [100, 1001].map(|len| device.zeros(U8, len).unwrap());
    let alike = device.zeros(U8, 900).unwrap();
    let mut values = [1u8; 900];
    assert!(alike.read_into(&mut values[1..]).is_err());
    alike.read_into(&mut values).unwrap();
    assert_eq!(values, [0; 900]);
    let stats = device.memory_stats();
    assert_eq!((stats.allocations, stats.reuses, mock.count(CallKind::Allocate)), (3, 1, 3));
    assert_eq!((stats.in_use, stats.peak, stats.pooled), (2101, 2101, 0));

    drop(alike);
    assert_eq!(mock.count(CallKind::Free), 0);
    device.trim_memory().unwrap();
    assert_eq!((mock.count(CallKind::Free), device.memory_stats().pooled), (1, 0));
}

#[test]
fn memory_that_queued_work_uses_is_not_reused() {
    let device = cpu();
    let (stream, mut first) = (device.stream().unwrap(), device.zeros(F32, 64).unwrap());
    let held = hold(&stream);
    stream.zero(&mut first).unwrap();
    drop(first);
    let second = device.upload(&[1.0f32; 64]).unwrap();
    drop(held);
    stream.synchronize().unwrap();
    assert_eq!(second.to_vec::<f32>().unwrap(), [1.0; 64]);
    assert_eq!((device.memory_stats().reuses, device.memory_stats().pooled), (0, 256));
}

#[test]
fn a_device_that_a_callback_drops_is_closed_on_another_thread() {
    let (mock, other) = mock();
    let (buffer, (freed, freed_on)) = (other.zeros(U8, 8).unwrap(), channel());
    mock.on_call(move |call| {
        _ = (call.kind == CallKind::Free).then(|| freed.send(thread::current().id()));
        Ok(())
    });
    let (stream, (called, called_on)) = (cpu().stream().unwrap(), channel());
    let callback = move || {
        drop((buffer, other));
        called.send(thread::current().id()).unwrap();
    };
    stream.call_host(callback).unwrap();
    assert_ne!(called_on.recv().unwrap(), freed_on.recv_timeout(Duration::from_secs(60)).unwrap());
}

#[test]
fn the_limit_refuses_with_the_sizes_and_leaves_the_device_usable() {
    let (_mock, device) = mock();
    device.set_memory_limit(8000).unwrap();
    let first = device.zeros(U8, 5000).unwrap();
    let error = device.zeros(U8, 3001).unwrap_err();
    assert!(matches!(error, Error::OutOfMemory { in_use: 5000, limit: 8000, .. }), "{error:?}");
    assert!(error.to_string().contains("3001 bytes"), "{error}");

    // What the pool holds makes room.
    drop(device.zeros(U8, 1000).unwrap());
    assert_eq!(device.memory_stats().pooled, 1000);
    let _second = device.zeros(U8, 3000).unwrap();
    drop(first);
    assert_eq!((device.memory_stats().in_use, device.memory_stats().pooled), (3000, 0));
}

#[test]
fn the_pool_is_given_back_when_the_platform_runs_out() {
    let (mock, device) = mock();
    drop(device.zeros(U8, 1000).unwrap());
    mock.fail_next(CallKind::Allocate, Fault::OutOfMemory("it is full".into()));
    let _buffer = device.zeros(U8, 5000).unwrap();
    assert_eq!((device.memory_stats().in_use, device.memory_stats().pooled), (5000, 0));

    mock.fail_next(CallKind::Allocate, Fault::OutOfMemory("it is full".into()));
    assert_eq!(device.zeros(U8, 10).unwrap_err().code(), "out-of-memory");
    assert_eq!(device.memory_stats().in_use, 5000);
}
