"""Whole training and decoding loops, and what they cost in steady state."""

import pytest
import torch

from compilebackend import graphed
from tests.cudagraphs.conftest import compiled
from tests.cudagraphs.models import WARM, Transformer, batch, close, randn, twins


def test_a_transformer_trains_like_its_control(wrap, meter):
    model, control = twins(lambda: Transformer().cuda())
    runs = [(f, torch.optim.SGD(m.parameters(), 0.1)) for f, m in ((wrap(model), model), (control, control))]
    for _ in range(10):
        ids, labels = torch.randint(16, (2, 2, 8), device="cuda")
        inputs = {"labels": labels, "unused": randn(3, requires_grad=True), "ids": ids}
        for function, optimizer in runs:
            optimizer.zero_grad()
            function(inputs)["loss"].backward()
            optimizer.step()
    close(model.state_dict(), control.state_dict())
    assert inputs["unused"].grad is None and model.unused.grad is None
    assert (meter.captures, meter.skips) == (2, set()) and meter.replays >= 16


@pytest.mark.parametrize(
    "make",
    [lambda p: torch.optim.SGD(p, 0.1, momentum=0.9), lambda p: torch.optim.AdamW(p, 0.01)],
    ids=["sgd", "adamw"],
)
def test_forward_backward_and_optimizer_are_one_replay_each(simulator, make):
    model, control = twins()
    optimizer, control_optimizer = make(model.parameters()), make(control.parameters())
    forward, step = compiled(model), compiled(optimizer.step)

    def measured(function, *args):
        simulator.reset_counts()
        result = function(*args)
        counts = simulator.counts()
        other = set(counts.aten_calls) - {"copy_", "_foreach_copy_", "_foreach_clone"}
        work.append((counts.graph_replays, counts.triton_launches, other))
        return result

    for _ in range(WARM + 2):
        work, x, grad = [], batch(), batch()
        measured(measured(forward, x).backward, grad)
        measured(step)
        control(x).backward(grad)
        control_optimizer.step()
        model.zero_grad()
        control.zero_grad()
    assert work == [(1, 0, set())] * 3
    close(model.state_dict(), control.state_dict())


def decode(cache, position, token):
    cache.index_copy_(0, position, token)
    return (token @ cache.T).softmax(-1) @ cache


def test_a_decode_step_does_not_copy_its_cache(wrap, simulator):
    fast, cache = wrap(decode), batch(16)
    expected = cache.clone()
    for step in range(WARM + 1):
        position, token = torch.tensor([step], device="cuda"), batch(1)
        simulator.reset_counts()
        found = fast(cache, position, token)
        counts = simulator.counts()
        close([found, cache], [decode(expected, position, token), expected])
    assert (counts.graph_replays, counts.triton_launches) == (1, 0)
    assert counts.aten_calls == {"copy_": 3}  # the position, the token and the result
    assert "copy_" not in counts.replayed_aten_calls
    assert counts.traffic or counts.replayed_aten_calls["index_copy_"]  # `graphed` replays no kernel of ours
    assert all(launch.stored < cache.nbytes for launch in counts.traffic)


def test_a_graphed_optimizer_step_matches_eager(meter):
    model, control = twins()
    optimizer, control_optimizer = (
        torch.optim.Adam(m.parameters(), 0.01, capturable=True) for m in (model, control)
    )
    step = graphed(optimizer.step)
    for iteration in range(3 * WARM):
        x = batch()
        (model(x).sum() + control(x).sum()).backward()
        step()
        control_optimizer.step()
        for module in (model, control):
            module.zero_grad(set_to_none=iteration >= 2 * WARM)
        close(model.state_dict(), control.state_dict())
    assert meter.replays >= WARM
