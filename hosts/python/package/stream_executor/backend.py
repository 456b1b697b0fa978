"""A backend for `onnx.backend`, so that ONNX's own test runner can score us.

tests = onnx.backend.test.BackendTest(stream_executor.backend, __name__)
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from ._machine import devices
from ._model import Model, load


def _our_name(device: str) -> str:
    """ONNX says `CUDA` or `CUDA:1` for any GPU."""
    kind, separator, ordinal = device.lower().partition(":")
    if kind == "cuda" and any(it.name.startswith("rocm:") for it in devices()):
        kind = "rocm"
    return kind + separator + ordinal


class Prepared(BackendRep):
    def __init__(self, model: Model, input_names: Sequence[str]) -> None:
        self.model = model
        self._input_names = input_names

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes the inputs by name or in order. The outputs can be had in both ways."""
        if isinstance(inputs, np.ndarray):
            inputs = [inputs]
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(self._input_names, inputs, strict=True))
        outputs = self.model.run(inputs)
        names = [port.name for port in self.model.outputs]
        return namedtupledict("Outputs", names)(*(outputs[name] for name in names))


class StreamExecutorBackend(Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        """`kwargs` are those of `stream_executor.load`."""
        defaults = {tensor.name for tensor in model.graph.initializer}
        names = [port.name for port in model.graph.input if port.name not in defaults]
        return Prepared(load(model.SerializeToString(), _our_name(device), **kwargs), names)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        ports = [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
            )
            for name, array in arrays.items()
        ]
        results = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
        version = kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], "node", ports, results),
            opset_imports=[onnx.helper.make_opsetid("", version)],
        )
        return cls.prepare(model, device, **kwargs).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        name = _our_name(device)
        usable = (it.name for it in devices() if it.problem is None)
        return any(name in (it, it.partition(":")[0]) for it in usable)


prepare = StreamExecutorBackend.prepare
run_model = StreamExecutorBackend.run_model
run_node = StreamExecutorBackend.run_node
supports_device = StreamExecutorBackend.supports_device
is_compatible = StreamExecutorBackend.is_compatible
