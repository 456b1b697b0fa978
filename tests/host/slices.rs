//! Parts of buffers, copies of ranges, and buffers that are not filled.

use stream_executor::DType::{F32, I32};
use stream_executor::program::Role;
use stream_executor::{Descriptor, Error, Layout, ProgramBuilder, Tensors};
use stream_executor_mock::{CallKind, Fault};

use crate::support::{cpu, hold, mock, summing};

#[test]
fn a_slice_shares_its_buffers_memory_and_keeps_it_alive() {
    let device = cpu();
    let mut whole = device.upload(&[0, 1, 2, 3, 4, 5]).unwrap();
    let tail = whole.slice(2..).unwrap();
    whole.slice_mut(3..=4).unwrap().write(&[30, 40]).unwrap();
    device.stream().unwrap().zero(&mut whole.slice_mut(5..).unwrap()).unwrap();
    assert_eq!(whole.to_vec::<i32>().unwrap(), [0, 1, 2, 30, 40, 0]);
    drop(whole);
    assert_eq!(tail.slice(1..3).unwrap().to_vec::<i32>().unwrap(), [30, 40]);
    assert!(tail.slice(4..).unwrap().is_empty());
    assert_eq!(device.memory_stats().in_use, 24);
}

#[test]
fn ranges_are_copied_to_on_and_from_the_device() {
    let device = cpu();
    let stream = device.stream().unwrap();
    let mut host = device.host_buffer::<i32>(5).unwrap();
    host.as_mut_slice().unwrap().copy_from_slice(&[1, 2, 3, 4, 5]);
    let mut buffer = stream.zeros(I32, 6).unwrap();
    stream.copy_range_to_device(&mut buffer.slice_mut(1..3).unwrap(), &host, 3..).unwrap();
    stream.copy(&mut buffer.slice_mut(3..).unwrap(), &buffer.slice(..3).unwrap()).unwrap();
    stream.copy_range_to_host(&mut host, 1..3, &buffer.slice(4..).unwrap()).unwrap();
    assert_eq!(buffer.to_vec::<i32>().unwrap(), [0, 4, 5, 0, 4, 5]);
    assert_eq!(host.as_slice().unwrap(), [1, 4, 5, 4, 5]);
}

#[test]
fn plans_and_programs_run_on_slices() {
    let device = cpu();
    let stream = device.stream().unwrap();
    let mut whole = device.upload(&[1.0f32; 66]).unwrap();
    let double = Descriptor::new("map")
        .in_place("inputs.x", "out", Layout::dense(F32, [1]))
        .set("expr", "2 * x");
    let plan = device.kernels().unwrap().plan(&double.aligned_to(4)).unwrap();
    stream.launch(&plan, &[], &mut [("out", &mut whole.slice_mut(1..2).unwrap())]).unwrap();

    let mut copy = summing(2).initialize(&device, &Tensors::new()).unwrap();
    let x = whole.slice(..2).unwrap();
    let mut y = whole.slice_mut(64..).unwrap();
    copy.execute(&stream, &[("x", &x)], &mut [("y", &mut y)]).unwrap();
    assert_eq!(whole.to_vec::<f32>().unwrap()[63..], [1.0, 1.0, 2.0]);
}

#[test]
fn a_bad_range_an_overlap_and_a_write_to_a_read_only_slice_are_refused() {
    let device = cpu();
    let stream = device.stream().unwrap();
    let mut whole = device.zeros(F32, 4).unwrap();
    let other = device.zeros(F32, 2).unwrap();
    let mut host = device.host_buffer::<f32>(2).unwrap();
    let mut read_only = whole.slice(..2).unwrap();
    let mut middle = whole.slice_mut(1..3).unwrap();
    let mut program = summing(2).initialize(&device, &Tensors::new()).unwrap();
    let past_the_end = whole.len() + 1;
    for (outcome, reason) in [
        (whole.slice(..past_the_end).map(drop), "does not lie within"),
        (whole.slice(past_the_end..).map(drop), "does not lie within"),
        (whole.slice(..=usize::MAX).map(drop), "does not lie within"),
        (stream.copy_range_to_host(&mut host, 1..3, &other), "does not lie within"),
        (stream.copy_range_to_device(&mut middle, &host, 1..), "where 1 of f32 are needed"),
        (stream.copy(&mut middle, &read_only), "shares memory"),
        (read_only.write(&[1.0f32; 2]), "read-only"),
        (read_only.slice_mut(..).map(drop), "read-only"),
        (stream.zero(&mut read_only), "read-only"),
        (stream.copy(&mut read_only, &other), "read-only"),
        (stream.copy_to_device(&mut read_only, &host), "read-only"),
        (stream.record_use(&[], &mut [&mut read_only]), "read-only"),
        (program.execute(&stream, &[("x", &other)], &mut [("y", &mut read_only)]), "read-only"),
    ] {
        let error = outcome.unwrap_err();
        assert!(matches!(error, Error::InvalidArgument { .. }), "{error}");
        assert!(error.to_string().contains(reason), "{error}");
    }
    stream.synchronize().unwrap();
}

