"""Writes a timm or torchvision ResNet as an ONNX model, with its batch norms left in."""

from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file


def serialize(checkpoint: Path, batch: int) -> bytes:
    """A model from `images`, [batch, 3, 224, 224], to its logits."""
    weights = load_file(checkpoint)
    nodes: list[Any] = []

    def node(op: str, *inputs: str, **attributes: Any) -> str:
        output = f"t{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [output], **attributes))
        return output

    def conv_norm(x: str, conv: str, norm: str, stride: int) -> str:
        pad = weights[f"{conv}.weight"].shape[2] // 2
        x = node("Conv", x, f"{conv}.weight", strides=[stride] * 2, pads=[pad] * 4)
        fields = ("weight", "bias", "running_mean", "running_var")
        return node("BatchNormalization", x, *(f"{norm}.{field}" for field in fields))

    def block(x: str, name: str, stride: int) -> str:
        strides = [1, stride, 1] if f"{name}.conv3.weight" in weights else [stride, 1]
        y = x
        for i, step in enumerate(strides, 1):
            y = conv_norm(node("Relu", y) if i > 1 else y, f"{name}.conv{i}", f"{name}.bn{i}", step)
        if f"{name}.downsample.0.weight" in weights:
            x = conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return node("Relu", node("Add", y, x))

    x = node("Relu", conv_norm("images", "conv1", "bn1", 2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for layer in range(1, 5):
        index = 0
        while f"layer{layer}.{index}.conv1.weight" in weights:
            x = block(x, f"layer{layer}.{index}", 2 if index == 0 and layer > 1 else 1)
            index += 1
    x = node(
        "Gemm", node("Flatten", node("GlobalAveragePool", x)), "fc.weight", "fc.bias", transB=1
    )

    used = {name for each in nodes for name in each.input}
    graph = helper.make_graph(
        nodes,
        "resnet",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, [batch, 3, 224, 224])],
        [helper.make_tensor_value_info(x, TensorProto.FLOAT, [batch, len(weights["fc.bias"])])],
        [numpy_helper.from_array(v.astype(np.float32), k) for k, v in weights.items() if k in used],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    return bytes(model.SerializeToString())
