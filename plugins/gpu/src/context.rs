//! One GPU, the calls that need it to be current, and the handles that belong to it.

use std::{fmt, ptr};

use stream_executor_sdk::{Error, Kind, Result};

use crate::ffi::Handle;
use crate::{Gpu, Runtime, RuntimeApi};

/// One GPU of a vendor.
#[derive(Clone, Copy)]
pub struct Context {
    pub(crate) runtime: &'static dyn Runtime,
    gpu: &'static Gpu,
    /// What [`Runtime::set_current`] takes to make this GPU current.
    token: usize,
}

impl Context {
    pub(crate) fn new(runtime: &'static dyn Runtime, ordinal: usize) -> Result<Self> {
        let gpu = runtime
            .gpus()
            .get(ordinal)
            .ok_or_else(|| Error::Absent(format!("there is no GPU {ordinal}")))?;
        Ok(Self { runtime, gpu, token: runtime.token(ordinal)? })
    }

    /// The GPU.
    pub fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    /// Names this GPU, this plugin and the vendor's libraries for `kind`, for the keys of the
    /// cache.
    pub fn version(&self, kind: &Kind) -> Result<String> {
        let info = &self.gpu.info;
        let own = env!("CARGO_PKG_VERSION");
        let libraries = self.runtime.probe(kind)?;
        Ok(format!(
            "{} {}, plugin {own}, {}, {libraries}",
            info.name,
            info.target,
            self.api().version()
        ))
    }

    pub(crate) fn api(&self) -> &'static RuntimeApi {
        self.runtime.api()
    }

    /// Runs `body` with this GPU current, and leaves the thread's current one as it was.
    pub(crate) fn enter<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let previous = self.runtime.current()?;
        if previous == self.token {
            return body();
        }
        // SAFETY: the token is one that the runtime gave for this GPU.
        unsafe { self.runtime.set_current(self.token) }?;
        let outcome = Error::catch(body);
        // SAFETY: `previous` is a token that the runtime has just given.
        let restored = unsafe { self.runtime.set_current(previous) };
        outcome.and_then(|value| restored.map(|()| value))
    }

    /// Like [`Self::enter`], but makes the call even if the GPU cannot be made current. It is for
    /// calls on a handle that must not be skipped: releasing it, or waiting for it.
    pub(crate) fn enter_regardless(&self, call: impl Fn() -> Result<()>) -> Result<()> {
        let mut called = false;
        let outcome = self.enter(|| {
            called = true;
            call()
        });
        if called { outcome } else { call().and(outcome) }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(&self.gpu.info.name).finish()
    }
}

/// A vendor's handle, destroyed on its own GPU when dropped.
pub struct Owned {
    handle: Handle,
    destroy: Box<dyn Fn(Handle) -> Result<()> + Send + Sync>,
    context: Context,
}

// SAFETY: the vendors' handles are not tied to a thread. Whoever shares one that takes only one
// call at a time puts it behind a lock.
unsafe impl Send for Owned {}
// SAFETY: a shared `Owned` only lends its handle. Whoever shares a handle that takes one call at a
// time puts it behind a lock.
unsafe impl Sync for Owned {}

impl Owned {
    /// Owns the handle that `create` writes, which is called with the GPU current.
    pub fn new(
        context: Context,
        create: impl FnOnce(*mut Handle) -> Result<()>,
        destroy: impl Fn(Handle) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Self> {
        context.enter(|| {
            let mut handle = ptr::null_mut();
            create(&mut handle)?;
            Ok(Self { handle, destroy: Box::new(destroy), context })
        })
    }

    /// Owns a handle that has already been created on the GPU.
    pub fn adopt(
        context: Context,
        handle: Handle,
        destroy: impl Fn(Handle) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { handle, destroy: Box::new(destroy), context }
    }

    /// A handle that someone else destroys.
    pub(crate) fn borrowed(context: Context, handle: Handle) -> Self {
        Self { handle, destroy: Box::new(|_| Ok(())), context }
    }

    /// The handle.
    pub fn get(&self) -> Handle {
        self.handle
    }

    /// The GPU that the handle belongs to.
    pub fn context(&self) -> Context {
        self.context
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        if let Err(error) = self.context.enter_regardless(|| (self.destroy)(self.handle)) {
            tracing::debug!("while releasing a handle: {error}");
        }
    }
}

impl fmt::Debug for Owned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Owned").field(&self.handle).finish()
    }
}
