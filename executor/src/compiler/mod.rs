//! Turns a program into planned thunks with assigned memory.
//!
//! The program becomes a [`Graph`](graph::Graph) in SSA form, which the passes rewrite. Lowering
//! gives thunks again, each of which gets a plan, and buffer assignment lays their memory out.

mod arena;
pub(crate) mod buffer_assignment;
mod bundles;
mod expression;
mod from_program;
mod graph;
mod lower;
mod passes;
mod polynomial;
mod print;
pub(crate) mod schedule;
pub(crate) mod slicing;
mod trace;
mod uses;
mod verify;
mod views;

use std::collections::HashSet;
use std::sync::Arc;

use stream_executor_sdk::ALIGNMENT;

pub(crate) use graph::{Removal, Stage};
pub(crate) use lower::{Buffers, LoweredThunk};

use crate::base::headroom::Headroom;
use crate::planning::lowered::LoweredOp;
use crate::planning::planner::{Failure, Need, Planner, RequestId};
use crate::program::Node;
use crate::{Descriptor, Device, Error, Kind, Library, Pass, Program, Result};
use graph::Graph;
use lower::Module;

/// A program after the passes, with a plan for each thunk.
pub(crate) struct Compiled<'p> {
    pub buffers: Buffers,
    /// The thunks that run once, at initialize, and compute the derived constants.
    pub folded: Vec<PlannedThunk<'p>>,
    /// The thunks that each execution runs.
    pub thunks: Vec<PlannedThunk<'p>>,
    pub removals: Vec<Removal>,
    /// The libraries that only rewritten thunks need.
    pub added_libraries: Vec<Library>,
}

pub(crate) struct PlannedThunk<'p> {
    pub thunk: LoweredThunk<'p>,
    /// The thunk's plans. A thunk of the host's own has none.
    pub op: Arc<LoweredOp>,
}

/// Rewrites and plans a program. `libraries` has a library of each kind that the program needs.
///
/// If a library refuses a thunk that a pass has rewritten, the program is compiled again with that
/// thunk as it was written. All other thunks keep their rewrites and their plans.
pub(crate) fn compile<'p>(
    program: &'p Program,
    device: &Device,
    libraries: &[Library],
) -> Result<Compiled<'p>> {
    let mut planner = Planner::new(device);
    let mut pinned = HashSet::new();
    let given_count = libraries.len();
    let mut libraries = libraries.to_vec();
    loop {
        let mut graph = Graph::from_program(program, &pinned)?;
        passes::run_all(&mut graph, device)?;
        let mut module = lower::lower(graph, program)?;
        let pinned_count = pinned.len();
        if let Err(missing) = open_libraries(&module, device, &mut libraries) {
            let MissingLibrary { kind, error } = *missing;
            tracing::info!("undoing the rewrites that need a `{kind}` library: {error}");
            let users = module.thunks.iter().filter(|thunk| thunk.node.kind() == Some(&kind));
            pinned.extend(users.flat_map(LoweredThunk::origins_to_pin));
            if pinned.len() == pinned_count {
                return Err(error);
            }
            continue;
        }
        if passes::is_on(Pass::Bundles, device) {
            bundles::run(&mut module, &libraries, &pinned)?;
        }
        slicing::run(&mut module);
        let requests = request_plans(&mut planner, &module, &libraries)?;
        planner.build().map_err(|failure| name_thunk(failure, program, &module, &requests))?;

        let mut last_refusal = None;
        for (thunk, &request) in module.thunks.iter().zip(&requests) {
            let Some(Err(refusal)) = request.map(|id| planner.lowered(id)) else { continue };
            let place = program.place(thunk.position());
            if !thunk.is_rewritten {
                return Err(refusal.in_thunk(&place));
            }
            tracing::warn!("undoing the rewrite of {place}, since it was refused: {refusal}");
            pinned.extend(thunk.origins_to_pin());
            last_refusal = Some(refusal.in_thunk(&place));
        }
        match last_refusal {
            None => return tune(planner, module, &requests, libraries.split_off(given_count)),
            // Another round would be the same as this one.
            Some(refusal) if pinned.len() == pinned_count => return Err(refusal),
            Some(_) => {}
        }
    }
}

