"""Higher derivatives and batched gradients are eager's, and ordinary training keeps nothing for them."""

import contextlib
import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad
from torch.autograd.functional import hessian, jacobian
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from compilebackend import pipeline, stats
from compilebackend.frontend.kept_inputs import SMALL_BYTES, Keeper

LARGE = SMALL_BYTES  # elements


@pytest.fixture(autouse=True)
def nobody_has_asked(monkeypatch):
    monkeypatch.setattr(Keeper, "asked", False)


def cb(function, dynamic=None, **options):
    return torch.compile(function, backend="cb", dynamic=dynamic, options=options)


def leaf(*shape, device="cpu"):
    return torch.randn(shape, device=device, requires_grad=True)


def penalized(function, x, parameters=(), order=2, around=contextlib.nullcontext):
    """The derivatives of each order, and the next random number."""
    torch.manual_seed(1)
    with around():
        results = function(x)
    loss = sum(each.float().sin().sum() for each in (results if isinstance(results, tuple) else [results]))
    found = []
    for _ in range(order - 1):
        found += grad(loss, x, create_graph=True)
        loss = loss + found[-1].square().sum()
    return found, grad(loss, [x, *parameters], allow_unused=True), torch.rand(2, device=x.device)


def test_each_order_is_compiled(device):
    x, function = leaf(3, 5, device=device).double(), lambda x: (x.tanh() * x.exp().sum(0)).sigmoid()
    with pipeline.observing() as seen:
        assert_close(penalized(cb(function), x, order=3), penalized(function, x, order=3))
    roles = [each.region.role.value for each in seen if each.kernels]
    assert roles.count("forward") >= 3 and roles.count("backward") >= 3


def test_a_critic_with_state_and_random_numbers():
    """Spectral norm reads what it updates, and the batch norm must count each batch once."""
    layers = [nn.utils.parametrizations.spectral_norm(nn.Linear(4, 6)), nn.BatchNorm1d(6), nn.Dropout(0.3)]
    eager = nn.Sequential(*layers, nn.Tanh()).double()
    ours, x = copy.deepcopy(eager), leaf(5, 4).double()
    compiled = cb(ours)
    for _ in range(2):
        assert_close(penalized(compiled, x, ours.parameters()), penalized(eager, x, eager.parameters()))
    assert_close(ours.state_dict(), eager.state_dict())


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, y := x.exp())
        return y

    @staticmethod
    def backward(ctx, gradient):
        x, y = ctx.saved_tensors
        return -gradient * x * y


class Once(Reversed):
    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[1]


def test_a_backward_that_minds_the_grad_mode_is_named():
    x = leaf(4)
    with pytest.raises(RuntimeError, match=r"\.py:\d+ for create_graph=True.*torch.compiler.disable"):
        grad(cb(lambda x: Once.apply(x).sum())(x), x, create_graph=True)


def broken_in_two(x):
    y = x.sin()
    z = y * 2
    torch._dynamo.graph_break()
    return (y + z).tanh() * x


def writing(x):
    y = x.cos()
    torch._dynamo.graph_break()
    return y.mul_(x).sin(), y


def with_views(x):
    y = x.exp()
    return y[0], y.t()[1:], x[1], (x > 0).float()


FUNCTIONS = {
    "own backward": lambda x: Reversed.apply(x.sin()) * x.detach(),
    "graph break": broken_in_two,
    "written input": writing,
    "views": with_views,
    "checkpoint": lambda x: checkpoint(lambda y: F.dropout(y.sin(), 0.5).exp(), x, use_reentrant=False),
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_second_derivatives(name):
    x = leaf(3, 4)
    assert_close(penalized(cb(FUNCTIONS[name]), x), penalized(FUNCTIONS[name], x))


def test_the_modes_of_the_forward_hold():
    @contextlib.contextmanager
    def around():
        with torch.autocast("cpu", torch.bfloat16), sdpa_kernel(SDPBackend.MATH):
            yield

    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    x = leaf(1, 1, 3, 4)
    assert_close(*(penalized(each, x, around=around) for each in (cb(attend), attend)), atol=0.05, rtol=0.05)


def test_inside_a_checkpoint_and_after_a_cache_hit():
    x, function = leaf(4), lambda x: x.sin() * x
    cb(function)(x).sum().backward()
    torch.compiler.reset()
    hits, compiled = stats()["cache_hits"], cb(function)
    assert_close(penalized(lambda x: checkpoint(compiled, x, use_reentrant=False), x), penalized(function, x))
    assert stats()["cache_hits"] > hits


def test_sizes_become_symbolic():
    compiled, counts = cb(function := lambda x: x.sin().mean(0) * x.shape[0], dynamic=True), []
    for rows in (3, 4, 5):
        x = leaf(rows, 2)
        assert_close(penalized(compiled, x), penalized(function, x))
        counts.append(stats()["compiles"])
    assert counts[1] == counts[2]


def test_a_view_keeps_its_history_after_a_first_call_with_a_leaf():
    compiled, x = cb(function := lambda x: x.sin() * x.sum()), leaf(4)
    compiled(x)
    curvature = lambda function: hessian(lambda x: function(x.view(4)).square().sum(), x)
    assert_close(curvature(compiled), curvature(function))


def test_batched_gradients():
    x, seeds, function = leaf(4), torch.randn(3, 4), lambda x: F.dropout(x.sin() * x.sum(), 0.5)

    def each_kind(function):
        torch.manual_seed(1)
        y = function(x)
        return (
            grad(y, x, seeds, is_grads_batched=True, retain_graph=True),
            torch.vmap(lambda seed: grad(y, x, seed, retain_graph=True))(seeds),
            jacobian(function, x, vectorize=True),
            [hessian(lambda x: function(x).square().sum(), x, vectorize=each) for each in (False, True)],
        )

    assert_close(each_kind(cb(function)), each_kind(function))


def shifted(compiled, x):
    """With whether the input of the compiled function outlived the call."""
    y = x * 2
    memory = weakref.ref(y.untyped_storage())
    result = compiled(y)
    del y
    return result.sum(), memory() is not None


def test_ordinary_training_keeps_no_input_after_its_first_step():
    x, compiled = leaf(LARGE), cb(lambda x: x.exp())
    shifted(compiled, x)[0].backward()
    loss, outlived = shifted(compiled, x)
    assert not outlived
    with pytest.raises(RuntimeError, match="CB_KEEP_INPUTS=1"):
        grad(loss, x, create_graph=True)
    assert_close(grad(shifted(compiled, x)[0], x, create_graph=True)[0], 2 * (2 * x).exp())


def test_inputs_are_kept_on_request():
    x, compiled = leaf(LARGE), cb(lambda x: x.exp(), keep_inputs=True)
    shifted(compiled, x)[0].backward()
    assert_close(grad(shifted(compiled, x)[0], x, create_graph=True)[0], 2 * (2 * x).exp())


def test_an_input_that_is_updated_with_the_result_is_freed():
    y, compiled = leaf(4) * 2, cb(lambda x: x.exp())
    y += compiled(y)
    memory = weakref.ref(y.untyped_storage())
    del y
    gc.collect()
    assert memory() is None


def test_what_cannot_be_run_again_is_an_error():
    x, bias = leaf(4), torch.ones(4)
    y = cb(lambda x, bias: (x + bias).exp())(x, bias).sum()
    bias += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        grad(y, x, create_graph=True)
    with pytest.raises(RuntimeError, match="rng=eager"):
        grad(cb(lambda x: F.dropout(x).exp(), rng="fused")(x).sum(), x, create_graph=True)
