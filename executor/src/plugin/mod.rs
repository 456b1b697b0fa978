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
mod stream;

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

pub(crate) use device::{RawDevice, RawMemory, RawPlatform};
pub(crate) use fork::{is_forked, watch_for_fork};
pub(crate) use library::{Entry, RawFactory, RawLibrary, RawPacking, RawPlan};
pub(crate) use load::{Entries, open_library};
pub(crate) use stream::{RawEvent, RawStream};
use stream_executor_abi::{self as abi, Growable};
use stream_executor_sdk::export::expectations;
use stream_executor_sdk::{Error, Result, ffi};

/// A handle that a plugin gave out, released when dropped.
struct Object {
    handle: abi::Handle,
    release: Option<abi::Release>,
}

impl Drop for Object {
    fn drop(&mut self) {
        let Some(release) = self.release else { return };
        if is_forked() {
            return;
        }
        // SAFETY: this is the handle's one release.
        unsafe { release(self.handle) };
        if let Some(message) = expectations::take_unmet()
            && !std::thread::panicking()
        {
            panic!("{message}");
        }
    }
}

/// A value that holds a plugin's pointers, which the header lets any thread use.
#[derive(Clone, Copy)]
struct Shared<T>(T);

// SAFETY: the header lets any thread use a handle, and the host never reads or writes through one.
unsafe impl<T> Send for Shared<T> {}
// SAFETY: the header lets threads call a plugin with the same handle at the same time.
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
    let mut put = |item: *const c_void| {
        // SAFETY: the call puts only items of type `T`, which are valid while it does.
        let table = unsafe { T::read(item.cast()) };
        // Releasing a mock that `adopt` refuses may panic, which must not unwind into the plugin.
        received = Some(catch_unwind(AssertUnwindSafe(|| adopt(table))));
    };
    call(ffi::sink(&mut put))?;
    match received {
        Some(Ok(adopted)) => Ok(adopted),
        Some(Err(panic)) => resume_unwind(panic),
        None => Err(Error::Failed("the plugin reported success, but gave nothing".to_owned())),
    }
}
