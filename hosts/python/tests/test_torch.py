"""The backend of `torch.compile`."""

import copy
import logging
import warnings

import pytest
from models import assert_close

torch = pytest.importorskip("torch")
from stream_executor.torch import FallbackWarning, refresh

nn = torch.nn


@pytest.fixture(autouse=True)
def fresh_inference():
    torch._dynamo.reset()
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        yield


@pytest.fixture
def place(device):
    """Where the tensors are. A stand-in GPU computes on those of the host."""
    return "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"


@pytest.fixture
def compiled(device, place):
    options = {"device": device} if place == "cpu" else {}
    return lambda module, **more: torch.compile(
        module, backend="stream_executor", options=options, **more
    )


@pytest.fixture
def initializes(caplog):
    caplog.set_level(logging.INFO, "stream_executor")
    return lambda: sum(line.startswith("initialized") for line in caplog.messages)


def assert_same(found, wanted, tolerance=1e-4):
    assert (found.device, found.dtype) == (wanted.device, wanted.dtype)
    assert_close(found.float().cpu(), wanted.float().cpu().numpy(), tolerance)


def convolutional(place):
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
    module[1].running_mean.normal_()
    return module.to(place).eval()


def test_it_gives_eagers_answer_and_sees_each_change_of_a_weight(compiled, place, initializes):
    module = convolutional(place)
    fast = compiled(module)
    x = torch.randn(2, 3, 10, 10, device=place)

    def replace_memory():
        module[0].bias.data = module[0].bias + 1

    def fused_step():
        module[0].bias.grad = torch.ones_like(module[0].bias)
        torch.optim.Adam([module[0].bias], lr=1, fused=True).step()

    def train_statistics():
        module.train()(x)
        module.eval()
        refresh()

    changes = [
        lambda: None,
        lambda: module[0].weight.mul_(2),
        lambda: module[1].running_mean.add_(1),
        lambda: module.load_state_dict(convolutional(place).state_dict()),
        replace_memory,
        fused_step,
        train_statistics,
    ]
    for count, change in enumerate(changes, 1):
        change()
        for _ in range(2):
            assert_same(fast(x), module(x))
        assert initializes() == count


def test_modules_of_one_class_keep_their_own_weights(compiled, place, initializes):
    modules = [convolutional(place) for _ in range(2)]
    x = torch.randn(2, 3, 10, 10, device=place)
    for module in modules * 2:
        assert_same(compiled(module)(x), module(x))
    assert initializes() == 2


def test_a_transformer_runs_at_any_length(compiled, place, initializes):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(50, 32)
            self.norm = nn.LayerNorm(32)
            self.heads = nn.Linear(32, 96)

        def forward(self, ids):
            batch, length = ids.shape
            heads = self.heads(self.norm(self.words(ids))).view(batch, length, 3, 2, 16)
            mixed = nn.functional.scaled_dot_product_attention(
                *heads.permute(2, 0, 3, 1, 4), is_causal=True
            )
            return mixed.transpose(1, 2).reshape(batch, length, 32)

    module = Block().to(place).eval()
    fast = compiled(module)
    for length in (5, 9, 17):
        ids = torch.randint(50, (2, length), device=place)
        assert_same(fast(ids), module(ids))
    assert initializes() == 3


def test_a_result_keeps_its_type_and_its_layout(compiled, place, initializes):
    def function(x):
        return (x @ x.T).relu()[:3].T * 2, x.argmax(1)

    x = torch.randn(4, 8, device=place).bfloat16()
    for found, wanted in zip(compiled(function)(x), function(x), strict=True):
        assert_same(found, wanted, 2e-2)
        assert found.stride() == wanted.stride()
    assert initializes() == 1


def test_a_graph_that_needs_gradients_stays_with_pytorch(compiled, place):
    module = convolutional(place)
    twin = copy.deepcopy(module)
    x = torch.randn(2, 3, 10, 10, device=place)
    fast = compiled(module)
    with torch.enable_grad():
        with pytest.warns(FallbackWarning, match="needs gradients"):
            first = fast(x)
        # A second warning would be an error.
        (first + fast(x)).sum().backward()
        (2 * twin(x)).sum().backward()
    assert_same(module[0].weight.grad, twin[0].weight.grad)


def test_gradients_that_a_graph_turns_on_are_kept(compiled, place):
    weight = torch.ones(3, device=place, requires_grad=True)

    def function(x):
        with torch.enable_grad():
            return x * weight

    with pytest.warns(FallbackWarning, match="needs gradients"):
        assert compiled(function)(torch.ones(3, device=place)).requires_grad


def test_weights_that_change_at_every_call_stay_with_pytorch(compiled, place, initializes):
    module = nn.Linear(4, 4).to(place)
    fast = compiled(module)
    x = torch.ones(1, 4, device=place)

    def step():
        module.bias.add_(1)
        assert_same(fast(x), module(x))

    for _ in range(3):
        step()
    with pytest.warns(FallbackWarning, match="change at every call"):
        step()
    step()
    assert initializes() == 3


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: torch.linalg.det(x @ x), "Det"),
        (lambda x: x.add_(1) * 2, "in place"),
        (lambda x: x[0], "a view of an argument"),
        (lambda x: torch.special.zeta(x + 2, 2), "the exporter fails"),
    ],
)
def test_a_graph_that_we_cannot_take_stays_with_one_warning(compiled, place, function, reason):
    x = torch.rand(3, 3, device=place)
    twin = x.clone()
    fast = compiled(function)
    with pytest.warns(FallbackWarning, match=reason):
        assert_same(fast(x), function(twin))
    # A second warning would be an error.
    assert_same(fast(x), function(twin))
    assert_same(x, twin)
