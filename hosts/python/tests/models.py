"""Small ONNX models, with random weights."""

import ctypes
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx.parser
import onnxruntime
from onnx import numpy_helper


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)


def parse(graph, **weights):
    opsets = '"": 21, "com.microsoft": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> model {graph}")
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in weights.items())
    return model.SerializeToString()


def expected(model, inputs):
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def assert_close(found, wanted, tolerance=1e-4):
    found = np.asarray(found)
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    np.testing.assert_allclose(
        found, wanted, atol=tolerance * np.abs(wanted).max(initial=0), rtol=0
    )


def run_python(source, *arguments):
    """Runs a script in a new interpreter, which can import this module."""
    start = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
    command = [sys.executable, "-c", start + textwrap.dedent(source), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


class MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in NAMES.split())


def assert_leaks_nothing(call):
    """Eight threads make 100,000 calls. A leak in each would come to 100,000 objects, or to 3 MB."""

    def repeat(count):
        for _ in range(count):
            call()

    read = ctypes.CDLL(None).mallinfo2
    read.restype = MallocInfo
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(repeat, [500] * 8))
        before, objects = read(), sys.getallocatedblocks()
        list(pool.map(repeat, [12500] * 8))
    after = read()
    assert sys.getallocatedblocks() - objects < 10_000
    assert after.uordblks - before.uordblks < 1 << 20


DENSE = parse(
    "(float[batch, 8] x) => (float[batch, 4] y) { p = MatMul(x, w)  y = Relu(p) }", w=random(8, 4)
)


def dense(x):
    return np.maximum(np.asarray(x, np.float32) @ random(8, 4), 0)


# The length of its second product depends on data.
SELECTING = parse(
    """(float[n, 8] x) => (float[m, 4] y) <int64[1] zero = {0}> {
        h = MatMul(x, first)
        top = ReduceMax<keepdims = 0>(h, one)
        limit = Constant<value_float = 2.0>()
        is_high = Greater(top, limit)
        places = NonZero(is_high)
        rows = Squeeze(places, zero)
        chosen = Gather(h, rows)
        y = MatMul(chosen, second)
    }""",
    first=random(8, 8),
    second=random(8, 4),
    one=np.array([1]),
)

# One step of attention, with a cache of a fixed length.
DECODER = parse(
    """(float[1, 1, 32] q, float[1, 1, 16] k, float[1, 1, 16] v,
        float[1, 1, 64, 16] past_k, float[1, 1, 64, 16] past_v, int32[1] last)
        => (float[1, 1, 32] y, float[1, 1, 64, 16] present_k, float[1, 1, 64, 16] present_v) {
        y, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(
            q, k, v, past_k, past_v, last, total)
    }""",
    total=np.array(64, np.int32),
)
