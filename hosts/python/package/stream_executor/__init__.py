"""Runs ONNX models on AMD's GPUs, NVIDIA's GPUs and the CPU.

    model = stream_executor.load("model.onnx", device="auto")
    outputs = model.run({"input_ids": ids})

The modules `onnxruntime`, `torch` and `backend` put it inside ONNX Runtime, `torch.compile` and
ONNX's test runner. Logs go to the logger `stream_executor`.
"""

from . import errors
from ._machine import Device, Diagnosis, Finding, devices, doctor
from ._model import Model, Port, load
from ._native import VERSION as __version__
from ._native import Array
from .errors import Error

__all__ = [
    "Array",
    "Device",
    "Diagnosis",
    "Error",
    "Finding",
    "Model",
    "Port",
    "__version__",
    "devices",
    "doctor",
    "errors",
    "load",
]
