//! Puts the SDK's traits behind the C tables.
//!
//! Every `extern "C"` function in this module is called by a host that keeps the header's rules:
//! a handle is one that this module boxed and the host has not released, and a sink takes the
//! items that the header names. Each catches panics.

mod diagnosis;
#[doc(hidden)]
pub mod expectations;
mod library;
mod log;
mod platform;

use std::ptr;

pub use diagnosis::{c_path, receive as receive_diagnosis};
pub use inventory;
pub(crate) use library::put_factory;
pub(crate) use platform::put_platform;
use stream_executor_abi::{self as abi, Growable};

use crate::{Plugin, Registrar, ffi};

/// The table of a plugin. It is valid while `plugin` is borrowed.
pub const fn table<P: Plugin>(plugin: &P) -> abi::Plugin {
    abi::Plugin {
        struct_size: abi::Plugin::SIZE,
        abi_major: abi::ABI_MAJOR,
        abi_minor: abi::ABI_MINOR,
        name: P::NAME.as_ptr(),
        this: ptr::from_ref(plugin).cast_mut().cast(),
        register_entries: Some(register::<P>),
    }
}

/// The entry that `export_plugin!` submits.
pub const fn linked<P: Plugin>(plugin: &'static P) -> abi::Linked {
    // SAFETY: this module keeps the header's rules, and the plugin is static.
    unsafe { abi::Linked::new(table(plugin)) }
}

/// The entry symbol. It is defined here, once, because plugins that each defined it could not be
/// linked into one executable. A shared library finds its own plugins as a host finds linked ones.
#[unsafe(no_mangle)]
extern "C" fn stream_executor_plugin(index: usize) -> *const abi::Plugin {
    log::note_loaded();
    abi::Linked::tables().nth(index).map_or(ptr::null(), ptr::from_ref)
}

unsafe extern "C" fn register<P: Plugin>(
    this: abi::Handle,
    host: *const abi::Host,
    errors: abi::Sink,
) -> abi::Status {
    // SAFETY: `this` is the plugin that `table` was given, and the host's table and its sink of
    // errors are valid during the call.
    unsafe {
        let host = abi::Host::read(host);
        ffi::answer(errors, || {
            log::forward_to(&host);
            borrow::<P>(this).register(&mut Registrar { host: &host })
        })
    }
}

/// Defines table entries. The first parameter is a handle, borrowed as the generic type, and each
/// entry also takes the sink that its error or panic goes to.
macro_rules! entries {
    ($(fn $name:ident<$type:ident: $bound:path>($this:ident $(, $argument:ident: $kind:ty)*)
        $body:block)*) => {$(
        unsafe extern "C" fn $name<$type: $bound>(
            $this: Handle,
            $($argument: $kind,)*
            errors: Sink,
        ) -> Status {
            // SAFETY: the host passes live handles and valid sinks. Where a trait's method is
            // unsafe, the header asks of the host what that method asks of its caller.
            unsafe {
                let $this = borrow::<$type>($this);
                answer(errors, || {
                    $body;
                    Ok(())
                })
            }
        }
    )*};
}
use entries;

fn into_handle<T>(value: T) -> abi::Handle {
    Box::into_raw(Box::new(value)).cast()
}

/// # Safety
/// `handle` points to a `T` that outlives `'a`.
unsafe fn borrow<'a, T>(handle: abi::Handle) -> &'a T {
    // SAFETY: `handle` points to a `T` that outlives the reference.
    unsafe { &*handle.cast() }
}

unsafe extern "C" fn release<T>(handle: abi::Handle) {
    // SAFETY: `into_handle` boxed it, and the host releases it once.
    let value = unsafe { Box::from_raw(handle.cast::<T>()) };
    if let Err(error) = expectations::drop_caught(value) {
        tracing::warn!("while releasing an object, {error}");
    }
}
