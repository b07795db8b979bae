import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from compilebackend.passes.rewrites.dynamo.attention import MIN_SCORE_BYTES, recognise_attention
from tests.checking import check

LOWEST = torch.finfo(torch.float32).min


@pytest.fixture(autouse=True)
def fuse_small_ones(monkeypatch):
    for device in ("cpu", "cuda"):
        monkeypatch.setitem(MIN_SCORE_BYTES, device, 0)


def attention(between, after=lambda weights: weights, dim=-1):
    return lambda q, k, v, mask: after(between(q @ k.transpose(-1, -2), mask).softmax(dim)) @ v


def mutates_the_queries(q, k, v, mask):
    scores = q @ k.transpose(-1, -2)
    q.mul_(2)
    return scores.softmax(-1) @ v


def returns_the_weights(q, k, v, mask):
    weights = (q @ k.transpose(-1, -2)).softmax(-1)
    return weights @ v + weights[..., :8]


def bias(mask, fill):
    return torch.zeros(mask.shape, device=mask.device).masked_fill(mask, fill)


def added(fill):
    return lambda q, k, v, mask: attention(lambda s, m: s * 0.3 + m)(q, k, v, bias(mask, fill))


# The function, whether it is trained, and whether it is fused.
CASES = {
    "scaled": (attention(lambda s, m: s / 3, lambda w: F.dropout(w, 0.1, False)), True, True),
    "filled": (attention(lambda s, m: (s * 0.3).masked_fill(m, LOWEST)), True, True),
    "filled with infinity": (attention(lambda s, m: s.masked_fill(m, -math.inf)), False, True),
    "biased": (added(LOWEST), False, True),
    "biased with infinity": (added(-math.inf), False, True),
    "biased in training": (added(LOWEST), True, False),
    "filled with a mild value": (attention(lambda s, m: s.masked_fill(m, -2.0)), False, False),
    "scaled after the mask": (attention(lambda s, m: s.masked_fill(m, -1e9) * 1e-9), False, False),
    "another axis": (attention(lambda s, m: s, dim=-2), False, False),
    "rounded weights": (attention(lambda s, m: s, lambda w: w.half().float()), False, False),
    "mutation": (mutates_the_queries, False, False),
    "weights in use": (returns_the_weights, False, False),
}


@pytest.mark.parametrize("batch", [(2, 3), (2,)])
@pytest.mark.parametrize("case", CASES)
def test_attention_is_fused_only_where_it_keeps_its_meaning(device, case, batch):
    fn, trains, fuses = CASES[case]
    mask = torch.ones(32, 32, dtype=torch.bool, device=device).triu()  # hides the whole first row
    operands = torch.randn(3, *batch, 32, 8, device=device)
    code = []

    def backend(module, inputs):
        recognise_attention(module)
        code.append(module.code)
        return module

    def run(call):
        leaves = [x.clone().requires_grad_(trains) for x in operands]
        result = call(*leaves, mask)
        return result, torch.autograd.grad(result.square().sum(), leaves) if trains else ()

    got = run(torch.compile(fn, backend=backend, fullgraph=True))
    torch.testing.assert_close(got, run(fn), equal_nan=True, rtol=1e-4, atol=1e-4)
    assert ("cb.attention" in code[0]) == fuses


def spoil(position, where, value):
    def change(operands):
        operands[position][where] = value

    return change


# Changes to the queries, keys, values, mask and gradient.
ODDITIES = {
    "none": lambda operands: None,
    "a last key of NaN": spoil(1, (0, 0, -1, 0), math.nan),
    "an infinite key": spoil(1, (0, 1, 3, 0), -math.inf),
    "an infinite query": spoil(0, (1, 0, 7, 2), math.inf),
    "a hidden value of NaN": spoil(2, (0, 0, -1, 0), math.nan),
    "scores below the fill": spoil(0, (0, 0, 0), -1e12),
    "rows of padding": spoil(3, slice(5), True),
    "an infinite gradient": spoil(4, (0, 0, 3, 1), math.inf),
}


@pytest.mark.parametrize("fill", [-math.inf, -1e9])
def test_filled_attention_is_eagers_for_any_operands(device, fill):
    fn = attention(lambda s, m: (s * 0.35).masked_fill(m, fill))
    compiled = torch.compile(fn, backend="cb")
    for name, change in ODDITIES.items():
        q, k, v, grad = (torch.randn(2, 2, 32, 8, device=device) for _ in range(4))
        change([q, k, v, mask := torch.ones(32, 32, dtype=torch.bool, device=device).triu(1), grad])
        leaves = [x.requires_grad_() for x in (q, k, v)]
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            result = compiled(*leaves, mask)
        got, want = ((y, torch.autograd.grad(y, leaves, grad)) for y in (result, fn(*leaves, mask)))
        torch.testing.assert_close(got, want, equal_nan=True, rtol=1e-4, atol=1e-4, msg=name)
        if name == "none":
            assert "aten::scaled_dot_product_attention" in {event.name for event in profile.events()}


@pytest.mark.parametrize("level", [-100, -2e8, LOWEST, -math.inf, math.inf, math.nan])
def test_biased_attention_is_eagers_for_any_row_and_any_choice_of_kernels(device, level):
    (q, k, v), mask = torch.randn(3, 2, 2, 32, 8, device=device), torch.zeros(2, 1, 32, 32, device=device)
    mask[0, 0, :5] = level
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        fn = attention(lambda s, m: s * 0.35 + m)
        check(fn, q * 4, k, v, mask, kernels=0, fallbacks=["attention"], atol=1e-4, rtol=1e-4)


def test_the_result_may_change_before_the_backward():
    fn, leaves = attention(lambda s, m: s / 3), [torch.randn(2, 32, 8, requires_grad=True) for _ in range(3)]
    got, want = (f(*leaves, None).mul_(2).square().sum() for f in (torch.compile(fn, backend="cb"), fn))
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves) for y in (got, want)), atol=1e-4, rtol=1e-4)


def test_forward_derivatives_pass_through():
    fn, (q, k, v) = attention(lambda s, m: s / 3), (torch.randn(2, 32, 8) for _ in range(3))
    check(lambda q: torch.func.jvp(lambda q: fn(q, k, v, None), (q,), (v,)), q, atol=1e-4, rtol=1e-4)
