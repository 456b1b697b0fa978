//! Matrix products through cuBLASLt.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use parking_lot::Mutex;
use stream_executor_gpu::ffi::{Handle, Meaning, Statuses, narrow, text};
use stream_executor_gpu::{
    Call, Context, GemmCall, Matrix, Owned, load_once, vendor_api, vendor_constants,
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
        fn cublasLtMatmulDescCreate(product: *mut Handle, compute_type: c_int, scale_type: c_int);
        fn cublasLtMatmulDescDestroy(product: Handle);
        fn cublasLtMatmulDescSetAttribute(product: Handle, attribute: c_int, value: *const c_void, bytes: usize);
        fn cublasLtMatrixLayoutCreate(layout: *mut Handle, dtype: c_int, rows: u64, columns: u64, leading: i64);
        fn cublasLtMatrixLayoutDestroy(layout: Handle);
        fn cublasLtMatrixLayoutSetAttribute(layout: Handle, attribute: c_int, value: *const c_void, bytes: usize);
        fn cublasLtMatmulPreferenceCreate(preference: *mut Handle);
        fn cublasLtMatmulPreferenceDestroy(preference: Handle);
        fn cublasLtMatmulPreferenceSetAttribute(preference: Handle, attribute: c_int, value: *const c_void, bytes: usize);
        fn cublasLtMatmulAlgoGetHeuristic(
            handle: Handle, product: Handle, a: Handle, b: Handle, c: Handle, d: Handle,
            preference: Handle, most: c_int, choices: *mut Choice, count: *mut c_int,
        );
        fn cublasLtMatmul(
            handle: Handle, product: Handle, alpha: *const c_void, a: Handle, a_layout: Handle,
            b: Handle, b_layout: Handle, beta: *const c_void, c: Handle, c_layout: Handle,
            d: Handle, d_layout: Handle, algorithm: *const [u64; 8],
            workspace: Handle, bytes: usize, stream: Handle,
        );
    }
}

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

/// What NVIDIA advises for its largest kernels. A plan takes only what its kernel needs.
const MOST_WORKSPACE_BYTES: u64 = 32 << 20;

/// The kernels that NVIDIA's issue 5807900 says can be wrong while another kernel runs.
fn racy_algorithm(capability: c_int, version: usize) -> Option<c_int> {
    ((100..120).contains(&capability) && (12_08_00..13_04_00).contains(&version)).then_some(66)
}

pub(crate) fn api() -> Result<&'static CublasLtApi> {
    load_once!(CublasLtApi, {
        let library = install::CUBLASLT.open()?;
        // SAFETY: the header test holds these declarations against NVIDIA's.
        unsafe { CublasLtApi::load(&library, &[], Statuses { library: "cuBLASLt", explain }) }
    })
}

fn explain(status: c_int) -> (Meaning, String) {
    let meaning =
        Meaning::of(status, &[CUBLAS_STATUS_NOT_SUPPORTED], &[CUBLAS_STATUS_ALLOC_FAILED]);
    // SAFETY: it takes any status, and gives a static string.
    (
        meaning,
        api().map(|api| unsafe { text(api.cublasLtGetStatusString(status)) }).unwrap_or_default(),
    )
}

#[derive(Clone)]
pub(crate) struct CublasLt {
    api: &'static CublasLtApi,
    /// Any number of threads may use it.
    handle: Arc<Owned>,
    racy_algorithm: Option<c_int>,
}

fn datatype(dtype: DType) -> c_int {
    match dtype {
        DType::F16 => CUDA_R_16F,
        DType::Bf16 => CUDA_R_16BF,
        DType::F64 => CUDA_R_64F,
        DType::C64 => CUDA_C_32F,
        DType::C128 => CUDA_C_64F,
        _ => CUDA_R_32F,
    }
}

type Setter = unsafe fn(&CublasLtApi, Handle, c_int, *const c_void, usize) -> Result<()>;

