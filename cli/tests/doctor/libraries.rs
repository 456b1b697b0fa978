//! Where the vendors' libraries are found, and where their caches go.

use std::fs;
use std::os::unix::fs::symlink;

use crate::machine::{GFX90A, GFX1201, Machine, PACKAGES, assert_capture_agrees};

#[test]
fn a_missing_library_is_an_error_only_if_it_is_vital() {
    let without = |name: &str| Machine::amd(&[GFX90A]).without(&format!("opt/rocm/lib/{name}"));
    without("libamdhip64.so.6").gives(
        "-",
        "error library-missing",
        &["libamdhip64.so.6", "/opt/rocm/lib"],
    );
    without("librocblas.so.4").gives("-", "error library-missing", &["rocBLAS"]);
    without("libMIOpen.so.1").gives("+", "warning library-missing", &["only `dnn` is lost"]);
    Machine::nvidia("580.1", "580.1").without("usr/lib/libcudnn.so.9").gives(
        "+",
        "warning library-missing",
        &["only `dnn` is lost"],
    );
}

#[test]
fn a_library_off_the_loaders_path_is_simply_used() {
    for (folder, variable, value) in [
        ("opt/rocm-6.4.1/lib", "UNUSED", ""),
        ("opt/rocm/core-7.9/lib", "UNUSED", ""),
        ("usr/lib64", "UNUSED", ""),
        ("srv/amd/lib", "ROCM_PATH", "/srv/amd"),
        ("srv/lib", "LD_LIBRARY_PATH", "/none:/srv/lib"),
        ("env/lib", "CONDA_PREFIX", "/env"),
        ("env/lib/python3.12/site-packages/_rocm_sdk_core/lib", "VIRTUAL_ENV", "/env"),
        ("usr/local/lib/python3.12/dist-packages/_rocm_sdk_core/lib", "UNUSED", ""),
        ("home/me/.local/lib/python3.12/site-packages/_rocm_sdk_core/lib", "HOME", "/home/me"),
    ] {
        Machine::amd(&[GFX90A]).moved("opt/rocm/lib", folder).env(variable, value).gives(
            "+",
            "",
            &[],
        );
    }
}

#[test]
fn a_cache_that_cannot_be_written_is_reported() {
    let with_cache = |mode| {
        Machine::amd(&[GFX90A])
            .file("home/file", "")
            .mode("home", mode)
            .env("MIOPEN_USER_DB_PATH", "/home/new/db")
    };
    with_cache(0o555).gives(
        "+",
        "warning cache-not-writable",
        &["/home/new/db", "export MIOPEN_USER_DB_PATH"],
    );
    with_cache(0o777).env("HOME", "/proc").gives("+", "", &[]);
}

#[test]
fn pytorchs_wheel_has_no_versions_in_its_names() {
    let torch = format!("{PACKAGES}/torch");
    let mut machine =
        Machine::amd(&[GFX1201]).moved("opt/rocm/lib", &format!("{torch}/lib")).without("opt");
    for entry in fs::read_dir(machine.path(&format!("{torch}/lib"))).unwrap() {
        let path = entry.unwrap().path();
        fs::rename(&path, path.with_extension("")).unwrap();
    }
    machine = machine.env("VIRTUAL_ENV", "/env");
    machine.gives("+", "", &[]);
    assert_capture_agrees(&machine);

    let version = "cuda: Optional[str] = None\nhip: Optional[str] = '6.1.40091-a8dbc0c19'";
    machine.file(&format!("{torch}/version.py"), version).gives("-", "error runtime-too-old", &[]);
}

#[test]
fn amds_development_wheel_is_passed_over_for_the_rocblas_that_has_kernels() {
    let wheel = |name: &str| format!("{PACKAGES}/_rocm_sdk_{name}/lib");
    let machine = || {
        Machine::amd(&[GFX90A])
            .moved("opt/rocm/lib", &wheel("libraries"))
            .moved(
                &format!("{}/libamdhip64.so.6", wheel("libraries")),
                &format!("{}/libamdhip64.so.6", wheel("core")),
            )
            .file(&format!("{}/libamdhip64.so.6", wheel("devel")), "")
            .file(&format!("{}/librocblas.so.4", wheel("devel")), "")
    };
    machine().env("VIRTUAL_ENV", "/env").gives("+", "", &[]);
    machine().env("ROCM_PATH", &format!("/{PACKAGES}/_rocm_sdk_devel")).gives("+", "", &[]);
}

