//! MIOpen's Find, which times the solvers of a convolution. It reaches those that the immediate
//! mode does not list because it has no estimate for them.
//!
//! A process runs one search at a time, and keeps what came of it on disk. So replicas that plan
//! the same convolution wait for one search, and read its answer.

use std::collections::BTreeMap;
use std::ptr;

use parking_lot::Mutex;
use stream_executor_gpu::ffi::Handle;
use stream_executor_gpu::{Context, ConvCall, Owned, between_captures};
use stream_executor_sdk::ops::ConvPass;
use stream_executor_sdk::{Error, Kind, Result, cache};

use super::api::*;
use super::problem::Problem;
use super::{Solver, create_handle};

const MAX_SOLUTIONS: usize = 8;
const MAX_WORKSPACE_BYTES: usize = 256 << 20;

/// Held from reading the disk cache until writing it. It has the message of each search that failed
/// in this process, by its key, so that one start counts as one failure.
static SEARCHING: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());

/// What the disk cache keeps of a search.
enum Record {
    /// The id of the fastest good solver.
    Solver(u64),
    /// There is no good solver, or the search failed in the same way at two starts.
    NoSolver,
    /// The last search failed with this message, which may not happen again.
    Failed(String),
}

impl Record {
    fn read(entry: &cache::Entry) -> Option<Self> {
        let text = String::from_utf8(entry.read()?).ok()?;
        match text.split_once(' ')? {
            ("solver", "none") => Some(Self::NoSolver),
            ("solver", id) => id.parse().ok().map(Self::Solver),
            ("failed", message) => Some(Self::Failed(message.to_owned())),
            _ => None,
        }
    }

    fn write(&self, entry: &cache::Entry) {
        let text = match self {
            Self::Solver(id) => format!("solver {id}"),
            Self::NoSolver => "solver none".to_owned(),
            Self::Failed(message) => format!("failed {message}"),
        };
        entry.write(text.as_bytes());
    }
}

/// The fastest good solver. The tuner takes [`Error::Unsupported`] to be lasting, and after any
/// other error it asks again at the next start.
pub(super) fn fastest_solver(context: Context, call: &ConvCall, problem: &Problem) -> Result<u64> {
    let no_solver = || Error::Unsupported("MIOpen's Find has no good solver for this".to_owned());
    let key = format!("MIOpen's Find, {}, {call:?}", context.version(&Kind::DNN)?);
    let entry = cache::Entry::new(&key);

    let mut failures = SEARCHING.lock();
    let earlier_failure = match Record::read(&entry) {
        Some(Record::Solver(id)) => return Ok(id),
        Some(Record::NoSolver) => return Err(no_solver()),
        Some(Record::Failed(message)) => Some(message),
        None => None,
    };
    if let Some(message) = failures.get(&key) {
        return Err(Error::Failed(message.clone()));
    }

    let solvers = match search(context, problem) {
        Ok(solvers) => solvers,
        Err(error @ Error::Vendor { .. }) => {
            let message = error.to_string();
            if earlier_failure.as_ref() != Some(&message) {
                Record::Failed(message.clone()).write(&entry);
                failures.insert(key, message);
                return Err(error);
            }
            // A build that lacks one solver's source fails the whole search at every start.
            tracing::warn!(
                "giving up MIOpen's Find for one convolution, as it failed again: {error}"
            );
            Vec::new()
        }
        Err(error) => return Err(error),
    };
    let Some(solver) = solvers.into_iter().find(Solver::is_good) else {
        Record::NoSolver.write(&entry);
        return Err(no_solver());
    };
    Record::Solver(solver.id).write(&entry);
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
        // Find fills its own tensors with synchronous copies.
        between_captures(|| {
            let solutions = found.as_mut_ptr();
            let [handle, query, options] = [&handle, &query, &options].map(Owned::get);
            api.miopenFindSolutions(handle, query, options, solutions, &mut count, MAX_SOLUTIONS)
        })?;
    }

    // Each solution gets its owner first, so that all are destroyed if a query fails.
    let mut solutions = Vec::new();
    for solution in found.into_iter().take(count) {
        // SAFETY: Find gave the solution to its caller, and only this owner destroys it.
        let destroy = |solution: Handle| unsafe { api.miopenDestroySolution(solution) };
        solutions.push(Owned::adopt(context, solution, destroy));
    }
    let mut solvers = Vec::new();
    for solution in &solutions {
        let mut id = 0;
        let mut algorithm = 0;
        // SAFETY: the solution is live, and each call only writes its number.
        unsafe {
            api.miopenGetSolutionSolverId(solution.get(), &mut id)?;
            api.miopenGetSolverIdConvAlgorithm(id, &mut algorithm)?;
        }
        solvers.push(Solver { id, algorithm });
    }
    Ok(solvers)
}
