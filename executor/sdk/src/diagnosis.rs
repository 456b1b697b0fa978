//! What a platform can tell of a machine by looking at its files, without starting its runtime.

use std::path::PathBuf;

use stream_executor_abi as abi;

/// How much a finding matters. The worst sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(i32)]
#[non_exhaustive]
pub enum Severity {
    /// The problem costs a GPU that the user would want.
    Error = abi::SEVERITY_ERROR,
    /// The problem costs less than a GPU, such as one kind of op.
    Warning = abi::SEVERITY_WARNING,
    /// Nothing is wrong.
    Info = abi::SEVERITY_INFO,
}

impl Severity {
    /// As the command prints it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Error => "error",
            Self::Warning => "warning",
            Self::Info => "info",
        }
    }
}

/// One thing that was found, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// A stable name, as in `library-missing`.
    pub code: String,
    /// How much it matters.
    pub severity: Severity,
    /// The cause, with its evidence.
    pub message: String,
    /// The remedy, with a command to copy where there is one.
    pub fix: String,
}

impl Finding {
    /// A finding with these fields.
    pub fn new(
        severity: Severity,
        code: &str,
        message: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        Self { code: code.to_owned(), severity, message: message.into(), fix: fix.into() }
    }
}

/// A GPU that the machine has, whether or not it can be used.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuReport {
    /// What the GPU really is, as in `gfx1031`. It is empty if the files do not say.
    pub target: String,
    /// What the runtime takes it for, after any override.
    pub effective_target: String,
    /// The GPU's number among the platform's devices, if the runtime will list it.
    pub ordinal: Option<usize>,
    /// Whether the runtime will list it, and the platform's BLAS can run on it.
    pub usable: bool,
}

/// A vendor's library that would be loaded.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LibraryReport {
    /// As in `rocBLAS`.
    pub name: String,
    /// Where it is.
    pub path: PathBuf,
    /// As its file name has it.
    pub version: String,
}

impl LibraryReport {
    /// A report with these fields.
    pub fn new(
        name: impl Into<String>,
        path: impl Into<PathBuf>,
        version: impl Into<String>,
    ) -> Self {
        Self { name: name.into(), path: path.into(), version: version.into() }
    }
}

/// All that one platform found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Diagnosis {
    /// The GPUs, in the driver's order.
    pub gpus: Vec<GpuReport>,
    /// The vendor's libraries that were found.
    pub libraries: Vec<LibraryReport>,
    /// What is wrong, or worth knowing.
    pub findings: Vec<Finding>,
    /// What was looked at, for a user whose trouble is none of it.
    pub checked: Vec<String>,
}

impl Diagnosis {
    /// Adds a finding, unless the same one is there.
    pub fn report(
        &mut self,
        severity: Severity,
        code: &str,
        message: impl Into<String>,
        fix: impl Into<String>,
    ) {
        let finding = Finding::new(severity, code, message, fix);
        if !self.findings.contains(&finding) {
            self.findings.push(finding);
        }
    }
}