#[test]
fn a_libcuda_ahead_of_the_drivers_own() {
    let ahead = |folder: &str, full: &str| {
        let machine = Machine::nvidia("590.1", "590.1").file(&format!("{folder}/{full}"), "");
        symlink(full, machine.path(&format!("{folder}/libcuda.so.1"))).unwrap();
        machine.env("LD_LIBRARY_PATH", &format!("/{folder}"))
    };
    ahead("cuda/compat", "libcuda.so.580.1").gives("-", "error driver-mismatch", &["older"]);
    ahead("cuda/compat", "libcuda.so.595.1").gives("+", "", &[]);
    ahead("cuda/lib64/stubs", "libcuda.so").gives("-", "error stub-driver", &["lib64/stubs"]);
}

#[test]
fn nixos_keeps_the_driver_in_a_folder_of_its_own() {
    Machine::nvidia("580.1", "580.1")
        .without("usr/lib/libcuda.so.1")
        .file("run/opengl-driver/lib/libcuda.so.1", "")
        .gives("+", "", &[]);
}

#[test]
fn hipblaslt_is_checked_where_it_is_installed() {
    let with = |target, name| Machine::amd(&[target]).file(&format!("opt/rocm/lib/{name}"), "");
    let kernels = "opt/rocm/lib/hipblaslt/library/TensileLibrary_lazy_gfx90a.dat";
    let whole = with(GFX90A, "libhipblaslt.so.0").file(kernels, "");
    whole.gives("+", "", &[]);
    assert_eq!(whole.library("hipBLASLt"), "/opt/rocm/lib/libhipblaslt.so.0");
    assert_capture_agrees(&whole);
    whole.without(kernels).gives("+", "warning no-kernels-for-target", &["hipBLASLt", "gfx90a"]);
    with(100300, "libhipblaslt.so.0").gives("+", "", &[]);
    with(GFX90A, "libhipblaslt.so.1").gives("+", "warning mixed-versions", &["libhipblaslt.so.0"]);
}

#[test]
fn collectives_are_missed_only_with_several_gpus() {
    let amd = |targets| Machine::amd(targets).without("opt/rocm/lib/librccl.so.1");
    amd(&[GFX90A]).gives("+", "", &[]);
    amd(&[GFX90A, GFX90A]).gives("++", "warning library-missing", &["RCCL", "`collectives`"]);
    assert_eq!(Machine::amd(&[GFX90A]).library("RCCL"), "/opt/rocm/lib/librccl.so.1");

    let two = || Machine::nvidia("580.1", "580.1").node("dev/nvidia1");
    two().gives("++", "warning library-missing", &["nvidia-nccl-cu13"]);
    linked(two(), "usr/lib/libnccl.so.2", "libnccl.so.2.27.3").gives("++", "", &[]);
    linked(two(), "usr/lib/libnccl.so.2", "libnccl.so.2.8.4").gives(
        "++",
        "warning runtime-too-old",
        &["2.8.4"],
    );
}

/// The machine with `soname` as a link to a new file.
fn linked(machine: Machine, soname: &str, target: &str) -> Machine {
    _ = fs::remove_file(machine.path(soname));
    symlink(target, machine.path(soname)).unwrap();
    machine.file(&format!("{}/{target}", soname.rsplit_once('/').unwrap().0), "")
}

