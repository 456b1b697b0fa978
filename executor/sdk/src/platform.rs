//! The traits of a platform: its devices, their memory, streams and events.
//!
//! The host orders all use of memory, and keeps it alive while queued work needs it. It drops
//! streams, events and memory only when they are idle, and before their device.

use std::alloc;
use std::ffi::c_void;
use std::path::Path;
use std::ptr::NonNull;
use std::time::Duration;

use stream_executor_abi as abi;

use crate::{ALIGNMENT, Diagnosis, Error, NativeStream, Plan, Result, ffi};

/// What a platform says of one device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The product's name.
    pub name: String,
    /// What code is compiled for, as in `gfx90a` or `sm_90`.
    pub target: String,
    /// All of the device's memory.
    pub memory_bytes: u64,
    /// Whether the device is a GPU that shares the host's memory.
    pub integrated: bool,
    /// Why the device cannot be used, and the fix.
    pub problem: Option<String>,
    /// The device's `DLDeviceType` in DLPack, or 0 if it has none.
    pub dlpack_type: i32,
}

impl DeviceInfo {
    /// A usable, discrete device.
    pub fn new(name: impl Into<String>, target: impl Into<String>, memory_bytes: u64) -> Self {
        let name = name.into();
        let target = target.into();
        Self { name, target, memory_bytes, integrated: false, problem: None, dlpack_type: 0 }
    }
}

/// A family of devices with one runtime.
pub trait Platform: Send + Sync + 'static {
    /// An open device.
    type Device: Device;

    /// The devices by ordinal. Fails with [`Error::Absent`] or [`Error::Unavailable`] if the
    /// platform cannot work here.
    fn devices(&self) -> Result<Vec<DeviceInfo>>;

    /// Opens a device. Fails with [`Error::Absent`] if there is no such ordinal.
    fn open(&self, ordinal: usize) -> Result<Self::Device>;

    /// Examines this machine's files and this process's variables, or with `root` a copy of some
    /// machine's files. It loads no vendor library, and changes nothing.
    fn diagnose(&self, _root: Option<&Path>) -> Result<Diagnosis> {
        Ok(Diagnosis::default())
    }

    /// Copies what [`Self::diagnose`] reads into `folder`, with no personal details.
    fn capture(&self, _root: Option<&Path>, _folder: &Path) -> Result<()> {
        Ok(())
    }
}

/// Where memory lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
#[non_exhaustive]
pub enum Space {
    /// On the device.
    Device = abi::DEVICE_MEMORY,
    /// On the host, where the device can copy it without the host's help.
    Pinned = abi::PINNED_MEMORY,
}

/// Which way a copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
#[non_exhaustive]
pub enum Direction {
    /// From the host.
    ToDevice = abi::TO_DEVICE,
    /// From the device.
    ToHost = abi::TO_HOST,
    /// Within the device.
    OnDevice = abi::ON_DEVICE,
    /// From another device of the platform.
    FromPeer = abi::FROM_PEER,
}

/// An open device.
pub trait Device: Send + Sync + 'static {
    /// The type of the device's streams.
    type Stream: Stream;

    /// Allocates `bytes`, which is never 0.
    fn allocate(&self, space: Space, bytes: usize) -> Result<Memory>;

    /// Creates a stream that is ordered with no other.
    fn create_stream(&self) -> Result<Self::Stream>;

    /// Wraps one of the vendor's own streams, and does not destroy it when dropped.
    ///
    /// # Safety
    /// `native` is a stream of this device, which outlives the result.
    unsafe fn adopt_stream(&self, _native: NativeStream) -> Result<Self::Stream> {
        Err(no_native_streams())
    }

    /// Creates an event. Only a `timed` one is asked for the time.
    fn create_event(&self, timed: bool) -> Result<<Self::Stream as Stream>::Event>;
}

/// A queue of work that runs in order. Only [`Self::synchronize`] and a full queue may block.
pub trait Stream: Send + Sync + 'static {
    /// The events that it records.
    type Event: Event;

    /// Enqueues a copy.
    ///
    /// # Safety
    /// Both ranges are in the spaces that `direction` says, do not overlap, and stay valid until
    /// the copy is done.
    unsafe fn copy(
        &self,
        direction: Direction,
        to: *mut u8,
        from: *const u8,
        bytes: usize,
    ) -> Result<()>;

    /// Enqueues a fill with zeros.
    ///
    /// # Safety
    /// The range is on this device, and stays valid until the fill is done.
    unsafe fn zero(&self, to: *mut u8, bytes: usize) -> Result<()>;

    /// Runs `launch` at once with the vendor's stream, or in stream order if the host computes.
    ///
    /// # Safety
    /// The launch's plan and arguments stay valid until the work is done.
    unsafe fn launch(&self, launch: &Launch) -> Result<()>;

    /// Has `call` run on the host in stream order.
    ///
    /// # Safety
    /// The call's data stays valid until it has run.
    unsafe fn call_host(&self, call: HostCall) -> Result<()>;

    /// Makes `event` stand for the work enqueued so far.
    fn record(&self, event: &Self::Event) -> Result<()>;

    /// Makes later work wait for what `event`, of any device of the platform, stands for now.
    fn wait(&self, event: &Self::Event) -> Result<()>;

    /// Blocks until no work enqueued so far will touch memory again, even if some failed.
    fn synchronize(&self) -> Result<()>;

    /// The vendor's own handle.
    fn native(&self) -> Result<NativeStream> {
        Err(no_native_streams())
    }

    /// Starts to note, and not to run, the work that this thread enqueues: launches of
    /// [capturable](Plan::is_capturable) plans, and copies on the device. Other streams take part
    /// by waiting for an event of this one, and it waits for theirs before the end.
    fn begin_capture(&self) -> Result<()> {
        Err(no_graphs())
    }

    /// Ends the capture, whatever became of it, and gives a plan that takes no arguments and
    /// replays the work.
    fn end_capture(&self) -> Result<Box<dyn Plan>> {
        Err(no_graphs())
    }
}

