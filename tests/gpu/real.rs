//! AMD's own libraries, over a HIP that records calls and runs no kernel. Their caches start cold.

use std::collections::HashSet;
use std::time::Duration;

use stream_executor::Activation::GeluTanh;
use stream_executor::DType::{Bf16, F16, F32};
use stream_executor::{Executable, Options, Program, Tensors};

use crate::machines::assert_gfx1036_is_refused;
use crate::programs::{self, Sketch};
use crate::support::{Machine, algorithms, assert_only_enqueues, data, open, untuned, warnings};

/// CI takes ROCm 7. Set `ROCM_RELEASE=6` for the other.
fn is_rocm_6() -> bool {
    std::env::var("ROCM_RELEASE").is_ok_and(|release| release == "6")
}

fn real(gpus: &str) -> Machine {
    Machine::new(&["real", "--gpus", gpus, "--rocm", if is_rocm_6() { "6" } else { "7" }])
}

/// Checks that the library took every thunk of `ops` itself.
fn assert_served_by(library: &str, ops: &str, executable: &Executable) {
    let mut thunks =
        executable.thunks().iter().filter(|thunk| thunk.op.starts_with(ops)).peekable();
    assert!(thunks.peek().is_some());
    thunks.for_each(|thunk| assert!(thunk.algorithm.starts_with(library), "{thunk:?}"));
}

#[test]
#[ignore = "downloads AMD's libraries"]
fn real_rocblas_takes_every_type_and_layout() {
    real("gfx906").run(|| {
        let executable = assert_only_enqueues(&programs::products(), &open("rocm").unwrap());
        // The last has a bias, which our own kernel adds in the same pass.
        let (_, plain) = executable.thunks().split_last().unwrap();
        let products = plain.iter().filter(|thunk| thunk.op == "gemm");
        products.for_each(|thunk| assert_eq!(thunk.algorithm, "rocblas", "{thunk:?}"));
    });
}

#[test]
#[ignore = "downloads AMD's libraries"]
fn real_rocblas_takes_its_other_solutions_and_fast_precision() {
    let program = Sketch::program(|s| {
        _ = s.input(F32, &[128, 64]).matmul(s.input(F32, &[64, 96])).fast().emit();
    });
    let instinct = if is_rocm_6() { "gfx90a" } else { "gfx942" };
    let run = real(instinct).env("ROCBLAS_LAYER", "3").run(|| {
        let log = warnings(|| drop(algorithms(&program, &open("rocm").unwrap())));
        assert!(!log.contains("passing over"), "{log}");
    });
    let Some(run) = run else { return };
    let solutions =
        run.messages.lines().filter_map(|line| line.split_once("--algo 1 --solution_index"));
    assert!(solutions.collect::<HashSet<_>>().len() > 1, "{}", run.messages);
    assert!(
        is_rocm_6() || run.messages.contains("rocblas_set_math_mode,1,atomics"),
        "{}",
        run.messages
    );
}

fn assert_hipblaslt_takes_linear_layers() {
    let program = Sketch::program(|s| {
        for dtype in [F16, Bf16] {
            let x = s.input(dtype, &[2, 64, 384]);
            let w = s.constant(dtype, &[384, 384]).transpose();
            let bias = s.constant(dtype, &[384]);
            let y = x.matmul(w).bias(bias).emit();
            _ = y.matmul(w).bias(bias).activation(GeluTanh).emit();
            _ = y.matmul(x.transpose()).emit();
            _ = y.conv(s.constant(dtype, &[384, 1, 384])).bias(bias).residual(x).emit();
        }
    });
    // Debian has no hipBLASLt of ROCm 6.
    if !is_rocm_6() {
        assert_served_by("hipblaslt", "", &assert_only_enqueues(&program, &open("rocm").unwrap()));
    }
}

#[test]
#[ignore = "downloads AMD's libraries"]
fn real_hipblaslt_takes_linear_layers_on_cdna() {
    real("gfx90a").run(assert_hipblaslt_takes_linear_layers);
}

#[test]
#[ignore = "downloads AMD's libraries"]
fn real_hipblaslt_takes_linear_layers_on_rdna() {
    real("gfx1201").run(assert_hipblaslt_takes_linear_layers);
}

#[test]
#[ignore = "downloads AMD's libraries"]
fn real_miopens_naive_kernel_is_no_first_choice_and_nothing_searches() {
    let run = real("gfx90a").env("MIOPEN_ENABLE_LOGGING", "1").run(|| {
        let device = untuned(&open("rocm").unwrap());
        for algorithm in algorithms(&programs::convolutions(F16), &device) {
            assert!(algorithm.starts_with("portable"), "{algorithm}");
        }
    });
    let Some(run) = run else { return };
    assert!(run.messages.contains("ForwardGetSolution") && !run.messages.contains("miopenFind"));
}

