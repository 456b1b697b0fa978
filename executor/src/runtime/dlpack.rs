//! Shares tensors with other frameworks through [DLPack](https://dmlc.github.io/dlpack), with no copy.
//!
//! DLPack has no streams of its own. The producer makes its data ready on the consumer's stream, so
//! use an imported buffer first on the stream that the producer was told, or on its own.

use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};

use crate::runtime::order::refuse_misuse;
use crate::{Buffer, DType, Device, DeviceInfo, Error, Layout, Result, Stream};

/// Which of DLPack's two structs a pointer is to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Form {
    /// `DLManagedTensorVersioned`, in a Python capsule named `dltensor_versioned`.
    Versioned,
    /// `DLManagedTensor`, in a capsule named `dltensor`.
    Unversioned,
}

impl Form {
    /// The name of a Python capsule that holds one. A consumer puts `used_` before it.
    pub fn capsule_name(self) -> &'static CStr {
        match self {
            Self::Versioned => c"dltensor_versioned",
            Self::Unversioned => c"dltensor",
        }
    }
}

type Deleter = Option<unsafe extern "C" fn(*mut c_void)>;

#[repr(C)]
#[derive(Clone, Copy)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    rank: i32,
    data_type: DataType,
    shape: *mut i64,
    strides: *mut i64,
    byte_offset: u64,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Deleter,
    flags: u64,
    tensor: Tensor,
}

#[repr(C)]
struct Unversioned {
    tensor: Tensor,
    context: *mut c_void,
    deleter: Deleter,
}

const VERSION: [u32; 2] = [1, 0];
const READ_ONLY: u64 = 1;
/// The host's memory is one device to DLPack, whichever of the CPU's a buffer is on.
const HOST: i32 = 1;
const CUDA: i32 = 2;
const CUDA_PINNED: i32 = 3;
const ROCM_PINNED: i32 = 11;
const CUDA_MANAGED: i32 = 13;

const INT: u8 = 0;
const UINT: u8 = 1;
const FLOAT: u8 = 2;
const BFLOAT: u8 = 4;
const COMPLEX: u8 = 5;
const BOOL: u8 = 6;

/// `DLDataType`.
#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
struct DataType {
    code: u8,
    bits: u8,
    lanes: u16,
}

impl DataType {
    /// `None` for a type that DLPack is not known to have.
    fn of(dtype: DType) -> Option<Self> {
        let code = match dtype {
            DType::I8 | DType::I16 | DType::I32 | DType::I64 => INT,
            DType::U8 | DType::U16 | DType::U32 | DType::U64 => UINT,
            DType::Bool => BOOL,
            DType::F16 | DType::F32 | DType::F64 => FLOAT,
            DType::Bf16 => BFLOAT,
            DType::C64 | DType::C128 => COMPLEX,
            _ => return None,
        };
        Some(Self { code, bits: u8::try_from(8 * dtype.size()).ok()?, lanes: 1 })
    }
}

fn refused(reason: impl Into<String>) -> Error {
    Error::argument("the DLPack tensor", reason)
}

/// Whether a device's memory is the host's own.
pub(crate) fn has_host_memory(info: &DeviceInfo) -> bool {
    info.dlpack_type == HOST
}

/// DLPack's type and number of a device, as `__dlpack_device__` gives them.
pub fn place_of(device: &Device) -> Result<(i32, i32)> {
    match device.info().dlpack_type {
        0 => Err(Error::Unsupported {
            subject: device.name().to_owned(),
            reason: "DLPack has no type for this device; copy through the host".to_owned(),
        }),
        HOST => Ok((HOST, 0)),
        other => Ok((other, device.ordinal() as i32)),
    }
}

/// Refuses a tensor whose memory is not `device`'s. Pinned memory is the host's, and managed memory
/// is that of every CUDA device.
fn check_place(tensor: &Tensor, device: &Device) -> Result<()> {
    let theirs = (tensor.device_type, tensor.device_id);
    let ours = place_of(device)?;
    let (our_type, _) = ours;
    let is_reachable = match tensor.device_type {
        CUDA_PINNED | ROCM_PINNED => our_type == HOST,
        CUDA_MANAGED => our_type == CUDA,
        _ => theirs == ours,
    };
    if is_reachable {
        return Ok(());
    }
    let name = device.name();
    Err(refused(match tensor.device_type {
        CUDA_PINNED | ROCM_PINNED => {
            format!("is in the host's pinned memory; import it on the CPU, or move it to {name}")
        }
        _ => format!("is on the device {theirs:?}, but {name} is {ours:?}; move it there"),
    }))
}

