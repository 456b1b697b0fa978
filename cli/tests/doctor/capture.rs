//! `--capture`, which copies a machine's files for a bug report.

use std::process::Command;

use crate::machine::{GFX1031, GFX1100, Machine, codes};

#[test]
fn a_capture_gives_the_same_findings_and_names_nobody() {
    let machine = Machine::amd(&[GFX1100, GFX1031])
        .without("opt/rocm/lib/libMIOpen.so.1")
        .moved("opt/rocm", "home/someone/rocm")
        .env("ROCM_PATH", "/home/someone/rocm");
    let outside = Machine::bare().mode("", 0o777);
    let copy = outside.path("copy");
    let original = machine.doctor(machine.root.path(), &["--capture", copy.to_str().unwrap()]);
    let again = outside.doctor(&copy, &[]);
    assert_eq!(again["gpus"], original["gpus"]);
    assert_eq!(codes(&again), ["no-kernels-for-target", "library-missing"]);
    assert_eq!(codes(&again), codes(&original));

    let search = Command::new("sh")
        .args(["-c", "find . && grep -r ''"])
        .current_dir(&copy)
        .output()
        .unwrap();
    let everything = String::from_utf8(search.stdout).unwrap();
    assert!(
        everything.contains("gfx_target_version 100301")
            && !everything.contains("someone")
            && !everything.contains("987654321")
    );
}
