//! Matrix products through cuBLASLt.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;

use stream_executor_gpu::ffi::{Handle, Meaning, Names, SharedLibrary, Statuses, text};
use stream_executor_gpu::{
    Call, Context, GemmCall, LtApi, LtChoice, LtDialect, LtProduct, Owned, load_once, vendor_api,
    vendor_constants,
};
use stream_executor_sdk::ops::{Activation, Precision};
use stream_executor_sdk::{DType, Error, Result};

use crate::driver::capability;
use crate::install;

vendor_api! {
    pub(crate) struct CublasLtApi {
        fn cublasLtGetStatusString(status: c_int) -> *const c_char;
        fn cublasLtGetVersion() -> usize;
        fn cublasLtMatmulAlgoConfigGetAttribute(
            algorithm: *const [u64; 8], attribute: c_int, value: *mut c_void, bytes: usize, written: *mut usize,
        );
        fn cublasLtCreate(handle: *mut Handle);
        fn cublasLtDestroy(handle: Handle);
    }
}

pub(crate) const NAMES: Names = &[
    ("create_product", "cublasLtMatmulDescCreate"),
    ("destroy_product", "cublasLtMatmulDescDestroy"),
    ("set_product", "cublasLtMatmulDescSetAttribute"),
    ("create_layout", "cublasLtMatrixLayoutCreate"),
    ("destroy_layout", "cublasLtMatrixLayoutDestroy"),
    ("set_layout", "cublasLtMatrixLayoutSetAttribute"),
    ("create_preference", "cublasLtMatmulPreferenceCreate"),
    ("destroy_preference", "cublasLtMatmulPreferenceDestroy"),
    ("set_preference", "cublasLtMatmulPreferenceSetAttribute"),
    ("search", "cublasLtMatmulAlgoGetHeuristic"),
    ("multiply", "cublasLtMatmul"),
];

vendor_constants! {
    c_int {
        CUBLAS_STATUS_ALLOC_FAILED = 3, CUBLAS_STATUS_NOT_SUPPORTED = 15,
        CUDA_R_32F = 0, CUDA_R_64F = 1, CUDA_R_16F = 2, CUDA_C_32F = 4, CUDA_C_64F = 5, CUDA_R_16BF = 14,
        CUBLAS_COMPUTE_32F = 68, CUBLAS_COMPUTE_64F = 70, CUBLAS_COMPUTE_32F_FAST_TF32 = 77,
        CUBLASLT_MATMUL_DESC_TRANSA = 3, CUBLASLT_MATMUL_DESC_TRANSB = 4,
        CUBLASLT_MATMUL_DESC_EPILOGUE = 7, CUBLASLT_MATMUL_DESC_BIAS_POINTER = 8,
        CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT = 5, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 6,
        CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 3,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = 6,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES = 7, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = 8,
        CUBLAS_OP_N = 0, CUBLAS_OP_T = 1, CUBLASLT_ALGO_CONFIG_ID = 0,
    }
    u32 {
        CUBLASLT_EPILOGUE_RELU = 2, CUBLASLT_EPILOGUE_BIAS = 4, CUBLASLT_EPILOGUE_GELU = 32,
        CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2,
    }
}

/// `cublasLtMatmulHeuristicResult_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Choice {
    pub algorithm: [u64; 8],
    pub workspace_bytes: usize,
    _rest: [c_int; 6],
}

// SAFETY: the header test holds the layout against NVIDIA's.
unsafe impl LtChoice for Choice {
    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }
}

const DIALECT: LtDialect = LtDialect {
    library: STATUSES.library,
    datatype,
    op_n: CUBLAS_OP_N,
    op_t: CUBLAS_OP_T,
    transpose_a: CUBLASLT_MATMUL_DESC_TRANSA,
    transpose_b: CUBLASLT_MATMUL_DESC_TRANSB,
    epilogue: CUBLASLT_MATMUL_DESC_EPILOGUE,
    bias_pointer: CUBLASLT_MATMUL_DESC_BIAS_POINTER,
    batch_count: CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
    batch_stride: CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
    max_workspace_bytes: CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
};
const STATUSES: Statuses = Statuses { library: "cuBLASLt", explain };

