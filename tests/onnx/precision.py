"""Models in `f32` that are run in 16 bits, with values that 16 bits cannot hold."""

import numpy as np

from models import floats, written

HEADER = '<ir_version: 10, opset_import: ["" : 18]>\n'
#: A few roundings to each type.
TOLERANCES = {"f16": 4e-3, "bf16": 3e-2}

# The mask is made of the least `f32`, which is infinite in 16 bits. Zero times that is NaN.
MASKED_ATTENTION = """
graph (float[2, 6, 8] x, int64[2, 1, 6] mask) => (float[2, 6, 8] y) {
    one = Constant <value_float = 1.0> ()
    seen = Cast <to = 1> (mask)
    hidden = Sub (one, seen)
    bias = Mul (hidden, least)
    q = MatMul (x, w)
    k = Transpose <perm = [0, 2, 1]> (x)
    scores = MatMul (q, k)
    masked = Add (scores, bias)
    weights = Softmax (masked)
    y = MatMul (weights, x)
}"""

# The squares are past the range of `f16`.
RMS_NORM = """
graph (float[3, 8] x) => (float[3, 8] y) {
    two = Constant <value_float = 2.0> ()
    epsilon = Constant <value_float = 0.000001> ()
    last = Constant <value_ints = [-1]> ()
    h = MatMul (x, w)
    squares = Pow (h, two)
    mean = ReduceMean (squares, last)
    shifted = Add (mean, epsilon)
    root = Sqrt (shifted)
    y = Div (h, root)
}"""

# So is the sum.
LONG_SUM = """
graph (float[4096, 8] x) => (float y) {
    h = MatMul (x, w)
    sizes = Abs (h)
    y = ReduceSum <keepdims = 0> (sizes)
}"""

# 16 bits cannot tell these positions apart.
POSITIONS = """
graph (float[4, 8] x, int64[4, 1] positions) => (float[4, 8] y) {
    angles = Cast <to = 1> (positions)
    cosines = Cos (angles)
    h = MatMul (x, w)
    y = Mul (h, cosines)
}"""

# Nor these angles, which language models make with a product.
ANGLES = """
graph (float[4, 8] x, int64[4, 1] positions) => (float[4, 8] y) {
    real = Cast <to = 1> (positions)
    angles = MatMul (real, frequencies)
    cosines = Cos (angles)
    h = MatMul (x, w)
    y = Mul (h, cosines)
}"""

CONVOLUTIONS = """
graph (float[1, 4, 9, 9] x) => (float[1, 4, 1, 1] y) {
    first = Conv (x, filter)
    normed = BatchNormalization (first, s, s, s, s)
    active = Relu (normed)
    second = Conv (active, filter)
    y = GlobalAveragePool (second)
}"""


def cases():
    mask = np.int64([[[1, 1, 1, 1, 1, 1]], [[1, 1, 0, 0, 0, 0]]])
    positions = np.arange(9001, 9005).reshape(4, 1)
    models = {
        "masked-attention": (MASKED_ATTENTION, {"x": floats(2, 6, 8), "mask": mask}),
        "rms-norm": (RMS_NORM, {"x": 1000 * floats(3, 8)}),
        "long-sum": (LONG_SUM, {"x": 100 * floats(4096, 8)}),
        "positions": (POSITIONS, {"x": floats(4, 8), "positions": positions}),
        "angles": (ANGLES, {"x": floats(4, 8), "positions": positions}),
        "convolutions": (CONVOLUTIONS, {"x": floats(1, 4, 9, 9)}),
    }
    weights = {
        "w": floats(8, 8) / 8,
        "frequencies": np.float32([0.7 ** np.arange(8)]),
        "least": np.array(np.finfo(np.float32).min),
        "filter": floats(4, 4, 3, 3),
        "s": np.float32([0.5, 1, 1.5, 2]),
    }
    for precision, tolerance in TOLERANCES.items():
        for name, (text, inputs) in models.items():
            settings = {"of_largest": tolerance, "precision": precision}
            yield written(f"{name}-{precision}", HEADER + text, inputs, weights, **settings)
