"""A model with inputs and the outputs that they should give, and the verdict on one run of it."""

import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from safetensors.numpy import load_file, save_file


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    inputs: dict
    outputs: dict
    #: A float may be off by this share of its own size.
    relative: float = 0.0
    #: It may also be off by this share of the largest finite element of its output.
    of_largest: float = 1e-4
    #: It may also be off by this much.
    absolute: float = 1e-7
    #: An integer may be off by this much, where it is a float that has been rounded.
    steps: int = 0
    #: The 16-bit type that the model is computed in, if any.
    precision: str | None = None


@dataclass
class Verdict:
    #: `passed`, `refused` (the error code `unsupported`) or `wrong` (anything else).
    kind: str
    reason: str = ""


def count_wrong(case, got, want):
    if want.dtype.kind in "biu":
        distance = np.maximum(got, want).astype(object) - np.minimum(got, want).astype(object)
        return np.count_nonzero(distance > case.steps)
    rounding = {"float16": 2e-3, "bfloat16": 2e-2}.get(want.dtype.name, 1e-6)
    got, want = got.astype(np.float64), want.astype(np.float64)
    largest = np.abs(want[np.isfinite(want)]).max(initial=0)
    absolute = max(case.absolute, max(case.of_largest, rounding) * largest)
    is_close = np.isclose(got, want, max(case.relative, rounding), absolute, equal_nan=True)
    return np.count_nonzero(~is_close)


def compare(case, results):
    for name, want in case.outputs.items():
        got = results.get(name)
        found = "missing" if got is None else f"{got.dtype}{got.shape}"
        if found != f"{want.dtype}{want.shape}":
            return Verdict("wrong", f"{name} is {found}, not {want.dtype}{want.shape}")
        if wrong := count_wrong(case, got, want):
            return Verdict("wrong", f"{wrong} of the {want.size} elements of {name} are wrong")
    return Verdict("passed")


def judge(command, device, case):
    with tempfile.TemporaryDirectory() as folder:
        model, data, out = (Path(folder, name) for name in ("m.onnx", "in", "out"))
        onnx.save(case.model, model)
        save_file(case.inputs, data)
        call = [command, "run", model, "--data", data, "--out", out, "--device", device, "--json"]
        if case.precision:
            call += ["--precision", case.precision]
        try:
            done = subprocess.run(call, check=False, capture_output=True, timeout=600)
            error = json.loads(done.stdout).get("error")
        except (subprocess.TimeoutExpired, json.JSONDecodeError) as failure:
            return Verdict("wrong", f"there is no report: {failure}")
        if error:
            kind = "refused" if error["code"] == "unsupported" else "wrong"
            return Verdict(kind, error["message"])
        return compare(case, load_file(out))
