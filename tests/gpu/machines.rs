//! Machines on which other hosts have failed.

use std::thread;

use stream_executor::DType::F32;
use stream_executor::{Error, Registry, Tensors};

use crate::programs::{Sketch, every_kind};
use crate::support::{algorithms, assert_matches_cpu, compute, data, double, open, untuned};

#[test]
fn a_1d_convolution_runs_on_all_of_four_gpus_from_one_thread_or_four() {
    double("gfx908,gfx908,gfx908,gfx908").run(|| {
        let program = Sketch::program(|s| {
            s.0.output("y", s.input(F32, &[32, 128, 3]).conv(s.input(F32, &[64, 3, 3])).emit())
        });
        let registry = Registry::discover().unwrap();
        let run_on = |ordinal: usize| {
            let device = untuned(&registry.open(&format!("rocm:{ordinal}")).unwrap());
            assert!(
                program.initialize(&device, &Tensors::new()).unwrap().thunks()[0]
                    .algorithm
                    .starts_with("miopen")
            );
            assert_matches_cpu(&program, &compute(&program, &device).unwrap());
        };
        (0..4).for_each(run_on);
        thread::scope(|scope| {
            (0..4).for_each(|ordinal| drop(scope.spawn(move || run_on(ordinal))))
        });
    });
}

#[test]
fn a_target_with_a_feature_that_its_processor_lacks_compiles() {
    double("gfx900:sramecc-:xnack-").run(|| {
        let device = open("rocm").unwrap();
        assert_eq!(device.info().target, "gfx900:sramecc-:xnack-");
        assert_matches_cpu(&every_kind(), &compute(&every_kind(), &device).unwrap());
    });
}

#[test]
fn a_solver_that_fails_to_build_gives_way_to_another_algorithm() {
    let program = Sketch::program(|s| {
        s.0.output("y", s.input(F32, &[2, 16, 2]).conv(s.input(F32, &[4, 3, 2])).emit())
    });
    let failing = "miopenConvolutionForwardCompileSolution:*";
    let run = double("gfx90a").env("ROCM_STANDIN_FAIL", failing).run(|| {
        assert_matches_cpu(&program, &compute(&program, &open("rocm").unwrap()).unwrap());
    });
    let Some(run) = run else { return };
    assert!(run.calls.contains("INJECTED"));
    assert!(!run.calls.contains("miopenConvolutionForwardImmediate"));
}

pub fn assert_gfx1036_is_refused() {
    let (device, program) = (open("rocm:0").unwrap(), every_kind());
    for error in [
        device.blas().unwrap_err(),
        device.dnn().unwrap_err(),
        program.initialize(&device, &data(&program)).unwrap_err(),
    ] {
        let Error::ProviderUnavailable { reason, .. } = &error else { panic!("{error}") };
        assert!(reason.contains("no kernels for gfx1036") && reason.contains("gfx90a"), "{reason}");
    }
}

#[test]
fn a_gpu_without_rocblas_kernels_is_an_error_before_rocblas_is_called() {
    let Some(run) = double("gfx1036").run(|| {
        assert_gfx1036_is_refused();
        assert!(
            open("rocm")
                .unwrap()
                .blas()
                .unwrap_err()
                .to_string()
                .contains("HSA_OVERRIDE_GFX_VERSION=10.3.0")
        );
    }) else {
        return;
    };
    assert!(!run.calls.contains("rocblas_"), "{}", run.calls);
}

#[test]
fn an_empty_tensile_folder_is_named_with_its_variable() {
    double("gfx90a").env("ROCBLAS_TENSILE_LIBPATH", "/nowhere").run(|| {
        let message = open("rocm").unwrap().blas().unwrap_err().to_string();
        assert!(
            message.contains("/nowhere") && message.contains("ROCBLAS_TENSILE_LIBPATH"),
            "{message}"
        );
    });
}

#[test]
fn an_override_from_another_family_is_named_and_not_taken_for_a_lack_of_memory() {
    double("gfx1100").env("HSA_OVERRIDE_GFX_VERSION", "10.3.0").run(|| {
        let error = open("rocm:0").unwrap_err();
        assert!(
            error.to_string().contains("HSA_OVERRIDE_GFX_VERSION=10.3.0")
                && error.code() != "out-of-memory",
            "{error}"
        );
        assert!(open("auto").unwrap().passed_over()[0].reason.contains("HSA_OVERRIDE_GFX_VERSION"));
    });
}

#[test]
fn an_override_within_the_family_works() {
    double("gfx1036").env("HSA_OVERRIDE_GFX_VERSION", "10.3.0").run(|| {
        assert_matches_cpu(&every_kind(), &compute(&every_kind(), &open("rocm").unwrap()).unwrap());
    });
}

#[test]
fn auto_takes_the_good_gpu_behind_an_unusable_integrated_one() {
    double("gfx1036,gfx1100").run(|| {
        let device = open("auto").unwrap();
        assert_eq!((device.name(), device.passed_over()[0].name.as_str()), ("rocm:1", "rocm:0"));
        assert_eq!(open("rocm").unwrap().name(), "rocm:1");
    });
}

#[test]
fn a_failure_of_hip_init_gives_its_code_and_the_libraries_loaded() {
    double("gfx90a").env("ROCM_STANDIN_FAIL", "hipInit:*:101").run(|| {
        let Err(Error::PlatformUnavailable { reason, .. }) = open("rocm") else { panic!() };
        let libraries = std::env::var("ROCM_STANDIN_LIBRARIES").unwrap();
        assert!(
            ["hipInit", "101", "hipErrorInvalidDevice", &libraries]
                .iter()
                .all(|part| reason.contains(part)),
            "{reason}"
        );
    });
}

#[test]
fn a_broken_miopen_leaves_blas_and_fft_working() {
    let hide = r#"folder=$(mktemp -d); trap 'rm -r "$folder"' EXIT
        cp -rs "$ROCM_STANDIN_LIBRARIES"/* "$folder"; rm "$folder"/libMIOpen.so.1; echo junk > "$folder"/libMIOpen.so.1
        LD_LIBRARY_PATH=$folder "$@""#;
    double("gfx90a").through(&["sh", "-c", hide, "sh"]).run(|| {
        let device = open("auto").unwrap();
        let error = device.dnn().unwrap_err();
        assert!(matches!(&error, Error::ProviderUnavailable { reason, .. } if reason.contains("libMIOpen.so.1 does not load")), "{error}");
        let program = Sketch::program(|s| s.0.output("y", s.input(F32, &[4, 8]).rfft(1).irfft(1, 8).matmul(s.input(F32, &[8, 2])).emit()));
        assert_matches_cpu(&program, &compute(&program, &device).unwrap());
    });
}

#[test]
fn a_second_architecture_in_one_process_is_kept_from_rocblas_and_still_computes() {
    double("gfx908,gfx1030").run(|| {
        let program = every_kind();
        for (name, algorithm) in [("rocm:1", "rocblas"), ("rocm:0", "portable")] {
            let device = open(name).unwrap();
            assert!(algorithms(&program, &device)[3].starts_with(algorithm));
            assert_matches_cpu(&program, &compute(&program, &device).unwrap());
        }
    });
}
