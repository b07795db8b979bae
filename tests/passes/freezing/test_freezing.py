"""With `freeze`, work on the weights is done once, and again whenever torch knows that they changed."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from compilebackend import pipeline
from compilebackend.cpu_kernels.products.problem import Form
from compilebackend.frontend import freezing
from compilebackend.passes.freezing import arrange
from tests.checking import check
from tests.cpu_kernels.products.conftest import choose

aten = torch.ops.aten
FREEZE = {"freeze": True}
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(autouse=True)
def inference(monkeypatch):
    choose(monkeypatch, own=True)
    with torch.no_grad():
        yield


class Formula(nn.Module):
    def __init__(self, fn, **shapes):
        super().__init__()
        self.fn = fn
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.randn(shape) / 4))

    def forward(self, x):
        return self.fn(self, x)


def normalised(layer, norm):
    for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
        tensor.uniform_(0.5, 2)
    return nn.Sequential(layer, norm).eval()


def small():
    return normalised(nn.Linear(8, 16), nn.BatchNorm1d(16))


def frozen(model):
    return torch.compile(model, backend="cb", fullgraph=True, options=FREEZE)


def calls(seen):
    return [step for each in seen for step in each.graph.steps if step not in each.kernels]


def operators(seen):
    return {node.target for each in seen for node in each.region.module.graph.nodes}


def test_batch_norm_is_folded_and_no_weight_is_copied_in_a_call(device):
    model = normalised(nn.Conv2d(64, 24, 3, bias=False), nn.BatchNorm2d(24)).append(nn.ReLU()).to(device)
    x = torch.randn(2, 64, 5, 5, device=device).contiguous(memory_format=torch.channels_last)
    seen = check(model, x, options=FREEZE, kernels=int(device == "cuda"), atol=1e-3, rtol=1e-3)
    assert aten._native_batch_norm_legit_no_training.default not in operators(seen)
    assert device == "cuda" or calls(seen)[0].target.problem.form & Form.PACKED_B


@pytest.mark.parametrize(("plane", "padding"), [((13, 10), 1), ((16, 15), (0, 2))])
def test_winograd_is_as_exact_as_eager_and_keeps_its_infinities(plane, padding):
    model, x = nn.Conv2d(72, 52, 3, padding=padding), torch.randn(2, 72, *plane).relu()
    with pipeline.observing() as seen:
        actual = (compiled := frozen(model))(x)
    assert [call.target.name for call in calls(seen)] == ["cb_winograd", "cb_unless_winograd"]
    exact = copy.deepcopy(model).double()(x.double())
    assert (actual - exact).norm() <= 2 * (model(x) - exact).norm()
    x[0, 3, 5, 5], x[1, 0, -1, -1], x[1, 7, 0, 2] = torch.inf, -torch.inf, torch.nan
    torch.testing.assert_close(compiled(x), model(x), equal_nan=True, **CLOSE)


def test_only_scales_and_shifts_by_channel_are_folded():
    def fn(m, x):
        y = (F.conv2d(x, m.w) * m.scale - m.shift) / m.divisor
        return y * m.by_pixel

    model = Formula(fn, w=(4, 4, 1, 1), scale=(1, 4, 1, 1), shift=(4, 1, 1), divisor=(), by_pixel=(4,))
    used = operators(check(model, torch.randn(2, 4, 4, 4), options=FREEZE, **CLOSE))
    assert aten.mul.Tensor in used and used.isdisjoint([aten.sub.Tensor, aten.div.Tensor])


@pytest.mark.parametrize("dynamic", [False, True])
def test_siblings_become_one_product(device, dynamic):
    def fn(m, x):
        q, k, v = (F.linear(x, weight) for weight in (m.q, m.k, m.v))
        return q.view(-1), k * v

    model = Formula(fn, q=(72, 130), k=(40, 130), v=(40, 130)).to(device)
    options = FREEZE | {"cudagraphs": "0"}
    seen = check(model, torch.randn(2, 20, 130, device=device), options=options, dynamic=dynamic, **CLOSE)
    assert len(calls(seen)) == 1


def test_an_odd_width_is_padded_once_on_a_gpu(cuda, monkeypatch):
    monkeypatch.setattr(arrange, "pays", lambda *_: True)
    model, x = nn.Linear(24, 37).to(cuda).half(), torch.randn(16, 24, device=cuda).half()
    seen = check(model, x, options=FREEZE, kernels=1, atol=1e-2, rtol=1e-2)
    assert calls(seen)[0].produces[0].shape == (16, 40)


def test_constants_are_folded_but_not_what_is_random_mutated_or_returned():
    def fn(m, x):
        m.count.add_(1)
        return x * m.w.exp() + m.count.sin() + F.dropout(m.w), m.w.cos()

    model = Formula(fn, w=(8,), count=(8,))
    twin, x = copy.deepcopy(model), torch.randn(8)
    with pipeline.observing() as seen:
        compiled = frozen(model)
        for seed in range(3):
            torch.manual_seed(seed)
            actual = compiled(x)
            torch.manual_seed(seed)
            torch.testing.assert_close(actual, twin(x))
            actual[1].zero_()
    assert aten.exp.default not in operators(seen)


CHANGES = {
    "in place": lambda model: model[0].weight.mul_(2),
    "state dict": lambda model: model.load_state_dict(small().state_dict()),
    "new data": lambda model: setattr(model[1].bias, "data", model[1].bias + 1),
    "new parameter": lambda model: setattr(model[0], "bias", nn.Parameter(model[0].bias + 1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_torch_tracks_is_seen(device, change):
    model, x = small().to(device), torch.randn(4, 8, device=device)
    compiled = frozen(model)
    for _ in range(2):
        for _ in range(3):  # enough for a CUDA graph to be recorded
            torch.testing.assert_close(compiled(x), model(x), **CLOSE)
        CHANGES[change](model)


def test_a_write_behind_torchs_back_is_seen_once_it_is_announced():
    model, x = small(), torch.randn(4, 8)
    compiled = frozen(model)
    before = compiled(x)
    model[0].weight.data.mul_(2)
    assert torch.equal(compiled(x), before)
    torch.autograd.graph.increment_version(model[0].weight)
    torch.testing.assert_close(compiled(x), model(x), **CLOSE)


def test_modules_that_share_code_keep_their_own_weights(device):
    models, x = [small().to(device) for _ in range(2)], torch.randn(4, 8, device=device)
    run = frozen(lambda model, x: model(x))
    with pipeline.observing() as seen:
        for model in models * 3:
            torch.testing.assert_close(run(model, x), model(x), **CLOSE)
    assert len(seen) == 1


def test_a_later_compile_gets_no_weights_from_the_cache():
    x = torch.randn(4, 8)
    for model in (small(), small()):
        torch.compiler.reset()
        torch.testing.assert_close(frozen(model)(x), model(x), **CLOSE)


def test_what_was_derived_goes_with_its_weights(monkeypatch):
    derived, original = [], freezing._Derived.of

    def watched(self, weights):
        tensors = original(self, weights)
        derived.append(weakref.ref(tensors[0]))
        return tensors

    monkeypatch.setattr(freezing._Derived, "of", watched)
    run, models = frozen(lambda model, x: model(x)), [small(), small()]
    for model in models:
        run(model, torch.randn(4, 8))
    del models[1], model
    gc.collect()
    assert [each() is None for each in derived] == [False, True]


def test_weights_made_in_inference_mode():
    with torch.inference_mode():
        model, x = small(), torch.randn(4, 8)
        torch.testing.assert_close(frozen(model)(x), model(x), **CLOSE)


def test_training_is_not_frozen():
    model = small()
    with torch.enable_grad():
        check(model, torch.randn(4, 8), options=FREEZE, **CLOSE)


def test_layers_that_follow_each_other_are_both_folded():
    pairs = (normalised(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)) for _ in range(2))
    check(nn.Sequential(*pairs), torch.randn(2, 8, 5, 5), options=FREEZE, **CLOSE)


def test_a_step_of_a_fused_optimizer_is_seen():
    model, x = normalised(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)), torch.randn(2, 8, 5, 5)
    frozen = torch.compile(model, backend="cb", options=FREEZE)
    frozen(x)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.SGD(model.parameters(), lr=0.1, fused=True).step()
    torch.testing.assert_close(frozen(x), model(x), **CLOSE)


def test_a_scale_that_makes_a_weight_infinite_is_not_folded():
    model, x = Formula(lambda m, x: F.linear(x, m.w) / m.s, w=(16, 8), s=(16,)), torch.randn(4, 8)
    frozen = torch.compile(model, backend="cb", options=FREEZE)
    torch.testing.assert_close(frozen(x), model(x), **CLOSE)
    model.s[3] = 0
    with pytest.warns(Warning, match="infinity or NaN"):
        torch.testing.assert_close(frozen(x), model(x), **CLOSE)
