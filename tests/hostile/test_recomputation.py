"""A value that is computed twice, or saved for the backward, is what eager's was."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from compilebackend import pipeline
from tests.checking import check


def leaves(device, dtype, *shapes):
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def checkpointed(fn):
    return lambda *args: checkpoint(fn, *args, use_reentrant=False)


def largest_tenth(y):
    return torch.where(y >= y.topk(2).values[:, -1:], y, 0)


# Each result is a choice among values to which `d` is added last, so the gradient of `d` counts the chosen.
CHOICES = {
    "a norm": lambda a, b, c, d: (F.layer_norm(a, (19,)) * b + c + d).amax(0),
    "a product and a sum": lambda a, b, c, d: ((a * b + c) * b + d).amax(1),
    "an activation": lambda a, b, c, d: (F.silu(a) + d).amin(1),
    "everything": lambda a, b, c, d: (a.sigmoid() * b + d).max(),
    "a softmax": lambda a, b, c, d: (a.softmax(1) * b + d).amax(1),
    "a checkpoint": lambda a, b, c, d: checkpointed(lambda a: F.layer_norm(a @ b.T @ c, (19,)) + d)(a).amax(
        1
    ),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("case", CHOICES)
def test_the_backward_finds_what_the_forward_chose(device, case, dtype):
    operands = leaves(device, dtype, *[(37, 19)] * 4)
    with pipeline.observing() as seen:
        result = torch.compile(CHOICES[case], backend="cb")(*operands)
        gradients = torch.autograd.grad(result.sum(), operands, materialize_grads=True)
    assert seen and all(each.kernels for each in seen)
    assert all(each.isfinite().all() for each in gradients)
    assert gradients[3].float().sum().item() == pytest.approx(result.numel(), rel=0.01)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_comparisons_see_eagers_bits(device, dtype):
    def fn(a, b, c):
        y = (a * b + c) * b
        return y == y.amax(0), largest_tenth(y), (y * 64).floor(), y.argmax(1)

    operands = [x.detach() for x in leaves(device, dtype, *[(300, 20)] * 3)]
    check(fn, *operands, atol=0, rtol=0)


def test_a_rectified_batch_norm_passes_gradients_exactly_where_it_passed_values(device):
    x, weight, bias = leaves(device, torch.bfloat16, (64, 8, 5), (8,), (8,))
    fn = lambda x, weight, bias: F.batch_norm(x, None, None, weight, bias, True).relu().float() * 2
    result = torch.compile(fn, backend="cb")(x, weight, bias)
    passed = (result > 0).sum((0, 2)) * 2
    assert torch.equal(torch.autograd.grad(result.sum(), bias)[0], passed.to(bias.dtype))


@pytest.mark.parametrize("budget", [0.0, 0.3])
def test_a_memory_budget_draws_no_number_twice(device, budget):
    def fn(x, w):
        noisy = F.dropout((x @ w).tanh(), 0.5) @ w
        return (noisy * torch.rand(8, 16, device=device)) @ w * torch.full_like(x, 0.5).bernoulli()

    with torch._functorch.config.patch(activation_memory_budget=budget):
        operands = leaves(device, torch.float32, (8, 16), (16, 16))
        check(fn, *operands, fallbacks=["native_dropout", "rand", "bernoulli"], atol=1e-3, rtol=1e-3)


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.shift, self.table = (
            nn.Linear(8, 10),
            nn.Parameter(torch.randn(8)),
            nn.Embedding(4, 8),
        )

    def forward(self, x, labels):
        logits = self.linear((x[:, :8] + self.shift + self.table.weight[labels + 0]).tanh() * 3)
        return F.cross_entropy(logits, labels + 1), logits


@pytest.mark.parametrize("unnoticed", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_whatever_eagers_backward_does_not_read_may_change(device, unnoticed, dynamic):
    first, x = Head().to(device), torch.randn(4, 9, device=device, requires_grad=True)

    def gradients(model, call):
        inputs = x * 1, torch.tensor([1, 2, 3, 0], device=device)
        loss, logits = call(*inputs)
        with torch.no_grad():
            for each in (*inputs, logits, model.shift, model.table.weight, model.linear.bias):
                (each.data if unnoticed else each).zero_()
        return torch.autograd.grad(loss, [x, *model.parameters()])

    second = copy.deepcopy(first)
    compiled = torch.compile(second, backend="cb", dynamic=dynamic)
    torch.testing.assert_close(gradients(second, compiled), gradients(first, first))


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad * w, (grad * x).sum(0)


@pytest.mark.parametrize("scale", [torch.mul, Scale.apply])
def test_what_eagers_backward_reads_is_not_copied(scale):
    x, w = leaves("cpu", torch.float32, (16, 32), (32,))
    forward, _ = check(lambda x, w: scale(x, w).tanh(), x, w)
    assert len({buffer for kernel in forward.kernels for buffer in kernel.writes}) == 1


@pytest.mark.parametrize(
    "unpack", [torch.Tensor.double, lambda t: t.mT.contiguous().mT, lambda t: torch._neg_view(-t)]
)
def test_a_saved_tensor_may_come_back_in_another_form(device, unpack):
    x, scale = leaves(device, torch.float32, (4, 64), (4, 64))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), unpack):
        result = torch.compile(lambda x, scale: x * scale, backend="cb")(x, scale)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], scale)


@pytest.mark.parametrize(
    ("unpack", "message"), [(torch.Tensor.cpu, "came back on cpu"), (lambda t: t[:2], "sizes")]
)
def test_a_saved_tensor_that_does_not_fit_is_refused(cuda, unpack, message):
    x, scale = leaves(cuda, torch.float32, (4, 64), (4, 64))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), unpack):
        result = torch.compile(lambda x, scale: x * scale, backend="cb")(x, scale)
    with pytest.raises(RuntimeError, match=message):
        result.sum().backward()
