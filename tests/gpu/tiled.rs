//! The tiled portable kernels, on the double and on this machine's GPU.

use stream_executor::DType::{self, Bf16, F16, F32, F64, I32};
use stream_executor::check::Suite;
use stream_executor::{Activation, Device, Kind, Program, Tensors};

use crate::accuracy_cases;
use crate::programs::{self, Sketch};
use crate::support::{
    Machine, assert_matches_cpu, compute, data, double, is_inside, open, untuned, warnings,
};

/// `name` with our kernels in place of the vendor's libraries.
pub fn portable(name: &str) -> Device {
    let device = open(name).unwrap().with_provider(&Kind::BLAS, "portable").unwrap();
    device.with_provider(&Kind::DNN, "portable").unwrap()
}

/// With one compute unit to fill, a small problem gets the large tiles that a large one would.
fn small_gpu(target: &str) -> Machine {
    double(target).env("ROCM_STANDIN_COMPUTE_UNITS", "1")
}

/// A product, each pass of a convolution, and attention, all large enough to be tuned.
fn one_of_each(dtype: DType) -> Program {
    Sketch::program(|s| {
        let (a, b) = (s.input(dtype, &[136, 264]), s.constant(dtype, &[264, 72]));
        _ = a.matmul(b).bias(s.constant(dtype, &[72])).activation(Activation::Gelu).emit();
        let (x, w) = (s.input(dtype, &[2, 13, 13, 16]), s.constant(dtype, &[24, 3, 3, 16]));
        let y = x.conv(w).stride([2, 2]).pad(1).emit();
        for gradient in [y.conv_grad_input(w, x.shape()), y.conv_grad_filter(x, w.shape())] {
            _ = gradient.stride([2, 2]).pad(1).emit();
        }
        if dtype != F64 {
            let (q, keys) = (s.input(dtype, &[2, 40, 4, 24]), s.input(dtype, &[2, 150, 2, 24]));
            _ = q.attention(keys, keys).lengths(s.input(I32, &[2])).causal().emit();
        }
    })
}

/// A tiled kernel that failed would be passed over for the untiled one, but not without a warning.
fn assert_passes(cases: &[&str], device: &Device) {
    for cases in cases {
        let log = warnings(|| {
            let report = Suite::standard().matching(cases).run(&untuned(device));
            assert!(
                report.passed() > 0 && report.passed() == report.outcomes().count(),
                "{report}"
            );
        });
        assert_eq!(log, "");
    }
}

/// The tuner holds each tiling against the host's results, and warns of one that differs.
fn assert_every_tiling_is_right(dtype: DType, unit: &str, device: &Device) {
    let program = one_of_each(dtype);
    let log = warnings(|| {
        for thunk in program.initialize(device, &data(&program)).unwrap().thunks() {
            assert_eq!(thunk.algorithm.split('#').next(), Some(unit), "{thunk:?}");
        }
    });
    assert_eq!(log, "");
}

const EVERY_TILED_OP: &[&str] = &["gemm/", "conv", "attention/"];
/// Each way that a unit loads a fragment, for both 16-bit types.
const EVERY_LAYOUT: &[&str] =
    &["tiles", "attention/depth-64/", "attention/depth-256", "attention/depth-80"];

#[test]
fn the_mfma_kernels_pass_the_conformance_suite() {
    double("gfx942").run(|| assert_passes(EVERY_TILED_OP, &portable("rocm")));
}

#[test]
fn the_wmma_kernels_of_gfx11_load_and_store_every_layout() {
    small_gpu("gfx1100").run(|| assert_passes(EVERY_LAYOUT, &portable("rocm")));
}

#[test]
fn the_wmma_kernels_of_gfx12_load_and_store_every_layout() {
    small_gpu("gfx1201").run(|| assert_passes(EVERY_LAYOUT, &portable("rocm")));
}

#[test]
fn the_fma_kernels_load_and_store_every_layout_in_waves_of_64() {
    small_gpu("gfx906").run(|| assert_passes(EVERY_LAYOUT, &portable("rocm")));
}

#[test]
fn gfx908_multiplies_each_type_in_large_tiles() {
    small_gpu("gfx908").run(|| {
        assert_passes(
            &["gemm/many-tiles", "attention/depth-80", "attention/many"],
            &portable("rocm"),
        )
    });
}

#[test]
fn attention_keeps_the_small_weights_that_gfx90a_would_flush() {
    double("gfx90a").run(|| assert_passes(&["attention/sink"], &portable("rocm")));
}

/// Tensors past 2^31 elements get these indices, and are too large for the double.
#[test]
fn the_tiled_kernels_are_right_with_indices_of_64_bits() {
    let machine =
        small_gpu("gfx1201").env("ROCM_STANDIN_EDIT", "unsigned Index;=>unsigned long long Index;");
    machine.run(|| assert_passes(&["grouped-strided", "attention/depth-80"], &portable("rocm")));
}

