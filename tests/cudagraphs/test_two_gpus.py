"""Work goes to its tensors' GPU, whichever is current."""

import copy

import pytest
import torch
from torch.nn import functional as F

from compilebackend import graphed
from tests.checking import check
from tests.cudagraphs.conftest import compiled
from tests.cudagraphs.models import WARM, batch, close, grads, mlp

pytestmark = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.fixture(autouse=True)
def first_stays_current():
    yield
    assert torch.cuda.current_device() == 0


def test_kernels_run_on_the_gpu_that_is_not_current():
    x = torch.randn(8, 8, device="cuda:1", requires_grad=True)
    check(lambda x: (x.sin() @ x).softmax(0), x)
    check(lambda x: x.cos().to("cuda:0").exp(), x, fallbacks=["_to_copy"])


def test_a_second_variant_of_a_kernel_is_loaded_on_its_gpu():
    fast, x = torch.compile(torch.sin, backend="cb"), torch.randn(65, device="cuda:1")
    for part in x[:64], x[1:]:
        close(fast(part), part.sin())


def test_each_gpu_has_its_own_graphs(wrap, meter):
    models = [mlp().to(f"cuda:{index}") for index in (1, 0)]
    runs = [(wrap(model), model, copy.deepcopy(model)) for model in models]
    for _ in range(WARM + 1):
        meter.reset()
        for fast, model, control in runs:
            x = batch().to(model[0].weight.device)
            outputs = fast(x), control(x)
            (outputs[0].sum() + outputs[1].sum()).backward()
            assert outputs[0].device == x.device
            close((outputs[0], grads(model)), (outputs[1], grads(control)))
    assert (meter.replays, meter.skips) == (4, set())


@pytest.mark.parametrize("front", [graphed, compiled])
def test_a_model_that_spans_both(meter, front):
    def spanning(layers):
        return lambda x: layers[1](layers[0](x).to("cuda:1")).to("cuda:0") * x

    model = torch.nn.ModuleList([mlp(), mlp().to("cuda:1")])
    control = copy.deepcopy(model)
    fast = front(spanning(model))
    for _ in range(WARM + 1):
        meter.reset()
        x = batch()
        outputs = fast(x), spanning(control)(x)
        (outputs[0].sum() + outputs[1].sum()).backward()
        close((outputs[0], grads(model)), (outputs[1], grads(control)))
    assert meter.replays >= 3 if front is compiled else meter.skips == {"several devices"}


@pytest.mark.parametrize("mode", ["0", "1"])
def test_independent_work_on_both_in_one_graph(mode):
    def function(a, b):
        return (a.sin() @ a.T).sum(0), (b.sin() @ b.T).sum(0), a.exp(), b.exp()

    fast = torch.compile(function, backend="cb", options={"cudagraphs": mode})
    for _ in range(WARM):
        args = batch(), batch().to("cuda:1")
        torch.testing.assert_close(fast(*args), function(*args))


def test_random_numbers_come_from_the_tensors_gpu(wrap, meter):
    function, x = lambda x: F.dropout(x.sin()) + torch.rand_like(x), batch().to("cuda:1")
    fast, draws = wrap(function), []
    for each in fast, function:
        torch.manual_seed(0)
        draws.append([each(x) for _ in range(WARM)] + [batch()])
    close(*draws)
    assert meter.replays


@pytest.mark.parametrize(
    ("given", "function"),
    [
        (0, lambda x: (x.sin(), torch.ones(4, device="cuda"), torch.rand(4, device="cuda") * 0)),
        (1, lambda x: x.to(torch.device("cuda")).sin()),
        (1, lambda x: x.cuda().sin()),
    ],
)
def test_a_device_without_an_index_is_the_current_one(wrap, given, function):
    fast, x = wrap(function), batch().to(f"cuda:{given}")
    for current in [0] * WARM + [1] * WARM + [0]:
        with torch.cuda.device(current):
            torch.testing.assert_close(fast(x), function(x))
