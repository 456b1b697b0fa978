"""The forms that ops had in older opsets. ONNX's node tests have mostly the newest."""

import numpy as np

from models import floats, integers, single, stored

REDUCTIONS = "L1 L2 LogSumExp Max Mean Min Prod Sum SumSquare"


def attributes_that_became_inputs():
    x = floats(2, 3, 4, 5)
    for mode in "constant", "reflect", "edge":
        yield single("Pad", [x], opset=9, pads=[0, 0, 1, 2, 0, 0, 2, 1], mode=mode, value=1.5)
    yield single("Slice", [x], opset=9, starts=[1, -3], ends=[1000, -1], axes=[1, 3])
    yield single("Slice", [x], opset=9, starts=[1], ends=[2])
    yield single("Clip", [x], opset=9, min=-0.5, max=0.25)
    yield single("Clip", [x], opset=9, max=0.25)
    yield single("Squeeze", [floats(1, 3, 1, 1)], opset=11, axes=[0, -1])
    yield single("Squeeze", [floats(1, 3, 1, 1)], opset=11)
    yield single("Unsqueeze", [x], opset=11, axes=[-1, 1])
    yield single("Split", [x], opset=11, axis=-1, split=[2, 3], outputs="a,b")
    yield single("Split", [x], opset=11, axis=2, outputs="a,b")
    yield single("Split", [x], opset=13, axis=2, outputs="a,b")
    yield single("TopK", [x], opset=9, k=2, axis=2, outputs="values,indices")
    yield single("TopK", [x, stored([3])], opset=10, outputs="values,indices")
    yield single("Dropout", [x], opset=10, ratio=0.3)
    for name in REDUCTIONS.split():
        yield single(f"Reduce{name}", [x], opset=11, axes=[1, -1], keepdims=0)
        yield single(f"Reduce{name}", [x], opset=11)
    yield single("DFT", [floats(2, 6, 3, 1)], opset=17, onesided=1)
    yield single("DFT", [floats(2, 6, 3, 2)], opset=17, axis=2, inverse=1)


def meanings_that_changed():
    x = floats(2, 4, 3, 5)
    for op in "Softmax", "LogSoftmax", "Hardmax":
        yield single(op, [x], opset=11)
        yield single(op, [x], opset=11, axis=2)
        yield single(op, [x], opset=13, axis=2)
    for mode in "nearest", "linear":
        for factors in [1, 1, 2, 2], [1, 1, 1.5, 2.6]:
            scales = stored(factors, np.float32)
            yield single("Upsample", [x, scales], opset=9, mode=mode)
            yield single("Resize", [x, scales], opset=10, mode=mode)
        yield single("Resize", [x, stored([1, 1, 0.7, 0.5], np.float32)], opset=10, mode=mode)
        empty = stored([], np.float32)
        yield single("Resize", [x, empty, empty, stored([2, 4, 7, 4])], opset=11, mode=mode)
    shifted = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
    yield single("Resize", [x, empty, empty, stored([2, 4, 7, 4])], opset=11, **shifted)
    for mode in "bilinear", "nearest", "bicubic":
        yield single("GridSample", [x, floats(2, 3, 3, 2)], opset=16, mode=mode)
    per_group = stored(floats(2)), stored(floats(2))
    yield single("GroupNormalization", [x, *per_group], opset=18, num_groups=2)
    statistics = [stored(np.abs(floats(4))) for _ in range(4)]
    yield single("BatchNormalization", [x, *statistics], opset=9, momentum=0.5)
    indices = integers(np.int64, (2, 1, 3, 5), 0, 3)
    yield single("Scatter", [x, indices, floats(2, 1, 3, 5)], opset=9, axis=1)
    yield single("OneHot", [np.int64([0, 2]), stored(3), stored([0, 1], np.float32)], opset=9)


def cases():
    for end in (2**31 - 1, 2**63 - 1):
        yield single("Slice", [floats(5), stored([3]), stored([end]), stored([0]), stored([-1])])
    yield from attributes_that_became_inputs()
    yield from meanings_that_changed()
