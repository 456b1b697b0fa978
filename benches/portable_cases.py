"""Our own GPU kernels alone: attention beside PyTorch's, and ResNet-50 beside our time with cuDNN."""

from collections.abc import Iterator
from pathlib import Path

import torch
import torchvision
from torch.nn.attention import SDPBackend, sdpa_kernel

from built_cases import BATCHES, save_weights
from cases import Case
from torch_peers import graph_peer, to_host

HEADS = 16
TOKENS = 2048


def attend(backend: SDPBackend, *operands: torch.Tensor) -> torch.Tensor:
    """Causal attention on tensors of [batch, tokens, heads, features]."""
    q, k, v = (operand.transpose(1, 2) for operand in operands)
    with sdpa_kernel(backend):
        result = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    return result.transpose(1, 2)


def attention(dtype: str, features: int) -> Case:
    # The flash backend takes no f32.
    backend = SDPBackend.FLASH_ATTENTION if dtype == "f16" else SDPBackend.EFFICIENT_ATTENTION
    element = torch.float16 if dtype == "f16" else torch.float32
    operands = [torch.randn(1, TOKENS, HEADS, features).to("cuda", element) for _ in range(3)]
    expected = attend(SDPBackend.MATH, *(operand.double() for operand in operands))

    # A graph keeps Python's own time out of the peer's.
    peer = graph_peer(attend, backend, *operands)
    peer.name = f"PyTorch's {backend.name}"

    arguments = ["attention", f"--tokens={TOKENS}", f"--size={features}", "--portable"]
    inputs = {name: to_host(operand) for name, operand in zip("qkv", operands, strict=True)}
    return Case(arguments, inputs, [peer], dtype, to_host(expected))


def resnets(folder: Path) -> Iterator[Case]:
    model = torchvision.models.resnet50().eval()
    weights = folder / "resnet50.safetensors"
    save_weights(model, weights)
    for batch in BATCHES:
        images = torch.randn(batch, 224, 224, 3).half()
        expected = model.cuda()(images.cuda().permute(0, 3, 1, 2).float())
        usual = ["resnet", f"--weights={weights}", f"--batch={batch}"]
        inputs = {"images": images.numpy()}
        yield Case([*usual, "--portable"], inputs, [], "f16", to_host(expected), baseline=usual)


def cases(folder: Path) -> Iterator[Case]:
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    with torch.no_grad():
        for features in (64, 128, 256):
            yield attention("f16", features)
        yield attention("f32", 64)
        yield from resnets(folder)
