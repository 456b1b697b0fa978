//! The conformance suite, by which anyone proves a plugin or a machine.
//!
//! Each op runs against a plain `f64` reference that shares no arithmetic with any plugin. Streams,
//! events and copies are held to their order. Cases are named and deterministic, and a failure is
//! a value: nothing here prints.
//!
//! ```
//! use stream_executor::{Registry, check::Suite};
//!
//! let device = Registry::discover()?.open("cpu")?;
//! let report = Suite::standard().matching("softmax/").run(&device);
//! assert!(report.is_success(), "{report}");
//! # Ok::<(), stream_executor::Error>(())
//! ```

mod cases;
mod draft;
mod interpret;
mod report;
mod stall;
mod trial;

use std::fmt;

pub use report::{Failure, Outcome, Report, Reproduction};

use crate::reference::Tolerance;
use crate::{DType, Device, Error, Kind, Result};

/// The largest error that the suite allows in one op's result of this type, as a share of the
/// largest expected magnitude. It is 0 for an integer type.
///
/// ```
/// use stream_executor::{DType, check::tolerance};
///
/// assert!(tolerance(DType::F32)? < tolerance(DType::F16)?);
/// # Ok::<(), stream_executor::Error>(())
/// ```
pub fn tolerance(dtype: DType) -> Result<f64> {
    Tolerance::OfType.share(dtype)
}

/// A list of cases.
pub struct Suite {
    cases: Vec<Case>,
}

struct Case {
    name: String,
    /// The kinds of library that the case needs. A case for the platform itself has none.
    kinds: Vec<Kind>,
    /// Whether its results are empty. The executor passes such a case without asking a provider.
    is_empty: bool,
    body: Box<dyn Fn(&Device) -> Verdict + Send + Sync>,
}

/// The result of a case. `Err` holds any outcome but a pass, so that a case can end early with `?`.
type Verdict<T = ()> = Result<T, Outcome>;

impl Suite {
    /// Every case but the large ones.
    pub fn standard() -> Self {
        Self { cases: cases::standard() }
    }

    /// Adds the cases with more than 2^31 elements, which take 4 to 17 GiB of device memory each.
    #[must_use]
    pub fn with_large(mut self) -> Self {
        self.cases.extend(cases::large());
        self
    }

    /// Keeps the cases whose name contains `text`.
    #[must_use]
    pub fn matching(mut self, text: &str) -> Self {
        self.cases.retain(|case| case.name.contains(text));
        self
    }

    /// Keeps the cases that test libraries of these kinds, and no other.
    #[must_use]
    pub fn of_kinds(mut self, kinds: &[Kind]) -> Self {
        let is_covered = |case: &Case| case.kinds.iter().all(|kind| kinds.contains(kind));
        self.cases.retain(|case| !case.kinds.is_empty() && is_covered(case));
        self
    }

    /// The names of its cases, in the order in which they run.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.cases.iter().map(|case| case.name.as_str())
    }

    /// Runs every case, with the providers that `device` has been told to use.
    pub fn run(&self, device: &Device) -> Report {
        self.run_with_progress(device, |_, _| {})
    }

    /// Like [`Self::run`], and tells `starting` the position and name of each case before it runs.
    pub fn run_with_progress(
        &self,
        device: &Device,
        mut starting: impl FnMut(usize, &str),
    ) -> Report {
        let mut outcomes = Vec::new();
        let mut has_real_pass = false;
        for (position, case) in self.cases.iter().enumerate() {
            starting(position, &case.name);
            let outcome = (case.body)(device).err().unwrap_or(Outcome::Passed);
            has_real_pass |= matches!(outcome, Outcome::Passed) && !case.is_empty;
            outcomes.push((case.name.clone(), outcome));
        }
        let has_only_empty_cases = self.cases.iter().all(|case| case.is_empty);
        Report { outcomes, is_conclusive: has_real_pass || has_only_empty_cases }
    }
}

impl fmt::Debug for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Suite({} cases)", self.cases.len())
    }
}

impl From<Error> for Outcome {
    fn from(error: Error) -> Self {
        match error {
            Error::Unsupported { .. }
            | Error::KindNotRegistered { .. }
            | Error::ProviderUnavailable { .. } => Self::Unsupported(error.to_string()),
            _ => failed(error),
        }
    }
}

fn failed(reason: impl fmt::Display) -> Outcome {
    Outcome::Failed(Box::new(Failure { reason: reason.to_string(), reproduction: None }))
}

fn require(holds: bool, otherwise: impl fmt::Display) -> Verdict {
    if holds { Ok(()) } else { Err(failed(otherwise)) }
}
