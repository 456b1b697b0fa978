//! Releases that do not fit together, or that have known faults.

use std::fs;

use crate::machine::{GFX90A, GFX1151, Machine, NODES, assert_capture_agrees};

#[test]
fn versions_that_do_not_fit_together_are_reported() {
    let renamed = |from: &str, to: &str| {
        Machine::amd(&[GFX90A])
            .moved(&format!("opt/rocm/lib/{from}"), &format!("opt/rocm/lib/{to}"))
    };
    renamed("librocblas.so.4", "librocblas.so.5").gives(
        "-",
        "error mixed-versions",
        &["librocblas.so.5", "librocblas.so.4"],
    );
    Machine::amd(&[GFX90A]).file("opt/rocm-5.7.0/lib/librocblas.so.3", "").gives("+", "", &[]);

    renamed("libamdhip64.so.6", "libamdhip64.so.5").gives(
        "-",
        "error runtime-too-old",
        &["ROCm 5", "6 or 7"],
    );
    let newer_gpu = |release| Machine::amd(&[120001]).file("opt/rocm/.info/version", release);
    newer_gpu("6.1.2").gives("-", "error runtime-too-old", &["gfx1201", "6.2"]);
    newer_gpu("6.2.0").gives("+", "", &[]);

    Machine::nvidia("580.1", "580.2").gives("-", "error driver-mismatch", &["580.1", "580.2"]);
    Machine::nvidia("570.1", "570.1").gives(
        "-",
        "error driver-mismatch, error driver-mismatch, warning driver-mismatch",
        &["580"],
    );
}

#[test]
fn rocm_10_has_hip_7_and_comes_before_7_14() {
    let machine = Machine::amd(&[GFX90A])
        .with_hip_7("10.0.0")
        .moved("opt/rocm", "opt/new")
        .moved("opt/new", "opt/rocm/core-10.0")
        .file("opt/rocm/core-7.14/lib/libamdhip64.so.7", "")
        .file("opt/rocm/core-7.14/.info/version", "7.14.0");
    machine.gives("+", "", &[]);
    assert_eq!(machine.library("HIP"), "/opt/rocm/core-10.0/lib/libamdhip64.so.7");
    machine
        .moved("opt/rocm/core-10.0/lib/librocfft.so.0", "opt/rocm/core-7.14/lib/librocfft.so.0")
        .gives("+", "warning mixed-versions", &["core-7.14", "amdrocm"]);
}

#[test]
fn a_newer_hip_is_named() {
    Machine::amd(&[GFX90A])
        .moved("opt/rocm/lib/libamdhip64.so.6", "opt/rocm/lib/libamdhip64.so.8")
        .gives("-", "error runtime-too-new", &["libamdhip64.so.8", "HIP 8"]);
}

#[test]
fn hip_7_2_is_told_of_no_graphs() {
    let machine = |release| Machine::amd(&[GFX90A]).with_hip_7(release);
    machine("7.2.4").gives("+", "info graph-replay", &["--no-graphs"]);
    machine("7.1.1").gives("+", "", &[]);
    machine("7.14.0").gives("+", "", &[]);
}

#[test]
fn strix_halo_needs_its_runtime_its_kernel_and_its_firmware() {
    let old_kernel = |release| Machine::amd(&[GFX1151]).with_hip_7(release).with_kernels("gfx1151");
    let new_kernel = |release| {
        let machine = old_kernel(release);
        let properties = format!("{NODES}/1/properties");
        let text = fs::read_to_string(machine.path(&properties)).unwrap();
        machine.file(&properties, &format!("{text}\ncwsr_size 19185664"))
    };
    new_kernel("7.11.0").gives("+", "", &[]);
    new_kernel("7.2.0").gives("+", "info graph-replay", &[]);
    new_kernel("7.1.1").gives("+", "warning known-crash", &["ROCm 7.1"]);
    new_kernel("7.10.0").gives("+", "warning known-crash", &["ROCm 7.10"]);
    old_kernel("7.11.0").gives("+", "warning known-crash", &["cwsr_size"]);

    let with_firmware = |release, version| {
        let file = "sys/bus/pci/devices/0000:01:00.0/fw_version/mes_fw_version";
        new_kernel(release).file(file, version)
    };
    with_firmware("7.11.0", "0x00000083").gives("+", "warning bad-firmware", &["0x83"]);
    with_firmware("7.11.0", "0x00000080").gives("+", "", &[]);
    assert_capture_agrees(&with_firmware("7.1.1", "0x00000083"));
}
