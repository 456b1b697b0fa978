"""The ops of the `com.microsoft` domain, of which ONNX has no tests."""

import itertools

import ml_dtypes
import numpy as np

from models import floats, integers, scales, single, stored

BOTH = (0, 1)


def case(op, *operands, **settings):
    return single(f"com.microsoft.{op}", operands, **settings)


def products():
    for trans_a, trans_b in itertools.product(BOTH, BOTH):
        a = floats(2, 5, 3) if trans_a else floats(2, 3, 5)
        b = floats(2, 4, 5) if trans_b else floats(2, 5, 4)
        yield case("FusedMatMul", a, b, alpha=0.5, transA=trans_a, transB=trans_b)
    yield case("FusedMatMul", floats(3, 2, 5), floats(5, 2, 4), transBatchA=1, transBatchB=1)
    yield case("FusedMatMul", floats(5, 2, 6, 3), floats(2, 6, 5, 4), transBatchA=1, transA=1)
    gemm = floats(3, 5), stored(floats(4, 5)), stored(floats(4))
    yield case("FusedGemm", *gemm, transB=1, activation="Relu")
    yield case("FusedGemm", *gemm, transB=1, activation="LeakyRelu", activation_alpha=0.3)
    conv = floats(2, 4, 7, 7), stored(floats(6, 2, 3, 3)), stored(floats(6))
    yield case("FusedConv", *conv, group=2, activation="Relu")
    yield case("FusedConv", *conv, group=2, activation="Clip", activation_params=[0.0, 2.0])
    yield case("FusedConv", *conv, floats(2, 6, 5, 5), group=2, activation="Relu")
    hard = {"activation": "HardSigmoid", "activation_params": [0.1, 0.4]}
    yield case("FusedConv", *conv, group=2, strides=[2, 1], **hard)


def activations_and_norms():
    x, skip = floats(2, 3, 8), floats(2, 3, 8)
    scale, shift, bias = (stored(floats(8)) for _ in range(3))
    yield case("Gelu", x)
    yield case("BiasGelu", x, bias)
    yield case("FastGelu", x)
    yield case("FastGelu", x, bias)
    yield case("QuickGelu", x, alpha=1.5)
    yield case("SkipLayerNormalization", x, skip, scale, shift, epsilon=1e-3)
    yield case("SkipLayerNormalization", x, skip[:1], scale, shift, bias, outputs="y,,,sum")
    yield case("SkipSimplifiedLayerNormalization", x, skip, scale, epsilon=1e-6)
    yield case("SkipSimplifiedLayerNormalization", x, skip, scale, bias, outputs="y,,,sum")
    yield single("SimplifiedLayerNormalization", [x, scale], axis=-1, epsilon=1e-6)

    words, segments = integers(np.int32, (2, 3), 0, 9), integers(np.int32, (2, 3), 0, 1)
    tables = stored(floats(10, 8)), stored(floats(5, 8)), stored(floats(2, 8))
    mask = np.int32([[1, 1, 1], [1, 0, 0]])
    embed = words, segments, *tables, scale, shift, mask
    yield case("EmbedLayerNormalization", *embed, outputs="y,lengths")
    positions = np.int32([[4, 0, 2], [1, 1, 3]])
    yield case("EmbedLayerNormalization", *embed, positions, outputs="y,lengths,sum")
    yield case(
        "EmbedLayerNormalization", words, None, *tables[:2], None, scale, shift, outputs="y,"
    )