#[test]
fn every_tiling_agrees_with_the_spot_check_and_names_its_unit() {
    double("gfx942,gfx1100,gfx1030").run(|| {
        assert_every_tiling_is_right(F16, "portable-mfma", &portable("rocm:0"));
        assert_every_tiling_is_right(Bf16, "portable-wmma", &portable("rocm:1"));
        assert_every_tiling_is_right(F32, "portable-fma", &portable("rocm:2"));
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU of compute capability 8.0 or later"]
fn the_tiled_kernels_are_right_on_this_machines_nvidia_gpu() {
    let device = portable("cuda");
    assert_passes(EVERY_TILED_OP, &device);
    for dtype in programs::FLOATS {
        let unit = if dtype.size() == 2 { "portable-mma" } else { "portable-fma" };
        assert_every_tiling_is_right(dtype, unit, &device);
    }
}

/// Runs `case` on `gpu` with each of `edits` made to the kernels' source in turn. It has to fail.
fn assert_each_edit_fails(gpu: &str, case: &str, edits: &[[&str; 2]]) {
    for [old, new] in edits {
        small_gpu(gpu).env("ROCM_STANDIN_EDIT", &format!("{old}=>{new}")).run(|| {
            let report = Suite::standard().matching(case).run(&untuned(&portable("rocm")));
            assert!(report.to_string().contains("results are wrong"), "{report}");
        });
        if is_inside() {
            return;
        }
    }
}

#[test]
fn a_wrong_layout_of_mfma_is_noticed() {
    let swapped_lanes = ["Base::part() * RUN + j", "(Base::part() ^ 1) * RUN + j"];
    let same_terms_in_each_lane = ["k + part() * HELD % DEPTH", "k"];
    let edits = [swapped_lanes, same_terms_in_each_lane];
    assert_each_edit_fails("gfx942", "attention/depth-64-causal/f16", &edits);
}

#[test]
fn the_layout_of_gfx12_on_gfx11_is_noticed() {
    assert_each_edit_fails(
        "gfx1100",
        "gemm/tiles/f16",
        &[["2 * j + Base::part()", "j + 8 * Base::part()"]],
    );
}

/// Makes a comment of the barrier whose own comment starts with `reason`.
fn without_barrier(reason: &str) -> String {
    format!("__syncthreads();  // {reason}")
}

#[test]
fn a_missing_barrier_in_a_product_is_noticed() {
    let barriers =
        ["This step's", "The only panels", "The results' panel is", "The results' panel has"];
    let barriers = barriers.map(without_barrier);
    let edits = barriers.each_ref().map(|barrier| [barrier, ";  //"]);
    assert_each_edit_fails("gfx942", "gemm/many-tiles/f16", &edits);
}

#[test]
fn a_missing_barrier_in_attention_is_noticed() {
    let barriers = ["The keys are whole", "The values are whole"].map(without_barrier);
    let edits = barriers.each_ref().map(|barrier| [barrier, ";  //"]);
    assert_each_edit_fails("gfx1201", "attention/depth-256", &edits);
}

/// Five different kernels, from three libraries.
fn many_kernels() -> Program {
    Sketch::program(|s| {
        let x = s.input(F32, &[1, 6, 6, 8]).conv(s.constant(F32, &[8, 3, 3, 8])).emit();
        let x = x.matmul(s.constant(F32, &[8, 5])).emit().softmax();
        s.0.output("y", x.layer_norm().emit().mean([1]));
    })
}

#[test]
fn a_programs_kernels_are_compiled_together_and_found_again_apart() {
    let cache = tempfile::tempdir().unwrap();
    let compiles = |which: &str| {
        let machine = double("gfx942").env("STREAM_EXECUTOR_CACHE", cache.path().to_str().unwrap());
        let run = machine.env("PROGRAM", which).run(|| {
            let device = untuned(&portable("rocm"));
            if std::env::var("PROGRAM").unwrap() == "whole" {
                assert_matches_cpu(&many_kernels(), &compute(&many_kernels(), &device).unwrap());
            } else {
                let part = Sketch::program(|s| _ = s.input(F32, &[1, 4, 4, 5]).softmax());
                part.initialize(&device, &Tensors::new()).unwrap();
            }
        })?;
        Some(run.calls.matches("hiprtcCompileProgram").count())
    };
    let Some(whole) = compiles("whole") else { return };
    assert_eq!([whole, compiles("whole").unwrap(), compiles("part").unwrap()], [1, 0, 0]);
}

#[test]
fn the_copies_that_stage_views_are_compiled_with_the_rest() {
    let run = double("gfx906").run(|| {
        let program = Sketch::program(|s| {
            for rows in 3..7 {
                let spaced = s.input(F32, &[rows, 8, 2]).at(2, 0);
                _ = spaced.matmul(s.input(F32, &[8, 5])).emit();
            }
        });
        let executable =
            program.initialize(&untuned(&open("rocm").unwrap()), &Tensors::new()).unwrap();
        assert!(executable.thunks().iter().all(|thunk| thunk.algorithm == "rocblas"));
    });
    assert!(run.is_none_or(|run| run.calls.matches("hiprtcCompileProgram").count() == 1));
}

#[test]
fn a_kernel_that_does_not_compile_takes_no_other_with_it() {
    double("gfx942")
        .env("ROCM_STANDIN_EDIT", "patch_location(group, pixel, term);=>undeclared;")
        .run(|| {
            let device = untuned(&portable("rocm"));
            let program = many_kernels();
            let log = warnings(|| {
                let executable = program.initialize(&device, &data(&program)).unwrap();
                let algorithms = [0, 1].map(|thunk| executable.thunks()[thunk].algorithm.clone());
                assert_eq!(algorithms, ["portable", "portable-mfma"]);
            });
            assert!(log.contains("one by one") && log.contains("undeclared"), "{log}");
        });
}

#[test]
fn long_sums_are_as_accurate_as_numpys() {
    small_gpu("gfx90a").run(|| {
        let device = untuned(&portable("rocm"));
        accuracy_cases::assert_long_sums_are_accurate(&device);
        accuracy_cases::assert_long_attention_follows_a_rising_peak(&device);
    });
}
