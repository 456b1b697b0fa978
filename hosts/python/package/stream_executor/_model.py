"""Loads a model, and runs it."""

import os
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from . import _native, errors
from ._frameworks import NUMPY, framework_of, lend_on_host, receiver_of
from ._native import Array

File = str | os.PathLike[str]


@dataclass(frozen=True)
class Port:
    """An input or an output, as the model declares it."""

    name: str
    #: Such as `f32` or `i64`.
    dtype: str | None
    #: An open axis is its name, or `None`.
    shape: list[int | str | None] | None


class Model:
    """A model on a device. Threads may share it."""

    def __init__(self, native: _native.Model) -> None:
        self._native = native
        self.inputs = [Port(**fields) for fields in native.inputs]
        self.outputs = [Port(**fields) for fields in native.outputs]
        self._input_types = {port.name: port.dtype for port in self.inputs}

    @property
    def device(self) -> str:
        """Its device, such as `rocm:0`."""
        return self._native.device

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Runs it once. The first run at a new shape builds the plans for that shape.

        The outputs are arrays of the inputs' framework. For arrays on the host it waits for them.
        For PyTorch's and CuPy's on the device, it only enqueues on their current stream.
        """
        if not hasattr(inputs, "items"):
            raise errors.InvalidArgumentError(
                f"give the inputs as a dict, by their names {list(self._input_types)}"
            )
        native = self._native
        lent = []
        receiver = NUMPY
        example = None
        for name, value in inputs.items():
            if name not in self._input_types:
                raise errors.InvalidArgumentError(
                    f"{name!r} is no input of the model, which has {list(self._input_types)}"
                )
            framework = framework_of(value)
            lent.append((name, framework.lend(native, name, value, self._input_types[name])))
            if receiver_of(receiver, framework) is not receiver:
                receiver = framework
                example = value

        stream = receiver.stream(example)
        planned = native.plan(lent, stream)
        outputs = [receiver.allocate(native, example, dtype, shape) for dtype, shape in planned]
        native.execute(lent, [array for _, array in outputs], stream)
        return {
            port.name: receiver.finish(native, result)
            for port, (result, _) in zip(self.outputs, outputs, strict=True)
        }

    def upload(self, value: Any) -> Array:
        """A copy of an array on its device. A run that is given one keeps its outputs there too."""
        return self._native.upload(lend_on_host("the array", value))

    def synchronize(self) -> None:
        """Waits for the runs that have left `Array`s on the device."""
        self._native.synchronize()

    def __repr__(self) -> str:
        inputs = ", ".join(port.name for port in self.inputs)
        outputs = ", ".join(port.name for port in self.outputs)
        return f"Model({inputs} -> {outputs}, on {self.device})"


def _require(is_right: bool, name: str, value: object, wanted: str) -> None:
    if not is_right:
        raise errors.InvalidArgumentError(f"`{name}` is {reprlib.repr(value)}; give {wanted}")


def load(
    model: File | bytes | bytearray | memoryview,
    device: str = "auto",
    *,
    weights: File | Sequence[File] | Mapping[str, Any] | None = None,
    precision: Literal["model", "f16", "bf16"] = "model",
    tuning_budget: float = 30,
    deterministic: bool = False,
    winograd: bool = True,
    max_shapes: int = 16,
) -> Model:
    """Opens an ONNX model, given as a file or as bytes, or a program's `.json` file.

    Args:
        device: `auto`, a platform such as `cpu`, or a device such as `rocm:1`.
        weights: Safetensors files, or arrays on the host by name. They are a program's constants
            and first state. For a model in bytes they are its external data, by location.
        precision: The type that an `f32` ONNX model is computed in.
        tuning_budget: The seconds to spend on trying algorithms out.
        deterministic: Whether to give the same bits on every run, with no tuning.
        winograd: Whether convolutions may use Winograd's method, which spreads a NaN or a huge
            pixel past its windows.
        max_shapes: How many shapes of an ONNX model's inputs to keep the plans of.
    """
    if isinstance(model, bytearray | memoryview):
        model = bytes(model)
    _require(isinstance(model, str | bytes | os.PathLike), "model", model, "a path or bytes")
    _require(isinstance(device, str), "device", device, 'a name, such as "auto" or "rocm:0"')
    _require(isinstance(precision, str), "precision", precision, '"model", "f16" or "bf16"')
    _require(isinstance(tuning_budget, int | float), "tuning_budget", tuning_budget, "seconds")
    _require(isinstance(max_shapes, int) and max_shapes > 0, "max_shapes", max_shapes, "1 or more")
    weights = weights or ()

    is_program = not isinstance(model, bytes) and Path(model).suffix.lower() == ".json"
    if is_program and precision != "model":
        raise errors.InvalidArgumentError("a program has its own types; leave `precision` out")
    if weights and not is_program and not isinstance(model, bytes):
        raise errors.InvalidArgumentError("an ONNX file has its own weights; leave `weights` out")

    files: Sequence[File] = ()
    arrays = []
    if isinstance(weights, Mapping):
        arrays = [(name, lend_on_host(name, value)) for name, value in weights.items()]
    else:
        files = [weights] if isinstance(weights, str | os.PathLike) else weights
    settings = {
        "is_program": is_program,
        "weight_files": files,
        "weights": arrays,
        "device": device,
        "precision": precision,
        "tuning_budget": tuning_budget,
        "deterministic": bool(deterministic),
        "winograd": bool(winograd),
        "max_shapes": max_shapes,
    }
    return Model(_native.Model(model, settings))