def attentions():
    x, weights, bias = floats(2, 4, 8), stored(floats(8, 24) / 3), stored(floats(24))
    padding = np.int32([[1, 1, 1, 1], [1, 1, 0, 0]])
    masks = (None, np.int32([4, 2]), np.int32([4, 3, 0, 1]), padding, np.tri(4, dtype=np.int32))
    for mask in masks[:4] + (np.stack([masks[4]] * 2),):
        yield case("Attention", x, weights, bias, mask, num_heads=2)
    yield case("Attention", x, weights, bias, padding, num_heads=2, unidirectional=1, scale=0.3)
    yield case("Attention", x, weights, bias, None, None, floats(1, 2, 4, 4), num_heads=2)
    yield case("Attention", x, weights, bias, num_heads=2, qkv_hidden_sizes=[6, 6, 12])
    causal = {"num_heads": 2, "unidirectional": 1}
    past = floats(2, 2, 2, 3, 4)
    yield case("Attention", x, weights, bias, None, past, outputs="y,present", **causal)

    k, v = floats(2, 4, 8), floats(2, 4, 8)
    yield case("MultiHeadAttention", x, floats(2, 6, 8), floats(2, 6, 4), num_heads=2)
    yield case("MultiHeadAttention", x, floats(2, 2, 6, 4), floats(2, 2, 6, 4), num_heads=2)
    yield case("MultiHeadAttention", x, k, v, bias, padding, floats(2, 1, 4, 4), num_heads=2)
    yield case("MultiHeadAttention", x, k, v, bias, np.int32([3, 2]), num_heads=2)
    yield case("MultiHeadAttention", x, k, v, **causal)
    step = x[:, :1], k[:, :1], v[:, :1], None, None, None, *past
    yield case("MultiHeadAttention", *step, outputs="y,keys,values", **causal)


def grouped_attentions():
    angles = np.outer(np.arange(16), 0.7 ** np.arange(8)).astype(np.float32)
    tables = stored(np.cos(angles)), stored(np.sin(angles))
    variants = [{}, {"softcap": 1.5, "scale": 0.4}, {"local_window_size": 2}]
    variants += [{"do_rotary": 1, "rotary_interleaved": it} for it in BOTH]
    # A prompt, one more token, and several more tokens.
    steps = [(2, 5, 0), (2, 1, 5), (1, 3, 4)]
    for (batch, new, old), is_packed, variant in itertools.product(steps, BOTH, variants):
        parts = [floats(batch, new, heads * 16) for heads in (4, 2, 2)]
        if is_packed:
            parts = [np.concatenate(parts, 2), None, None]
        past = floats(2, batch, 2, old, 16)
        lengths = np.full(batch, old + new - 1, np.int32), np.int32(old + new)
        operands = *parts, *past, *lengths, *(tables if "do_rotary" in variant else ())
        heads = {"num_heads": 4, "kv_num_heads": 2}
        yield case("GroupQueryAttention", *operands, outputs="y,keys,values", **heads, **variant)

    positions = integers(np.int64, (2, 3), 0, 15)
    for interleaved, where in itertools.product(BOTH, (positions, np.int64([5]))):
        for x in floats(2, 3, 32), floats(2, 4, 3, 16):
            yield case("RotaryEmbedding", x, where, *tables, interleaved=interleaved)
    partial = {"num_heads": 2, "rotary_embedding_dim": 16}
    yield case("RotaryEmbedding", floats(2, 3, 48), positions, *tables, **partial)


