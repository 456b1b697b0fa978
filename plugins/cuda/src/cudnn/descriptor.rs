//! cuDNN's backend descriptors: objects that are given attributes, and then finalized.

use std::ffi::{c_int, c_void};

use stream_executor_gpu::Owned;
use stream_executor_gpu::ffi::Handle;
use stream_executor_sdk::Result;

use super::Cudnn;
use super::api::*;

/// The value of an attribute.
#[derive(Clone, Copy)]
pub(super) enum Value<'a> {
    /// The type of an enum, and one of its values.
    Enum(c_int, c_int),
    Flag(bool),
    Integers(&'a [i64]),
    Text(&'a [u8]),
    Single(f32),
    Double(f64),
    Handle(Handle),
    Pointers(&'a [Handle]),
    Descriptor(&'a Owned),
    Descriptors(&'a [Handle]),
}

impl Cudnn {
    /// A descriptor for cuDNN to fill.
    pub(super) fn blank(&self, kind: c_int) -> Result<Owned> {
        let api = self.api;
        // SAFETY: the first call only writes the handle, and `Owned` makes the second once, with
        // the GPU current.
        unsafe {
            Owned::new(
                self.context,
                |out| api.cudnnBackendCreateDescriptor(kind, out),
                |it| api.cudnnBackendDestroyDescriptor(it),
            )
        }
    }

    /// A finalized descriptor.
    pub(super) fn describe(&self, kind: c_int, attributes: &[(c_int, Value<'_>)]) -> Result<Owned> {
        let descriptor = self.blank(kind)?;
        // SAFETY: the descriptor was just created, so it is not finalized.
        unsafe { fill(self.api, descriptor.get(), attributes) }.map(|()| descriptor)
    }

    /// Reads an attribute into `values`, and gives how many cuDNN has.
    ///
    /// # Safety
    /// `T` is the C type of `kind`.
    pub(super) unsafe fn read<T>(
        &self,
        of: &Owned,
        attribute: c_int,
        kind: c_int,
        values: &mut [T],
    ) -> Result<usize> {
        let room = values.len() as i64;
        let mut count = 0;
        let to = if values.is_empty() { std::ptr::null_mut() } else { values.as_mut_ptr().cast() };
        // SAFETY: `T` is the attribute's C type, and cuDNN writes no more than `room` values.
        unsafe {
            self.api.cudnnBackendGetAttribute(of.get(), attribute, kind, room, &mut count, to)
        }?;
        Ok(count as usize)
    }
}

/// Sets the attributes, and finalizes.
///
/// # Safety
/// `descriptor` is one that has not been finalized.
pub(super) unsafe fn fill(
    api: &CudnnApi,
    descriptor: Handle,
    attributes: &[(c_int, Value<'_>)],
) -> Result<()> {
    fn list<T>(kind: c_int, values: &[T]) -> (c_int, usize, *const c_void) {
        (kind, values.len(), values.as_ptr().cast())
    }
    fn one<T>(kind: c_int, value: &T) -> (c_int, usize, *const c_void) {
        list(kind, std::slice::from_ref(value))
    }
    for (attribute, value) in attributes {
        let handle;
        let (kind, count, values) = match value {
            Value::Enum(kind, value) => one(*kind, value),
            Value::Flag(value) => one(CUDNN_TYPE_BOOLEAN, value),
            Value::Integers(values) => list(CUDNN_TYPE_INT64, values),
            Value::Text(bytes) => list(CUDNN_TYPE_CHAR, bytes),
            Value::Single(value) => one(CUDNN_TYPE_FLOAT, value),
            Value::Double(value) => one(CUDNN_TYPE_DOUBLE, value),
            Value::Handle(value) => one(CUDNN_TYPE_HANDLE, value),
            Value::Pointers(values) => list(CUDNN_TYPE_VOID_PTR, values),
            Value::Descriptors(values) => list(CUDNN_TYPE_BACKEND_DESCRIPTOR, values),
            Value::Descriptor(value) => {
                handle = value.get();
                one(CUDNN_TYPE_BACKEND_DESCRIPTOR, &handle)
            }
        };
        // SAFETY: the descriptor is not finalized yet, and the values are of the type that is named
        // with them.
        unsafe {
            api.cudnnBackendSetAttribute(descriptor, *attribute, kind, count as i64, values)
        }?;
    }
    // SAFETY: the descriptor is live, and has not been finalized.
    unsafe { api.cudnnBackendFinalize(descriptor) }
}