/// What NVIDIA advises for its largest kernels. A plan takes only what its kernel needs.
const MAX_WORKSPACE_BYTES: usize = 32 << 20;
const MAX_CHOICES: usize = 16;

/// The id of the algorithm that NVIDIA's issue 5807900 says can be wrong while another kernel runs,
/// if this GPU and this version of cuBLASLt have that fault.
fn racy_algorithm(capability: c_int, version: usize) -> Option<c_int> {
    ((100..120).contains(&capability) && (12_08_00..13_04_00).contains(&version)).then_some(66)
}

fn library() -> Result<&'static SharedLibrary> {
    load_once!(SharedLibrary, install::CUBLASLT.open())
}

pub(crate) fn api() -> Result<&'static CublasLtApi> {
    // SAFETY: the header test holds these declarations against NVIDIA's.
    load_once!(CublasLtApi, unsafe { CublasLtApi::load(library()?, &[], STATUSES) })
}

fn products_api() -> Result<&'static LtApi> {
    // SAFETY: the header test holds these declarations against NVIDIA's.
    load_once!(LtApi, unsafe { LtApi::load(library()?, NAMES, STATUSES) })
}

fn explain(status: c_int) -> (Meaning, String) {
    let meaning =
        Meaning::of(status, &[CUBLAS_STATUS_NOT_SUPPORTED], &[CUBLAS_STATUS_ALLOC_FAILED]);
    // SAFETY: the function takes any status, and gives a static string.
    let message = api().map(|api| unsafe { text(api.cublasLtGetStatusString(status)) });
    (meaning, message.unwrap_or_default())
}

#[derive(Clone)]
pub(crate) struct CublasLt {
    api: &'static CublasLtApi,
    /// Any number of threads may use the handle at once.
    handle: Arc<Owned>,
    racy_algorithm: Option<c_int>,
}

fn datatype(dtype: DType) -> Result<c_int> {
    match dtype {
        DType::F16 => Ok(CUDA_R_16F),
        DType::Bf16 => Ok(CUDA_R_16BF),
        DType::F32 => Ok(CUDA_R_32F),
        DType::F64 => Ok(CUDA_R_64F),
        DType::C64 => Ok(CUDA_C_32F),
        DType::C128 => Ok(CUDA_C_64F),
        other => Err(Error::Unsupported(format!("cuBLASLt has no {other} product"))),
    }
}

/// The type that products of `input` are summed in.
fn compute_type(input: DType, precision: Precision) -> Result<c_int> {
    match input {
        DType::F32 | DType::C64 if precision.allows_tf32() => Ok(CUBLAS_COMPUTE_32F_FAST_TF32),
        DType::F16 | DType::Bf16 | DType::F32 | DType::C64 => Ok(CUBLAS_COMPUTE_32F),
        DType::F64 | DType::C128 => Ok(CUBLAS_COMPUTE_64F),
        other => Err(Error::Unsupported(format!("cuBLASLt has no {other} product"))),
    }
}

impl CublasLt {
    pub fn open(context: Context) -> Result<Self> {
        let api = api()?;
        // SAFETY: the first call only writes the handle, and `Owned` makes the second once, with
        // the GPU current.
        let handle = unsafe {
            Owned::new(context, |out| api.cublasLtCreate(out), |handle| api.cublasLtDestroy(handle))
        }?;
        // SAFETY: the call only gives a number.
        let version = unsafe { api.cublasLtGetVersion() };
        let racy_algorithm = racy_algorithm(capability(context.gpu()), version);
        if racy_algorithm.is_some() {
            tracing::warn!(
                "leaving out some of cuBLASLt's kernels, which can be wrong on this GPU; for full \
                 speed, install cuBLAS 13.4 or later"
            );
        }
        Ok(Self { api, handle: Arc::new(handle), racy_algorithm })
    }

