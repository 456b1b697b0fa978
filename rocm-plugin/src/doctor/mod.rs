//! Works out from files and variables what the ROCm runtime will do, stage by stage as it does.

mod capture;
mod installation;
mod known_faults;
mod libraries;
mod topology;
mod visibility;

use std::env;

use installation::Installation;
use stream_executor_gpu::Doctor;
use stream_executor_gpu::system::{Access, Advice, System};
use stream_executor_sdk::Severity::{self, Error, Info, Warning};
use stream_executor_sdk::{Diagnosis, GpuReport};
use topology::Node;

use crate::target::{self, Relative};

pub(crate) const DOCTOR: Doctor = Doctor { diagnose, capture: capture::capture };

const VENDOR: u32 = 0x1002;
const OVERRIDE: &str = "HSA_OVERRIDE_GFX_VERSION";

/// What the runtime will have made of one GPU, after the stages of its start that have been
/// checked.
struct GpuState<'a> {
    node: &'a Node,
    processor: String,
    /// The processor that the runtime takes the GPU for, after any override.
    effective: String,
    /// The runtime's number for its node, unless its render node is out of reach.
    number: Option<usize>,
    /// Whether the runtime still lists the GPU after those stages.
    is_listed: bool,
    can_compute: bool,
    /// Whether this is an integrated GPU beside a discrete one, which few would miss.
    is_secondary: bool,
}

impl GpuState<'_> {
    fn severity(&self) -> Severity {
        if self.is_secondary { Warning } else { Error }
    }
}

fn diagnose(system: &System<'_>) -> Diagnosis {
    let mut diagnosis = Diagnosis::default();
    let nodes = topology::nodes(system);
    diagnosis.checked.push("the PCI bus and the KFD topology".to_owned());
    check_driver(system, &nodes, &mut diagnosis);
    if !nodes.iter().any(Node::is_gpu) {
        diagnosis.libraries = libraries::installed(system);
        return diagnosis;
    }
    let checked = [
        "access to /dev/kfd and the render nodes",
        "overrides and visibility variables",
        "the libraries, their versions, and the kernels of rocBLAS and hipBLASLt",
        "MIOpen's folders",
    ];
    diagnosis.checked.extend(checked.map(String::from));

    let (mut gpus, can_open) = check_access(system, &nodes, &mut diagnosis);
    let can_start = check_overrides(system, &mut gpus, &mut diagnosis) && can_open;
    let order = check_visibility(&mut gpus, &mut diagnosis);
    libraries::check(system, &mut gpus, &mut diagnosis);

    for (index, gpu) in gpus.into_iter().enumerate() {
        let mut report = GpuReport::default();
        if can_start && gpu.is_listed {
            report.ordinal = order.iter().position(|&listed| listed == index);
        }
        report.usable = report.ordinal.is_some() && gpu.can_compute;
        report.target = gpu.processor;
        report.effective_target = gpu.effective;
        diagnosis.gpus.push(report);
    }
    diagnosis
}

fn check_driver(system: &System<'_>, nodes: &[Node], diagnosis: &mut Diagnosis) {
    if nodes.is_empty() && system.is_wsl() {
        let message =
            "this is WSL, where the GPU's driver is that of Windows, and there is no /dev/kfd";
        let fix =
            "install no Linux driver; update the Windows one, and use the vendor's build for WSL";
        return diagnosis.report(Info, "wsl", message, fix);
    }
    for card in system.cards(VENDOR) {
        // The old driver is for cards that ROCm has never run on.
        let severity = if card.driver.as_deref() == Some("radeon") { Info } else { Error };
        if nodes.is_empty() {
            let fix = "`sudo modprobe amdgpu`; if that fails, `grep -r amdgpu /etc/modprobe.d /proc/cmdline` shows a blacklist";
            diagnosis.report(
                severity,
                "driver-not-loaded",
                format!("{card} is an AMD GPU, but there is no {}", topology::NODES),
                fix,
            );
        } else if nodes.iter().all(Node::is_readable)
            && !nodes.iter().any(|node| node.is_gpu() && node.is_on(&card))
        {
            let fix = "`sudo dmesg | grep -iE 'kfd|amdgpu'` says why; a slot without PCIe atomics, or a kernel older than the GPU, is usual";
            diagnosis.report(
                severity,
                "gpu-not-in-topology",
                format!("{card} is an AMD GPU, but the KFD driver has no node for it"),
                fix,
            );
        }
    }
}

