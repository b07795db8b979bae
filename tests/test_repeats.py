"""Repeated layers are traced once, and nothing else about them changes."""

import copy
import random
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from compilebackend import pipeline
from compilebackend.frontend import compilation, repeats
from compilebackend.passes.diagnostics import counters
from tests.checking import check

LAYERS = 4


@pytest.fixture(autouse=True)
def short_layers_count(monkeypatch):
    monkeypatch.setattr(repeats, "MIN_WINDOW", 3)


def pasted(fn, *args, **keywords):
    """Checks it against eager. Gives the number of pasted uses, and of traces begun."""
    before, trace = counters["pasted"], compilation.aot_autograd.trace
    with mock.patch.object(compilation.aot_autograd, "trace", wraps=trace) as traces:
        check(fn, *args, **{"atol": 1e-4, "rtol": 1e-4, "fallbacks": ["native_dropout"]} | keywords)
    return counters["pasted"] - before, traces.call_count


def stack(layer):
    def run(x, *weights):
        for w in weights:
            x = layer(x, w)
        return x

    return run


def operands(gradients=False, device="cpu"):
    shapes = [(3, 4)] + [(4, 4)] * LAYERS
    return [torch.randn(shape, device=device, requires_grad=gradients) for shape in shapes]


def residual(x, w):
    return x + F.dropout(F.gelu(F.layer_norm(x, (4,)) @ w), 0.25)


def work(seen):
    return [
        (len(each.kernels), Counter(type(step) for step in each.graph.steps), len(each.graph.outputs))
        for each in seen
    ]


@pytest.mark.parametrize("gradients", [False, True])
def test_a_layer_is_traced_once_and_fuses_as_before(gradients, device):
    args = operands(gradients, device)
    with pipeline.observing() as ours:
        assert pasted(stack(residual), *args) == (LAYERS - 1, 1)
    torch.compiler.reset()
    with mock.patch.object(compilation, "find_repeats", lambda graph: []), pipeline.observing() as plain:
        assert pasted(stack(residual), *args) == (0, 1)
    assert work(ours) == work(plain)


def attend(x, *caches):
    for cache in caches:
        x = x + (x @ cache.T).softmax(1) @ cache
    return x


def assert_attends(compiled, lengths, **marks):
    x, caches = torch.randn(3, 4), [torch.randn(n, 4) for n in lengths]
    for cache in caches:
        torch._dynamo.mark_dynamic(cache, 0, **marks)
    torch.testing.assert_close(compiled(x, *caches), attend(x, *caches))


def test_layers_with_a_symbol_each_are_pasted_while_those_agree():
    compiled, before = torch.compile(attend, backend="cb"), counters["pasted"]
    for lengths in ([5] * 4, [9] * 4, [6, 7, 8, 9]):
        assert_attends(compiled, lengths)
        assert counters["pasted"] - before == 3


def test_the_guard_on_equal_sizes_comes_back_from_the_cache():
    assert_attends(torch.compile(attend, backend="cb"), [5] * 4)
    torch.compiler.reset()
    compiled, before = torch.compile(attend, backend="cb"), counters.copy()
    assert_attends(compiled, [6] * 4)
    assert (counters - before).keys().isdisjoint(["compiles", "pasted"])
    assert_attends(compiled, [7, 6, 5, 4])
    torch.compiler.reset()
    assert_attends(torch.compile(attend, backend="cb"), [4, 5, 6, 7])


def test_sizes_are_not_equated_by_overridden_hints():
    assert_attends(torch.compile(attend, backend="cb"), [9, 8, 7, 6], hint_override=8)


def test_symbolic_sizes():
    def layer(x, w):
        return (x @ w).tanh().reshape(x.size(0) * 2, 2).softmax(0).reshape(x.shape) + x

    x, *weights = operands(True)
    torch._dynamo.mark_dynamic(x, 0)
    compiled, before = torch.compile(stack(layer), backend="cb", fullgraph=True), counters["pasted"]
    for each in (x, torch.randn(7, 4, requires_grad=True)):
        results = [fn(each, *weights) for fn in (compiled, stack(layer))]
        torch.testing.assert_close(
            *([y, *torch.autograd.grad(y.square().sum(), [each, *weights])] for y in results)
        )
    assert counters["pasted"] - before >= LAYERS - 2


def test_layers_that_differ_in_a_constant_or_in_their_wiring_stay_apart():
    def fn(x, *weights):
        for at, w in enumerate(weights * 2):
            y = (x @ w).tanh()
            a, b = (y, x) if at == 3 else (x, y)
            x = (a - b) * (0.5 if at == 5 else 0.25)
        return x

    assert pasted(fn, *operands(True)) == (5, 1)


def test_layers_with_other_strides_or_frozen_weights_get_their_own_trace():
    x, a, b, c, d = operands(True)
    layer = lambda x, w: (x @ w.reshape(2, 8).reshape(4, 4)).tanh() + x
    assert pasted(stack(layer), x, a, b.detach(), c, d.detach().t().requires_grad_(), a, a)[0] == 3


def test_gradients_of_other_layouts_and_missing_ones():
    def fn(x, *weights):
        sides = []
        for w in weights:
            y = (x @ w).tanh()
            sides.append((y * 2).flatten().sin().view(3, 4).exp())
            x = y * x
        return x.t().sin(), sides[0].sum(), sides[1] > 1, sides[2].t().contiguous(), sides[3].detach() + 1

    count, traces = pasted(fn, *operands(True))
    assert count and traces == 1


