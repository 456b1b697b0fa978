"""ONNX's own node tests, apart from those that need sequences, strings or a random generator."""

import warnings

import ml_dtypes
import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from case import Case

#: How many of them have to pass. The others have to be refused as unsupported.
LEAST = 1759

NAMES = "bool i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8"
TYPES = {np.dtype(it) for it in (ml_dtypes.bfloat16, *NAMES.split())}
RANDOM = ("bernoulli", "random", "training_dropout")


def tensors(ports, values):
    """The values by name, or `None` if one of them cannot be stored in a safetensors file."""
    found = {}
    for port, value in zip(ports, values, strict=False):
        if isinstance(value, onnx.TensorProto):
            value = onnx.numpy_helper.to_array(value)
        if not isinstance(value, np.ndarray | np.generic) or value.dtype not in TYPES:
            return None
        found[port.name] = np.array(value, order="C")
    return found


def cases():
    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases(None)
    for test in tests:
        if not test.model or any(word in test.name for word in RANDOM):
            continue
        given, wanted = test.data_sets[0]
        inputs = tensors(test.model.graph.input, given)
        outputs = tensors(test.model.graph.output, wanted)
        if inputs is not None and outputs is not None:
            tolerance = {"relative": test.rtol, "absolute": test.atol, "of_largest": 0}
            yield Case(test.name, test.model, inputs, outputs, **tolerance)
