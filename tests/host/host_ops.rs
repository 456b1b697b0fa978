//! Closures that get their operands as slices, launched eagerly and in programs.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use stream_executor::DType::{F32, I32};
use stream_executor::{Access, Descriptor, Error, HostOperands, Layout, Result, Tensors};
use stream_executor_mock::CallKind;

use crate::host_op_cases;
use crate::support::{allocations, cpu, deferring_mock, hold, mock};

fn one_to_one() -> Descriptor {
    Descriptor::new("mine").read("x", Layout::dense(I32, [2])).write("y", Layout::dense(I32, [2]))
}

#[test]
fn a_host_op_runs_in_stream_order() {
    for device in [cpu(), mock().1, deferring_mock().1] {
        host_op_cases::assert_runs_in_stream_order(&device);
    }
}

#[test]
fn a_host_op_that_fails_or_panics_fails_its_stream() {
    for device in [cpu(), mock().1, deferring_mock().1] {
        host_op_cases::assert_fails_its_stream(&device);
    }
}

#[test]
fn a_host_op_runs_between_the_steps_of_a_program() {
    host_op_cases::assert_runs_in_a_program(&cpu());
}

#[test]
fn a_launch_takes_no_memory_from_the_platform() {
    let (mock, device) = mock();
    let stream = device.stream().unwrap();
    let op = device.host_op(&one_to_one(), |_| Ok(())).unwrap();
    let [x, mut y] = [(); 2].map(|()| device.zeros(I32, 2).unwrap());
    mock.take_calls();
    for _ in 0..50 {
        stream.launch_host_op(&op, &[("x", &x)], &mut [("y", &mut y)]).unwrap();
    }
    let created = [CallKind::Allocate, CallKind::CreateEvent].map(|kind| mock.count(kind));
    assert_eq!(created, [0, 0]);
    assert_eq!(mock.count(CallKind::Synchronize), 0);
}

#[test]
fn a_program_with_a_host_op_allocates_nothing_once_it_has_been_this_far_ahead() {
    let device = cpu();
    let stream = device.stream().unwrap();
    let mut executable = host_op_cases::sorting().initialize(&device, &Tensors::new()).unwrap();
    let [x, mut y] = [(); 2].map(|()| device.zeros(F32, 4).unwrap());
    let mut run_ahead = || {
        let held = hold(&stream);
        let count = allocations(|| {
            for _ in 0..20 {
                executable.execute(&stream, &[("x", &x)], &mut [("y", &mut y)]).unwrap();
            }
        });
        drop(held);
        stream.synchronize().unwrap();
        count
    };
    run_ahead();
    assert_eq!(run_ahead(), 0);
}

#[test]
fn a_written_operand_starts_as_zeros_unless_it_is_in_place_or_updated() {
    let device = cpu();
    let stream = device.stream().unwrap();
    let pair = || Layout::dense(I32, [2]);
    let operands = Descriptor::new("mine")
        .write("fresh", pair().at(1))
        .in_place("old", "in_place", pair())
        .with("updated", Access::Update, pair())
        .write("empty", Layout::dense(I32, [0, 3]));
    let op = device.host_op(&operands, |operands| {
        assert_eq!(operands.shape("empty")?, [0, 3]);
        assert!(operands.write::<i32>("empty")?.is_empty());
        for name in ["fresh", "in_place", "updated"] {
            operands.write::<i32>(name)?[0] += 1;
        }
        Ok(())
    });
    let op = op.unwrap();
    let mut buffers = [(); 4].map(|()| device.upload(&[5, 5, 5]).unwrap());
    let names = ["fresh", "in_place", "updated", "empty"];
    let mut writes: Vec<_> = names.into_iter().zip(&mut buffers).collect();
    for _ in 0..2 {
        stream.launch_host_op(&op, &[], &mut writes).unwrap();
    }
    let found = buffers.map(|buffer| buffer.to_vec::<i32>().unwrap());
    assert_eq!(found, [[5, 1, 0], [7, 5, 5], [7, 5, 5], [5, 5, 5]]);
}

#[test]
fn an_operand_is_lent_only_as_it_was_declared_and_only_once() {
    let device = cpu();
    let mistakes: [fn(&mut HostOperands<'_>) -> Result<()>; 5] = [
        |operands| operands.read::<f32>("x").map(drop),
        |operands| operands.read::<i32>("y").map(drop),
        |operands| operands.read::<i32>("z").map(drop),
        |operands| operands.write::<i32>("x").map(drop),
        |operands| operands.write::<i32>("y").and(operands.write::<i32>("y")).map(drop),
    ];
    for mistake in mistakes {
        let stream = device.stream().unwrap();
        let op = device.host_op(&one_to_one(), mistake).unwrap();
        let [x, mut y] = [(); 2].map(|()| device.zeros(I32, 2).unwrap());
        stream.launch_host_op(&op, &[("x", &x)], &mut [("y", &mut y)]).unwrap();
        let failure = host_op_cases::cause(stream.synchronize().unwrap_err());
        assert!(
            matches!(&failure, Error::HostOpFailed { cause, .. } if cause.code() == "invalid-argument"),
            "{failure}"
        );
    }
}

#[test]
fn wrong_descriptors_and_buffers_are_refused() {
    let device = cpu();
    let changes: [fn(&mut Descriptor); 5] = [
        |descriptor| descriptor.operands[0].layout.strides = vec![2],
        |descriptor| descriptor.operands[0].layout.strides.clear(),
        |descriptor| descriptor.operands[0].name = "y".into(),
        |descriptor| descriptor.operands[0].same_as = Some(9),
        |descriptor| descriptor.operands[1].same_as = Some(1),
    ];
    for change in changes {
        let mut descriptor = one_to_one();
        change(&mut descriptor);
        let refused = device.host_op(&descriptor, |_| Ok(()));
        assert!(matches!(refused, Err(Error::InvalidDescriptor { .. })), "{refused:?}");
    }

    let stream = device.stream().unwrap();
    let op = device.host_op(&one_to_one(), |_| Ok(())).unwrap();
    let [good, mut y] = [(); 2].map(|()| device.zeros(I32, 2).unwrap());
    for reads in [
        &[][..],
        &[("x", &device.zeros(I32, 1).unwrap())],
        &[("x", &device.zeros(F32, 2).unwrap())],
        &[("x", &cpu().zeros(I32, 2).unwrap())],
        &[("x", &y.slice(..).unwrap())],
        &[("x", &good), ("x", &good)],
        &[("x", &good), ("z", &good)],
    ] {
        let refused = stream.launch_host_op(&op, reads, &mut [("y", &mut y)]);
        assert!(matches!(refused, Err(Error::InvalidArgument { .. })), "{refused:?}");
    }
    stream.synchronize().unwrap();
}

#[test]
fn a_host_op_behind_one_that_failed_is_skipped() {
    let device = deferring_mock().1;
    let stream = device.stream().unwrap();
    let calls = Arc::new(AtomicUsize::new(0));
    let counted = calls.clone();
    let fail = move |_: &mut HostOperands<'_>| {
        counted.fetch_add(1, SeqCst);
        Err(Error::host("no"))
    };
    let op = device.host_op(&Descriptor::new("mine"), fail).unwrap();
    for _ in 0..3 {
        stream.launch_host_op(&op, &[], &mut []).unwrap();
    }
    assert!(stream.synchronize().is_err());
    assert_eq!(calls.load(SeqCst), 1);
}
