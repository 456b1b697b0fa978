"""Weights that are quantized in blocks, and reach a product through `DequantizeLinear`."""

import itertools

import ml_dtypes
import numpy as np

from models import floats, integers, written

TEXT = """<ir_version: 10, opset_import: ["" : 21]>
graph (float[2, 3, {depth}] x) => (float[2, 3, 5] y) {{
    real = DequantizeLinear <axis = 0, block_size = {block}> ({operands})
    y = MatMul (x, real)
}}"""


def cases():
    types = [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8]
    # Whole blocks, a last one that is short, and two that no packed product takes.
    sizes = [(32, 16), (40, 16), (33, 16), (12, 4)]
    for dtype, (depth, block), has_zero in itertools.product(types, sizes, (False, True)):
        limits = ml_dtypes.iinfo(dtype)
        blocks = [-(-depth // block), 5]
        weights = {
            "w": integers(np.int32, [depth, 5], limits.min, limits.max).astype(dtype),
            "scale": floats(*blocks),
            "zero": integers(np.int32, blocks, limits.min, limits.max).astype(dtype),
        }
        operands = "w, scale, zero" if has_zero else "w, scale"
        text = TEXT.format(depth=depth, block=block, operands=operands)
        name = f"{dtype.__name__}[{depth}]/{block}({operands})"
        yield written(name, text, {"x": floats(2, 3, depth)}, weights)
