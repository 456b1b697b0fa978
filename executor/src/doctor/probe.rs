//! Tries each device and kind in a child process, which may abort or hang without harm.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{env, thread};

use serde_json::{Value, json};

use super::{Diagnosis, GpuReport, Report, Severity};
use crate::DType::F32;
use crate::{Error, Kind, Program, ProgramBuilder, Registry, Result, Tensors};

/// A platform, to list its devices, or a device and a kind, to run a small op.
const QUESTION: &str = "STREAM_EXECUTOR_PROBE";
/// The file that takes the answer. Vendors write to both standard streams.
const ANSWER: &str = "STREAM_EXECUTOR_PROBE_ANSWER";
const AT_ONCE: usize = 4;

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

enum Trouble {
    /// The child gave an error, with this code.
    Refused { code: String, message: String },
    /// It died or hung.
    Broke(String),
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
        let (Ok(question), Some(file)) = (env::var(QUESTION), env::var_os(ANSWER)) else {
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
        if env::var_os(QUESTION).is_some() {
            return;
        }
        for platform in
            registry.raw_platforms().iter().flatten().filter(|platform| platform.priority() > 0)
        {
            if let Some((name, diagnosis)) =
                report.platforms.iter_mut().find(|(name, _)| *name == platform.name)
            {
                let kinds: Vec<_> =
                    Kind::STANDARD.iter().filter(|kind| registry.has(name, kind)).collect();
                self.probe_platform(name, &kinds, diagnosis);
            }
        }
    }

    fn probe_platform(&self, platform: &str, kinds: &[&Kind], diagnosis: &mut Diagnosis) {
        let explained = diagnosis
            .findings
            .iter()
            .filter(|f| f.severity != Severity::Info)
            .map(|f| f.severity)
            .min();
        let note =
            |diagnosis: &mut Diagnosis, severity: Severity, subject: &str, trouble: Trouble| {
                let message = match trouble {
                    // The files have already told why.
                    Trouble::Refused { code, .. }
                        if code.ends_with("unavailable")
                            && explained.is_some_and(|worst| worst <= severity) =>
                    {
                        return;
                    }
                    Trouble::Refused { message, .. } | Trouble::Broke(message) => message,
                };
                let fix = format!(
                    "see it happen with `stream-executor check --device {} -vv`",
                    subject.split(' ').next().unwrap_or_default()
                );
                diagnosis.report(severity, "probe-failed", format!("{subject}: {message}"), fix);
            };
        diagnosis
            .checked
            .push("a small op of each kind on each device, in a child process".to_owned());

        let listed = self
            .ask(platform)
            .map_err(|trouble| note(diagnosis, Severity::Error, platform, trouble));
        let devices = listed.ok().and_then(|list| list.as_array().cloned()).unwrap_or_default();
        if !devices.is_empty() && diagnosis.gpus.iter().all(|gpu| gpu.target.is_empty()) {
            diagnosis.gpus = devices
                .iter()
                .enumerate()
                .map(|(ordinal, device)| as_listed(ordinal, device))
                .collect();
        }
        for gpu in &mut diagnosis.gpus {
            gpu.usable &= gpu.ordinal.is_some_and(|ordinal| ordinal < devices.len());
        }

        let any_works = devices.iter().any(|device| device["problem"].is_null());
        let mut jobs = Vec::new();
        for (ordinal, device) in devices.iter().enumerate() {
            match device["problem"].as_str() {
                None => jobs.extend(kinds.iter().map(|&kind| (ordinal, kind))),
                Some(problem) => {
                    let refused = Trouble::Refused {
                        code: "unavailable".to_owned(),
                        message: problem.to_owned(),
                    };
                    let severity = if any_works { Severity::Warning } else { Severity::Error };
                    note(diagnosis, severity, &format!("{platform}:{ordinal}"), refused);
                }
            }
        }
        let questions: Vec<_> =
            jobs.iter().map(|(ordinal, kind)| format!("{platform}:{ordinal} {kind}")).collect();
        for (job, trouble) in self.ask_all(&questions) {
            let (ordinal, kind) = jobs[job];
            let is_vital = Kind::VITAL.contains(kind);
            diagnosis
                .gpus
                .iter_mut()
                .filter(|gpu| gpu.ordinal == Some(ordinal))
                .for_each(|gpu| gpu.usable &= !is_vital);
            note(
                diagnosis,
                if is_vital { Severity::Error } else { Severity::Warning },
                &questions[job],
                trouble,
            );
        }
    }

