//! Whether the installed libraries are all there, belong together, and suit the GPUs.

use std::path::Path;

use stream_executor_gpu::system::{Located, System};
use stream_executor_sdk::Severity::{Error, Warning};
use stream_executor_sdk::{Diagnosis, LibraryReport};

use super::found::Found;
use super::{Gpu, OVERRIDE, known_faults};
use crate::install::{self, Component, HIP_SONAMES, MIOPEN, ROCBLAS};
use crate::{target, tensile};

pub(super) fn installed(system: &System<'_>) -> Vec<LibraryReport> {
    let Some(found) = Found::new(system) else { return Vec::new() };
    let others = install::COMPONENTS
        .iter()
        .filter_map(|c| Some(found.component(system, c)?.report(system, c.name)));
    let mut hip = found.hip.report(system, "HIP");
    if let Some([major, minor]) = found.hip_version().filter(|_| hip.version.is_empty()) {
        hip.version = format!("{major}.{minor}");
    }
    [hip].into_iter().chain(others).collect()
}

pub(super) fn check(system: &System<'_>, gpus: &mut [Gpu<'_>], report: &mut Diagnosis) {
    report.libraries = installed(system);
    let works = match Found::new(system) {
        None => {
            let message = format!(
                "the HIP runtime is missing: {}",
                install::search(system).describe_miss(system, HIP_SONAMES)
            );
            report.report(Error, "library-missing", message, install::HIP_FIX);
            false
        }
        Some(Found { major: ..6, hip, .. }) => {
            let message = format!(
                "{} is ROCm {}, but 6 or 7 is needed",
                system.shown(&hip.path).display(),
                hip.version()
            );
            report.report(Error, "runtime-too-old", message, install::HIP_FIX);
            false
        }
        Some(Found { major: major @ 8.., hip, .. }) => {
            let message = format!(
                "{} is HIP {major}, but this release of stream-executor knows only 6 and 7",
                system.shown(&hip.path).display()
            );
            let fix = format!("update stream-executor, or {}", install::HIP_FIX);
            report.report(Error, "runtime-too-new", message, fix);
            false
        }
        Some(found) => {
            let missing = install::COMPONENTS
                .iter()
                .filter(|component| !component.is_optional)
                .filter(|component| !check_component(system, &found, component, report));
            let is_complete = missing.filter(|component| component.is_vital()).count() == 0;
            check_release(&found, gpus, report);
            found
                .component(system, &ROCBLAS)
                .inspect(|rocblas| check_kernels(system, rocblas, gpus, report));
            found.component(system, &MIOPEN).inspect(|_| check_caches(system, report));
            known_faults::check(system, &found, gpus, report);
            is_complete
        }
    };
    gpus.iter_mut().for_each(|gpu| gpu.can_compute &= works);
}

/// Says whether the component is there.
fn check_component(
    system: &System<'_>,
    found: &Found,
    component: &Component,
    report: &mut Diagnosis,
) -> bool {
    let (Component { name, serves, .. }, major) = (component, found.major);
    let (severity, loss) = if component.is_vital() {
        (Error, "the GPU is".to_owned())
    } else {
        (Warning, format!("only `{serves}` is"))
    };
    let own = found.component(system, component);
    let stranger = match &own {
        Some(own) => found.is_of_another_release(own).then(|| own.clone()),
        None => found
            .search
            .locate(system, &component.sonames)
            .or_else(|| found.search.locate(system, component.older)),
    };
    let shown = |library: &Located| system.shown(&library.path).display().to_string();
    if let Some(stranger) = stranger {
        let message = format!(
            "{} is of another release than {}, which is HIP {major} and needs its own {}",
            shown(&stranger),
            shown(&found.hip),
            component.soname(major)
        );
        let fix =
            format!("{}, or `export ROCM_PATH=` the folder of one whole release", component.fix());
        report.report(
            if own.is_some() { Warning } else { severity },
            "mixed-versions",
            message,
            fix,
        );
    } else if own.is_none() {
        let miss = found.search.describe_miss(system, &[component.soname(major)]);
        report.report(
            severity,
            "library-missing",
            format!("{name} is missing, so {loss} lost: {miss}"),
            component.fix(),
        );
    }
    own.is_some()
}

fn check_release(found: &Found, gpus: &mut [Gpu<'_>], report: &mut Diagnosis) {
    let Some(release @ [major, minor]) = found.hip_version() else { return };
    for gpu in gpus
        .iter_mut()
        .filter(|gpu| gpu.is_listed && release < target::first_release(&gpu.effective))
    {
        gpu.is_listed = false;
        let [needed, point] = target::first_release(&gpu.effective);
        let message = format!(
            "ROCm {major}.{minor} does not know {}, which needs at least {needed}.{point}",
            gpu.effective
        );
        report.report(
            gpu.severity(),
            "runtime-too-old",
            message,
            "install the newest ROCm, or `export ROCM_PATH=` where it is",
        );
    }
}

fn check_kernels(
    system: &System<'_>,
    rocblas: &Located,
    gpus: &mut [Gpu<'_>],
    report: &mut Diagnosis,
) {
    let is_mixed = gpus.iter().any(|gpu| gpu.processor != gpus[0].processor);
    for gpu in
        gpus.iter_mut().filter(|gpu| gpu.is_listed && gpu.can_compute && !gpu.effective.is_empty())
    {
        let variable = match gpu.number.filter(|_| is_mixed) {
            Some(number) => format!("{OVERRIDE}_{number}"),
            None => OVERRIDE.to_owned(),
        };
        // The mode is the process's own, and off unless it is asked for.
        let mode =
            if std::env::var_os("HSA_XNACK").is_some_and(|value| value == "1") { '+' } else { '-' };
        let target = format!("{}:xnack{mode}", gpu.effective);
        let Some([message, fix]) = tensile::problem(system, &rocblas.path, &target, &variable)
        else {
            continue;
        };
        gpu.can_compute = false;
        if gpu.is_spare {
            let message =
                format!("an integrated GPU is listed beside the discrete one, and {message}");
            let fix =
                "`auto` passes over it; for other programs, leave it out of ROCR_VISIBLE_DEVICES";
            report.report(Warning, "integrated-gpu", message, fix);
        } else {
            let fix = format!(
                "{fix} (AMD's newer packages have the kernels in `amdrocm-{0}`, and its wheels in the extra `device-{0}`)",
                gpu.effective
            );
            report.report(Error, "no-kernels-for-target", message, fix);
        }
    }
}

fn check_caches(system: &System<'_>, report: &mut Diagnosis) {
    let variables = ["MIOPEN_USER_DB_PATH", "MIOPEN_CUSTOM_CACHE_DIR"];
    for (variable, default) in variables.into_iter().zip([".config/miopen", ".cache/miopen"]) {
        let home =
            || Some(system.named_by("HOME").filter(|_| system.is_live())?.join(Path::new(default)));
        if let Some(folder) =
            system.named_by(variable).or_else(home).filter(|folder| !system.can_write(folder))
        {
            let message = format!(
                "MIOpen cannot write to {} ({variable}), so its convolutions fail",
                system.shown(&folder).display()
            );
            report.report(
                Warning,
                "cache-not-writable",
                message,
                format!("`export {variable}=$(mktemp -d)`"),
            );
        }
    }
}
