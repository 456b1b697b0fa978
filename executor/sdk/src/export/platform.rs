//! The tables of platforms and devices.

use std::ffi::c_void;
use std::ptr;

use stream_executor_abi::{self as abi, Growable, Handle, Sink, Status};

use super::library::with_plan_table;
use super::{borrow, diagnosis, entries, into_handle, release};
use crate::ffi::{self, answer, c_string};
use crate::{Device, Direction, Error, Event, HostCall, Launch, Memory, Platform, Space, Stream};

type EventOf<D> = <<D as Device>::Stream as Stream>::Event;

/// # Safety
/// The sink is valid, and takes platforms.
pub(crate) unsafe fn put_platform<P: Platform>(sink: Sink, name: &str, priority: i32, platform: P) {
    let name = c_string(name);
    let table = abi::Platform {
        struct_size: abi::Platform::SIZE,
        this: into_handle(platform),
        release: Some(release::<P>),
        name: name.as_ptr(),
        priority,
        list_devices: Some(list_devices::<P>),
        open: Some(open::<P>),
        diagnose: Some(diagnose::<P>),
        capture: Some(capture::<P>),
    };
    // SAFETY: the sink takes platforms, and the table's name outlives the call.
    unsafe { ffi::put(sink, &table) }
}

fn device_table<D: Device>(device: D) -> abi::Device {
    abi::Device {
        struct_size: abi::Device::SIZE,
        this: into_handle(device),
        release: Some(release::<D>),
        allocate: Some(allocate::<D>),
        release_memory: Some(release::<Memory>),
        create_stream: Some(create_stream::<D>),
        release_stream: Some(release::<D::Stream>),
        copy: Some(copy::<D::Stream>),
        zero: Some(zero::<D::Stream>),
        launch: Some(launch::<D::Stream>),
        call_host: Some(call_host::<D::Stream>),
        record: Some(record::<D::Stream>),
        wait: Some(wait::<D::Stream>),
        synchronize: Some(synchronize::<D::Stream>),
        create_event: Some(create_event::<D>),
        release_event: Some(release::<EventOf<D>>),
        query_event: Some(query_event::<EventOf<D>>),
        synchronize_event: Some(synchronize_event::<EventOf<D>>),
        elapsed: Some(elapsed::<EventOf<D>>),
        begin_capture: Some(begin_capture::<D::Stream>),
        end_capture: Some(end_capture::<D::Stream>),
        adopt_stream: Some(adopt_stream::<D>),
        native_stream: Some(native_stream::<D::Stream>),
    }
}

fn unknown(what: &str, code: i32) -> Error {
    Error::Unsupported(format!("{what} {code} is newer than this plugin"))
}

entries! {
    fn list_devices<P: Platform>(platform, devices: Sink) {
        for info in platform.devices()? {
            ffi::put_device_info(devices, &info);
        }
    }

    fn open<P: Platform>(platform, ordinal: usize, device: Sink) {
        ffi::put(device, &device_table(platform.open(ordinal)?));
    }

    fn diagnose<P: Platform>(platform, examination: *const abi::Examination) {
        let examination = abi::Examination::read(examination);
        diagnosis::send(&platform.diagnose(diagnosis::path(examination.root))?, &examination);
    }

    fn capture<P: Platform>(platform, root: abi::Text, folder: abi::Text) {
        if let Some(folder) = diagnosis::path(folder) {
            platform.capture(diagnosis::path(root), folder)?;
        }
    }

    fn allocate<D: Device>(
        device, space: i32, bytes: usize, handle: *mut Handle, address: *mut Handle
    ) {
        let space = match space {
            abi::DEVICE_MEMORY => Space::Device,
            abi::PINNED_MEMORY => Space::Pinned,
            other => return Err(unknown("memory space", other)),
        };
        let memory = device.allocate(space, bytes)?;
        if memory.bytes < bytes {
            return Err(Error::Failed(format!("got {} bytes for {bytes}", memory.bytes)));
        }
        address.write(memory.address.as_ptr().cast());
        handle.write(into_handle(memory));
    }

    fn create_stream<D: Device>(device, stream: *mut Handle) {
        stream.write(into_handle(device.create_stream()?));
    }

    fn adopt_stream<D: Device>(device, native: Handle, stream: *mut Handle) {
        stream.write(into_handle(device.adopt_stream(native)?));
    }

    fn native_stream<S: Stream>(stream, native: *mut Handle) {
        native.write(stream.native()?);
    }

    fn create_event<D: Device>(device, timed: i32, event: *mut Handle) {
        event.write(into_handle(device.create_event(timed != 0)?));
    }

    fn copy<S: Stream>(stream, direction: i32, to: Handle, from: *const c_void, bytes: usize) {
        let direction = match direction {
            abi::TO_DEVICE => Direction::ToDevice,
            abi::TO_HOST => Direction::ToHost,
            abi::ON_DEVICE => Direction::OnDevice,
            abi::FROM_PEER => Direction::FromPeer,
            other => return Err(unknown("copy direction", other)),
        };
        stream.copy(direction, to.cast(), from.cast(), bytes)?;
    }

    fn zero<S: Stream>(stream, to: Handle, bytes: usize) {
        stream.zero(to.cast(), bytes)?;
    }

    fn launch<S: Stream>(stream, run: abi::Run, plan: Handle, given: *const Handle, count: usize) {
        let mut arguments = [ptr::null_mut(); abi::MAX_ARGUMENTS];
        arguments[..count].copy_from_slice(ffi::slice(given, count));
        stream.launch(&Launch { run, plan, arguments, count })?;
    }

    fn call_host<S: Stream>(stream, function: abi::HostFunction, data: Handle) {
        stream.call_host(HostCall { function, data })?;
    }

    fn record<S: Stream>(stream, event: Handle) {
        stream.record(borrow(event))?;
    }

    fn wait<S: Stream>(stream, event: Handle) {
        stream.wait(borrow(event))?;
    }

    fn synchronize<S: Stream>(stream) {
        stream.synchronize()?;
    }

    fn begin_capture<S: Stream>(stream) {
        stream.begin_capture()?;
    }

    fn end_capture<S: Stream>(stream, plan: Sink) {
        with_plan_table(stream.end_capture()?, |table| ffi::put(plan, table));
    }

    fn query_event<E: Event>(event, done: *mut i32) {
        done.write(event.is_done()?.into());
    }

    fn synchronize_event<E: Event>(event) {
        event.synchronize()?;
    }

    fn elapsed<E: Event>(start, end: Handle, seconds: *mut f64) {
        seconds.write(borrow::<E>(end).elapsed_since(start)?.as_secs_f64());
    }
}
