//! Drivers, device nodes, and which GPUs a process sees.

use std::os::unix::fs::{MetadataExt, symlink};

use crate::machine::{GFX90A, GFX1036, GFX1100, Machine, NODES};

#[test]
fn a_machine_with_no_gpu_or_with_healthy_ones_has_no_error() {
    Machine::bare().card(1, "0x8086").gives("", "info no-gpu", &[]);
    Machine::bare().card(1, "0x1002").node("dev/dxg").gives("", "info wsl", &["Windows"]);
    Machine::amd(&[GFX90A, GFX1100]).gives("++", "", &[]);
    Machine::nvidia("580.1", "580.1").gives("+", "", &[]);
}

#[test]
fn a_card_without_its_driver_or_its_node() {
    Machine::amd(&[GFX90A]).without("sys/class").gives(
        "",
        "error driver-not-loaded",
        &["0000:01:00.0", "modprobe amdgpu"],
    );
    Machine::bare().card(1, "0x10de").gives("", "error driver-not-loaded", &["modprobe nvidia"]);
    Machine::amd(&[GFX90A]).card(7, "0x1002").gives(
        "+",
        "error gpu-not-in-topology",
        &["0000:07:00.0"],
    );

    // An audio function, a card that a virtual machine has, and one that a container cannot read.
    let other = "sys/bus/pci/devices/0000:07:00.0";
    Machine::amd(&[GFX90A]).card(7, "0x1002").file(&format!("{other}/class"), "0x040300").gives(
        "+",
        "",
        &[],
    );
    let passed = Machine::amd(&[GFX90A]).card(7, "0x1002");
    symlink("../drivers/vfio-pci", passed.path(&format!("{other}/driver"))).unwrap();
    passed.gives("+", "", &[]);
    Machine::amd(&[GFX90A, GFX90A]).mode(&format!("{NODES}/2/properties"), 0).gives("+", "", &[]);
}

#[test]
fn a_device_node_that_is_missing_or_denied_is_reported() {
    let two = || Machine::amd(&[GFX90A, GFX90A]);
    two().without("dev/kfd").gives("--", "error device-node-missing", &["--device /dev/kfd"]);
    two().without("dev/dri").gives("--", "error device-node-missing", &["renderD128"]);
    two().without("dev/dri/renderD128").gives("-+", "info device-node-missing", &[]);
    Machine::nvidia("580.1", "580.1").without("dev/nvidiactl").gives(
        "-",
        "error device-node-missing",
        &["--gpus all"],
    );

    let denied = two().mode("dev/dri/renderD129", 0o444).env("ROCR_VISIBLE_DEVICES", "0");
    let group = format!("--group-add {}", denied.path("dev/kfd").metadata().unwrap().gid());
    denied.gives("--", "error device-node-permission", &["renderD129", &group]);
    two().node("dev/dri/renderD140").mode("dev/dri/renderD140", 0).gives("++", "", &[]);
}

#[test]
fn variables_that_hide_gpus_are_reported() {
    let two = |name, value| Machine::amd(&[GFX90A, GFX90A]).env(name, value);
    two("CUDA_VISIBLE_DEVICES", "").gives(
        "--",
        "error devices-hidden",
        &["unset CUDA_VISIBLE_DEVICES"],
    );
    two("ROCR_VISIBLE_DEVICES", "1").env("HIP_VISIBLE_DEVICES", "1").gives(
        "--",
        "error devices-hidden",
        &["unset HIP_VISIBLE_DEVICES"],
    );
    two("ROCR_VISIBLE_DEVICES", "1")
        .env("HIP_VISIBLE_DEVICES", "0")
        .env("CUDA_VISIBLE_DEVICES", "")
        .gives("-+", "", &[]);
    two("GPU_DEVICE_ORDINAL", "9").gives("++", "warning variable-ignored", &[]);
    Machine::nvidia("580.1", "580.1").env("CUDA_VISIBLE_DEVICES", "1").gives(
        "-",
        "error devices-hidden",
        &[],
    );
    Machine::nvidia("580.1", "580.1").env("CUDA_VISIBLE_DEVICES", "0").gives("+", "", &[]);
}

#[test]
fn an_unusable_integrated_gpu_is_only_a_warning_beside_a_discrete_one() {
    Machine::amd(&[GFX1036, GFX1100]).gives("-+", "warning integrated-gpu", &["gfx1036"]);
    Machine::amd(&[GFX1036, GFX1100]).env("HIP_VISIBLE_DEVICES", "1").gives("-+", "", &[]);
    Machine::amd(&[GFX1036]).gives("-", "error no-kernels-for-target", &[]);
}

#[test]
fn odd_files_make_no_noise() {
    Machine::amd(&[GFX90A; 11])
        .file(
            &format!("{NODES}/0/properties"),
            "cpu_cores_count 8\nsimd_count -1\n\nnew key 7\nhive_id 99999999999999999999999\n\0",
        )
        .file(&format!("{NODES}/notes"), "")
        .file("sys/bus/pci/devices/odd/vendor", "unknown")
        .file("opt/rocm/.info/version", "")
        .without("dev/dri/renderD137")
        .gives("+++++++++-+", "info device-node-missing", &[]);
}

#[test]
fn a_node_that_its_driver_refuses_points_to_the_kernels_log() {
    // Opening a folder to write fails, and not for want of permission.
    let machine = Machine::amd(&[GFX90A]).without("dev/kfd").file("dev/kfd/entry", "");
    let advice = machine.gives("-", "error device-node-permission", &["dmesg"]);
    assert!(!advice.contains("usermod"), "{advice}");
}

#[test]
fn cuda_needs_the_nodes_of_unified_memory_and_of_some_gpu() {
    let nvidia = || Machine::nvidia("580.1", "580.1");
    let without = nvidia().without("dev/nvidia-uvm");
    without.gives("-", "error device-node-missing", &["/dev/nvidia-uvm"]);
    without.file("usr/bin/nvidia-modprobe", "").gives("+", "", &[]);
    nvidia().without("dev/nvidia0").gives("", "error device-node-missing", &["/dev/nvidia0"]);
    for node in ["dev/nvidia-uvm", "dev/nvidia0"] {
        nvidia().mode(node, 0o444).gives("-", "error device-node-permission", &[node]);
    }
}
