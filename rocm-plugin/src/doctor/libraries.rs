//! Whether the installed libraries are all there, belong together, and suit the GPUs.

use stream_executor_gpu::system::{Advice, Located, System};
use stream_executor_sdk::Severity::{Error, Warning};
use stream_executor_sdk::{Diagnosis, LibraryReport};

use super::installation::Installation;
use super::{GpuState, OVERRIDE, known_faults};
use crate::install::{self, Component, HIP_SONAMES, HIPBLASLT, MIOPEN, RCCL, ROCBLAS};
use crate::{target, tensile};

pub(super) fn installed(system: &System<'_>) -> Vec<LibraryReport> {
    let Some(installation) = Installation::new(system) else { return Vec::new() };
    let others = install::COMPONENTS
        .iter()
        .filter_map(|c| Some(installation.component(system, c)?.report(system, c.name)));
    let mut hip = installation.hip.report(system, "HIP");
    hip.version = installation.hip_version_name();
    let release = installation
        .release_name()
        .map(|(name, file)| LibraryReport::new("ROCm", system.shown(&file), name));
    [hip].into_iter().chain(others).chain(release).collect()
}

pub(super) fn check(system: &System<'_>, gpus: &mut [GpuState<'_>], diagnosis: &mut Diagnosis) {
    diagnosis.libraries = installed(system);
    let works = match Installation::new(system) {
        None => {
            let message = format!(
                "the HIP runtime is missing: {}",
                install::search(system).describe_miss(system, HIP_SONAMES)
            );
            diagnosis.report(Error, "library-missing", message, install::HIP_FIX);
            false
        }
        Some(Installation { hip, .. }) if let Some(it) = hip.defect(system, install::HIP_FIX) => {
            diagnosis.report(Error, "library-broken", it.message, it.fix);
            false
        }
        Some(Installation { major: ..6, hip, .. }) => {
            let message = format!(
                "{} is ROCm {}, but 6 or 7 is needed",
                system.shown(&hip.path).display(),
                hip.version()
            );
            diagnosis.report(Error, "runtime-too-old", message, install::HIP_FIX);
            false
        }
        Some(Installation { major: major @ 8.., hip, .. }) => {
            let message = format!(
                "{} is HIP {major}, but this release of stream-executor knows only 6 and 7",
                system.shown(&hip.path).display()
            );
            let fix = format!("update stream-executor, or {}", install::HIP_FIX);
            diagnosis.report(Error, "runtime-too-new", message, fix);
            false
        }
        Some(installation) => {
            let mut is_complete = true;
            let has_several =
                gpus.iter().filter(|gpu| gpu.is_listed && !gpu.is_secondary).count() > 1;
            for component in install::COMPONENTS {
                let is_needed =
                    !component.is_optional && (component.name != RCCL.name || has_several);
                if !is_needed && installation.search.locate(system, &component.sonames).is_none() {
                    continue;
                }
                let is_there = check_component(system, &installation, component, diagnosis);
                if !is_there && component.is_vital() {
                    is_complete = false;
                }
            }
            check_release(&installation, gpus, diagnosis);
            if let Some(rocblas) = installation.component(system, &ROCBLAS) {
                check_kernels(system, &rocblas, gpus, diagnosis);
            }
            if let Some(hipblaslt) = installation.component(system, &HIPBLASLT)
                && hipblaslt.defect(system, &HIPBLASLT.fix()).is_none()
            {
                check_hipblaslt_kernels(system, &hipblaslt, gpus, diagnosis);
            }
            if installation.component(system, &MIOPEN).is_some() {
                check_caches(system, diagnosis);
            }
            known_faults::check(system, &installation, gpus, diagnosis);
            is_complete
        }
    };
    for gpu in gpus {
        gpu.can_compute &= works;
    }
}