/// The GPUs, and whether the runtime gets past opening their nodes.
fn check_access<'a>(
    system: &System<'_>,
    nodes: &'a [Node],
    diagnosis: &mut Diagnosis,
) -> (Vec<GpuState<'a>>, bool) {
    const CONTAINER: &str =
        "in a container, add `--device /dev/kfd --device /dev/dri`; else `sudo udevadm trigger`";
    let kfd = system.access("/dev/kfd");
    if kfd == Access::Absent {
        diagnosis.report(
            Error,
            "device-node-missing",
            "the driver is loaded, but /dev/kfd is missing or barred",
            CONTAINER,
        );
    }
    let mut denied = vec![("/dev/kfd".to_owned(), kfd.clone())];
    let has_discrete = nodes.iter().any(|node| node.is_gpu() && !node.is_integrated());
    let mut gpus = Vec::new();
    let mut next_number = 0;
    for node in nodes.iter().filter(|node| node.is_readable()) {
        let access =
            if node.is_gpu() { system.access(&node.render_node()) } else { Access::Granted };
        let mut number = None;
        if access != Access::Absent {
            number = Some(next_number);
            next_number += 1;
        }
        if node.is_gpu() {
            let processor = node.processor();
            let is_secondary = has_discrete && node.is_integrated();
            gpus.push(GpuState {
                node,
                effective: processor.clone(),
                processor,
                number,
                is_listed: number.is_some(),
                can_compute: true,
                is_secondary,
            });
            // Nodes that are denied in the same way have one cause, which is reported once.
            if denied.iter().all(|(_, known)| *known != access) {
                denied.push((node.render_node(), access));
            }
        }
    }
    let advice: Vec<_> = denied.iter().filter_map(|(node, access)| access.advice(node)).collect();
    for Advice { message, fix } in &advice {
        diagnosis.report(
            Error,
            "device-node-permission",
            format!("{message}. That stops the runtime for every GPU"),
            fix,
        );
    }
    let missing: Vec<_> =
        gpus.iter().filter(|gpu| !gpu.is_listed).map(|gpu| gpu.node.render_node()).collect();
    if let [first, rest @ ..] = &missing[..] {
        // Giving a container some of the GPUs is done by leaving the others' nodes out.
        let severity =
            if gpus.iter().any(|gpu| gpu.is_listed && !gpu.is_secondary) { Info } else { Error };
        let others =
            if rest.is_empty() { String::new() } else { format!(", as for {} more", rest.len()) };
        diagnosis.report(
            severity,
            "device-node-missing",
            format!("{first} is missing or barred, so its GPU is left out{others}"),
            CONTAINER,
        );
    }
    (gpus, kfd == Access::Granted && advice.is_empty())
}

/// An override that has a GPU run the code of another family.
struct CrossFamilyOverride {
    /// The GPU's index.
    index: usize,
    /// The variable's name.
    name: String,
    value: String,
    fix: String,
}

