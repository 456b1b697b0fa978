//! The device and the versions that a table was measured with. Nothing here names a user or a host.

use std::fs;

use serde_json::{Map, Value, json};
use stream_executor::doctor::LibraryReport;
use stream_executor::{Device, Registry};

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub struct Machine<'a> {
    device: &'a Device,
    /// The operating system's kernel, and the processor's architecture.
    system: String,
    libraries: Vec<LibraryReport>,
}

impl<'a> Machine<'a> {
    pub fn describe(registry: &Registry, device: &'a Device) -> Self {
        let mut libraries = Vec::new();
        match registry.diagnose(None) {
            Ok(report) => {
                let own = report.platforms().filter(|(name, _)| *name == device.platform());
                libraries.extend(own.flat_map(|(_, found)| found.libraries.clone()));
            }
            Err(error) => tracing::warn!("the libraries' versions are left out, since {error}"),
        }
        let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        let system = format!("Linux {} {}", kernel.trim(), std::env::consts::ARCH);
        Self { device, system, libraries }
    }

    pub fn text(&self) -> String {
        let gibibytes = self.device.info().memory_bytes as f64 / f64::from(1 << 30);
        let mut text = format!("stream-executor {VERSION} on {}\n", self.system);
        text += &format!("device     {}, {gibibytes:.1} GiB\n", self.device);
        if !self.libraries.is_empty() {
            let named =
                |it: &LibraryReport| format!("{} {}", it.name, it.version).trim().to_owned();
            let libraries: Vec<_> = self.libraries.iter().map(named).collect();
            text += &format!("libraries  {}\n", libraries.join(", "));
        }
        text
    }

    pub fn json(&self) -> Value {
        let info = self.device.info();
        let libraries: Map<_, _> =
            self.libraries.iter().map(|it| (it.name.clone(), json!(it.version))).collect();
        json!({
            "version": VERSION,
            "system": self.system,
            "device": self.device.name(),
            "name": info.name,
            "target": info.target,
            "memory_bytes": info.memory_bytes,
            "libraries": libraries,
        })
    }
}
