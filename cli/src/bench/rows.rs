//! The result of each case, as a row of a Markdown table and as JSON.

use std::collections::HashSet;

use serde_json::{Value, json};
use stream_executor::{Error, Result};

use super::cases::Case;
use super::measure::{AlgorithmUse, Measurement};
use crate::run::milliseconds;

const HEADINGS: [&str; 6] = ["case", "shape", "ms", "rate", "answer", "algorithm"];
/// The columns that hold numbers.
const RIGHT_ALIGNED: [&str; 2] = ["ms", "rate"];

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Right,
    Wrong,
    Failed,
    Unsupported,
}

impl Outcome {
    fn name(self) -> &'static str {
        match self {
            Self::Right => "right",
            Self::Wrong => "wrong",
            Self::Failed => "failed",
            Self::Unsupported => "unsupported",
        }
    }
}

pub struct Row<'a> {
    case: &'a Case,
    measured: Result<Measurement>,
}

impl<'a> Row<'a> {
    pub fn new(case: &'a Case, measured: Result<Measurement>) -> Self {
        Self { case, measured }
    }

    fn outcome(&self) -> Outcome {
        match &self.measured {
            Ok(Measurement { difference: None, .. }) => Outcome::Right,
            Ok(Measurement { difference: Some(_), .. }) => Outcome::Wrong,
            Err(Error::Unsupported { .. }) => Outcome::Unsupported,
            Err(_) => Outcome::Failed,
        }
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.outcome(), Outcome::Wrong | Outcome::Failed)
    }

    /// Why its outcome is not [`Outcome::Right`].
    fn reason(&self) -> Option<String> {
        match &self.measured {
            Ok(measurement) => measurement.difference.clone(),
            Err(error) => Some(error.to_string()),
        }
    }

    fn algorithms(&self) -> &[AlgorithmUse] {
        self.measured.as_ref().map_or(&[], |measurement| &measurement.algorithms)
    }

    fn rate(&self, measurement: &Measurement) -> f64 {
        self.case.workload.work().amount / measurement.time.as_secs_f64()
    }

    pub fn json(&self) -> Value {
        let measurement = self.measured.as_ref().ok();
        let algorithms = self.algorithms().iter().map(|AlgorithmUse { op, algorithm, thunks }| {
            json!({"op": op, "algorithm": algorithm, "thunks": thunks})
        });
        json!({
            "name": self.case.name,
            "shape": self.case.workload.to_string(),
            "outcome": self.outcome().name(),
            "reason": self.reason(),
            "algorithms": algorithms.collect::<Value>(),
            "initialize_ms": measurement.map(|it| milliseconds(it.initialize)),
            "median_ms": measurement.map(|it| milliseconds(it.time)),
            "rate": measurement.map(|it| self.rate(it)),
            "rate_unit": self.case.workload.work().rate_unit,
        })
    }

    /// One for each of the [`HEADINGS`].
    fn cells(&self) -> [String; 6] {
        let measurement = self.measured.as_ref().ok();
        let unit = self.case.workload.work().rate_unit;
        let time = measurement.map(|it| format!("{:.3}", milliseconds(it.time)));
        let rate = measurement.map(|it| format!("{:.1} {unit:8}", self.rate(it)));
        let outcome = self.outcome().name();
        [
            self.case.name.clone(),
            self.case.workload.to_string(),
            time.unwrap_or_default(),
            rate.unwrap_or_default(),
            if self.has_failed() { outcome.to_uppercase() } else { outcome.to_owned() },
            algorithm_cell(self.algorithms()),
        ]
    }

    /// What does not fit in its cells.
    fn notes(&self) -> Vec<String> {
        let mut notes = Vec::from_iter(self.reason());
        if self.algorithms().len() > 1 {
            let count = |it: &AlgorithmUse| format!("{} {} by {}", it.thunks, it.op, it.algorithm);
            notes.push(self.algorithms().iter().map(count).collect::<Vec<_>>().join(", "));
        }
        notes.iter().map(|note| format!("- {}: {note}\n", self.case.name)).collect()
    }
}

/// The most used algorithm, and how many others there are. Several ops may share one.
fn algorithm_cell(uses: &[AlgorithmUse]) -> String {
    let Some(first) = uses.first() else { return String::new() };
    let names: HashSet<_> = uses.iter().map(|it| &it.algorithm).collect();
    match names.len() - 1 {
        0 => first.algorithm.clone(),
        others => format!("{} and {others} more", first.algorithm),
    }
}

/// A table that reads as well on a terminal as in a bug report, with the rows' notes below it.
pub fn table(rows: &[Row<'_>]) -> String {
    let mut lines = vec![HEADINGS.map(String::from)];
    lines.extend(rows.iter().map(Row::cells));
    let width = |column: usize| lines.iter().map(|line| line[column].len()).max().unwrap_or(0);
    let widths: [usize; 6] = std::array::from_fn(width);
    lines.insert(1, widths.map(|width| "-".repeat(width)));

    let mut text = String::new();
    for line in &lines {
        for ((cell, width), heading) in line.iter().zip(widths).zip(HEADINGS) {
            if RIGHT_ALIGNED.contains(&heading) {
                text += &format!("| {cell:>width$} ");
            } else {
                text += &format!("| {cell:width$} ");
            }
        }
        text += "|\n";
    }
    let notes: String = rows.iter().flat_map(Row::notes).collect();
    if notes.is_empty() { text } else { format!("{text}\n{notes}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_algorithm_that_serves_two_ops_counts_once() {
        let uses = [("gemm", "avx2"), ("attention", "avx2"), ("conv", "avx2+winograd")].map(
            |(op, algorithm)| AlgorithmUse {
                op: op.into(),
                algorithm: algorithm.into(),
                thunks: 1,
            },
        );
        assert_eq!(algorithm_cell(&uses[..2]), "avx2");
        assert_eq!(algorithm_cell(&uses), "avx2 and 1 more");
    }
}
