"""Our execution provider for ONNX Runtime 1.24 or later.

    session = stream_executor.onnxruntime.InferenceSession("model.onnx", device="auto")

It takes the nodes that it supports, and ONNX Runtime runs the rest.
"""

import os
import threading
from typing import Any

import onnxruntime

from . import _native, errors

NAME = "StreamExecutorExecutionProvider"
_registering = threading.Lock()


def library_path() -> str:
    """The file for `onnxruntime.register_execution_provider_library`."""
    return _native.__file__


def ep_devices() -> list[Any]:
    """The provider's `OrtEpDevice`s, the best first. It is registered if it has not been."""
    if not hasattr(onnxruntime, "register_execution_provider_library"):
        raise errors.UnsupportedError(
            f"the provider needs ONNX Runtime 1.24 or later, and this is {onnxruntime.__version__}; "
            "upgrade that"
        )
    with _registering:
        if all(device.ep_name != NAME for device in onnxruntime.get_ep_devices()):
            onnxruntime.register_execution_provider_library(NAME, library_path())
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == NAME]


def _stop_spinning(options: Any) -> None:
    """ONNX Runtime's idle threads would take the cores from ours. A caller's own choice stands."""
    key = "session.intra_op.allow_spinning"
    try:
        options.get_session_config_entry(key)
    except RuntimeError:
        options.add_session_config_entry(key, "0")


def InferenceSession(
    path_or_bytes: str | bytes | os.PathLike[str],
    sess_options: Any = None,
    device: str = "auto",
    **provider_options: str | float | bool,
) -> Any:
    """An `onnxruntime.InferenceSession` with our provider first.

    Args:
        sess_options: An `onnxruntime.SessionOptions`. The provider is added to it.
        device: `auto`, a platform such as `cpu`, or a device such as `rocm:1`.
        provider_options: `precision`, `tuning_budget`, `deterministic`, `winograd` and
            `max_shapes`, as for `stream_executor.load`.
    """
    name = _native.resolve_device(device)
    offered = ep_devices()
    # ONNX Runtime lists at most eight. Any other is reached through the option `device`.
    listed = next((it for it in offered if it.ep_metadata["device"] == name), offered[-1])
    options = {key: str(value) for key, value in provider_options.items()} | {"device": name}
    sess_options = sess_options or onnxruntime.SessionOptions()
    if name.startswith("cpu:"):
        _stop_spinning(sess_options)
    sess_options.add_provider_for_devices([listed], options)
    # By default, a session that fails starts again on ONNX Runtime's CPU.
    return onnxruntime.InferenceSession(path_or_bytes, sess_options, enable_fallback=False)
