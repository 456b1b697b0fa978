//! Following a finding's fix mends the finding, and costs no GPU.

use std::os::unix::fs::symlink;

use serde_json::Value;

use crate::machine::{
    GFX90A, GFX1031, GFX1036, GFX1100, GFX1151, GFX1201, KERNELS, Machine, NODES, OVERRIDE,
};

fn report(machine: &Machine) -> Value {
    machine.doctor(machine.root.path(), &[])
}

fn findings(report: &Value) -> &[Value] {
    report["findings"].as_array().unwrap()
}

#[track_caller]
fn assert_mended(finding: &Value, before: &Value, after: &Value) {
    let story = format!("{finding:#}\nbefore: {before:#}\nafter: {after:#}");
    let is_same = |other: &Value| other["message"] == finding["message"];
    assert!(!findings(after).iter().any(is_same), "it is not mended: {story}");
    for (index, gpu) in before["gpus"].as_array().unwrap().iter().enumerate() {
        assert!(
            gpu["usable"] == false || after["gpus"][index]["usable"] == true,
            "a GPU is lost: {story}"
        );
    }
}

/// Each command in a fix that only sets and unsets variables, and leaves nothing to fill in.
fn variable_commands(finding: &Value) -> Vec<&str> {
    let quoted = finding["fix"].as_str().unwrap().split('`').skip(1).step_by(2);
    let is_about_variables =
        |command: &&str| command.starts_with("unset ") || command.starts_with("export ");
    quoted.filter(is_about_variables).filter(|command| !command.ends_with('=')).collect()
}

fn after(mut machine: Machine, command: &str) -> Machine {
    for statement in command.replace("$(mktemp -d)", "/scratch").split("; ") {
        for word in statement.split(' ').skip(1) {
            machine = match word.split_once('=') {
                Some((name, value)) => machine.env(name, value),
                None => machine.unset(word),
            };
        }
    }
    machine
}

/// Follows each such command of each finding, and then those of the findings that it leaves. Gives
/// the number of commands.
fn follow_all(make: &dyn Fn() -> Machine, steps_left: usize) -> usize {
    let before = report(&make());
    let mut followed = 0;
    for finding in findings(&before) {
        for (number, command) in variable_commands(finding).into_iter().enumerate() {
            assert!(steps_left > 0, "the advice goes in circles: {before:#}");
            let mended = || after(make(), command);
            assert_mended(finding, &before, &report(&mended()));
            let is_first_advice = followed == 0 && number == 0;
            followed += 1 + if is_first_advice { follow_all(&mended, steps_left - 1) } else { 0 };
        }
    }
    followed
}

#[test]
fn each_advice_about_a_variable_helps() {
    let machines: [&[u32]; 7] = [
        &[GFX1031],
        &[GFX1151],
        &[110003],
        &[GFX1100, GFX1031],
        &[GFX1036, GFX1100],
        &[GFX1151, GFX1201],
        &[GFX1031, GFX1151, GFX90A],
    ];
    let settings = [
        ("UNUSED", ""),
        (OVERRIDE, "10.3.0"),
        (OVERRIDE, "11.0.0"),
        (OVERRIDE, "11.0.1"),
        (OVERRIDE, "12.0.1"),
        (OVERRIDE, "gfx1030"),
        (OVERRIDE, "10.9.9"),
        ("HSA_OVERRIDE_GFX_VERSION_1", "9.0.10"),
        ("ROCR_VISIBLE_DEVICES", "7"),
        ("HIP_VISIBLE_DEVICES", ""),
        ("ROCBLAS_TENSILE_LIBPATH", "/elsewhere"),
        ("MIOPEN_USER_DB_PATH", "/sys/db"),
    ];
    let mut followed = 0;
    for targets in machines {
        for (name, value) in settings {
            let machine = || Machine::amd(targets).file("scratch/file", "").mode("scratch", 0o777);
            followed += follow_all(&|| machine().env(name, value), 5);
        }
    }
    followed +=
        follow_all(&|| Machine::nvidia("580.1", "580.1").env("CUDA_VISIBLE_DEVICES", ""), 1);
    assert!(followed > machines.len() * settings.len(), "{followed}");
}

#[test]
fn an_override_is_never_advised_towards_kernels_that_are_missing() {
    let machine = Machine::amd(&[110003]).env(OVERRIDE, "10.3.0");
    let advice = machine.gives("-", "error override-cross-family", &["unset"]);
    assert!(!advice.contains("export"), "{advice}");
}