def test_views_that_leave_a_layer_still_alias():
    def fn(x, *weights):
        views = []
        for w in weights:
            row = w[0]
            x = (x * row).tanh() + 1
            views += [row, x.t()]
        views[2].add_(1)
        views[3].mul_(2)
        return x, *views

    assert pasted(fn, *operands()) == (LAYERS - 1, 1)
    args = operands()
    x, *views = torch.compile(fn, backend="cb")(*args)
    assert views[-1].data_ptr() == x.data_ptr() and views[-2].data_ptr() == args[-1].data_ptr()


def test_writes_between_the_stretches_keep_their_order():
    def layer(x, cache):
        y = (x @ cache).tanh() * 2
        cache[:3] += y
        return (x @ cache.t()).sin() + y

    count, traces = pasted(stack(layer), *operands())
    assert count >= LAYERS - 1 and traces == 1
    x, cache, *_ = operands()
    assert pasted(lambda x, cache: stack(layer)(x, *[cache] * LAYERS), x, cache)[0]


def test_running_statistics_are_updated_in_each_layer():
    layers = [(nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Tanh(), nn.Softmax(0)) for _ in range(LAYERS)]
    ours = nn.Sequential(*(each for layer in layers for each in layer))
    theirs, x, before = copy.deepcopy(ours), torch.randn(8, 4), counters["pasted"]
    torch.testing.assert_close(torch.compile(ours, backend="cb")(x), theirs(x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert counters["pasted"] > before


def test_modes_that_change_within_the_graph():
    def fn(x, *weights):
        run = stack(lambda x, w: (x @ w).float().tanh() + x)
        with torch.no_grad():
            frozen = run(x, *weights)
        with torch.autocast("cpu"):
            rounded = run(x, *weights)
        return frozen, rounded, run(x, *weights)

    count, traces = pasted(fn, *operands(True), atol=0.1, rtol=0.05)
    assert count >= 2 * (LAYERS - 1) and traces == 1
    frozen, rounded, exact = torch.compile(fn, backend="cb", fullgraph=True, dynamic=False)(*operands(True))
    assert torch.allclose(frozen, exact, atol=1e-5) and not torch.allclose(rounded, exact, atol=1e-5)


def test_a_write_that_nothing_announced_has_the_graph_traced_again(monkeypatch):
    monkeypatch.setattr(repeats, "_UNSURE", ())
    layer = lambda x, w: F.batch_norm(x, w[0], w[1], training=True).tanh() + x
    assert pasted(stack(layer), *operands())[1] == 2


def test_gradients_that_have_no_memory():
    pasted(stack(lambda x, w: (x @ w).sgn() + x.sin()), *operands(True), fallbacks=["_efficientzerotensor"])


def test_code_that_cb_does_not_know_turns_it_off():
    opaque = torch.compiler.allow_in_graph(lambda x: x + 1)
    assert pasted(lambda *args: opaque(stack(residual)(*args)), *operands()) == (0, 1)


def test_a_nested_compile_region_is_compiled_once():
    layer = torch.compiler.nested_compile_region(lambda x, w: (x @ w).tanh() + x)
    seen = check(stack(layer), *operands(), fallbacks=["invoke_subgraph"])
    assert [each.region.role.value for each in seen] == ["subgraph", "inference"]


STEPS = """
    {a} @ w; ({a} + {b}).tanh(); {a} * {b}.sigmoid(); {a}.t(); {a}.flatten().view(4, 4); {a}.contiguous();
    {a}[1].expand(4, 4); {a}.max(1, keepdim=True)[0] + {b}; torch.cat({a}.chunk(2)[::-1]); {a}.detach();
    F.dropout({a}, 0.5); F.dropout({a}, 0.5, False); {a}.clone().add_({b}); F.relu({a} - 1, True);
    {a} * torch.tensor([1.0, -1, 0.5, 2]); torch.where({a} > 0, {b}, 0.5); {a}[[1, 0, 3, 3]]; w; w.t();
    F.layer_norm({a}, (4,), w[0]); {a} + torch.rand(4); {a}.double().float(); {a}.sin() / {a}.size(0);
    state.add_({a}.detach()) * 0.5; state[:, :1] * {a}; {a}.cumsum(0) / 4
""".split(";")  # noqa: SIM905


@pytest.mark.long
@pytest.mark.parametrize("seed", range(16))
def test_random_layers(seed):
    choose, names, lines = random.Random(seed).choice, ["x", "y"], []
    for at in range(9):
        lines.append(f"v{at} = " + choose(STEPS).strip().format(a=choose(names[-3:]), b=choose(names)))
        names.append(f"v{at}")
    lines += [f"x, y = v8, {choose(names)}", f"kept.append({choose(names)})"]
    body = "".join(f"        {line}\n" for line in lines)
    source = (
        f"def fn(x, y, state, *weights):\n    kept = []\n    for w in weights:\n{body}    return x * y, *kept"
    )
    exec(source, scope := {"torch": torch, "F": F})
    args = [torch.randn(4, 4, requires_grad=seed % 2 == 0 and at != 2) for at in range(8)]
    fallbacks = ["native_dropout", "rand"]
    assert pasted(scope["fn"], *args, fallbacks=fallbacks, dynamic=seed % 8 == 3)[1] == 1, source