#[test]
fn writing_a_part_does_not_repair_a_failed_result() {
    let (mock, device) = mock();
    let [failing, other] = [(); 2].map(|()| device.stream().unwrap());
    let mut whole = device.zeros(I32, 2).unwrap();
    mock.fail_next(CallKind::Zero, Fault::Failed("a page fault".into()));
    assert!(failing.zero(&mut whole).is_err());
    let refused = other.zero(&mut whole.slice_mut(1..).unwrap());
    assert!(matches!(refused, Err(Error::StreamFailed { .. })));
    assert!(whole.to_vec::<i32>().is_err());
    other.zero(&mut whole.slice_mut(..).unwrap()).unwrap();
    assert_eq!(whole.to_vec::<i32>().unwrap(), [0, 0]);
}

#[test]
fn allocating_fills_nothing() {
    let (mock, device) = mock();
    let buffers = [device.allocate(I32, 3), device.stream().unwrap().allocate(I32, 3)];
    assert_eq!(buffers.map(|buffer| buffer.unwrap().len()), [3, 3]);
    assert_eq!(mock.count(CallKind::Zero) + mock.count(CallKind::Copy), 0);
}

#[test]
fn reading_an_unfilled_buffer_does_not_race_with_the_work_of_its_last_owner() {
    let device = cpu();
    let [stream, reader] = [(); 2].map(|()| device.stream().unwrap());
    let [source, mut dropped, mut seen] = [7, 0, 0].map(|value| device.upload(&[value]).unwrap());
    let held = hold(&stream);
    stream.copy(&mut dropped, &source).unwrap();
    drop(dropped);
    reader.copy(&mut seen, &stream.allocate(I32, 1).unwrap()).unwrap();
    assert!(!reader.record().unwrap().is_done().unwrap());
    drop(held);
    assert_eq!(seen.to_vec::<i32>().unwrap(), [7]);
}

#[test]
fn a_staged_execution_takes_buffers_that_are_misaligned_or_overlap() {
    let device = cpu();
    let stream = device.stream().unwrap();
    let p = ProgramBuilder::new();
    let total = p.buffer("total", Role::InOut, F32, [2]);
    p.output("y", p.input("x", F32, [2]) * 10.0 + total);
    total.assign(total + 1.0);
    let mut executable = p.build().unwrap().initialize(&device, &Tensors::new()).unwrap();

    // The first element of `x`, `y`, a second `y`, and the old and the new `total`. Multiples of 64 are aligned.
    let placements = [
        [0, 64, 128, 192, 192],
        [1, 65, 3, 7, 7],
        [0, 0, 64, 129, 192],
        [1, 0, 64, 192, 193],
        [192, 64, 5, 64, 192],
    ];
    for placement @ [x, y, twin, old, new] in placements {
        let mut values: Vec<_> = (0..256).map(|i| i as f32).collect();
        let mut whole = device.upload(&values).unwrap();
        let [read_x, read_old] = [x, old].map(|at| whole.slice(at..at + 2).unwrap());
        let [mut a, mut b, mut c] = [y, twin, new].map(|at| whole.slice_mut(at..at + 2).unwrap());
        let outputs = &mut [("y", &mut a), ("y", &mut b), ("total", &mut c)];
        executable
            .execute_staged(&stream, &[("x", &read_x), ("total", &read_old)], outputs)
            .unwrap();
        for i in 0..2 {
            values[y + i] = (10 * (x + i) + old + i) as f32;
            values[twin + i] = values[y + i];
            values[new + i] = (old + i + 1) as f32;
        }
        assert_eq!(whole.to_vec::<f32>().unwrap(), values, "{placement:?}");
    }

    // A misaligned `total` that is only among the outputs gives its own old contents.
    let x = device.upload(&[1.0_f32, 2.0]).unwrap();
    let mut y = device.zeros(F32, 2).unwrap();
    let mut whole = device.upload(&[0.0_f32, 500.0, 600.0]).unwrap();
    let outputs = &mut [("y", &mut y), ("total", &mut whole.slice_mut(1..).unwrap())];
    executable.execute_staged(&stream, &[("x", &x)], outputs).unwrap();
    assert_eq!(y.to_vec::<f32>().unwrap(), [510.0, 620.0]);
    assert_eq!(whole.to_vec::<f32>().unwrap(), [0.0, 501.0, 601.0]);
}

#[test]
fn bytes_are_read_and_written_only_whole() {
    let mut buffer = cpu().zeros(I32, 1).unwrap();
    buffer.write_bytes(&7_i32.to_ne_bytes()).unwrap();
    assert_eq!(buffer.write_bytes(&[1; 3]).unwrap_err().code(), "invalid-argument");
    assert_eq!(buffer.read_bytes(&mut [0; 5]).unwrap_err().code(), "invalid-argument");
    let mut bytes = [0; 4];
    buffer.read_bytes(&mut bytes).unwrap();
    assert_eq!(i32::from_ne_bytes(bytes), 7);
}