/// A kind of library that a rewritten thunk needs, and why the device cannot open it.
struct MissingLibrary {
    kind: Kind,
    error: Error,
}

/// Adds the kinds that the passes have brought in, as a `norm` does that was spelled in maps.
fn open_libraries(
    module: &Module,
    device: &Device,
    libraries: &mut Vec<Library>,
) -> Result<(), Box<MissingLibrary>> {
    for thunk in module.thunks.iter().filter(|thunk| thunk.is_rewritten) {
        if library_of(&thunk.node, libraries).is_none()
            && let Some(kind) = thunk.node.kind()
        {
            let missing = |error| Box::new(MissingLibrary { kind: kind.clone(), error });
            libraries.push(device.library(kind).map_err(missing)?);
        }
    }
    Ok(())
}

/// The request of each thunk. A host's thunk has none.
fn request_plans(
    planner: &mut Planner,
    module: &Module,
    libraries: &[Library],
) -> Result<Vec<Option<RequestId>>> {
    let headroom = Headroom::new(module.thunks.len());
    let mut requests = Vec::with_capacity(module.thunks.len());
    for (index, thunk) in module.thunks.iter().enumerate() {
        headroom.check(index)?;
        let need = if thunk.is_rewritten { Need::Optional } else { Need::Required };
        let library = library_of(&thunk.node, libraries);
        let request = |library| planner.request(library, descriptor(thunk, &module.buffers), need);
        requests.push(library.map(request));
    }
    Ok(requests)
}

/// The library that runs a thunk, unless the thunk is the host's own.
pub(crate) fn library_of<'a>(node: &Node, libraries: &'a [Library]) -> Option<&'a Library> {
    let kind = node.kind()?;
    libraries.iter().find(|library| library.kind() == kind)
}

/// What a library is asked to plan for a thunk.
fn descriptor(thunk: &LoweredThunk, buffers: &Buffers) -> Descriptor {
    let mut descriptor = thunk.node.descriptor.clone();
    for (operand, &buffer) in descriptor.operands.iter_mut().zip(&thunk.node.buffers) {
        // Packing an operand only pays for a thunk that runs more than once.
        operand.constant = thunk.stage == Stage::Execute && buffers.is_constant(buffer);
        // A plan depends on an offset only for its alignment. Dropping the rest lets thunks on
        // different slices share one.
        operand.layout.offset %= ALIGNMENT / operand.dtype.size();
    }
    descriptor
}

/// The failure's error, with the first thunk that made the failed request.
fn name_thunk(
    failure: Failure,
    program: &Program,
    module: &Module,
    requests: &[Option<RequestId>],
) -> Error {
    match requests.iter().position(|request| *request == Some(failure.request)) {
        Some(index) => failure.error.in_thunk(&program.place(module.thunks[index].position())),
        None => failure.error,
    }
}

/// Tunes the thunks, and gives each its plan. A folded thunk is tuned too, since tuning is also what
/// rejects an algorithm whose answer is wrong.
fn tune<'p>(
    mut planner: Planner,
    module: Module<'p>,
    requests: &[Option<RequestId>],
    added_libraries: Vec<Library>,
) -> Result<Compiled<'p>> {
    let Module { buffers, thunks, removals } = module;
    planner.tune(requests.iter().flatten().copied())?;

    let mut compiled =
        Compiled { buffers, folded: Vec::new(), thunks: Vec::new(), removals, added_libraries };
    for (thunk, request) in thunks.into_iter().zip(requests) {
        let op = match *request {
            Some(request) => planner.lowered(request)?,
            None => Arc::default(),
        };
        let list = match thunk.stage {
            Stage::Initialize => &mut compiled.folded,
            Stage::Execute => &mut compiled.thunks,
        };
        list.push(PlannedThunk { thunk, op });
    }
    Ok(compiled)
}
