"""Turns one of Dynamo's graphs into an ONNX model, through PyTorch's own exporter."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import torch
from torch import Tensor, fx, nn
from torch.multiprocessing.reductions import StorageWeakRef

from .._arrays import OUR_TYPES

#: The first with `Attention` and `RMSNormalization`.
_OPSET = 23


class Refusal(Exception):
    """Why a graph stays with PyTorch."""


@dataclass(frozen=True)
class _Result:
    """One of a graph's results, as Dynamo has seen it."""

    dtype: torch.dtype
    device: torch.device
    #: Its axes from the outermost in memory to the innermost, unless that is their own order.
    order: list[int] | None

    def restore(self, output: Any) -> Tensor:
        """The model's output, placed and laid out as the code after the graph expects."""
        tensor = torch.as_tensor(output, device=self.device)
        if self.order is None:
            return tensor
        inverse = [self.order.index(axis) for axis in range(len(self.order))]
        return tensor.permute(self.order).contiguous().permute(inverse)


@dataclass(frozen=True)
class Exported:
    #: Each weight is external data, whose location is its name.
    model: bytes
    #: The index among the graph's arguments of each input, and of each weight.
    inputs: dict[str, int]
    weights: dict[str, int]
    #: Each of the graph's results in order, with the name of the model's output for it.
    results: list[tuple[str, _Result]]

    def results_of(self, outputs: Mapping[str, Any]) -> tuple[Tensor, ...]:
        return tuple(result.restore(outputs[name]) for name, result in self.results)


@dataclass(frozen=True)
class _Size:
    """An argument that is the length of an axis of another."""

    index: int
    axis: int


class _TensorsOnly(nn.Module):  # type: ignore[misc, unused-ignore]
    """The graph as a function of its tensors alone."""

    def __init__(self, graph: fx.GraphModule, indices: list[int], sizes: dict[int, _Size]) -> None:
        super().__init__()
        self.graph = graph
        self.indices = indices
        self.sizes = sizes

    def forward(self, tensors: list[Tensor]) -> Any:
        arguments: dict[int, Any] = dict(zip(self.indices, tensors, strict=True))
        for index, size in self.sizes.items():
            arguments[index] = arguments[size.index].shape[size.axis]
        return self.graph(*(arguments[index] for index in range(len(arguments))))


def _is_weight(example: Any) -> bool:
    """Dynamo marks the parameters and buffers that it has made arguments."""
    is_marked = getattr(example, "_dynamo_static_input_type", None) is not None
    return is_marked or isinstance(example, nn.Parameter)


def _result_like(example: Any) -> _Result:
    if not isinstance(example, Tensor):
        raise Refusal("one of its results is no tensor")
    if example.requires_grad:
        raise Refusal("it needs gradients; for inference, call it under `torch.no_grad()`")
    # The strides may be symbols, of which the lengths of this first call stand in here.
    strides = [it.node.hint if isinstance(it, torch.SymInt) else it for it in example.stride()]
    if None in strides:
        raise Refusal("the shape of one of its results depends on data")
    order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
    is_in_order = order == sorted(order) or 0 in strides
    return _Result(example.dtype, example.device, None if is_in_order else order)


def _refuse_views(arguments: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """Each of our results has memory of its own, so a later write through a view would be lost."""
    seen = {StorageWeakRef(it.untyped_storage()) for it in arguments}
    for result in results:
        storage = StorageWeakRef(result.untyped_storage())
        if storage in seen:
            raise Refusal("one of its results is a view of an argument, or of another result")
        seen.add(storage)


def _refuse_change_of_grad_mode(graph: fx.GraphModule) -> None:
    changes = graph.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if changes and changes[-1].args[0] != torch.is_grad_enabled():
        raise Refusal("it leaves gradients turned on or off")


def _first_line(error: BaseException) -> str:
    """The first line of the innermost cause, which the exporter wraps in errors of its own."""
    while error.__cause__ is not None:
        error = error.__cause__
    line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {line}"


class Exporter:
    """Notes what Dynamo knows of a graph, which it forgets once the backend has returned."""

    def __init__(self, graph: fx.GraphModule, examples: Sequence[Any]) -> None:
        self._graph = graph
        traced = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
        self._indices = [index for index, it in enumerate(traced) if isinstance(it, Tensor)]
        self._weights = {index for index in self._indices if _is_weight(examples[index])}
        self._open_axes: dict[int, list[int]] = {index: [] for index in self._indices}
        symbols = {}
        for index in self._indices:
            if str(traced[index].dtype).removeprefix("torch.") not in OUR_TYPES:
                raise Refusal(f"it has a tensor of {traced[index].dtype}")
            for axis, length in enumerate(traced[index].shape):
                if isinstance(length, torch.SymInt):
                    symbols[str(length)] = _Size(index, axis)
                    self._open_axes[index].append(axis)
        self._sizes = {}
        for index, value in enumerate(traced):
            if index not in self._open_axes:
                if str(value) not in symbols:
                    raise Refusal("one of its arguments is a number that changes between calls")
                self._sizes[index] = symbols[str(value)]
        (returned,) = graph.graph.output_node().args
        results = [getattr(it, "meta", {}).get("example_value") for it in returned]
        self._results = [_result_like(it) for it in results]
        _refuse_views([traced[index] for index in self._indices], results)
        _refuse_change_of_grad_mode(graph)

    def __call__(self, arguments: Sequence[Any]) -> Exported:
        model = self._to_onnx([arguments[index].detach() for index in self._indices])
        graph = model.graph
        if len(graph.input) != len(self._indices) or len(graph.output) != len(self._results):
            raise Refusal("the exporter has changed its arguments or its results")
        for port, result in zip(graph.output, self._results, strict=True):
            found = onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)
            if f"torch.{found.name}" != str(result.dtype):
                raise Refusal(f"the exporter gives {found} for a result of {result.dtype}")

        inputs = {}
        weights = {}
        for port, index in list(zip(graph.input, self._indices, strict=True)):
            if index not in self._weights:
                inputs[port.name] = index
                continue
            weights[port.name] = index
            weight = graph.initializer.add(name=port.name, dims=arguments[index].shape)
            weight.data_type = port.type.tensor_type.elem_type
            weight.data_location = onnx.TensorProto.EXTERNAL
            weight.external_data.add(key="location", value=port.name)
            graph.input.remove(port)
        results = list(zip((port.name for port in graph.output), self._results, strict=True))
        return Exported(model.SerializeToString(), inputs, weights, results)

    def _to_onnx(self, tensors: list[Tensor]) -> onnx.ModelProto:
        module = _TensorsOnly(self._graph, self._indices, self._sizes).eval()
        shapes = [dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in self._open_axes.values()]
        try:
            with warnings.catch_warnings():
                # They are about the exporter's own use of PyTorch, which the caller cannot change.
                warnings.simplefilter("ignore")
                program = torch.export.export(module, (tensors,), dynamic_shapes=(shapes,))
                exported = torch.onnx.export(program, opset_version=_OPSET, verbose=False)
        except Exception as error:
            raise Refusal(f"the exporter fails on it ({_first_line(error)})") from error
        assert exported is not None
        assert exported.exported_program is not None
        if exported.exported_program.graph_signature.user_inputs_to_mutate:
            raise Refusal("it changes one of its arguments in place")
        model: onnx.ModelProto = exported.model_proto
        return model