/// `broken` has a finding with `code`, whose fix has the words `advice`. `follow` does what they say.
#[track_caller]
fn assert_helps(
    broken: Machine,
    code: &str,
    advice: &str,
    follow: impl FnOnce(Machine) -> Machine,
) {
    let before = report(&broken);
    let finding = findings(&before).iter().find(|finding| finding["code"] == code).expect(code);
    assert!(finding["fix"].as_str().unwrap().contains(advice), "{finding:#}");
    let after = report(&follow(broken));
    assert_mended(finding, &before, &after);
    assert!(after["gpus"].as_array().unwrap().iter().all(|gpu| gpu["usable"] == true), "{after:#}");
}

#[test]
fn each_advice_about_amds_files_helps() {
    let amd = || Machine::amd(&[GFX90A]);
    let lib = |name| format!("opt/rocm/lib/{name}");
    let unloaded = amd().moved("sys/class", "unloaded");
    assert_helps(unloaded, "driver-not-loaded", "modprobe amdgpu", |it| {
        it.moved("unloaded", "sys/class")
    });
    assert_helps(amd().without("dev/kfd"), "device-node-missing", "--device /dev/kfd", |it| {
        it.node("dev/kfd")
    });
    let denied = amd().mode("dev/kfd", 0o600);
    if denied.runs_as_another_user() {
        assert_helps(denied, "device-node-permission", "chmod g+rw /dev/kfd", |it| {
            it.mode("dev/kfd", 0o660).joining_group_of("dev/kfd")
        });
    }
    for (name, package) in [("librocblas.so.4", "rocblas"), ("libMIOpen.so.1", "miopen-hip")] {
        assert_helps(amd().without(&lib(name)), "library-missing", package, |it| {
            it.file(&lib(name), "")
        });
    }
    let mixed = amd().moved(&lib("librocblas.so.4"), &lib("librocblas.so.5"));
    assert_helps(mixed, "mixed-versions", "install rocBLAS", |it| {
        it.file(&lib("librocblas.so.4"), "")
    });
    for (code, major) in [("runtime-too-old", 5), ("runtime-too-new", 8)] {
        let other = amd()
            .moved("opt/rocm", "srv/rocm")
            .file(&format!("opt/rocm/lib/libamdhip64.so.{major}"), "");
        assert_helps(other, code, "export ROCM_PATH=", |it| it.env("ROCM_PATH", "/srv/rocm"));
    }
    let bare = amd().without(KERNELS);
    assert_helps(bare, "no-kernels-for-target", "built for gfx90a", |it| it.with_kernels("gfx90a"));
    let ordinal = amd().env("GPU_DEVICE_ORDINAL", "0");
    assert_helps(ordinal, "variable-ignored", "HIP_VISIBLE_DEVICES", |it| {
        it.unset("GPU_DEVICE_ORDINAL").env("HIP_VISIBLE_DEVICES", "0")
    });

    let properties = format!("{NODES}/1/properties");
    let firmware = "sys/bus/pci/devices/0000:01:00.0/fw_version/mes_fw_version";
    let halo = || {
        Machine::amd(&[GFX1151]).with_hip_7("7.1.1").with_kernels("gfx1151").file(firmware, "0x83")
    };
    assert_helps(halo(), "bad-firmware", "another release", |it| it.file(firmware, "0x80"));
    assert_helps(halo(), "known-crash", "7.11 or later", |it| {
        let text = std::fs::read_to_string(it.path(&properties)).unwrap();
        it.file("opt/rocm/.info/version", "7.11.0")
            .file(&properties, &format!("{text}\ncwsr_size 1"))
    });
}

#[test]
fn each_advice_about_nvidias_files_helps() {
    let nvidia = || Machine::nvidia("590.1", "590.1");
    for node in ["dev/nvidiactl", "dev/nvidia-uvm", "dev/nvidia0"] {
        assert_helps(nvidia().without(node), "device-node-missing", "--gpus all", |it| {
            it.node(node)
        });
    }
    let cudnn = "usr/lib/libcudnn.so.9";
    assert_helps(nvidia().without(cudnn), "library-missing", "nvidia-cudnn-cu13", |it| {
        it.file("usr/local/lib/python3.12/dist-packages/nvidia/cudnn/lib/libcudnn.so.9", "")
    });
    let updated = Machine::nvidia("580.1", "590.1");
    assert_helps(updated, "driver-mismatch", "reboot", |it| {
        it.file("sys/module/nvidia/version", "590.1")
    });
    for (code, folder, full) in
        [("driver-mismatch", "compat", "libcuda.so.580.1"), ("stub-driver", "stubs", "libcuda.so")]
    {
        let machine = nvidia().file(&format!("{folder}/{full}"), "");
        symlink(full, machine.path(&format!("{folder}/libcuda.so.1"))).unwrap();
        let machine = machine.env("LD_LIBRARY_PATH", &format!("/{folder}"));
        assert_helps(machine, code, "out of LD_LIBRARY_PATH", |it| it.unset("LD_LIBRARY_PATH"));
    }
}
