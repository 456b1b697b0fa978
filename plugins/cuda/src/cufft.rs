//! Fourier transforms through cuFFT.

use std::ffi::{c_int, c_longlong};
use std::ptr;

use parking_lot::Mutex;
use stream_executor_gpu::ffi::{Handle, Meaning, Statuses};
use stream_executor_gpu::{
    Call, Context, Fft, FftCall, Owned, load_once, vendor_api, vendor_constants,
};
use stream_executor_sdk::ops::FftMode;
use stream_executor_sdk::{DType, Error, Result};

use crate::install;

vendor_api! {
    pub(crate) struct CufftApi {
        fn cufftCreate(plan: *mut c_int);
        fn cufftDestroy(plan: c_int);
        fn cufftSetAutoAllocation(plan: c_int, allocates: c_int);
        fn cufftMakePlanMany64(
            plan: c_int, rank: c_int, lengths: *mut c_longlong,
            input_embedding: *mut c_longlong, input_stride: c_longlong, input_distance: c_longlong,
            output_embedding: *mut c_longlong, output_stride: c_longlong, output_distance: c_longlong,
            transform: c_int, batch: c_longlong, workspace_bytes: *mut usize,
        );
        fn cufftSetStream(plan: c_int, stream: Handle);
        fn cufftSetWorkArea(plan: c_int, workspace: Handle);
        fn cufftXtExec(plan: c_int, input: Handle, output: Handle, direction: c_int);
    }
}

vendor_constants! {
    c_int {
        CUFFT_ALLOC_FAILED = 2, CUFFT_INTERNAL_ERROR = 5, CUFFT_EXEC_FAILED = 6, CUFFT_SETUP_FAILED = 7,
        CUFFT_INVALID_SIZE = 8, CUFFT_NOT_SUPPORTED = 16,
        CUFFT_FORWARD = -1, CUFFT_INVERSE = 1,
        CUFFT_C2C = 0x29, CUFFT_R2C = 0x2a, CUFFT_C2R = 0x2c, CUFFT_Z2Z = 0x69, CUFFT_D2Z = 0x6a, CUFFT_Z2D = 0x6c,
    }
}

pub(crate) fn api() -> Result<&'static CufftApi> {
    load_once!(CufftApi, {
        let library = install::CUFFT.open()?;
        // SAFETY: the header test holds these declarations against NVIDIA's.
        unsafe { CufftApi::load(&library, &[], Statuses { library: "cuFFT", explain }) }
    })
}

/// cuFFT has no function that names a status.
fn explain(status: c_int) -> (Meaning, String) {
    let text = match status {
        CUFFT_ALLOC_FAILED => "an allocation failed",
        CUFFT_INTERNAL_ERROR => "an internal error, or a failure of the driver",
        CUFFT_EXEC_FAILED => "a kernel failed to launch",
        CUFFT_SETUP_FAILED => "the library failed to start",
        CUFFT_INVALID_SIZE | CUFFT_NOT_SUPPORTED => "it has no transform of this size",
        _ => "see cufftResult in cufft.h",
    };
    (
        Meaning::of(status, &[CUFFT_INVALID_SIZE, CUFFT_NOT_SUPPORTED], &[CUFFT_ALLOC_FAILED]),
        text.to_owned(),
    )
}

struct Cufft {
    api: &'static CufftApi,
    context: Context,
}

pub(crate) fn open(context: Context) -> Result<Box<dyn Fft>> {
    Ok(Box::new(Cufft { api: api()?, context }))
}

/// The number of a cuFFT plan, which an [`Owned`] keeps as if it were a pointer.
fn number(plan: Handle) -> c_int {
    plan.addr() as c_int
}

impl Fft for Cufft {
    fn name(&self) -> &'static str {
        "cufft"
    }

    fn preserves_input(&self, mode: FftMode) -> bool {
        mode != FftMode::Irfft
    }

    fn fft(&self, call: &FftCall) -> Result<Box<dyn Call>> {
        let Self { api, context } = *self;
        let [single, double] = match call.mode {
            FftMode::Fft | FftMode::Ifft => [CUFFT_C2C, CUFFT_Z2Z],
            FftMode::Rfft => [CUFFT_R2C, CUFFT_D2Z],
            FftMode::Irfft => [CUFFT_C2R, CUFFT_Z2D],
        };
        let transform = match call.real {
            DType::F32 => single,
            DType::F64 => double,
            other => return Err(Error::Unsupported(format!("cuFFT has no {other} transform"))),
        };
        let mut lengths: Vec<_> = call.lengths.iter().map(|&length| length as c_longlong).collect();
        let rank = lengths.len() as c_int;
        let batch = call.batch as c_longlong;
        let dense = ptr::null_mut();
        let mut workspace_bytes = 0;
        // SAFETY: only its owner destroys the plan, and there are `rank` lengths. With no
        // embedding, the data is dense.
        let plan = unsafe {
            let create = |out: *mut Handle| {
                let mut plan = 0;
                api.cufftCreate(&mut plan)
                    .map(|()| out.write(ptr::without_provenance_mut(plan as usize)))
            };
            let plan = Owned::new(context, create, |plan| api.cufftDestroy(number(plan)))?;
            api.cufftSetAutoAllocation(number(plan.get()), 0)?;
            api.cufftMakePlanMany64(
                number(plan.get()),
                rank,
                lengths.as_mut_ptr(),
                dense,
                1,
                0,
                dense,
                1,
                0,
                transform,
                batch,
                &mut workspace_bytes,
            )?;
            plan
        };
        let direction = if call.mode.is_inverse() { CUFFT_INVERSE } else { CUFFT_FORWARD };
        Ok(Box::new(Transform { api, plan: Mutex::new(plan), direction, workspace_bytes }))
    }
}

struct Transform {
    api: &'static CufftApi,
    plan: Mutex<Owned>,
    direction: c_int,
    workspace_bytes: usize,
}

impl Call for Transform {
    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    unsafe fn enqueue(&self, stream: Handle, pointers: &[Handle], workspace: Handle) -> Result<()> {
        let guard = self.plan.lock();
        let plan = number(guard.get());
        // SAFETY: the GPU is current, and the stream and the pointers are on it and fit the
        // transform. The plan is locked.
        unsafe {
            self.api.cufftSetStream(plan, stream)?;
            if self.workspace_bytes > 0 {
                self.api.cufftSetWorkArea(plan, workspace)?;
            }
            self.api.cufftXtExec(plan, pointers[0], pointers[1], self.direction)
        }
    }
}
