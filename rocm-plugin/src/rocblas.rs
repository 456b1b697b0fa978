//! Matrix products through rocBLAS's own kernels.
//!
//! Those keep nothing in the handle's memory, since each call brings its workspace, so all streams
//! share one handle. A product that rocBLAS would pass on to hipBLASLt is never given to it.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;
use std::{env, ptr};

use parking_lot::Mutex;
use stream_executor_gpu::ffi::{Handle, Meaning, SharedLibrary, Statuses, narrow, text, text_in};
use stream_executor_gpu::system::System;
use stream_executor_gpu::{
    Call, Context, GemmCall, Gpu, Matrix, Owned, Scalars, load_once, vendor_api, vendor_constants,
};
use stream_executor_sdk::{ALIGNMENT, DType, Error, Result};

use crate::install::ROCBLAS;
use crate::{handles, target, tensile};

vendor_api! {
    pub(crate) struct RocblasApi {
        fn rocblas_get_version_string(text: *mut c_char, bytes: usize);
        fn rocblas_status_to_string(status: c_int) -> *const c_char;
        fn rocblas_create_handle(handle: *mut Handle);
        fn rocblas_destroy_handle(handle: Handle);
        fn rocblas_set_atomics_mode(handle: Handle, mode: c_int);
        fn rocblas_set_math_mode(handle: Handle, mode: c_int);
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
        fn rocblas_gemm_strided_batched_ex_get_solutions(
            handle: Handle, transpose_a: c_int, transpose_b: c_int, m: i32, n: i32, k: i32,
            alpha: *const c_void,
            a: Handle, a_type: c_int, lda: i32, stride_a: i64,
            b: Handle, b_type: c_int, ldb: i32, stride_b: i64,
            beta: *const c_void,
            c: Handle, c_type: c_int, ldc: i32, stride_c: i64,
            d: Handle, d_type: c_int, ldd: i32, stride_d: i64,
            batch: i32, compute_type: c_int, algorithm: c_int, flags: u32,
            solutions: *mut i32, count: *mut i32,
        );
    }
}

vendor_constants! {
    c_int {
        rocblas_status_not_implemented = 2, rocblas_status_memory_error = 5,
        rocblas_operation_none = 111, rocblas_operation_transpose = 112,
        rocblas_datatype_f16_r = 150, rocblas_datatype_f32_r = 151, rocblas_datatype_f64_r = 152,
        rocblas_datatype_f32_c = 154, rocblas_datatype_f64_c = 155, rocblas_datatype_bf16_r = 168,
        rocblas_gemm_algo_standard = 0, rocblas_gemm_algo_solution_index = 1,
        rocblas_atomics_not_allowed = 0, rocblas_default_math = 0, rocblas_xf32_xdl_math_op = 1,
    }
}

/// How many solutions are offered besides rocBLAS's own choice.
pub(crate) const MAX_OTHER_SOLUTIONS: usize = 15;
/// The first version that is sure to keep a table of kernels for each architecture.
const MIN_VERSION_FOR_MIXED_GPUS: [u64; 2] = [5, 5];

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
    // SAFETY: the function takes any status, and gives a static string.
    let message = api().map(|api| unsafe { text(api.rocblas_status_to_string(status)) });
    (meaning, message.unwrap_or_default())
}

/// Why the installed rocBLAS cannot run on `target`. It is `None` if no rocBLAS is installed, since
/// that is no problem of the GPU.
pub(crate) fn problem(target: &str) -> Option<String> {
    let file = library().ok()?.path("rocblas_create_handle")?;
    tensile::problem(&System::LIVE, &file, target, "HSA_OVERRIDE_GFX_VERSION")
        .map(|advice| format!("{}; {}", advice.message, advice.fix))
}

pub(crate) fn has_a_table_for_each_processor() -> Result<bool> {
    let mut version = [0u8; 256];
    // SAFETY: the call writes no more bytes than it is told of.
    unsafe { api()?.rocblas_get_version_string(version.as_mut_ptr().cast(), version.len()) }?;
    let numbers: Vec<u64> = text_in(&version).split('.').map_while(|it| it.parse().ok()).collect();
    Ok(numbers[..] >= MIN_VERSION_FOR_MIXED_GPUS[..])
}

/// Whether a rocBLAS that is built with hipBLASLt passes it products of `input`. Those would share
/// one set of flags among all streams, ignore the ban on atomics, and allocate at each launch.
fn delegates(gpu: &Gpu, input: DType) -> bool {
    if let Some(setting) = env::var_os("ROCBLAS_USE_HIPBLASLT") {
        // rocBLAS reads only the first character, and keeps complex products whatever that is.
        let is_on = setting.as_encoded_bytes().starts_with(b"1");
        return is_on && !input.is_complex();
    }
    match target::processor(&gpu.info.target) {
        // Only the MI300A, whose memory is the host's.
        "gfx942" => input == DType::F64 && gpu.info.integrated,
        "gfx950" => matches!(input, DType::F16 | DType::Bf16 | DType::F64),
        // hipBLASLt has no kernels of the other types for these, so they come back to rocBLAS.
        processor if processor.starts_with("gfx12") => {
            matches!(input, DType::F16 | DType::Bf16 | DType::F32)
        }
        _ => false,
    }
}

