//! What a plugin gives this crate: its runtime, its math libraries, and its doctor.

use std::path::Path;

use stream_executor_sdk::{Diagnosis, Error, Finding, Result, Severity};

use crate::system::{Capture, System};
use crate::{Blas, Context, Dnn, Fft, Nccl, Runtime};

/// Starts the vendor's runtime, once for the process, or says why it cannot work here.
pub type Start = fn() -> Result<&'static dyn Vendor>;

/// Examines a machine without starting the vendor's runtime.
#[derive(Clone, Copy, Debug)]
pub struct Doctor {
    /// Says what is wrong.
    pub diagnose: fn(&System<'_>) -> Diagnosis,
    /// Copies what `diagnose` reads.
    pub capture: fn(&Capture<'_>) -> std::io::Result<()>,
}

impl Doctor {
    /// Explains why the runtime did not start. The runtime's own `error` seldom gives the cause, so
    /// the doctor's finding comes first. `node` is the device node that a machine with such a GPU
    /// has.
    pub fn explain(&self, error: &Error, node: &str) -> Error {
        let diagnosis = (self.diagnose)(&System::LIVE);
        match diagnosis.findings.iter().find(|finding| finding.severity == Severity::Error) {
            Some(Finding { message, fix, .. }) if !error.to_string().contains(fix) => {
                Error::Unavailable(format!("{message}; {fix} ({error})"))
            }
            None if !Path::new(node).exists() => {
                Error::Absent(format!("there is no {node}, so no such GPU, and {error}"))
            }
            _ => Error::Unavailable(error.to_string()),
        }
    }
}

/// A vendor's runtime with its math libraries. The methods that take a [`Context`] are called with
/// that GPU current.
pub trait Vendor: Runtime {
    /// Opens the library of matrix products. [`Error::Unsupported`] from this method or the next
    /// leaves the kind to the portable kernels, with a warning.
    fn blas(&self, context: Context) -> Result<Box<dyn Blas>>;

    /// Opens the library of convolutions.
    fn dnn(&self, context: Context) -> Result<Box<dyn Dnn>>;

    /// Opens the library of Fourier transforms.
    fn fft(&self, context: Context) -> Result<Box<dyn Fft>>;

    /// Loads the library of collectives.
    fn nccl(&self) -> Result<&'static Nccl>;
}
