//! Turns what a plugin logs into the host's `tracing` events.

use stream_executor_abi as abi;
use stream_executor_sdk::{Error, ffi};
use tracing::Level;

/// `tracing` needs each level as a constant.
macro_rules! at_level {
    ($level:expr, $macro:ident $(, $argument:expr)*) => {
        match $level {
            abi::LOG_ERROR => tracing::$macro!(Level::ERROR $(, $argument)*),
            abi::LOG_WARN => tracing::$macro!(Level::WARN $(, $argument)*),
            abi::LOG_INFO => tracing::$macro!(Level::INFO $(, $argument)*),
            abi::LOG_DEBUG => tracing::$macro!(Level::DEBUG $(, $argument)*),
            _ => tracing::$macro!(Level::TRACE $(, $argument)*),
        }
    };
}

// A subscriber's panic must not unwind into the plugin, and there is nowhere to report it.

pub(super) extern "C" fn enabled(level: i32) -> i32 {
    Error::catch(|| Ok(at_level!(level, enabled))).unwrap_or(false).into()
}

pub(super) unsafe extern "C" fn log(level: i32, message: abi::Text) {
    // SAFETY: the header has the plugin pass a C string.
    let message = unsafe { ffi::string(message) };
    _ = Error::catch(|| {
        at_level!(level, event, "{}", message);
        Ok(())
    });
}
