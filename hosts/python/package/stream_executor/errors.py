"""An exception class for each error code. A message gives the cause and the fix."""


class Error(Exception):
    """The base of all our exceptions."""

    #: The code that the command and the Rust API have for it too.
    code: str


class EmptyRegistryError(Error):
    """No plugin is registered."""

    code = "empty-registry"


class UnknownPlatformError(Error, ValueError):
    """No plugin has that platform."""

    code = "unknown-platform"


class PlatformUnavailableError(Error):
    """The platform's driver or runtime does not work here."""

    code = "platform-unavailable"


class NoSuchDeviceError(Error, ValueError):
    """The platform has no device of that number."""

    code = "no-such-device"


class KindNotRegisteredError(Error):
    """No plugin provides that kind of op on the platform."""

    code = "kind-not-registered"


class UnknownProviderError(Error):
    """The provider that was named is not there."""

    code = "unknown-provider"


class AmbiguousProviderError(Error):
    """Several providers serve a kind, and one has to be named."""

    code = "ambiguous-provider"


class ProviderUnavailableError(Error):
    """A vendor's library is missing, or cannot serve this GPU."""

    code = "provider-unavailable"


class PluginLoadError(Error):
    """A plugin could not be loaded."""

    code = "plugin-load"


class AbiMismatchError(Error):
    """A plugin was built for another ABI."""

    code = "abi-mismatch"


class PluginPanicError(Error):
    """A plugin has a bug."""

    code = "plugin-panic"


class InvalidProgramError(Error, ValueError):
    """A model or a program is wrong."""

    code = "invalid-program"


class InvalidDataError(Error, ValueError):
    """An input, a weight or its file is wrong."""

    code = "invalid-data"


class InvalidArgumentError(Error, ValueError):
    """An argument does not fit the call."""

    code = "invalid-argument"


class UnsupportedError(Error):
    """A valid op or model cannot be run here."""

    code = "unsupported"


class OutOfMemoryError(Error, MemoryError):
    """The device or the host has too little memory."""

    code = "out-of-memory"


class DeviceFailureError(Error):
    """The device or a vendor's library failed."""

    code = "device-failure"


class ReplicaTimeoutError(Error):
    """A replica waited too long for another."""

    code = "timeout"


class ReplicaMismatchError(Error):
    """The processes of a job run different programs."""

    code = "replica-mismatch"


class ForkedError(Error):
    """This process is a child of `fork`."""

    code = "forked"


class CancelledError(Error):
    """An initialize was stopped."""

    code = "cancelled"


class HostError(Error):
    """The host's own code failed."""

    code = "host"


class FileError(Error, OSError):
    """A file cannot be read or written."""

    code = "io"


_CLASSES = {kind.code: kind for kind in Error.__subclasses__()}


def _from_code(code: str, message: str) -> Error:
    return _CLASSES[code](message)
