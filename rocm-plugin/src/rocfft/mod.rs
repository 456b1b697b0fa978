//! Fourier transforms through rocFFT.

mod kernel_cache;

use std::ffi::{c_int, c_void};
use std::ptr;

use parking_lot::Mutex;
use stream_executor_gpu::ffi::{Handle, Meaning, Statuses};
use stream_executor_gpu::{
    Call, Context, Fft, FftCall, Owned, between_captures, load_once, vendor_api, vendor_constants,
};
use stream_executor_sdk::ops::FftMode;
use stream_executor_sdk::{DType, Error, Result};

use crate::install::ROCFFT;
use kernel_cache::KernelCache;

vendor_api! {
    pub(crate) struct RocfftApi {
        fn rocfft_setup();
        fn rocfft_plan_create(
            plan: *mut Handle, placement: c_int, transform: c_int, precision: c_int, rank: usize,
            lengths: *const usize, batch: usize, description: Handle,
        );
        fn rocfft_plan_destroy(plan: Handle);
        fn rocfft_plan_get_work_buffer_size(plan: Handle, bytes: *mut usize);
        fn rocfft_execution_info_create(info: *mut Handle);
        fn rocfft_execution_info_destroy(info: Handle);
        fn rocfft_execution_info_set_stream(info: Handle, stream: Handle);
        fn rocfft_execution_info_set_work_buffer(info: Handle, buffer: Handle, bytes: usize);
        fn rocfft_execute(plan: Handle, input: *mut Handle, output: *mut Handle, info: Handle);
        fn rocfft_cache_serialize(buffer: *mut Handle, bytes: *mut usize);
        fn rocfft_cache_buffer_free(buffer: Handle);
        fn rocfft_cache_deserialize(buffer: *const c_void, bytes: usize);
    }
}

vendor_constants! {
    c_int {
        rocfft_placement_inplace = 0, rocfft_placement_notinplace = 1,
        rocfft_precision_single = 0, rocfft_precision_double = 1,
        rocfft_transform_type_complex_forward = 0, rocfft_transform_type_complex_inverse = 1,
        rocfft_transform_type_real_forward = 2, rocfft_transform_type_real_inverse = 3,
    }
}

pub(crate) fn api() -> Result<&'static RocfftApi> {
    load_once!(RocfftApi, {
        let library = ROCFFT.open()?;
        // SAFETY: the header test holds these declarations against AMD's. Setting up is never
        // undone, since others in the process may use the library too.
        unsafe {
            let api = RocfftApi::load(&library, &[], Statuses { library: "rocFFT", explain })?;
            api.rocfft_setup().map(|()| api)
        }
    })
}

/// rocFFT has no function that names a status.
fn explain(status: c_int) -> (Meaning, String) {
    let invalid =
        ["argument", "dimensions", "array type", "strides", "distance", "offset", "work buffer"];
    let invalid = usize::try_from(status - 2).ok().and_then(|index| invalid.get(index));
    let general = || "it failed; ROCFFT_LAYER=1 makes it log the cause".to_owned();
    (Meaning::Failure, invalid.map_or_else(general, |what| format!("invalid {what}")))
}

struct Rocfft {
    api: &'static RocfftApi,
    context: Context,
    kernel_cache: Option<&'static KernelCache>,
}

pub(crate) fn open(context: Context) -> Result<Box<dyn Fft>> {
    let api = api()?;
    Ok(Box::new(Rocfft { api, context, kernel_cache: KernelCache::get(api) }))
}

impl Fft for Rocfft {
    fn name(&self) -> &'static str {
        "rocfft"
    }

    /// rocFFT may use the input of any transform as scratch memory.
    fn preserves_input(&self, _: FftMode) -> bool {
        false
    }

    fn fft(&self, call: &FftCall) -> Result<Box<dyn Call>> {
        let count = call.batch / MAX_BATCH;
        let remainder = call.batch % MAX_BATCH;
        let full = if count > 0 { Some(self.transform(call, MAX_BATCH)?) } else { None };
        let rest = if remainder > 0 { Some(self.transform(call, remainder)?) } else { None };
        if let Some(kernel_cache) = self.kernel_cache {
            kernel_cache.save();
        }
        let points = call.lengths.iter().product::<usize>();
        let last = call.lengths[call.lengths.len() - 1];
        let half_spectrum = points / last * (last / 2 + 1) * 2;
        let reals = match call.mode {
            FftMode::Fft | FftMode::Ifft => [2 * points; 2],
            FftMode::Rfft => [points, half_spectrum],
            FftMode::Irfft => [half_spectrum, points],
        };
        let steps = reals.map(|reals| reals * call.real.size() * MAX_BATCH);
        Ok(Box::new(Pieces { full, count, rest, steps }))
    }
}

