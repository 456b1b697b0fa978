//! A tensor that a model reads or writes, in the host's memory or a device's.

use std::ffi::CStr;
use std::ptr::NonNull;
use std::slice;

use parking_lot::Mutex;
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyTuple};
use pyo3::{ffi, intern};
use stream_executor::dlpack::{self, Form};
use stream_executor::{Buffer, DType, Device, Error, Layout, Result, Stream, Tensor};

use crate::interpreter::{DropDetached, detached, exception};
use crate::queue::Queue;

/// An array on a device. Any framework takes it through DLPack, and `numpy.asarray` copies it.
#[pyclass(frozen, module = "stream_executor")]
pub struct Array {
    pub layout: Layout,
    memory: Memory,
}

enum Memory {
    /// The bytes of a dense NumPy array. Such an `Array` never reaches the user.
    Host(PyBuffer<u8>),
    Device(DropDetached<Mutex<Buffer>>),
}

/// A DLPack tensor, which any thread may own.
#[derive(Clone, Copy)]
struct Managed(NonNull<std::ffi::c_void>);

// SAFETY: DLPack ties a tensor to no thread.
unsafe impl Send for Managed {}

impl Managed {
    fn pointer(self) -> NonNull<std::ffi::c_void> {
        self.0
    }
}

const FORMS: [Form; 2] = [Form::Versioned, Form::Unversioned];

/// The name that tells a capsule's destructor that a consumer has taken its tensor.
fn used_name(form: Form) -> &'static CStr {
    if form == Form::Versioned { c"used_dltensor_versioned" } else { c"used_dltensor" }
}

unsafe extern "C" fn release_unless_used(capsule: *mut ffi::PyObject) {
    for form in FORMS {
        let name = form.capsule_name().as_ptr();
        // SAFETY: Python passes the capsule, with the GIL held. One that still has its first name owns
        // a tensor of that form.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule, name) != 0
                && let Some(managed) = NonNull::new(ffi::PyCapsule_GetPointer(capsule, name))
            {
                dlpack::release(managed, form);
            }
        }
    }
}

pub fn layout_of(dtype: &str, shape: Vec<usize>) -> Result<Layout> {
    let dtype: DType = dtype.parse().map_err(|_| Error::argument(dtype, "is no type"))?;
    let layout = Layout::dense(dtype, shape);
    layout.validate().map_err(|reason| Error::argument("the array", reason))?;
    Ok(layout)
}

impl Array {
    pub fn on_device(buffer: Buffer, layout: Layout) -> Self {
        Self { layout, memory: Memory::Device(DropDetached::new(Mutex::new(buffer))) }
    }

    /// Takes the tensor out of a DLPack capsule.
    pub fn from_capsule(device: &Device, capsule: &Bound<'_, PyCapsule>) -> PyResult<Self> {
        let py = capsule.py();
        let form =
            FORMS.into_iter().find(|form| capsule.is_valid_checked(Some(form.capsule_name())));
        let form = form
            .ok_or_else(|| PyBufferError::new_err("the capsule holds no unused DLPack tensor"))?;
        let managed = Managed(capsule.pointer_checked(Some(form.capsule_name()))?);
        // SAFETY: it is a valid capsule, and the name is a constant.
        unsafe { ffi::PyCapsule_SetName(capsule.as_ptr(), used_name(form).as_ptr()) };
        detached(py, move || {
            // SAFETY: the capsule held a tensor of this form, which is now ours. The Python half has had
            // its producer make it ready on the stream that will use it.
            match unsafe { dlpack::import(device, managed.pointer(), form) } {
                Ok((buffer, layout)) => Ok(Self::on_device(buffer, layout)),
                Err(error) => {
                    // SAFETY: a tensor that is refused is still ours.
                    unsafe { dlpack::release(managed.pointer(), form) };
                    Err(error)
                }
            }
        })
    }

    /// Its bytes, if they are on the host.
    pub fn host_bytes(&self) -> Option<&[u8]> {
        match &self.memory {
            Memory::Device(_) => None,
            Memory::Host(bytes) if bytes.len_bytes() == 0 => Some(&[]),
            Memory::Host(bytes) => {
                // SAFETY: the view is contiguous and keeps its array alive. As for any extension that
                // releases the GIL, the caller does not write an array while it is being read.
                Some(unsafe { slice::from_raw_parts(bytes.buf_ptr().cast(), bytes.len_bytes()) })
            }
        }
    }