fn datatype(dtype: DType) -> Result<c_int> {
    match dtype {
        DType::F16 => Ok(rocblas_datatype_f16_r),
        DType::Bf16 => Ok(rocblas_datatype_bf16_r),
        DType::F32 => Ok(rocblas_datatype_f32_r),
        DType::F64 => Ok(rocblas_datatype_f64_r),
        DType::C64 => Ok(rocblas_datatype_f32_c),
        DType::C128 => Ok(rocblas_datatype_f64_c),
        other => Err(Error::Unsupported(format!("rocBLAS has no {other} product"))),
    }
}

#[derive(Clone)]
pub(crate) struct Rocblas {
    api: &'static RocblasApi,
    gpu: &'static Gpu,
    /// A call first sets the handle's stream and workspace, so only one may use it at a time.
    handle: Arc<Mutex<Owned>>,
    is_built_with_hipblaslt: bool,
}

impl Rocblas {
    /// The caller has checked that rocBLAS has kernels for the GPU, without which the first product
    /// would abort. No kernel is loaded here, since a plan's warm-up launch loads the few that it
    /// needs.
    pub fn open(context: Context) -> Result<Self> {
        let api = api()?;
        let gpu = context.gpu();
        // SAFETY: the first call only writes the handle, and its owner makes the second once.
        let handle = unsafe {
            handles::create(
                context,
                target::max_workspace_bytes(gpu),
                |out| api.rocblas_create_handle(out),
                |handle| api.rocblas_destroy_handle(handle),
            )
        }?;
        // SAFETY: the handle is live. This is ROCm 7's default, and makes every product
        // reproducible.
        unsafe { api.rocblas_set_atomics_mode(handle.get(), rocblas_atomics_not_allowed) }?;
        // A library's symbols include those of the libraries that it needs.
        let is_built_with_hipblaslt = library()?.path("hipblasLtCreate").is_some();
        Ok(Self { api, gpu, handle: Arc::new(Mutex::new(handle)), is_built_with_hipblaslt })
    }

    /// Whether rocBLAS computes products of `input` with kernels of its own.
    pub fn takes(&self, input: DType) -> bool {
        let is_delegated = self.is_built_with_hipblaslt && delegates(self.gpu, input);
        datatype(input).is_ok() && !is_delegated
    }

    /// Prepares rocBLAS's own choice as `variant` 0, and otherwise one of its other solutions.
    pub fn gemm(&self, call: &GemmCall, variant: usize) -> Result<Box<dyn Call>> {
        // The 64-bit entry is newer than some of ROCm 6.
        let GemmCall { m, n, k, batch, a, b, c, out, input, .. } = *call;
        for size in [m, n, k, batch, a.leading, b.leading, c.leading, out.leading] {
            narrow::<i32>(size, "rocBLAS")?;
        }
        // Room for the partial sums of a product that is split along `k`. rocBLAS picks among the
        // kernels that fit, and would allocate if it were given none.
        let workspace_bytes = [m, n, batch, 8]
            .into_iter()
            .fold(input.accumulator().size(), usize::saturating_mul)
            .clamp(ALIGNMENT, target::max_workspace_bytes(self.gpu));
        let mut gemm = Gemm {
            library: self.clone(),
            call: *call,
            scalars: call.scalars()?,
            input_type: datatype(input)?,
            output_type: datatype(call.output)?,
            compute_type: datatype(input.accumulator())?,
            allows_xf32: input == DType::F32
                && call.precision.allows_tf32()
                && target::has_tf32(self.gpu),
            workspace_bytes,
            solution: None,
        };
        if let Some(place) = variant.checked_sub(1) {
            // The list is not ranked, and may have hundreds of solutions. Neighbours differ least,
            // so evenly spaced ones are taken.
            let solutions = gemm.solutions()?;
            let step = solutions.len().div_ceil(MAX_OTHER_SOLUTIONS).max(1);
            let missing = || Error::Unsupported("rocBLAS has no more solutions".to_owned());
            gemm.solution =
                Some(solutions.into_iter().step_by(step).nth(place).ok_or_else(missing)?);
        }
        Ok(Box::new(gemm))
    }
}

