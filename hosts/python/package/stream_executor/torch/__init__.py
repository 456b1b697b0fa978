"""A backend for `torch.compile`, for inference.

    fast = torch.compile(module, backend="stream_executor")

Its `options` are the keyword arguments of `stream_executor.load`. The device is by default that of
the tensors. A graph that we cannot take stays with PyTorch, with one warning that says why.

A change to a weight is seen, and builds the plans again. PyTorch does not record a write through
`weight.data`, or to a tensor that was made in inference mode, so such a weight stays frozen.
"""

import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from .. import errors
from .._model import Model, load
from ._export import Exported, Exporter, Refusal

_OPTIONS = ("device", "precision", "tuning_budget", "deterministic", "max_shapes")


class FallbackWarning(UserWarning):
    """A graph stays with PyTorch."""


@dataclass
class _Loaded:
    """A model with one set of weights."""

    model: Model
    stamp: list[int]
    #: Each removes this entry when its weight is freed.
    watchers: list[weakref.ref[Tensor]]


def _stamp_of(weights: Sequence[Tensor]) -> list[int]:
    """Numbers that change when a weight is written or is given other memory."""
    try:
        versions = [weight._version for weight in weights]
    except RuntimeError:
        versions = [0 if weight.is_inference() else weight._version for weight in weights]
    return versions + list(map(Tensor.data_ptr, weights))


def _device_of(tensors: Sequence[Tensor]) -> str:
    gpus = {tensor.device for tensor in tensors if not tensor.is_cpu}
    if not gpus:
        return "cpu"
    if len(gpus) > 1 or (gpu := gpus.pop()).type != "cuda":
        raise Refusal("its tensors are not on one GPU or the CPU")
    return f"{'rocm' if torch.version.hip else 'cuda'}:{gpu.index}"


class _Compiled:
    """One of Dynamo's graphs. It is exported at its first call, outside Dynamo's own tracing."""

    def __init__(self, graph: fx.GraphModule, exporter: Exporter, options: dict[str, Any]) -> None:
        self._graph = graph
        self._exporter = exporter
        self._options = options
        self._exported: Exported | None = None
        # Dynamo gives modules of one class one graph, with their weights among its arguments.
        self._loaded: dict[tuple[int, ...], _Loaded] = {}
        # The entry that was used last, by the `id` of its first weight.
        self._guesses = weakref.WeakValueDictionary[int, _Loaded]()
        self._is_refused = False
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> Any:
        if not self._is_refused:
            try:
                return self._run(arguments)
            except (Refusal, errors.UnsupportedError) as reason:
                self._is_refused = True
                self._loaded.clear()
                _warn(reason)
        return self._graph(*arguments)

    def _run(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        with self._lock:
            if self._exported is None:
                self._exported = self._exporter(arguments)
        exported = self._exported
        inputs = {name: arguments[place] for name, place in exported.inputs.items()}
        # Weights seldom change. So the run starts on a guess by the first one, and all of them are
        # checked while a GPU is already at work.
        places = exported.weights.values()
        first = next((id(arguments[place]) for place in places), 0)
        guess = self._guesses.get(first)
        outputs = guess.model.run(inputs) if guess else {}
        weights = [arguments[place] for place in places]
        stamp = _stamp_of(weights)
        if guess and guess.stamp == stamp:
            return exported.results_of(outputs)

        del guess
        key = tuple(map(id, weights))
        with self._lock:
            if key not in self._loaded or self._loaded[key].stamp != stamp:
                # The old plans go first, so that the device never holds both.
                self._loaded.pop(key, None)
                model = self._load(exported, arguments)
                watchers = [
                    weakref.ref(it, lambda _: self._loaded.pop(key, None)) for it in weights
                ]
                self._loaded[key] = _Loaded(model, stamp, watchers)
            loaded = self._guesses[first] = self._loaded[key]
        return exported.results_of(loaded.model.run(inputs))

    def _load(self, exported: Exported, arguments: Sequence[Any]) -> Model:
        weights = {name: arguments[place] for name, place in exported.weights.items()}
        tensors = [it for it in arguments if isinstance(it, Tensor)]
        options: dict[str, Any] = {"device": _device_of(tensors)} | self._options
        return load(exported.model, weights=weights, **options)


def _warn(reason: object) -> None:
    message = f"stream_executor leaves a graph to PyTorch: {reason}"
    warnings.warn(message, FallbackWarning, stacklevel=2)


def backend(
    graph: fx.GraphModule, example_inputs: Sequence[Any], options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """What `torch.compile` calls for each graph."""
    for name in options or {}:
        if name not in _OPTIONS:
            raise errors.InvalidArgumentError(f"{name!r} is no option; there are {_OPTIONS}")
    eager: Callable[..., Any] = graph.forward
    # Dynamo compiles again if the mode or a tensor's `requires_grad` changes.
    if torch.is_grad_enabled() and any(
        getattr(it, "requires_grad", False) for it in example_inputs
    ):
        _warn("it needs gradients; for inference, call it under `torch.no_grad()`")
        return eager
    try:
        return _Compiled(graph, Exporter(graph, example_inputs), options or {})
    except Refusal as reason:
        _warn(reason)
        return eager
