"""PyTorch on a GPU as a peer: under torch.compile, and in a CUDA graph."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from cases import Array, Peer


def configure() -> None:
    """The settings with which PyTorch is fastest, and with which its f32 is exact."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    torch._inductor.config.freezing = True


def to_host(tensor: Any) -> Array:
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return np.asarray(real.float().cpu().numpy())


def torch_peer(name: str, function: Callable[..., Any], *arguments: Any) -> Peer:
    def run() -> Any:
        result = function(*arguments)
        torch.cuda.synchronize()
        return result

    return Peer(name, run, to_host)


def compiled_peer(
    function: Callable[..., Any], *arguments: Any, on_compiled: Callable[[], Any] = lambda: None
) -> Peer:
    """In the mode `reduce-overhead`, which replays a CUDA graph.

    `on_compiled` is called before the first run, in which PyTorch times its kernels.
    """

    def backend(graph: Any, inputs: Any) -> Any:
        inductor = torch._dynamo.lookup_backend("inductor")
        mode = torch._inductor.list_mode_options("reduce-overhead")
        compiled = inductor(graph, inputs, config_patches=mode)
        on_compiled()
        return compiled

    # It copies the arguments at each run. Marked as static, they would be folded in as constants.
    compiled = torch.compile(function, backend=backend, dynamic=False, fullgraph=True)
    return torch_peer("torch.compile", compiled, *arguments)


def graph_peer(function: Callable[..., Any], *arguments: Any) -> Peer:
    function(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(*arguments)
    # The graph reads the arguments and the function's weights, so the peer keeps both.
    return torch_peer(
        "a PyTorch CUDA graph", lambda *_: graph.replay() or result, function, arguments
    )
