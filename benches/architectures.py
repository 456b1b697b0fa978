"""The models of the benchmark suite, in PyTorch and with random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torchvision
import transformers
from torch import Tensor, nn

Inputs = dict[str, Tensor]


class Bert(nn.Module):  # type: ignore[misc]
    """A BERT that gives only its last hidden state."""

    def __init__(self, **sizes: int) -> None:
        super().__init__()
        config = transformers.BertConfig(**sizes)
        self.bert = transformers.BertModel(config, add_pooling_layer=False)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.bert(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


class WhisperEncoder(nn.Module):  # type: ignore[misc]
    """The encoder of whisper-base."""

    def __init__(self) -> None:
        super().__init__()
        config = transformers.WhisperConfig(
            d_model=512,
            encoder_layers=6,
            encoder_attention_heads=8,
            encoder_ffn_dim=2048,
            decoder_attention_heads=8,
        )
        self.encoder = transformers.WhisperModel(config).encoder

    def forward(self, x: Tensor) -> Tensor:
        return self.encoder(x).last_hidden_state


def two_convolutions(inputs: int, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for channels in (inputs, outputs):
        convolution = nn.Conv2d(channels, outputs, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):  # type: ignore[misc]
    """Ronneberger's U-Net, with padding, batch norms and half the channels."""

    def __init__(self) -> None:
        super().__init__()
        widths = [32, 64, 128, 256]
        self.first = two_convolutions(3, widths[0])
        self.down = nn.ModuleList(two_convolutions(width, 2 * width) for width in widths)
        widths.reverse()
        self.widen = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths)
        self.up = nn.ModuleList(two_convolutions(2 * width, width) for width in widths)
        self.last = nn.Conv2d(widths[-1], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        skips = []
        for down in self.down:
            skips.append(x)
            x = down(nn.functional.max_pool2d(x, 2))
        for widen, up in zip(self.widen, self.up, strict=True):
            x = up(torch.cat([skips.pop(), widen(x)], 1))
        return self.last(x)


def noise(*shape: int) -> Callable[[int], Inputs]:
    return lambda batch: {"x": torch.randn(batch, *shape)}


def sentences(batch: int) -> Inputs:
    """Sentences of 128 tokens. The second one, if any, is padded."""
    mask = torch.ones(batch, 128, dtype=torch.int64)
    mask[1:2, 100:] = 0
    return {"input_ids": torch.randint(1000, mask.shape), "attention_mask": mask}


@dataclass(frozen=True)
class Architecture:
    module: Callable[[], nn.Module]
    inputs: Callable[[int], Inputs]
    # The names of the leading axes of each input, which an export leaves open.
    open_axes: tuple[str, ...] = ("batch",)
    # The batch that a GPU is timed at, beside 1.
    large_batch: int = 64

    def build(self) -> nn.Module:
        """The model, with the traits of a trained one that bear on speed and on checking it."""
        torch.manual_seed(0)
        model = self.module().requires_grad_(False)
        # An exporter drops biases of 0 and shares equal tensors.
        for tensor in model.parameters():
            if tensor.min() == tensor.max():
                tensor += 0.1 * torch.rand_like(tensor)
        # Without real statistics, the values of a deep network fade to nothing.
        model.eval()
        for norm in model.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.train().momentum = 1.0
                # If each ReLU cut off half of its values, rounding errors would grow at every layer.
                norm.bias += 0.5
        model(**self.inputs(2))
        return model.eval()

    def export(self, path: Path, traces: bool = False) -> None:
        inputs = self.inputs(2)
        axes = {name: dict(enumerate(self.open_axes)) for name in inputs}
        how = {"dynamic_axes": axes} if traces else {"dynamic_shapes": axes, "verbose": False}
        arguments = tuple(inputs.values())
        torch.onnx.export(
            self.build(), arguments, path, input_names=list(inputs), dynamo=not traces, **how
        )


IMAGES = noise(3, 224, 224)
ARCHITECTURES = {
    "resnet": Architecture(torchvision.models.resnet50, IMAGES),
    "mobilenet": Architecture(torchvision.models.mobilenet_v2, IMAGES),
    "efficientnet": Architecture(torchvision.models.efficientnet_b0, IMAGES),
    "convnext": Architecture(torchvision.models.convnext_tiny, IMAGES),
    "vit": Architecture(torchvision.models.vit_b_16, IMAGES),
    "bert-base": Architecture(Bert, sentences, ("batch", "tokens")),
    "minilm": Architecture(
        lambda: Bert(hidden_size=384, num_hidden_layers=6, intermediate_size=1536),
        sentences,
        ("batch", "tokens"),
    ),
    "whisper": Architecture(WhisperEncoder, noise(80, 3000), large_batch=8),
    "unet": Architecture(UNet, noise(3, 256, 256)),
}