def quantized_weights():
    n = 6
    for bits, k, has_zeros in itertools.product((4, 8), (64, 72), BOTH):
        blocks = -(-k // 32)
        packed = stored(integers(np.uint8, (n, blocks, 32 * bits // 8)))
        zeros = stored(integers(np.uint8, (n, -(-blocks * bits // 8)))) if has_zeros else None
        operands = floats(2, 3, k), packed, stored(scales(n, blocks)), zeros
        yield case("MatMulNBits", *operands, K=k, N=n, bits=bits, block_size=32)
    operands = (floats(1, 32), stored(integers(np.uint8, (n, 2, 8))), stored(scales(n, 2)))
    sizes = {"K": 32, "N": n, "bits": 4, "block_size": 16}
    yield case("MatMulNBits", *operands, stored(floats(n, 2) + 8), None, stored(floats(n)), **sizes)
    # Whole numbers up to 127 in each block lose nothing when they are rounded to 8 bits.
    whole = np.float32([[127, *range(-7, 8), -127, *range(15)]])
    yield case("MatMulNBits", whole, *operands[1:], accuracy_level=4, **sizes)

    indices = np.int64([[0, 4], [-1, 2]])
    for bits, has_zeros in itertools.product((4, 8), BOTH):
        zeros = stored(integers(np.uint8, (5, 2 * bits // 8))) if has_zeros else None
        operands = (stored(integers(np.uint8, (5, 4 * bits))), indices, stored(scales(5, 2)), zeros)
        yield case("GatherBlockQuantized", *operands, bits=bits, block_size=16)
    for dtype, low in (ml_dtypes.int4, -8), (ml_dtypes.uint4, 0):
        table, zeros = (stored(integers(np.int8, (5, it), low, low + 15), dtype) for it in (32, 2))
        for given in None, zeros:
            operands = table, indices, stored(scales(5, 2)), given
            yield case("GatherBlockQuantized", *operands, block_size=16)


def quantized_activations():
    def quantized(dtype, *shape):
        return integers(dtype, shape), *quantization(dtype)

    def quantization(dtype):
        return stored(scales()), stored(integers(dtype, (), 0, 20))

    # Weights have 7 bits, since ONNX Runtime's product may saturate on some processors.
    weights = stored(integers(np.int8, (8, 4), -64, 63))
    per_column = stored(scales(4)), stored(integers(np.int8, 4, -3, 3))
    a, a_scale, a_zero = quantized(np.uint8, 3, 8)
    yield case("DynamicQuantizeMatMul", floats(2, 3, 8), weights, *per_column, stored(floats(4)))
    yield case("MatMulIntegerToFloat", a, weights, a_scale, per_column[0], a_zero, per_column[1])
    gemm = (a, a_scale, a_zero, weights, *per_column, stored(integers(np.int32, 4, -99, 99)))
    yield case("QGemm", *gemm, alpha=0.5)
    yield case("QGemm", *gemm, stored(1, np.float32), stored(128, np.uint8), steps=1)

    for dtype in np.uint8, np.int8:
        x, out = quantized(dtype, 2, 3, 4, 4), quantization(dtype)
        for op in "QLinearAdd", "QLinearMul":
            yield case(op, *x, *quantized(dtype, 3, 1, 1), *out, steps=1)
        yield case("QLinearSigmoid", *x, *out, steps=1)
        yield case("QLinearLeakyRelu", *x, *out, alpha=0.2, steps=1)
        probability = stored(1 / 256, np.float32), stored(np.iinfo(dtype).min, dtype)
        yield case("QLinearSoftmax", *x, *probability, axis=-1, opset=13, steps=1)
        yield case("QLinearGlobalAveragePool", *x, *out, channels_last=0, steps=1)
        yield case("QLinearAveragePool", *x, *out, kernel_shape=[2, 2], steps=1)
        yield case("QLinearConcat", *out, *x, *quantized(dtype, 2, 1, 4, 4), axis=1, steps=1)


def standard(op, *operands, **attributes):
    return single(op, operands, **attributes).outputs["y"]


def only_for_gpus():
    x, skip, bias = floats(2, 5, 8), floats(2, 5, 8), floats(8)
    yield case("BiasAdd", x, bias, skip, y=x + bias + skip)
    value, gate = np.split(x + bias, 2, axis=-1)
    yield case("BiasSplitGelu", x, bias, y=value * standard("Gelu", gate.copy()))
    w = floats(8, 8)
    yield case("GemmFastGelu", x, w, bias, y=standard("Gelu", x @ w + bias, approximate="tanh"))

    image, filters, scale = floats(2, 4, 4, 8), floats(6, 3, 3, 8), floats(8)
    first, last = (0, 3, 1, 2), (0, 2, 3, 1)
    convolved = standard("Conv", image.transpose(first), filters.transpose(first))
    yield case("NhwcConv", image, filters, y=convolved.transpose(last))

    def normed(x):
        y = standard("GroupNormalization", x.transpose(first), scale, bias, num_groups=2)
        return y.transpose(last)

    yield case("GroupNorm", image, scale, bias, groups=2, activation=0, y=normed(image))
    skip = floats(2, 4, 4, 8)
    y = normed(image + skip)
    silu = y / (1 + np.exp(-y))
    yield case("SkipGroupNorm", image, scale, bias, skip, groups=2, activation=1, y=silu)


def cases():
    more_keys = floats(1, 1, 8), floats(1, 5, 8), floats(1, 5, 8)
    yield case("MultiHeadAttention", *more_keys, num_heads=2, unidirectional=1)
    yield from only_for_gpus()
    yield from products()
    yield from activations_and_norms()
    yield from attentions()
    yield from grouped_attentions()
    yield from quantized_weights()
    yield from quantized_activations()
