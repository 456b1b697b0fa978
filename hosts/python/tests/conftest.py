import pytest


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the device that the tests run on")


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


@pytest.fixture
def gpu(device):
    if device.startswith("cpu"):
        pytest.skip("needs a GPU, or the stand-in for one")
    return device
