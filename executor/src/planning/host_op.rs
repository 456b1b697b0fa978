//! An op that a closure computes on the host, in stream order.
//!
//! A launch is one submission: copies to pinned staging memory, a host callback, and copies back.

use std::sync::Arc;
use std::{fmt, ptr, slice};

use parking_lot::Mutex;
use smallvec::SmallVec;
use stream_executor_abi::MAX_ARGUMENTS;
use stream_executor_sdk::{self as sdk, Direction, Space, quoted};

use super::bump::Bump;
use crate::base::error::list;
use crate::plugin::RawStream;
use crate::runtime::allocator::Block;
use crate::runtime::buffer::{Spans, bindings, check_disjoint};
use crate::runtime::order::{Claim, HostFunction, Resource};
use crate::{Access, Buffer, Descriptor, Device, Element, Error, Layout, Result, Stream};

/// A closure that a stream calls with its operands as slices, on any platform.
///
/// Launches of one op run one after another, even on different streams. It may be dropped while
/// they are queued.
///
/// ```
/// use stream_executor::{DType::I32, Descriptor, Layout, Registry};
///
/// let device = Registry::discover()?.open("auto")?;
/// let operands = Descriptor::new("sort")
///     .read("x", Layout::dense(I32, [3]))
///     .write("y", Layout::dense(I32, [3]));
/// let sort = device.host_op(&operands, |operands| {
///     let y = operands.write::<i32>("y")?;
///     y.copy_from_slice(operands.read("x")?);
///     y.sort_unstable();
///     Ok(())
/// })?;
///
/// let x = device.upload(&[3, 1, 2])?;
/// let mut y = device.allocate(I32, 3)?;
/// device.stream()?.launch_host_op(&sort, &[("x", &x)], &mut [("y", &mut y)])?;
/// assert_eq!(y.to_vec::<i32>()?, [1, 2, 3]);
/// # Ok::<(), stream_executor::Error>(())
/// ```
pub struct HostOp {
    staging: Arc<Staging>,
    /// Calls the host's closure on the staging memory.
    call: Arc<dyn Fn() -> Result<()> + Send + Sync>,
    /// Holds the staging memory. Each launch claims it.
    resource: Arc<Resource>,
    device: Device,
}

struct Staging {
    op: String,
    operands: Vec<StagedOperand>,
    memory: Block,
}

struct StagedOperand {
    name: String,
    layout: Layout,
    /// Whether the closure sees its old elements.
    is_read: bool,
    is_written: bool,
    /// Where its elements start in the staging memory. It is a multiple of `ALIGNMENT`.
    offset: usize,
}

impl StagedOperand {
    fn bytes(&self) -> usize {
        self.layout.byte_range().len()
    }
}

/// The operands of one launch of a [`HostOp`], each with its elements in row-major order.
pub struct HostOperands<'a> {
    staging: &'a Staging,
    /// For each operand, whether [`Self::write`] has lent it.
    is_lent: [bool; MAX_ARGUMENTS],
}

impl<'a> HostOperands<'a> {
    /// The elements of an operand that the op only reads.
    pub fn read<T: Element>(&self, name: &str) -> Result<&'a [T]> {
        let index = self.staging.find(name, false)?;
        let elements = self.elements::<T>(index)?;
        // SAFETY: the elements are aligned and initialized, and any bits are a `T`. Nothing writes
        // this operand until the closure has returned, which ends `'a`.
        Ok(unsafe { slice::from_raw_parts(elements.cast(), elements.len()) })
    }

    /// The elements of an operand that the op writes. Each operand is lent once. It starts as zeros,
    /// unless it is [in place](Descriptor::in_place) or [updated](Access::Update).
    pub fn write<T: Element>(&mut self, name: &str) -> Result<&'a mut [T]> {
        let index = self.staging.find(name, true)?;
        let elements = self.elements::<T>(index)?;
        if std::mem::replace(&mut self.is_lent[index], true) {
            return Err(Error::argument(quoted(name), "is already lent; keep the first slice"));
        }
        // SAFETY: the elements are aligned and initialized, and any bits are a `T`. This is their
        // one loan, and the stream leaves them alone until the closure has returned, which ends `'a`.
        Ok(unsafe { &mut *elements })
    }

    /// The length of each axis of an operand.
    pub fn shape(&self, name: &str) -> Result<&'a [usize]> {
        let index = self.staging.find(name, false).or_else(|_| self.staging.find(name, true))?;
        Ok(&self.staging.operands[index].layout.shape)
    }

    fn elements<T: Element>(&self, index: usize) -> Result<*mut [T]> {
        let operand = &self.staging.operands[index];
        if operand.layout.dtype != T::DTYPE {
            let reason = format!("holds {}, not {}", operand.layout.dtype, T::DTYPE);
            return Err(Error::argument(quoted(&operand.name), reason));
        }
        let start = ptr::with_exposed_provenance_mut(self.staging.address_of(operand));
        Ok(ptr::slice_from_raw_parts_mut(start, operand.layout.len()))
    }
}

