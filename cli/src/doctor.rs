//! `stream-executor doctor`.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use serde_json::{Value, json};
use stream_executor::doctor::{Diagnosis, Finding, GpuReport, Probe, Severity};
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
    pub fn run(&self, registry: &Registry) -> Result<Report> {
        if Probe::answer(registry) {
            return Ok(Report { text: String::new(), json: Value::Null, failed: false });
        }
        let mut report = registry.diagnose(self.root.as_deref())?;
        if let Some(folder) = &self.capture {
            registry.capture_diagnosis(self.root.as_deref(), folder)?;
        }
        if self.root.is_none() {
            Probe::this_program()?
                .timeout(Duration::from_secs(self.timeout))
                .run(registry, &mut report);
        }

        let findings = report.findings();
        let mut lines: Vec<_> =
            report.platforms().flat_map(|(name, found)| platform_lines(name, found)).collect();
        for Finding { code, severity, message, fix, .. } in &findings {
            lines.push(format!("\n{}[{code}]: {message}\n  fix: {fix}", severity.name()));
        }
        if findings.iter().all(|finding| finding.severity == Severity::Info) {
            lines.push("\nFound nothing wrong. Checked:".to_owned());
            let checked = report.platforms().filter(|(_, found)| !found.checked.is_empty());
            lines.extend(
                checked.map(|(name, found)| format!("  {name}: {}", found.checked.join("; "))),
            );
        }

        let each = |describe: fn(&str, &Diagnosis) -> Vec<Value>| -> Vec<_> {
            report.platforms().flat_map(|(name, found)| describe(name, found)).collect()
        };
        let described = findings.iter().map(|Finding { code, severity, message, fix, .. }| {
            json!({"code": code, "severity": severity.name(), "message": message, "fix": fix})
        });
        Ok(Report {
            text: lines.join("\n").trim_start().to_owned() + "\n",
            json: json!({
                "gpus": each(|name, found| found.gpus.iter().map(|gpu| gpu_json(name, gpu)).collect()),
                "libraries": each(|name, found| {
                    let libraries = found.libraries.iter();
                    libraries.map(|l| json!({"platform": name, "name": l.name, "path": l.path.to_string_lossy(), "version": l.version})).collect()
                }),
                "findings": described.collect::<Vec<_>>(),
                "checked": each(|name, found| found.checked.iter().map(|what| json!(format!("{name}: {what}"))).collect()),
            }),
            failed: findings.iter().any(|finding| finding.severity == Severity::Error),
        })
    }
}

fn gpu_json(platform: &str, gpu: &GpuReport) -> Value {
    let device = gpu.ordinal.map(|ordinal| format!("{platform}:{ordinal}"));
    json!({"platform": platform, "device": device, "target": gpu.target, "effective_target": gpu.effective_target, "usable": gpu.usable})
}

fn platform_lines(platform: &str, found: &Diagnosis) -> Vec<String> {
    if found.gpus.is_empty() && found.libraries.is_empty() {
        return Vec::new();
    }
    // A machine may have 64 partitions, which are one line here.
    let follows = |a: &GpuReport, b: &GpuReport| {
        (&a.target, &a.effective_target, a.usable, a.ordinal.map(|ordinal| ordinal + 1))
            == (&b.target, &b.effective_target, b.usable, b.ordinal)
    };
    let gpus = found.gpus.chunk_by(follows).map(|run| {
        let GpuReport { target, effective_target, ordinal, usable, .. } = &run[0];
        let devices = match (ordinal, run.len()) {
            (None, _) => "not listed".to_owned(),
            (Some(first), 1) => format!("{platform}:{first}"),
            (Some(first), count) => format!("{platform}:{first}-{}", first + count - 1),
        };
        let posing = if target == effective_target {
            String::new()
        } else {
            format!(" as {effective_target}")
        };
        let (target, state) = (
            if target.is_empty() { "GPU" } else { target },
            if *usable { "usable" } else { "not usable" },
        );
        format!("  {devices:11} {} x {target}{posing}, {state}", run.len())
    });
    let libraries = found
        .libraries
        .iter()
        .map(|l| format!("  {:11} {:12} {}", l.name, l.version, l.path.display()));
    [platform.to_owned()].into_iter().chain(gpus).chain(libraries).collect()
}
