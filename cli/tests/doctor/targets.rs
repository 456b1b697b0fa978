//! Kernels for a GPU's target, and `HSA_OVERRIDE_GFX_VERSION`.

use crate::machine::{GFX90A, GFX1031, GFX1100, GFX1151, GFX1201, Machine, OVERRIDE};

#[test]
fn a_target_without_kernels_is_reported() {
    Machine::amd(&[GFX1031]).gives(
        "-",
        "error no-kernels-for-target",
        &["gfx1030, gfx1100", "VERSION=10.3.0"],
    );
    Machine::amd(&[GFX1100, GFX1031]).gives(
        "+-",
        "error no-kernels-for-target",
        &["VERSION_2=10.3.0"],
    );
    assert!(
        !Machine::amd(&[100100])
            .gives("-", "error no-kernels-for-target", &["gfx1010"])
            .contains(OVERRIDE)
    );
    let redirected = |folder| Machine::amd(&[GFX90A]).env("ROCBLAS_TENSILE_LIBPATH", folder);
    redirected("/elsewhere").gives(
        "-",
        "error no-kernels-for-target",
        &["ROCBLAS_TENSILE_LIBPATH"],
    );
    redirected("/opt/rocm/lib/rocblas/library").gives("+", "", &[]);
}

#[test]
fn an_override_must_be_well_formed_and_of_the_gpus_family() {
    for value in ["gfx1030", "10.3", "\"10.3.0\"", "10.3.0x", "", "10.9.9"] {
        Machine::amd(&[GFX1031]).env(OVERRIDE, value).gives(
            "-",
            "error override-malformed",
            &["VERSION=10.3.0"],
        );
    }
    Machine::amd(&[GFX1031]).env(OVERRIDE, "10.3.0").gives("+", "", &[]);
    Machine::amd(&[100100]).env(OVERRIDE, "10.3.0").gives(
        "-",
        "error override-cross-family",
        &["gfx1010", "gfx1030"],
    );
    let mixed = || Machine::amd(&[GFX1100, GFX1031]);
    mixed().env(OVERRIDE, "10.3.0").gives(
        "-+",
        "error override-cross-family",
        &["export HSA_OVERRIDE_GFX_VERSION_2=10.3.0"],
    );
    mixed()
        .env("HSA_OVERRIDE_GFX_VERSION_2", "10.3.0")
        .env("HSA_OVERRIDE_GFX_VERSION_0", "junk")
        .gives("++", "", &[]);
    // A GPU that is out of reach takes no number.
    mixed().without("dev/dri/renderD128").env("HSA_OVERRIDE_GFX_VERSION_1", "10.3.0").gives(
        "-+",
        "info device-node-missing",
        &[],
    );
}

#[test]
fn missing_kernels_name_the_package_for_the_target() {
    Machine::amd(&[90402]).gives("-", "error no-kernels-for-target", &["amdrocm-gfx942"]);
}

#[test]
fn an_override_is_advised_only_for_the_gpu_that_needs_one() {
    let machine = || Machine::amd(&[GFX1151, GFX1201]).env(OVERRIDE, "12.0.1");
    let findings = "warning override-cross-family";
    let advice = machine().with_kernels("gfx1151").gives("-+", findings, &["unset"]);
    assert!(!advice.contains("11.0.0"), "{advice}");
    machine().gives("-+", findings, &["export HSA_OVERRIDE_GFX_VERSION_1=11.0.0"]);
}

#[test]
fn an_override_may_name_the_newest_families() {
    Machine::amd(&[110701]).with_kernels("gfx1170").env(OVERRIDE, "11.7.0").gives("+", "", &[]);
    Machine::amd(&[120500]).with_kernels("gfx1250").env(OVERRIDE, "12.5.0").gives("+", "", &[]);
}
