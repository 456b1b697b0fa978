"""Runs one of the executor's plans on PyTorch's tensors and stream, and checks the result.

cargo build --release --example torch_op
python examples/torch/gelu_matmul.py target/release/examples/libtorch_op.so
"""

import argparse
import ctypes
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_void_p, py_object, pythonapi

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

# A capsule keeps only a pointer to its name.
FRESH, USED = b"dltensor", b"used_dltensor"
ON_ERROR = ctypes.CFUNCTYPE(None, c_char_p)

pointer_in = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", pythonapi)
)
rename = ctypes.PYFUNCTYPE(c_int, py_object, c_char_p)(("PyCapsule_SetName", pythonapi))
capsule_of = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", pythonapi)
)


def given_away(tensor: torch.Tensor) -> c_void_p:
    capsule = to_dlpack(tensor)
    pointer = c_void_p(pointer_in(capsule, FRESH))
    rename(capsule, USED)
    return pointer


def checked(function: Callable[..., int | None], *arguments: object) -> c_void_p:
    messages: list[bytes] = []
    result = function(*arguments, ON_ERROR(messages.append))
    if result is None:
        raise SystemExit(messages[0].decode())
    return c_void_p(result)


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Runs a plan on PyTorch's tensors and stream."
    )
    parser.add_argument("library", help="the path of libtorch_op.so")
    library = ctypes.CDLL(parser.parse_args().library)
    library.op_new.restype = library.op_call.restype = c_void_p
    device = b"rocm:0" if torch.version.hip else b"cuda:0"

    for stream in (torch.cuda.Stream(), torch.cuda.default_stream()):
        with torch.cuda.stream(stream):
            # Neither is dense, and `a` starts in the middle of its storage.
            a = torch.zeros(512, 1025, device="cuda")[:, 1:]
            b = torch.randn(256, 1024, device="cuda").T
            handle = c_void_p(stream.cuda_stream)
            op = checked(library.op_new, device, handle, given_away(a), given_away(b))

            # The values arrive late, so a copy or another stream would see zeros.
            torch.cuda._sleep(1_000_000_000)
            a.normal_()
            found = from_dlpack(capsule_of(checked(library.op_call, op), FRESH, None))
            assert not stream.query(), "the call waited for the device"
            expected = torch.nn.functional.gelu(a.double() @ b.double())
            torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-3)

            held = torch.cuda.memory_allocated()
            del a, b
            assert torch.cuda.memory_allocated() == held, (
                "the op did not keep its matrices"
            )
            library.op_free(op)
            assert torch.cuda.memory_allocated() < held, (
                "the op did not give its matrices back"
            )
            print(f"{stream}: off by at most {(found - expected).abs().max():.1e}")
            del found


if __name__ == "__main__":
    main()
