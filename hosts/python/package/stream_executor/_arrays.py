"""NumPy's arrays as the native half takes them."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import errors
from ._native import Array

#: The name that NumPy, PyTorch and CuPy have for each of our types.
TYPE_NAMES = {
    "bool": "bool",
    "i8": "int8",
    "i16": "int16",
    "i32": "int32",
    "i64": "int64",
    "u8": "uint8",
    "u16": "uint16",
    "u32": "uint32",
    "u64": "uint64",
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    "c64": "complex64",
    "c128": "complex128",
}
OUR_TYPES = {theirs: ours for ours, theirs in TYPE_NAMES.items()}


@functools.cache
def numpy_type(dtype: str) -> np.dtype[Any]:
    if dtype != "bf16":
        return np.dtype(TYPE_NAMES[dtype])
    try:
        import ml_dtypes
    except ImportError as missing:
        raise errors.UnsupportedError("NumPy has no bf16; install ml_dtypes") from missing
    bf16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bf16


def view(array: NDArray[Any], dtype: str) -> Array:
    """Shares the memory of a contiguous array, whose elements have the size of `dtype`."""
    return Array._on_host(array.reshape(-1).view(np.uint8), dtype, array.shape)


def _rounded(name: str, array: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Warns of a finite value that becomes infinite."""
    with np.errstate(over="ignore"):
        result = array.astype(numpy_type(dtype))
    is_infinite = np.isinf(result)
    if is_infinite.any() and (lost := array[is_infinite & np.isfinite(array)]).size:
        message = f"`{name}` holds {lost[0]}, which becomes infinite as {dtype}; scale it"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return result


def _converted(name: str, array: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Floats are rounded. Anything else is converted only if it keeps its value."""
    wanted = numpy_type(dtype)
    found = array.dtype
    are_floats = found.name.startswith(("float", "bfloat")) and dtype in (
        "f16",
        "bf16",
        "f32",
        "f64",
    )
    are_complex = found.kind == wanted.kind == "c"
    if are_floats or are_complex:
        return _rounded(name, array, dtype)
    if found.kind in "biu" or array.size == 0:
        result = array.astype(wanted)
        if np.array_equal(result, array):
            return result
    raise errors.InvalidDataError(f"`{name}` is {found}, which does not fit the model's {dtype}")


def lend(name: str, value: Any, dtype: str | None = None) -> Array:
    """`value` as an array of `dtype`, or of its own type. It is copied only if it has to be."""
    try:
        array = np.asarray(value, order="C")
    except ValueError as error:
        raise errors.InvalidDataError(f"`{name}` cannot be made an array: {error}") from error
    if dtype is None:
        dtype = OUR_TYPES.get(array.dtype.name)
        if dtype is None:
            raise errors.InvalidDataError(f"`{name}` is {array.dtype}, which no buffer has")
    if array.dtype != numpy_type(dtype):
        array = _converted(name, array, dtype)
    return view(array, dtype)


def empty(dtype: str, shape: Sequence[int]) -> NDArray[Any]:
    return np.empty(shape, numpy_type(dtype))


def download(array: Array, dtype: DTypeLike | None, copy: bool | None) -> NDArray[Any]:
    """`Array.__array__`."""
    if copy is False:
        raise ValueError("an array on a device cannot reach NumPy without a copy")
    result = empty(array.dtype, array.shape)
    array._copy_into(view(result, array.dtype))
    return result if dtype is None else result.astype(dtype, copy=False)
