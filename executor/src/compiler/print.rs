//! Writes a graph for people, with a line for each instruction:
//!
//! ```text
//! %3 = gemm(a: %0 `x`, b: %1 `w`) from thunk 0
//! %4 `y` = map(x: %3, `relu(x)`) from thunk 1
//! ```
//!
//! A value shows the name of its buffer unless that is a temporary. The alternate form, `{:#}`,
//! adds each operand's view.

use std::fmt;

use stream_executor_sdk::ops::Map;
use stream_executor_sdk::quoted;

use super::graph::{Edge, Graph, Instruction, Stage};
use crate::program::Role;

impl fmt::Display for Graph<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for instruction in &self.instructions {
            writeln!(f, "{}", self.line(instruction, f.alternate()))?;
        }
        Ok(())
    }
}

impl Graph<'_> {
    fn line(&self, instruction: &Instruction<'_>, shows_views: bool) -> String {
        let results: Vec<_> = instruction.writes().map(|it| self.edge(it, shows_views)).collect();

        let mut arguments = Vec::new();
        for edge in instruction.reads() {
            let name = edge.name.strip_prefix(Map::INPUT_PREFIX).unwrap_or(&edge.name);
            arguments.push(format!("{}: {}", name.escape_debug(), self.edge(edge, shows_views)));
        }
        if let Some(expression) = instruction.expression() {
            arguments.push(format!("`{}`", expression.to_text(&instruction.input_names())));
        } else {
            for (name, value) in instruction.attributes.iter() {
                arguments.push(format!("{}: {value}", name.escape_debug()));
            }
        }

        let origins: Vec<_> = instruction.origins.iter().map(usize::to_string).collect();
        let purpose = match instruction.helps {
            Some(position) => format!("for thunk {position}"),
            None => format!("from thunk {}", origins.join(", ")),
        };
        format!(
            "{} = {}({}) {purpose}{}",
            results.join(", "),
            instruction.op.escape_debug(),
            arguments.join(", "),
            if instruction.stage == Stage::Initialize { ", at initialize" } else { "" }
        )
    }

    fn edge(&self, edge: &Edge<'_>, shows_view: bool) -> String {
        let mut words = vec![format!("%{}", edge.value.0)];
        let spec = self.spec_of(edge.value);
        if spec.role != Role::Temp {
            words.push(quoted(&spec.name));
        }
        if shows_view {
            words.push(edge.view.to_string());
        }
        if let Some(kept) = edge.keeps {
            words.push(format!("over %{}", kept.0));
        }
        words.join(" ")
    }
}
