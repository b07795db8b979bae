"""The parts of torch that surround a compiled call keep working."""

import copy

import pytest
import torch
from torch import func
from torch.testing import assert_close

from tests.checking import check
from tests.workflows.models import Block, gradients


def test_inference_mode_outside(device, seen):
    block, x = Block().to(device), torch.randn(4, 16, device=device)
    compiled = torch.compile(block, backend="cb")
    with torch.inference_mode():
        for _ in range(3):
            result = compiled(x.clone())
        assert result.is_inference()
        assert_close(result, block(x))
    with torch.no_grad():
        assert not compiled(x).is_inference()
        assert_close(compiled(result), block(result))


def test_inference_mode_inside(device, seen):
    block, x = Block().to(device), torch.randn(4, 16, device=device)
    assert_close(torch.compile(torch.inference_mode()(block), backend="cb")(x), block(x))


def test_a_cache_made_in_inference_mode_is_updated_in_place(seen):
    def step(cache, position, x):
        cache.index_copy_(0, position, x.sin())
        return cache[1:], cache.sum(0)

    with torch.inference_mode():
        ours, theirs = torch.zeros(2, 4, 8).unbind()
        for position in torch.arange(3).view(3, 1):
            x = torch.randn(1, 8)
            assert_close(torch.compile(step, backend="cb")(ours, position, x), step(theirs, position, x))
    assert_close(ours, theirs)


class RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, limit):
        ctx.save_for_backward(x)
        ctx.limit = limit
        ctx.mark_non_differentiable(inside := x.abs() < limit)
        return x.clamp(-limit, limit).round(), inside

    @staticmethod
    def backward(ctx, gradient, _):
        (x,) = ctx.saved_tensors
        return 2 * gradient * (x.abs() < ctx.limit), None


def test_an_autograd_function_keeps_its_own_backward():
    check(lambda x: RoundThrough.apply(x * 3, 2.0), torch.randn(5, 7, requires_grad=True))


def test_module_and_tensor_hooks_run(seen):
    def run(block, compiles):
        calls = []
        block.up.register_forward_pre_hook(lambda _, args: (args[0] * 2,))
        block.up.register_forward_hook(lambda _, args, out: calls.append(out.detach().mean()) or out + 1)
        block.down.weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        block.down.bias.register_post_accumulate_grad_hook(lambda bias: calls.append(bias.grad.clone()))

        def loss(x):
            y = block(x)
            y.register_hook(lambda gradient: gradient * 3)
            return y.square().mean()

        (torch.compile(loss, backend="cb") if compiles else loss)(x).backward()
        return calls, gradients(block)

    block, x = Block(), torch.randn(4, 16)
    assert_close(run(copy.deepcopy(block), True), run(block, False))


def test_saved_tensor_hooks_may_move_activations(seen):
    eager, x = Block(), torch.randn(4, 16)
    block = copy.deepcopy(eager)
    pack = lambda tensor: tensor.detach().t().contiguous() if tensor.ndim == 2 else tensor
    unpack = lambda tensor: tensor.t() if tensor.ndim == 2 else tensor
    for each in (torch.compile(block, backend="cb"), eager):
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            loss = each(x).square().mean()
        loss.backward()
    assert_close(gradients(block), gradients(eager))


def energy(x):
    return (x.sin() * x.softmax(-1)).sum()


TRANSFORMS = {
    "vmap of grad": lambda x: func.vmap(func.grad(energy))(x),
    "jvp": lambda x: func.jvp(energy, (x,), (x.cos(),)),
    "vjp": lambda x: func.vjp(torch.tanh, x)[1](x),
    "jacrev": lambda x: func.jacrev(lambda row: row.softmax(0))(x[0]),
    "hessian": lambda x: func.hessian(energy)(x[0]),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_function_transforms(name):
    check(TRANSFORMS[name], torch.randn(3, 5))


def test_per_sample_gradients():
    block = Block()
    loss = lambda weights, x: func.functional_call(block, weights, (x,)).square().mean()
    weights = {name: parameter.detach() for name, parameter in block.named_parameters()}
    check(func.vmap(func.grad(loss), in_dims=(None, 0)), weights, torch.randn(3, 16))


def test_a_transform_around_a_compiled_function(seen):
    x, compiled = torch.randn(3, 5), torch.compile(energy, backend="cb")
    assert_close(compiled(x[0]), energy(x[0]))
    assert_close(func.vmap(func.grad(compiled))(x), func.vmap(func.grad(energy))(x))


def test_a_retained_graph_gives_the_same_gradients_twice(seen):
    block, x = Block(), torch.randn(4, 16, requires_grad=True)
    loss = torch.compile(block, backend="cb")(x).square().mean()
    (expected,) = torch.autograd.grad(block(x).square().mean(), x)
    for _ in range(2):
        assert_close(torch.autograd.grad(loss, x, retain_graph=True)[0], expected)


def test_compiled_autograd(seen):
    eager, x = Block(), torch.randn(4, 16)
    block = copy.deepcopy(eager)
    step = lambda module: module(x).square().mean().backward()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(step, backend="cb")(block)
    step(eager)
    assert_close(gradients(block), gradients(eager))
