//! `stream-executor doctor`.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use serde_json::{Value, json};
use stream_executor::doctor::{
    self, Diagnosis, Finding, GpuReport, LibraryReport, Probe, Severity,
};
use stream_executor::{Registry, Result};

use crate::Report;

#[derive(Args)]
pub struct Doctor {
    /// Examine this copy of a machine's files; nothing is loaded or probed
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// Also write such a copy, with no personal details, for a bug report
    #[arg(long, value_name = "DIR")]
    capture: Option<PathBuf>,
    /// How long each probe of a device may take
    #[arg(long, value_name = "SECONDS", default_value = "120")]
    timeout: u64,
}

impl Doctor {
    pub fn run(
        &self,
        registry: &Registry,
        probe: impl FnOnce() -> Result<Probe>,
    ) -> Result<Report> {
        if Probe::answer(registry) {
            return Ok(Report { text: String::new(), json: Value::Null, failed: false });
        }
        let mut report = registry.diagnose(self.root.as_deref())?;
        if let Some(folder) = &self.capture {
            registry.capture_diagnosis(self.root.as_deref(), folder)?;
        }
        if self.root.is_none() {
            probe()?.timeout(Duration::from_secs(self.timeout)).run(registry, &mut report);
        }

        let findings = report.findings();
        Ok(Report {
            text: text(&report, &findings),
            json: json(&report, &findings),
            failed: findings.iter().any(|finding| finding.severity == Severity::Error),
        })
    }
}

fn text(report: &doctor::Report, findings: &[Finding]) -> String {
    let mut lines = Vec::new();
    for (platform, diagnosis) in report.platforms() {
        lines.extend(platform_lines(platform, diagnosis));
    }
    for Finding { code, severity, message, fix, .. } in findings {
        lines.push(format!("\n{}[{code}]: {message}\n  fix: {fix}", severity.name()));
    }
    if findings.iter().all(|finding| finding.severity == Severity::Info) {
        lines.push("\nFound nothing wrong. Checked:".to_owned());
        for (platform, diagnosis) in report.platforms() {
            if !diagnosis.checked.is_empty() {
                lines.push(format!("  {platform}: {}", diagnosis.checked.join("; ")));
            }
        }
    }
    lines.join("\n").trim_start().to_owned() + "\n"
}

fn platform_lines(platform: &str, diagnosis: &Diagnosis) -> Vec<String> {
    if diagnosis.gpus.is_empty() && diagnosis.libraries.is_empty() {
        return Vec::new();
    }
    let mut lines = vec![platform.to_owned()];
    // A machine may have 64 partitions, so GPUs that are alike share a line.
    for gpus in diagnosis.gpus.chunk_by(are_alike_and_consecutive) {
        lines.push(gpu_line(platform, &gpus[0], gpus.len()));
    }
    for LibraryReport { name, version, path, .. } in &diagnosis.libraries {
        lines.push(format!("  {name:11} {version:12} {}", path.display()));
    }
    lines
}

fn are_alike_and_consecutive(first: &GpuReport, second: &GpuReport) -> bool {
    first.target == second.target
        && first.effective_target == second.effective_target
        && first.usable == second.usable
        && first.ordinal.map(|ordinal| ordinal + 1) == second.ordinal
}

/// The line for `count` GPUs that are alike, of which `gpu` is the first.
fn gpu_line(platform: &str, gpu: &GpuReport, count: usize) -> String {
    let devices = match gpu.ordinal {
        None => "not listed".to_owned(),
        Some(first) if count == 1 => format!("{platform}:{first}"),
        Some(first) => format!("{platform}:{first}-{}", first + count - 1),
    };
    let mut target = if gpu.target.is_empty() { "GPU".to_owned() } else { gpu.target.clone() };
    if gpu.effective_target != gpu.target {
        target += &format!(" as {}", gpu.effective_target);
    }
    let state = if gpu.usable { "usable" } else { "not usable" };
    format!("  {devices:11} {count} x {target}, {state}")
}

fn json(report: &doctor::Report, findings: &[Finding]) -> Value {
    let mut gpus = Vec::new();
    let mut libraries = Vec::new();
    let mut checked = Vec::new();
    for (platform, diagnosis) in report.platforms() {
        gpus.extend(diagnosis.gpus.iter().map(|gpu| gpu_json(platform, gpu)));
        libraries.extend(diagnosis.libraries.iter().map(|library| library_json(platform, library)));
        checked.extend(diagnosis.checked.iter().map(|what| format!("{platform}: {what}")));
    }
    let findings: Vec<_> = findings.iter().map(finding_json).collect();
    json!({"gpus": gpus, "libraries": libraries, "findings": findings, "checked": checked})
}

fn gpu_json(platform: &str, gpu: &GpuReport) -> Value {
    json!({
        "platform": platform,
        "device": gpu.ordinal.map(|ordinal| format!("{platform}:{ordinal}")),
        "target": gpu.target,
        "effective_target": gpu.effective_target,
        "usable": gpu.usable,
    })
}

fn library_json(platform: &str, library: &LibraryReport) -> Value {
    json!({
        "platform": platform,
        "name": library.name,
        "path": library.path.to_string_lossy(),
        "version": library.version,
    })
}

fn finding_json(finding: &Finding) -> Value {
    json!({
        "code": finding.code,
        "severity": finding.severity.name(),
        "message": finding.message,
        "fix": finding.fix,
    })
}
