//! Says why a GPU does not work, and how to fix it.
//!
//! [`Registry::diagnose`] has each plugin examine the machine's files. It loads no vendor library
//! and changes nothing. A [`Probe`] then tries each device in child processes, so that a vendor's
//! abort or hang becomes a finding too.

mod child;
mod probe;

use std::path::Path;

pub use probe::Probe;
pub use stream_executor_sdk::{Diagnosis, Finding, GpuReport, LibraryReport, Severity};

use crate::{Error, Registry, Result};

/// What was found on a machine.
#[derive(Clone, Debug)]
pub struct Report {
    platforms: Vec<(String, Diagnosis)>,
}

impl Report {
    /// What each platform found, in the order of `auto`.
    pub fn platforms(&self) -> impl Iterator<Item = (&str, &Diagnosis)> {
        self.platforms.iter().map(|(name, diagnosis)| (name.as_str(), diagnosis))
    }

    /// All findings, the worst first.
    pub fn findings(&self) -> Vec<Finding> {
        let mut findings: Vec<_> =
            self.platforms.iter().flat_map(|(_, found)| found.findings.clone()).collect();
        findings.sort_by_key(|finding| finding.severity);
        if findings.is_empty() && self.platforms.iter().all(|(_, found)| found.gpus.is_empty()) {
            let fix = "if it has one, give it to this container or virtual machine; else use `cpu`";
            findings.push(Finding::new(Severity::Info, "no-gpu", "this machine shows no GPU", fix));
        }
        findings
    }
}

impl Registry {
    /// Examines this machine, or with `root` a copy of some machine's `sys`, `dev`, `opt` and `usr`.
    /// The variables and the user are this process's own either way.
    pub fn diagnose(&self, root: Option<&Path>) -> Result<Report> {
        if let Some(root) = root {
            root.read_dir().map_err(|error| Error::io("read", root, error))?;
        }
        let mut platforms = Vec::new();
        for platform in self.raw_platforms()? {
            let diagnosis = platform
                .diagnose(root)
                .map_err(|error| Error::from_plugin(&platform.name, error))?;
            platforms.push((platform.name.clone(), diagnosis));
        }
        Ok(Report { platforms })
    }

    /// Writes what [`Self::diagnose`] reads into a new or empty folder, for a bug report. It holds
    /// no user name, host name or serial number.
    pub fn capture_diagnosis(&self, root: Option<&Path>, folder: &Path) -> Result<()> {
        let unwritable = |error| Error::io("write", folder, error);
        std::fs::create_dir_all(folder).map_err(unwritable)?;
        if folder.read_dir().map_err(unwritable)?.next().is_some() {
            return Err(unwritable(std::io::ErrorKind::DirectoryNotEmpty.into()));
        }
        for platform in self.raw_platforms()? {
            platform
                .capture(root, folder)
                .map_err(|error| unwritable(std::io::Error::other(error)))?;
        }
        Ok(())
    }
}