/// Gives a tensor back to its producer when dropped.
struct Borrowed {
    managed: NonNull<c_void>,
    deleter: Deleter,
}

// SAFETY: DLPack lets any thread call a deleter, and nothing else is done with the pointer.
unsafe impl Send for Borrowed {}
// SAFETY: nothing is done with the pointer through a shared reference.
unsafe impl Sync for Borrowed {}

impl Drop for Borrowed {
    fn drop(&mut self) {
        if let Some(deleter) = self.deleter {
            // SAFETY: this owns the tensor, and this is its one deletion.
            unsafe { deleter(self.managed.as_ptr()) }
        }
    }
}

/// # Safety
/// The tensor's shape, and any strides, have as many entries as it says.
unsafe fn layout_of(tensor: &Tensor) -> Result<Layout> {
    let dtype = DType::ALL.iter().find(|&&dtype| DataType::of(dtype) == Some(tensor.data_type));
    let dtype = *dtype.ok_or_else(|| {
        let DataType { code, bits, .. } = tensor.data_type;
        refused(format!("has the type code {code} of {bits} bits, which no buffer has"))
    })?;
    let rank = usize::try_from(tensor.rank).ok().filter(|&rank| rank <= Layout::MAX_RANK);
    let rank = rank.ok_or_else(|| refused(format!("has more than {} axes", Layout::MAX_RANK)))?;
    let read = |list: *mut i64| -> Result<Vec<usize>> {
        // SAFETY: each list has an entry for each of the tensor's axes.
        let entries = (0..rank).map(|axis| usize::try_from(unsafe { list.add(axis).read() }));
        entries
            .collect::<Result<_, _>>()
            .map_err(|_| refused("has a negative stride or length; make it contiguous"))
    };
    let mut layout = Layout::dense(dtype, read(tensor.shape)?);
    if !tensor.strides.is_null() {
        layout.strides = read(tensor.strides)?;
    }
    layout.validate().map_err(refused).map(|()| layout)
}

/// Takes a tensor over. The buffer reaches from its first element to its last, and the layout is its
/// view of that. Its deleter is called once the buffer is dropped and no queued work uses it. After
/// an error it is still the caller's.
///
/// # Safety
/// `managed` is a valid tensor of that `form`, which the caller owns. Its memory is as
/// [`Device::adopt_buffer`] needs it, the gaps between its elements included if those are touched.
pub unsafe fn import(
    device: &Device,
    managed: NonNull<c_void>,
    form: Form,
) -> Result<(Buffer, Layout)> {
    let managed_tensor = match form {
        Form::Unversioned => {
            // SAFETY: `managed` points to the struct that `form` names.
            let Unversioned { tensor, context, deleter } = unsafe { managed.cast().read() };
            Versioned { version: VERSION, context, deleter, flags: 0, tensor }
        }
        Form::Versioned => {
            // SAFETY: the struct of every version starts with its major number.
            let major = unsafe { managed.cast::<u32>().read() };
            if major != VERSION[0] {
                return Err(refused(format!("is of version {major}; ask for version 1")));
            }
            // SAFETY: `managed` points to the struct of the version that is declared here.
            unsafe { managed.cast().read() }
        }
    };
    let Versioned { tensor, deleter, flags, .. } = managed_tensor;
    check_place(&tensor, device)?;
    // SAFETY: a valid tensor has a length, and any stride, for each of its axes.
    let layout = unsafe { layout_of(&tensor) }?;
    let start = tensor.data.wrapping_byte_add(tensor.byte_offset as usize);
    let owner = || Borrowed { managed, deleter };
    let buffer =
        Buffer::foreign(device, start, layout.dtype, layout.span(), flags & READ_ONLY != 0, owner)?;
    Ok((buffer, layout))
}

