//! Life in another framework's process: its streams, its `fork` and its exit.

use std::sync::Arc;
use std::{env, process};

use stream_executor::DType::F32;
use stream_executor::{Device, Error, Registry, Tensors};

use crate::programs::Sketch;
use crate::support::{double, open};

fn assert_works_on_a_foreign_stream(device: &Device) {
    let theirs = Arc::new(device.stream().unwrap());
    for handle in [theirs.as_raw().unwrap(), std::ptr::null_mut()] {
        let program = Sketch::program(|s| {
            let x = s.0.input("x", F32, [2, 2]);
            s.0.output("y", (0..6).fold(x, |y, _| y.matmul(x).emit()));
        });
        let mut executable = program.initialize(device, &Tensors::new()).unwrap();
        let (x, mut y) =
            (device.upload(&[1f32, 1., 0., 1.]).unwrap(), device.zeros(F32, 4).unwrap());
        // SAFETY: `theirs` keeps it.
        let adopted = unsafe { device.adopt_stream(handle, theirs.clone()) }.unwrap();
        assert_eq!(adopted.as_raw().unwrap(), handle);
        executable.execute(&adopted, &[("x", &x)], &mut [("y", &mut y)]).unwrap();
        assert_eq!(y.to_vec::<f32>().unwrap(), [1., 7., 0., 1.]);
    }
    // SAFETY: it is the handle of each thread's own default stream.
    let per_thread = unsafe { device.adopt_stream(std::ptr::without_provenance_mut(2), ()) };
    assert_eq!(per_thread.unwrap_err().code(), "unsupported");
    // It was given back, and not destroyed.
    assert_eq!(Arc::strong_count(&theirs), 1);
    theirs.zero(&mut device.zeros(F32, 4).unwrap()).unwrap();
    theirs.synchronize().unwrap();
}

fn assert_fails_after_fork(device: &Device) {
    let (stream, mut buffer) = (device.stream().unwrap(), device.upload(&[1f32; 4]).unwrap());
    let event = stream.record().unwrap();
    // SAFETY: the child only uses the executor, which is what is tested, and ends without unwinding.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let outcomes = [
            stream.zero(&mut buffer),
            stream.synchronize(),
            event.is_done().map(drop),
            buffer.to_vec::<f32>().map(drop),
            device.zeros(F32, 4).map(drop),
            device.blas().map(drop),
            Registry::discover().and_then(|registry| registry.open("auto")).map(drop),
        ];
        drop((event, buffer, stream));
        let wrong = outcomes.iter().position(|outcome| !matches!(outcome, Err(Error::Forked)));
        // SAFETY: it has no preconditions.
        unsafe { libc::_exit(wrong.map_or(0, |index| 1 + index as i32)) };
    }
    let mut status = 0;
    // SAFETY: `status` is an `int`.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    assert_eq!(buffer.to_vec::<f32>().unwrap(), [1.; 4]);
}

/// Runs the current test again, which then exits in the middle of a long queue.
fn assert_exits_with_work_in_flight(name: &str) {
    const IS_CHILD: &str = "STREAM_EXECUTOR_TEST_EXITS";
    if env::var_os(IS_CHILD).is_none() {
        let test = std::thread::current().name().unwrap().to_owned();
        let mut child = process::Command::new(env::current_exe().unwrap());
        // The double would log what the child leaves as leaks.
        child.args([&test, "--exact", "--include-ignored"]).env_remove("ROCM_STANDIN_LOG");
        let output = child.env(IS_CHILD, "1").output().unwrap();
        return assert_eq!(output.status.code(), Some(42), "{output:?}");
    }
    let device = open(name).unwrap();
    let program = Sketch::program(|s| {
        let x = s.0.input("x", F32, [128, 128]);
        s.0.output("y", (0..8).fold(x, |y, _| y.matmul(x).emit()));
    });
    let mut executable = program.initialize(&device, &Tensors::new()).unwrap();
    let [x, mut y] = [(); 2].map(|()| device.zeros(F32, 128 * 128).unwrap());
    let stream = device.stream().unwrap();
    for _ in 0..200 {
        executable.execute(&stream, &[("x", &x)], &mut [("y", &mut y)]).unwrap();
        stream.call_host(|| std::thread::sleep(std::time::Duration::from_millis(1))).unwrap();
    }
    process::exit(42);
}

#[test]
fn a_foreign_stream_is_used_and_left_to_its_owner() {
    double("gfx90a").run(|| assert_works_on_a_foreign_stream(&open("rocm").unwrap()));
}

#[test]
fn every_use_after_a_fork_is_an_error() {
    double("gfx90a").run(|| {
        ["cpu", "rocm"].iter().for_each(|name| assert_fails_after_fork(&open(name).unwrap()));
    });
}

#[test]
fn an_exit_with_work_in_flight_on_the_cpu_is_clean() {
    assert_exits_with_work_in_flight("cpu");
}

#[test]
#[ignore = "needs a GPU"]
fn this_machines_gpu_lives_in_a_foreign_process() {
    assert_exits_with_work_in_flight("auto");
    let device = open("auto").unwrap();
    assert_works_on_a_foreign_stream(&device);
    assert_fails_after_fork(&device);
}
