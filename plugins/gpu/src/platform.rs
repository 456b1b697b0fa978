//! Devices, memory, streams and events, for either vendor.
//!
//! Every vendor call here is made with the handle's own GPU current, on handles that are destroyed
//! only when their owner is dropped.

use std::path::Path;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use stream_executor_sdk::{
    ALIGNMENT, Device, DeviceInfo, Diagnosis, Direction, Error, Event, HostCall, Launch, Memory,
    Plan, Platform, Result, Space, Stream,
};

use crate::ffi::Handle;
use crate::graph::Graph;
use crate::stream_handles::LiveStream;
use crate::system::{Capture, System};
use crate::{Context, Doctor, Owned, RuntimeApi, Start};

pub(crate) struct GpuPlatform {
    pub start: Start,
    pub doctor: Doctor,
}

impl Platform for GpuPlatform {
    type Device = GpuDevice;

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        Ok((self.start)()?.gpus().iter().map(|gpu| gpu.info.clone()).collect())
    }

    fn open(&self, ordinal: usize) -> Result<GpuDevice> {
        Context::new((self.start)()?, ordinal).map(GpuDevice)
    }

    fn diagnose(&self, root: Option<&Path>) -> Result<Diagnosis> {
        Ok((self.doctor.diagnose)(&System::new(root)))
    }

    fn capture(&self, root: Option<&Path>, folder: &Path) -> Result<()> {
        let capture = Capture { from: System::new(root), to: System::new(Some(folder)) };
        (self.doctor.capture)(&capture).map_err(|error| Error::Failed(error.to_string()))
    }
}

pub(crate) struct GpuDevice(Context);

impl Device for GpuDevice {
    type Stream = GpuStream;

    fn allocate(&self, space: Space, bytes: usize) -> Result<Memory> {
        let owner = allocate(self.0, space, bytes)?;
        let address = NonNull::new(owner.get().cast::<u8>())
            .filter(|address| address.addr().get() % ALIGNMENT == 0);
        let address = address
            .ok_or_else(|| Error::Failed(format!("the runtime allocated at {:?}", owner.get())))?;
        // SAFETY: the memory is fresh and aligned. Pinned pages come from the system, so they are
        // initialized.
        Ok(unsafe { Memory::new(address, bytes, owner) })
    }

    fn create_stream(&self) -> Result<GpuStream> {
        let api = self.0.api();
        // SAFETY: the first call only writes the handle, and `Owned` makes the second once, with
        // the GPU current.
        let stream = unsafe {
            Owned::new(
                self.0,
                |out| api.create_stream(out, RuntimeApi::NON_BLOCKING),
                |stream| api.destroy_stream(stream),
            )
        };
        GpuStream::new(stream.map_err(|error| self.0.runtime.explain_stream_failure(error))?)
    }

    unsafe fn adopt_stream(&self, native: Handle) -> Result<GpuStream> {
        /// `CU_STREAM_PER_THREAD` and `hipStreamPerThread`.
        const PER_THREAD: usize = 2;
        if native.addr() == PER_THREAD {
            let reason = "the per-thread default stream is another on each thread; create a stream";
            return Err(Error::Unsupported(reason.to_owned()));
        }
        GpuStream::new(Owned::borrowed(self.0, native))
    }

    fn create_event(&self, timed: bool) -> Result<GpuEvent> {
        let api = self.0.api();
        let flags = if timed { 0 } else { RuntimeApi::UNTIMED };
        // SAFETY: the first call only writes the handle, and `Owned` makes the second once, with
        // the GPU current.
        unsafe {
            Owned::new(self.0, |out| api.create_event(out, flags), |event| api.destroy_event(event))
        }
        .map(GpuEvent)
    }
}

pub(crate) fn allocate(context: Context, space: Space, bytes: usize) -> Result<Owned> {
    let api = context.api();
    // SAFETY: each allocation only writes the address, and `Owned` frees it once, with the GPU
    // current.
    unsafe {
        match space {
            Space::Device => {
                Owned::new(context, |out| api.allocate(out, bytes), |memory| api.free(memory))
            }
            Space::Pinned => Owned::new(
                context,
                |out| api.allocate_host(out, bytes, RuntimeApi::PORTABLE),
                |memory| api.free_host(memory),
            ),
            other => Err(Error::Unsupported(format!("there is no {other:?} memory"))),
        }
    }
}

