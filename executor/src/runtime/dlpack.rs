//! Shares tensors with other frameworks through [DLPack](https://dmlc.github.io/dlpack), with no copy.
//!
//! DLPack has no streams of its own. The producer makes its data ready on the consumer's stream, so
//! use an imported buffer first on the stream that the producer was told, or on its own.

use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};

use crate::runtime::order::refuse_misuse;
use crate::{Buffer, DType, Device, Error, Layout, Result, Stream};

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
    code: u8,
    bits: u8,
    lanes: u16,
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

const READ_ONLY: u64 = 1;
/// The host's memory is one device to DLPack, whichever of the CPU's a buffer is on.
const HOST: i32 = 1;
const CUDA: i32 = 2;
const CUDA_PINNED: i32 = 3;
const ROCM_PINNED: i32 = 11;
const CUDA_MANAGED: i32 = 13;

/// DLPack's type code, and the number of bits.
fn code_of(dtype: DType) -> (u8, u8) {
    let code = match dtype {
        DType::U8 => 1,
        DType::Bf16 => 4,
        _ if dtype.is_integer() => 0,
        _ if dtype.is_complex() => 5,
        _ => 2,
    };
    (code, 8 * dtype.size() as u8)
}

fn refused(reason: impl Into<String>) -> Error {
    Error::argument("the DLPack tensor", reason)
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
    let is_reachable = match tensor.device_type {
        CUDA_PINNED | ROCM_PINNED => ours.0 == HOST,
        CUDA_MANAGED => ours.0 == CUDA,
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
struct Borrowed(NonNull<c_void>, Deleter);

// SAFETY: DLPack lets any thread call a deleter, and nothing else is done with the pointer.
unsafe impl Send for Borrowed {}
// SAFETY: as above.
unsafe impl Sync for Borrowed {}

impl Drop for Borrowed {
    fn drop(&mut self) {
        // SAFETY: `import` took the tensor over, and this is its one deletion.
        self.1.inspect(|deleter| unsafe { deleter(self.0.as_ptr()) });
    }
}

/// # Safety
/// The tensor's shape, and any strides, have as many entries as it says.
unsafe fn layout_of(tensor: &Tensor) -> Result<Layout> {
    let Tensor { code, bits, lanes, rank, .. } = *tensor;
    let dtype = DType::ALL.iter().find(|&&dtype| code_of(dtype) == (code, bits) && lanes == 1);
    let dtype = *dtype.ok_or_else(|| {
        refused(format!("has the type code {code} of {bits} bits, which no buffer has"))
    })?;
    let rank = usize::try_from(rank).ok().filter(|&rank| rank <= Layout::MAX_RANK);
    let rank = rank.ok_or_else(|| refused(format!("has more than {} axes", Layout::MAX_RANK)))?;
    let read = |list: *mut i64| -> Result<Vec<usize>> {
        // SAFETY: the caller's promise.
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
    // SAFETY: the caller's promise. Every major version starts with its number.
    let (tensor, deleter, flags) = unsafe {
        match form {
            Form::Unversioned => {
                let Unversioned { tensor, deleter, .. } = managed.cast().read();
                (tensor, deleter, 0)
            }
            Form::Versioned => match managed.cast::<u32>().read() {
                1 => {
                    let Versioned { tensor, deleter, flags, .. } = managed.cast().read();
                    (tensor, deleter, flags)
                }
                other => return Err(refused(format!("is of version {other}; ask for version 1"))),
            },
        }
    };
    check_place(&tensor, device)?;
    // SAFETY: the caller's promise.
    let layout = unsafe { layout_of(&tensor) }?;
    let start = tensor.data.wrapping_byte_add(tensor.byte_offset as usize);
    let owner = || Borrowed(managed, deleter);
    let buffer =
        Buffer::foreign(device, start, layout.dtype, layout.span(), flags & READ_ONLY != 0, owner)?;
    Ok((buffer, layout))
}

/// Gives a tensor back to its producer: one that nobody took, or that [`import`] refused.
///
/// # Safety
/// `managed` is a valid tensor of that `form`, which the caller owns and does not use again.
pub unsafe fn release(managed: NonNull<c_void>, form: Form) {
    // SAFETY: the caller's promise. Every version keeps its deleter in the same place.
    let deleter = unsafe {
        match form {
            Form::Versioned => (*managed.cast::<Versioned>().as_ptr()).deleter,
            Form::Unversioned => (*managed.cast::<Unversioned>().as_ptr()).deleter,
        }
    };
    drop(Borrowed(managed, deleter));
}

/// Comes first, so that a pointer to it is one to the whole.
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
    let ((device_type, device_id), resource) = (place_of(buffer.device())?, &buffer.block.resource);
    view.validate().map_err(|reason| Error::argument("the view", reason))?;
    let start = buffer.locate(view, || "the view".to_owned())?;
    if resource.is_read_only && form == Form::Unversioned {
        return Err(Error::argument(
            "the buffer",
            "is read-only, which only a versioned tensor can say",
        ));
    }
    let mut shared = buffer.alias();
    match consumer {
        Some(stream) if resource.is_read_only => stream.record_use(&[buffer], &mut []),
        Some(stream) => stream.record_use(&[], &mut [&mut shared]),
        None => resource.wait(true).and_then(|()| resource.wait(false)),
    }?;
    buffer.block.keep_out_of_pool();

    let mut axes: Vec<_> = view.shape.iter().chain(&view.strides).map(|&it| it as i64).collect();
    let ((code, bits), shape) = (code_of(view.dtype), axes.as_mut_ptr());
    let tensor = Tensor {
        data: ptr::with_exposed_provenance_mut(if view.is_empty() { 0 } else { start }),
        device_type,
        device_id,
        rank: view.rank() as i32,
        code,
        bits,
        lanes: 1,
        shape,
        strides: shape.wrapping_add(view.rank()),
        byte_offset: 0,
    };
    let (context, flags) = (ptr::null_mut(), if resource.is_read_only { READ_ONLY } else { 0 });
    Ok(match form {
        Form::Versioned => {
            let deleter: Deleter = Some(delete::<Versioned>);
            lend(Versioned { version: [1, 0], context, deleter, flags, tensor }, axes, shared)
        }
        Form::Unversioned => lend(
            Unversioned { tensor, context, deleter: Some(delete::<Unversioned>) },
            axes,
            shared,
        ),
    })
}
