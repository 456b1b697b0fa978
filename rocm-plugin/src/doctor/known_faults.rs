//! Releases of ROCm, the kernel and the firmware that start, and are known to fail later.

use stream_executor_gpu::system::System;
use stream_executor_sdk::Diagnosis;
use stream_executor_sdk::Severity::{Info, Warning};

use super::installation::Installation;
use super::{GpuState, VENDOR};

const STRIX_HALO: &str = "gfx1151";
/// The version of the GPU's scheduler firmware, below its card's folder.
pub(super) const MES_VERSION: &str = "fw_version/mes_fw_version";
const BAD_MES_VERSION: u64 = 0x83;

pub(super) fn check(
    system: &System<'_>,
    installation: &Installation,
    gpus: &[GpuState<'_>],
    diagnosis: &mut Diagnosis,
) {
    let usable = || gpus.iter().filter(|gpu| gpu.is_listed && gpu.can_compute);
    for gpu in usable().filter(|gpu| gpu.processor == STRIX_HALO) {
        check_register_count(installation, gpu, diagnosis);
        check_firmware(system, gpu, diagnosis);
    }
    if installation.hip_version() == Some([7, 2]) && usable().next().is_some() {
        let message = "HIP 7.2 is reported to replay some graphs wrongly. Each graph is checked at \
                       initialize, but a fault that comes and goes can pass that check";
        let fix = "if answers are wrong or vary, run with `--no-graphs` (`Options::graphs(false)`)";
        diagnosis.report(Info, "graph-replay", message, fix);
    }
}

/// With too low a count of its registers, the runtime leaves too little room to suspend a kernel.
/// The right size has to come from the kernel driver, to a runtime that asks for it.
fn check_register_count(
    installation: &Installation,
    gpu: &GpuState<'_>,
    diagnosis: &mut Diagnosis,
) {
    let is_affected = |release: &[u64; 2]| *release < [7, 2] || matches!(release, [7, 9 | 10]);
    let mut causes = Vec::new();
    let mut fixes = Vec::new();
    if let Some([major, minor]) = installation.release().filter(is_affected) {
        causes.push(format!("ROCm {major}.{minor} has a wrong count of its registers"));
        fixes.push("install ROCm 7.2, or 7.11 or later");
    }
    if !gpu.node.properties.contains_key("cwsr_size") {
        causes.push("the kernel driver does not export `cwsr_size`".to_owned());
        fixes.push("install a Linux kernel whose KFD topology has `cwsr_size`");
    }
    if !causes.is_empty() {
        let message = format!("work on {STRIX_HALO} can crash, since {}", causes.join(", and "));
        diagnosis.report(Warning, "known-crash", message, fixes.join(", and "));
    }
}

fn check_firmware(system: &System<'_>, gpu: &GpuState<'_>, diagnosis: &mut Diagnosis) {
    for card in system.cards(VENDOR).iter().filter(|card| gpu.node.is_on(card)) {
        let text = system.read(card.folder().join(MES_VERSION)).unwrap_or_default();
        if u64::from_str_radix(text.trim_start_matches("0x"), 16) == Ok(BAD_MES_VERSION) {
            let message = format!(
                "{card} has the MES firmware {BAD_MES_VERSION:#x}, with which {STRIX_HALO} hangs \
                 or gets memory access faults"
            );
            let fix =
                "install another release of linux-firmware or amdgpu-dkms-firmware, and reboot";
            diagnosis.report(Warning, "bad-firmware", message, fix);
        }
    }
}
