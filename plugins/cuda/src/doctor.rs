//! Works out from files and variables whether CUDA will start, and what it will lack.

use std::path::Path;
use std::{env, io};

use stream_executor_gpu::Doctor;
use stream_executor_gpu::system::{Access, Advice, Capture, Located, System, entries, file_name};
use stream_executor_sdk::Severity::{Error, Warning};
use stream_executor_sdk::{Diagnosis, GpuReport, Kind, LibraryReport};

use crate::driver;
use crate::install::{COMPONENTS, Component, NCCL};

pub(crate) const DOCTOR: Doctor = Doctor { diagnose, capture };

const VENDOR: u32 = 0x10de;
const MODULE: &str = "/sys/module/nvidia/version";
const CONTROL: &str = "/dev/nvidiactl";
const UNIFIED_MEMORY: &str = "/dev/nvidia-uvm";
/// Where it is installed, the driver's library has it make the nodes that are missing.
const NODE_MAKER: &str = "/usr/bin/nvidia-modprobe";
const MIN_NCCL: [u64; 2] = [2, 14];
const LEAVE_FOLDER_OUT: &str = "take its folder out of LD_LIBRARY_PATH and /etc/ld.so.conf.d";
/// The first drivers for CUDA 12 and for CUDA 13.
const FIRST_DRIVERS: [u64; 2] = [525, 580];

/// The version of the kernel module, if it is loaded.
fn module_version(system: &System<'_>) -> Option<String> {
    system.read(MODULE).or_else(|| {
        let text = system.read("/proc/driver/nvidia/version")?;
        let is_version = |word: &&str| {
            word.contains('.') && word.chars().all(|c| c.is_ascii_digit() || c == '.')
        };
        text.split_whitespace().find(is_version).map(str::to_owned)
    })
}

/// The nodes `/dev/nvidiaN`, one for each GPU that this machine or container has.
fn gpu_nodes(system: &System<'_>) -> Vec<String> {
    let names = entries(&system.path("/dev")).into_iter().map(|path| file_name(&path));
    let is_gpu = |name: &String| {
        name.strip_prefix("nvidia").is_some_and(|number| number.parse::<u32>().is_ok())
    };
    names.filter(is_gpu).map(|name| format!("/dev/{name}")).collect()
}

