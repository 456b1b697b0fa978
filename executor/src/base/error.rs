//! Every way that a call can fail. A message gives the cause and the fix.

use std::fmt::{self, Display};
use std::path::PathBuf;
use std::sync::Arc;

use stream_executor_abi::Linked;
use stream_executor_sdk::{self as sdk, Kind, quoted};

/// The result of a call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The statuses after which a GPU's runtime refuses all work. HIP numbers its own as CUDA does.
const STICKY_STATUSES: &[i64] = &[
    214, // uncorrectable ECC error
    220, // uncorrectable NVLink error
    226, // a fault that the GPU has contained
    700, // illegal address
    702, // launch timed out
    709, // context is destroyed
    710, // assertion in a kernel
    714, // hardware stack error
    715, // illegal instruction
    716, // misaligned address
    717, // invalid address space
    718, // invalid program counter
    719, // launch failed
    721, // a kernel leaked tensor memory
    810, // the MPS server ended this client
    911, // external device failed
];

/// Why a call failed. A `subject` says where: a device, or a thunk on a device.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what the fields mean")]
pub enum Error {
    #[error("no plugin is registered; {}", empty_registry_fix(Linked::tables().next().is_some()))]
    EmptyRegistry,

    #[error(
        "no plugin provides the platform {}; choose one of [{}], or load its plugin",
        quoted(platform),
        list(registered)
    )]
    #[non_exhaustive]
    UnknownPlatform { platform: String, registered: Vec<String> },

    #[error("the platform `{platform}` is unavailable: {reason}")]
    #[non_exhaustive]
    PlatformUnavailable { platform: String, reason: String, hardware_present: bool },

    #[error("`auto` found no device that works{}", reasons(passed_over))]
    #[non_exhaustive]
    NoUsableDevice { passed_over: Vec<PassedOver> },

    #[error("there is no device {}; choose one of [{}]", quoted(device), list(available))]
    #[non_exhaustive]
    NoSuchDevice { device: String, available: Vec<String> },

    #[error(
        "no plugin provides `{kind}` on `{platform}`, which has [{}]; load a plugin that does",
        list(registered)
    )]
    #[non_exhaustive]
    KindNotRegistered { platform: String, kind: Kind, registered: Vec<Kind> },

    #[error(
        "`{kind}` on `{platform}` has no provider {}; choose one of [{}], or load its plugin",
        quoted(provider),
        list(registered)
    )]
    #[non_exhaustive]
    UnknownProvider { platform: String, kind: Kind, provider: String, registered: Vec<String> },

    #[error("`{kind}` on `{platform}` has the providers [{}]; name one", list(registered))]
    #[non_exhaustive]
    AmbiguousProvider { platform: String, kind: Kind, registered: Vec<String> },

    #[error("the `{kind}` provider `{provider}` is unavailable on {subject}: {reason}")]
    #[non_exhaustive]
    ProviderUnavailable { subject: String, kind: Kind, provider: String, reason: String },

    #[error("cannot load the plugin {plugin}: {cause}")]
    #[non_exhaustive]
    PluginLoad { plugin: String, cause: LoadFailure },

    #[error(
        "the plugin {plugin} was built for ABI {found}, but this host needs ABI {expected}; \
         rebuild it against an SDK for ABI {expected}"
    )]
    #[non_exhaustive]
    AbiMismatch { plugin: String, found: u32, expected: u32 },

    #[error("{subject}: the plugin panicked: {message}; please report this bug to its authors")]
    #[non_exhaustive]
    PluginPanicked { subject: String, message: String },

    /// `place` names the thunk or the buffer, and `reason` the field.
    #[error("invalid program: {place}: {reason}")]
    #[non_exhaustive]
    InvalidProgram { place: String, reason: String },

    #[error("invalid descriptor for {}: {} {reason}", quoted(op), quoted(field))]
    #[non_exhaustive]
    InvalidDescriptor { op: String, field: String, reason: String },

    /// A tensor or a tensor file does not fit what it is for.
    #[error("{subject} {reason}")]
    #[non_exhaustive]
    InvalidData { subject: String, reason: String },

    /// A buffer, plan, stream or event does not fit the call.
    #[error("{subject} {reason}")]
    #[non_exhaustive]
    InvalidArgument { subject: String, reason: String },

    #[error("a host callback may not use a device; send the work to another thread")]
    InHostCallback,

    #[error(
        "this process was forked from one that had opened a device, so it cannot use any; start \
         it with `exec` (in Python, the method `spawn`), or fork before opening one"
    )]
    Forked,

    #[error("the host has cancelled initializing; a new start reuses what the disk cache has kept")]
    Cancelled,

    #[error("{subject}: unsupported: {reason}")]
    #[non_exhaustive]
    Unsupported { subject: String, reason: String },

    #[error(
        "{subject} is out of memory: {reason}; {in_use} of its limit of {limit} bytes are in use, so \
         drop buffers or run a smaller program"
    )]
    #[non_exhaustive]
    OutOfMemory { subject: String, reason: String, in_use: u64, limit: u64 },

    #[error("the host could not allocate {bytes} bytes; free memory, or use smaller tensors")]
    #[non_exhaustive]
    OutOfHostMemory { bytes: usize },

    #[error("{subject}: {library}: {call} failed with status {status}: {message}")]
    #[non_exhaustive]
    Vendor { subject: String, library: String, call: String, status: i64, message: String },

    #[error("{subject} failed: {reason}")]
    #[non_exhaustive]
    DeviceFailure { subject: String, reason: String, is_lost: bool },

    #[error(
        "{subject} timed out: {reason}; check that every replica has started and runs the same \
         work, or raise the timeout"
    )]
    #[non_exhaustive]
    Timeout { subject: String, reason: String },

    /// Its group is aborted, so every replica has to be initialized again.
    #[error("replica {rank} failed: {cause}")]
    #[non_exhaustive]
    ReplicaFailed { rank: usize, cause: Arc<Error> },

    #[error("replica {other} runs another program than replica {rank}; start all with the same")]
    #[non_exhaustive]
    ReplicaMismatch { rank: usize, other: usize },

    #[error("cannot share the communicator's id with the job's other processes: {cause}")]
    #[non_exhaustive]
    Exchange { cause: Arc<std::io::Error> },

    #[error("the stream failed earlier, so use a new one and write its results again: {cause}")]
    #[non_exhaustive]
    StreamFailed { cause: Arc<Error> },

    /// The host's own code failed, as in a [`Thunk`](crate::program::Thunk).
    #[error("{cause}")]
    #[non_exhaustive]
    Host { cause: Arc<dyn std::error::Error + Send + Sync> },

    #[error("the host op {} failed: {cause}", quoted(op))]
    #[non_exhaustive]
    HostOpFailed { op: String, cause: Arc<Error> },

    #[error("the host op {} panicked: {message}", quoted(op))]
    #[non_exhaustive]
    HostOpPanicked { op: String, message: String },

    #[error("cannot {action} {}: {cause}", path.display())]
    #[non_exhaustive]
    Io { action: &'static str, path: PathBuf, cause: Arc<std::io::Error> },
}