/// Makes a call on a handle, with its GPU current.
fn with_handle<T>(owned: &Owned, call: impl FnOnce(&RuntimeApi, Handle) -> Result<T>) -> Result<T> {
    let context = owned.context();
    context.enter(|| call(context.api(), owned.get()))
}

pub(crate) struct GpuStream {
    native: Owned,
    _library_handles: Arc<LiveStream>,
}

impl GpuStream {
    fn new(native: Owned) -> Result<Self> {
        let library_handles = LiveStream::register(native.context(), native.get())?;
        Ok(Self { native, _library_handles: library_handles })
    }
}

impl Stream for GpuStream {
    type Event = GpuEvent;

    unsafe fn copy(
        &self,
        direction: Direction,
        to: *mut u8,
        from: *const u8,
        bytes: usize,
    ) -> Result<()> {
        let runtime = self.native.context().runtime;
        let from = from.cast_mut().cast();
        // SAFETY: the stream's GPU is current, and both ranges stay valid until the copy is done.
        with_handle(&self.native, |_, stream| unsafe {
            runtime.copy(stream, direction, to.cast(), from, bytes)
        })
    }

    unsafe fn zero(&self, to: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: the stream's GPU is current, and the range stays valid until the fill is done.
        with_handle(&self.native, |_, stream| unsafe {
            self.native.context().runtime.zero(stream, to.cast(), bytes)
        })
    }

    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        // SAFETY: the host keeps the plan and its arguments valid until the work is done. What the
        // plan enqueues keeps its place in the stream.
        with_handle(&self.native, |_, stream| unsafe { launch.run(stream) })
    }

    unsafe fn call_host(&self, call: HostCall) -> Result<()> {
        let (function, data) = call.into_raw();
        // SAFETY: the stream is live, and the host keeps `data` valid until the function has run.
        with_handle(&self.native, |api, stream| unsafe { api.call_host(stream, function, data) })
    }

    fn record(&self, event: &GpuEvent) -> Result<()> {
        // SAFETY: both handles are live until their owners are dropped, and the stream's GPU is
        // current.
        with_handle(&self.native, |api, stream| unsafe { api.record_event(event.0.get(), stream) })
    }

    fn wait(&self, event: &GpuEvent) -> Result<()> {
        // SAFETY: both handles are live until their owners are dropped, and the stream's GPU is
        // current.
        with_handle(&self.native, |api, stream| unsafe { api.wait_event(stream, event.0.get(), 0) })
    }

    fn synchronize(&self) -> Result<()> {
        let context = self.native.context();
        // SAFETY: the stream is live until `self` is dropped.
        context.enter_regardless(|| unsafe { context.api().synchronize_stream(self.native.get()) })
    }

    fn native(&self) -> Result<Handle> {
        Ok(self.native.get())
    }

    fn begin_capture(&self) -> Result<()> {
        Graph::begin_capture(&self.native)
    }

    fn end_capture(&self) -> Result<Box<dyn Plan>> {
        Ok(Box::new(Graph::end_capture(&self.native)?))
    }
}

pub(crate) struct GpuEvent(Owned);

impl Event for GpuEvent {
    fn is_done(&self) -> Result<bool> {
        // SAFETY: the event is live until `self` is dropped, and its GPU is current.
        match with_handle(&self.0, |api, event| unsafe { api.query_event(event) }) {
            Err(Error::Vendor { status: RuntimeApi::NOT_READY, .. }) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is live until `self` is dropped, and its GPU is current.
        with_handle(&self.0, |api, event| unsafe { api.synchronize_event(event) })
    }

    fn elapsed_since(&self, start: &Self) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: both events are live, and the call only writes `milliseconds`.
        with_handle(&self.0, |api, end| unsafe {
            api.elapsed(&mut milliseconds, start.0.get(), end)
        })?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}
