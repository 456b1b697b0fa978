"""Exports ResNet-50, BERT-base and MiniLM from PyTorch, with random weights and open sizes."""

import argparse
from pathlib import Path

import torch
import torchvision
import transformers

ENCODERS = {
    "bert-base": {},
    "minilm": {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536},
}


class Encoder(torch.nn.Module):  # type: ignore[misc]
    """A BERT that gives only its last hidden state."""

    def __init__(self, name: str) -> None:
        super().__init__()
        config = transformers.BertConfig(**ENCODERS[name])
        self.bert = transformers.BertModel(config, add_pooling_layer=False)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.bert(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def export(name: str, path: Path, traces: bool) -> None:
    if name == "resnet":
        model = torchvision.models.resnet50()
        inputs = {"x": torch.randn(2, 3, 224, 224)}
        axes = {0: "batch"}
    else:
        model = Encoder(name)
        mask = torch.ones(2, 16, dtype=torch.int64)
        mask[1, 9:] = 0
        inputs = {"input_ids": torch.randint(1000, (2, 16)), "attention_mask": mask}
        axes = {0: "batch", 1: "tokens"}
    # An exporter drops biases of 0 and shares equal tensors, which no trained model has.
    for tensor in model.state_dict().values():
        if tensor.dim() == 1 and tensor.is_floating_point():
            tensor += 0.1 * torch.rand_like(tensor)
    open_axes = dict.fromkeys(inputs, axes)
    how = {"dynamic_axes": open_axes} if traces else {"dynamic_shapes": open_axes, "verbose": False}
    arguments = tuple(inputs.values())
    torch.onnx.export(
        model.eval(), arguments, path, input_names=list(inputs), dynamo=not traces, **how
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["resnet", *ENCODERS])
    parser.add_argument("file", type=Path)
    parser.add_argument("--trace", action="store_true", help="use the older, tracing exporter")
    options = parser.parse_args()
    export(options.model, options.file, options.trace)


if __name__ == "__main__":
    main()
