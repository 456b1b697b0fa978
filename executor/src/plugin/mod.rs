//! The host's side of the C ABI: an owning type for each of a plugin's objects.
//!
//! Each holds what it was made from, so they are released in the order that the header asks for.
//! Every call here relies on the plugin keeping the header's rules, which the SDK does and which
//! whoever loads a library by path vouches for.

mod device;
mod fork;
mod library;
mod load;
mod log;

pub(crate) use device::{RawDevice, RawEvent, RawMemory, RawPlatform, RawStream};
pub(crate) use fork::{is_forked, watch_for_fork};
pub(crate) use library::{Entry, RawFactory, RawLibrary, RawPlan};
pub(crate) use load::{Entries, open_library};
use stream_executor_abi::{self as abi, Growable};
use stream_executor_sdk::{Error, Result, ffi};

/// A handle that a plugin gave out, released when dropped.
struct Object {
    handle: abi::Handle,
    release: Option<abi::Release>,
}

impl Drop for Object {
    fn drop(&mut self) {
        if let Some(release) = self.release.filter(|_| !fork::is_forked()) {
            // SAFETY: this is the handle's one release.
            unsafe { release(self.handle) }
        }
    }
}

/// A value that holds a plugin's pointers, which the header lets any thread use.
#[derive(Clone, Copy)]
struct Shared<T>(T);

// SAFETY: see above; the host never reads or writes through these pointers.
unsafe impl<T> Send for Shared<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Shared<T> {}

impl<T> std::ops::Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

fn object(handle: abi::Handle, release: Option<abi::Release>) -> Shared<Object> {
    Shared(Object { handle, release })
}

/// Calls an entry of a table with the arguments and a sink for its error.
macro_rules! call {
    ($table:expr, $entry:ident($($argument:expr),*)) => {
        match $table.$entry {
            Some(entry) => ffi::checked(|errors| entry($($argument,)* errors)),
            None => Err($crate::plugin::missing(stringify!($entry))),
        }
    };
}
use call;

fn missing(entry: &str) -> Error {
    Error::Unsupported(format!("the plugin's table has no `{entry}`"))
}

/// Makes a call that puts one table into a sink, and gives what `adopt` makes of it.
///
/// # Safety
/// The call puts items of type `T`.
unsafe fn receive<T: Growable, R>(
    call: impl FnOnce(abi::Sink) -> Result<()>,
    adopt: impl Fn(T) -> R,
) -> Result<R> {
    let mut received = None;
    // SAFETY: the caller's promise.
    call(ffi::sink(&mut |item| received = Some(adopt(unsafe { T::read(item.cast()) }))))?;
    received
        .ok_or_else(|| Error::Failed("the plugin reported success, but gave nothing".to_owned()))
}
