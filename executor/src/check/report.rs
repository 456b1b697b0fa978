//! What the suite found.

use std::fmt;

use crate::{Program, Tensors};

/// How one case ended.
#[derive(Clone, Debug)]
pub enum Outcome {
    /// The device did what the format says.
    Passed,
    /// It did something else, or gave an error.
    Failed(Box<Failure>),
    /// The provider declined, or the kind has none that works here. The text says which.
    Unsupported(String),
    /// The case cannot show anything on this device, as when the memory is too small for it.
    Skipped(String),
}

/// What went wrong in a case.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Failure {
    /// The error, or the first difference from what was expected.
    pub reason: String,
    /// The case as a program, if it is one.
    pub reproduction: Option<Reproduction>,
}

/// All that is needed to run a case again, outside the suite.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Reproduction {
    /// The program.
    pub program: Program,
    /// Its inputs, constants and initial state.
    pub data: Tensors,
    /// The number of times to execute it.
    pub executions: usize,
    /// Its outputs and state afterwards, on a correct device.
    pub expected: Tensors,
}

/// The outcome of each case. It displays as a line for each failure, and then the counts.
#[derive(Clone, Debug)]
pub struct Report {
    pub(super) outcomes: Vec<(String, Outcome)>,
    pub(super) is_conclusive: bool,
}

impl Report {
    /// Each case's name and outcome, in the order in which they ran.
    pub fn outcomes(&self) -> impl Iterator<Item = (&str, &Outcome)> {
        self.outcomes.iter().map(|(name, outcome)| (name.as_str(), outcome))
    }

    /// Each case that failed.
    pub fn failures(&self) -> impl Iterator<Item = (&str, &Failure)> {
        self.outcomes().filter_map(|(name, outcome)| match outcome {
            Outcome::Failed(failure) => Some((name, &**failure)),
            _ => None,
        })
    }

    /// Whether no case failed, and some passed. Cases with empty results pass with any provider, so they
    /// count only in a suite that has no others.
    pub fn is_success(&self) -> bool {
        self.failed() == 0 && self.passed() > 0 && self.is_conclusive
    }

    /// The number of cases that passed.
    pub fn passed(&self) -> usize {
        self.count(|outcome| matches!(outcome, Outcome::Passed))
    }

    /// The number that failed.
    pub fn failed(&self) -> usize {
        self.failures().count()
    }

    /// The number that the device does not support.
    pub fn unsupported(&self) -> usize {
        self.count(|outcome| matches!(outcome, Outcome::Unsupported(_)))
    }

    /// The number that were skipped.
    pub fn skipped(&self) -> usize {
        self.count(|outcome| matches!(outcome, Outcome::Skipped(_)))
    }

    /// The counts, as in `280 passed, 1 failed, 9 unsupported`.
    pub fn summary(&self) -> String {
        let passed = self.passed();
        let failed = self.failed();
        let unsupported = self.unsupported();
        let counts = format!("{passed} passed, {failed} failed, {unsupported} unsupported");
        match self.skipped() {
            0 => counts,
            skipped => format!("{counts}, {skipped} skipped"),
        }
    }

    fn count(&self, counts: fn(&Outcome) -> bool) -> usize {
        self.outcomes().filter(|(_, outcome)| counts(outcome)).count()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, failure) in self.failures() {
            writeln!(f, "FAILED {name}: {}", failure.reason)?;
        }
        f.write_str(&self.summary())
    }
}
