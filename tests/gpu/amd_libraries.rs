//! How the plugin uses rocBLAS, hipBLASLt and MIOpen, on the double.

use std::ffi::{CStr, c_int, c_void};
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{ptr, thread};

use stream_executor::Activation::{self, GeluTanh, Relu};
use stream_executor::DType::{self, Bf16, C64, F16, F32};
use stream_executor::{Device, Program, Tensor, Tensors, Value};
use stream_executor_examples::Harness;

use crate::programs::{Sketch, every_kind};
use crate::support::{
    Machine, Run, algorithms, as_written, assert_matches_cpu, assert_only_enqueues, compute, data,
    double, open, untuned, warnings,
};

fn rocm() -> Device {
    untuned(&open("rocm").unwrap())
}

/// The output `y` of one execution on `data`.
fn evaluate(program: &Program, device: &Device, data: &Tensors) -> Vec<f32> {
    let mut harness = Harness::new(program, device, data).unwrap();
    harness.run().unwrap();
    harness.outputs().unwrap().get("y").unwrap().to_vec().unwrap()
}

/// Tunes a program, which holds every candidate against the host's answer.
fn tune(program: &Program) {
    let device = open("rocm").unwrap();
    assert_eq!(warnings(|| drop(program.initialize(&device, &data(program)).unwrap())), "");
}

/// The logged calls that have all of `parts`.
fn calls<'a>(run: &'a Run, parts: &[&str]) -> Vec<&'a str> {
    run.calls.lines().filter(|line| parts.iter().all(|part| line.contains(part))).collect()
}

fn linear(dtype: DType, activation: Option<Activation>) -> Program {
    Sketch::program(|s| {
        let product = s.input(dtype, &[64, 64]).matmul(s.constant(dtype, &[64, 80]));
        let product = product.bias(s.constant(dtype, &[80]));
        _ = activation.into_iter().fold(product, |it, function| it.activation(function)).emit();
    })
}

fn convolution(dtype: DType, taps: usize, has_bias: bool) -> Program {
    Sketch::program(|s| {
        let x = s.input(dtype, &[2, 16, 16, 32]);
        let conv = x.conv(s.constant(dtype, &[24, taps, taps, 32])).pad(taps / 2);
        let conv = if has_bias { conv.bias(s.constant(dtype, &[24])) } else { conv };
        s.0.output("y", conv.emit());
    })
}

/// Two chains of products that can run side by side. Each is too small to be tuned.
fn branches(length: usize) -> Program {
    Sketch::program(|s| {
        let w = s.0.input("w", F32, [4, 4]);
        let chain =
            |name| (0..length).fold(s.0.input(name, F32, [4, 4]), |x, _| x.matmul(w).emit());
        s.0.output("y", chain("a").matmul(chain("b")).emit());
    })
}

/// Gives the algorithms that computed the sums.
fn assert_sums_are_rounded_once(device: &Device) -> Vec<String> {
    let mut reached = Vec::new();
    // The product alone overflows `f16`, or has digits that `bf16` lacks.
    for (dtype, a, b, addend, expected) in [
        (F16, [400.0f32, 400.0], [100.0f32, 100.0], -60000.0f32, 20000.0f32),
        (Bf16, [256.0, 0.75], [1.0, 1.0], -256.0, 0.75),
    ] {
        let data = Tensors::from_iter([
            ("a", Tensor::new([8, 2], &a.repeat(8)).unwrap()),
            ("b", Tensor::new([8, 2], &b.repeat(8)).unwrap()),
            ("addend", Tensor::new([8, 8], &[addend; 64]).unwrap()),
        ]);
        let cases: [for<'p> fn([Value<'p>; 3]) -> Value<'p>; 7] = [
            |[a, b, c]| a.matmul(b.transpose()).bias(c.at(0, 0)).emit(),
            |[a, b, c]| a.matmul(b.transpose()).bias(c.at(0, 0)).activation(Relu).emit(),
            |[a, b, c]| a.matmul(b.transpose()).plus(c.transpose()).emit(),
            |[a, b, c]| a.reshape([1, 8, 2]).conv(b.reshape([8, 1, 2])).bias(c.at(0, 0)).emit(),
            |[a, b, c]| a.reshape([8, 2, 1]).conv(b.reshape([8, 2, 1])).bias(c.at(0, 0)).emit(),
            |[a, b, c]| {
                let residual = c.reshape([8, 1, 8]);
                a.reshape([8, 2, 1]).conv(b.reshape([8, 2, 1])).residual(residual).emit()
            },
            |[a, b, c]| {
                let sum = c.reshape([8, 1, 8]).map("x");
                a.reshape([8, 2, 1]).conv(b.reshape([8, 2, 1])).residual(sum).emit_into(sum);
                sum
            },
        ];
        for (number, case) in cases.into_iter().enumerate() {
            let program = Sketch::program(|s| {
                let operands = [("a", 2), ("b", 2), ("addend", 8)]
                    .map(|(name, columns)| s.0.constant(name, dtype, [8, columns]));
                s.0.output("y", case(operands).cast(F32));
            });
            assert_eq!(evaluate(&program, device, &data), [expected; 64], "{dtype}, case {number}");
            reached.extend(algorithms(&program, device));
        }
    }
    reached
}

