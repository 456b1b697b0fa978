//! The passes, and the order in which they run.
//!
//! A pass is a function that rewrites a graph and keeps what it computes. Each takes time in
//! proportion to the graph's size.

mod activations;
mod attention;
mod common_subexpressions;
mod constant_folding;
mod copy_elimination;
mod dead_code;
mod epilogue;
mod fusion;
mod general_epilogue;
mod layout;
mod merge_maps;
mod norm_residual;
mod norms;
mod placement;
mod product_merging;
mod replace;
mod scale_folding;
mod weights;

use super::graph::Graph;
use super::lower::compiler_bug;
use super::verify;
use crate::{Device, Pass, Result};

/// Runs the passes that the device's options leave on, and checks the graph after each.
pub(super) fn run_all(graph: &mut Graph<'_>, device: &Device) -> Result<()> {
    let options = device.options();
    options.dump(format_args!("before the passes:\n{graph:#}"));
    for &pass in Pass::ALL {
        if !is_on(pass, device) {
            continue;
        }
        match pass {
            Pass::DeadCode => dead_code::run(graph),
            Pass::CopyElimination => copy_elimination::run(graph),
            Pass::CommonSubexpressions => common_subexpressions::run(graph),
            Pass::Attention => attention::run(graph),
            Pass::Layout => layout::run(graph),
            Pass::Norms => norms::run(graph),
            Pass::ConstantFolding => constant_folding::run(graph, device.memory_stats().limit),
            Pass::ScaleFolding => scale_folding::run(graph),
            Pass::Fusion => fusion::run(graph)?,
            Pass::Activations => activations::run(graph)?,
            Pass::ProductMerging => product_merging::run(graph),
            Pass::Placement => placement::run(graph),
            Pass::Epilogues => general_epilogue::run(graph, |kind| {
                device.library(kind).is_ok_and(|library| library.raw.takes_epilogues)
            })?,
            // It runs on thunks, once the graph has been lowered.
            Pass::Bundles => continue,
        }
        options.dump(format_args!("after {pass}:\n{graph:#}"));
        if let Some(position) = verify::first_broken(graph) {
            let symptom = format!("it names a value that the pass `{pass}` has lost");
            return Err(compiler_bug(position, symptom));
        }
    }
    Ok(())
}

/// Whether the device's options leave `pass` on.
pub(super) fn is_on(pass: Pass, device: &Device) -> bool {
    prerequisites(pass).iter().chain([&pass]).all(|&it| device.options().runs(it))
}

/// The passes without which `pass` is skipped too. A host that turns fusion off gets each result
/// rounded as its program says, and one that turns folding off gets no derived constants.
fn prerequisites(pass: Pass) -> &'static [Pass] {
    match pass {
        Pass::Attention | Pass::Norms | Pass::Activations | Pass::Epilogues | Pass::Bundles => {
            &[Pass::Fusion]
        }
        Pass::ScaleFolding | Pass::ProductMerging => &[Pass::Fusion, Pass::ConstantFolding],
        Pass::Layout | Pass::Placement => &[Pass::CopyElimination],
        Pass::DeadCode
        | Pass::CopyElimination
        | Pass::CommonSubexpressions
        | Pass::ConstantFolding
        | Pass::Fusion => &[],
    }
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

    /// Checks the lines of a program's graph after `pass`, without those that run at initialize.
    #[track_caller]
    pub fn assert_leaves(builder: ProgramBuilder, pass: impl Fn(&mut Graph<'_>), after: &[&str]) {
        let program = builder.build().unwrap();
        let mut graph = Graph::from_program(&program, &HashSet::new()).unwrap();
        pass(&mut graph);
        assert_eq!(verify::first_broken(&graph), None, "{graph}");
        let text = graph.to_string();
        let executed = text.lines().filter(|line| !line.ends_with("at initialize"));
        assert_eq!(executed.collect::<Vec<_>>(), after);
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
