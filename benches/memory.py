"""The peak memory and the time of `stream-executor run` on the CPU, at two sizes of each program.

The peak is that of the process, less what it takes for a tiny program, over the bytes of the
program's buffers. The larger size has ten times the bytes. A time is the processor's in user mode.
"""

import argparse
import json
import math
import os
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

SIDE = 2048
BYTES = {"f16": 2, "f32": 4}


@dataclass
class Buffer:
    role: str
    shape: list[int]
    dtype: str = "f32"


@dataclass
class Case:
    buffers: dict[str, Buffer]
    thunks: list[dict[str, object]]
    flags: list[str] = field(default_factory=list)


@dataclass
class Cost:
    peak_bytes: int
    seconds: float


def one_matrix(count: int, dtype: str = "f32") -> Case:
    buffers = {
        "x": Buffer("input", [1, SIDE], dtype),
        "w": Buffer("constant", [SIDE, SIDE * count], dtype),
        "y": Buffer("output", [1, SIDE * count], dtype),
    }
    return Case(buffers, [{"op": "gemm", "a": "x", "b": "w", "out": "y"}])


def stacked(count: int) -> Case:
    buffers = {
        "x": Buffer("input", [1, SIDE]),
        "w": Buffer("constant", [count, SIDE, SIDE]),
        "y": Buffer("output", [count, SIDE]),
    }
    thunks: list[dict[str, object]] = [
        {
            "op": "gemm",
            "a": "x",
            "b": {"buffer": "w", "shape": [SIDE, SIDE], "offset": index * SIDE * SIDE},
            "out": {"buffer": "y", "shape": [1, SIDE], "offset": index * SIDE},
        }
        for index in range(count)
    ]
    return Case(buffers, thunks)


def replicas(count: int) -> Case:
    case = stacked(count)
    case.buffers["x"].role = "constant"
    case.thunks.insert(0, {"op": "map", "inputs": {"a": "x"}, "expr": "a", "out": "state"})
    case.buffers["state"] = Buffer("state", [1, SIDE])
    for thunk in case.thunks[1:]:
        thunk["a"] = "state"
    case.flags = ["--device", "cpu:0,cpu:1,cpu:2,cpu:3"]
    return case


def saved(count: int, side: int = SIDE) -> Case:
    shape = [count, side, side]
    buffers = {"x": Buffer("input", shape), "y": Buffer("output", shape)}
    return Case(buffers, [{"op": "map", "inputs": {"a": "x"}, "expr": "a + 1", "out": "y"}])


def folded(count: int) -> Case:
    case = one_matrix(count)
    case.thunks[0]["b"] = "squares"
    case.thunks.insert(0, {"op": "map", "inputs": {"a": "w"}, "expr": "a * a", "out": "squares"})
    case.buffers["squares"] = Buffer("temp", case.buffers["w"].shape)
    return case


CASES: dict[str, Callable[[int], Case]] = {
    "One matrix": one_matrix,
    "One matrix, converted to `f16`": lambda count: one_matrix(count, "f16"),
    "Slices of a stacked constant": stacked,
    "The same on four replicas": replicas,
    "An input, and an output that is saved": saved,
    "One matrix that is folded": folded,
}


def write_zeros(path: Path, buffers: dict[str, Buffer]) -> None:
    """Writes `f32` tensors of zeros.

    The file is sparse so that this process stays small: a child's peak starts from its parent's.
    """
    header = {}
    end = 0
    for name, buffer in buffers.items():
        if buffer.role in ("input", "constant"):
            start, end = end, end + math.prod(buffer.shape) * BYTES["f32"]
            header[name] = {"dtype": "F32", "shape": buffer.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def measure(binary: Path, case: Case) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        buffers = {name: vars(buffer) for name, buffer in case.buffers.items()}
        program = {"version": 1, "buffers": buffers, "thunks": case.thunks}
        Path(folder, "program.json").write_text(json.dumps(program))
        write_zeros(Path(folder, "data"), case.buffers)
        command = [str(binary), "run", "program.json", "--data", "data", "--out", "out"]
        flags = case.flags or ["--device", "cpu"]
        child = subprocess.Popen(command + flags, cwd=folder, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode != 0:
            raise subprocess.CalledProcessError(child.returncode, command)
        return Cost(usage.ru_maxrss * 1024, usage.ru_utime)


def held_bytes(case: Case) -> int:
    held = (buffer for buffer in case.buffers.values() if buffer.role != "temp")
    return sum(math.prod(buffer.shape) * BYTES[buffer.dtype] for buffer in held)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    binary = parser.parse_args().binary.resolve()
    base = measure(binary, saved(1, side=1)).peak_bytes
    print("| Program | Peak | Peak at ten times the size | Time at ten times the size |")
    print("| --- | --- | --- | --- |")
    for name, make in CASES.items():
        cases = [make(16), make(160)]
        costs = [measure(binary, case) for case in cases]
        peaks = [
            (it.peak_bytes - base) / held_bytes(case) for it, case in zip(costs, cases, strict=True)
        ]
        growth = costs[1].seconds / costs[0].seconds
        print(f"| {name} | {peaks[0]:.2f} | {peaks[1]:.2f} | {growth:.0f}× |", flush=True)


if __name__ == "__main__":
    main()
