"""Makes small models and seeded inputs, and asks ONNX Runtime for their outputs."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from case import Case

RANDOM = np.random.default_rng()


def reseed():
    """Starts the numbers again, so that a suite has the same cases alone and after others."""
    RANDOM.bit_generator.state = np.random.default_rng(14).bit_generator.state


def floats(*shape):
    return np.asarray(RANDOM.normal(size=shape), np.float32)


def scales(*shape):
    return np.asarray(RANDOM.uniform(0.01, 0.05, shape), np.float32)


def integers(dtype, shape, low=None, high=None):
    """Integers from `low` to `high`, both included, which are by default the type's bounds."""
    bounds = np.iinfo(dtype)
    low = bounds.min if low is None else low
    high = bounds.max if high is None else high
    return np.asarray(RANDOM.integers(low, high, shape, endpoint=True), dtype)


@dataclass
class Stored:
    """An operand that the model holds as an initializer."""

    value: np.ndarray


def stored(value, dtype=None):
    return Stored(np.asarray(value, dtype))


def answered(name, model, inputs, **settings):
    """The case whose outputs are those that ONNX Runtime gives, with its optimizer off."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    inputs = {name: np.array(value, order="C") for name, value in inputs.items()}
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    outputs = dict(zip(names, session.run(None, inputs), strict=True))
    return Case(name, model, inputs, outputs, **settings)


def written(name, text, inputs, weights=None, **settings):
    """The case of a model in ONNX's text form, with `weights` as its initializers."""
    model = onnx.parser.parse_model(text)
    for weight, value in (weights or {}).items():
        model.graph.initializer.append(numpy_helper.from_array(value, weight))
    return answered(name, model, inputs, **settings)


def single(op, operands, *, opset=21, outputs="y", steps=0, y=None, **attributes):
    """The case of a model with one node. An operand is an array, a `Stored` or `None`.

    `outputs` names the node's outputs, with commas between them. `y` is the answer of an op that
    ONNX Runtime has only for GPUs.
    """
    domain, _, op_type = op.rpartition(".")
    names = ["" if it is None else f"x{place}" for place, it in enumerate(operands)]
    inputs, initializers = {}, []
    for name, operand in zip(names, operands, strict=True):
        if isinstance(operand, Stored):
            initializers.append(numpy_helper.from_array(operand.value, name))
        elif operand is not None:
            inputs[name] = np.asarray(operand)
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(it.dtype), it.shape)
        for name, it in inputs.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs.split(",") if name]
    if op_type == "QLinearSoftmax":
        attributes["opset"] = opset
    node = helper.make_node(op_type, names, outputs.split(","), domain=domain, **attributes)
    graph = helper.make_graph([node], op, ports, results, initializers)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    shown = [summary(operand) for operand in operands]
    name = f"{op_type}-{opset}({', '.join(shown)}) {attributes}"
    if y is not None:
        return Case(name, model, inputs, {"y": np.float32(y)})
    return answered(name, model, inputs, steps=steps)


def summary(operand):
    if operand is None:
        return "_"
    value = np.asarray(operand.value if isinstance(operand, Stored) else operand)
    return str(value.tolist()) if value.size <= 8 else f"{value.dtype}{list(value.shape)}"