/// Why a plugin was not registered.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what the fields mean")]
pub enum LoadFailure {
    #[error("{reason}; check the path")]
    #[non_exhaustive]
    Unreadable { reason: String },
    #[error("it is not a shared library that this machine can load: {reason}")]
    #[non_exhaustive]
    NotALibrary { reason: String },
    #[error("it is a library, but exports no plugin through `stream_executor_plugin`")]
    NotAPlugin,
    #[error("{entry} is already registered by `{owner}`; {fix}")]
    #[non_exhaustive]
    Duplicate { entry: String, owner: String, fix: &'static str },
    #[error("it panicked: {message}; please report this bug to its authors")]
    #[non_exhaustive]
    Panicked { message: String },
    #[error("{reason}")]
    #[non_exhaustive]
    Refused { reason: String },
}

/// A platform or a device that was not chosen.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PassedOver {
    /// As in `rocm` or `rocm:0`.
    pub name: String,
    /// Why not.
    pub reason: String,
    /// Whether the machine has such hardware, which a fix would make usable.
    pub hardware_present: bool,
}

impl PassedOver {
    pub(crate) fn new(name: String, error: Error) -> Self {
        match error {
            Error::PlatformUnavailable { reason, hardware_present, .. } => {
                Self { name, reason, hardware_present }
            }
            other => Self { name, reason: other.to_string(), hardware_present: true },
        }
    }
}

impl fmt::Display for PassedOver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name, self.reason)
    }
}

