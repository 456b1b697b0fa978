//! The top-level modules of a GPU plugin do not import each other in a circle.

use std::collections::{BTreeSet, VecDeque};

use crate::imports::{Import, ImportGraph};
use crate::{parse_files, parse_folder};

/// The shortest chain of imports that leads from `start` back to `start`.
fn cycle_through<'a>(graph: &'a ImportGraph, start: &'a str) -> Option<Vec<&'a Import>> {
    let mut visited = BTreeSet::new();
    let mut chains = VecDeque::from([Vec::<&Import>::new()]);
    while let Some(chain) = chains.pop_front() {
        let end = chain.last().map_or(start, |import| &import.to);
        for import in graph.imports.iter().filter(|import| import.from == end) {
            let longer = [&chain[..], &[import]].concat();
            if import.to == start {
                return Some(longer);
            }
            if visited.insert(&import.to) {
                chains.push_back(longer);
            }
        }
    }
    None
}

/// A line for each import of the shortest cycle. There is none if the graph has no cycle.
fn shortest_cycle(graph: &ImportGraph) -> Vec<String> {
    let cycles = graph.modules.iter().filter_map(|module| cycle_through(graph, module));
    let shortest = cycles.min_by_key(Vec::len).unwrap_or_default();
    shortest.iter().map(ToString::to_string).collect()
}

#[track_caller]
fn assert_no_cycle(folder: &str) {
    let graph = parse_folder(folder);
    assert!(!graph.imports.is_empty(), "found no import at all in {folder}");
    let cycle = shortest_cycle(&graph);
    assert!(cycle.is_empty(), "{folder} has an import cycle:\n{}", cycle.join("\n"));
}

#[test]
fn the_cuda_plugin_has_no_import_cycle() {
    assert_no_cycle("plugins/cuda/src");
}

#[test]
fn the_rocm_plugin_has_no_import_cycle() {
    assert_no_cycle("rocm-plugin/src");
}

#[test]
fn what_the_gpu_plugins_share_has_no_import_cycle() {
    assert_no_cycle("plugins/gpu/src");
}

#[test]
fn a_cycle_is_reported_with_each_of_its_imports() {
    let cycle_with = |source_of_c| {
        shortest_cycle(&parse_files(&[
            ("lib.rs", "mod a; mod b; mod c; static SHARED: u8 = a::VALUE;"),
            ("a.rs", "use crate::b;"),
            ("b.rs", "fn f() { super::c::g() }"),
            ("c.rs", source_of_c),
        ]))
    };
    assert!(cycle_with("").is_empty());
    assert_eq!(
        cycle_with("use crate::a;"),
        ["a.rs:1: `a` imports `b`", "b.rs:1: `b` imports `c`", "c.rs:1: `c` imports `a`"]
    );
    assert_eq!(cycle_with("use crate::SHARED;").len(), 4);
}
