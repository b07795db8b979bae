"""Recordings and their memory are bounded, and are given back."""

import gc
import random

import pytest
import torch

from compilebackend import graphed
from compilebackend.settings import Settings
from tests.cudagraphs.conftest import compiled
from tests.cudagraphs.models import WARM, batch, close, mlp, warm_up


def pool_bytes():
    gc.collect()
    torch.cuda.empty_cache()
    return sum(s["total_size"] for s in torch.cuda.memory_snapshot() if any(s["segment_pool_id"]))


@pytest.mark.parametrize("front", [graphed, lambda f: compiled(f, dynamic=True)], ids=["graphed", "backend"])
def test_many_shapes_stay_under_the_cap(meter, front):
    def function(x):
        return x @ x.T @ x

    fast, rows, reserved = front(function), random.Random(0).sample([*range(9, 209)] * 5, 1000), []
    for call, count in enumerate(rows):
        x = batch(count)
        found = fast(x)
        if call % 50 == 49:
            close(found, function(x))
            reserved.append(torch.cuda.memory_reserved())
    assert meter.captures == Settings().cudagraphs_max and "too many recordings" in meter.skips
    assert reserved[-1] == reserved[len(reserved) // 2]


def test_the_cap_is_a_setting(meter, monkeypatch):
    monkeypatch.setenv("CB_CUDAGRAPHS_MAX", "2")
    fast = graphed(torch.tanh)
    for rows in [2, 3, 4, 5] * 2 * WARM:
        fast(batch(rows))
    assert (meter.captures, meter.replays) == (2, 2 * (2 * WARM - 2))


def test_a_shape_that_does_not_repeat_is_not_captured(meter):
    fast = graphed(torch.tanh)
    for rows in range(1, 30):
        fast(batch(rows))
    assert (meter.captures, meter.skips) == (0, {"inputs do not repeat"})


def test_shapes_and_functions_share_pools(cuda):
    sizes = []
    for rows in (6, 5, 4):
        model = mlp()
        sizes.append((fast := graphed(model), warm_up(fast, model, rows), pool_bytes()))
    assert sizes[0][-1] == sizes[-1][-1]


def test_saved_activations_are_not_copied(wrap, simulator):
    model = mlp()
    fast = wrap(model)
    warm_up(fast, model)
    x, grad = batch(), batch()
    torch.autograd.grad(fast(x), [*model.parameters()], grad)  # its strides are not those of a sum's gradient
    simulator.reset_counts()
    torch.autograd.grad(fast(x), [*model.parameters()], grad)
    counts = simulator.counts()
    assert counts.graph_replays == 2 and not counts.triton_launches and not counts.graph_captures
    counts.aten_calls.pop("fill_", 0)  # torch 2.11 sets the random state before any replay
    assert sum(counts.aten_calls.values()) == 4, counts  # in and out, for each direction


@pytest.mark.parametrize("how", ["drop", "reset"])
def test_memory_is_given_back(wrap, how):
    before, model = pool_bytes(), mlp()
    fast = wrap(model)
    warm_up(fast, model)
    assert pool_bytes() > before
    if how == "drop":
        del fast, model
    else:
        torch.compiler.reset()
    assert pool_bytes() == before


def test_a_parameter_replaced_on_every_step_does_not_thrash(wrap, meter):
    model, x = mlp().requires_grad_(False), batch()
    fast = wrap(model)
    for call in range(120):
        if call % 3 == 0:
            model[0].weight.data = model[0].weight.data.clone()
        fast(x)
    assert meter.captures <= 10
