//! Tries each device and kind in a child process, which may abort or hang without harm.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use serde_json::{Value, json};

use super::child::{self, ANSWER_VARIABLE, ProbeFailure, QUESTION_VARIABLE};
use super::{Diagnosis, GpuReport, Report, Severity};
use crate::DType::F32;
use crate::base::parallel;
use crate::{Error, Kind, Program, ProgramBuilder, Registry, Result, Tensors};

/// The most child processes that run at once.
const MAX_CHILDREN: usize = 4;

/// Starts a program again to try devices in. That program has to call [`Probe::answer`].
///
/// ```no_run
/// use stream_executor::{Registry, doctor::Probe};
///
/// let registry = Registry::discover()?;
/// if Probe::answer(&registry) {
///     return Ok(());
/// }
/// let mut report = registry.diagnose(None)?;
/// Probe::this_program()?.run(&registry, &mut report);
/// # Ok::<(), stream_executor::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Probe {
    program: PathBuf,
    arguments: Vec<OsString>,
    timeout: Duration,
}

/// A device and a kind of library to try on it.
struct Target<'a> {
    ordinal: usize,
    kind: &'a Kind,
}

impl Probe {
    /// Probes by starting `program`.
    pub fn new(
        program: impl Into<PathBuf>,
        arguments: impl IntoIterator<Item = impl Into<OsString>>,
    ) -> Self {
        let arguments = arguments.into_iter().map(Into::into).collect();
        Self { program: program.into(), arguments, timeout: Duration::from_secs(120) }
    }

    /// Probes by starting this program again, with the arguments that it was given.
    pub fn this_program() -> Result<Self> {
        let program = env::current_exe()
            .map_err(|error| Error::io("find", Path::new("this program"), error))?;
        Ok(Self::new(program, env::args_os().skip(1)))
    }

    /// How long each child may take. The default of two minutes leaves room for cold caches.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// If this process is a probe's child, does its work and says so. The process should then end.
    pub fn answer(registry: &Registry) -> bool {
        let (Ok(question), Some(file)) =
            (env::var(QUESTION_VARIABLE), env::var_os(ANSWER_VARIABLE))
        else {
            return false;
        };
        let outcome = match question.split_once(' ') {
            Some((device, kind)) => {
                exercise(registry, device, &Kind::new(kind)).map(|()| Value::Null)
            }
            None => registry.devices(&question).map(|devices| {
                devices
                    .iter()
                    .map(|info| json!({"target": info.target, "problem": info.problem}))
                    .collect()
            }),
        };
        let answer = match outcome {
            Err(Error::PlatformUnavailable { hardware_present: false, .. }) => json!({"ok": []}),
            Err(error) => json!({"code": error.code(), "message": error.to_string()}),
            Ok(value) => json!({"ok": value}),
        };
        // Without the file, the parent reports that this child gave no answer.
        _ = fs::write(file, answer.to_string());
        true
    }

    /// Tries every GPU of `registry` with each kind, and adds what it sees to `report`.
    pub fn run(&self, registry: &Registry, report: &mut Report) {
        // A child that fails to call `answer` must not start children of its own.
        if env::var_os(QUESTION_VARIABLE).is_some() {
            return;
        }
        for platform in registry.raw_platforms().unwrap_or_default() {
            let is_gpu = platform.priority() > 0;
            let entry = report.platforms.iter_mut().find(|(name, _)| *name == platform.name);
            if is_gpu && let Some((name, diagnosis)) = entry {
                let kinds: Vec<_> =
                    Kind::STANDARD.iter().filter(|kind| registry.has(name, kind)).collect();
                self.probe_platform(name, &kinds, diagnosis);
            }
        }
    }

    fn probe_platform(&self, platform: &str, kinds: &[&Kind], diagnosis: &mut Diagnosis) {
        let reporter = FailureReporter::new(diagnosis);
        let checked = "a small op of each kind on each device, in a child process";
        diagnosis.checked.push(checked.to_owned());

        let devices = match self.ask(platform) {
            Ok(list) => list.as_array().cloned().unwrap_or_default(),
            Err(failure) => {
                reporter.report(diagnosis, Severity::Error, platform, failure);
                Vec::new()
            }
        };
        reconcile_gpus(diagnosis, &devices);

        let any_works = devices.iter().any(|device| device["problem"].is_null());
        let mut targets = Vec::new();
        for (ordinal, device) in devices.iter().enumerate() {
            if let Some(problem) = device["problem"].as_str() {
                let failure = ProbeFailure::Error {
                    code: "unavailable".to_owned(),
                    message: problem.to_owned(),
                };
                let severity = if any_works { Severity::Warning } else { Severity::Error };
                reporter.report(diagnosis, severity, &format!("{platform}:{ordinal}"), failure);
            } else {
                targets.extend(kinds.iter().map(|&kind| Target { ordinal, kind }));
            }
        }

        let question =
            |target: &Target<'_>| format!("{platform}:{} {}", target.ordinal, target.kind);
        let answers = parallel::map_on_threads("se-probe", MAX_CHILDREN, &targets, |target| {
            self.ask(&question(target))
        });
        for (target, answer) in targets.iter().zip(answers) {
            let Err(failure) = answer else { continue };
            let is_vital = Kind::VITAL.contains(target.kind);
            for gpu in &mut diagnosis.gpus {
                if is_vital && gpu.ordinal == Some(target.ordinal) {
                    gpu.usable = false;
                }
            }
            let severity = if is_vital { Severity::Error } else { Severity::Warning };
            reporter.report(diagnosis, severity, &question(target), failure);
        }
    }

