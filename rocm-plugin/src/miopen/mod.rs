//! Convolutions through MIOpen's immediate mode.
//!
//! A handle knows only the convolutions that were prepared on it. So each GPU has its own, and a
//! plan keeps the one that compiled its solution. All streams share it, which is safe because no
//! solver that uses the handle's device memory is ever launched.

pub(crate) mod api;
mod find;
mod problem;

use std::ffi::c_int;
use std::ptr;
use std::sync::{Arc, OnceLock};

pub(crate) use api::api;
use api::*;
use parking_lot::Mutex;
use problem::Problem;
use stream_executor_gpu::ffi::{Handle, narrow};
use stream_executor_gpu::{Blas, Call, Context, ConvCall, Dnn, Epilogue, MatrixUnit, Owned};
use stream_executor_sdk::ops::ConvPass;
use stream_executor_sdk::{Algorithm, Error, Result};

use crate::blas::Products;
use crate::{handles, hip, target};

const PREFIX: &str = "miopen-";
/// The algorithm that takes the solver which MIOpen's Find measures to be the fastest.
const FIND: &str = "miopen-find";
/// The reference kernels of the three passes. MIOpen never gives a solver's id to another.
const NAIVE_SOLVERS: [u64; 3] = [85, 86, 87];
/// Before this release, a graph loses the last, partial block of MIOpen's kernels, or replays its
/// fills wrongly.
const MIN_RELEASE_FOR_GRAPHS: [u64; 2] = [7, 1];
/// Later releases have solvers for channels-last data outside the MI series too.
const LAST_RELEASE_WITH_CHANNELS_LAST_ONLY_ON_MI: [u64; 2] = [7, 2];

/// Calls the function of a pass.
macro_rules! for_pass {
    ($api:expr, $pass:expr, [$forward:ident, $input:ident, $filter:ident] $arguments:tt) => {
        match $pass {
            ConvPass::Forward => $api.$forward $arguments,
            ConvPass::GradInput => $api.$input $arguments,
            ConvPass::GradFilter => $api.$filter $arguments,
        }
    };
}

struct Solver {
    id: u64,
    algorithm: c_int,
}

impl Solver {
    /// Whether the solver calls rocBLAS with the one workspace that MIOpen's handle owns. Such a
    /// solver cannot run on two streams at once.
    fn uses_handles_memory(&self) -> bool {
        self.algorithm == miopenConvolutionAlgoGEMM
    }

    fn is_good(&self) -> bool {
        !self.uses_handles_memory() && !NAIVE_SOLVERS.contains(&self.id)
    }
}

struct Miopen {
    api: &'static MiopenApi,
    context: Context,
    /// MIOpen's handle, which takes one call at a time, and is on the null stream between them.
    handle: Arc<Mutex<Owned>>,
    is_capturable: bool,
    /// Whether MIOpen may have solvers for channels-last data on this GPU, besides its naive ones.
    has_channels_last_solvers: bool,
    /// The libraries of products, opened when the first convolution with 1×1 filters is planned.
    products: OnceLock<Option<Products>>,
}

fn create_handle(context: Context) -> Result<Owned> {
    let api = api()?;
    // SAFETY: the first call only writes the handle, and its owner makes the second once.
    unsafe {
        handles::create(
            context,
            target::max_workspace_bytes(context.gpu()),
            |out| api.miopenCreateWithStream(out, ptr::null_mut()),
            |handle| api.miopenDestroy(handle),
        )
    }
}

pub(crate) fn open(context: Context) -> Result<Box<dyn Dnn>> {
    let release = hip::version()?;
    let is_instinct =
        matches!(context.gpu().matrix_unit, Some(MatrixUnit::MfmaCdna1 | MatrixUnit::Mfma));
    Ok(Box::new(Miopen {
        api: api()?,
        context,
        handle: Arc::new(Mutex::new(create_handle(context)?)),
        is_capturable: release >= MIN_RELEASE_FOR_GRAPHS,
        has_channels_last_solvers: is_instinct
            || release > LAST_RELEASE_WITH_CHANNELS_LAST_ONLY_ON_MI,
        products: OnceLock::new(),
    }))
}

impl Dnn for Miopen {
    fn conv_algorithms(&self, call: &ConvCall) -> Result<Vec<Algorithm>> {
        // Every fusion that MIOpen has for channels-last data ends in a ReLU or a clamp that turns
        // NaN into a number. The portable epilogue keeps it.
        if call.residual || call.epilogue != Epilogue::default() {
            return Ok(Vec::new());
        }
        let problem = Problem::new(self.context, call)?;
        let [a, b, out] = problem.operands();
        let convolution = problem.convolution.get();
        let handle = self.handle.lock();
        let mut solutions = [Solution::default(); 8];
        let mut count = 0;
        // SAFETY: the handle is locked, and the descriptors are live. MIOpen writes no more
        // solutions than there is room for.
        unsafe {
            for_pass!(
                self.api,
                call.pass,
                [
                    miopenConvolutionForwardGetSolution,
                    miopenConvolutionBackwardDataGetSolution,
                    miopenConvolutionBackwardWeightsGetSolution
                ](
                    handle.get(),
                    a,
                    b,
                    convolution,
                    out,
                    solutions.len(),
                    &mut count,
                    solutions.as_mut_ptr()
                )
            )?;
        }
        let solvers = (solutions.iter().take(count))
            .map(|solution| Solver { id: solution.id, algorithm: solution.algorithm })
            .filter(|solver| !solver.uses_handles_memory());
        let algorithm = |solver: Solver| {
            let name = format!("{PREFIX}{}", solver.id);
            if solver.is_good() { name.into() } else { Algorithm::last_resort(name) }
        };
        Ok(solvers.map(algorithm).collect())
    }

