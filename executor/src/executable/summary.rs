//! What an executable can tell of how it computes its program.

use crate::compiler::{Compiled, PlannedThunk, Stage, library_of};
use crate::{Kind, Library, Pass, Program};

/// How one thunk is computed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ThunkInfo {
    /// The name that the program gave it.
    pub name: Option<String>,
    /// Its op.
    pub op: String,
    /// The op of the plan that does its work. Where a pass has rewritten it, that is another op:
    /// the `map` that ends a spelled-out norm is planned as a `norm`.
    pub planned_op: String,
    /// The provider that built its plan, or `host`.
    pub provider: String,
    /// The provider's name for the way it is computed. It is empty if the thunk has no plan.
    pub algorithm: String,
    /// The scratch memory that it needs, staged copies included.
    pub workspace_bytes: usize,
    /// The position of the other thunk whose plan does its work too.
    pub fused_into: Option<usize>,
    /// The pass that has taken its work out of the executions.
    pub removed_by: Option<Pass>,
    /// Whether it is replayed as part of a graph.
    pub is_in_graph: bool,
}

impl ThunkInfo {
    /// Whether an execution runs something in its place, since it is neither fused nor removed.
    pub fn is_launched(&self) -> bool {
        self.fused_into.is_none() && self.removed_by.is_none()
    }
}

pub(super) struct Summary {
    pub thunks: Vec<ThunkInfo>,
    pub providers: Vec<(Kind, String)>,
    pub arena_bytes: usize,
}

impl Summary {
    /// `captured` has the positions of the thunks that are in a graph, in order.
    pub fn new(
        program: &Program,
        compiled: &Compiled,
        libraries: &[Library],
        captured: &[usize],
        arena_bytes: usize,
    ) -> Self {
        let libraries = [libraries, &compiled.added_libraries].concat();
        let provider = |node| library_of(node, &libraries).map_or("host", Library::provider);
        let as_given = program.thunks.iter().map(|node| ThunkInfo {
            name: node.name.clone(),
            op: node.descriptor.op.clone(),
            planned_op: node.descriptor.op.clone(),
            provider: provider(node).to_owned(),
            algorithm: String::new(),
            workspace_bytes: 0,
            fused_into: None,
            removed_by: None,
            is_in_graph: false,
        });
        let mut thunks: Vec<_> = as_given.collect();

        for removal in &compiled.removals {
            thunks[removal.position].removed_by = Some(removal.pass);
        }
        for PlannedThunk { thunk, op } in compiled.folded.iter().chain(&compiled.thunks) {
            let position = thunk.position();
            if thunk.helps.is_none() {
                thunks[position].workspace_bytes = op.scratch_bytes;
            }
            for &origin in &thunk.origins {
                let info = &mut thunks[origin];
                provider(&thunk.node).clone_into(&mut info.provider);
                info.planned_op.clone_from(&thunk.node.descriptor.op);
                info.algorithm.clone_from(&op.algorithm);
                info.fused_into = (origin != position).then_some(position);
                info.removed_by =
                    (thunk.stage == Stage::Initialize).then_some(Pass::ConstantFolding);
                info.is_in_graph = captured.binary_search(&position).is_ok();
            }
        }
        let providers = libraries.iter().map(|it| (it.kind().clone(), it.provider().to_owned()));
        Self { thunks, providers: providers.collect(), arena_bytes }
    }
}
