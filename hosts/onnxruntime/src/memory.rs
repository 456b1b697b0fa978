//! The allocator and the copies that let ONNX Runtime keep tensors on a GPU.
//!
//! Every callback of ours waits for its work, so no memory has work queued when ONNX Runtime sees it.

use std::collections::HashMap;
use std::ptr;

use parking_lot::Mutex;
use stream_executor::{Buffer, DType};

use crate::api::{self, AllocatorTable, Flag, Handle, Status, TransferTable};
use crate::log::Log;
use crate::machine::{Listed, Machine, Place};
use crate::value::Value;

#[repr(C)]
pub(crate) struct Allocator {
    table: AllocatorTable,
    gpu: &'static Listed,
    /// The buffers that ONNX Runtime holds, by their address.
    lent: Mutex<HashMap<usize, Buffer>>,
    log: Log,
}

impl Allocator {
    pub fn new(gpu: &'static Listed, log: Log) -> Self {
        let table = AllocatorTable {
            version: api::VERSION,
            Alloc: Some(allocate),
            Free: Some(free),
            Info: Some(info),
            Reserve: Some(allocate),
            ..AllocatorTable::default()
        };
        Self { table, gpu, lent: Mutex::default(), log }
    }
}

unsafe extern "C" fn allocate(this: Handle, bytes: usize) -> Handle {
    // SAFETY: ONNX Runtime passes the allocator whose table it has called.
    let this = unsafe { &*this.cast::<Allocator>() };
    this.log.scope(|| {
        // Even an empty buffer needs an address of its own.
        let allocated = api::catch(|| this.gpu.device()?.allocate(DType::U8, bytes.max(1)));
        match allocated {
            Ok(buffer) => {
                let start = buffer.as_ptr();
                this.lent.lock().insert(start.addr(), buffer);
                start
            }
            // An allocator has no status to return.
            Err(error) => {
                tracing::error!("{error}");
                ptr::null_mut()
            }
        }
    })
}

unsafe extern "C" fn free(this: Handle, start: Handle) {
    // SAFETY: ONNX Runtime passes the allocator whose table it has called.
    let this = unsafe { &*this.cast::<Allocator>() };
    let buffer = this.lent.lock().remove(&start.addr());
    _ = api::catch(|| {
        drop(buffer);
        Ok(())
    });
}

unsafe extern "C" fn info(this: Handle) -> Handle {
    // SAFETY: ONNX Runtime passes the allocator whose table it has called.
    let this = unsafe { &*this.cast::<Allocator>() };
    this.gpu.memory.as_ref().map_or(ptr::null_mut(), |memory| memory.info)
}

#[repr(C)]
pub(crate) struct Transfer {
    table: TransferTable,
    machine: &'static Machine,
    log: Log,
}

impl Transfer {
    pub fn new(machine: &'static Machine, log: Log) -> Self {
        let table = TransferTable {
            version: api::VERSION,
            Release: Some(release_transfer),
            CanCopy: Some(can_copy),
            CopyTensors: Some(copy_tensors),
        };
        Self { table, machine, log }
    }
}

unsafe extern "C" fn release_transfer(this: Handle) {
    // SAFETY: ONNX Runtime gives up the object whose table it has called.
    unsafe { api::release::<Transfer>(this) }
}

unsafe extern "C" fn can_copy(this: Handle, from: Handle, to: Handle) -> Flag {
    // SAFETY: ONNX Runtime passes the object whose table it has called, and two `OrtMemoryDevice`.
    let places = unsafe {
        let machine = (*this.cast::<Transfer>()).machine;
        machine.place_of(from).zip(machine.place_of(to))
    };
    Flag::from(matches!(places, Some((Place::Gpu(_), _) | (_, Place::Gpu(_)))))
}

unsafe extern "C" fn copy_tensors(
    this: Handle,
    sources: *mut Handle,
    targets: *mut Handle,
    _streams: *mut Handle,
    count: usize,
) -> Status {
    // SAFETY: ONNX Runtime passes the object whose table it has called, and `count` pairs of tensors
    // that outlive the call.
    unsafe {
        (*this.cast::<Transfer>()).log.callback(|| {
            for (&source, &target) in
                api::items(sources, count).iter().zip(api::items(targets, count))
            {
                Value::new(target)?.copy_from(&Value::new(source)?)?;
            }
            Ok(())
        })
    }
}
