//! Plugins that are written in C, and built from the header alone.

mod example;
mod tables;

use std::path::{Path, PathBuf};
use std::process::Command;

/// Builds `source`, a path from the repository's root, as `plugin.so` in `folder`.
fn compile(source: &str, flags: &[&str], folder: &Path) -> PathBuf {
    let library = folder.join("plugin.so");
    let status = Command::new("cc")
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
        .args(["-std=c11", "-pedantic", "-Wall", "-Werror", "-O2", "-shared", "-fPIC"])
        .args(["-Iexecutor/abi/include", source, "-lm", "-o"])
        .arg(&library)
        .args(flags)
        .status();
    assert!(status.unwrap().success());
    library
}
