"""How each framework lends a model its arrays, and gets the results.

A framework is looked at only once one of its arrays is given, so none is imported here.
"""

import functools
import sys
from collections.abc import Sequence
from typing import Any

from . import _arrays, _native, errors
from ._native import Array

#: DLPack's device types of the host's memory: plain, and pinned by CUDA or by ROCm.
_HOST_TYPES = (1, 3, 11)


class Framework:
    """NumPy, and the base of the others."""

    #: Of the frameworks among a run's inputs, the one with the highest rank gets the outputs.
    rank = 0
    #: Whether its arrays are on a device, and are written on streams of its own.
    has_streams = False

    def lend(self, model: _native.Model, name: str, value: Any, dtype: str | None) -> Array:
        """`value` as an input. On the host it is converted to `dtype`."""
        return _arrays.lend(name, value, dtype)

    def stream(self, example: Any) -> tuple[int, object] | None:
        """The stream to run on, if it is not the model's own. `example` is one of the inputs."""
        return None

    def allocate(
        self, model: _native.Model, example: Any, dtype: str, shape: Sequence[int]
    ) -> tuple[Any, Array]:
        """An output, and the same memory as an `Array`."""
        result = _arrays.empty(dtype, shape)
        return result, _arrays.view(result, dtype)

    def finish(self, model: _native.Model, result: Any) -> Any:
        """What the caller gets for an output, once the run is enqueued."""
        return result


class OurArrays(Framework):
    rank = 2

    def lend(self, model: _native.Model, name: str, value: Any, dtype: str | None) -> Array:
        assert isinstance(value, Array)
        return value

    def allocate(
        self, model: _native.Model, example: Any, dtype: str, shape: Sequence[int]
    ) -> tuple[Any, Array]:
        result = model.empty(dtype, shape)
        return result, result


class AnyOnDevice(OurArrays):
    """A producer of DLPack whose stream is unknown. It makes its arrays ready on ours."""

    rank = 3
    has_streams = True

    def lend(self, model: _native.Model, name: str, value: Any, dtype: str | None) -> Array:
        _require_device(model, name, tuple(value.__dlpack_device__()))
        return model.adopt(value.__dlpack__(stream=model.stream_handle()))

    def finish(self, model: _native.Model, result: Any) -> Any:
        # The producer may write its arrays as soon as the run returns.
        model.synchronize()
        return result


class JaxOnDevice(AnyOnDevice):
    def finish(self, model: _native.Model, result: Any) -> Any:
        return sys.modules["jax"].numpy.from_dlpack(result)


class JaxOnHost(Framework):
    rank = 1

    def finish(self, model: _native.Model, result: Any) -> Any:
        jax = sys.modules["jax"]
        return jax.device_put(result, jax.devices("cpu")[0])


class Torch(Framework):
    def allocate(
        self, model: _native.Model, example: Any, dtype: str, shape: Sequence[int]
    ) -> tuple[Any, Array]:
        torch = sys.modules["torch"]
        element = getattr(torch, _arrays.TYPE_NAMES[dtype])
        result = torch.empty(shape, dtype=element, device=example.device)
        return result, self.lend(model, "an output", result, dtype)


class TorchOnHost(Torch):
    rank = 1

    def lend(self, model: _native.Model, name: str, value: Any, dtype: str | None) -> Array:
        return _lend_tensor(name, value, dtype)


class TorchOnDevice(Torch):
    rank = 3
    has_streams = True

    def lend(self, model: _native.Model, name: str, value: Any, dtype: str | None) -> Array:
        # `__dlpack__` would order the tensor with a stream. We run on its own, and save that.
        return model.adopt(sys.modules["torch"].utils.dlpack.to_dlpack(value.detach()))

    def stream(self, example: Any) -> tuple[int, object]:
        cuda = sys.modules["torch"].cuda
        _refuse_capture(cuda.is_current_stream_capturing())
        stream = cuda.current_stream(example.device)
        return stream.cuda_stream, stream


