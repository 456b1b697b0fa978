//! Memory that another framework owns, DLPack, and events as futures.

use std::ffi::c_void;
use std::pin::pin;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Sender, channel};
use std::task::{Context, Poll, Wake, Waker};

use stream_executor::DType::F32;
use stream_executor::dlpack::{self, Form};
use stream_executor::{Buffer, Descriptor, Device, Layout, Tensors};

use crate::support::{cpu, hold, mock, summing};

#[repr(align(256))]
struct Aligned([f32; 8]);

/// The elements `1, 2, ..` of some memory of the host's from `start` on, and what shows that it lives.
fn adopted(device: &Device, start: usize, len: usize) -> (Buffer, Arc<()>) {
    let (mut memory, alive) = (Box::new(Aligned([1., 2., 3., 4., 5., 6., 7., 8.])), Arc::new(()));
    let first = memory.0[start..][..len].as_mut_ptr().cast();
    // SAFETY: the box keeps the memory, and nothing else reaches it.
    (unsafe { device.adopt_buffer(first, F32, len, (memory, alive.clone())) }.unwrap(), alive)
}

#[test]
fn foreign_memory_is_kept_until_its_work_is_done() {
    let device = cpu();
    let ((from, alive), mut to) = (adopted(&device, 0, 4), device.zeros(F32, 4).unwrap());
    let stream = device.stream().unwrap();
    let held = hold(&stream);
    stream.copy(&mut to, &from).unwrap();
    drop(from);
    assert_eq!((Arc::strong_count(&alive), device.memory_stats().in_use), (2, 16));
    drop(held);
    stream.synchronize().unwrap();
    assert_eq!(Arc::strong_count(&alive), 1);
    assert_eq!(to.to_vec::<f32>().unwrap(), [1., 2., 3., 4.]);
}

#[test]
fn memory_that_is_less_aligned_needs_a_plan_that_knows() {
    let device = cpu();
    let (stream, blas) = (device.stream().unwrap(), device.blas().unwrap());
    let ((a, _), mut out) = (adopted(&device, 1, 4), device.zeros(F32, 4).unwrap());
    let square = || Layout::dense(F32, [2, 2]);
    let gemm =
        Descriptor::new("gemm").read("a", square()).read("b", square()).write("out", square());
    let mut launch = |gemm: &Descriptor| {
        stream.launch(&blas.plan(gemm).unwrap(), &[("a", &a), ("b", &a)], &mut [("out", &mut out)])
    };
    let error = launch(&gemm).unwrap_err().to_string();
    assert!(error.contains("`aligned_to(4)`"), "{error}");
    launch(&gemm.aligned_to(4)).unwrap();
    assert_eq!(out.to_vec::<f32>().unwrap(), [16., 21., 28., 37.]);

    let mut executable = summing(4).initialize(&device, &Tensors::new()).unwrap();
    let error = executable.execute(&stream, &[("x", &a)], &mut [("y", &mut out)]).unwrap_err();
    assert!(error.to_string().contains("aligned"), "{error}");
}

#[test]
fn a_call_cannot_write_memory_that_it_reads_through_another_buffer() {
    let device = cpu();
    let mut own = device.zeros(F32, 4).unwrap();
    // SAFETY: `own` outlives it, and both are used on one stream.
    let same = unsafe { device.adopt_buffer(own.as_ptr(), F32, 4, ()) }.unwrap();
    let error = device.stream().unwrap().copy(&mut own, &same).unwrap_err();
    assert!(error.to_string().contains("shares memory"), "{error}");
}

#[test]
fn an_owner_that_panics_frees_nothing_that_is_still_in_use() {
    struct Panics;
    impl Drop for Panics {
        fn drop(&mut self) {
            panic!("in an owner");
        }
    }
    let device = cpu();
    let ((mut busy, alive), own) = (adopted(&device, 0, 4), device.zeros(F32, 4).unwrap());
    // SAFETY: `own` outlives it, and is not used.
    let mut faulty = unsafe { device.adopt_buffer(own.as_ptr(), F32, 4, Panics) }.unwrap();
    let streams = [(); 2].map(|()| device.stream().unwrap());
    let [first, second] = streams.each_ref().map(hold);
    streams[0].zero(&mut faulty).unwrap();
    streams[1].zero(&mut busy).unwrap();
    drop((faulty, busy, first));
    let wait = std::panic::AssertUnwindSafe(|| streams[0].synchronize());
    assert!(std::panic::catch_unwind(wait).is_err());
    assert_eq!(Arc::strong_count(&alive), 2);
    drop(second);
}

#[test]
fn impossible_memory_and_streams_are_refused() {
    let device = cpu();
    for (address, len) in [(0, 1), (258, 1), (256, usize::MAX / 4)] {
        // SAFETY: each is refused before it is touched.
        let buffer =
            unsafe { device.adopt_buffer(std::ptr::without_provenance_mut(address), F32, len, ()) };
        assert_eq!(buffer.unwrap_err().code(), "invalid-argument");
    }
    assert_eq!(device.stream().unwrap().as_raw().unwrap_err().code(), "unsupported");
}