    fn is_safe(&self, choice: &Choice) -> bool {
        self.racy_algorithm.is_none_or(|racy| {
            let mut id: c_int = 0;
            let mut written = 0;
            let algorithm = &choice.algorithm;
            let value = (&raw mut id).cast();
            // SAFETY: the algorithm is one that cuBLASLt found, and the attribute has the 32 bits
            // of `id`.
            let asked = unsafe {
                self.api.cublasLtMatmulAlgoConfigGetAttribute(
                    algorithm,
                    CUBLASLT_ALGO_CONFIG_ID,
                    value,
                    size_of::<c_int>(),
                    &mut written,
                )
            };
            asked.is_ok() && id != racy
        })
    }

    fn describe(&self, call: &GemmCall) -> Result<LtProduct> {
        let compute = compute_type(call.input, call.precision)?;
        let activation = match call.epilogue.activation {
            None => 0,
            Some(Activation::Relu) => CUBLASLT_EPILOGUE_RELU,
            Some(Activation::GeluTanh) => CUBLASLT_EPILOGUE_GELU,
            Some(other) => {
                return Err(Error::Unsupported(format!("cuBLASLt has no {}", other.name())));
            }
        };
        let epilogue = activation | if call.epilogue.bias { CUBLASLT_EPILOGUE_BIAS } else { 0 };
        let context = self.handle.context();
        let product = LtProduct::new(products_api()?, &DIALECT, context, call, compute)?;
        if epilogue != 0 {
            product.set_epilogue(epilogue)?;
        }
        // The other schemes round partial sums to the type of the output.
        product.set_preference(
            CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
            CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE,
        )?;
        // Unless told otherwise, cuBLASLt takes every pointer to be aligned to 256 bytes.
        for (attribute, matrix) in [
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, call.a),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, call.b),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, call.c),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, call.out),
        ] {
            product.set_preference(attribute, matrix.alignment as u32)?;
        }
        Ok(product)
    }

    /// Prepares the kernel that has the place `variant` in cuBLASLt's ranking.
    pub fn gemm(&self, call: &GemmCall, variant: usize) -> Result<Box<dyn Call>> {
        let product = self.describe(call)?;
        // The first choice alone is much quicker to find.
        let wanted = if variant == 0 && self.racy_algorithm.is_none() { 1 } else { MAX_CHOICES };
        // SAFETY: the handle and the type of a choice are cuBLASLt's, and plans are built with
        // their GPU current.
        let choices = unsafe { product.search(self.handle.get(), wanted, MAX_WORKSPACE_BYTES) }?;
        let Some(choice) = choices.into_iter().filter(|it| self.is_safe(it)).nth(variant) else {
            return Err(Error::Unsupported(
                "cuBLASLt has no such kernel for this product".to_owned(),
            ));
        };
        Ok(Box::new(Gemm { product, choice, handle: self.handle.clone() }))
    }
}

struct Gemm {
    product: LtProduct,
    choice: Choice,
    handle: Arc<Owned>,
}

impl Call for Gemm {
    fn workspace_bytes(&self) -> usize {
        self.choice.workspace_bytes
    }

    unsafe fn enqueue(&self, stream: Handle, pointers: &[Handle], workspace: Handle) -> Result<()> {
        let handle = self.handle.get();
        // SAFETY: the GPU is current, and the stream and the pointers are on it and fit the
        // product. The choice was found for this product.
        unsafe { self.product.enqueue(handle, &self.choice, stream, pointers, workspace) }
    }
}

#[test]
fn only_the_gpus_and_releases_with_the_race_leave_kernels_out() {
    let cases =
        [(100, 12_08_00), (110, 13_01_00), (90, 13_01_00), (120, 13_01_00), (100, 13_04_00)];
    let left_out = cases.map(|(capability, version)| racy_algorithm(capability, version));
    assert_eq!(left_out, [Some(66), Some(66), None, None, None]);
}

#[test]
fn every_type_is_refused_or_has_a_code_of_its_own() {
    let mut codes = std::collections::HashSet::new();
    for &dtype in DType::ALL {
        let has_product = dtype.real().is_float();
        assert_eq!(datatype(dtype).is_ok_and(|code| codes.insert(code)), has_product, "{dtype}");
        assert_eq!(compute_type(dtype, Precision::Full).is_ok(), has_product, "{dtype}");
    }
}
