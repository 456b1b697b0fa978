//! Matrix products through rocBLAS.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use parking_lot::Mutex;
use stream_executor_gpu::ffi::{Handle, Meaning, SharedLibrary, Statuses, narrow, text};
use stream_executor_gpu::system::System;
use stream_executor_gpu::{
    Blas, Call, Context, Epilogue, GemmCall, Matrix, Owned, load_once, vendor_api, vendor_constants,
};
use stream_executor_sdk::{ALIGNMENT, DType, Result};

use crate::install::ROCBLAS;
use crate::tensile;

vendor_api! {
    pub(crate) struct RocblasApi {
        fn rocblas_initialize() -> ();
        fn rocblas_status_to_string(status: c_int) -> *const c_char;
        fn rocblas_create_handle(handle: *mut Handle);
        fn rocblas_destroy_handle(handle: Handle);
        fn rocblas_set_atomics_mode(handle: Handle, mode: c_int);
        fn rocblas_set_stream(handle: Handle, stream: Handle);
        fn rocblas_set_workspace(handle: Handle, address: Handle, bytes: usize);
        fn rocblas_gemm_strided_batched_ex(
            handle: Handle, transpose_a: c_int, transpose_b: c_int, m: i32, n: i32, k: i32,
            alpha: *const c_void,
            a: Handle, a_type: c_int, lda: i32, stride_a: i64,
            b: Handle, b_type: c_int, ldb: i32, stride_b: i64,
            beta: *const c_void,
            c: Handle, c_type: c_int, ldc: i32, stride_c: i64,
            d: Handle, d_type: c_int, ldd: i32, stride_d: i64,
            batch: i32, compute_type: c_int, algorithm: c_int, solution: i32, flags: u32,
        );
    }
}

vendor_constants! {
    c_int {
        rocblas_status_not_implemented = 2, rocblas_status_memory_error = 5,
        rocblas_operation_none = 111, rocblas_operation_transpose = 112,
        rocblas_datatype_f16_r = 150, rocblas_datatype_f32_r = 151, rocblas_datatype_f64_r = 152,
        rocblas_datatype_f32_c = 154, rocblas_datatype_f64_c = 155, rocblas_datatype_bf16_r = 168,
        rocblas_gemm_algo_standard = 0, rocblas_atomics_not_allowed = 0,
    }
}

fn library() -> Result<&'static SharedLibrary> {
    load_once!(SharedLibrary, ROCBLAS.open())
}

pub(crate) fn api() -> Result<&'static RocblasApi> {
    // SAFETY: the header test holds these declarations against AMD's.
    load_once!(RocblasApi, unsafe {
        RocblasApi::load(library()?, &[], Statuses { library: "rocBLAS", explain })
    })
}

fn explain(status: c_int) -> (Meaning, String) {
    let meaning =
        Meaning::of(status, &[rocblas_status_not_implemented], &[rocblas_status_memory_error]);
    // SAFETY: it takes any status, and gives a static string.
    (
        meaning,
        api().map(|api| unsafe { text(api.rocblas_status_to_string(status)) }).unwrap_or_default(),
    )
}

/// Why the installed rocBLAS cannot run on `target`. That none is installed is not the GPU's fault.
pub(crate) fn problem(target: &str) -> Option<String> {
    let file = library().ok()?.path("rocblas_initialize")?;
    tensile::problem(&System::LIVE, &file, target, "HSA_OVERRIDE_GFX_VERSION")
        .map(|parts| parts.join("; "))
}

#[derive(Clone)]
struct Rocblas {
    api: &'static RocblasApi,
    /// A call first sets the handle's stream and workspace, so only one may use it at a time.
    handle: Arc<Mutex<Owned>>,
}

