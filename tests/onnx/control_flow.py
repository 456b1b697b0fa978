"""Branches, loops and functions, and graphs as converters leave them."""

import numpy as np

from models import answered, floats, written

HEADER = '<ir_version: 10, opset_import: ["" : 18, "local" : 1]>\n'

BRANCH_ON_A_SHAPE = """
graph (float[rows, 3] x) => (float[?, ?] y) {
    rows = Shape <end = 1> (x)
    one = Constant <value_ints = [1]> ()
    is_single = Equal (rows, one)
    y = If (is_single) <
        then_branch = single () => (float[?, ?] twice) { twice = Concat <axis = 0> (x, x) },
        else_branch = several () => (float[?, ?] turned) { turned = Transpose (x) }
    >
}"""

BRANCH_ON_AN_INPUT = """
graph (float[2, 3] x, int64 rate) => (float[2, 3] y) {
    usual = Constant <value_int = 16000> ()
    is_usual = Equal (rate, usual)
    y = If (is_usual) <
        then_branch = same () => (float[2, 3] kept) { kept = Identity (x) },
        else_branch = other () => (float[2, 3] scaled) {
            factor = Cast <to = 1> (rate)
            scaled = Mul (x, factor)
        }
    >
}"""

COUNTED_LOOP = """
graph (float[steps, 3] x, float[3] start) => (float[3] last, float[steps, 3] all) {
    shape = Shape (x)
    zero = Constant <value_int = 0> ()
    count = Gather (shape, zero)
    last, all = Loop (count, , start) <
        body = step (int64 i, bool going, float[3] state) => (bool on, float[3] next, float[3] y) {
            on = Identity (going)
            row = Gather (x, i)
            sum = Add (state, row)
            next = Tanh (sum)
            y = Neg (next)
        }
    >
}"""

GROWING_LOOP = """
graph (float[n] x) => (float[?] y) {
    yes = Constant <value = bool {1}> ()
    limit = Constant <value_int = 20> ()
    y = Loop ("", yes, x) <
        body = step (int64 i, bool going, float[?] short) => (bool on, float[?] long) {
            negated = Neg (short)
            long = Concat <axis = 0> (short, negated)
            size = Size (long)
            on = Less (size, limit)
        }
    >
}"""

BACKWARD_SCAN = """
graph (float[2] start, float[2, 5] x) => (float[2] last, float[2, 5] all) {
    last, all = Scan (start, x) <
        num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
        scan_output_axes = [-1], scan_output_directions = [1],
        body = step (float[2] state, float[2] item) => (float[2] next, float[2] y) {
            next = Add (state, item)
            y = Mul (next, item)
        }
    >
}"""

NESTED_FUNCTIONS = """
graph (float[2, 3] x) => (float[2, 3] y) {
    first = local.Twice <slope = 0.5> (x)
    y = local.Leak (first)
}
<domain: "local", opset_import: ["" : 18]>
Leak <slope: float = 0.1> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }
<domain: "local", opset_import: ["" : 18, "local" : 1]>
Twice <slope> (x) => (y) {
    first = local.Leak <slope: float = @slope> (x)
    y = local.Leak <slope: float = @slope> (first)
}"""

ODD_OUTPUTS = """
graph (float[2, 3] x, float[3] w, float[1] unused) => (float[2, 3] x, float[3] w, float[2, 3] y,
                                                       float[2, 3] same, int64[2] shape) {
    sum = Add (x, w)
    y = Relu (sum)
    same = Identity (y)
    shape = Shape (y)
}"""


def cases():
    x = floats(2, 3)
    for rows in 1, 4:
        yield written(f"if-rows-{rows}", HEADER + BRANCH_ON_A_SHAPE, {"x": floats(rows, 3)})
    for rate in 8000, 16000:
        yield written(f"if-{rate}", HEADER + BRANCH_ON_AN_INPUT, {"x": x, "rate": np.int64(rate)})
    yield written("counted-loop", HEADER + COUNTED_LOOP, {"x": floats(5, 3), "start": floats(3)})
    yield written("growing-loop", HEADER + GROWING_LOOP, {"x": floats(3)})
    yield written("backward-scan", HEADER + BACKWARD_SCAN, {"start": floats(2), "x": floats(2, 5)})
    yield written("nested-functions", HEADER + NESTED_FUNCTIONS, {"x": x})

    inputs, weights = {"x": x, "unused": floats(1)}, {"w": floats(3)}
    default = written("default-input", HEADER + ODD_OUTPUTS, inputs, weights)
    yield default
    yield answered("overridden-default", default.model, inputs | {"w": floats(3)})

    backward = written("nodes-out-of-order", HEADER + ODD_OUTPUTS, inputs, weights)
    backward.model.graph.node.reverse()
    yield backward
