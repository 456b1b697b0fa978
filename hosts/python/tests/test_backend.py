"""The module for `onnx.backend`."""

import unittest
import warnings

import numpy as np
import onnx.backend.test
from models import assert_close, random
from stream_executor import backend


def test_onnxs_own_runner_scores_it(device):
    place = "cpu" if device.startswith("cpu") else "cuda"
    with warnings.catch_warnings():
        # ONNX's cases overflow on purpose as they are made.
        warnings.simplefilter("ignore")
        runner = onnx.backend.test.BackendTest(backend, __name__)
    runner.include(f"^test_(add|gemm_all_attributes|reshape_one_dim|top_k|where_example)_{place}$")
    result = unittest.TestResult()
    runner.test_suite.run(result)
    assert result.errors == result.failures == []
    assert result.testsRun - len(result.skipped) == 5


def test_a_node_runs_alone():
    x = random(2, 3)
    outputs = backend.run_node(onnx.helper.make_node("Mul", ["x", "x"], ["y"]), [x, x])
    assert_close(outputs["y"], np.square(x))
    assert backend.supports_device("CPU")
    assert not backend.supports_device("TPU")
