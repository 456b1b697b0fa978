//! Host ops, waits and lost devices on a GPU's own streams.

use std::sync::mpsc::channel;
use std::time::Duration;

use stream_executor::Device;

use crate::host_op_cases;
use crate::support::{double, open};

fn assert_runs_host_ops(device: &Device) {
    host_op_cases::assert_runs_in_stream_order(device);
    host_op_cases::assert_fails_its_stream(device);
    host_op_cases::assert_runs_in_a_program(device);
}

fn assert_a_wait_leaves_out_a_later_callback(device: &Device) {
    let stream = device.stream().unwrap();
    let mut y = device.upload(&[7, 7, 7]).unwrap();
    let (open, opened) = channel();
    let (report, reported) = channel();
    // Freeing pinned memory waits for the whole GPU, so it has to be put off.
    let mut pinned = device.host_buffer::<i32>(3).unwrap();
    stream.copy_to_host(&mut pinned, &y).unwrap();
    drop(pinned);
    let event = stream.record().unwrap();
    stream.zero(&mut y.slice_mut(1..2).unwrap()).unwrap();
    let block = move || _ = report.send(opened.recv_timeout(Duration::from_secs(20)));
    stream.call_host(block).unwrap();
    let _later: Vec<_> = (0..20).map(|_| stream.record().unwrap()).collect();
    event.synchronize().unwrap();
    assert_eq!(y.to_vec::<i32>().unwrap(), [7, 0, 7]);
    _ = open.send(());
    stream.synchronize().unwrap();
    assert_eq!(reported.recv(), Ok(Ok(())));
}

#[test]
fn host_ops_run() {
    double("gfx90a").run(|| assert_runs_host_ops(&open("rocm").unwrap()));
}

#[test]
fn a_wait_leaves_out_a_later_callback() {
    double("gfx90a").run(|| assert_a_wait_leaves_out_a_later_callback(&open("rocm").unwrap()));
}

#[test]
#[ignore = "needs a GPU"]
fn this_machines_gpu_runs_host_ops_and_waits_only_for_earlier_work() {
    let device = open("auto").unwrap();
    assert_runs_host_ops(&device);
    assert_a_wait_leaves_out_a_later_callback(&device);
}

/// Whether the failure of a call with this status says that the device is lost.
fn assert_status_loses_device(status: i32, is_lost: bool) {
    double("gfx90a").env("ROCM_STANDIN_FAIL", &format!("hipLaunchHostFunc:1:{status}")).run(|| {
        let stream = open("rocm").unwrap().stream().unwrap();
        assert_eq!(stream.call_host(|| {}).unwrap_err().is_device_lost(), is_lost);
        assert_eq!(stream.synchronize().unwrap_err().is_device_lost(), is_lost);
    });
}

#[test]
fn an_illegal_address_loses_the_device() {
    assert_status_loses_device(700, true);
}

#[test]
fn an_invalid_value_does_not_lose_the_device() {
    assert_status_loses_device(1, false);
}
