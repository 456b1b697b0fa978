//! ONNX Runtime's C API, and how errors cross it in both directions.

mod declare;
mod tables;
#[cfg(test)]
mod tests;

use std::mem::MaybeUninit;
use std::panic::{self, AssertUnwindSafe};
use std::sync::OnceLock;
use std::{ptr, slice};

use stream_executor::{Error, Result};
use stream_executor_sdk as sdk;
use stream_executor_sdk::ffi::{c_string, string};
pub(crate) use tables::*;

/// The ONNX Runtime that has loaded us.
struct Host {
    api: Api,
    /// As the 24 of 1.24.2. `None` for a version of any other form.
    minor_version: Option<u32>,
}

static HOST: OnceLock<Host> = OnceLock::new();

/// Notes the functions of the ONNX Runtime that has loaded us, or gives the status that refuses it.
pub(crate) fn connect(base: ApiBase) -> Result<(), Status> {
    // SAFETY: the version is a constant string.
    let version = unsafe { string(base.GetVersionString()) };
    let Some(api) = base.api(VERSION) else {
        let reason = format!(
            "it needs ONNX Runtime 1.{VERSION} or later, and this is {version}; upgrade that"
        );
        // Every version has the first one's table, with the function that makes a status.
        let oldest = base.api(1).expect("ONNX Runtime has its first API");
        return Err(status_of(oldest, &Error::unsupported("the provider", reason)));
    };
    let minor_version =
        version.strip_prefix("1.").and_then(|rest| rest.split('.').next()?.parse().ok());
    if HOST.get_or_init(|| Host { api, minor_version }).api != api {
        let reason = "another ONNX Runtime in this process has loaded it; give each its own copy";
        return Err(status_of(api, &Error::unsupported("the provider's library", reason)));
    }
    Ok(())
}

fn host() -> &'static Host {
    HOST.get().expect("ONNX Runtime calls nothing before `CreateEpFactories`")
}

pub(crate) fn api() -> Api {
    host().api
}

/// Whether a partition's inputs include the values that its subgraphs read from outside.
pub(crate) fn passes_captured_values() -> bool {
    host().minor_version.is_none_or(|minor| minor >= 27)
}

fn status_of(api: Api, error: &Error) -> Status {
    // `ORT_EP_FAIL` would have ONNX Runtime's Python package run the model on its CPU instead.
    let code = match error.code() {
        "invalid-argument" | "invalid-data" => ORT_INVALID_ARGUMENT,
        "unsupported" => ORT_NOT_IMPLEMENTED,
        _ => ORT_FAIL,
    };
    let message = c_string(&format!("stream-executor [{}]: {error}", error.code()));
    // SAFETY: the message outlives the call, which copies it.
    unsafe { api.CreateStatus(code, message.as_ptr()) }
}

/// Runs the body of a callback, and turns a panic into an error.
pub(crate) fn catch<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    sdk::Error::catch(|| Ok(body())).unwrap_or_else(|failure| {
        let message = match failure {
            sdk::Error::Panicked(message) => message,
            other => other.to_string(),
        };
        Err(Error::host(format!("the provider panicked ({message}); this is a bug, so report it")))
    })
}

/// Runs the body of a callback that returns a status.
pub(crate) fn to_status(body: impl FnOnce() -> Result<()>) -> Status {
    catch(body).map_or_else(|error| status_of(api(), &error), |()| ptr::null_mut())
}

/// # Safety
/// `status` is null, or one that the caller owns.
pub(crate) unsafe fn check(status: Status) -> Result<()> {
    if status.is_null() {
        return Ok(());
    }
    // SAFETY: the status is ours, and its message is copied before it is released.
    let message = unsafe {
        let message = string(api().GetErrorMessage(status));
        api().ReleaseStatus(status);
        message
    };
    Err(Error::host(format!("ONNX Runtime says: {message}")))
}

/// The result of a call that writes it through a pointer.
///
/// # Safety
/// `call` returns a status that it owns. `T` may be all zeros.
pub(crate) unsafe fn get<T>(call: impl FnOnce(*mut T) -> Status) -> Result<T> {
    let mut result = MaybeUninit::zeroed();
    // SAFETY: the status is the call's own. The result is zeros, or what the call has written.
    unsafe { check(call(result.as_mut_ptr())).map(|()| result.assume_init()) }
}

/// The `count` items at `start`, which may be null if there are none.
///
/// # Safety
/// They are valid, and do not change, for `'a`.
pub(crate) unsafe fn items<'a, T>(start: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller vouches for the items, and an empty list needs no pointer.
    if count == 0 { &[] } else { unsafe { slice::from_raw_parts(start, count) } }
}

/// Copies the entries of an `OrtKeyValuePairs`.
///
/// # Safety
/// `pairs` is one.
pub(crate) unsafe fn entries_of(pairs: Handle) -> Vec<(String, String)> {
    let mut keys = ptr::null();
    let mut values = ptr::null();
    let mut count = 0;
    // SAFETY: the call gives `count` keys and values, which last as long as `pairs`.
    unsafe {
        api().GetKeyValuePairs(pairs, &mut keys, &mut values, &mut count);
        let entries = items(keys, count).iter().zip(items(values, count));
        entries.map(|(&key, &value)| (string(key), string(value))).collect()
    }
}

/// Hands an object to ONNX Runtime. Its table has to be its first field.
pub(crate) fn into_handle<T>(object: T) -> Handle {
    Box::into_raw(Box::new(object)).cast()
}

/// Drops an object that ONNX Runtime hands back.
///
/// # Safety
/// `handle` is null, or comes from [`into_handle`] for a `T` and is not used again.
pub(crate) unsafe fn release<T>(handle: Handle) {
    if !handle.is_null() {
        // SAFETY: the handle is a box of `T`.
        let object = unsafe { Box::from_raw(handle.cast::<T>()) };
        // Nobody could be told of a panic here, apart from the message that it has printed.
        _ = panic::catch_unwind(AssertUnwindSafe(|| drop(object)));
    }
}
