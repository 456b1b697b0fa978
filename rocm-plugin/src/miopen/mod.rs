//! Convolutions through MIOpen's immediate mode.
//!
//! A handle knows only the convolutions that were prepared on it. So each GPU has its own, and a
//! plan keeps the one that compiled its solution.

pub(crate) mod api;

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

pub(crate) use api::api;
use api::*;
use parking_lot::Mutex;
use stream_executor_gpu::ffi::{Handle, narrow};
use stream_executor_gpu::{Call, Context, ConvCall, Dnn, Epilogue, Owned};
use stream_executor_sdk::ops::{ConvPass, Window};
use stream_executor_sdk::{DType, Error, Layout, Result};

const PREFIX: &str = "miopen-";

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

#[derive(Clone)]
struct Miopen {
    api: &'static MiopenApi,
    context: Context,
    /// It takes one call at a time, and is on the null stream between them.
    handle: Arc<Mutex<Owned>>,
}

pub(crate) fn open(context: Context) -> Result<Box<dyn Dnn>> {
    let api = api()?;
    // SAFETY: see the crate's header.
    let handle = unsafe {
        Owned::new(
            context,
            |out| api.miopenCreateWithStream(out, ptr::null_mut()),
            |handle| api.miopenDestroy(handle),
        )
    }?;
    Ok(Box::new(Miopen { api, context, handle: Arc::new(Mutex::new(handle)) }))
}

/// The descriptors of one convolution.
struct Problem {
    pass: ConvPass,
    /// `x`, `w` and `y`.
    tensors: [Owned; 3],
    convolution: Owned,
}

impl Problem {
    /// Which of `x`, `w` and `y` are the pass's two inputs and its output.
    fn order(&self) -> [usize; 3] {
        match self.pass {
            ConvPass::Forward => [1, 0, 2],
            ConvPass::GradInput => [2, 1, 0],
            ConvPass::GradFilter => [2, 0, 1],
        }
    }

    fn handles(&self) -> ([Handle; 3], Handle) {
        (self.order().map(|tensor| self.tensors[tensor].get()), self.convolution.get())
    }
}

fn integers(values: impl IntoIterator<Item = usize>) -> Result<Vec<c_int>> {
    values.into_iter().map(|value| narrow(value, "MIOpen")).collect()
}

impl Miopen {
    fn tensor(&self, layout: &Layout) -> Result<Owned> {
        let dtype = match layout.dtype {
            DType::F16 => miopenHalf,
            DType::Bf16 => miopenBFloat16,
            DType::F32 => miopenFloat,
            other => return Err(Error::Unsupported(format!("MIOpen has no {other} convolution"))),
        };
        // Its kernels have overflowed, silently, on offsets past 32 bits.
        narrow::<c_int>(layout.byte_range().end, "a tensor of MIOpen, in bytes")?;
        let (api, lengths) = (self.api, integers(layout.shape.iter().copied())?);
        let order = if layout.rank() == 4 { miopenTensorNHWC } else { miopenTensorNDHWC };
        // SAFETY: see the crate's header.
        unsafe {
            let tensor = Owned::new(
                self.context,
                |out| api.miopenCreateTensorDescriptor(out),
                |tensor| api.miopenDestroyTensorDescriptor(tensor),
            )?;
            api.miopenSetNdTensorDescriptorWithLayout(
                tensor.get(),
                dtype,
                order,
                lengths.as_ptr(),
                lengths.len() as c_int,
            )?;
            Ok(tensor)
        }
    }

