"""What kernels cannot compute runs as ATen calls and subgraphs, between kernels in the same program."""

import pytest
import torch
from torch._higher_order_ops import associative_scan, scan

from compilebackend import pipeline
from tests.checking import check
from tests.passes.lowering.tables import numbers


def check_calls(fn, *calls, fullgraph=True):
    """One compiled function gives eager's result for each tuple of arguments."""
    compiled = torch.compile(fn, backend="cb", fullgraph=fullgraph)
    with pipeline.observing() as seen:
        for args in calls:
            torch.testing.assert_close(compiled(*args), fn(*args))
    assert any(each.kernels for each in seen)
    return seen


def test_sizes_that_depend_on_data(device):
    def positives(x):
        chosen = x[x > 0]
        return chosen * 2, chosen.sum(), torch.cat([chosen, x]).cumsum(0), x.nonzero() + 1

    inputs = ([1.0, -2, 3], [-1.0, 0, -3], [0.0, 5, -1])
    assert len(check_calls(positives, *([torch.tensor(each, device=device)] for each in inputs))) == 1


def test_a_length_read_from_a_tensor():
    def head(x, length):
        n = length.item()
        return x[:n] * 2, torch.arange(abs(n)) + n

    assert len(check_calls(head, *((numbers(6), torch.tensor([n])) for n in (4, 0, 1, 9, -2)))) == 1


def test_a_position_read_from_a_tensor_is_checked():
    compiled = torch.compile(lambda x, at: x.select(0, at.item()) + 1, backend="cb", fullgraph=True)
    x = numbers(4, 3)
    torch.testing.assert_close(compiled(x, torch.tensor(-1)), x[-1] + 1)
    with pytest.raises((IndexError, RuntimeError)):
        compiled(x, torch.tensor(4))


def test_cond_and_its_gradient(device):
    def either(x):
        return (
            torch.cond(x.sum() > 0, lambda x: x.sin() * 2, lambda x: x.t().cos().t().contiguous(), (x,)) + 1
        )

    for sign in (1, -1):
        torch.compiler.reset()
        check(either, (sign * torch.rand(3, 4, device=device)).requires_grad_(), fallbacks=["cond"])


def test_while_loop(device):
    def halve(x):
        count = torch.zeros((), dtype=torch.int64, device=x.device)
        return torch.while_loop(lambda n, x: x.abs().max() > 1, lambda n, x: (n + 1, x / 2), (count, x))

    check_calls(halve, *([scale * torch.rand(5, device=device)] for scale in (1, 40)))


def test_complex_tensors_and_their_gradient():
    def spectrum(x):
        z = torch.fft.rfft(x * 2)
        return (z.conj() * 1j).imag.exp() + torch.view_as_real(z).sum(-1)

    x = numbers(2, 6).requires_grad_()
    compiled = torch.compile(spectrum, backend="cb", fullgraph=True)
    actual, expected = ((y, *torch.autograd.grad(y.sum(), x)) for y in (compiled(x), spectrum(x)))
    torch.testing.assert_close(actual, expected)


def test_sparse_tensors():
    mask = (torch.rand(4, 4) > 0.5).float()
    product = lambda a, x: torch.sparse.mm(a, x + 1).relu()
    args = mask.to_sparse(), numbers(4, 2)
    torch.testing.assert_close(torch.compile(product, backend="cb")(*args), product(*args))
    check_calls(lambda x: (x * 2).to_sparse().to_dense() + 1, [mask], fullgraph=False)


def test_a_sparse_gradient():
    table = torch.nn.Embedding(5, 3, sparse=True)
    square, index = lambda i: table(i).square().sum(), torch.tensor([1, 4, 1])
    gradients = [
        torch.autograd.grad(fn(index), table.weight) for fn in (torch.compile(square, backend="cb"), square)
    ]
    torch.testing.assert_close(*gradients)


def test_quantized_tensors():
    round_trip = lambda x: torch.quantize_per_tensor(x * 2, 0.1, 3, torch.quint8).dequantize() + 1
    check_calls(round_trip, [numbers(8)], fullgraph=False)


def test_each_call_says_why_it_was_not_lowered():
    seen = check_calls(
        lambda x: (x.repeat(1, 2000).sort()[1], torch.polygamma(21, x), x.det()), [numbers(3, 3)]
    )
    assert [call.reason for call in seen[0].fallbacks] == [
        "a sort of rows that may be long",
        "an order whose powers may overflow",
        "no lowering",
    ]


def test_the_body_of_a_scan_is_compiled(device):
    def fn(start, xs, weight):
        return scan(lambda h, x: ((h * weight + x).tanh(), h.sum() + x), start, xs)

    args = [torch.randn(shape, device=device, requires_grad=True) for shape in ((3,), (5, 3), (3,))]
    check(fn, *args, fallbacks=["scan"])


def test_an_associative_scan_fuses_and_has_the_gradient_of_its_loop(cuda, monkeypatch):
    def recurrence(a, b):
        if torch.compiler.is_compiling():
            return associative_scan(lambda x, y: (x[0] * y[0], y[0] * x[1] + y[1]), (a, b), 0)[1]
        states = [b[0]]
        for factor, term in zip(a[1:], b[1:]):
            states.append(factor * states[-1] + term)
        return torch.stack(states)

    monkeypatch.setattr("compilebackend.passes.rewrites.dynamo.associative_scan.MIN_PADDED", 4)
    operands = lambda length: [torch.rand(length, 3, device=cuda, requires_grad=True) for _ in range(2)]
    check(recurrence, *operands(5), dynamic=None)
    check(recurrence, *operands(3), dynamic=None)  # traced as a symbol
    check(recurrence, *operands(2), dynamic=None, kernels=0)  # nothing new is compiled


def test_effects_in_the_forward_and_the_backward():
    """Each solve checks its result through an operator with an effect token."""

    def fn(x):
        return torch.linalg.eigvals(torch.linalg.inv(torch.linalg.inv(x))).abs().sum()

    x = (torch.eye(3) + numbers(3, 3) / 4).requires_grad_()
    gradients = (torch.autograd.grad(each(x), x) for each in (torch.compile(fn, backend="cb"), fn))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