impl CublasLt {
    pub fn open(context: Context) -> Result<Self> {
        let api = api()?;
        // SAFETY: see the crate's header.
        let handle = unsafe {
            Owned::new(context, |out| api.cublasLtCreate(out), |handle| api.cublasLtDestroy(handle))
        }?;
        // SAFETY: it only gives a number.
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
            let (mut id, mut written): (c_int, _) = (0, 0);
            let (algorithm, value) = (&choice.algorithm, (&raw mut id).cast());
            // SAFETY: see the crate's header. The attribute has 32 bits.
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
    /// # Safety
    /// `setter` is that of `object`. It checks the size of the value itself.
    unsafe fn set<T>(
        &self,
        setter: Setter,
        object: &Owned,
        attribute: c_int,
        value: T,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            setter(self.api, object.get(), attribute, ptr::from_ref(&value).cast(), size_of::<T>())
        }
    }

    fn layout(
        &self,
        call: &GemmCall,
        dtype: DType,
        matrix: &Matrix,
        [rows, columns]: [usize; 2],
    ) -> Result<Owned> {
        let [rows, columns] = if matrix.transposed { [columns, rows] } else { [rows, columns] };
        // The types are wide, but the kernels behind them are not. Some count a row in bytes.
        for size in [rows, columns, matrix.leading.saturating_mul(dtype.size())] {
            narrow::<i32>(size, "cuBLASLt")?;
        }
        let (api, setter) = (self.api, CublasLtApi::cublasLtMatrixLayoutSetAttribute);
        // SAFETY: see the crate's header.
        unsafe {
            let create = |out| {
                api.cublasLtMatrixLayoutCreate(
                    out,
                    datatype(dtype),
                    rows as u64,
                    columns as u64,
                    matrix.leading as i64,
                )
            };
            let layout = Owned::new(self.handle.context(), create, |layout| {
                api.cublasLtMatrixLayoutDestroy(layout)
            })?;
            if call.batch > 1 {
                self.set(setter, &layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, call.batch as i32)?;
                self.set(
                    setter,
                    &layout,
                    CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                    matrix.batch_stride as i64,
                )?;
            }
            Ok(layout)
        }
    }

    fn product(&self, call: &GemmCall) -> Result<Owned> {
        let compute = match (call.input.real(), call.precision) {
            (DType::F64, _) => CUBLAS_COMPUTE_64F,
            (DType::F32, Precision::Fast) => CUBLAS_COMPUTE_32F_FAST_TF32,
            _ => CUBLAS_COMPUTE_32F,
        };
        let epilogue = match call.epilogue.activation {
            None => 0,
            Some(Activation::Relu) => CUBLASLT_EPILOGUE_RELU,
            Some(_) => CUBLASLT_EPILOGUE_GELU,
        } | if call.epilogue.bias { CUBLASLT_EPILOGUE_BIAS } else { 0 };
        let (api, setter) = (self.api, CublasLtApi::cublasLtMatmulDescSetAttribute);
        // SAFETY: see the crate's header.
        unsafe {
            let create = |out| {
                api.cublasLtMatmulDescCreate(out, compute, datatype(call.input.accumulator()))
            };
            let product = Owned::new(self.handle.context(), create, |product| {
                api.cublasLtMatmulDescDestroy(product)
            })?;
            for (attribute, matrix) in
                [(CUBLASLT_MATMUL_DESC_TRANSA, call.a), (CUBLASLT_MATMUL_DESC_TRANSB, call.b)]
            {
                self.set(
                    setter,
                    &product,
                    attribute,
                    if matrix.transposed { CUBLAS_OP_T } else { CUBLAS_OP_N },
                )?;
            }
            if epilogue != 0 {
                self.set(setter, &product, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue)?;
            }
            if call.epilogue.bias {
                // The search looks only at how this address is aligned.
                self.set(setter, &product, CUBLASLT_MATMUL_DESC_BIAS_POINTER, 16usize)?;
            }
            Ok(product)
        }
    }