fn no_native_streams() -> Error {
    Error::Unsupported("this platform's streams have no vendor's handle".to_owned())
}

fn no_graphs() -> Error {
    Error::Unsupported("this platform has no graphs".to_owned())
}

/// A point in a stream.
pub trait Event: Send + Sync + 'static {
    /// Whether the work before it is done.
    fn is_done(&self) -> Result<bool>;

    /// Blocks until the work before it is done.
    fn synchronize(&self) -> Result<()>;

    /// The device's time since `start`. Both events are timed and done.
    fn elapsed_since(&self, start: &Self) -> Result<Duration>;
}

/// An allocation, freed when dropped.
pub struct Memory {
    pub(crate) address: NonNull<u8>,
    pub(crate) bytes: usize,
    _owner: Box<dyn Send + Sync>,
}

// SAFETY: `Memory` never reads or writes through its address.
unsafe impl Send for Memory {}
// SAFETY: no method of `Memory` reads or writes through its address.
unsafe impl Sync for Memory {}

impl Memory {
    /// Wraps memory that `owner` frees when it is dropped.
    ///
    /// # Safety
    /// `address` is aligned to [`ALIGNMENT`], and names `bytes` that nothing else uses, in the
    /// space that the host asked for. If the host can address them, they are initialized.
    pub unsafe fn new(
        address: NonNull<u8>,
        bytes: usize,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        Self { address, bytes, _owner: Box::new(owner) }
    }

    /// Zeroed memory on the host.
    pub fn host(bytes: usize) -> Result<Self> {
        struct Block(*mut u8, alloc::Layout);
        // SAFETY: the pointer is only ever freed.
        unsafe impl Send for Block {}
        // SAFETY: a shared `Block` gives no access to its pointer.
        unsafe impl Sync for Block {}
        impl Drop for Block {
            fn drop(&mut self) {
                // SAFETY: the block came from the global allocator with this layout.
                unsafe { alloc::dealloc(self.0, self.1) }
            }
        }

        let exhausted = || Error::OutOfMemory("the system refused the allocation".to_owned());
        let layout =
            alloc::Layout::from_size_align(bytes.max(1), ALIGNMENT).map_err(|_| exhausted())?;
        // SAFETY: the size is not zero.
        let address = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or_else(exhausted)?;
        // SAFETY: the block is fresh, aligned and zeroed.
        Ok(unsafe { Self::new(address, bytes, Block(address.as_ptr(), layout)) })
    }

    /// Also keeps `guard` until the memory is freed, as for an account of what is in use.
    #[must_use]
    pub fn with_guard(self, guard: impl Send + Sync + 'static) -> Self {
        Self { _owner: Box::new((self._owner, guard)), ..self }
    }
}

/// A plan and its arguments. It can be copied into a queue without allocating.
#[derive(Clone, Copy, Debug)]
pub struct Launch {
    pub(crate) run: abi::Run,
    pub(crate) plan: abi::Handle,
    pub(crate) arguments: [abi::Handle; abi::MAX_ARGUMENTS],
    pub(crate) count: usize,
}

// SAFETY: the ABI lets any thread run a plan.
unsafe impl Send for Launch {}

impl Launch {
    /// Calls the plan.
    ///
    /// # Safety
    /// Call it once, in the place in the stream's order where it was enqueued, with what the
    /// platform's libraries take as a stream.
    pub unsafe fn run(&self, stream: NativeStream) -> Result<()> {
        let arguments = self.arguments.as_ptr();
        // SAFETY: whoever enqueued the launch keeps the plan and its arguments alive.
        ffi::checked(|errors| unsafe {
            (self.run)(self.plan, stream, arguments, self.count, errors)
        })
    }
}

/// A function to call on the host. It does not unwind.
#[derive(Clone, Copy, Debug)]
pub struct HostCall {
    pub(crate) function: abi::HostFunction,
    pub(crate) data: abi::Handle,
}

// SAFETY: the ABI lets any thread make the call.
unsafe impl Send for HostCall {}

impl HostCall {
    /// The function and its argument, for a vendor's runtime to call.
    pub fn into_raw(self) -> (unsafe extern "C" fn(*mut c_void), *mut c_void) {
        (self.function, self.data)
    }

    /// Makes the call.
    ///
    /// # Safety
    /// Call it once, in the place in the stream's order where it was enqueued.
    pub unsafe fn run(self) {
        // SAFETY: whoever enqueued the call keeps its data alive.
        unsafe { (self.function)(self.data) }
    }
}