    fn leads_with_a_second_pass(&self) -> bool {
        false
    }

    fn conv_search(&self, call: &ConvCall) -> Option<&'static str> {
        (call.channels_first || self.has_channels_last_solvers).then_some(FIND)
    }

    fn takes_channels_first(&self) -> bool {
        true
    }

    fn products(&self) -> Option<&dyn Blas> {
        let open = || {
            let warn = |error: &Error| tracing::warn!("1×1 filters go without products: {error}");
            Products::open(self.context).inspect_err(warn).ok()
        };
        self.products.get_or_init(open).as_ref().map(|products| products as _)
    }

    fn conv(&self, call: &ConvCall, algorithm: &str) -> Result<Box<dyn Call>> {
        let problem = Problem::new(self.context, call)?;
        let solution = if algorithm == FIND {
            find::fastest_solver(self.context, call, &problem)?
        } else {
            let id = algorithm.strip_prefix(PREFIX).and_then(|id| id.parse().ok());
            id.ok_or_else(|| Error::Unsupported(format!("MIOpen has no {algorithm}")))?
        };
        let mut method = 0;
        // SAFETY: the call only writes `method`.
        unsafe { self.api.miopenGetSolverIdConvAlgorithm(solution, &mut method) }?;
        let [a, b, out] = problem.operands();
        let convolution = problem.convolution.get();
        let handle = self.handle.lock();
        let mut workspace_bytes = 0;
        // SAFETY: the handle is locked, the descriptors are live, and only `workspace_bytes` is
        // written.
        unsafe {
            for_pass!(
                self.api,
                call.pass,
                [
                    miopenConvolutionForwardGetSolutionWorkspaceSize,
                    miopenConvolutionBackwardDataGetSolutionWorkspaceSize,
                    miopenConvolutionBackwardWeightsGetSolutionWorkspaceSize
                ](
                    handle.get(), a, b, convolution, out, solution, &mut workspace_bytes
                )
            )?;
            narrow::<c_int>(workspace_bytes, "a workspace of MIOpen, in bytes")?;
            // For some solvers, compiling does nothing, and the host's warm-up launch does it
            // instead.
            for_pass!(
                self.api,
                call.pass,
                [
                    miopenConvolutionForwardCompileSolution,
                    miopenConvolutionBackwardDataCompileSolution,
                    miopenConvolutionBackwardWeightsCompileSolution
                ](handle.get(), a, b, convolution, out, solution)
            )?;
        }
        Ok(Box::new(Convolution {
            api: self.api,
            handle: self.handle.clone(),
            problem,
            solution,
            spreads_values: [miopenConvolutionAlgoFFT, miopenConvolutionAlgoWinograd]
                .contains(&method),
            workspace_bytes,
            is_capturable: self.is_capturable,
        }))
    }
}

struct Convolution {
    api: &'static MiopenApi,
    handle: Arc<Mutex<Owned>>,
    problem: Problem,
    solution: u64,
    spreads_values: bool,
    workspace_bytes: usize,
    is_capturable: bool,
}

impl Call for Convolution {
    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    /// Some solvers of every pass add partial sums atomically, and MIOpen does not say which.
    fn is_reproducible(&self) -> bool {
        false
    }

    fn spreads_values(&self) -> bool {
        self.spreads_values
    }

    fn is_capturable(&self) -> bool {
        self.is_capturable
    }

    unsafe fn enqueue(&self, stream: Handle, pointers: &[Handle], workspace: Handle) -> Result<()> {
        let Self { api, problem, solution, workspace_bytes, .. } = self;
        let [a, b, out] = problem.operands();
        let handle = self.handle.lock();
        // MIOpen refuses a workspace that has an address and no size.
        let workspace = if *workspace_bytes == 0 { ptr::null_mut() } else { workspace };
        let enqueue = |offsets: &[usize; 3]| {
            let [a_data, b_data, out_data] =
                problem.order().map(|tensor| pointers[tensor].wrapping_byte_add(offsets[tensor]));
            // SAFETY: the pointers are on the current GPU and fit the whole batch, within which
            // each piece lies. The handle is locked.
            unsafe {
                for_pass!(
                    api,
                    problem.pass,
                    [
                        miopenConvolutionForwardImmediate,
                        miopenConvolutionBackwardDataImmediate,
                        miopenConvolutionBackwardWeightsImmediate
                    ](
                        handle.get(),
                        a,
                        a_data,
                        b,
                        b_data,
                        problem.convolution.get(),
                        out,
                        out_data,
                        workspace,
                        *workspace_bytes,
                        *solution
                    )
                )
            }
        };
        // SAFETY: the stream is live, by the caller's promise, and the handle is locked.
        unsafe {
            api.miopenSetStream(handle.get(), stream)?;
            let enqueued = problem.offsets.iter().try_for_each(enqueue);
            // The handle goes back to the null stream. Otherwise planning, and the next change of
            // stream, would use this stream after it may have been destroyed.
            enqueued.and(api.miopenSetStream(handle.get(), ptr::null_mut()))
        }
    }
}
