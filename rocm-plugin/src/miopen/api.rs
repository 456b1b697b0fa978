//! The part of MIOpen's C API that is used: descriptors, the immediate mode, and Find.
//!
//! Every pass names its two inputs, here `a` and `b`, then the convolution, then its output.

use std::ffi::{c_char, c_int};

use stream_executor_gpu::ffi::{Handle, Meaning, Statuses, text};
use stream_executor_gpu::{load_once, vendor_api, vendor_constants};
use stream_executor_sdk::Result;

use crate::install::MIOPEN;

vendor_api! {
    pub(crate) struct MiopenApi {
        fn miopenGetErrorString(status: c_int) -> *const c_char;
        fn miopenCreateWithStream(handle: *mut Handle, stream: Handle);
        fn miopenDestroy(handle: Handle);
        fn miopenSetStream(handle: Handle, stream: Handle);
        fn miopenCreateTensorDescriptor(tensor: *mut Handle);
        fn miopenDestroyTensorDescriptor(tensor: Handle);
        fn miopenSetNdTensorDescriptorWithLayout(
            tensor: Handle, dtype: c_int, layout: c_int, lengths: *const c_int, rank: c_int,
        );
        fn miopenCreateConvolutionDescriptor(convolution: *mut Handle);
        fn miopenDestroyConvolutionDescriptor(convolution: Handle);
        fn miopenInitConvolutionNdDescriptor(
            convolution: Handle, rank: c_int, padding: *const c_int, stride: *const c_int,
            dilation: *const c_int, mode: c_int,
        );
        fn miopenSetConvolutionAttribute(convolution: Handle, attribute: c_int, value: c_int);
        fn miopenSetConvolutionGroupCount(convolution: Handle, groups: c_int);
        fn miopenConvolutionForwardGetSolution(
            handle: Handle, a: Handle, b: Handle, convolution: Handle, out: Handle,
            max_count: usize, count: *mut usize, solutions: *mut Solution,
        );
        fn miopenConvolutionForwardGetSolutionWorkspaceSize(
            handle: Handle, a: Handle, b: Handle, convolution: Handle, out: Handle,
            solution: u64, bytes: *mut usize,
        );
        fn miopenConvolutionForwardCompileSolution(
            handle: Handle, a: Handle, b: Handle, convolution: Handle, out: Handle, solution: u64,
        );
        fn miopenConvolutionForwardImmediate(
            handle: Handle, a: Handle, a_data: Handle, b: Handle, b_data: Handle,
            convolution: Handle, out: Handle, out_data: Handle,
            workspace: Handle, bytes: usize, solution: u64,
        );
        fn miopenConvolutionBackwardDataGetSolution(
            handle: Handle, a: Handle, b: Handle, convolution: Handle, out: Handle,
            max_count: usize, count: *mut usize, solutions: *mut Solution,
        );
        fn miopenConvolutionBackwardDataGetSolutionWorkspaceSize(
            handle: Handle, a: Handle, b: Handle, convolution: Handle, out: Handle,
            solution: u64, bytes: *mut usize,
        );
        fn miopenConvolutionBackwardDataCompileSolution(
            handle: Handle, a: Handle, b: Handle, convolution: Handle, out: Handle, solution: u64,
        );
        fn miopenConvolutionBackwardDataImmediate(
            handle: Handle, a: Handle, a_data: Handle, b: Handle, b_data: Handle,
            convolution: Handle, out: Handle, out_data: Handle,
            workspace: Handle, bytes: usize, solution: u64,
        );
        fn miopenConvolutionBackwardWeightsGetSolution(
            handle: Handle, a: Handle, b: Handle, convolution: Handle, out: Handle,
            max_count: usize, count: *mut usize, solutions: *mut Solution,
        );
        fn miopenConvolutionBackwardWeightsGetSolutionWorkspaceSize(
            handle: Handle, a: Handle, b: Handle, convolution: Handle, out: Handle,
            solution: u64, bytes: *mut usize,
        );
        fn miopenConvolutionBackwardWeightsCompileSolution(
            handle: Handle, a: Handle, b: Handle, convolution: Handle, out: Handle, solution: u64,
        );
        fn miopenConvolutionBackwardWeightsImmediate(
            handle: Handle, a: Handle, a_data: Handle, b: Handle, b_data: Handle,
            convolution: Handle, out: Handle, out_data: Handle,
            workspace: Handle, bytes: usize, solution: u64,
        );
        fn miopenCreateConvProblem(problem: *mut Handle, convolution: Handle, direction: c_int);
        fn miopenDestroyProblem(problem: Handle);
        fn miopenSetProblemTensorDescriptor(problem: Handle, role: c_int, tensor: Handle);
        fn miopenCreateFindOptions(options: *mut Handle);
        fn miopenDestroyFindOptions(options: Handle);
        fn miopenSetFindOptionWorkspaceLimit(options: Handle, bytes: usize);
        fn miopenFindSolutions(
            handle: Handle, problem: Handle, options: Handle,
            solutions: *mut Handle, count: *mut usize, max_count: usize,
        );
        fn miopenDestroySolution(solution: Handle);
        fn miopenGetSolutionSolverId(solution: Handle, id: *mut u64);
        fn miopenGetSolverIdConvAlgorithm(id: u64, algorithm: *mut c_int);
    }
}

vendor_constants! {
    c_int {
        miopenStatusBadParm = 3, miopenStatusAllocFailed = 4,
        miopenStatusNotImplemented = 6, miopenStatusUnsupportedOp = 8,
        miopenHalf = 0, miopenFloat = 1, miopenBFloat16 = 5,
        miopenTensorNCHW = 0, miopenTensorNHWC = 1, miopenTensorNCDHW = 7, miopenTensorNDHWC = 8,
        miopenConvolutionAlgoGEMM = 0, miopenConvolutionAlgoFFT = 2, miopenConvolutionAlgoWinograd = 3,
        miopenProblemDirectionForward = 0, miopenProblemDirectionBackward = 1,
        miopenProblemDirectionBackwardWeights = 2,
        miopenTensorConvolutionX = 1, miopenTensorConvolutionW = 2, miopenTensorConvolutionY = 3,
        miopenConvolution = 0, MIOPEN_CONVOLUTION_ATTRIB_FP16_ALT_IMPL = 0,
    }
}

/// `miopenConvSolution_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Solution {
    _time: f32,
    _workspace_bytes: usize,
    pub id: u64,
    pub algorithm: c_int,
}

pub(crate) fn api() -> Result<&'static MiopenApi> {
    load_once!(MiopenApi, {
        let library = MIOPEN.open()?;
        // SAFETY: the header test holds these declarations against AMD's.
        unsafe { MiopenApi::load(&library, &[], Statuses { library: "MIOpen", explain }) }
    })
}

fn explain(status: c_int) -> (Meaning, String) {
    let meaning = Meaning::of(
        status,
        &[miopenStatusNotImplemented, miopenStatusUnsupportedOp],
        &[miopenStatusAllocFailed],
    );
    // SAFETY: the function takes any status, and gives a static string.
    let message = api().map(|api| unsafe { text(api.miopenGetErrorString(status)) });
    (meaning, message.unwrap_or_default())
}