    fn ask(&self, question: &str) -> Result<Value, ProbeFailure> {
        child::ask(&self.program, &self.arguments, self.timeout, question)
    }
}

/// Turns failed probes into findings, but for those that examining the files has explained.
struct FailureReporter {
    /// The worst error or warning that examining the files gave.
    worst_from_files: Option<Severity>,
}

impl FailureReporter {
    fn new(diagnosis: &Diagnosis) -> Self {
        let severities = diagnosis.findings.iter().map(|finding| finding.severity);
        Self { worst_from_files: severities.filter(|severity| *severity != Severity::Info).min() }
    }

    /// `subject` is a platform or a device, and may have a space and a kind after it.
    fn report(
        &self,
        diagnosis: &mut Diagnosis,
        severity: Severity,
        subject: &str,
        failure: ProbeFailure,
    ) {
        let is_explained = self.worst_from_files.is_some_and(|worst| worst <= severity);
        let message = match failure {
            ProbeFailure::Error { code, .. } if code.ends_with("unavailable") && is_explained => {
                return;
            }
            ProbeFailure::Error { message, .. } | ProbeFailure::NoAnswer(message) => message,
        };
        let device = subject.split(' ').next().unwrap_or_default();
        let fix = format!("see it happen with `stream-executor check --device {device} -vv`");
        diagnosis.report(severity, "probe-failed", format!("{subject}: {message}"), fix);
    }
}

/// Corrects the GPUs that the files show by the `devices` that the vendor's runtime lists.
fn reconcile_gpus(diagnosis: &mut Diagnosis, devices: &[Value]) {
    let files_give_no_target = diagnosis.gpus.iter().all(|gpu| gpu.target.is_empty());
    if files_give_no_target && !devices.is_empty() {
        diagnosis.gpus.clear();
        for (ordinal, device) in devices.iter().enumerate() {
            diagnosis.gpus.push(gpu_report(ordinal, device));
        }
    }
    for gpu in &mut diagnosis.gpus {
        gpu.usable &= gpu.ordinal.is_some_and(|ordinal| ordinal < devices.len());
    }
}

fn gpu_report(ordinal: usize, device: &Value) -> GpuReport {
    // A target may have features after its name, as in `gfx90a:xnack-`.
    let with_features = device["target"].as_str().unwrap_or_default();
    let target = with_features.split(':').next().unwrap_or_default();
    let mut gpu = GpuReport::default();
    gpu.target = target.to_owned();
    gpu.effective_target = target.to_owned();
    gpu.ordinal = Some(ordinal);
    gpu.usable = device["problem"].is_null();
    gpu
}

/// Builds and runs one small op. Whether its answer is right is for the conformance suite.
fn exercise(registry: &Registry, device: &str, kind: &Kind) -> Result<()> {
    let device = registry.open(device)?;
    let program = sample_program(kind)?;
    let stream = device.stream()?;
    let mut executable = program.initialize(&device, &Tensors::new())?;
    let output = executable.output("y")?;
    let mut y = device.zeros(output.dtype, output.elements())?;
    executable.execute(&stream, &[], &mut [("y", &mut y)])?;
    stream.synchronize()
}

/// A program of one small op from a library of this kind.
fn sample_program(kind: &Kind) -> Result<Program> {
    let p = ProgramBuilder::new();
    let x = p.state("x", F32, [8, 8, 8]);
    let result = match kind {
        kind if *kind == Kind::BLAS => x.matmul(x).emit(),
        kind if *kind == Kind::DNN => x.conv(x).emit(),
        kind if *kind == Kind::FFT => x.rfft(1),
        kind if *kind == Kind::KERNELS => x + 1.0,
        other => {
            return Err(Error::argument("the probe", format!("has no op of the kind `{other}`")));
        }
    };
    p.output("y", result);
    p.build()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_standard_kind_is_probed_with_an_op_of_that_kind() {
        for kind in Kind::STANDARD {
            assert_eq!(sample_program(kind).unwrap().kinds(), std::slice::from_ref(kind));
        }
        assert!(sample_program(&Kind::new("sparse")).is_err());
    }
}
