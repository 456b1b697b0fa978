//! Holds the public Rust API and the C layouts against the records beside this file.
//!
//! A line that is gone is a break. A new line fails too, until `--add` records it, so that a reviewer
//! sees it: a new required method, or a field of an exhaustive struct, is also a break.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use stream_executor_abi as abi;

type Lines = BTreeSet<String>;

const HERE: &str = env!("CARGO_MANIFEST_DIR");
const CRATES: [&str; 9] = [
    "stream-executor",
    "stream-executor-abi",
    "stream-executor-cpu",
    "stream-executor-cuda",
    "stream-executor-mock",
    "stream-executor-onnx",
    "stream-executor-onnxruntime",
    "stream-executor-rocm",
    "stream-executor-sdk",
];

fn rust_api(package: &str) -> Result<Lines> {
    let target = Path::new(HERE).join("../../target/api");
    let toolchain = concat!(env!("CARGO_PKG_RUST_VERSION"), ".0");
    let status = Command::new("rustup")
        .args(["run", "--install", toolchain, "cargo", "doc", "--quiet", "--lib", "--no-deps"])
        .args(["--package", package, "--target-dir"])
        .arg(&target)
        // Rustdoc's JSON is unstable, but one toolchain always writes the same.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("RUSTDOCFLAGS", "-Z unstable-options --output-format json")
        .current_dir(HERE)
        .status()
        .context("cannot run rustup")?;
    ensure!(status.success(), "cannot document {package}");
    let json = target.join(format!("doc/{}.json", package.replace('-', "_")));
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
    let lines = api.items().map(ToString::to_string).filter(|line| is_promised(line));
    Ok(lines.map(|line| without_private_modules(package, line)).collect())
}

/// Rustdoc names some types by the private modules that they are in, which may change.
fn without_private_modules(package: &str, mut line: String) -> String {
    if package != "stream-executor-sdk" {
        line = without_modules(&line, "stream_executor_sdk::", "");
    }
    let private_modules = ["base::", "executable::", "runtime::"];
    private_modules
        .iter()
        .fold(line, |line, module| without_modules(&line, "stream_executor::", module))
}

/// Shortens each path that starts with `root` and then `module` to `root` and its item.
fn without_modules(line: &str, root: &str, module: &str) -> String {
    let start = format!("{root}{module}");
    let mut parts = line.split(&start);
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |line, mut part| {
        let is_module = |name: &str| name.chars().all(|c| c.is_ascii_lowercase() || c == '_');
        while let Some((_, rest)) = part.split_once("::").filter(|(name, _)| is_module(name)) {
            part = rest;
        }
        line + root + part
    })
}

/// Leaves out traits that a private field can take away, methods that their trait implies, and
/// what `mockall` generates.
fn is_promised(line: &str) -> bool {
    let traits = ["Freeze for", "UnwindSafe for", "UnsafeUnpin for", "StructuralPartialEq for"];
    let methods = ["::fmt(", "::clone(", "::eq(", "::hash<", "::drop("];
    let is_generated = line.contains("__mock_");
    !is_generated
        && !line.starts_with("impl !")
        && !traits.iter().chain(&methods).any(|it| line.contains(it))
}

fn c_layouts() -> Lines {
    let fields = abi::LAYOUTS.iter().flat_map(|layout| {
        let name = layout.c_name;
        layout.fields.iter().map(move |(field, at, size)| format!("{name} {at:3} {size} {field}"))
    });
    let sizes = [
        ("ABI_MAJOR", abi::ABI_MAJOR as usize),
        ("ALIGNMENT", abi::ALIGNMENT),
        ("GROUP_ID_BYTES", abi::GROUP_ID_BYTES),
        ("MAX_ARGUMENTS", abi::MAX_ARGUMENTS),
    ];
    let constants = abi::CONSTANTS.iter().map(|(name, value)| format!("SE_{name} = {value}"));
    let sizes = sizes.iter().map(|(name, value)| format!("SE_{name} = {value}"));
    fields.chain(constants).chain(sizes).collect()
}

/// What differs from the record at `path`. With `adds`, new lines join it instead.
fn differences(path: &Path, found: &Lines, adds: bool) -> Result<Vec<String>> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {path:?}"))?;
    let recorded: Lines = text.lines().map(str::to_owned).collect();
    let gone = missing_from(found, &recorded).into_iter().map(|line| format!("gone: {line}"));
    let new = missing_from(&recorded, found);
    if adds {
        fs::write(path, recorded.union(&new).flat_map(|line| [line, "\n"]).collect::<String>())?;
        return Ok(gone.collect());
    }
    Ok(gone.chain(new.iter().map(|line| format!("new:  {line}"))).collect())
}

/// The lines of `wanted` that `present` lacks. No program can name a sealed trait, so the module
/// that one is in does not count.
fn missing_from(present: &Lines, wanted: &Lines) -> Lines {
    let comparable = |line: &String| -> Vec<String> {
        let shorten = |word: &str| word.ends_with("::Sealed").then(|| "Sealed".to_owned());
        line.split(' ').map(|word| shorten(word).unwrap_or_else(|| word.to_owned())).collect()
    };
    let present: BTreeSet<_> = present.iter().map(comparable).collect();
    wanted.iter().filter(|line| !present.contains(&comparable(line))).cloned().collect()
}

fn main() -> Result<()> {
    let adds = env::args().any(|argument| argument == "--add");
    let record = |name| Path::new(HERE).join(format!("records/{name}.txt"));
    let mut all = differences(&record("c-layouts"), &c_layouts(), adds)?;
    for package in CRATES {
        all.extend(differences(&record(package), &rust_api(package)?, adds)?);
    }
    ensure!(
        all.is_empty(),
        "the public API has changed\n{}\nPut back what is gone. Record what is new with `--add`.",
        all.join("\n")
    );
    Ok(())
}

#[test]
fn adding_records_what_is_new_but_excuses_nothing_that_is_gone() {
    let path = env::temp_dir().join(format!("api-record-{}", std::process::id()));
    fs::write(&path, "a\nb\n").unwrap();
    let found = ["b", "c"].map(str::to_owned).into();
    assert_eq!(differences(&path, &found, false).unwrap(), ["gone: a", "new:  c"]);
    assert_eq!(differences(&path, &found, true).unwrap(), ["gone: a"]);
    assert_eq!(differences(&path, &found, false).unwrap(), ["gone: a"]);
    fs::remove_file(path).unwrap();
}
