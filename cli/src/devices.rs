//! `stream-executor devices`.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use stream_executor::{DeviceInfo, Error, Provider, Registry, Result};

use crate::Report;

struct Platform {
    name: String,
    devices: Result<Vec<DeviceInfo>>,
    providers: Vec<Provider>,
}

pub fn list(registry: &Registry) -> Result<Report> {
    let platforms: Vec<_> = registry
        .platforms()
        .into_iter()
        .map(|name| Platform {
            devices: registry.devices(&name),
            providers: registry.providers(&name),
            name,
        })
        .collect();
    if platforms.is_empty() {
        // There is nothing to list, and opening a device says why.
        registry.open("auto")?;
    }
    Ok(Report {
        text: platforms.iter().flat_map(Platform::lines).map(|line| line + "\n").collect(),
        json: json!({"platforms": platforms.iter().map(Platform::json).collect::<Vec<_>>()}),
        failed: false,
    })
}

/// The message without the part that the listing already shows.
fn reason(error: &Error) -> String {
    match error {
        Error::PlatformUnavailable { reason, .. } | Error::ProviderUnavailable { reason, .. } => {
            reason.clone()
        }
        other => other.to_string(),
    }
}

impl Platform {
    fn lines(&self) -> Vec<String> {
        let devices = match &self.devices {
            Ok(devices) => devices,
            Err(error) => return vec![format!("{}: unavailable: {}", self.name, reason(error))],
        };
        let mut lines = vec![format!("{}: available", self.name)];
        for (ordinal, info) in devices.iter().enumerate() {
            let DeviceInfo { name, target, memory_bytes, integrated, problem, .. } = info;
            let gibibytes = *memory_bytes as f64 / f64::from(1 << 30);
            let suffix = if *integrated { ", integrated" } else { "" };
            let platform = &self.name;
            lines.push(format!(
                "  {platform}:{ordinal}  {name} ({target}), {gibibytes:.1} GiB{suffix}"
            ));
            if let Some(problem) = problem {
                lines.push(format!("    unusable: {problem}"));
            }
        }
        for Provider { kind, name, problem, .. } in &self.providers {
            let problem = problem.as_ref().map(|error| format!(": unavailable: {}", reason(error)));
            lines.push(format!("  {kind:8} {name}{}", problem.unwrap_or_default()));
        }
        lines
    }

    fn json(&self) -> Value {
        let devices = self.devices.iter().flatten().enumerate().map(|(ordinal, info)| {
            json!({
                "device": format!("{}:{ordinal}", self.name),
                "name": info.name,
                "target": info.target,
                "memory_bytes": info.memory_bytes,
                "integrated": info.integrated,
                "usable": info.problem.is_none(),
                "reason": info.problem,
            })
        });
        let providers = self.providers.iter().map(|Provider { kind, name, problem, .. }| {
            let reason = problem.as_ref().map(reason);
            json!({"kind": kind.name(), "name": name, "available": reason.is_none(), "reason": reason})
        });
        let kinds: BTreeSet<_> =
            self.providers.iter().map(|provider| provider.kind.name()).collect();
        json!({
            "name": self.name,
            "available": self.devices.is_ok(),
            "reason": self.devices.as_ref().err().map(reason),
            "devices": devices.collect::<Vec<_>>(),
            "kinds": kinds,
            "providers": providers.collect::<Vec<_>>(),
        })
    }
}