    /// Like [`Self::host_bytes`], to be written.
    ///
    /// # Safety
    /// Nothing else uses the array while the result lives.
    #[expect(clippy::mut_from_ref, reason = "Python shares every object")]
    pub unsafe fn host_bytes_mut(&self) -> Result<Option<&mut [u8]>> {
        match &self.memory {
            Memory::Device(_) => Ok(None),
            Memory::Host(bytes) if bytes.readonly() => {
                Err(Error::argument("the array", "is read-only"))
            }
            Memory::Host(bytes) if bytes.len_bytes() == 0 => Ok(Some(&mut [])),
            // SAFETY: the view is contiguous and writable, and keeps its array alive.
            Memory::Host(bytes) => Ok(Some(unsafe {
                slice::from_raw_parts_mut(bytes.buf_ptr().cast(), bytes.len_bytes())
            })),
        }
    }

    /// Its elements in order, on the queue's device. They are copied only if they are not so already.
    pub fn to_dense(&self, queue: &Queue) -> Result<Buffer> {
        if let Some(bytes) = self.host_bytes() {
            return queue.stream.upload_bytes(self.layout.dtype, bytes);
        }
        let source = self.buffer()?.lock().slice(..)?;
        if self.layout.is_dense() || self.layout.is_empty() {
            return Ok(source);
        }
        queue.gather(&source, &self.layout)
    }

    /// A copy on the host. One from a device waits for the work on `queue`.
    pub fn to_tensor(&self, queue: &Queue) -> Result<Tensor> {
        let shape = &*self.layout.shape;
        let Some(bytes) = self.host_bytes() else {
            let dense = self.to_dense(queue)?;
            queue.stream.synchronize()?;
            return dense.to_tensor(shape);
        };
        Tensor::from_bytes(self.layout.dtype, shape, bytes.to_vec())
    }

    /// The buffer that an execution writes for it: its own, or one to copy to the host.
    pub fn target(&self, stream: &Stream) -> Result<Buffer> {
        match &self.memory {
            Memory::Device(buffer) => buffer.lock().slice_mut(..),
            Memory::Host(_) => stream.allocate(self.layout.dtype, self.layout.len()),
        }
    }

    fn buffer(&self) -> Result<&Mutex<Buffer>> {
        match &self.memory {
            Memory::Device(buffer) => Ok(buffer),
            Memory::Host(_) => Err(Error::argument("the array", "is on no device")),
        }
    }
}

#[pymethods]
impl Array {
    /// A view of `bytes` as a dense array of this type and shape.
    #[staticmethod]
    fn _on_host(
        py: Python<'_>,
        bytes: PyBuffer<u8>,
        dtype: &str,
        shape: Vec<usize>,
    ) -> PyResult<Self> {
        let layout = layout_of(dtype, shape).map_err(|error| exception(py, &error))?;
        if !bytes.is_c_contiguous() || bytes.len_bytes() != layout.byte_range().end {
            return Err(PyBufferError::new_err(format!("the bytes do not make a dense {layout}")));
        }
        Ok(Self { layout, memory: Memory::Host(bytes) })
    }

    fn _copy_into(&self, py: Python<'_>, host: &Self) -> PyResult<()> {
        detached(py, || {
            // SAFETY: the Python half has just made that array.
            let bytes = unsafe { host.host_bytes_mut() }?;
            let bytes = bytes.ok_or_else(|| Error::argument("the target", "is not on the host"))?;
            self.buffer()?.lock().read_bytes(bytes)
        })
    }

    /// The length of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.layout.shape)
    }

    /// The type of its elements, such as `f32`.
    #[getter]
    fn dtype(&self) -> &'static str {
        self.layout.dtype.name()
    }

    fn __repr__(&self) -> String {
        format!("Array({}{:?})", self.layout.dtype, self.layout.shape)
    }

    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        this: &Bound<'py, Self>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = this.py();
        py.import("stream_executor._arrays")?
            .call_method1(intern!(py, "download"), (this, dtype, copy))
    }

    fn __dlpack_device__(&self, py: Python<'_>) -> PyResult<(i32, i32)> {
        detached(py, || dlpack::place_of(self.buffer()?.lock().device()))
    }

    /// It waits for the work that writes it, and so is ready on any `stream`.
    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        drop(stream);
        let place = self.__dlpack_device__(py)?;
        if copy == Some(true) || dl_device.is_some_and(|wanted| wanted != place) {
            return Err(PyBufferError::new_err(
                "it is only lent where it is; `numpy.asarray` copies it",
            ));
        }
        let is_versioned = max_version.is_some_and(|(major, _)| major >= 1);
        let form = if is_versioned { Form::Versioned } else { Form::Unversioned };
        let managed = detached(py, || {
            dlpack::export(&self.buffer()?.lock(), &self.layout, form, None).map(Managed)
        })?;
        // SAFETY: the capsule owns the tensor, until a consumer renames it.
        unsafe {
            PyCapsule::new_with_pointer_and_destructor(
                py,
                managed.pointer(),
                form.capsule_name(),
                Some(release_unless_used),
            )
        }
    }
}
