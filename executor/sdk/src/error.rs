//! The failures that a plugin can report.

/// The result of a call into a plugin.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a plugin could not do what it was asked. Each text gives the cause and the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A valid request that this plugin does not serve.
    #[error("{0}")]
    Unsupported(String),
    /// The request would be served if this operand were dense and aligned. The host answers by
    /// staging a copy of it.
    #[error("the layout of `{operand}` is not supported")]
    UnsupportedLayout {
        /// The operand's name.
        operand: String,
    },
    /// This machine has no such hardware.
    #[error("{0}")]
    Absent(String),
    /// Something that the hardware needs is missing or broken.
    #[error("{0}")]
    Unavailable(String),
    /// The memory asked for is not there.
    #[error("{0}")]
    OutOfMemory(String),
    /// A call into a vendor's library failed.
    #[error("{library}: {call} failed with status {status}: {message}")]
    Vendor {
        /// The library, as in `rocBLAS`.
        library: String,
        /// The function.
        call: String,
        /// The status that the function returned.
        status: i64,
        /// What the status means.
        message: String,
    },
    /// The device failed.
    #[error("{0}")]
    Failed(String),
    /// Another replica did not take part in time.
    #[error("{0}")]
    Timeout(String),
    /// The plugin panicked.
    #[error("the plugin panicked: {0}; this is a bug in the plugin, please report it")]
    Panicked(String),
    /// The device has failed for good, so no stream on it can do more work.
    #[error("{0}")]
    DeviceLost(String),
}

impl Error {
    /// The `library` of an [`Error::Vendor`] from AMD's runtime, whose statuses the host knows.
    #[doc(hidden)]
    pub const HIP: &str = "HIP";
    /// The `library` of an [`Error::Vendor`] from NVIDIA's runtime, whose statuses the host knows.
    #[doc(hidden)]
    pub const CUDA_DRIVER: &str = "the CUDA driver";

    /// Runs `body`, and turns a panic into [`Error::Panicked`].
    pub fn catch<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).unwrap_or_else(|payload| {
            let literal = payload.downcast_ref::<&str>().copied();
            let text = literal.or(payload.downcast_ref::<String>().map(String::as_str));
            Err(Self::Panicked(text.unwrap_or("no message").to_owned()))
        })
    }
}