impl Rocfft {
    fn transform(&self, call: &FftCall, batch: usize) -> Result<Transform> {
        let Self { api, context, .. } = *self;
        let placement =
            if call.in_place { rocfft_placement_inplace } else { rocfft_placement_notinplace };
        let precision = match call.real {
            DType::F32 => rocfft_precision_single,
            DType::F64 => rocfft_precision_double,
            other => return Err(Error::Unsupported(format!("rocFFT has no {other} transform"))),
        };
        let transform = match call.mode {
            FftMode::Fft => rocfft_transform_type_complex_forward,
            FftMode::Ifft => rocfft_transform_type_complex_inverse,
            FftMode::Rfft => rocfft_transform_type_real_forward,
            FftMode::Irfft => rocfft_transform_type_real_inverse,
        };
        // rocFFT lists the fastest axis first.
        let lengths: Vec<_> = call.lengths.iter().rev().copied().collect();
        let mut workspace_bytes = 0;
        // SAFETY: each handle is destroyed only by its owner, and the rank is the number of
        // lengths. With no description, the data is dense.
        unsafe {
            let create = |out| {
                api.rocfft_plan_create(
                    out,
                    placement,
                    transform,
                    precision,
                    lengths.len(),
                    lengths.as_ptr(),
                    batch,
                    ptr::null_mut(),
                )
            };
            let plan = between_captures(|| {
                Owned::new(context, create, |plan| api.rocfft_plan_destroy(plan))
            })?;
            api.rocfft_plan_get_work_buffer_size(plan.get(), &mut workspace_bytes)?;
            let info = Owned::new(
                context,
                |out| api.rocfft_execution_info_create(out),
                |info| api.rocfft_execution_info_destroy(info),
            )?;
            Ok(Transform {
                api,
                info: Mutex::new(info),
                plan,
                workspace_bytes,
                in_place: call.in_place,
            })
        }
    }
}

/// Some kernels give each transform a step along a grid axis that ends at 65,536.
const MAX_BATCH: usize = 1 << 15;

/// A batch, as `count` full pieces and the rest.
struct Pieces {
    full: Option<Transform>,
    count: usize,
    rest: Option<Transform>,
    /// The bytes of a full piece's input and output.
    steps: [usize; 2],
}

impl Call for Pieces {
    fn workspace_bytes(&self) -> usize {
        self.full.iter().chain(&self.rest).map(Call::workspace_bytes).max().unwrap_or(0)
    }

    unsafe fn enqueue(&self, stream: Handle, pointers: &[Handle], workspace: Handle) -> Result<()> {
        let pieces = self.full.iter().cycle().take(self.count).chain(&self.rest);
        for (index, piece) in pieces.enumerate() {
            let pointers =
                [0, 1].map(|side| pointers[side].wrapping_byte_add(index * self.steps[side]));
            // SAFETY: the GPU is current, and the stream and the pointers are on it and fit the
            // whole batch, within which each piece lies.
            unsafe { piece.enqueue(stream, &pointers, workspace) }?;
        }
        Ok(())
    }
}

struct Transform {
    api: &'static RocfftApi,
    info: Mutex<Owned>,
    plan: Owned,
    workspace_bytes: usize,
    in_place: bool,
}

impl Call for Transform {
    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    unsafe fn enqueue(&self, stream: Handle, pointers: &[Handle], workspace: Handle) -> Result<()> {
        let api = self.api;
        let info = self.info.lock();
        let mut input = pointers[0];
        let mut output = pointers[1];
        let output = if self.in_place { ptr::null_mut() } else { &raw mut output };
        // SAFETY: the GPU is current, and the stream and the pointers are on it and fit the
        // transform. The execution info is locked.
        unsafe {
            api.rocfft_execution_info_set_stream(info.get(), stream)?;
            // Without its work buffer, rocFFT would allocate one at every call.
            if self.workspace_bytes > 0 {
                api.rocfft_execution_info_set_work_buffer(
                    info.get(),
                    workspace,
                    self.workspace_bytes,
                )?;
            }
            api.rocfft_execute(self.plan.get(), &mut input, output, info.get())
        }
    }
}
