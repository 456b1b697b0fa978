//! Matrix products through hipBLASLt, with the epilogues that keep our answers.
//!
//! Kernels that split a product among blocks wait for each other on flags in the handle's memory.
//! Two products side by side on one handle can hang or be wrong, so each stream has its own.

use std::ffi::c_int;
use std::sync::Arc;

use stream_executor_gpu::ffi::{Handle, Meaning, Names, SharedLibrary, Statuses};
use stream_executor_gpu::system::System;
use stream_executor_gpu::{
    Call, Context, Epilogue, GemmCall, LtApi, LtChoice, LtDialect, LtProduct, Owned, StreamHandles,
    load_once, vendor_api, vendor_constants,
};
use stream_executor_sdk::ops::Activation;
use stream_executor_sdk::{DType, Error, Result};

use crate::install::HIPBLASLT;
use crate::{handles, hip, target, tensile};

vendor_api! {
    pub(crate) struct HipblasLtApi {
        fn hipblasLtCreate(handle: *mut Handle);
        fn hipblasLtDestroy(handle: Handle);
    }
}

pub(crate) const NAMES: Names = &[
    ("create_product", "hipblasLtMatmulDescCreate"),
    ("destroy_product", "hipblasLtMatmulDescDestroy"),
    ("set_product", "hipblasLtMatmulDescSetAttribute"),
    ("create_layout", "hipblasLtMatrixLayoutCreate"),
    ("destroy_layout", "hipblasLtMatrixLayoutDestroy"),
    ("set_layout", "hipblasLtMatrixLayoutSetAttribute"),
    ("create_preference", "hipblasLtMatmulPreferenceCreate"),
    ("destroy_preference", "hipblasLtMatmulPreferenceDestroy"),
    ("set_preference", "hipblasLtMatmulPreferenceSetAttribute"),
    ("search", "hipblasLtMatmulAlgoGetHeuristic"),
    ("multiply", "hipblasLtMatmul"),
];

vendor_constants! {
    c_int {
        HIPBLAS_STATUS_ALLOC_FAILED = 2, HIPBLAS_STATUS_INVALID_VALUE = 3,
        HIPBLAS_STATUS_EXECUTION_FAILED = 5, HIPBLAS_STATUS_INTERNAL_ERROR = 6,
        HIPBLAS_STATUS_NOT_SUPPORTED = 7, HIPBLAS_STATUS_ARCH_MISMATCH = 8,
        HIP_R_32F = 0, HIP_R_64F = 1, HIP_R_16F = 2, HIP_R_16BF = 14,
        HIPBLAS_COMPUTE_32F = 2, HIPBLAS_COMPUTE_32F_FAST_TF32 = 6, HIPBLAS_COMPUTE_64F = 7,
        HIPBLAS_OP_N = 111, HIPBLAS_OP_T = 112,
        HIPBLASLT_MATMUL_DESC_TRANSA = 0, HIPBLASLT_MATMUL_DESC_TRANSB = 1,
        HIPBLASLT_MATMUL_DESC_EPILOGUE = 2, HIPBLASLT_MATMUL_DESC_BIAS_POINTER = 3,
        HIPBLASLT_MATMUL_DESC_BIAS_DATA_TYPE = 4,
        HIPBLASLT_MATRIX_LAYOUT_BATCH_COUNT = 0, HIPBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 1,
        HIPBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1,
    }
    u32 {
        HIPBLASLT_EPILOGUE_DEFAULT = 1, HIPBLASLT_EPILOGUE_BIAS = 4,
        HIPBLASLT_EPILOGUE_GELU = 32, HIPBLASLT_EPILOGUE_GELU_BIAS = 36,
    }
}

/// `hipblasLtMatmulHeuristicResult_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Choice {
    _algorithm: [u64; 3],
    pub workspace_bytes: usize,
    pub status: c_int,
    _rest: [c_int; 5],
}

// SAFETY: the header test holds the layout against AMD's.
unsafe impl LtChoice for Choice {
    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }
}