    /// The questions that had trouble, in order.
    fn ask_all(&self, questions: &[String]) -> Vec<(usize, Trouble)> {
        let (next, troubles) = (AtomicUsize::new(0), parking_lot::Mutex::new(Vec::new()));
        let work = || {
            let jobs = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            for job in jobs.take_while(|&job| job < questions.len()) {
                if let Err(trouble) = self.ask(&questions[job]) {
                    troubles.lock().push((job, trouble));
                }
            }
        };
        thread::scope(|scope| {
            // This thread does it all if no other can be started.
            (1..AT_ONCE).for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, work)));
            work();
        });
        let mut troubles = troubles.into_inner();
        troubles.sort_by_key(|(job, _)| *job);
        troubles
    }

    fn ask(&self, question: &str) -> Result<Value, Trouble> {
        let mut answer = self
            .start(question)
            .unwrap_or_else(|error| Err(format!("no child could be run: {error}")))
            .map_err(Trouble::Broke)?;
        let text = |field: &str| answer[field].as_str().map(str::to_owned);
        match text("code").zip(text("message")) {
            Some((code, message)) => Err(Trouble::Refused { code, message }),
            None => Ok(answer["ok"].take()),
        }
    }

    /// A child's answer, or how it ended without one.
    fn start(&self, question: &str) -> io::Result<Result<Value, String>> {
        // The vendors' caches go here too, so that probing changes nothing.
        let (home, output) = (tempfile::tempdir()?, tempfile::tempfile()?);
        let file = home.path().join("answer");
        let mut child = Command::new(&self.program)
            .args(&self.arguments)
            .env(QUESTION, question)
            .env(ANSWER, &file)
            .envs(["HOME", "XDG_CACHE_HOME"].map(|name| (name, home.path())))
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output.try_clone()?)
            .spawn()?;
        let (start, tick) = (Instant::now(), Duration::from_millis(5));
        let ending = loop {
            match child.try_wait()? {
                Some(status) => {
                    match fs::read(&file).ok().and_then(|text| serde_json::from_slice(&text).ok()) {
                        Some(answer) if status.success() => return Ok(Ok(answer)),
                        _ => break format!("the child ended with {status}"),
                    }
                }
                None if start.elapsed() > self.timeout => {
                    child.kill()?;
                    // One that is stuck inside a driver cannot die, so it is not waited for long.
                    (0..200)
                        .take_while(|_| matches!(child.try_wait(), Ok(None)))
                        .for_each(|_| thread::sleep(tick));
                    break format!("the child did not finish in {:?}", self.timeout);
                }
                None => thread::sleep(tick),
            }
        };
        Ok(Err(ending + &last_words(output)?))
    }
}

fn as_listed(ordinal: usize, device: &Value) -> GpuReport {
    let mut gpu = GpuReport::default();
    gpu.target = device["target"]
        .as_str()
        .and_then(|target| target.split(':').next())
        .unwrap_or_default()
        .to_owned();
    (gpu.effective_target, gpu.ordinal, gpu.usable) =
        (gpu.target.clone(), Some(ordinal), device["problem"].is_null());
    gpu
}

fn last_words(mut output: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    output.seek(io::SeekFrom::Start(output.metadata()?.len().saturating_sub(400)))?;
    output.take(400).read_to_end(&mut bytes)?;
    let words = String::from_utf8_lossy(&bytes).replace(char::is_control, " ");
    Ok(if words.trim().is_empty() {
        String::new()
    } else {
        format!(", after writing: {}", words.trim())
    })
}

/// Builds and runs one small op. Whether its answer is right is for the conformance suite.
fn exercise(registry: &Registry, device: &str, kind: &Kind) -> Result<()> {
    let device = registry.open(device)?;
    let program = sample_program(kind)?;
    let stream = device.stream()?;
    program.initialize(&device, &Tensors::new())?.execute(&stream, &[], &mut [])?;
    stream.synchronize()
}

/// A program of one small op from a library of this kind.
fn sample_program(kind: &Kind) -> Result<Program> {
    let p = ProgramBuilder::new();
    let x = p.state("x", F32, [8, 8, 8]);
    _ = match kind {
        kind if *kind == Kind::BLAS => x.matmul(x).emit(),
        kind if *kind == Kind::DNN => x.conv(x).emit(),
        kind if *kind == Kind::FFT => x.rfft(1),
        kind if *kind == Kind::KERNELS => x + 1.0,
        other => {
            return Err(Error::argument("the probe", format!("has no op of the kind `{other}`")));
        }
    };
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