fn diagnose(system: &System<'_>) -> Diagnosis {
    let mut diagnosis = Diagnosis::default();
    let module = module_version(system);
    let control = system.access(CONTROL);
    diagnosis.checked.push("the PCI bus and the kernel module".to_owned());
    let driver = driver::search(system).locate(system, &[driver::SONAME]);
    let is_wsl = system.is_wsl() && driver.is_some();
    if module.is_none() && control == Access::Absent && !is_wsl {
        let cards = if system.is_wsl() { Vec::new() } else { system.cards(VENDOR) };
        for card in cards {
            let fix = "`sudo modprobe nvidia`; if that fails, install NVIDIA's driver and reboot";
            diagnosis.report(
                Error,
                "driver-not-loaded",
                format!("{card} is an NVIDIA GPU, but the nvidia module is not loaded"),
                fix,
            );
        }
        return diagnosis;
    }
    let checked = [
        "access to the device nodes",
        "CUDA_VISIBLE_DEVICES",
        "the libraries, and their versions against the driver's",
    ];
    diagnosis.checked.extend(checked.map(String::from));

    if !is_wsl {
        check_nodes(system, &mut diagnosis);
    }
    let mut count = gpu_nodes(system).len();
    if count == 0 && system.path(NODE_MAKER).exists() {
        count = system.cards(VENDOR).len();
    }
    if let Ok(list) = env::var("CUDA_VISIBLE_DEVICES") {
        // An entry that is not a number may be a UUID, which only the driver can match.
        let first = list.split(',').next().unwrap_or_default().trim();
        let is_out_of_range = |index: i64| index < 0 || (count > 0 && index >= count as i64);
        if first.is_empty() || first.parse().is_ok_and(is_out_of_range) {
            diagnosis.report(
                Error,
                "devices-hidden",
                format!("CUDA_VISIBLE_DEVICES={list:?} hides every GPU"),
                "`unset CUDA_VISIBLE_DEVICES`",
            );
        }
    }

    match &driver {
        None => {
            let miss = driver::search(system).describe_miss(system, &[driver::SONAME]);
            diagnosis.report(
                Error,
                "library-missing",
                format!("the driver's library is missing: {miss}"),
                driver::FIX,
            );
        }
        Some(driver)
            if is_in_stubs(&driver.path)
                || driver.path.canonicalize().is_ok_and(|it| is_in_stubs(&it)) =>
        {
            let path = system.shown(&driver.path);
            let message =
                format!("{} is the toolkit's stub, which is only for linking", path.display());
            let fix = if is_in_stubs(&driver.path) { LEAVE_FOLDER_OUT } else { "remove that link" };
            diagnosis.report(Error, "stub-driver", message, fix);
        }
        Some(soname) => {
            let driver = &with_release_in_name(soname);
            if let Some(Advice { message, fix }) = soname.defect(system, driver::FIX) {
                diagnosis.report(Error, "library-broken", message, fix);
            }
            let version = driver.version();
            diagnosis.libraries.push(LibraryReport::new(
                "driver",
                system.shown(&soname.path),
                &*version,
            ));
            // A bare soname tells no version.
            let release = driver.numbers().first().copied().filter(|&release| release > 1);
            if let Some(module) = module
                && release.is_some()
            {
                check_module(system, driver, &module, &mut diagnosis);
            }
            let major = release.map_or(13, |release| {
                11 + FIRST_DRIVERS.iter().filter(|&&first| release >= first).count() as i32
            });
            if major < 12 {
                let message =
                    format!("the driver is {version}, but CUDA 12 needs {}", FIRST_DRIVERS[0]);
                diagnosis.report(
                    Error,
                    "driver-mismatch",
                    message,
                    "install a newer driver from NVIDIA",
                );
            }
            for component in COMPONENTS {
                let is_needed = component.name != NCCL.name || count > 1;
                let sonames = component.sonames_for(major.max(12));
                if is_needed || component.search(system).locate(system, sonames).is_some() {
                    check_component(system, component, major.max(12), &version, &mut diagnosis);
                }
            }
        }
    }

    // Only the driver knows the GPUs' targets and their order, so a probe fills those in.
    let usable = diagnosis.findings.iter().all(|finding| finding.severity != Error);
    for ordinal in 0..count {
        let mut gpu = GpuReport::default();
        gpu.ordinal = usable.then_some(ordinal);
        gpu.usable = usable;
        diagnosis.gpus.push(gpu);
    }
    diagnosis
}

/// CUDA needs the control node, that of unified memory, and one for some GPU.
fn check_nodes(system: &System<'_>, diagnosis: &mut Diagnosis) {
    let mut gpus = gpu_nodes(system);
    if gpus.is_empty() {
        gpus.push("/dev/nvidia0".to_owned());
    }
    let are_made_at_first_use = system.path(NODE_MAKER).exists();
    let opens = |node: &String| system.access(node) == Access::Granted;
    // Leaving some GPUs' nodes closed is how a machine is shared.
    let gpu = gpus.iter().find(|node| opens(node)).unwrap_or(&gpus[0]);
    for node in [CONTROL, UNIFIED_MEMORY, gpu] {
        let access = system.access(node);
        if let Some(Advice { message, fix }) = access.advice(node) {
            diagnosis.report(Error, "device-node-permission", message, fix);
        }
        let will_be_made = are_made_at_first_use && node != CONTROL && !system.path(node).exists();
        if access == Access::Absent && !will_be_made {
            let message = format!("the driver is loaded, but {node} is missing or barred");
            let fix = "in a container, add `--gpus all`; else `sudo nvidia-modprobe -c0 -u`";
            return diagnosis.report(Error, "device-node-missing", message, fix);
        }
    }
}

fn is_in_stubs(library: &Path) -> bool {
    library.parent().is_some_and(|folder| folder.ends_with("stubs"))
}

/// The driver's file whose name has its release. A folder that was copied without its links has that
/// beside the soname, which then tells nothing itself.
fn with_release_in_name(soname: &Located) -> Located {
    let has_release = |library: &Located| library.numbers().len() > 1;
    let neighbours = soname.path.parent().map(entries).unwrap_or_default().into_iter();
    let drivers = neighbours.filter(|path| file_name(path).starts_with("libcuda.so."));
    let named: Vec<_> = drivers.map(|path| Located { path }).filter(has_release).collect();
    match &named[..] {
        [only] if !has_release(soname) => only.clone(),
        _ => soname.clone(),
    }
}