/// Applies the overrides, and says whether the runtime survives them.
fn check_overrides(
    system: &System<'_>,
    gpus: &mut [GpuState<'_>],
    diagnosis: &mut Diagnosis,
) -> bool {
    let installation = Installation::new(system);
    let is_mixed = gpus.iter().any(|gpu| gpu.processor != gpus[0].processor);
    let mut survives = true;
    let mut crossed = Vec::new();
    for (index, gpu) in gpus.iter_mut().enumerate() {
        let Some(number) = gpu.number else { continue };
        let set = |name: String| {
            env::var_os(&name).map(|value| (name, value.to_string_lossy().into_owned()))
        };
        let Some((name, value)) =
            set(format!("{OVERRIDE}_{number}")).or_else(|| set(OVERRIDE.to_owned()))
        else {
            continue;
        };
        let would_help = |relative: &Relative| {
            installation.as_ref().is_none_or(|it| {
                !it.has_kernels(system, &gpu.processor)
                    && it.has_kernels(system, relative.processor)
            })
        };
        let relative = target::relative(&gpu.processor).filter(would_help);
        let fix = match relative.map(|relative| relative.version) {
            // The plain variable would apply to the other GPUs too.
            Some(version) if is_mixed && name == OVERRIDE => {
                format!("`unset {name}; export {name}_{number}={version}`")
            }
            Some(version) => format!("`export {name}={version}`, or `unset {name}`"),
            None => format!("`unset {name}`"),
        };
        match target::overridden(&value) {
            None => {
                survives = false;
                gpu.can_compute = false;
                let message = format!(
                    "{name} is {value:?}, not three numbers as in 10.3.0, so the runtime finds no GPU"
                );
                diagnosis.report(Error, "override-malformed", message, fix);
            }
            Some(effective) if !target::is_known(&effective) => {
                gpu.is_listed = false;
                let message = format!(
                    "{name}={value} means {effective}, which is no GPU, so the runtime drops those it applies to"
                );
                diagnosis.report(gpu.severity(), "override-malformed", message, fix);
            }
            Some(effective) => {
                gpu.can_compute =
                    gpu.processor.is_empty() || target::runs_code_of(&gpu.processor, &effective);
                gpu.effective = effective;
                if !gpu.can_compute {
                    crossed.push(CrossFamilyOverride { index, name, value, fix });
                }
            }
        }
    }
    for CrossFamilyOverride { index, name, value, mut fix } in crossed {
        let helped = gpus
            .iter()
            .filter(|gpu| gpu.can_compute && gpu.effective != gpu.processor)
            .filter_map(|gpu| gpu.number);
        let per_node: Vec<_> =
            helped.map(|number| format!("{OVERRIDE}_{number}={value}")).collect();
        if name == OVERRIDE && !per_node.is_empty() {
            fix = format!("`unset {OVERRIDE}; export {}`", per_node.join(" "));
        }
        let GpuState { processor, effective, .. } = &gpus[index];
        let message = format!(
            "{name}={value} has a {processor} run code for {effective}, which is another family; it starts, and then fails or crashes"
        );
        diagnosis.report(gpus[index].severity(), "override-cross-family", message, fix);
    }
    survives
}

/// The GPUs that HIP lists, in its order.
fn check_visibility(gpus: &mut [GpuState<'_>], diagnosis: &mut Diagnosis) -> Vec<usize> {
    let mut order: Vec<_> = (0..gpus.len()).filter(|&index| gpus[index].is_listed).collect();
    for (variable, value) in visibility::filters() {
        let uuids: Vec<_> = order.iter().map(|&index| gpus[index].node.uuid()).collect();
        let kept: Vec<_> = visibility::apply(variable, &value, &uuids)
            .into_iter()
            .map(|place| order[place])
            .collect();
        if kept.is_empty() && !order.is_empty() {
            let message = format!(
                "{variable}={value:?} hides every GPU; it can choose among {}, counted from 0",
                order.len()
            );
            diagnosis.report(Error, "devices-hidden", message, format!("`unset {variable}`"));
        }
        order = kept;
    }
    for (index, gpu) in gpus.iter_mut().enumerate() {
        gpu.is_listed &= order.contains(&index);
    }
    // With nothing else to run on, an integrated GPU is the one that the user wants.
    if gpus.iter().all(|gpu| gpu.is_secondary || !gpu.is_listed) {
        for gpu in gpus.iter_mut() {
            gpu.is_secondary = false;
        }
    }
    if env::var_os("GPU_DEVICE_ORDINAL").is_some() {
        let message = "GPU_DEVICE_ORDINAL is set, but HIP ignores it";
        diagnosis.report(
            Warning,
            "variable-ignored",
            message,
            "use HIP_VISIBLE_DEVICES in its place",
        );
    }
    order
}
