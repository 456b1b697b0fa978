//! Opens a vendor's library at run time, and declares its functions.

#[doc(hidden)]
pub mod headers;
mod loader;
mod search;

use std::ffi::{c_char, c_int, c_void};
use std::fmt::Display;

pub use search::{Search, SharedLibrary};
use stream_executor_sdk::{Error, Result};

/// Any of a vendor's opaque pointers, and an address on a device.
pub type Handle = *mut c_void;

/// The symbol of each function whose Rust name is not its symbol.
pub type Names = &'static [(&'static str, &'static str)];

/// What a status means to the executor.
#[derive(Clone, Copy, Debug)]
pub enum Meaning {
    /// Another algorithm may serve.
    Unsupported,
    /// The device's memory is used up.
    OutOfMemory,
    /// Anything else.
    Failure,
}

impl Meaning {
    /// The meaning of `status`, given the library's statuses for an unsupported request and for
    /// exhausted memory.
    pub fn of(status: c_int, unsupported: &[c_int], out_of_memory: &[c_int]) -> Self {
        if unsupported.contains(&status) {
            Self::Unsupported
        } else if out_of_memory.contains(&status) {
            Self::OutOfMemory
        } else {
            Self::Failure
        }
    }
}

/// How one library reports failure.
#[derive(Clone, Copy, Debug)]
pub struct Statuses {
    /// The library's name in messages.
    pub library: &'static str,
    /// What a status other than 0 means, and its text.
    pub explain: fn(c_int) -> (Meaning, String),
}

impl Statuses {
    #[doc(hidden)]
    #[inline]
    pub fn check(&self, call: &str, status: c_int) -> Result<()> {
        if status == 0 { Ok(()) } else { Err(self.error(call, status)) }
    }

    #[cold]
    fn error(&self, call: &str, status: c_int) -> Error {
        let library = self.library.to_owned();
        let call = call.to_owned();
        let (meaning, message) = (self.explain)(status);
        let error = Error::Vendor { library, call, status: status.into(), message };
        match meaning {
            Meaning::Unsupported => Error::Unsupported(error.to_string()),
            Meaning::OutOfMemory => Error::OutOfMemory(error.to_string()),
            Meaning::Failure => error,
        }
    }
}

#[doc(hidden)]
pub fn symbol_name(names: Names, function: &'static str) -> &'static str {
    names.iter().find(|(name, _)| *name == function).map_or(function, |(_, symbol)| symbol)
}

/// Copies a vendor's C string. Null is the empty string.
///
/// # Safety
/// `text` is null or ends in a NUL.
pub unsafe fn text(text: *const c_char) -> String {
    // SAFETY: `text` is null or ends in a NUL.
    unsafe { stream_executor_sdk::ffi::string(text) }
}

/// The text in a buffer that a vendor filled, up to its NUL.
pub fn text_in(buffer: &[u8]) -> String {
    String::from_utf8_lossy(buffer.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

/// A size in a vendor's integer type. One that does not fit is left to another algorithm.
pub fn narrow<T: TryFrom<usize>>(value: usize, library: impl Display) -> Result<T> {
    T::try_from(value)
        .map_err(|_| Error::Unsupported(format!("{value} is too large for {library}")))
}

/// Declares a table of a library's functions, with an unsafe method for each.
///
/// A function with no return type here returns a status, and its method a `Result`.
#[macro_export]
macro_rules! vendor_api {
    ($(#[$doc:meta])* $visibility:vis struct $api:ident {
        $(fn $function:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?;)*
    }) => {
        $(#[$doc])*
        #[allow(non_snake_case)]
        $visibility struct $api {
            statuses: $crate::ffi::Statuses,
            version: String,
            $($function: (&'static str, unsafe extern "C" fn($($type),*) -> $crate::vendor_api!(@raw $($result)?)),)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl $api {
            /// Resolves every function.
            ///
            /// # Safety
            /// The symbols have the signatures declared here.
            pub unsafe fn load(
                library: &$crate::ffi::SharedLibrary,
                names: $crate::ffi::Names,
                statuses: $crate::ffi::Statuses,
            ) -> ::stream_executor_sdk::Result<Self> {
                Ok(Self {
                    statuses,
                    version: library.version($crate::ffi::symbol_name(names, [$(stringify!($function)),*][0])),
                    $($function: {
                        let symbol = $crate::ffi::symbol_name(names, stringify!($function));
                        // SAFETY: the caller vouches that the symbol has this field's signature.
                        (symbol, unsafe { library.function(symbol) }?)
                    },)*
                })
            }

            /// Tells this build of the library from any other.
            #[allow(dead_code, reason = "several tables may come from one library")]
            pub fn version(&self) -> &str {
                &self.version
            }

            /// C++ that compiles only if the vendor's header agrees with these signatures.
            #[doc(hidden)]
            #[allow(dead_code, reason = "only tests hold a table against its header")]
            pub fn assertions(names: $crate::ffi::Names) -> String {
                use $crate::ffi::headers::{CType, signature};
                [$(signature(
                    $crate::ffi::symbol_name(names, stringify!($function)),
                    &[<$crate::vendor_api!(@raw $($result)?)>::shape(), $(<$type>::shape()),*],
                )),*].concat()
            }

            $(
                pub(crate) unsafe fn $function(&self, $($argument: $type),*) -> $crate::vendor_api!(@checked $($result)?) {
                    // SAFETY: the caller keeps the vendor's rules for this function.
                    let outcome = unsafe { (self.$function.1)($($argument),*) };
                    $crate::vendor_api!(@check self.statuses, self.$function.0, outcome $(, $result)?)
                }
            )*
        }
    };
    (@raw) => { ::std::ffi::c_int };
    (@raw $result:ty) => { $result };
    (@checked) => { ::stream_executor_sdk::Result<()> };
    (@checked $result:ty) => { $result };
    (@check $statuses:expr, $call:expr, $outcome:ident) => { $statuses.check($call, $outcome) };
    (@check $statuses:expr, $call:expr, $outcome:ident, $result:ty) => { $outcome };
}

/// Declares a vendor's constants under their own names, and `CONSTANTS` for the header test.
#[macro_export]
macro_rules! vendor_constants {
    ($($type:ty { $($name:ident = $value:expr),* $(,)? })*) => {
        $($(#[allow(non_upper_case_globals)] pub const $name: $type = $value;)*)*

        #[cfg(test)]
        pub const CONSTANTS: &[(&str, i64)] = &[$($((stringify!($name), $name as i64),)*)*];
    };
}

/// Evaluates a `Result` of `$type` once for the process, and lends the value or repeats the error.
#[macro_export]
macro_rules! load_once {
    ($type:ty, $load:expr) => {{
        static LOADED: ::std::sync::OnceLock<::stream_executor_sdk::Result<$type>> =
            ::std::sync::OnceLock::new();
        LOADED.get_or_init(|| $load).as_ref().map_err(Clone::clone)
    }};
}
