//! An execution provider for ONNX Runtime 1.24 or later, as a plugin library.
//!
//! ONNX Runtime loads the shared library that this crate builds, and calls [`CreateEpFactories`].
//! The provider claims the nodes that `stream-executor-onnx` can import, and runs each partition of
//! them as one session of that crate. ONNX Runtime runs the rest.

mod api;
mod compute;
mod factory;
mod graph;
mod log;
mod machine;
mod memory;
mod options;
mod partition;
mod provider;
mod value;

use std::ffi::{c_char, c_void};
use std::ptr;

use api::ApiBase;
use factory::Factory;
#[doc(hidden)]
pub use log::{LogSink, dispatch_to};

/// The library's entry point, which makes its one factory.
///
/// # Safety
/// The arguments are those of `CreateEpApiFactoriesFn` in `onnxruntime_ep_c_api.h`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn CreateEpFactories(
    _registered_name: *const c_char,
    api_base: *mut c_void,
    logger: *mut c_void,
    factories: *mut *mut c_void,
    room: usize,
    count: *mut usize,
) -> *mut c_void {
    // SAFETY: ONNX Runtime passes its own table, and outlives every call that it makes.
    if let Err(refusal) = api::connect(unsafe { ApiBase::new(api_base) }) {
        return refusal;
    }
    api::to_status(|| {
        // SAFETY: the default logger outlives the factory. `factories` has `room` places.
        unsafe {
            *count = room.min(1);
            if room > 0 {
                *factories = api::into_handle(Factory::new(logger)?);
            }
        }
        Ok(())
    })
}

/// Releases the factory that [`CreateEpFactories`] has made.
///
/// # Safety
/// `factory` is that one, and is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ReleaseEpFactory(factory: *mut c_void) -> *mut c_void {
    // SAFETY: the handle is that of a `Factory`.
    unsafe { api::release::<Factory>(factory) };
    ptr::null_mut()
}