impl Staging {
    fn new(device: &Device, descriptor: &Descriptor) -> Result<Self> {
        check_descriptor(descriptor)?;
        let mut operands = Vec::new();
        let mut layout = Bump::default();
        for (index, operand) in descriptor.operands.iter().enumerate() {
            if operand.same_as.is_some() {
                continue;
            }
            let is_in_place = descriptor.operands.iter().any(|other| other.same_as == Some(index));
            operands.push(StagedOperand {
                name: operand.name.clone(),
                layout: operand.layout.clone(),
                is_read: is_in_place || operand.access != Access::Write,
                is_written: operand.is_written(),
                offset: layout.take(operand.byte_range().len()),
            });
        }
        let memory = device.open.allocate(Space::Pinned, layout.bytes)?;
        Ok(Self { op: descriptor.op.clone(), operands, memory })
    }

    fn address_of(&self, operand: &StagedOperand) -> usize {
        self.memory.address + operand.offset
    }

    /// The index of the operand that is written, or only read, under this name.
    fn find(&self, name: &str, is_written: bool) -> Result<usize> {
        let matches = |it: &StagedOperand| it.name == name && it.is_written == is_written;
        let index = self.operands.iter().position(matches);
        index.ok_or_else(|| self.misnamed(name, "is not expected there"))
    }

    #[cold]
    fn misnamed(&self, name: &str, problem: &str) -> Error {
        let reads = list(self.operands.iter().filter(|it| !it.is_written).map(|it| &it.name));
        let writes = list(self.operands.iter().filter(|it| it.is_written).map(|it| &it.name));
        let reason = format!("{problem}; the host op reads [{reads}] and writes [{writes}]");
        Error::argument(quoted(name), reason)
    }

