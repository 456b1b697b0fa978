//! Works out from files and variables whether CUDA will start, and what it will lack.

use std::{env, io};

use stream_executor_gpu::Doctor;
use stream_executor_gpu::system::{Access, Capture, Located, System, entries, file_name};
use stream_executor_sdk::Severity::{Error, Warning};
use stream_executor_sdk::{Diagnosis, GpuReport, Kind};

use crate::driver;
use crate::install::{COMPONENTS, Component};

pub(crate) const DOCTOR: Doctor = Doctor { diagnose, capture };

const VENDOR: u32 = 0x10de;
const MODULE: &str = "/sys/module/nvidia/version";
const CONTROL: &str = "/dev/nvidiactl";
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
    let (mut found, module, control) =
        (Diagnosis::default(), module_version(system), system.access(CONTROL));
    found.checked.push("the PCI bus and the kernel module".to_owned());
    let driver = driver::search(system).locate(system, &[driver::SONAME]);
    let is_wsl = system.is_wsl() && driver.is_some();
    if module.is_none() && control == Access::Absent && !is_wsl {
        for card in system.cards(VENDOR).iter().filter(|_| !system.is_wsl()) {
            let fix = "`sudo modprobe nvidia`; if that fails, install NVIDIA's driver and reboot";
            found.report(
                Error,
                "driver-not-loaded",
                format!("{card} is an NVIDIA GPU, but the nvidia module is not loaded"),
                fix,
            );
        }
        return found;
    }
    let checked = [
        "access to the device nodes",
        "CUDA_VISIBLE_DEVICES",
        "the libraries, and their versions against the driver's",
    ];
    found.checked.extend(checked.map(String::from));

    if control == Access::Absent && !is_wsl {
        let fix = "in a container, add `--gpus all`; else `nvidia-modprobe -c0 -u`";
        found.report(
            Error,
            "device-node-missing",
            format!("the driver is loaded, but {CONTROL} is missing or barred"),
            fix,
        );
    }
    if let Some([message, fix]) = control.advice(CONTROL) {
        found.report(Error, "device-node-permission", message, fix);
    }
    let count = gpu_nodes(system).len();
    if let Ok(list) = env::var("CUDA_VISIBLE_DEVICES") {
        // Anything else may be a UUID, which only the driver can match.
        let first = list.split(',').next().unwrap_or_default().trim();
        if first.is_empty()
            || first
                .parse::<i64>()
                .is_ok_and(|index| index < 0 || (count > 0 && index >= count as i64))
        {
            found.report(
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
            found.report(
                Error,
                "library-missing",
                format!("the driver's library is missing: {miss}"),
                driver::FIX,
            );
        }
        Some(driver) if driver.path.parent().is_some_and(|folder| folder.ends_with("stubs")) => {
            let path = system.shown(&driver.path);
            found.report(
                Error,
                "stub-driver",
                format!("{} is the toolkit's stub, which is only for linking", path.display()),
                LEAVE_FOLDER_OUT,
            );
        }
        Some(driver) => {
            found.libraries.push(driver.report(system, "driver"));
            // A bare soname tells no version.
            let release = driver.numbers().first().copied().filter(|&release| release > 1);
            let version = driver.version();
            if let Some(module) = module.filter(|_| release.is_some()) {
                check_module(system, driver, &module, &mut found);
            }
            let major = release.map_or(13, |release| {
                11 + FIRST_DRIVERS.iter().filter(|&&first| release >= first).count() as i32
            });
            if major < 12 {
                let message =
                    format!("the driver is {version}, but CUDA 12 needs {}", FIRST_DRIVERS[0]);
                found.report(
                    Error,
                    "driver-mismatch",
                    message,
                    "install a newer driver from NVIDIA",
                );
            }
            COMPONENTS.iter().for_each(|component| {
                check_component(system, component, major.max(12), &version, &mut found)
            });
        }
    }

    // Only the driver knows their targets and its order, so a probe fills those in.
    let usable = found.findings.iter().all(|finding| finding.severity != Error);
    found.gpus.extend((0..count).map(|ordinal| {
        let mut gpu = GpuReport::default();
        (gpu.ordinal, gpu.usable) = (usable.then_some(ordinal), usable);
        gpu
    }));
    found
}

/// Holds the version of `libcuda` against that of the kernel module.
fn check_module(system: &System<'_>, driver: &Located, module: &str, found: &mut Diagnosis) {
    let version = driver.version();
    if system.shown(&driver.path).to_string_lossy().contains("compat") {
        // The compatibility package runs a newer `libcuda` on an older module, and never the reverse.
        let module_release = module.split('.').next().and_then(|number| number.parse().ok());
        if driver.numbers().first().copied() < module_release {
            let path = system.shown(&driver.path);
            let message = format!(
                "{} is {version}, which is older than the kernel module, {module}",
                path.display()
            );
            found.report(Error, "driver-mismatch", message, LEAVE_FOLDER_OUT);
        }
    } else if module != version {
        let message =
            format!("the kernel module is {module}, but libcuda is {version}, as after an update");
        let fix = "`sudo reboot`; in a container, remove its own copy of libcuda";
        found.report(Error, "driver-mismatch", message, fix);
    }
}

fn check_component(
    system: &System<'_>,
    component: &Component,
    major: i32,
    driver: &str,
    found: &mut Diagnosis,
) {
    let (Component { name, serves, .. }, search, sonames) =
        (component, component.search(system), component.sonames_for(major));
    let is_vital = Kind::VITAL.contains(&Kind::new(*serves));
    let (severity, loss) = if is_vital {
        (Error, "the GPU is".to_owned())
    } else {
        (Warning, format!("only `{serves}` is"))
    };
    if let Some(library) = search.locate(system, sonames) {
        found.libraries.push(library.report(system, name));
    } else if let Some(newer) = search.locate(system, &component.sonames) {
        let message = format!(
            "{} is for CUDA 13, which needs driver {}, not {driver}; {loss} lost",
            system.shown(&newer.path).display(),
            FIRST_DRIVERS[1]
        );
        found.report(
            severity,
            "driver-mismatch",
            message,
            format!("update the driver, or {}", component.fix(major)),
        );
    } else {
        let message =
            format!("{name} is missing, so {loss} lost: {}", search.describe_miss(system, sonames));
        found.report(severity, "library-missing", message, component.fix(major));
    }
}

fn capture(to: &Capture<'_>) -> io::Result<()> {
    let system = &to.from;
    to.cards(VENDOR)?;
    module_version(system).map_or(Ok(()), |version| to.write(MODULE, &version))?;
    gpu_nodes(system)
        .iter()
        .map(String::as_str)
        .chain([CONTROL])
        .try_for_each(|node| to.node(node))?;
    to.variables("cuda", |name| name == "CUDA_VISIBLE_DEVICES")?;
    let driver = driver::search(system).locate(system, &[driver::SONAME]);
    let toolkit = COMPONENTS
        .iter()
        .filter_map(|component| component.search(system).locate(system, &component.sonames));
    driver.into_iter().chain(toolkit).try_for_each(|library| to.library(&library, "/usr/lib"))
}
