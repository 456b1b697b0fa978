//! Holds the executor's modules to their layers, and keeps import cycles out of the GPU plugins.

mod cycles;
mod imports;
mod order;

use std::fs;
use std::path::Path;

use imports::ImportGraph;

/// Parses the crate whose sources are in this folder of the repository.
fn parse_folder(folder: &str) -> ImportGraph {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(folder);
    ImportGraph::parse(&|file| fs::read_to_string(folder.join(file)).ok())
}

/// Parses a made-up crate, from the name and the text of each file. A file that is not given is
/// empty if it is a `mod.rs`.
fn parse_files(files: &[(&str, &str)]) -> ImportGraph {
    ImportGraph::parse(&|wanted| match files.iter().find(|(name, _)| *name == wanted) {
        Some((_, text)) => Some((*text).to_owned()),
        None => wanted.ends_with("/mod.rs").then(String::new),
    })
}