    /// # Safety
    /// Nothing else uses the staging memory until this returns.
    unsafe fn call(
        &self,
        function: &mut impl FnMut(&mut HostOperands<'_>) -> Result<()>,
    ) -> Result<()> {
        for operand in self.operands.iter().filter(|operand| !operand.is_read) {
            let start = ptr::with_exposed_provenance_mut::<u8>(self.address_of(operand));
            // SAFETY: the staging memory has these bytes, and nothing else is using them.
            unsafe { start.write_bytes(0, operand.bytes()) };
        }
        let mut operands = HostOperands { staging: self, is_lent: [false; MAX_ARGUMENTS] };
        let op = || self.op.clone();
        match sdk::Error::catch(|| Ok(function(&mut operands))) {
            Ok(Ok(())) => Ok(()),
            Ok(Err(cause)) => Err(Error::HostOpFailed { op: op(), cause: Arc::new(cause) }),
            Err(sdk::Error::Panicked(message)) => Err(Error::HostOpPanicked { op: op(), message }),
            Err(other) => Err(Error::HostOpPanicked { op: op(), message: other.to_string() }),
        }
    }
}

fn check_descriptor(descriptor: &Descriptor) -> Result<()> {
    let operands = &descriptor.operands;
    let invalid = |field: &str, reason: &str| Error::InvalidDescriptor {
        op: descriptor.op.clone(),
        field: field.to_owned(),
        reason: reason.to_owned(),
    };
    if operands.len() > MAX_ARGUMENTS {
        return Err(invalid("operands", &format!("are more than the limit of {MAX_ARGUMENTS}")));
    }
    for (index, operand) in operands.iter().enumerate() {
        let name = &operand.name;
        operand.layout.validate().map_err(|reason| invalid(name, &reason))?;
        if !operand.is_dense() {
            return Err(invalid(name, "is not dense, as a host op needs it; copy it first"));
        }
        if operands[..index].iter().any(|earlier| earlier.name == *name) {
            return Err(invalid(name, "is given twice"));
        }
        if let Some(target) = operand.same_as {
            let is_same_view = operands
                .get(target)
                .is_some_and(|target| target.is_written() && target.layout == operand.layout);
            if operand.is_written() || !is_same_view {
                return Err(invalid(name, "is not a read of the same view as a written operand"));
            }
        }
    }
    Ok(())
}

impl Device {
    /// An op that `function` computes. `operands` has its name, and a dense layout for each operand.
    /// The pinned memory that a launch copies them through is allocated now.
    ///
    /// Like any [host callback](Stream::call_host), `function` may not use a device. If it fails or
    /// panics, the stream fails with [`Error::HostOpFailed`] or [`Error::HostOpPanicked`].
    pub fn host_op(
        &self,
        operands: &Descriptor,
        function: impl FnMut(&mut HostOperands<'_>) -> Result<()> + Send + 'static,
    ) -> Result<HostOp> {
        let staging = Arc::new(Staging::new(self, operands)?);
        let resource = Resource::new(staging.clone(), &self.open.retired);
        let function = Mutex::new(function);
        let shared = staging.clone();
        // SAFETY: only a launch calls this, between its copies, and its claim on `resource` keeps
        // other launches away from the staging memory.
        let call = Arc::new(move || unsafe { shared.call(&mut *function.lock()) });
        Ok(HostOp { staging, call, resource, device: self.clone() })
    }
}

impl Stream {
    /// Enqueues a host op, with a buffer for each operand that it reads and each that it writes.
    ///
    /// The input of an operand that is [in place](Descriptor::in_place) is left out.
    pub fn launch_host_op(
        &self,
        op: &HostOp,
        reads: &[(&str, &Buffer)],
        writes: &mut [(&str, &mut Buffer)],
    ) -> Result<()> {
        self.device().check_owns(&op.device, || "the host op".to_owned())?;
        check_disjoint(bindings(reads, writes), &mut Spans::new())?;
        let staging = &*op.staging;
        // No view has the address 0.
        let mut addresses = [0; MAX_ARGUMENTS];
        let mut claims = SmallVec::<[Claim; MAX_ARGUMENTS + 1]>::new();
        for (name, buffer, is_written) in bindings(reads, writes) {
            let index = staging.find(name, is_written)?;
            if addresses[index] != 0 {
                return Err(staging.misnamed(name, "is given twice"));
            }
            let operand = &staging.operands[index];
            self.device().check_owns(buffer.device(), || quoted(name))?;
            addresses[index] = buffer.locate(&operand.layout, || quoted(name))?;
            claims.push(if !is_written {
                buffer.claim_read()
            } else if operand.is_read || operand.bytes() < buffer.bytes() {
                buffer.claim_update()
            } else {
                buffer.claim_write()
            });
        }
        let bound = || staging.operands.iter().zip(addresses);
        if let Some((missing, _)) = bound().find(|(_, address)| *address == 0) {
            return Err(staging.misnamed(&missing.name, "is missing"));
        }
        claims.push(Claim::write(&op.resource));

        let copy_in = |stream: &RawStream| {
            for (operand, address) in bound().filter(|(operand, _)| operand.is_read) {
                let staged = staging.address_of(operand);
                // SAFETY: the view lies in a claimed buffer, and the staging memory is claimed too.
                unsafe { stream.copy(Direction::ToHost, staged, address, operand.bytes()) }?;
            }
            Ok(())
        };
        let copy_out = |stream: &RawStream| {
            for (operand, address) in bound().filter(|(operand, _)| operand.is_written) {
                let staged = staging.address_of(operand);
                // SAFETY: the view lies in a claimed buffer, and the staging memory is claimed too.
                unsafe { stream.copy(Direction::ToDevice, address, staged, operand.bytes()) }?;
            }
            Ok(())
        };
        self.submit_callback(&mut claims, copy_in, HostFunction::Shared(op.call.clone()), copy_out)
    }
}

impl fmt::Debug for HostOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostOp({} on {})", quoted(&self.staging.op), self.device.name())
    }
}

impl fmt::Debug for HostOperands<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = list(self.staging.operands.iter().map(|operand| &operand.name));
        write!(f, "HostOperands({names})")
    }
}