/// Says whether the component is there.
fn check_component(
    system: &System<'_>,
    installation: &Installation,
    component: &Component,
    diagnosis: &mut Diagnosis,
) -> bool {
    let Component { name, serves, .. } = component;
    let major = installation.major;
    let (severity, loss) = if component.is_vital() {
        (Error, "the GPU is".to_owned())
    } else if component.is_optional {
        (Warning, "some speed is".to_owned())
    } else {
        (Warning, format!("only `{serves}` is"))
    };
    let own = installation.component(system, component);
    let defect = own.as_ref().and_then(|own| own.defect(system, &component.fix()));
    if let Some(Advice { message, fix }) = defect {
        diagnosis.report(severity, "library-broken", message, fix);
        return false;
    }
    let mismatched = match &own {
        Some(own) => installation.is_of_another_release(own).then(|| own.clone()),
        None => installation
            .search
            .locate(system, &component.sonames)
            .or_else(|| installation.search.locate(system, component.older)),
    };
    let shown = |library: &Located| system.shown(&library.path).display().to_string();
    if let Some(mismatched) = mismatched {
        let message = format!(
            "{} is of another release than {}, which is HIP {major} and needs its own {}",
            shown(&mismatched),
            shown(&installation.hip),
            component.soname(major)
        );
        let fix =
            format!("{}, or `export ROCM_PATH=` the folder of one whole release", component.fix());
        diagnosis.report(
            if own.is_some() { Warning } else { severity },
            "mixed-versions",
            message,
            fix,
        );
    } else if own.is_none() {
        let miss = installation.search.describe_miss(system, &[component.soname(major)]);
        diagnosis.report(
            severity,
            "library-missing",
            format!("{name} is missing, so {loss} lost: {miss}"),
            component.fix(),
        );
    }
    own.is_some()
}

fn check_release(
    installation: &Installation,
    gpus: &mut [GpuState<'_>],
    diagnosis: &mut Diagnosis,
) {
    let Some(release @ [major, minor]) = installation.hip_version() else { return };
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
        diagnosis.report(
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
    gpus: &mut [GpuState<'_>],
    diagnosis: &mut Diagnosis,
) {
    let is_mixed = gpus.iter().any(|gpu| gpu.processor != gpus[0].processor);
    for gpu in
        gpus.iter_mut().filter(|gpu| gpu.is_listed && gpu.can_compute && !gpu.effective.is_empty())
    {
        let variable = match gpu.number {
            Some(number) if is_mixed => format!("{OVERRIDE}_{number}"),
            _ => OVERRIDE.to_owned(),
        };
        // XNACK is a setting of the process, and is off unless it is asked for.
        let mode =
            if std::env::var_os("HSA_XNACK").is_some_and(|value| value == "1") { '+' } else { '-' };
        let target = format!("{}:xnack{mode}", gpu.effective);
        let Some(Advice { message, fix }) =
            tensile::problem(system, &rocblas.path, &target, &variable)
        else {
            continue;
        };
        gpu.can_compute = false;
        if gpu.is_secondary {
            let message =
                format!("an integrated GPU is listed beside the discrete one, and {message}");
            let fix =
                "`auto` passes over it; for other programs, leave it out of ROCR_VISIBLE_DEVICES";
            diagnosis.report(Warning, "integrated-gpu", message, fix);
        } else {
            let fix = format!(
                "{fix} (AMD's newer packages have the kernels in `amdrocm-{0}`, and its wheels in the extra `device-{0}`)",
                gpu.effective
            );
            diagnosis.report(Error, "no-kernels-for-target", message, fix);
        }
    }
}

/// Without its kernels, products go to rocBLAS alone.
fn check_hipblaslt_kernels(
    system: &System<'_>,
    hipblaslt: &Located,
    gpus: &[GpuState<'_>],
    diagnosis: &mut Diagnosis,
) {
    for gpu in gpus.iter().filter(|gpu| gpu.is_listed && gpu.can_compute && !gpu.is_secondary) {
        let processor = &gpu.effective;
        if target::is_served_by_hipblaslt(processor)
            && !tensile::hipblaslt_has_kernels(system, &hipblaslt.path, processor)
        {
            let path = system.shown(&hipblaslt.path);
            let message = format!(
                "{} has no kernels for {processor}, so products may be slower",
                path.display()
            );
            let fix = format!("install a hipBLASLt that was built for {processor}");
            diagnosis.report(Warning, "no-kernels-for-target", message, fix);
        }
    }
}

fn check_caches(system: &System<'_>, diagnosis: &mut Diagnosis) {
    let variables = ["MIOPEN_USER_DB_PATH", "MIOPEN_CUSTOM_CACHE_DIR"];
    for (variable, default) in variables.into_iter().zip([".config/miopen", ".cache/miopen"]) {
        let home = if system.is_live() { system.named_by("HOME") } else { None };
        let folder = system.named_by(variable).or(home.map(|home| home.join(default)));
        if let Some(folder) = folder
            && !system.can_write(&folder)
        {
            let message = format!(
                "MIOpen cannot write to {} ({variable}), so its convolutions fail",
                system.shown(&folder).display()
            );
            diagnosis.report(
                Warning,
                "cache-not-writable",
                message,
                format!("`export {variable}=$(mktemp -d)`"),
            );
        }
    }
}
