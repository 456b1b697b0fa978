//! Which of MIOpen's solvers computes a convolution, and when it searches for them.

use std::sync::Barrier;
use std::thread;

use stream_executor::DType::{self, F16, F32};
use stream_executor::{Program, Tensors};

use super::{calls, convolution, rocm, tune};
use crate::programs::Sketch;
use crate::support::{algorithms, as_written, assert_matches_cpu, compute, data, double, open};

#[test]
fn with_tuning_off_the_first_choice_is_neither_naive_nor_a_search() {
    let Some(run) = double("gfx1100").run(|| {
        for program in [convolution(F32, 3, false), convolution(F32, 3, true)] {
            assert_eq!(algorithms(&program, &rocm()), ["portable-fma"]);
            assert_matches_cpu(&program, &compute(&program, &rocm()).unwrap());
        }
    }) else {
        return;
    };
    assert_eq!(calls(&run, &["solution=85"]), [""; 0]);
    assert_eq!(calls(&run, &["miopenFindSolutions"]), [""; 0]);
}

/// All three passes, with padding that MIOpen takes and with padding that it does not.
fn passes(dtype: DType, taps: usize, padding: [usize; 2]) -> Program {
    Sketch::program(|s| {
        let x = s.input(dtype, &[2, 16, 15, 32]);
        let w = s.constant(dtype, &[24, taps, taps, 32]);
        let y = x.conv(w).padding([padding; 2]).emit();
        x.conv(w).padding([padding; 2]).bias(s.constant(dtype, &[24])).residual(y).emit_into(y);
        for gradient in [y.conv_grad_input(w, x.shape()), y.conv_grad_filter(x, w.shape())] {
            _ = gradient.padding([padding; 2]).emit();
        }
    })
}

#[test]
fn a_host_that_refuses_winograds_method_never_launches_such_a_solver() {
    let Some(run) = double("gfx1100").run(|| {
        let program = passes(F16, 3, [1, 1]);
        let device = open("rocm").unwrap().with_options(as_written().winograd(false));
        program.initialize(&device, &data(&program)).unwrap();
    }) else {
        return;
    };
    assert!(!calls(&run, &["miopenFindSolutions"]).is_empty());
    assert!(calls(&run, &["Immediate ", "solution=139"]).is_empty());
}

#[test]
fn channels_first_solvers_are_rivals_where_miopen_has_none_for_channels_last() {
    let Some(run) = double("gfx1100").run(|| {
        tune(&passes(F16, 3, [1, 1]));
        tune(&passes(F32, 2, [0, 1]));
    }) else {
        return;
    };
    for pass in ["Forward", "BackwardData", "BackwardWeights"] {
        assert!(!calls(&run, &[&format!("{pass}Immediate"), "solution=139"]).is_empty(), "{pass}");
    }
    // Find has nothing to add for channels-last data, so each convolution has one search.
    assert_eq!(calls(&run, &["miopenFindSolutions"]).len(), 8);
    // The others are naive, or share the handle's workspace among streams.
    assert_eq!(calls(&run, &["Immediate "]), calls(&run, &["Immediate ", "solution=139"]));
}

#[test]
fn the_tuner_runs_find_once_and_reaches_a_solver_that_is_not_listed() {
    let cache = tempfile::tempdir().unwrap();
    let start = || {
        let machine = double("gfx90a").env("STREAM_EXECUTOR_CACHE", cache.path().to_str().unwrap());
        machine.run(|| tune(&convolution(F32, 3, false)))
    };
    let Some(cold) = start() else { return };
    assert_eq!(calls(&cold, &["miopenFindSolutions"]).len(), 1);
    assert!(!calls(&cold, &["ForwardImmediate", "solution=107"]).is_empty());
    assert_eq!(calls(&start().unwrap(), &["miopenFindSolutions"]), [""; 0]);
}