struct Gemm {
    library: Rocblas,
    call: GemmCall,
    scalars: Scalars,
    input_type: c_int,
    output_type: c_int,
    compute_type: c_int,
    allows_xf32: bool,
    workspace_bytes: usize,
    /// The index of the solution, or `None` for rocBLAS's own choice.
    solution: Option<i32>,
}

/// Calls a function whose arguments start as those of a product do, and end in `$rest`.
macro_rules! call_on_product {
    ($gemm:expr, $function:ident, $handle:expr, $pointers:expr, $($rest:expr),*) => {{
        let Gemm { call, input_type, output_type, compute_type, .. } = *$gemm;
        let GemmCall { a, b, c, out, .. } = call;
        let operation = |matrix: Matrix| {
            if matrix.transposed { rocblas_operation_transpose } else { rocblas_operation_none }
        };
        let Scalars { alpha, beta } = &$gemm.scalars;
        $gemm.library.api.$function(
            $handle, operation(a), operation(b), call.m as i32, call.n as i32, call.k as i32,
            alpha.as_ptr().cast(),
            $pointers[0], input_type, a.leading as i32, a.batch_stride as i64,
            $pointers[1], input_type, b.leading as i32, b.batch_stride as i64,
            beta.as_ptr().cast(),
            $pointers[2], output_type, c.leading as i32, c.batch_stride as i64,
            $pointers[3], output_type, out.leading as i32, out.batch_stride as i64,
            call.batch as i32, compute_type, $($rest),*
        )
    }};
}

impl Gemm {
    /// Runs `body` on the handle, with this product's workspace and math mode.
    fn with_handle<T>(
        &self,
        workspace: Handle,
        body: impl FnOnce(Handle) -> Result<T>,
    ) -> Result<T> {
        let Rocblas { api, handle, .. } = &self.library;
        let handle = handle.lock();
        let mode = if self.allows_xf32 { rocblas_xf32_xdl_math_op } else { rocblas_default_math };
        // SAFETY: the handle is locked, and both calls only store their arguments.
        unsafe {
            api.rocblas_set_workspace(handle.get(), workspace, self.workspace_bytes)?;
            api.rocblas_set_math_mode(handle.get(), mode)?;
        }
        body(handle.get())
    }

    /// The indices of the solutions that can compute this product, in order.
    fn solutions(&self) -> Result<Vec<i32>> {
        // rocBLAS only compares these addresses, with null and with each other.
        let [workspace, pointers @ ..]: [Handle; 5] =
            std::array::from_fn(|index| ptr::without_provenance_mut((index + 1) * ALIGNMENT));
        self.with_handle(workspace, |handle| {
            // SAFETY: the sizes were seen to fit. A null list is only counted, and any other has
            // room for `count`.
            let list = |solutions: *mut i32, count: &mut i32| unsafe {
                let algorithm = rocblas_gemm_algo_solution_index;
                call_on_product!(
                    self,
                    rocblas_gemm_strided_batched_ex_get_solutions,
                    handle,
                    pointers,
                    algorithm,
                    0,
                    solutions,
                    count
                )
            };
            let mut count = 0;
            list(ptr::null_mut(), &mut count)?;
            let mut solutions = vec![0; count.try_into().unwrap_or(0)];
            list(solutions.as_mut_ptr(), &mut count)?;
            // 0 is rocBLAS's own choice.
            solutions.retain(|&solution| solution != 0);
            solutions.sort_unstable();
            Ok(solutions)
        })
    }
}

impl Call for Gemm {
    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    unsafe fn enqueue(&self, stream: Handle, pointers: &[Handle], workspace: Handle) -> Result<()> {
        let api = self.library.api;
        let algorithm = match self.solution {
            Some(_) => rocblas_gemm_algo_solution_index,
            None => rocblas_gemm_algo_standard,
        };
        let solution = self.solution.unwrap_or(0);
        // SAFETY: the GPU is current, and the stream and the pointers are on it and fit the
        // product. The sizes were seen to fit in 32 bits, and the scalars are read at once.
        self.with_handle(workspace, |handle| unsafe {
            api.rocblas_set_stream(handle, stream)?;
            let enqueued = call_on_product!(
                self,
                rocblas_gemm_strided_batched_ex,
                handle,
                pointers,
                algorithm,
                solution,
                0
            );
            // The handle goes back to the null stream. Otherwise the next change of stream would
            // ask HIP about this one, which may be destroyed by then.
            enqueued.and(api.rocblas_set_stream(handle, ptr::null_mut()))
        })
    }
}

#[test]
fn every_type_is_refused_or_has_a_code_of_its_own() {
    let mut codes = std::collections::HashSet::new();
    for &dtype in DType::ALL {
        match datatype(dtype) {
            Ok(code) => assert!(codes.insert(code), "{dtype} has the code of another type"),
            Err(error) => assert!(!dtype.real().is_float(), "{error}"),
        }
    }
}