#[test]
#[ignore = "downloads AMD's libraries"]
fn real_miopen_builds_and_launches_a_channels_first_rival() {
    let program = Sketch::program(|s| {
        _ = s.input(F32, &[2, 16, 16, 32]).conv(s.input(F32, &[32, 3, 3, 32])).pad(1).emit();
    });
    let run = real("gfx1100").env("MIOPEN_ENABLE_LOGGING_CMD", "1").run(|| {
        algorithms(&program, &open("rocm").unwrap());
    });
    let Some(run) = run else { return };
    // MIOpen logs a command for each launch of the immediate mode, with the solver after `-S`. It
    // names a layout only if that is not channels-first.
    let is_channels_first_launch = |line: &str| {
        line.contains("conv -n 2 -c 32") && line.contains(" -S ") && !line.contains("--in_layout")
    };
    assert!(run.messages.lines().any(is_channels_first_launch), "{}", run.messages);
}

#[test]
#[ignore = "downloads AMD's libraries"]
fn real_rocfft_takes_every_mode_and_rank() {
    real("gfx1100").run(|| {
        assert_served_by(
            "rocfft",
            "fft",
            &assert_only_enqueues(&programs::transforms(), &open("rocm").unwrap()),
        )
    });
}

/// `tiled` is the name of our kernels on the GPU's matrix unit.
fn assert_whole_models_get_no_naive_kernel(tiled: &str) {
    let device = open("rocm").unwrap().with_options(Options::default());
    let tuned = device.with_options(Options::default().tuning_budget(Duration::from_secs(1)));
    for model in [programs::resnet50(F16), programs::minilm(F16)] {
        let untuned = assert_only_enqueues(&model, &device);
        let tuned = model.initialize(&tuned, &data(&model)).unwrap();
        for thunk in untuned.thunks().iter().chain(tuned.thunks()) {
            let is_served_by = |name| thunk.algorithm.starts_with(name);
            let is_sum = ["conv", "gemm", "attention"].contains(&thunk.op.as_str());
            let fast_kernels = ["hipblaslt", "rocblas", "portable-matvec", tiled];
            assert!(!is_sum || fast_kernels.into_iter().any(is_served_by), "{thunk:?}");
        }
    }
}

#[test]
#[ignore = "downloads AMD's libraries"]
fn real_gfx942_gives_whole_models_no_naive_kernel() {
    real("gfx942").run(|| assert_whole_models_get_no_naive_kernel("portable-mfma"));
}

#[test]
#[ignore = "downloads AMD's libraries"]
fn real_gfx1100_gives_whole_models_no_naive_kernel() {
    real("gfx1100").run(|| assert_whole_models_get_no_naive_kernel("portable-wmma"));
}

#[test]
#[ignore = "downloads AMD's libraries"]
fn real_gfx1201_gives_whole_models_no_naive_kernel() {
    real("gfx1201").run(|| assert_whole_models_get_no_naive_kernel("portable-wmma"));
}

#[test]
#[ignore = "downloads AMD's libraries"]
fn real_hiprtc_compiles_every_portable_kernel_for_six_targets() {
    // Debian's rocBLAS for ROCm 6 has no kernels for gfx942, so the plugin refuses that GPU.
    let instinct = if is_rocm_6() { "gfx908" } else { "gfx942" };
    real(&format!(
        "gfx900:sramecc-:xnack-,gfx906,gfx90a:sramecc+:xnack-,{instinct},gfx1030,gfx1100"
    ))
    .run(|| {
        for ordinal in 0..6 {
            assert_only_enqueues(
                &programs::portable_kernels(),
                &open(&format!("rocm:{ordinal}")).unwrap(),
            );
        }
    });
}

#[test]
#[ignore = "downloads AMD's libraries"]
fn real_rocblas_is_not_given_the_chance_to_abort() {
    real("gfx1036,gfx90a").run(assert_gfx1036_is_refused);
}

#[test]
#[ignore = "downloads AMD's libraries"]
fn real_libraries_give_no_answer_to_trust_so_the_first_choice_stays() {
    real("gfx90a").run(|| {
        let program = Sketch::program(|s| {
            _ = s.input(F16, &[64, 128]).matmul(s.input(F16, &[128, 64])).emit();
        });
        let device = open("rocm").unwrap();
        let first = algorithms(&program, &untuned(&device)).remove(0);
        let log = warnings(|| assert_eq!(algorithms(&program, &device)[0], first));
        assert!(log.contains(&format!("first choice, {first}")), "{log}");
    });
}

#[test]
#[ignore = "downloads AMD's libraries"]
fn real_libraries_keep_no_stream_that_is_destroyed() {
    let run = real("gfx906").run(|| {
        let program = Sketch::program(|s| {
            let y = s.input(F32, &[1, 512, 16]).conv(s.input(F32, &[16, 3, 16])).emit();
            _ = y.matmul(s.input(F32, &[16, 5])).emit();
        });
        // Only the tuner launches MIOpen here.
        algorithms(&program, &open("rocm").unwrap());
        assert_served_by(
            "rocblas",
            "gemm",
            &assert_only_enqueues(&program, &open("rocm").unwrap()),
        );
    });
    if let Some(run) = run {
        assert!(!run.messages.contains("is not a live stream"), "{}", run.messages);
    }
}