#[test]
fn a_file_that_is_not_what_its_name_says_is_reported() {
    let amd = || Machine::amd(&[GFX90A]);
    let nvidia = || Machine::nvidia("580.1", "580.1");
    let rocblas = "opt/rocm/lib/librocblas.so.4";
    linked(amd(), rocblas, "librocblas.so.4.4.60401").gives("+", "", &[]);
    linked(amd(), rocblas, "librocblas.so.3.1").gives(
        "-",
        "error library-broken",
        &["librocblas.so.3.1"],
    );
    amd().file(rocblas, &"a web page ".repeat(9)).gives(
        "-",
        "error library-broken",
        &["no shared library"],
    );
    let cut_short = format!("\x7fELF{}>{}", "\0".repeat(14), "\0".repeat(23) + &"\x01".repeat(30));
    let machine = amd().file("opt/rocm/lib/libamdhip64.so.6", &cut_short);
    if cfg!(target_arch = "x86_64") {
        machine.gives("-", "error library-broken", &["libamdhip64.so.6 is cut short"]);
        assert_capture_agrees(&machine);
    }
    linked(nvidia(), "usr/lib/libcudnn.so.9", "libcudnn.so.8.9.7").gives(
        "+",
        "warning library-broken",
        &["8.9.7"],
    );
    linked(nvidia(), "usr/lib/libcuda.so.1", "stubs/libcuda.so").gives(
        "-",
        "error stub-driver",
        &["remove that link"],
    );

    let for_i386 = format!("\x7fELF{}\x03\0{}", "\0".repeat(14), "\0".repeat(44));
    let machine = nvidia().file("lib32/libcuda.so.1", &for_i386).env("LD_LIBRARY_PATH", "/lib32");
    assert_eq!(machine.library("driver"), "/usr/lib/libcuda.so.1");
}

#[test]
fn a_driver_that_was_copied_without_its_link_has_the_release_of_its_neighbour() {
    let machine = Machine::nvidia("590.1", "590.1")
        .file("compat/libcuda.so.1", "")
        .file("compat/libcuda.so.580.65.06", "")
        .env("LD_LIBRARY_PATH", "/compat");
    machine.gives("-", "error driver-mismatch", &["580.65.06", "590.1"]);
    assert_capture_agrees(&machine);
}

#[test]
fn versions_are_shown_whole() {
    let machine = linked(
        Machine::amd(&[GFX90A]),
        "opt/rocm/lib/libamdhip64.so.6",
        "libamdhip64.so.6.4.60401",
    );
    let report = machine.doctor(machine.root.path(), &[]);
    let version = |name| {
        &report["libraries"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap()["version"]
    };
    assert_eq!([version("HIP"), version("ROCm")], ["6.4.60401", "6.4.1-83"]);
}

#[test]
fn a_stray_wheel_does_not_come_before_the_cuda_toolkit() {
    let nvrtc = "nvidia/cuda_nvrtc/lib/libnvrtc.so.12";
    for packages in
        ["home/me/.local/lib/python3.10/site-packages", "usr/local/lib/python3.10/dist-packages"]
    {
        let machine = Machine::nvidia("580.65.06", "580.65.06")
            .moved("usr/lib/libnvrtc.so.13", "usr/local/cuda-13.0/lib64/libnvrtc.so.13")
            .file(&format!("{packages}/{nvrtc}"), "")
            .env("HOME", "/home/me");
        assert_eq!(machine.library("NVRTC"), "/usr/local/cuda-13.0/lib64/libnvrtc.so.13");
        let machine = machine.without("usr/local/cuda-13.0");
        assert_eq!(machine.library("NVRTC"), format!("/{packages}/{nvrtc}"));
    }
}

#[test]
fn a_stray_wheel_does_not_come_before_amds_wheel_in_an_active_environment() {
    let wheel = "conda/lib/python3.12/site-packages/_rocm_sdk_core/lib";
    for stray in [
        "env/lib64/python3.12/site-packages/_rocm_sdk_core/lib",
        "env/lib/python3.12/site-packages/torch/lib",
    ] {
        let machine = Machine::amd(&[GFX90A])
            .moved("opt/rocm/lib", wheel)
            .file(&format!("{stray}/libamdhip64.so.6"), "")
            .env("VIRTUAL_ENV", "/env")
            .env("CONDA_PREFIX", "/conda");
        assert_eq!(machine.library("HIP"), format!("/{wheel}/libamdhip64.so.6"));
    }
}
