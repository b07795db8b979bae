"""What cannot be captured runs uncaptured, gives the right result, and says why."""

import functools
import random
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from compilebackend import graphed
from compilebackend.cudagraphs.engine.skips import CaptureError, Reason
from tests.cudagraphs.models import WARM, WIDTH, batch, close, grads, mlp, twins


def waits(x):
    return x * x.sum().item()


def selects(x):
    return x[x > 0]


def uploads(x):
    return x + torch.ones(WIDTH).cuda()


def synchronizes(x):
    y = x + 1
    torch.cuda.current_stream().synchronize()
    return y * 2


generator = functools.cache(lambda: torch.Generator("cuda"))


def draws_privately(x):
    return x + 0 * torch.rand(WIDTH, device="cuda", generator=generator())


def draws_in_python(x):
    return x + 0 * random.random()


def differentiates(x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(x.tanh().sum(), x)


def swallows_errors(x):
    try:
        return x * x.sum().item()
    except Exception:
        return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (waits, Reason.SYNC),
        (swallows_errors, Reason.SYNC),
        (selects, Reason.DATA_DEPENDENT),
        (uploads, Reason.HOST_WORK),
        (draws_privately, Reason.UNSAFE_OPERATOR),
        (draws_in_python, Reason.HOST_WORK),
        (differentiates, Reason.AUTOGRAD),
        (synchronizes, Reason.FAILED),
    ],
)
def test_an_uncapturable_function_runs_as_it_is(meter, function, reason):
    fast, stream = graphed(function), torch.cuda.current_stream()
    for _ in range(WARM):
        x = batch()
        close(fast(x), function(x))
    assert (meter.replays, meter.skips) == (0, {reason.value})
    assert torch.cuda.current_stream() == stream and not torch.cuda.is_current_stream_capturing()


def test_capturing_goes_on_after_a_failed_capture(meter):
    good, bad = graphed(lambda x: x + torch.rand_like(x)), graphed(synchronizes)
    for function in (good, bad, good):
        meter.reset()
        for _ in range(WARM):
            function(batch())
    assert meter.replays >= 3


def test_running_out_of_memory_in_a_capture_is_survived(meter):
    def function(x):
        y = x + 1
        if torch.cuda.is_current_stream_capturing():
            torch.empty(2**45, device="cuda")
        return y

    fast, stream = graphed(function), torch.cuda.current_stream()
    for _ in range(WARM):
        x = batch()
        close(fast(x), x + 1)
    assert meter.skips == {"out of memory"} and torch.cuda.current_stream() == stream


@pytest.mark.parametrize("returned", [True, False])
def test_state_kept_in_python_is_not_frozen(meter, returned):
    class Running(nn.Module):
        total = 0

        def forward(self, x):
            self.total = self.total + x
            return self.total if returned else x * 2

    model, x = Running(), batch()
    fast = graphed(model)
    for _ in range(2 * WARM):
        fast(x)
    close(model.total, x * 2 * WARM)
    assert meter.skips == {"Python side effect"}


def test_an_uncapturable_backward_gives_eagers_gradients(meter):
    class Waits(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * grad.sum().item()

    model, control = twins()
    fast = graphed(lambda x: Waits.apply(model(x)))
    for _ in range(WARM + 1):
        x = batch()
        (fast(x).mean() + Waits.apply(control(x)).mean()).backward()
        close(grads(model), grads(control))
    assert meter.skips == {"waits for the GPU"}


def test_the_functions_own_error_reaches_the_caller(cuda):
    fast = graphed(lambda x: x @ x)
    for _ in range(WARM):
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            fast(batch())


def test_strict_names_the_operator_and_the_line(cuda, monkeypatch):
    monkeypatch.setenv("CB_CUDAGRAPHS", "strict")
    fast = graphed(waits)
    line = f"test_skips.py:{waits.__code__.co_firstlineno + 1}"
    with pytest.raises(CaptureError, match=f"_local_scalar_dense.*{line}"):
        for _ in range(WARM):
            fast(batch())


def test_each_skip_is_logged_once(cuda, monkeypatch, capsys):
    monkeypatch.setenv("CB_LOG", "cudagraphs")
    fast = graphed(waits)
    for _ in range(2 * WARM):
        fast(batch())
    assert capsys.readouterr().err.count("waits: not captured: waits for the GPU") == 1


def test_zero_switches_graphs_off(wrap, meter, monkeypatch):
    monkeypatch.setenv("CB_CUDAGRAPHS", "0")
    fast = wrap(mlp().requires_grad_(False))
    for _ in range(WARM):
        fast(batch())
    assert (meter.captures, meter.skips) == (0, set())


def test_the_manual_has_a_cure_for_each_reason():
    manual = (Path(__file__).parents[2] / "docs" / "cuda-graphs.md").read_text()
    listed = re.findall(r"^\| `([^`]+)` \|.+\|$", manual.partition("## Skip reasons")[2], re.MULTILINE)
    assert listed == [reason.value for reason in Reason]
