//! A tensor that ONNX Runtime owns.

use std::borrow::Cow;
use std::marker::PhantomData;
use std::slice;

use stream_executor::{Buffer, DType, Device, Error, Result, Tensor};
use stream_executor_onnx::messages::element_type;

use crate::api::{self, Handle, api};
use crate::machine::{Machine, Place};

/// An `OrtValue` that holds a tensor.
pub(crate) struct Value<'a> {
    /// The number of its type in `TensorProto.DataType`.
    pub element: i32,
    pub shape: Vec<usize>,
    place: Place,
    data: Handle,
    bytes: usize,
    lifetime: PhantomData<&'a ()>,
}

impl Value<'_> {
    /// # Safety
    /// `value` is a tensor that lives as long as the result. Nothing else writes it meanwhile.
    pub unsafe fn new(value: Handle) -> Result<Self> {
        let mut element = 0;
        let mut sizes = std::ptr::null();
        let mut rank = 0;
        // SAFETY: the value is a tensor, whose sizes last as long as it does.
        unsafe {
            api::check(api().GetTensorElementTypeAndShapeDataReference(
                value,
                &mut element,
                &mut sizes,
                &mut rank,
            ))?;
            let memory = api().for_providers().Value_GetMemoryDevice(value);
            let place = Machine::get()?.place_of(memory).ok_or_else(|| {
                Error::argument(
                    "a tensor",
                    "is on a device that we cannot reach; move it to the host",
                )
            })?;
            Ok(Self {
                element,
                shape: api::items(sizes, rank).iter().map(|&size| size as usize).collect(),
                place,
                data: api::get(|out| api().GetTensorMutableData(value, out))?,
                // Strings have no size.
                bytes: api::get(|out| api().GetTensorSizeInBytes(value, out)).unwrap_or(0),
                lifetime: PhantomData,
            })
        }
    }

    /// `None` for a type that no buffer has.
    pub fn dtype(&self) -> Option<DType> {
        element_type(self.element)
    }

    /// Its memory as elements of `dtype`, if that is on a GPU.
    ///
    /// # Safety
    /// All work that uses the buffer ends while `self` lives.
    unsafe fn adopt(&self, dtype: DType) -> Result<Option<Buffer>> {
        let Place::Gpu(gpu) = self.place else { return Ok(None) };
        // SAFETY: the memory is that GPU's, and ONNX Runtime has no work queued on it.
        unsafe { gpu.device()?.adopt_buffer(self.data, dtype, self.bytes / dtype.size(), ()) }
            .map(Some)
    }

    /// Its memory as a buffer of `device`, if it is there.
    ///
    /// # Safety
    /// All work that uses the buffer ends while `self` lives.
    pub unsafe fn adopt_on(&self, device: &Device, dtype: DType) -> Result<Option<Buffer>> {
        match self.place {
            // SAFETY: the caller waits for the work.
            Place::Gpu(gpu) if gpu.name == device.name() => unsafe { self.adopt(dtype) },
            Place::Gpu(_) | Place::Host => Ok(None),
        }
    }

    /// Its bytes, which are copied to the host if they are not there.
    pub fn bytes(&self) -> Result<Cow<'_, [u8]>> {
        // SAFETY: `to_vec` waits for its copy.
        match unsafe { self.adopt(DType::U8) }? {
            Some(buffer) => Ok(Cow::Owned(buffer.to_vec()?)),
            // SAFETY: the host has this many bytes there.
            None => Ok(Cow::Borrowed(unsafe { api::items(self.data.cast(), self.bytes) })),
        }
    }

    pub fn to_tensor(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        Tensor::from_bytes(dtype, shape, self.bytes()?.into_owned())
    }

    pub fn is_on_host(&self) -> bool {
        matches!(self.place, Place::Host)
    }

    /// Its bytes, if they are on the host.
    pub fn host_bytes_mut(&mut self) -> Option<&mut [u8]> {
        match self.place {
            Place::Gpu(_) => None,
            Place::Host if self.bytes == 0 => Some(&mut []),
            // SAFETY: the host has this many bytes there, which only we use now.
            Place::Host => Some(unsafe { slice::from_raw_parts_mut(self.data.cast(), self.bytes) }),
        }
    }

    /// Copies `source`, which is on any device, into it, and waits for that.
    pub fn fill_from(&mut self, source: &Buffer) -> Result<()> {
        if let Some(bytes) = self.host_bytes_mut() {
            return source.read_bytes(bytes);
        }
        // SAFETY: `write_bytes` waits for its copy.
        if let Some(mut own) = unsafe { self.adopt(DType::U8) }? {
            own.write_bytes(&source.to_tensor([source.len()])?.bytes()?)?;
        }
        Ok(())
    }

    /// Copies a tensor of the same size into it, and waits for that. One of the two is on a GPU.
    pub fn copy_from(&mut self, source: &Self) -> Result<()> {
        // SAFETY: each way of copying below waits for its end.
        let (own, theirs) = unsafe { (self.adopt(DType::U8)?, source.adopt(DType::U8)?) };
        match (self.place, own, theirs) {
            (_, Some(own), Some(theirs))
                if own.device() == theirs.device() && self.data == source.data =>
            {
                Ok(())
            }
            (Place::Gpu(gpu), Some(mut own), Some(theirs))
                if own.device().platform() == theirs.device().platform() =>
            {
                let stream = gpu.stream()?;
                stream.copy(&mut own, &theirs)?;
                stream.synchronize()
            }
            (_, _, Some(theirs)) => self.fill_from(&theirs),
            (_, Some(mut own), None) => own.write_bytes(&source.bytes()?),
            (_, None, None) => Err(Error::argument("a copy", "has neither of its ends on a GPU")),
        }
    }
}