/// The GPU has kernels: otherwise this would abort.
pub(crate) fn open(context: Context) -> Result<Box<dyn Blas>> {
    let api = api()?;
    // SAFETY: see the crate's header.
    let handle = unsafe {
        // Without this, a product of a new size may load its kernel at its first launch.
        api.rocblas_initialize();
        Owned::new(
            context,
            |out| api.rocblas_create_handle(out),
            |handle| api.rocblas_destroy_handle(handle),
        )?
    };
    // SAFETY: as above. This is ROCm 7's default, and makes every product reproducible.
    unsafe { api.rocblas_set_atomics_mode(handle.get(), rocblas_atomics_not_allowed) }?;
    Ok(Box::new(Rocblas { api, handle: Arc::new(Mutex::new(handle)) }))
}

fn datatype(dtype: DType) -> c_int {
    match dtype {
        DType::F16 => rocblas_datatype_f16_r,
        DType::Bf16 => rocblas_datatype_bf16_r,
        DType::F64 => rocblas_datatype_f64_r,
        DType::C64 => rocblas_datatype_f32_c,
        DType::C128 => rocblas_datatype_f64_c,
        _ => rocblas_datatype_f32_r,
    }
}

impl Blas for Rocblas {
    fn algorithms(&self, _: DType, _: DType, epilogue: Epilogue) -> Vec<String> {
        if epilogue == Epilogue::default() { vec!["rocblas".to_owned()] } else { Vec::new() }
    }

    fn gemm(&self, call: &GemmCall, _algorithm: &str) -> Result<Box<dyn Call>> {
        // The 64-bit entry is newer than some of ROCm 6.
        let GemmCall { m, n, k, batch, a, b, c, out, .. } = *call;
        for size in [m, n, k, batch, a.leading, b.leading, c.leading, out.leading] {
            narrow::<i32>(size, "rocBLAS")?;
        }
        Ok(Box::new(Gemm { library: self.clone(), call: *call }))
    }
}

struct Gemm {
    library: Rocblas,
    call: GemmCall,
}

impl Call for Gemm {
    /// Room for the partial sums of a product that is split along `k`. rocBLAS picks among the
    /// kernels that fit, and would allocate if it were given none.
    fn workspace_bytes(&self) -> usize {
        let GemmCall { m, n, batch, input, .. } = self.call;
        [m, n, batch, 8]
            .into_iter()
            .fold(input.accumulator().size(), usize::saturating_mul)
            .clamp(ALIGNMENT, 32 << 20)
    }

    unsafe fn enqueue(&self, stream: Handle, pointers: &[Handle], workspace: Handle) -> Result<()> {
        let (Rocblas { api, handle }, call) = (&self.library, &self.call);
        let GemmCall { a, b, c, out, .. } = call;
        let operation = |m: &Matrix| {
            if m.transposed { rocblas_operation_transpose } else { rocblas_operation_none }
        };
        let ([alpha, beta], input, output) =
            (call.scalars(), datatype(call.input), datatype(call.output));
        let handle = handle.lock();
        // SAFETY: the caller's promise. The sizes were seen to fit, and the scalars are read at once.
        unsafe {
            api.rocblas_set_workspace(handle.get(), workspace, self.workspace_bytes())?;
            api.rocblas_set_stream(handle.get(), stream)?;
            #[rustfmt::skip]
            let enqueued = api.rocblas_gemm_strided_batched_ex(
                handle.get(), operation(a), operation(b), call.m as i32, call.n as i32, call.k as i32,
                alpha.as_ptr().cast(),
                pointers[0], input, a.leading as i32, a.batch_stride as i64,
                pointers[1], input, b.leading as i32, b.batch_stride as i64,
                beta.as_ptr().cast(),
                pointers[2], output, c.leading as i32, c.batch_stride as i64,
                pointers[3], output, out.leading as i32, out.batch_stride as i64,
                call.batch as i32, datatype(call.input.accumulator()), rocblas_gemm_algo_standard, 0, 0,
            );
            // The next change of stream asks HIP about this one, which may be destroyed by then.
            enqueued.and(api.rocblas_set_stream(handle.get(), ptr::null_mut()))
        }
    }
}
