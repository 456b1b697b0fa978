"""Our hand-built models beside torch.compile and JAX, and single ops beside PyTorch."""

import copy
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
import torchvision
import transformers
from safetensors.numpy import save_file

import jax_models
from cases import Array, Case, Peer
from torch_peers import compiled_peer, configure, graph_peer, to_host, torch_peer

BATCHES = (1, 64)


def jax_peer(model: jax_models.Model, argument: Array) -> Peer:
    (function, weights), on_device = model, jax.numpy.asarray(argument)
    compiled = jax.jit(function)
    jax.block_until_ready((weights, on_device))
    return Peer("JAX", lambda: jax.block_until_ready(compiled(weights, on_device)))


def save_weights(model: Any, path: Path) -> dict[str, Array]:
    tensors = model.state_dict().items()
    state = {name: it.numpy().copy() for name, it in tensors if it.is_floating_point()}
    save_file(state, path)
    return state


def resnets(folder: Path) -> Iterator[Case]:
    exact, weights = torchvision.models.resnet50().eval(), folder / "resnet50.safetensors"
    in_jax = jax_models.resnet(save_weights(exact, weights))
    model = copy.deepcopy(exact.cuda()).to(torch.float16, memory_format=torch.channels_last)
    for batch in BATCHES:
        images = torch.randn(batch, 224, 224, 3).half()
        x = images.cuda().permute(0, 3, 1, 2)
        peers = [compiled_peer(model, x), jax_peer(in_jax, images.numpy())]
        arguments = ["resnet", f"--weights={weights}", f"--batch={batch}"]
        yield Case(arguments, {"images": images.numpy()}, peers, "f16", to_host(exact(x.float())))


def berts(folder: Path) -> Iterator[Case]:
    config, weights = transformers.BertConfig(), folder / "bert.safetensors"
    exact = transformers.BertModel(config, add_pooling_layer=False).eval()
    sizes = config.num_hidden_layers, config.num_attention_heads
    in_jax = jax_models.bert(save_weights(exact, weights), *sizes)
    model = copy.deepcopy(exact.cuda()).half()
    for batch in BATCHES:
        ids = np.random.default_rng(0).integers(1, config.vocab_size, (batch, 128), np.int32)
        x = torch.from_numpy(ids).long().cuda()
        peers = [compiled_peer(lambda x: model(x).last_hidden_state, x), jax_peer(in_jax, ids)]
        arguments = ["bert-base", f"--weights={weights}", f"--batch={batch}"]
        yield Case(arguments, {"ids": ids}, peers, "f16", to_host(exact(x).last_hidden_state))


def primitives() -> Iterator[Case]:
    a, b = (torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    peer = torch_peer("PyTorch", torch.matmul, a, b)
    yield Case(["gemm", "--size=8192"], {"a": to_host(a), "b": to_host(b)}, [peer], "bf16")

    signal = torch.randn(4096, 4096, device="cuda", dtype=torch.complex64)
    peer = torch_peer("PyTorch", torch.fft.fft, signal)
    yield Case(["fft", "--size=4096"], {"a": to_host(signal)}, [peer])

    # An orthogonal factor keeps the values in range.
    start = torch.randn(64, 64).half().cuda()
    factor = torch.linalg.qr(torch.randn(64, 64))[0].half().cuda().contiguous()
    peer = graph_peer(lambda: functools.reduce(torch.matmul, [factor] * 200, start))
    yield Case(["chain", "--size=64"], {"a": to_host(start), "b": to_host(factor)}, [peer], "f16")


def cases(folder: Path) -> Iterator[Case]:
    torch.manual_seed(0)
    configure()
    with torch.inference_mode():
        yield from resnets(folder)
        yield from berts(folder)
        yield from primitives()
