//! `inspect`, which lists what an ONNX model takes, gives and needs.

use std::path::PathBuf;

use clap::Args;
use serde_json::{Value, json};
use stream_executor::Result;
use stream_executor_onnx::{Dimension, Model, Port};

use crate::Report;

#[derive(Args)]
pub struct Inspect {
    /// The model, as ONNX
    model: PathBuf,
}

fn port_json(port: &Port) -> Value {
    let axis = |dimension: &Dimension| match dimension {
        Dimension::Fixed(length) => json!(length),
        Dimension::Named(name) => json!(name),
        Dimension::Unknown => Value::Null,
    };
    json!({
        "name": port.name,
        "dtype": port.dtype.as_ref().ok().map(|dtype| dtype.name()),
        "shape": port.shape.as_ref().map(|shape| shape.iter().map(axis).collect::<Vec<_>>()),
        "static": port.is_static,
    })
}

fn port_line(port: &Port) -> String {
    let note = if port.is_static { "  (its value decides a shape or a branch)" } else { "" };
    format!("{}  {}{note}", port.name.escape_debug(), port.type_text())
}

/// A heading, and its lines beside it.
fn section(heading: &str, lines: impl IntoIterator<Item = String>) -> String {
    let lines: Vec<_> = lines.into_iter().collect();
    let body =
        if lines.is_empty() { "none".to_owned() } else { lines.join(&format!("\n{:13}", "")) };
    format!("{heading:13}{body}\n")
}

impl Inspect {
    pub fn run(&self) -> Result<Report> {
        let model = Model::open(&self.model)?;
        // Older exporters list every weight as an input with a default.
        let inputs = || model.inputs().iter().filter(|port| !port.has_default);
        let ops = model.ops();
        let unsupported = model.unsupported();
        let sections = [
            section("opset", [model.opset().to_string()]),
            section("weights", [format!("{} bytes", model.weight_bytes())]),
            section("inputs", inputs().map(port_line)),
            section("outputs", model.outputs().iter().map(port_line)),
            section(
                "ops",
                ops.iter().map(|(op, count)| format!("{count:<6} {}", op.escape_debug())),
            ),
            section("unsupported", unsupported.iter().map(ToString::to_string)),
        ];
        let unsupported =
            unsupported.iter().map(|it| json!({"name": it.name, "op": it.op, "reason": it.reason}));
        let json = json!({
            "opset": model.opset(),
            "weight_bytes": model.weight_bytes(),
            "inputs": inputs().map(port_json).collect::<Vec<_>>(),
            "outputs": model.outputs().iter().map(port_json).collect::<Vec<_>>(),
            "ops": ops,
            "unsupported": unsupported.collect::<Vec<_>>(),
        });
        Ok(Report { text: sections.concat(), json, failed: false })
    }
}
