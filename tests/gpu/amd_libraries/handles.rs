//! The libraries' handles beside streams, threads and graph captures.

use std::ffi::{CStr, c_int, c_void};
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{ptr, thread};

use stream_executor::DType::F32;
use stream_executor::Tensors;

use super::{branches, calls, rocm};
use crate::programs::Sketch;
use crate::support::{
    Machine, algorithms, as_written, assert_matches_cpu, compute, double, open, untuned,
};

#[test]
fn streams_lanes_and_graphs_never_share_a_handle() {
    double("gfx1201").run(|| {
        let device = open("rocm").unwrap();
        let program = branches(3);
        let earlier = device.stream().unwrap();
        let eager = device.with_options(as_written().graphs(false));
        let mut executables = [&device, &device, &eager, &eager, &eager]
            .map(|device| program.initialize(device, &Tensors::new()).unwrap());
        assert!(executables[0].thunks().iter().any(|thunk| thunk.is_in_graph));
        // SAFETY: the null stream always lives.
        let adopted = unsafe { device.adopt_stream(ptr::null_mut(), ()) }.unwrap();
        let new = || device.stream().unwrap();
        let streams = [new(), new(), new(), adopted, earlier];

        let identity: Vec<f32> = (0..16).map(|index| f32::from(index % 5 == 0)).collect();
        let input = device.upload(&identity).unwrap();
        let mut outputs = [(); 5].map(|()| device.zeros(F32, 16).unwrap());
        for ((executable, stream), y) in executables.iter_mut().zip(&streams).zip(&mut outputs) {
            let reads = [("a", &input), ("b", &input), ("w", &input)];
            executable.execute(stream, &reads, &mut [("y", y)]).unwrap();
        }
        outputs.iter().for_each(|y| assert_eq!(y.to_vec::<f32>().unwrap(), identity));
    });
}

#[test]
fn a_dropped_streams_handle_is_used_again_and_a_full_gpu_is_an_error() {
    double("gfx90a").run(|| {
        let device = rocm();
        let _blas = device.blas().unwrap();
        // The GPU has room for about 650 handles.
        (0..1000).for_each(|_| drop(device.stream().unwrap()));
        let error = (0..1000).map(|_| device.stream()).collect::<Result<Vec<_>, _>>().unwrap_err();
        assert_eq!(error.code(), "out-of-memory");
    });
}

/// Calls a function of HIP that takes a stream and one more word.
fn call_hip(name: &CStr, stream: *mut c_void, argument: *mut c_void) -> c_int {
    // SAFETY: the library is the double, whose functions of these names take such arguments.
    unsafe {
        let hip = libc::dlopen(c"libamdhip64.so.7".as_ptr(), libc::RTLD_LAZY);
        let function: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int =
            std::mem::transmute(libc::dlsym(hip, name.as_ptr()));
        function(stream, argument)
    }
}

#[test]
fn opening_a_library_during_the_hosts_capture_is_an_error_and_no_exit() {
    double("gfx1201").run(|| {
        let device = rocm();
        let stream = device.stream().unwrap();
        let relaxed = ptr::without_provenance_mut(2);
        assert_eq!(call_hip(c"hipStreamBeginCapture", stream.as_raw().unwrap(), relaxed), 0);
        for error in [device.blas().unwrap_err(), device.dnn().unwrap_err()] {
            assert!(error.to_string().contains("captures a graph"), "{error}");
        }
        let mut graph = ptr::null_mut::<c_void>();
        call_hip(c"hipStreamEndCapture", stream.as_raw().unwrap(), (&raw mut graph).cast());
        device.blas().unwrap();
    });
}

#[test]
fn libraries_open_while_another_thread_builds_graphs() {
    double("gfx1201,gfx1201").run(|| {
        let is_done = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    let device = open("rocm:1").unwrap();
                    device.blas().and(device.dnn()).unwrap();
                }
            });
            let built = scope.spawn(|| {
                let device = untuned(&open("rocm:0").unwrap());
                (0..10).for_each(|_| drop(algorithms(&branches(100), &device)));
            });
            let outcome = built.join();
            is_done.store(true, Relaxed);
            outcome.unwrap();
        });
    });
}

#[test]
fn threads_build_their_graphs_one_at_a_time() {
    let Some(run) = double("gfx906,gfx906,gfx906").run(|| {
        let start = Barrier::new(3);
        let build = |ordinal: usize| {
            let device = untuned(&open(&format!("rocm:{ordinal}")).unwrap());
            start.wait();
            for _ in 0..5 {
                let executable = branches(300).initialize(&device, &Tensors::new()).unwrap();
                assert!(executable.thunks()[0].is_in_graph);
            }
        };
        thread::scope(|scope| (0..3).for_each(|ordinal| drop(scope.spawn(move || build(ordinal)))));
    }) else {
        return;
    };
    let steps: Vec<_> = (run.calls.lines())
        .filter(|line| line.contains("BeginCapture") || line.contains("GraphInstantiate"))
        .collect();
    assert!(steps.len() >= 30 && steps.chunks(2).all(|pair| pair[1].contains("GraphInstantiate")));
}

#[test]
fn miopen_stays_out_of_the_graphs_of_rocm_6() {
    let program = Sketch::program(|s| {
        let w = s.input(F32, &[4, 3, 4]);
        s.0.output("y", (0..5).fold(s.input(F32, &[1, 8, 4]), |x, _| x.conv(w).pad(1).emit()));
    });
    let Some(run) = Machine::new(&["double", "--rocm", "6"]).run(|| {
        assert_eq!(algorithms(&program, &rocm()), ["miopen-137"; 5]);
        assert_matches_cpu(&program, &compute(&program, &rocm()).unwrap());
    }) else {
        return;
    };
    assert_eq!(calls(&run, &["hipStreamBeginCapture"]), [""; 0]);
}
