//! Which library computes a product, and how it and its epilogue are rounded.

use stream_executor::Activation::{self, GeluTanh, Relu};
use stream_executor::DType::{self, Bf16, C64, F16, F32};
use stream_executor::{Device, Program, Tensor, Tensors, Value};
use stream_executor_examples::Harness;

use super::{branches, calls, convolution, rocm, tune};
use crate::programs::{Sketch, every_kind};
use crate::support::{
    algorithms, as_written, assert_matches_cpu, assert_only_enqueues, compute, double, open,
};

/// The output `y` of one execution on `data`.
fn evaluate(program: &Program, device: &Device, data: &Tensors) -> Vec<f32> {
    let mut harness = Harness::new(program, device, data).unwrap();
    harness.run().unwrap();
    harness.outputs().unwrap().get("y").unwrap().to_vec().unwrap()
}

fn linear(dtype: DType, activation: Option<Activation>) -> Program {
    Sketch::program(|s| {
        let product = s.input(dtype, &[64, 64]).matmul(s.constant(dtype, &[64, 80]));
        let product = product.bias(s.constant(dtype, &[80]));
        _ = activation.into_iter().fold(product, |it, function| it.activation(function)).emit();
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
fn a_newer_rocblas_serves_two_architectures_in_one_process() {
    double("gfx1100,gfx908").env("ROCM_STANDIN_ROCBLAS_VERSION", "5.10.0").run(|| {
        for (name, algorithm) in [("rocm:0", "hipblaslt"), ("rocm:1", "rocblas")] {
            let device = open(name).unwrap();
            assert_eq!(algorithms(&every_kind(), &device)[3], algorithm);
            assert_matches_cpu(&every_kind(), &compute(&every_kind(), &device).unwrap());
        }
    });
}
