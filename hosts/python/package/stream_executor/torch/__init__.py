"""A backend for `torch.compile`, for inference.

    fast = torch.compile(module, backend="stream_executor")

Its `options` are the keyword arguments of `stream_executor.load`. The device is by default that of
the tensors. A graph that we cannot take stays with PyTorch, with one warning that says why.

A model has its own copy of the weights. It is built again after a change that PyTorch records. To any
other change the weights are frozen until `refresh` is called.
"""

import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import errors
from .._model import Model, load

try:
    from ._export import Exported, Exporter, Refusal
except ModuleNotFoundError as missing:
    raise errors.UnsupportedError(
        f"the backend needs `{missing.name}`; install the packages onnx and onnxscript"
    ) from missing

_OPTIONS = ("device", "precision", "tuning_budget", "deterministic", "winograd", "max_shapes")
#: A graph stays with PyTorch once this many of its models in a row were outdated at their next call.
_MAX_WASTED_MODELS = 3


class FallbackWarning(UserWarning):
    """A graph stays with PyTorch."""


@dataclass
class _Loaded:
    """A model with one set of weights."""

    model: Model
    versions: list[int]
    #: Each removes this entry when its weight is freed.
    watchers: list[weakref.ref[Tensor]]


def _versions_of(weights: Sequence[Tensor]) -> list[int]:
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
        # By the `id`s of their weights. Dynamo gives modules of one class one graph, and has their
        # weights among its arguments.
        self.loaded: dict[tuple[int, ...], _Loaded] = {}
        # The entry that was used last, by the `id` of its first weight.
        self._last_used = weakref.WeakValueDictionary[int, _Loaded]()
        self._loads_in_a_row = 0
        self._is_refused = False
        self._lock = threading.Lock()
        _all_compiled.add(self)

    def __call__(self, *arguments: Any) -> Any:
        if not self._is_refused:
            try:
                return self._run(arguments)
            except (Refusal, errors.UnsupportedError) as reason:
                self._is_refused = True
                self.loaded.clear()
                _warn(reason)
        return self._graph(*arguments)

    def _run(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        with self._lock:
            if self._exported is None:
                self._exported = self._exporter(arguments)
        exported = self._exported
        inputs = {name: arguments[index] for name, index in exported.inputs.items()}
        # Weights seldom change. So the run starts on a guess by the first one, and all of them are
        # checked while a GPU is already at work.
        indices = exported.weights.values()
        first = next((id(arguments[index]) for index in indices), 0)
        guess = self._last_used.get(first)
        outputs = guess.model.run(inputs) if guess else {}
        if guess and guess.versions == _versions_of([arguments[index] for index in indices]):
            self._loads_in_a_row = 0
            return exported.results_of(outputs)

        del guess
        with self._lock:
            loaded = self._last_used[first] = self._find_or_load(exported, arguments)
        return exported.results_of(loaded.model.run(inputs))

    def _find_or_load(self, exported: Exported, arguments: Sequence[Any]) -> _Loaded:
        weights = [arguments[index] for index in exported.weights.values()]
        key = tuple(map(id, weights))
        versions = _versions_of(weights)
        if key in self.loaded and self.loaded[key].versions == versions:
            return self.loaded[key]
        # The old plans go first, so that the device never holds both.
        self.loaded.pop(key, None)
        if self._loads_in_a_row - len(self.loaded) >= _MAX_WASTED_MODELS:
            raise Refusal("its weights change at every call; make those that do arguments")
        self._loads_in_a_row += 1
        model = self._load(exported, arguments)
        watchers = [weakref.ref(it, lambda _: self.loaded.pop(key, None)) for it in weights]
        self.loaded[key] = _Loaded(model, versions, watchers)
        return self.loaded[key]

    def _load(self, exported: Exported, arguments: Sequence[Any]) -> Model:
        weights = {name: arguments[index] for name, index in exported.weights.items()}
        tensors = [it for it in arguments if isinstance(it, Tensor)]
        options: dict[str, Any] = {"device": _device_of(tensors)} | self._options
        return load(exported.model, weights=weights, **options)


def _warn(reason: object) -> None:
    message = f"stream_executor leaves a graph to PyTorch: {reason}"
    warnings.warn(message, FallbackWarning, stacklevel=2)


_all_compiled = weakref.WeakSet[_Compiled]()


def refresh() -> None:
    """Has every graph read its weights again at its next call.

    Call it after a change that PyTorch does not record: of a batch norm's statistics in training
    mode, through `weight.data`, or of a tensor that was made in inference mode.
    """
    for compiled in list(_all_compiled):
        compiled.loaded.clear()


def _record_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """A fused optimizer does not record its writes, as the others do."""
    for group in optimizer.param_groups:
        if group.get("fused"):
            torch.autograd.graph.increment_version(group["params"])


register_optimizer_step_post_hook(_record_step)


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What `torch.compile` calls for each graph. Every `mode` tunes, and replays graphs."""
    for name in options or {}:
        if name not in _OPTIONS:
            raise errors.InvalidArgumentError(f"{name!r} is no option; there are {_OPTIONS}")
    try:
        return _Compiled(graph, Exporter(graph, example_inputs), options or {})
    except Refusal as reason:
        _warn(reason)
        eager: Callable[..., Any] = graph.forward
        return eager