/// `DLManagedTensorVersioned`, declared apart from the executor's own.
#[repr(C)]
#[derive(Clone, Copy)]
struct Managed {
    version: [u32; 2],
    deletions: *const AtomicUsize,
    deleter: extern "C" fn(&Managed),
    flags: u64,
    data: *mut f32,
    device: [i32; 2],
    rank: i32,
    dtype: [u8; 4],
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// Imports the transposition of `[2 3; 4 5]` after `change`, and counts its deletions.
fn importing(
    change: fn(&mut Managed),
    then: impl FnOnce(stream_executor::Result<(Buffer, Layout)>),
) -> usize {
    extern "C" fn deleter(managed: &Managed) {
        // SAFETY: the counter outlives the device.
        unsafe { &*managed.deletions }.fetch_add(1, SeqCst);
    }
    let (deletions, mut values) = (AtomicUsize::new(0), [1., 2., 3., 4., 5.]);
    let mut managed = Managed {
        version: [1, 1],
        deletions: &deletions,
        deleter,
        flags: 0,
        data: values.as_mut_ptr(),
        device: [1, 0],
        rank: 2,
        dtype: [2, 32, 1, 0],
        shape: [2, 2].as_ptr(),
        strides: [1, 2].as_ptr(),
        byte_offset: 4,
    };
    change(&mut managed);
    // SAFETY: the tensor is whole, and outlives the device.
    then(unsafe { dlpack::import(&cpu(), NonNull::from(&mut managed).cast(), Form::Versioned) });
    deletions.into_inner()
}

#[test]
fn a_dlpack_tensor_is_imported_with_its_view_and_deleted_once() {
    let deletions = importing(
        |managed| managed.flags = 1,
        |imported| {
            let (mut buffer, view) = imported.unwrap();
            assert_eq!(view, Layout::strided(F32, [2, 2], [1, 2]));
            assert!(buffer.write(&[0f32; 4]).unwrap_err().to_string().contains("read-only"));
            assert_eq!(buffer.to_vec::<f32>().unwrap(), [2., 3., 4., 5.]);
        },
    );
    assert_eq!(deletions, 1);
}

#[test]
fn a_dlpack_tensor_in_either_vendors_pinned_memory_is_the_cpus() {
    let changes: [fn(&mut Managed); 2] =
        [|managed| managed.device = [3, 0], |managed| managed.device = [11, 0]];
    for change in changes {
        importing(change, |imported| {
            assert_eq!(imported.unwrap().0.to_vec::<f32>().unwrap(), [2., 3., 4., 5.]);
        });
    }
}

#[test]
fn a_dlpack_tensor_that_is_refused_stays_the_callers() {
    let refuses = |word: &str, change| {
        let deletions = importing(change, |imported| {
            let error = imported.unwrap_err().to_string();
            assert!(error.contains(word), "{error}");
        });
        assert_eq!(deletions, 0);
    };
    refuses("version 2", |managed| managed.version = [2, 0]);
    refuses("move it there", |managed| managed.device = [2, 0]);
    refuses("move it there", |managed| managed.device = [13, 0]);
    refuses("type code 7", |managed| managed.dtype = [7, 8, 1, 0]);
    refuses("type code 2", |managed| managed.dtype = [2, 32, 4, 0]);
    refuses("negative stride", |managed| managed.strides = [-2, 1].as_ptr());
    refuses("axes", |managed| managed.rank = -1);
    refuses("aligned", |managed| managed.byte_offset = 1);
}

#[test]
fn an_exported_tensor_shares_its_memory_and_keeps_it() {
    let device = cpu();
    for form in [Form::Versioned, Form::Unversioned] {
        let (buffer, alive) = adopted(&device, 0, 8);
        let (address, view) = (buffer.as_ptr(), Layout::strided(F32, [2, 2], [1, 4]));
        assert!(dlpack::export(&buffer, &Layout::dense(F32, [9]), form, None).is_err());
        let managed: NonNull<c_void> = dlpack::export(&buffer, &view, form, None).unwrap();
        // SAFETY: it was just exported.
        unsafe { dlpack::release(dlpack::export(&buffer, &view, form, None).unwrap(), form) };
        drop(buffer);
        // SAFETY: `managed` was exported in this form, and has not been released.
        let (back, layout) = unsafe { dlpack::import(&device, managed, form) }.unwrap();
        assert_eq!((back.as_ptr(), layout, Arc::strong_count(&alive)), (address, view, 2));
        assert_eq!(back.to_vec::<f32>().unwrap(), [1., 2., 3., 4., 5., 6.]);
        drop(back);
        assert_eq!(Arc::strong_count(&alive), 1);
    }
}

struct Signal(Sender<()>);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        _ = self.0.send(());
    }
}

#[test]
fn an_event_wakes_the_task_that_polled_it_last() {
    let stream = cpu().stream().unwrap();
    let held = hold(&stream);
    let mut event = pin!(stream.record().unwrap());
    let _later_work = hold(&stream);
    let (signal, woken) = channel();
    let waker = Waker::from(Arc::new(Signal(signal)));
    for waker in [Waker::noop(), &waker] {
        assert!(event.as_mut().poll(&mut Context::from_waker(waker)).is_pending());
    }
    drop(held);
    woken.recv().unwrap();
    assert!(matches!(event.poll(&mut Context::from_waker(&waker)), Poll::Ready(Ok(()))));
}

#[test]
fn an_awaited_event_gives_the_loss_of_its_device() {
    let (mock, device) = mock();
    let stream = device.stream().unwrap();
    let event = pin!(stream.record().unwrap());
    mock.lose_devices();
    let polled = event.poll(&mut Context::from_waker(Waker::noop()));
    assert!(
        matches!(&polled, Poll::Ready(Err(error)) if error.code() == "device-failure"),
        "{polled:?}"
    );
}