#[test]
fn a_16_bit_sum_is_rounded_once_with_hipblaslt() {
    double("gfx90a").run(|| {
        let reached = assert_sums_are_rounded_once(&rocm());
        for name in ["hipblaslt+epilogue", "hipblaslt+bias"] {
            assert!(reached.contains(&name.to_owned()), "{name}: {reached:?}");
        }
    });
}

#[test]
fn a_16_bit_sum_is_rounded_once_without_hipblaslt() {
    double("gfx906").run(|| {
        let reached = assert_sums_are_rounded_once(&rocm());
        assert!(reached.contains(&"rocblas+f32".to_owned()), "{reached:?}");
    });
}

#[test]
fn a_16_bit_sum_is_rounded_once_by_miopen() {
    // The tiled convolution would be chosen first, so it is kept from compiling.
    let edit = "Index input_under(Index output=>Index input_under(NoSuchType output";
    double("gfx90a").env("ROCM_STANDIN_EDIT", edit).run(|| {
        let reached = assert_sums_are_rounded_once(&rocm());
        assert!(reached.contains(&"miopen-137+f32".to_owned()), "{reached:?}");
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_16_bit_sum_is_rounded_once_on_this_machines_gpu() {
    assert_sums_are_rounded_once(&open("auto").unwrap());
}

#[test]
fn a_16_bit_product_with_an_addend_and_a_transposed_result_stays_with_the_vendor() {
    double("gfx942").run(|| {
        // With a step of 2, the addend has to be staged as well.
        for step in [1, 2] {
            let program = Sketch::program(|s| {
                let product = s.input(F16, &[8, 8]).matmul(s.input(F16, &[8, 6]));
                let out = s.0.fill(F16, [6, 8], "0");
                let addend = s.input(F16, &[8, 6, step]).at(2, 0);
                product.plus(addend).emit_into(out.transpose());
                s.0.output("y", out.cast(F32));
            });
            let chosen = algorithms(&program, &rocm());
            assert!(chosen.contains(&"hipblaslt".to_owned()), "{chosen:?}");
            let found = compute(&program, &rocm()).unwrap();
            let expected = compute(&program, &open("cpu").unwrap()).unwrap();
            for (found, expected) in found.iter().zip(&expected) {
                assert!((found - expected).abs() < 2e-3, "{found} is not {expected}");
            }
        }
    });
}

#[test]
fn every_rival_that_leaves_a_16_bit_bias_to_us_writes_f32() {
    let Some(run) = double("gfx90a").run(|| {
        tune(&linear(F16, Some(Relu)));
        tune(&convolution(Bf16, 3, true));
    }) else {
        return;
    };
    for (call, in_f32) in
        [("rocblas_gemm_strided_batched_ex ", "d_type=151"), ("convolution ", "type=1")]
    {
        assert!(!calls(&run, &[call]).is_empty(), "{call}");
        assert_eq!(calls(&run, &[call]), calls(&run, &[call, in_f32]));
    }
}

#[test]
fn hipblaslt_takes_the_epilogues_that_keep_our_answers() {
    double("gfx942").run(|| {
        for (dtype, activation, is_fused) in [
            (F16, None, true),
            (F32, None, true),
            (Bf16, Some(GeluTanh), true),
            (F32, Some(GeluTanh), false),
            (F16, Some(Relu), false),
        ] {
            let first = &algorithms(&linear(dtype, activation), &rocm())[0];
            assert_eq!(first == "hipblaslt+epilogue", is_fused, "{dtype} {activation:?}: {first}");
        }
        tune(&linear(Bf16, Some(GeluTanh)));
    });
}

#[test]
fn products_go_to_rocblas_where_hipblaslt_has_no_kernels() {
    let Some(run) = double("gfx90a").env("HIPBLASLT_TENSILE_LIBPATH", "/nowhere").run(|| {
        assert_eq!(algorithms(&branches(1), &rocm()), ["rocblas"; 3]);
    }) else {
        return;
    };
    assert_eq!(calls(&run, &["hipblasLt"]), [""; 0]);
}

#[test]
fn the_tuner_tries_the_other_kernels_of_both_libraries() {
    let program =
        Sketch::program(|s| _ = s.input(F32, &[64, 64]).matmul(s.input(F32, &[64, 80])).emit());
    let Some(run) = double("gfx90a").run(|| tune(&program)) else { return };
    for kernel in ["kernel=0", "kernel=1", "solution=0", "solution=-7", "solution=12"] {
        assert!(!calls(&run, &[kernel]).is_empty(), "{kernel}");
    }
    assert_eq!(calls(&run, &["rocblas_initialize"]), [""; 0]);
}

/// Whether a sum of eight `f32` numbers lost the digits that TF32 lacks.
fn rounds_inputs(sum: impl for<'p> Fn(Value<'p>, Value<'p>) -> Value<'p>) -> bool {
    let number = 1.0 + 1.0 / 4096.0f32;
    let data = Tensors::from_iter([
        ("a", Tensor::new([8, 8], &[number; 64]).unwrap()),
        ("b", Tensor::new([8, 8], &[1.0f32; 64]).unwrap()),
    ]);
    let program = Sketch::program(|s| {
        s.0.output("y", sum(s.0.input("a", F32, [8, 8]), s.0.input("b", F32, [8, 8])));
    });
    let found = evaluate(&program, &rocm(), &data)[0];
    assert!(found == 8.0 || found == 8.0 * number, "{found}");
    found == 8.0
}

fn assert_only_fast_products_round() {
    assert!(rounds_inputs(|a, b| a.matmul(b).fast().emit()));
    assert!(!rounds_inputs(|a, b| a.matmul(b).emit()));
}

#[test]
fn fast_precision_reaches_hipblaslt() {
    double("gfx942").run(assert_only_fast_products_round);
}

#[test]
fn fast_precision_reaches_rocblas() {
    double("gfx942")
        .env("HIPBLASLT_TENSILE_LIBPATH", "/nowhere")
        .run(assert_only_fast_products_round);
}

#[test]
fn miopens_tf32_variable_does_not_override_full_precision() {
    double("gfx942").env("MIOPEN_TF32_OVERRIDE", "1").run(|| {
        assert!(rounds_inputs(|a, b| a
            .reshape([8, 2, 4])
            .conv(b.reshape([8, 2, 4]))
            .fast()
            .emit()));
        assert!(!rounds_inputs(|a, b| a.reshape([8, 2, 4]).conv(b.reshape([8, 2, 4])).emit()));
    });
}

#[test]
fn rocblas_gets_the_workspace_that_it_would_give_itself() {
    let program =
        Sketch::program(|s| _ = s.input(F32, &[2048, 1]).matmul(s.input(F32, &[1, 2048])).emit());
    double("gfx942").env("HIPBLASLT_TENSILE_LIBPATH", "/nowhere").run(|| {
        let executable = program.initialize(&rocm(), &Tensors::new()).unwrap();
        assert_eq!(executable.thunks()[0].workspace_bytes, 128 << 20);
    });
}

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
fn rocblas_is_given_nothing_that_it_would_pass_to_hipblaslt() {
    let Some(run) = double("gfx1201").run(|| {
        tune(&linear(F16, None));
        let deterministic = rocm().with_options(as_written().deterministic(true));
        assert!(
            algorithms(&branches(1), &deterministic).iter().all(|it| it.starts_with("portable"))
        );
        let complex =
            Sketch::program(|s| _ = s.input(C64, &[4, 4]).matmul(s.input(C64, &[4, 4])).emit());
        assert_eq!(assert_only_enqueues(&complex, &rocm()).thunks()[0].algorithm, "rocblas");
    }) else {
        return;
    };
    assert_eq!(calls(&run, &["hipMallocAsync"]), [""; 0]);
}

/// The first choice for a small product, in the mode that leaves out hipBLASLt.
fn deterministic_choice(dtype: DType) -> String {
    let device = rocm().with_options(as_written().deterministic(true));
    let program =
        Sketch::program(|s| _ = s.input(dtype, &[4, 4]).matmul(s.input(dtype, &[4, 4])).emit());
    algorithms(&program, &device).remove(0)
}

#[test]
fn rocblas_keeps_only_complex_products_when_its_variable_starts_with_1() {
    for value in ["1", "10"] {
        double("gfx942").env("ROCBLAS_USE_HIPBLASLT", value).run(|| {
            assert_eq!(deterministic_choice(C64), "rocblas");
            assert!(deterministic_choice(F32).starts_with("portable"));
        });
    }
}

#[test]
fn rocblas_keeps_every_product_when_its_variable_has_another_value() {
    for value in ["0", "true", ""] {
        double("gfx1201")
            .env("ROCBLAS_USE_HIPBLASLT", value)
            .run(|| assert_eq!(deterministic_choice(F32), "rocblas"));
    }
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

#[test]
fn a_newer_rocblas_serves_two_architectures_in_one_process() {
    double("gfx1100,gfx908").env("ROCM_STANDIN_ROCBLAS_VERSION", "5.10.0").run(|| {
        for (name, algorithm) in [("rocm:0", "hipblaslt"), ("rocm:1", "rocblas")] {
            let device = open(name).unwrap();
            assert_eq!(algorithms(&every_kind(), &device)[3], algorithm);
            assert_matches_cpu(&every_kind(), &compute(&every_kind(), &device).unwrap());
        }
    });
}
