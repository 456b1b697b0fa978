//! A module of `executor/src` imports only the layers before its own.

use crate::imports::ImportGraph;
use crate::{parse_files, parse_folder};

const LAYERS: &[&str] = &[
    "base",
    "plugin",
    "runtime",
    "registry",
    "reference",
    "planning",
    "program",
    "compiler",
    "executable",
];

/// These modules may import every layer. Nothing imports them, not even another leaf.
const LEAVES: &[&str] = &["replicas", "check", "doctor"];

/// Released paths, which a `pub use` keeps although their items live in a later layer.
const RELEASED_PATHS: &[&str] = &["program::Executable", "program::Store", "program::ThunkInfo"];

/// The position of a module in the order. All leaves share the last one.
fn position(module: &str) -> Option<usize> {
    if LEAVES.contains(&module) {
        return Some(LAYERS.len());
    }
    LAYERS.iter().position(|layer| *layer == module)
}

/// A line for each module that has no layer, and for each import against the order.
fn violations(graph: &ImportGraph) -> Vec<String> {
    let mut found = Vec::new();
    for module in &graph.modules {
        if position(module).is_none() {
            found.push(format!("lib.rs: `{module}` is in no layer"));
        }
    }
    for import in &graph.imports {
        if import.reexport.as_deref().is_some_and(|path| RELEASED_PATHS.contains(&path)) {
            continue;
        }
        if let (Some(from), Some(to)) = (position(&import.from), position(&import.to))
            && to >= from
        {
            found.push(import.to_string());
        }
    }
    found
}

#[test]
fn the_executor_imports_only_earlier_layers() {
    let graph = parse_folder("executor/src");
    let found = violations(&graph);
    assert!(found.is_empty(), "the order is {LAYERS:?}, then {LEAVES:?}:\n{}", found.join("\n"));
    for module in LAYERS.iter().chain(LEAVES) {
        assert!(graph.modules.contains(*module), "the executor has no module `{module}`");
    }
}

const MADE_UP_ROOT: &str = "
    mod base; mod runtime; mod registry; mod program; mod compiler; mod executable;
    mod check; mod doctor;
    pub use base::Error;
    pub use half::f16;
    pub use program::{Executable, Program};
    pub use registry::{Registry, catalog::Catalog as Renamed};
";
const MADE_UP_PROGRAM: &str = "mod inner; pub use crate::executable::{Executable, Store};";

/// The violations of a made-up executor in which `file` has the text `source`.
fn violations_with(file: &str, source: &str) -> Vec<String> {
    violations(&parse_files(&[
        (file, source),
        ("lib.rs", MADE_UP_ROOT),
        ("runtime/mod.rs", "mod inner;"),
        ("program/mod.rs", MADE_UP_PROGRAM),
    ]))
}

#[test]
fn each_form_of_import_from_a_later_layer_is_caught() {
    for source in [
        "use crate::registry::Catalog;",
        "use crate::{base::Error, registry::{self, Catalog}};",
        "use crate::registry as other;",
        "use crate::registry::*;",
        "pub use crate::registry::Catalog;",
        "use crate::Registry;",
        "use crate::Renamed;",
        "use super::super::registry::Catalog;",
        "use super::super::Registry;",
        "use crate as root; fn f() { root::registry::open() }",
        "mod deeper { use super::super::super::registry; }",
        "fn f() { use crate::Registry; }",
        "fn f() { crate::registry::open() }",
        "fn f() { super::super::Registry::new(); }",
        "fn f(_: Vec<crate::Registry>) {}",
        "fn f() { let crate::Registry { .. } = g(); }",
        "fn f() { <T as crate::registry::Open>::open() }",
        "impl crate::Registry {}",
        "fn f() { vec![Pair { first: crate::Registry::new() }]; }",
        "macro_rules! m { () => { $crate::registry::open() } }",
        "m! { use crate::{Error, Registry}; }",
        "#[error(\"{}\", crate::registry::name())] struct S;",
        "#[cfg(not(test))] use crate::Registry;",
        "#[cfg(any(test, unix))] use crate::Registry;",
    ] {
        let found = violations_with("runtime/inner.rs", source);
        assert_eq!(found, ["runtime/inner.rs:1: `runtime` imports `registry`"], "{source}");
    }
}

#[test]
fn a_glob_of_the_root_imports_every_layer() {
    for source in ["use crate::*;", "use super::*;"] {
        let found = violations_with("executable/mod.rs", source);
        assert_eq!(found.len(), 2, "{source}: {found:?}");
    }
}

#[test]
fn earlier_layers_comments_and_tests_are_allowed() {
    for source in [
        "use crate::base::Error; use crate::{Error, f16}; use super::Device;",
        "use other_crate::registry::Catalog; fn f(registry: u8) { m!(registry) }",
        "/// See [`crate::Registry`].\npub(crate) fn f() {} // crate::registry",
        "#[cfg(test)] mod tests { use crate::Registry; }",
        "#[cfg(all(test, feature = \"cpu\"))] mod tests { use crate::Registry; }",
    ] {
        let found = violations_with("runtime/inner.rs", source);
        assert!(found.is_empty(), "{source}: {found:?}");
    }
}

#[test]
fn a_released_path_does_not_open_a_way_to_its_layer() {
    let in_mod_rs = format!("{MADE_UP_PROGRAM} fn f(_: Store) {{}}");
    for (file, source) in [
        ("compiler/mod.rs", "use crate::Executable;"),
        ("compiler/mod.rs", "use crate::program::Store;"),
        ("compiler/mod.rs", "use crate::program::*;"),
        ("compiler/mod.rs", "use crate::program::{self}; fn f(_: program::Store) {}"),
        ("program/inner.rs", "use super::Store;"),
        ("program/mod.rs", &in_mod_rs),
        ("program/mod.rs", "use crate::executable::Store;"),
        ("program/mod.rs", "pub use crate::executable::Other;"),
    ] {
        let found = violations_with(file, source);
        assert!(found.len() == 1 && found[0].ends_with("`executable`"), "{source}: {found:?}");
    }
}

#[test]
fn a_leaf_may_not_import_another() {
    let found = violations_with("doctor/mod.rs", "use crate::Executable;\nuse crate::check;");
    assert_eq!(found, ["doctor/mod.rs:2: `doctor` imports `check`"]);
}

#[test]
fn a_module_or_an_item_outside_the_layers_is_caught() {
    for source in ["mod extra;", "mod extra {}", "fn extra() {}"] {
        assert_eq!(violations_with("lib.rs", source), ["lib.rs: `extra` is in no layer"]);
    }
}