    fn problem(&self, call: &ConvCall) -> Result<Problem> {
        // Its general kernel gives each row one workgroup, so a single long row goes as a column.
        let mut call = call.clone();
        if let [Window::UNIT, _] = call.windows[..] {
            call.windows.reverse();
        }
        // That kernel's grid is counted in 32 bits, and what overflows is silently left out.
        let rows = match call.pass {
            ConvPass::Forward => call.windows[0].output(),
            ConvPass::GradInput => call.windows[0].input,
            ConvPass::GradFilter => 0,
        };
        let blocks = [call.groups, call.batch, rows].into_iter().fold(1, usize::saturating_mul);
        narrow::<u32>(
            blocks.max(call.filters).saturating_mul(256),
            "a grid of MIOpen, in threads",
        )?;
        let (api, [x, w, y]) = (self.api, call.layouts());
        let tensors = [self.tensor(&x)?, self.tensor(&w)?, self.tensor(&y)?];
        let each = |field: fn(&Window) -> usize| integers(call.windows.iter().map(field));
        let (padding, stride, dilation) =
            (each(|w| w.before)?, each(|w| w.stride)?, each(|w| w.dilation)?);
        // SAFETY: see the crate's header.
        unsafe {
            let convolution = Owned::new(
                self.context,
                |out| api.miopenCreateConvolutionDescriptor(out),
                |convolution| api.miopenDestroyConvolutionDescriptor(convolution),
            )?;
            api.miopenInitConvolutionNdDescriptor(
                convolution.get(),
                stride.len() as c_int,
                padding.as_ptr(),
                stride.as_ptr(),
                dilation.as_ptr(),
                miopenConvolution,
            )?;
            api.miopenSetConvolutionGroupCount(convolution.get(), narrow(call.groups, "MIOpen")?)?;
            // On gfx90a, `f16` gradients would otherwise be rounded through `bf16`.
            api.miopenSetConvolutionAttribute(
                convolution.get(),
                MIOPEN_CONVOLUTION_ATTRIB_FP16_ALT_IMPL,
                0,
            )?;
            Ok(Problem { pass: call.pass, tensors, convolution })
        }
    }
}

impl Dnn for Miopen {
    fn conv_algorithms(&self, call: &ConvCall) -> Result<Vec<String>> {
        // Every fusion that MIOpen has for channels-last data ends in a ReLU or a clamp that turns
        // NaN into a number. The portable epilogue keeps it.
        if call.residual || call.epilogue != Epilogue::default() {
            return Ok(Vec::new());
        }
        // It takes such data for channels-first, and may then launch a kernel whose last, partial
        // block is lost in a graph.
        if call.pass == ConvPass::GradInput && call.channels == 1 && call.filters == 1 {
            return Ok(Vec::new());
        }
        let problem = self.problem(call)?;
        let (([a, b, out], convolution), handle) = (problem.handles(), self.handle.lock());
        let (mut solutions, mut count) = ([Solution::default(); 8], 0);
        // SAFETY: see the crate's header. It writes no more solutions than there is room for.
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
        Ok(solutions
            .iter()
            .take(count)
            .map(|solution| format!("{PREFIX}{}", solution.id))
            .collect())
    }

    fn conv(&self, call: &ConvCall, algorithm: &str) -> Result<Box<dyn Call>> {
        let solution = algorithm.strip_prefix(PREFIX).and_then(|id| id.parse().ok());
        let solution =
            solution.ok_or_else(|| Error::Unsupported(format!("MIOpen has no {algorithm}")))?;
        let (problem, mut workspace_bytes) = (self.problem(call)?, 0);
        let (([a, b, out], convolution), handle) = (problem.handles(), self.handle.lock());
        // SAFETY: see the crate's header.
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
            // For some solvers this does nothing, and the host's warm-up launch does the rest.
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
        Ok(Box::new(Convolution { problem, solution, workspace_bytes, library: self.clone() }))
    }
}

struct Convolution {
    problem: Problem,
    solution: u64,
    workspace_bytes: usize,
    library: Miopen,
}

impl Call for Convolution {
    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    /// Some solvers of every pass add partial sums atomically, and MIOpen does not say which.
    fn is_reproducible(&self) -> bool {
        false
    }

    unsafe fn enqueue(&self, stream: Handle, pointers: &[Handle], workspace: Handle) -> Result<()> {
        let ([a, b, out], convolution) = self.problem.handles();
        let [a_data, b_data, out_data] = self.problem.order().map(|tensor| pointers[tensor]);
        let (api, handle, bytes) =
            (self.library.api, self.library.handle.lock(), self.workspace_bytes);
        // MIOpen refuses a workspace that has an address and no size.
        let workspace = if bytes == 0 { ptr::null_mut() } else { workspace };
        // SAFETY: the caller's promise.
        unsafe {
            api.miopenSetStream(handle.get(), stream)?;
            let enqueued = for_pass!(
                api,
                self.problem.pass,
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
                    convolution,
                    out,
                    out_data,
                    workspace,
                    bytes,
                    self.solution
                )
            );
            // Planning and the next change of stream would use this one, which may be gone by then.
            enqueued.and(api.miopenSetStream(handle.get(), ptr::null_mut()))
        }
    }
}
