"""Turns one of Dynamo's graphs into an ONNX model, through PyTorch's own exporter."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import torch
from torch import Tensor, fx, nn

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

    def of(self, output: Any) -> Tensor:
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
    #: The place among the graph's arguments of each input, and of each weight.
    inputs: dict[str, int]
    weights: dict[str, int]
    #: Each of the graph's results in order, with the name of the model's output for it.
    results: list[tuple[str, _Result]]

    def results_of(self, outputs: Mapping[str, Any]) -> tuple[Tensor, ...]:
        return tuple(result.of(outputs[name]) for name, result in self.results)


@dataclass(frozen=True)
class _Size:
    """An argument that is the length of an axis of another."""

    place: int
    axis: int


class _OfTensors(nn.Module):  # type: ignore[misc, unused-ignore]
    """The graph as a function of its tensors alone."""

    def __init__(self, graph: fx.GraphModule, places: list[int], sizes: dict[int, _Size]) -> None:
        super().__init__()
        self.graph = graph
        self.places = places
        self.sizes = sizes

    def forward(self, tensors: list[Tensor]) -> Any:
        arguments: dict[int, Any] = dict(zip(self.places, tensors, strict=True))
        for place, size in self.sizes.items():
            arguments[place] = arguments[size.place].shape[size.axis]
        return self.graph(*(arguments[place] for place in range(len(arguments))))


def _is_weight(example: Any) -> bool:
    """Dynamo marks the parameters and buffers that it has made arguments."""
    is_marked = getattr(example, "_dynamo_static_input_type", None) is not None
    return is_marked or isinstance(example, nn.Parameter)


def _result_like(example: Any) -> _Result:
    if not isinstance(example, Tensor):
        raise Refusal("one of its results is no tensor")
    # The strides may be symbols, of which the lengths of this first call stand in here.
    strides = [it.node.hint if isinstance(it, torch.SymInt) else it for it in example.stride()]
    if None in strides:
        raise Refusal("the shape of one of its results depends on data")
    order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
    is_in_order = order == sorted(order) or 0 in strides
    return _Result(example.dtype, example.device, None if is_in_order else order)


def _first_line(error: BaseException) -> str:
    """Of the error that an exporter's own has wrapped."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


class Exporter:
    """Notes what Dynamo knows of a graph, which it forgets once the backend has returned."""

    def __init__(self, graph: fx.GraphModule, examples: Sequence[Any]) -> None:
        self._graph = graph
        traced = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
        self._places = [place for place, it in enumerate(traced) if isinstance(it, Tensor)]
        self._weights = {place for place in self._places if _is_weight(examples[place])}
        self._open_axes: dict[int, list[int]] = {place: [] for place in self._places}
        symbols = {}
        for place in self._places:
            if str(traced[place].dtype).removeprefix("torch.") not in OUR_TYPES:
                raise Refusal(f"it has a tensor of {traced[place].dtype}")
            for axis, length in enumerate(traced[place].shape):
                if isinstance(length, torch.SymInt):
                    symbols[str(length)] = _Size(place, axis)
                    self._open_axes[place].append(axis)
        self._sizes = {}
        for place, value in enumerate(traced):
            if place not in self._open_axes:
                if str(value) not in symbols:
                    raise Refusal("one of its arguments is a number that changes between calls")
                self._sizes[place] = symbols[str(value)]
        (returned,) = graph.graph.output_node().args
        self._results = [
            _result_like(getattr(it, "meta", {}).get("example_value")) for it in returned
        ]

    def __call__(self, arguments: Sequence[Any]) -> Exported:
        model = self._to_onnx([arguments[place].detach() for place in self._places])
        graph = model.graph
        if len(graph.input) != len(self._places) or len(graph.output) != len(self._results):
            raise Refusal("the exporter has changed its arguments or its results")
        for port, result in zip(graph.output, self._results, strict=True):
            found = onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)
            if f"torch.{found.name}" != str(result.dtype):
                raise Refusal(f"the exporter gives {found} for a result of {result.dtype}")

        inputs = {}
        weights = {}
        for port, place in list(zip(graph.input, self._places, strict=True)):
            if place not in self._weights:
                inputs[port.name] = place
                continue
            weights[port.name] = place
            weight = graph.initializer.add(name=port.name, dims=arguments[place].shape)
            weight.data_type = port.type.tensor_type.elem_type
            weight.data_location = onnx.TensorProto.EXTERNAL
            weight.external_data.add(key="location", value=port.name)
            graph.input.remove(port)
        results = list(zip((port.name for port in graph.output), self._results, strict=True))
        return Exported(model.SerializeToString(), inputs, weights, results)

    def _to_onnx(self, tensors: list[Tensor]) -> onnx.ModelProto:
        module = _OfTensors(self._graph, self._places, self._sizes).eval()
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
