//! The arrays of one run, to a device and back.

use stream_executor::DType::{F32, I64, U8};
use stream_executor::{ALIGNMENT, Stream};
use stream_executor_mock::{CallKind, Fault};

use crate::support::{cpu, deferring_mock, on_threads};

fn round_trip(stream: &Stream, arrays: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let typed: Vec<_> = arrays.iter().map(|bytes| (U8, &**bytes)).collect();
    let buffers = stream.upload_all(&typed).unwrap();
    assert!(buffers.iter().all(|buffer| buffer.as_ptr().addr().is_multiple_of(ALIGNMENT)));
    let mut results: Vec<_> = arrays.iter().map(|bytes| vec![0; bytes.len()]).collect();
    let mut pairs: Vec<_> = buffers.iter().zip(results.iter_mut().map(|it| &mut **it)).collect();
    stream.download_all(&mut pairs).unwrap();
    results
}

fn arrays_of(lengths: &[usize], seed: usize) -> Vec<Vec<u8>> {
    let array = |&length| (0..length).map(|at| ((at + length + seed) % 251) as u8).collect();
    lengths.iter().map(array).collect()
}

#[test]
fn arrays_of_any_size_come_back() {
    for device in [cpu(), deferring_mock().1] {
        let stream = device.stream().unwrap();
        for lengths in [&[][..], &[0], &[3, 0, 257, 0], &[100_000, 1], &[5 << 20, 7], &[9]] {
            let arrays = arrays_of(lengths, 0);
            assert!(round_trip(&stream, &arrays) == arrays, "{lengths:?}");
        }
    }
}

#[test]
fn small_arrays_take_one_copy_to_the_device_and_one_wait() {
    let (mock, device) = deferring_mock();
    let stream = device.stream().unwrap();
    let arrays = arrays_of(&[8, 300, 40], 0);
    round_trip(&stream, &arrays);
    mock.take_calls();

    round_trip(&stream, &arrays);
    assert_eq!(mock.count(CallKind::Copy), 1 + arrays.len());
    assert_eq!(mock.count(CallKind::Synchronize), 1);
    assert_eq!(mock.count(CallKind::Allocate), 0);
}

#[test]
fn an_upload_does_not_spoil_one_that_is_still_queued() {
    let (_mock, device) = deferring_mock();
    let stream = device.stream().unwrap();
    let first = stream.upload_all(&[(I64, &7_i64.to_ne_bytes())]).unwrap();
    let second = stream.upload_all(&[(F32, &2.5_f32.to_ne_bytes())]).unwrap();
    assert_eq!(first[0].to_vec::<i64>().unwrap(), [7]);
    assert_eq!(second[0].to_vec::<f32>().unwrap(), [2.5]);
}

#[test]
fn threads_that_share_a_stream_each_get_their_own_arrays() {
    let (_mock, device) = deferring_mock();
    let stream = device.stream().unwrap();
    on_threads(0..8, |thread| {
        for round in 0..50 {
            let arrays = arrays_of(&[500, 12], thread * 50 + round);
            assert!(round_trip(&stream, &arrays) == arrays);
        }
    });
}

#[test]
fn wrong_sizes_and_failed_copies_are_errors() {
    let (mock, device) = deferring_mock();
    let stream = device.stream().unwrap();
    assert_eq!(stream.upload_all(&[(F32, &[0; 6])]).unwrap_err().code(), "invalid-argument");
    let buffer = device.upload(&[1.0_f32]).unwrap();
    let short = stream.download_all(&mut [(&buffer, &mut [0; 3])]);
    assert_eq!(short.unwrap_err().code(), "invalid-argument");

    mock.fail_next(CallKind::Copy, Fault::Failed("no link".to_owned()));
    let mut bytes = [9; 4];
    assert!(stream.download_all(&mut [(&buffer, &mut bytes)]).is_err());
    assert_eq!(bytes, [9; 4]);
}