#[test]
fn find_runs_for_a_16_bit_convolution_with_a_bias() {
    let Some(run) = double("gfx942").run(|| tune(&convolution(F16, 3, true))) else { return };
    assert_eq!(calls(&run, &["miopenFindSolutions"]).len(), 1);
    assert!(!calls(&run, &["ForwardImmediate", "solution=107"]).is_empty());
}

/// Tunes one convolution on two GPUs at once, in a process for each of `failures`. Those share a
/// disk cache. Gives how many searches each process ran.
fn searches_at_each_start(failures: &[Option<&str>]) -> Option<Vec<usize>> {
    let tune_on_both = || {
        let program = convolution(F32, 3, false);
        let devices = ["rocm:0", "rocm:1"].map(|name| open(name).unwrap());
        let start = Barrier::new(devices.len());
        thread::scope(|scope| {
            for device in &devices {
                device.dnn().unwrap();
                scope.spawn(|| {
                    start.wait();
                    algorithms(&program, device);
                });
            }
        });
    };
    let cache = tempfile::tempdir().unwrap();
    let mut searches = Vec::new();
    for failure in failures {
        let mut machine =
            double("gfx90a,gfx90a").env("STREAM_EXECUTOR_CACHE", cache.path().to_str().unwrap());
        if let Some(failure) = failure {
            machine = machine.env("ROCM_STANDIN_FAIL", failure);
        }
        let run = machine.run(tune_on_both)?;
        searches.push(calls(&run, &["miopenFindSolutions"]).len());
    }
    Some(searches)
}

const FIND_FAILS: Option<&str> = Some("miopenFindSolutions:*");

#[test]
fn replicas_share_one_search() {
    let Some(searches) = searches_at_each_start(&[None]) else { return };
    assert_eq!(searches, [1]);
}

#[test]
fn a_search_that_failed_is_tried_again_at_the_next_start() {
    let Some(searches) = searches_at_each_start(&[FIND_FAILS, None, None]) else { return };
    assert_eq!(searches, [1, 1, 0]);
}

#[test]
fn a_search_that_fails_alike_at_two_starts_is_given_up() {
    let Some(searches) = searches_at_each_start(&[FIND_FAILS; 3]) else { return };
    assert_eq!(searches, [1, 1, 0]);
}

#[test]
fn filters_of_one_tap_are_a_product() {
    double("gfx1100").run(|| {
        let program = passes(F16, 1, [0, 0]);
        assert_eq!(
            algorithms(&program, &rocm()),
            ["hipblaslt+1x1", "hipblaslt+epilogue+1x1", "hipblaslt+1x1", "hipblaslt+1x1"]
        );
        tune(&program);
    });
}

#[test]
#[ignore = "takes minutes, and 8 GiB of memory"]
fn a_batch_past_2_gib_goes_to_miopen_in_pieces() {
    const SIDE: usize = 13_500;
    let program = Sketch::program(|s| {
        let x = s.0.input("x", F32, [3, SIDE, SIDE, 1]);
        s.0.output("y", x.conv(s.0.input("w", F32, [1, 2, 2, 1])).stride([SIDE; 2]).emit());
    });
    double("gfx90a").run(|| {
        let device = rocm();
        let mut executable = program.initialize(&device, &Tensors::new()).unwrap();
        assert_eq!(executable.thunks()[0].algorithm, "miopen-137");
        let mut pixels = vec![0f32; 3 * SIDE * SIDE];
        (0..3).for_each(|image| pixels[image * SIDE * SIDE] = image as f32 + 1.0);
        let x = device.upload(&pixels).unwrap();
        let w = device.upload(&[2f32; 4]).unwrap();
        let mut y = device.zeros(F32, 3).unwrap();
        let stream = device.stream().unwrap();
        executable.execute(&stream, &[("x", &x), ("w", &w)], &mut [("y", &mut y)]).unwrap();
        assert_eq!(y.to_vec::<f32>().unwrap(), [2.0, 4.0, 6.0]);
    });
}