/// Holds the version of `libcuda` against that of the kernel module.
fn check_module(system: &System<'_>, driver: &Located, module: &str, diagnosis: &mut Diagnosis) {
    let version = driver.version();
    if system.shown(&driver.path).to_string_lossy().contains("compat") {
        // The compatibility package runs a newer `libcuda` on an older module, and never the
        // reverse.
        let module_release = module.split('.').next().and_then(|number| number.parse().ok());
        if driver.numbers().first().copied() < module_release {
            let path = system.shown(&driver.path);
            let message = format!(
                "{} is {version}, which is older than the kernel module, {module}",
                path.display()
            );
            diagnosis.report(Error, "driver-mismatch", message, LEAVE_FOLDER_OUT);
        }
    } else if module != version {
        let message =
            format!("the kernel module is {module}, but libcuda is {version}, as after an update");
        let fix = "`sudo reboot`; in a container, remove its own copy of libcuda";
        diagnosis.report(Error, "driver-mismatch", message, fix);
    }
}

fn check_component(
    system: &System<'_>,
    component: &Component,
    major: i32,
    driver: &str,
    diagnosis: &mut Diagnosis,
) {
    let Component { name, serves, .. } = component;
    let search = component.search(system);
    let sonames = component.sonames_for(major);
    let is_vital = Kind::VITAL.contains(&Kind::new(*serves));
    let (severity, loss) = if is_vital {
        (Error, "the GPU is".to_owned())
    } else {
        (Warning, format!("only `{serves}` is"))
    };
    if let Some(library) = search.locate(system, sonames) {
        diagnosis.libraries.push(library.report(system, name));
        let is_too_old =
            *name == NCCL.name && library.numbers().first_chunk().is_some_and(|it| *it < MIN_NCCL);
        if let Some(Advice { message, fix }) = library.defect(system, &component.fix(major)) {
            diagnosis.report(severity, "library-broken", message, fix);
        } else if is_too_old {
            let [needed, point] = MIN_NCCL;
            let path = system.shown(&library.path);
            let message = format!(
                "{} is NCCL {}, but {needed}.{point} is needed; {loss} lost",
                path.display(),
                library.version()
            );
            diagnosis.report(
                severity,
                "runtime-too-old",
                message,
                format!("remove that file, and {}", component.fix(major)),
            );
        }
    } else if let Some(newer) = search.locate(system, &component.sonames) {
        let message = format!(
            "{} is for CUDA 13, which needs driver {}, not {driver}; {loss} lost",
            system.shown(&newer.path).display(),
            FIRST_DRIVERS[1]
        );
        diagnosis.report(
            severity,
            "driver-mismatch",
            message,
            format!("update the driver, or {}", component.fix(major)),
        );
    } else {
        let message =
            format!("{name} is missing, so {loss} lost: {}", search.describe_miss(system, sonames));
        diagnosis.report(severity, "library-missing", message, component.fix(major));
    }
}

fn capture(to: &Capture<'_>) -> io::Result<()> {
    let system = &to.from;
    to.cards(VENDOR)?;
    if let Some(version) = module_version(system) {
        to.write(MODULE, &version)?;
    }
    for node in gpu_nodes(system) {
        to.node(&node)?;
    }
    to.node(CONTROL)?;
    to.node(UNIFIED_MEMORY)?;
    if system.path(NODE_MAKER).exists() {
        to.write(NODE_MAKER, "")?;
    }
    to.variables("cuda", |name| name == "CUDA_VISIBLE_DEVICES")?;
    let driver = driver::search(system).locate(system, &[driver::SONAME]);
    let toolkit = COMPONENTS
        .iter()
        .filter_map(|component| component.search(system).locate(system, &component.sonames));
    if let Some(soname) = driver {
        let named = with_release_in_name(&soname);
        to.library(&soname, "/usr/lib")?;
        if named.path != soname.path {
            to.library(&named, "/usr/lib")?;
        }
    }
    for library in toolkit {
        to.library(&library, "/usr/lib")?;
    }
    Ok(())
}
