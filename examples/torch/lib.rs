//! A library that gives PyTorch an op: `gelu(a @ b)` on its own tensors and stream, with no copy.
//! `gelu_matmul.py` calls it through `ctypes`.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::{self, NonNull};

use anyhow::{Context, Result};
use stream_executor::dlpack::{self, Form};
use stream_executor::{Buffer, Descriptor, Layout, Plan, Registry, Stream};

/// A plan for two tensors, which it keeps.
pub struct Op {
    plan: Plan,
    stream: Stream,
    factors: [Buffer; 2],
    product: Layout,
}

/// Gets the message of a failure, which lives for the call.
type OnError = extern "C" fn(*const c_char);

fn or_null<T>(on_error: OnError, body: impl FnOnce() -> Result<*mut T>) -> *mut T {
    body().unwrap_or_else(|error| {
        on_error(CString::new(format!("{error:#}")).unwrap_or_default().as_ptr());
        ptr::null_mut()
    })
}

/// Plans the op for two matrices, and takes them over.
///
/// # Safety
/// `device` is a C string, `stream` a stream of that GPU which outlives the op, and `a` and `b` are
/// unversioned DLPack tensors that are only written on that stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn op_new(
    device: *const c_char,
    stream: *mut c_void,
    a: NonNull<c_void>,
    b: NonNull<c_void>,
    on_error: OnError,
) -> *mut Op {
    or_null(on_error, || {
        // SAFETY: `device` ends in a NUL, `stream` outlives the op, and `a` and `b` are unversioned
        // DLPack tensors that only that stream writes.
        let (stream, (a, a_view), (b, b_view)) = unsafe {
            let device = Registry::discover()?.open(CStr::from_ptr(device).to_str()?)?;
            let import = |tensor| dlpack::import(&device, tensor, Form::Unversioned);
            (device.adopt_stream(stream, ())?, import(a)?, import(b)?)
        };
        let ends = a_view.shape.first().zip(b_view.shape.last());
        let (&rows, &columns) = ends.context("a factor is a scalar; give two matrices")?;
        let product = Layout::dense(a_view.dtype, [rows, columns]);
        // A slice of a tensor can start anywhere.
        let alignment = 1 << (a.as_ptr().addr() | b.as_ptr().addr()).trailing_zeros();
        let gemm =
            Descriptor::new("gemm").read("a", a_view).read("b", b_view).aligned_to(alignment);
        let gemm = gemm.write("out", product.clone()).set("activation", "gelu");
        let plan = stream.device().blas()?.plan(&gemm)?;
        Ok(Box::into_raw(Box::new(Op { plan, stream, factors: [a, b], product })))
    })
}

/// Enqueues the op, and gives its result as an unversioned DLPack tensor.
#[unsafe(no_mangle)]
pub extern "C" fn op_call(op: &Op, on_error: OnError) -> *mut c_void {
    or_null(on_error, || {
        let Op { plan, stream, factors: [a, b], product } = op;
        let mut out = stream.zeros(product.dtype, product.len())?;
        stream.launch(plan, &[("a", a), ("b", b)], &mut [("out", &mut out)])?;
        Ok(dlpack::export(&out, product, Form::Unversioned, Some(stream))?.as_ptr())
    })
}

/// Drops the op, which gives its matrices back.
#[unsafe(no_mangle)]
pub extern "C" fn op_free(_: Option<Box<Op>>) {}
