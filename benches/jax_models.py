"""ResNet and BERT in JAX, from PyTorch's weights, with the rewrites that a careful user makes:
batch norms are folded, the three projections are joined, and attention is cuDNN's.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cases import Array

State = dict[str, Array]
Model = tuple[Callable[[Any, Any], Any], Any]


def half(values: Array) -> Any:
    return jnp.asarray(values, jnp.float16)


def resnet(state: State) -> Model:
    """The function and its weights. It takes channels-last images."""

    def folded(name: str) -> tuple[Any, Any]:
        norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
        gain = state[f"{norm}.weight"] / np.sqrt(state[f"{norm}.running_var"] + 1e-5)
        filters = state[f"{name}.weight"].transpose(0, 2, 3, 1) * gain[:, None, None, None]
        return half(filters), half(state[f"{norm}.bias"] - gain * state[f"{norm}.running_mean"])

    convs = [name.removesuffix(".weight") for name, value in state.items() if value.ndim == 4]
    blocks = [name.removesuffix(".conv1") for name in convs if name.endswith(".conv1")]
    weights = {name: folded(name) for name in convs}
    weights["fc"] = half(state["fc.weight"].T), half(state["fc.bias"])

    def logits(weights: Any, x: Any) -> Any:
        def conv(x: Any, name: str, stride: int = 1) -> Any:
            filters, bias = weights[name]
            padding = [(filters.shape[1] // 2,) * 2] * 2
            order = ("NHWC", "OHWI", "NHWC")
            strides = (stride, stride)
            return bias + jax.lax.conv_general_dilated(
                x, filters, strides, padding, None, None, order
            )

        x = jax.nn.relu(conv(x, "conv1", 2))
        padding = ((0, 0), (1, 1), (1, 1), (0, 0))
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
        for block in blocks:
            opens_layer = f"{block}.downsample.0" in weights
            stride = 2 if opens_layer and not block.startswith("layer1") else 1
            y = jax.nn.relu(conv(x, f"{block}.conv1"))
            y = conv(jax.nn.relu(conv(y, f"{block}.conv2", stride)), f"{block}.conv3")
            x = jax.nn.relu(y + (conv(x, f"{block}.downsample.0", stride) if opens_layer else x))
        return x.mean((1, 2)) @ weights["fc"][0] + weights["fc"][1]

    return logits, weights


def bert(state: State, layers: int, heads: int) -> Model:
    """The function and its weights. It takes token ids."""
    state = dict(state)
    for layer in range(layers):
        for part in ("weight", "bias"):
            name = f"encoder.layer.{layer}.attention.self.{{}}.{part}"
            joined = [state.pop(name.format(it)) for it in ("query", "key", "value")]
            state[name.format("qkv")] = np.concatenate(joined)
    weights = {name: half(it.T if name.startswith("encoder") else it) for name, it in state.items()}

    def hidden(weights: Any, ids: Any) -> Any:
        def linear(x: Any, name: str) -> Any:
            return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

        def norm(x: Any, name: str) -> Any:
            scaled = jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-12).astype(x.dtype)
            return scaled * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

        def table(name: str) -> Any:
            return weights[f"embeddings.{name}_embeddings.weight"]

        x = table("word")[ids] + table("position")[: ids.shape[1]] + table("token_type")[0]
        x = norm(x, "embeddings")
        for at in (f"encoder.layer.{layer}" for layer in range(layers)):
            parts = jnp.split(linear(x, f"{at}.attention.self.qkv"), 3, -1)
            q, k, v = (part.reshape(*ids.shape, heads, -1) for part in parts)
            y = jax.nn.dot_product_attention(q, k, v, implementation="cudnn").reshape(x.shape)
            x = norm(x + linear(y, f"{at}.attention.output.dense"), f"{at}.attention.output")
            y = jax.nn.gelu(linear(x, f"{at}.intermediate.dense"), approximate=False)
            x = norm(x + linear(y, f"{at}.output.dense"), f"{at}.output")
        return x

    return hidden, weights
