//! The live probe of `doctor`, over the stand-ins of `tests/rocm`.

use std::fs;
use std::process::Command;

use serde_json::Value;

/// The exit status and the report, after checking that the user's home was left alone.
fn doctor(mode: &str, variables: &[(&str, &str)], arguments: &[&str]) -> (i32, Value) {
    let home = tempfile::tempdir().unwrap();
    let output = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/rocm/with"))
        .args([
            mode,
            "--gpus",
            "gfx906",
            "--",
            env!("CARGO_BIN_EXE_stream-executor"),
            "doctor",
            "--json",
        ])
        .args(arguments)
        .envs(variables.iter().copied())
        .env("ROCM_STANDIN_HOME", home.path())
        .output()
        .unwrap();
    assert_eq!(fs::read_dir(home).unwrap().count(), 0);
    let report = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    (output.status.code().unwrap(), report)
}

fn failures(report: &Value) -> Vec<&str> {
    let findings = report["findings"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|finding| finding["code"] == "probe-failed");
    findings
        .map(|finding| finding["message"].as_str().unwrap())
        .filter(|message| message.starts_with("rocm"))
        .collect()
}

fn assert_healthy(mode: &str) {
    let (_, report) = doctor(mode, &[], &[]);
    assert_eq!(failures(&report), [""; 0]);
    assert_eq!(
        (&report["gpus"][0]["target"], &report["gpus"][0]["usable"]),
        (&"gfx906".into(), &true.into())
    );
    assert!(
        report["libraries"].as_array().unwrap().iter().any(|library| library["name"] == "rocBLAS"),
        "{report:#}"
    );
}

#[test]
fn a_healthy_gpu_passes_its_probes() {
    assert_healthy("double");
}

#[test]
fn a_failure_of_one_kind_costs_only_that_kind() {
    let (_, report) = doctor("double", &[("ROCM_STANDIN_FAIL", "rocfft_plan_create:*")], &[]);
    assert!(
        matches!(failures(&report)[..], [only] if only.starts_with("rocm:0 fft") && only.contains("rocfft_plan_create")),
        "{report:#}"
    );
    assert_eq!(report["gpus"][0]["usable"], true);
}

#[test]
fn a_child_that_hangs_is_ended_and_reported() {
    // The stand-in opens its log at its first call, and opening a pipe with no reader blocks.
    let folder = tempfile::tempdir().unwrap();
    let pipe = folder.path().join("pipe");
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let (status, report) =
        doctor("double", &[("ROCM_STANDIN_LOG", pipe.to_str().unwrap())], &["--timeout", "1"]);
    assert_eq!((status, failures(&report)), (1, vec!["rocm: the child did not finish in 1s"]));
}

#[test]
#[ignore = "downloads AMD's libraries"]
fn real_libraries_pass_their_probes() {
    assert_healthy("real");
}

#[test]
#[ignore = "downloads AMD's libraries"]
fn real_rocblas_aborts_in_a_child_and_the_doctor_survives() {
    // An index that is there but damaged is more than any look at the files can see.
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("TensileLibrary_lazy_gfx906.dat"), "damaged").unwrap();
    let (status, report) =
        doctor("real", &[("ROCBLAS_TENSILE_LIBPATH", folder.path().to_str().unwrap())], &[]);
    let is_abort = |message: &&str| {
        message.starts_with("rocm:0 blas")
            && message.contains("SIGABRT")
            && message.contains("Tensile")
    };
    assert!(failures(&report).iter().any(is_abort), "{report:#}");
    assert_eq!((status, &report["gpus"][0]["usable"]), (1, &false.into()));
}