/// Checks that one of the lines that a library logs about `program` has all of `parts`.
fn assert_logs(variable: [&str; 2], program: Program, lines: &[&[&str]]) {
    let run = real("gfx906")
        .env(variable[0], variable[1])
        .run(|| drop(program.initialize(&open("rocm").unwrap(), &Tensors::new()).unwrap()));
    for (run, parts) in run.iter().flat_map(|run| lines.iter().map(move |parts| (run, parts))) {
        let states = |line: &str| {
            parts
                .iter()
                .all(|part| format!("{line} ").replace("  ", " ").contains(&format!("{part} ")))
        };
        assert!(run.messages.lines().any(states), "no line has {parts:?}:\n{}", run.messages);
    }
}

#[test]
#[ignore = "downloads AMD's libraries"]
fn real_rocblas_logs_the_product_that_was_meant() {
    let program = Sketch::program(|s| {
        // Row-major [40, 24] by [24, 56] is column-major [56, 24] by [24, 40].
        _ = s.input(F32, &[3, 40, 24]).matmul(s.input(F32, &[3, 24, 56])).alpha(0.5).emit();
        let (a, b) =
            (s.input(Bf16, &[2, 5, 32]).slice(2, 0..24), s.input(Bf16, &[56, 24]).transpose());
        _ = a.matmul(b).widen().plus(s.input(F32, &[2, 5, 56])).beta(2.0).emit();
    });
    assert_logs(
        ["ROCBLAS_LAYER", "2"],
        program,
        &[
            &[
                "--transposeA N --transposeB N -m 56 -n 40 -k 24 --alpha 0.5",
                "--a_type f32_r --lda 56 --stride_a 1344",
                "--ldb 24 --stride_b 960 --beta 0",
                "--ldd 56 --stride_d 2240 --batch_count 3 --compute_type f32_r",
            ],
            &[
                "--transposeA T --transposeB N -m 56 -n 10 -k 24 --alpha 1",
                "--a_type bf16_r --lda 24",
                "--ldb 32",
                "--beta 2 --c_type f32_r",
                "--d_type f32_r --ldd 56",
                "--batch_count 1 --compute_type f32_r",
            ],
        ],
    );
}

#[test]
#[ignore = "downloads AMD's libraries"]
fn real_miopen_logs_the_convolution_that_was_meant() {
    // Each is large enough to be tuned. With no answer to trust, the tuner gets to the last resorts.
    let program = Sketch::program(|s| {
        let (x, w) = (s.input(F16, &[16, 16, 12, 8]), s.input(F16, &[6, 3, 5, 4]));
        let (stride, dilation, padding) = ([2, 1], [1, 2], [[1, 1], [2, 2]]);
        let y = x.conv(w).stride(stride).dilation(dilation).padding(padding).groups(2).emit();
        for gradient in [y.conv_grad_input(w, x.shape()), y.conv_grad_filter(x, w.shape())] {
            _ = gradient.stride(stride).dilation(dilation).padding(padding).groups(2).emit();
        }
        // Uneven padding is added beforehand, and one axis becomes two.
        _ = s.input(F16, &[32, 128, 3]).conv(s.input(F16, &[64, 3, 3])).padding([[2, 0]]).emit();
    });
    let problem = "convfp16 -n 16 -c 8 -H 16 -W 12 -k 6 -y 3 -x 5 -p 1 -q 2 -u 2 -v 1 -l 1 -j 2";
    let layouts = "--in_layout NHWC --fil_layout NHWC --out_layout NHWC";
    assert_logs(
        ["MIOPEN_ENABLE_LOGGING_CMD", "1"],
        program,
        &[
            &[problem, layouts, "-m conv -g 2 -F 1"],
            &[problem, layouts, "-m conv -g 2 -F 2"],
            &[problem, layouts, "-m conv -g 2 -F 4"],
            &["-n 32 -c 3 -H 130 -W 1 -k 64 -y 3 -x 1 -p 0 -q 0 -u 1 -v 1", layouts],
        ],
    );
}

#[test]
#[ignore = "downloads AMD's libraries"]
fn real_rocfft_logs_the_transform_that_was_meant() {
    let program = Sketch::program(|s| {
        _ = s.input(F32, &[2, 48, 64]).rfft(2).cast(stream_executor::DType::C128).ifft(1)
    });
    let lines: &[&[&str]] = match is_rocm_6() {
        true => &[
            &["--length 48 64 -b 2 -o -t 2 --precision single", "--idist 3072 --odist 1584"],
            &["--length 33 -b 96 -t 1 --precision double"],
        ],
        false => &[
            &[
                "real_forward_len_48_64_single_op_batch_2_istride_64_1_R_ostride_33_1_HI_idist_3072_odist_1584_ioffset_0_0_ooffset_0_0",
            ],
            &[
                "complex_inverse_len_33_double_ip_batch_96_istride_1_CI_ostride_1_CI_idist_33_odist_33_ioffset_0_0_ooffset_0_0",
            ],
        ],
    };
    assert_logs(["ROCFFT_LAYER", "2"], program, lines);
}