impl Error {
    /// A stable name for the kind of failure, as the command prints under `--json`.
    pub fn code(&self) -> &'static str {
        match self {
            Self::EmptyRegistry => "empty-registry",
            Self::UnknownPlatform { .. } => "unknown-platform",
            Self::PlatformUnavailable { .. } | Self::NoUsableDevice { .. } => {
                "platform-unavailable"
            }
            Self::NoSuchDevice { .. } => "no-such-device",
            Self::KindNotRegistered { .. } => "kind-not-registered",
            Self::UnknownProvider { .. } => "unknown-provider",
            Self::AmbiguousProvider { .. } => "ambiguous-provider",
            Self::ProviderUnavailable { .. } => "provider-unavailable",
            Self::PluginLoad { .. } => "plugin-load",
            Self::AbiMismatch { .. } => "abi-mismatch",
            Self::PluginPanicked { .. } => "plugin-panic",
            Self::InvalidProgram { .. } | Self::InvalidDescriptor { .. } => "invalid-program",
            Self::InvalidData { .. } => "invalid-data",
            Self::InvalidArgument { .. } | Self::InHostCallback => "invalid-argument",
            Self::Forked => "forked",
            Self::Cancelled => "cancelled",
            Self::Host { .. } | Self::HostOpFailed { .. } | Self::HostOpPanicked { .. } => "host",
            Self::Unsupported { .. } => "unsupported",
            Self::OutOfMemory { .. } | Self::OutOfHostMemory { .. } => "out-of-memory",
            Self::Vendor { .. } | Self::DeviceFailure { .. } => "device-failure",
            Self::Timeout { .. } => "timeout",
            Self::ReplicaMismatch { .. } => "replica-mismatch",
            Self::StreamFailed { cause } | Self::ReplicaFailed { cause, .. } => cause.code(),
            Self::Io { .. } | Self::Exchange { .. } => "io",
        }
    }

    /// Whether the device can do no more work, so that a new stream would fail too. After a fault in
    /// a kernel, a vendor's runtime serves that GPU again only in a new process.
    pub fn is_device_lost(&self) -> bool {
        match self {
            Self::DeviceFailure { is_lost, .. } => *is_lost,
            Self::Vendor { library, status, .. } => {
                let is_runtime = library == sdk::Error::HIP || library == sdk::Error::CUDA_DRIVER;
                is_runtime && STICKY_STATUSES.contains(status)
            }
            Self::StreamFailed { cause } | Self::ReplicaFailed { cause, .. } => {
                cause.is_device_lost()
            }
            _ => false,
        }
    }

    /// What a plugin reported about `subject`, where the caller knows no better variant.
    pub(crate) fn from_plugin(subject: impl Display, error: sdk::Error) -> Self {
        let subject = subject.to_string();
        match error {
            sdk::Error::Unsupported(_) | sdk::Error::UnsupportedLayout { .. } => {
                Self::Unsupported { subject, reason: error.to_string() }
            }
            sdk::Error::Vendor { library, call, status, message } => {
                Self::Vendor { subject, library, call, status, message }
            }
            sdk::Error::Panicked(message) => Self::PluginPanicked { subject, message },
            sdk::Error::Timeout(reason) => Self::Timeout { subject, reason },
            sdk::Error::DeviceLost(reason) => {
                Self::DeviceFailure { subject, reason, is_lost: true }
            }
            other => Self::DeviceFailure { subject, reason: other.to_string(), is_lost: false },
        }
    }

    /// Names the thunk that a failure on a device came from.
    pub(crate) fn in_thunk(mut self, thunk: &str) -> Self {
        if let Self::Unsupported { subject, .. }
        | Self::Vendor { subject, .. }
        | Self::DeviceFailure { subject, .. }
        | Self::PluginPanicked { subject, .. }
        | Self::OutOfMemory { subject, .. } = &mut self
        {
            *subject = format!("{thunk} on {subject}");
        }
        self
    }

    /// An [`Error::Host`], which carries a failure of the host's own through the executor.
    pub fn host(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Host { cause: cause.into().into() }
    }

    /// An [`Error::InvalidArgument`], whose message is `subject` followed by `reason`.
    pub fn argument(subject: impl Into<String>, reason: impl Into<String>) -> Self {
        Self::InvalidArgument { subject: subject.into(), reason: reason.into() }
    }

    /// An [`Error::InvalidData`], whose message is `subject` followed by `reason`.
    pub fn data(subject: impl Into<String>, reason: impl Into<String>) -> Self {
        Self::InvalidData { subject: subject.into(), reason: reason.into() }
    }

    /// An [`Error::Unsupported`]: `subject` is valid, but cannot be served.
    pub fn unsupported(subject: impl Into<String>, reason: impl Into<String>) -> Self {
        Self::Unsupported { subject: subject.into(), reason: reason.into() }
    }

    /// An [`Error::InvalidProgram`], as for a host that reads programs in a format of its own.
    pub fn program(place: impl Into<String>, reason: impl Display) -> Self {
        Self::InvalidProgram { place: place.into(), reason: reason.to_string() }
    }

    /// An [`Error::Io`]. The action is a verb, as in `write`.
    pub fn io(action: &'static str, path: &std::path::Path, cause: std::io::Error) -> Self {
        Self::Io { action, path: path.to_owned(), cause: Arc::new(cause) }
    }
}

/// The first items, with commas between them.
pub(crate) fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    const MAX_ITEMS: usize = 16;
    let shown = items.into_iter().take(MAX_ITEMS + 1);
    let mut names: Vec<_> = shown.map(|item| item.to_string()).collect();
    if let Some(extra) = names.get_mut(MAX_ITEMS) {
        "...".clone_into(extra);
    }
    names.join(", ")
}

fn empty_registry_fix(has_built_in_plugins: bool) -> &'static str {
    if has_built_in_plugins {
        "get the built-in plugins from `Registry::discover()`, or add one with `register` or `load` \
         (for the command, leave out `--no-builtin`, or give `--plugin`)"
    } else {
        "enable the `cpu`, `rocm` or `cuda` feature of stream-executor, or name a plugin library \
         in STREAM_EXECUTOR_PLUGINS, and then use `Registry::discover()`"
    }
}

fn reasons(passed_over: &[PassedOver]) -> String {
    passed_over.iter().map(|passed| format!("\n  {passed}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_build_without_plugins_is_told_to_enable_a_feature() {
        let message = Error::EmptyRegistry.to_string();
        let has_plugins = cfg!(any(feature = "cpu", feature = "cuda", feature = "rocm"));
        assert_eq!(message.contains("feature"), !has_plugins, "{message}");
        assert!(message.contains("Registry::discover()"), "{message}");
    }
}