/// Gives a tensor back to its producer: one that nobody took, or that [`import`] refused.
///
/// # Safety
/// `managed` is a valid tensor of that `form`, which the caller owns and does not use again.
pub unsafe fn release(managed: NonNull<c_void>, form: Form) {
    // SAFETY: `managed` points to the struct that `form` names, and every version of that keeps
    // its deleter in the same place.
    let deleter = unsafe {
        match form {
            Form::Versioned => (*managed.cast::<Versioned>().as_ptr()).deleter,
            Form::Unversioned => (*managed.cast::<Unversioned>().as_ptr()).deleter,
        }
    };
    drop(Borrowed { managed, deleter });
}

/// An exported tensor with what it points to. `managed` comes first, so that a pointer to that is
/// one to the whole.
#[repr(C)]
struct Lent<M> {
    managed: M,
    _axes: Vec<i64>,
    _buffer: Buffer,
}

unsafe extern "C" fn delete<M>(managed: *mut c_void) {
    // SAFETY: `lend` boxed it, and the consumer deletes it once.
    drop(unsafe { Box::from_raw(managed.cast::<Lent<M>>()) });
}

fn lend<M>(managed: M, _axes: Vec<i64>, _buffer: Buffer) -> NonNull<c_void> {
    NonNull::from(Box::leak(Box::new(Lent { managed, _axes, _buffer }))).cast()
}

/// A tensor for `view` of `buffer`, which shares its memory and keeps that until its deleter is
/// called. Work that uses the buffer comes before later work on `consumer`; with none, this waits
/// for it. Nothing orders what is done with either of them afterwards.
pub fn export(
    buffer: &Buffer,
    view: &Layout,
    form: Form,
    consumer: Option<&Stream>,
) -> Result<NonNull<c_void>> {
    refuse_misuse()?;
    let (device_type, device_id) = place_of(buffer.device())?;
    view.validate().map_err(|reason| Error::argument("the view", reason))?;
    let start = buffer.locate(view, || "the view".to_owned())?;
    let data_type = DataType::of(view.dtype).ok_or_else(|| Error::Unsupported {
        subject: buffer.device().name().to_owned(),
        reason: format!("DLPack has no type for {}; cast it first", view.dtype),
    })?;
    let is_read_only = buffer.is_read_only();
    if is_read_only && form == Form::Unversioned {
        let reason = "is read-only, which only a versioned tensor can say";
        return Err(Error::argument("the buffer", reason));
    }
    let mut shared = buffer.alias();
    match consumer {
        Some(stream) if is_read_only => stream.record_use(&[buffer], &mut [])?,
        Some(stream) => stream.record_use(&[], &mut [&mut shared])?,
        None => {
            buffer.block.resource.wait_to_write()?;
            // Only a wait to read reports that the last write has failed.
            buffer.block.resource.wait_to_read()?;
        }
    }
    buffer.block.keep_out_of_pool();

    let mut axes: Vec<_> = view.shape.iter().chain(&view.strides).map(|&it| it as i64).collect();
    let shape = axes.as_mut_ptr();
    let tensor = Tensor {
        data: ptr::with_exposed_provenance_mut(if view.is_empty() { 0 } else { start }),
        device_type,
        device_id,
        rank: view.rank() as i32,
        data_type,
        shape,
        strides: shape.wrapping_add(view.rank()),
        byte_offset: 0,
    };
    let context = ptr::null_mut();
    Ok(match form {
        Form::Versioned => {
            let deleter: Deleter = Some(delete::<Versioned>);
            let flags = if is_read_only { READ_ONLY } else { 0 };
            lend(Versioned { version: VERSION, context, deleter, flags, tensor }, axes, shared)
        }
        Form::Unversioned => {
            let deleter: Deleter = Some(delete::<Unversioned>);
            lend(Unversioned { tensor, context, deleter }, axes, shared)
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_type_has_a_dlpack_type_of_its_own() {
        for (index, &dtype) in DType::ALL.iter().enumerate() {
            let own = DataType::of(dtype);
            assert!(own.is_some(), "{dtype}");
            assert!(DType::ALL[..index].iter().all(|&other| DataType::of(other) != own), "{dtype}");
        }
    }
}