const STATUSES: Statuses = Statuses { library: "hipBLASLt", explain };
const DIALECT: LtDialect = LtDialect {
    library: STATUSES.library,
    datatype,
    op_n: HIPBLAS_OP_N,
    op_t: HIPBLAS_OP_T,
    transpose_a: HIPBLASLT_MATMUL_DESC_TRANSA,
    transpose_b: HIPBLASLT_MATMUL_DESC_TRANSB,
    epilogue: HIPBLASLT_MATMUL_DESC_EPILOGUE,
    bias_pointer: HIPBLASLT_MATMUL_DESC_BIAS_POINTER,
    batch_count: HIPBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
    batch_stride: HIPBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
    max_workspace_bytes: HIPBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
};

/// The first ROCm whose hipBLASLt is known to have the constants above.
const MIN_RELEASE: [u64; 2] = [6, 3];
/// How many of the kernels in hipBLASLt's ranking are offered to the tuner.
pub(crate) const MAX_CHOICES: usize = 8;

struct Apis {
    handles: HipblasLtApi,
    products: LtApi,
}

fn library() -> Result<&'static SharedLibrary> {
    load_once!(SharedLibrary, HIPBLASLT.open())
}

fn apis() -> Result<&'static Apis> {
    // SAFETY: the header test holds these declarations against AMD's.
    load_once!(Apis, unsafe {
        Ok(Apis {
            handles: HipblasLtApi::load(library()?, &[], STATUSES)?,
            products: LtApi::load(library()?, NAMES, STATUSES)?,
        })
    })
}

/// Tells this build from any other, or from none.
pub(crate) fn version() -> &'static str {
    apis().map_or("no hipBLASLt", |apis| apis.handles.version())
}

/// The library has no function that names a status.
fn explain(status: c_int) -> (Meaning, String) {
    let unsupported = [HIPBLAS_STATUS_NOT_SUPPORTED, HIPBLAS_STATUS_ARCH_MISMATCH];
    let text = match status {
        HIPBLAS_STATUS_ALLOC_FAILED => "an allocation failed",
        HIPBLAS_STATUS_INVALID_VALUE => "an argument is invalid",
        HIPBLAS_STATUS_EXECUTION_FAILED => "a kernel did not launch",
        HIPBLAS_STATUS_INTERNAL_ERROR => "an internal error; HIPBLASLT_LOG_LEVEL=1 says more",
        HIPBLAS_STATUS_NOT_SUPPORTED => "the problem is not supported",
        HIPBLAS_STATUS_ARCH_MISMATCH => "the GPU is not supported",
        _ => "see hipblasStatus_t",
    };
    (Meaning::of(status, &unsupported, &[HIPBLAS_STATUS_ALLOC_FAILED]), text.to_owned())
}

fn datatype(dtype: DType) -> Result<c_int> {
    match dtype {
        DType::F16 => Ok(HIP_R_16F),
        DType::Bf16 => Ok(HIP_R_16BF),
        DType::F32 => Ok(HIP_R_32F),
        DType::F64 => Ok(HIP_R_64F),
        other => Err(Error::Unsupported(format!("hipBLASLt has no {other} product"))),
    }
}

/// hipBLASLt's number for an epilogue, if it computes that as the format asks. Its ReLU turns NaN
/// into 0, and its GELU is the tanh form, too coarse for more than 16 bits.
fn epilogue_number(output: DType, epilogue: Epilogue) -> Option<u32> {
    match (epilogue.activation, epilogue.bias) {
        (None, false) => Some(HIPBLASLT_EPILOGUE_DEFAULT),
        (None, true) if matches!(output, DType::F16 | DType::Bf16 | DType::F32) => {
            Some(HIPBLASLT_EPILOGUE_BIAS)
        }
        (Some(Activation::GeluTanh), false) if output.is_16_bit_float() => {
            Some(HIPBLASLT_EPILOGUE_GELU)
        }
        (Some(Activation::GeluTanh), true) if output.is_16_bit_float() => {
            Some(HIPBLASLT_EPILOGUE_GELU_BIAS)
        }
        _ => None,
    }
}

