//! Reads the names of a classifier's classes.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

#[derive(Deserialize)]
struct Config {
    id2label: BTreeMap<usize, String>,
}

/// Reads a `config.json` with `id2label`, or a text with one name a line.
pub fn read(path: &Path, classes: usize) -> Result<Vec<String>> {
    let unreadable = || format!("cannot read labels from {}", path.display());
    let text = fs::read_to_string(path).with_context(unreadable)?;
    let names: Vec<_> = if text.trim_start().starts_with('{') {
        let config: Config = serde_json::from_str(&text).with_context(unreadable)?;
        config.id2label.into_values().collect()
    } else {
        text.trim_end().lines().map(str::to_owned).collect()
    };
    let count = names.len();
    ensure!(count == classes, "{} names {count} classes; the model has {classes}", path.display());
    Ok(names)
}
