//! MIOpen's Find, which times the solvers of a convolution. It reaches those that the immediate
//! mode does not list because it has no estimate for them.

use std::ptr;

use stream_executor_gpu::{Context, ConvCall, Owned, between_captures};
use stream_executor_sdk::ops::ConvPass;
use stream_executor_sdk::{Error, Kind, Result, cache};

use super::api::*;
use super::problem::Problem;
use super::{Solver, create_handle};

const MAX_SOLUTIONS: usize = 8;
const MAX_WORKSPACE_BYTES: usize = 256 << 20;

/// The fastest good solver. The answer is kept on disk, so a later start does not search.
pub(super) fn fastest_solver(context: Context, call: &ConvCall, problem: &Problem) -> Result<u64> {
    let cached =
        cache::Entry::new(("MIOpen's Find", context.version(&Kind::DNN)?, format!("{call:?}")));
    if let Some(bytes) = cached.read().and_then(|bytes| bytes.try_into().ok()) {
        return Ok(u64::from_le_bytes(bytes));
    }
    let solvers = match search(context, problem) {
        // A build that lacks one solver's source fails the whole search, and will at every start.
        Err(error @ Error::Vendor { .. }) => {
            tracing::warn!("tuning goes without MIOpen's Find for one convolution: {error}");
            Vec::new()
        }
        searched => searched?,
    };
    let Some(solver) = solvers.into_iter().find(Solver::is_good) else {
        return Err(Error::Unsupported("MIOpen's Find has no good solver for this".to_owned()));
    };
    cached.write(&solver.id.to_le_bytes());
    Ok(solver.id)
}

/// The solvers that ran, the fastest first.
fn search(context: Context, problem: &Problem) -> Result<Vec<Solver>> {
    let api = api()?;
    let direction = match problem.pass {
        ConvPass::Forward => miopenProblemDirectionForward,
        ConvPass::GradInput => miopenProblemDirectionBackward,
        ConvPass::GradFilter => miopenProblemDirectionBackwardWeights,
    };
    // A search takes seconds, and must not hold up launches on the library's own handle.
    let handle = create_handle(context)?;
    let mut found = [ptr::null_mut(); MAX_SOLUTIONS];
    let mut count = 0;
    // SAFETY: every object is live, and is destroyed only by its owner. There is room for the
    // solutions that are asked for.
    unsafe {
        let create = |out| api.miopenCreateConvProblem(out, problem.convolution.get(), direction);
        let query = Owned::new(context, create, |query| api.miopenDestroyProblem(query))?;
        let roles = [miopenTensorConvolutionX, miopenTensorConvolutionW, miopenTensorConvolutionY];
        for (role, tensor) in roles.into_iter().zip(&problem.tensors) {
            api.miopenSetProblemTensorDescriptor(query.get(), role, tensor.get())?;
        }
        let create = |out| api.miopenCreateFindOptions(out);
        let options = Owned::new(context, create, |it| api.miopenDestroyFindOptions(it))?;
        api.miopenSetFindOptionWorkspaceLimit(options.get(), MAX_WORKSPACE_BYTES)?;
        // It fills its own tensors with synchronous copies.
        between_captures(|| {
            let solutions = found.as_mut_ptr();
            let [handle, query, options] = [&handle, &query, &options].map(Owned::get);
            api.miopenFindSolutions(handle, query, options, solutions, &mut count, MAX_SOLUTIONS)
        })?;
    }

    let solvers: Vec<_> = (found.into_iter().take(count))
        .map(|solution| {
            let mut id = 0;
            let mut algorithm = 0;
            // SAFETY: the solution is live until this destroys it, and is not used again.
            unsafe {
                let asked = api.miopenGetSolutionSolverId(solution, &mut id);
                asked.and(api.miopenDestroySolution(solution))?;
                api.miopenGetSolverIdConvAlgorithm(id, &mut algorithm)?;
            }
            Ok(Solver { id, algorithm })
        })
        // Every solution is destroyed, also after a failure.
        .collect();
    solvers.into_iter().collect()
}
