//! Gives each stream its own handle of a library whose kernels keep state in the handle's memory.
//!
//! A handle is assigned when its stream is created or adopted, or when the library is opened, so a
//! launch creates nothing. A graph keeps the handle of each lane that it was captured on. A handle
//! that neither a stream nor a graph holds goes to the next new stream.
//!
//! Everything here is safe from any thread, and no lock is held while a handle is created.

use std::ptr;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use stream_executor_sdk::{Error, Result};

use crate::ffi::Handle;
use crate::{Context, Gpu, Owned, graph};

struct Registry {
    streams: Vec<Weak<LiveStream>>,
    libraries: Vec<Weak<StreamHandles>>,
}

static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { streams: Vec::new(), libraries: Vec::new() });

/// Forgets the entries that are gone, and gives the others.
fn live<T>(entries: &mut Vec<Weak<T>>) -> Vec<Arc<T>> {
    entries.retain(|entry| entry.strong_count() > 0);
    entries.iter().filter_map(Weak::upgrade).collect()
}

/// A stream's hold on its handles. It is dropped once the stream's work is done.
pub(crate) struct LiveStream {
    gpu: &'static Gpu,
    address: usize,
}

impl LiveStream {
    /// Gets a stream its handle of each open library. A stream that is adopted twice has one set.
    pub fn register(context: Context, native: Handle) -> Result<Arc<Self>> {
        let gpu = context.gpu();
        let mut registry = REGISTRY.lock();
        let known = live(&mut registry.streams)
            .into_iter()
            .find(|stream| ptr::eq(stream.gpu, gpu) && stream.address == native.addr());
        let stream = known.unwrap_or_else(|| {
            let stream = Arc::new(Self { gpu, address: native.addr() });
            registry.streams.push(Arc::downgrade(&stream));
            stream
        });
        let libraries = live(&mut registry.libraries);
        drop(registry);

        for library in libraries {
            library.assign(&stream)?;
        }
        Ok(stream)
    }
}

struct Slot {
    handle: Arc<Owned>,
    stream: Weak<LiveStream>,
}

impl Slot {
    fn unassigned(handle: Arc<Owned>) -> Self {
        Self { handle, stream: Weak::new() }
    }

    fn serves(&self, address: usize) -> bool {
        self.stream.upgrade().is_some_and(|stream| stream.address == address)
    }

    fn is_idle(&self) -> bool {
        self.stream.strong_count() == 0 && Arc::strong_count(&self.handle) == 1
    }
}

/// The handles of one library on one GPU. None is destroyed before this is.
pub struct StreamHandles {
    context: Context,
    create: fn(Context) -> Result<Owned>,
    /// There is always at least one slot.
    slots: Mutex<Vec<Slot>>,
}

impl StreamHandles {
    /// Makes a handle for each stream that the GPU has now, and later for each new one.
    pub fn new(context: Context, create: fn(Context) -> Result<Owned>) -> Result<Arc<Self>> {
        let slots = Mutex::new(vec![Slot::unassigned(Arc::new(create(context)?))]);
        let library = Arc::new(Self { context, create, slots });
        let mut registry = REGISTRY.lock();
        registry.libraries.push(Arc::downgrade(&library));
        let streams = live(&mut registry.streams);
        drop(registry);

        for stream in streams {
            library.assign(&stream)?;
        }
        Ok(library)
    }

    fn assign(&self, stream: &Arc<LiveStream>) -> Result<()> {
        if !ptr::eq(stream.gpu, self.context.gpu()) {
            return Ok(());
        }
        loop {
            let mut slots = self.slots.lock();
            if slots.iter().any(|slot| slot.serves(stream.address)) {
                return Ok(());
            }
            if let Some(slot) = slots.iter_mut().find(|slot| slot.is_idle()) {
                slot.stream = Arc::downgrade(stream);
                return Ok(());
            }
            drop(slots);
            let handle = Arc::new((self.create)(self.context)?);
            self.slots.lock().push(Slot::unassigned(handle));
        }
    }

    /// A handle for the calls that launch nothing.
    pub fn for_queries(&self) -> Handle {
        self.slots.lock()[0].handle.get()
    }

    /// The handle for a launch on `stream`.
    pub fn for_launch(&self, stream: Handle) -> Result<Handle> {
        let slots = self.slots.lock();
        let Some(slot) = slots.iter().find(|slot| slot.serves(stream.addr())) else {
            return Err(Error::Failed(format!(
                "the stream {stream:?} is not one of this GPU's; create or adopt it through the \
                 device before launching on it"
            )));
        };
        graph::keep_in_capture(&slot.handle);
        Ok(slot.handle.get())
    }
}
