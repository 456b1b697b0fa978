"""Has the command that is named run a dense layer, from files in the current folder."""

import json
import struct
import subprocess
import sys
from pathlib import Path

PROGRAM = {
    "version": 1,
    "buffers": {
        "x": {"dtype": "f32", "shape": [1, 2], "role": "input"},
        "w": {"dtype": "f32", "shape": [2, 2], "role": "constant"},
        "y": {"dtype": "f32", "shape": [1, 2], "role": "output"},
    },
    "thunks": [{"op": "gemm", "a": "x", "b": "w", "out": "y", "activation": "relu"}],
}
TENSORS = {
    "x": {"dtype": "F32", "shape": [1, 2], "data_offsets": [0, 8]},
    "w": {"dtype": "F32", "shape": [2, 2], "data_offsets": [8, 24]},
}

header = json.dumps(TENSORS).encode()
values = struct.pack("<6f", 1, 1, 1, -2, 3, -4)
Path("data").write_bytes(struct.pack("<Q", len(header)) + header + values)
Path("model.json").write_text(json.dumps(PROGRAM))

subprocess.run([sys.argv[1], "run", "model.json", "--data", "data", "--out", "y"], check=True)

y = struct.unpack("<2f", Path("y").read_bytes()[-8:])
if y != (4, 0):
    sys.exit(f"y is {y}, not (4, 0)")