fn create_handle(context: Context) -> Result<Owned> {
    let api = &apis()?.handles;
    // SAFETY: the first call only writes the handle, and its owner makes the second once.
    unsafe {
        handles::create(context, 0, |out| api.hipblasLtCreate(out), |it| api.hipblasLtDestroy(it))
    }
}

pub(crate) struct HipblasLt {
    context: Context,
    handles: Arc<StreamHandles>,
}

impl HipblasLt {
    /// [`Error::Unavailable`] says that it is not installed for this GPU.
    pub fn open(context: Context) -> Result<Self> {
        if hip::version()? < MIN_RELEASE {
            return Err(Error::Unavailable("hipBLASLt is used from ROCm 6.3 on".to_owned()));
        }
        apis()?;
        let target = &context.gpu().info.target;
        let file = library()?.path("hipblasLtCreate").unwrap_or_default();
        if !tensile::hipblaslt_has_kernels(&System::LIVE, &file, target) {
            let processor = target::processor(target);
            return Err(Error::Unavailable(format!("hipBLASLt has no kernels for {processor}")));
        }
        Ok(Self { context, handles: StreamHandles::new(context, create_handle)? })
    }

    /// Whether hipBLASLt may have kernels for such a product.
    pub fn takes(input: DType, output: DType, epilogue: Epilogue) -> bool {
        datatype(input).is_ok() && epilogue_number(output, epilogue).is_some()
    }

    /// Prepares the kernel that has the place `variant` in hipBLASLt's ranking.
    pub fn gemm(&self, call: &GemmCall, variant: usize) -> Result<Box<dyn Call>> {
        let lacks = |what: &str| Error::Unsupported(format!("hipBLASLt has no such {what}"));
        let gpu = self.context.gpu();
        let uses_tf32 = call.precision.allows_tf32() && target::has_tf32(gpu);
        let compute = match call.input {
            DType::F32 if uses_tf32 => HIPBLAS_COMPUTE_32F_FAST_TF32,
            DType::F16 | DType::Bf16 | DType::F32 => HIPBLAS_COMPUTE_32F,
            DType::F64 => HIPBLAS_COMPUTE_64F,
            other => return Err(Error::Unsupported(format!("hipBLASLt has no {other} product"))),
        };
        let product = LtProduct::new(&apis()?.products, &DIALECT, self.context, call, compute)?;
        let epilogue = epilogue_number(call.output, call.epilogue);
        product.set_epilogue(epilogue.ok_or_else(|| lacks("epilogue"))?)?;
        if call.epilogue.bias {
            let bias_type = datatype(call.output)? as u32;
            product.set_attribute(HIPBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, bias_type)?;
        }

        // The first choice alone is much quicker to find.
        let wanted = if variant == 0 { 1 } else { MAX_CHOICES };
        let max_workspace_bytes = target::max_workspace_bytes(gpu);
        // SAFETY: the handle and the type of a choice are hipBLASLt's, and plans are built with
        // their GPU current.
        let choices: Vec<Choice> =
            unsafe { product.search(self.handles.for_queries(), wanted, max_workspace_bytes) }?;
        let choice = choices.into_iter().filter(|choice| choice.status == 0).nth(variant);
        let choice = choice.ok_or_else(|| lacks("kernel for this product"))?;
        Ok(Box::new(Gemm { product, choice, handles: self.handles.clone() }))
    }
}

struct Gemm {
    product: LtProduct,
    choice: Choice,
    handles: Arc<StreamHandles>,
}

impl Call for Gemm {
    fn workspace_bytes(&self) -> usize {
        self.choice.workspace_bytes
    }

    /// hipBLASLt has no mode that forbids atomic sums, and does not say which kernels use them.
    fn is_reproducible(&self) -> bool {
        false
    }

    unsafe fn enqueue(&self, stream: Handle, pointers: &[Handle], workspace: Handle) -> Result<()> {
        let handle = self.handles.for_launch(stream)?;
        // SAFETY: the GPU is current, and the stream and the pointers are on it and fit the
        // product. The handle is this stream's, and the choice was found for this product.
        unsafe { self.product.enqueue(handle, &self.choice, stream, pointers, workspace) }
    }
}