    fn preference(&self, call: &GemmCall) -> Result<Owned> {
        let (api, setter) = (self.api, CublasLtApi::cublasLtMatmulPreferenceSetAttribute);
        // SAFETY: see the crate's header.
        unsafe {
            let create = |out| api.cublasLtMatmulPreferenceCreate(out);
            let preference = Owned::new(self.handle.context(), create, |it| {
                api.cublasLtMatmulPreferenceDestroy(it)
            })?;
            self.set(
                setter,
                &preference,
                CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                MOST_WORKSPACE_BYTES,
            )?;
            // The other schemes round partial sums to the type of the output.
            self.set(
                setter,
                &preference,
                CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE,
            )?;
            // Unless told, it takes every pointer to be aligned to 256 bytes.
            for (attribute, matrix) in [
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, call.a),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, call.b),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, call.c),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, call.out),
            ] {
                self.set(setter, &preference, attribute, matrix.alignment as u32)?;
            }
            Ok(preference)
        }
    }

    /// Prepares the kernel that has the place `variant` in cuBLASLt's ranking. Its GELU is the tanh one.
    pub fn gemm(&self, call: &GemmCall, variant: usize) -> Result<Box<dyn Call>> {
        let GemmCall { m, n, k, input, output, .. } = *call;
        let layouts = [
            self.layout(call, input, &call.a, [m, k])?,
            self.layout(call, input, &call.b, [k, n])?,
            self.layout(call, output, &call.c, [m, n])?,
            self.layout(call, output, &call.out, [m, n])?,
        ];
        let (product, preference) = (self.product(call)?, self.preference(call)?);
        let ([a, b, c, d], mut choices, mut count) =
            (layouts.each_ref().map(Owned::get), [Choice::default(); 16], 0);
        // The first choice alone is much quicker to find.
        let wanted = if variant == 0 && self.racy_algorithm.is_none() { 1 } else { choices.len() };
        // SAFETY: see the crate's header. There is room for the choices that are asked for.
        unsafe {
            self.api.cublasLtMatmulAlgoGetHeuristic(
                self.handle.get(),
                product.get(),
                a,
                b,
                c,
                d,
                preference.get(),
                wanted as c_int,
                choices.as_mut_ptr(),
                &mut count,
            )?;
        }
        let Some(&choice) =
            choices[..count as usize].iter().filter(|it| self.is_safe(it)).nth(variant)
        else {
            return Err(Error::Unsupported(
                "cuBLASLt has no such kernel for this product".to_owned(),
            ));
        };
        Ok(Box::new(Gemm {
            product: Mutex::new(product),
            layouts,
            choice,
            scalars: call.scalars(),
            library: self.clone(),
        }))
    }
}

struct Gemm {
    /// It holds the address of the bias, which each launch sets.
    product: Mutex<Owned>,
    layouts: [Owned; 4],
    choice: Choice,
    scalars: [[u64; 2]; 2],
    library: CublasLt,
}

impl Call for Gemm {
    fn workspace_bytes(&self) -> usize {
        self.choice.workspace_bytes
    }

    unsafe fn enqueue(&self, stream: Handle, pointers: &[Handle], workspace: Handle) -> Result<()> {
        let (library, product, [a, b, c, d]) =
            (&self.library, self.product.lock(), self.layouts.each_ref().map(Owned::get));
        let [alpha, beta] = self.scalars.each_ref().map(|scalar| scalar.as_ptr().cast());
        // SAFETY: the caller's promise. The scalars and the bias's address are read at once.
        unsafe {
            if !pointers[4].is_null() {
                library.set(
                    CublasLtApi::cublasLtMatmulDescSetAttribute,
                    &product,
                    CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                    pointers[4],
                )?;
            }
            #[rustfmt::skip]
            return library.api.cublasLtMatmul(
                library.handle.get(), product.get(), alpha, pointers[0], a, pointers[1], b,
                beta, pointers[2], c, pointers[3], d,
                &self.choice.algorithm, workspace, self.choice.workspace_bytes, stream,
            );
        }
    }
}

#[test]
fn only_the_gpus_and_releases_with_the_race_leave_kernels_out() {
    let cases =
        [(100, 12_08_00), (110, 13_01_00), (90, 13_01_00), (120, 13_01_00), (100, 13_04_00)];
    let left_out = cases.map(|(capability, version)| racy_algorithm(capability, version));
    assert_eq!(left_out, [Some(66), Some(66), None, None, None]);
}
