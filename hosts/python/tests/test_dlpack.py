"""Arrays that stay on the device."""

import ctypes

import numpy as np
import pytest
import stream_executor as se
from models import DENSE, assert_close, dense, random
from stream_executor import errors


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class View:
    """Another framework's matrix, over the memory of one of ours."""

    def __init__(self, array, shape, strides, offset=0):
        self.array, self.shape, self.strides, self.offset = array, shape, strides, offset
        self.__dlpack_device__ = array.__dlpack_device__
        self.streams = []

    def __dlpack__(self, stream):
        self.streams.append(stream)
        capsule = self.array.__dlpack__()
        get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        tensor = DLTensor.from_address(address)
        for axis in range(2):
            tensor.shape[axis] = self.shape[axis]
            tensor.strides[axis] = self.strides[axis]
        tensor.byte_offset = 4 * self.offset
        return capsule


def test_outputs_stay_on_the_device_of_an_uploaded_input(device):
    model = se.load(DENSE, device)
    y = model.run({"x": model.upload(random(3, 8))})["y"]
    assert (type(y), y.dtype, y.shape) == (se.Array, "f32", (3, 4))
    assert_close(y, dense(random(3, 8)))
    with pytest.raises(errors.InvalidDataError, match=r"is f64\[3, 8\]; give it as f32\[3, 8\]"):
        model.run({"x": model.upload(np.zeros((3, 8)))})


def test_numpy_shares_an_array_of_the_cpu():
    model = se.load(DENSE, "cpu")
    y = model.run({"x": model.upload(random(3, 8))})["y"]
    first, second = np.from_dlpack(y), np.from_dlpack(y)
    del y, model
    assert np.shares_memory(first, second)
    assert_close(first, dense(random(3, 8)))


def test_a_producers_array_may_be_strided_or_misaligned(gpu):
    model = se.load(DENSE, gpu)
    data = random(10, 10)
    array = model.upload(data)
    flat = data.reshape(-1)
    views = [
        (View(array, [3, 8], [8, 1]), flat[:24].reshape(3, 8)),
        (View(array, [3, 8], [8, 1], offset=1), flat[1:25].reshape(3, 8)),
        (View(array, [3, 8], [1, 10], offset=2), data.T[2:5, :8]),
        (View(array, [3, 8], [0, 1]), [flat[:8]] * 3),
    ]
    for view, x in views * 2:
        assert_close(model.run({"x": view})["y"], dense(x))
        assert view.streams[-1:] == [model._native.stream_handle()]
    with pytest.raises(errors.InvalidArgumentError, match="move it there"):
        se.load(DENSE, "cpu").run({"x": views[0][0]})


def test_torch_on_the_host_gets_its_own_tensors_back(device):
    torch = pytest.importorskip("torch")
    model = se.load(DENSE, device)
    x = torch.from_numpy(random(8, 3)).bfloat16().T
    for given in (x, x.float().requires_grad_()):
        y = model.run({"x": given})["y"]
        assert isinstance(y, torch.Tensor)
        assert_close(y, dense(x.float()))


def test_torch_on_a_gpu_is_in_order_with_its_stream(gpu):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    model = se.load(DENSE, gpu)
    source = torch.from_numpy(random(9, 8)).cuda()
    model.run({"x": source[:8]})
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        for view in (lambda x: x[:8], lambda x: x[1:], lambda x: x[:8].T):
            x = torch.zeros_like(source)
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                # A run that was not on this stream would see the zeros.
                torch.cuda._sleep(50_000_000)
                x.copy_(source)
                y = model.run({"x": view(x)})["y"]
                x.zero_()
                assert y.device == source.device
                assert_close(y.cpu(), dense(view(source).cpu()))


def test_cupy_is_in_order_with_its_stream(gpu):
    cupy = pytest.importorskip("cupy")
    model = se.load(DENSE, gpu)
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.asarray(random(9, 8)) * 2
        for view in (x, x[1:], x[::-1], x[:8].T):
            y = model.run({"x": view})["y"]
            assert isinstance(y, cupy.ndarray)
            assert_close(y.get(), dense(view.get()))


def test_jax_gets_its_own_arrays_back(device):
    jax = pytest.importorskip("jax")
    model = se.load(DENSE, device)
    places = {jax.devices("cpu")[0]} | (set() if device == "cpu" else {jax.devices()[0]})
    for place in places:
        x = jax.device_put(random(3, 8), place) * 2
        y = model.run({"x": x})["y"]
        assert y.devices() == {place}
        assert_close(y, dense(x))