class CuPy(Framework):
    rank = 3
    has_streams = True

    def lend(self, model: _native.Model, name: str, value: Any, dtype: str | None) -> Array:
        if any(stride < 0 for stride in value.strides):
            value = value.copy()
        # A stream of -1 asks for no ordering, since we run on CuPy's own.
        return model.adopt(value.__dlpack__(stream=-1))

    def stream(self, example: Any) -> tuple[int, object]:
        stream = sys.modules["cupy"].cuda.get_current_stream(example.device.id)
        _refuse_capture(stream.is_capturing())
        return stream.ptr, stream

    def allocate(
        self, model: _native.Model, example: Any, dtype: str, shape: Sequence[int]
    ) -> tuple[Any, Array]:
        with example.device:
            result = sys.modules["cupy"].empty(tuple(shape), _arrays.numpy_type(dtype))
        return result, self.lend(model, "an output", result, dtype)


def _lend_tensor(name: str, tensor: Any, dtype: str | None) -> Array:
    """A PyTorch tensor, on the host."""
    torch = sys.modules["torch"]
    if dtype == "bf16" and tensor.is_floating_point():
        tensor = tensor.bfloat16()
    if tensor.dtype != torch.bfloat16:
        return _arrays.lend(name, tensor.numpy(force=True), dtype)
    if dtype not in ("bf16", None):
        return _arrays.lend(name, tensor.float().numpy(force=True), dtype)
    # NumPy has no bf16 of its own.
    return _arrays.view(tensor.detach().contiguous().view(torch.int16).numpy(force=True), "bf16")


def _require_device(model: _native.Model, name: str, device: tuple[int, ...]) -> None:
    if device != model.dlpack_device:
        raise errors.InvalidArgumentError(
            f"`{name}` is on the DLPack device {device}, and the model on {model.device}; "
            "move it there, or to the host"
        )


def _refuse_capture(is_capturing: bool) -> None:
    if is_capturing:
        raise errors.InvalidArgumentError(
            "the stream is being captured; run the model outside the capture, since it replays "
            "a graph of its own"
        )


NUMPY = Framework()
_ON_HOST = {"torch": TorchOnHost(), "jax": JaxOnHost()}
_ON_DEVICE = {"torch": TorchOnDevice(), "jax": JaxOnDevice(), "cupy": CuPy()}
_OURS = OurArrays()
_ANY_ON_DEVICE = AnyOnDevice()


@functools.lru_cache(maxsize=64)
def _package_of(kind: type) -> str:
    """The package of the array class that `kind` is or extends."""
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    if "jaxlib" in packages:
        return "jax"
    return next((it for it in ("numpy", "torch", "cupy", "jax") if it in packages), "")


def framework_of(value: Any) -> Framework:
    kind: type = type(value)
    if kind is Array:
        return _OURS
    package = _package_of(kind)
    if package == "numpy" or not hasattr(value, "__dlpack_device__"):
        return NUMPY
    is_on_host = value.is_cpu if package == "torch" else value.__dlpack_device__()[0] in _HOST_TYPES
    return _ON_HOST.get(package, NUMPY) if is_on_host else _ON_DEVICE.get(package, _ANY_ON_DEVICE)


def receiver_of(first: Framework, second: Framework) -> Framework:
    """Which of two frameworks among a run's inputs gets its outputs."""
    if first.has_streams and second.has_streams and first is not second:
        raise errors.InvalidArgumentError(
            "the inputs on the device are of two frameworks; convert them to one with `from_dlpack`"
        )
    return second if second.rank > first.rank else first


def lend_on_host(name: str, value: Any) -> Array:
    """An array in the host's memory, with its own type."""
    kind: type = type(value)
    if _package_of(kind) == "torch":
        return _lend_tensor(name, value, None)
    return _arrays.lend(name, value)
