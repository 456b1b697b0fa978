//! The passes, and the order in which they run.
//!
//! A pass is a function that rewrites a graph and keeps what it computes. Each takes time in
//! proportion to the graph's size.

mod common_subexpressions;
mod constant_folding;
mod copy_elimination;
mod dead_code;
mod epilogue;
mod fusion;
mod merge_maps;

use super::graph::Graph;
use super::lower::compiler_bug;
use super::verify;
use crate::{Device, Pass, Result};

/// Runs the passes that the device's options leave on, and checks the graph after each.
pub(super) fn run_all(graph: &mut Graph<'_>, device: &Device) -> Result<()> {
    let options = device.options();
    options.dump(format_args!("before the passes:\n{graph:#}"));
    for &pass in Pass::ALL {
        if !options.runs(pass) {
            continue;
        }
        match pass {
            Pass::DeadCode => dead_code::run(graph),
            Pass::CopyElimination => copy_elimination::run(graph),
            Pass::CommonSubexpressions => common_subexpressions::run(graph),
            Pass::ConstantFolding => constant_folding::run(graph, device.memory_stats().limit),
            Pass::Fusion => fusion::run(graph)?,
        }
        options.dump(format_args!("after {pass}:\n{graph:#}"));
        if let Some(position) = verify::first_broken(graph) {
            let symptom = format!("it names a value that the pass `{pass}` has lost");
            return Err(compiler_bug(position, symptom));
        }
    }
    Ok(())
}

#[cfg(test)]
mod testing {
    use std::collections::HashSet;

    use super::{Graph, verify};
    use crate::ProgramBuilder;

    /// Checks the lines of a program's graph before and after `pass`.
    #[track_caller]
    pub fn assert_rewrites(
        builder: ProgramBuilder,
        pass: impl Fn(&mut Graph<'_>),
        before: &[&str],
        after: &[&str],
    ) {
        let program = builder.build().unwrap();
        let mut graph = Graph::from_program(&program, &HashSet::new()).unwrap();
        assert_eq!(graph.to_string().lines().collect::<Vec<_>>(), before);
        pass(&mut graph);
        assert_eq!(verify::first_broken(&graph), None, "{graph}");
        assert_eq!(graph.to_string().lines().collect::<Vec<_>>(), after);
    }

    #[track_caller]
    pub fn assert_keeps(builder: ProgramBuilder, pass: impl Fn(&mut Graph<'_>)) {
        let program = builder.build().unwrap();
        let mut graph = Graph::from_program(&program, &HashSet::new()).unwrap();
        let before = format!("{graph:#}");
        pass(&mut graph);
        assert_eq!(format!("{graph:#}"), before);
    }
}
