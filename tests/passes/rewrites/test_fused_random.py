"""CB_RNG=fused: Philox numbers drawn inside the kernels."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from compilebackend import pipeline, stats
from compilebackend.passes.rewrites.aten.fused_random import philox

COUNT = 20_000


def fused(fn, dynamic=None, **options):
    return torch.compile(
        fn, backend="cb", fullgraph=True, dynamic=dynamic, options={"rng": "fused", **options}
    )


def left_to_aten(seen):
    return [call.origin.operator for each in seen for call in each.fallbacks]


def signed(number):
    return torch.tensor(number - (number >> 63 << 64))


@pytest.mark.parametrize(
    "key, counter, bits",
    [
        (0, 0, 0x6CD10DF2_FF1DAE59),
        (0xFFFFFFFF, 0xFFFFFFFF_FFFFFFFF, 0xAB4FD7AD_2C3F628B),
        (0x13198A2E, 0x85A308D3_243F6A88, 0xF62A4C12_DD7CE038),
    ],
)
def test_philox_gives_the_known_answers_of_random123(key, counter, bits):
    assert philox(signed(key), signed(counter)) == signed(bits)


def test_kernels_give_the_same_bits_as_the_operator(device):
    fn = lambda seeds: torch.ops.cb.philox(seeds, 1, [7, 9], [1, 0])
    seeds = torch.tensor([5, -(2**62) + 12345678901], device=device)
    with pipeline.observing() as seen:
        assert torch.equal(torch.compile(fn, backend="cb")(seeds), fn(seeds))
    assert not left_to_aten(seen)


def distance(sample, cdf):
    """Kolmogorov and Smirnov's, scaled so that a sound generator exceeds 2 less than once in 1000 times."""
    quantiles = cdf(sample.double().flatten().sort().values)
    return (quantiles - (torch.arange(len(quantiles)) + 0.5) / len(quantiles)).abs().max() * len(
        quantiles
    ) ** 0.5


def test_continuous_distributions():
    def fn(x):
        uniform = (
            torch.rand_like(x),
            torch.rand(COUNT, dtype=torch.float64),
            (x.clone().uniform_(-2, 6) + 2) / 8,
        )
        normal = (
            torch.randn_like(x),
            torch.randn(COUNT, dtype=torch.float64),
            (x.clone().normal_(3, 2) - 3) / 2,
        )
        return uniform, (*normal, torch.normal(x + 5, 4.0) / 4 - 1.25), x.clone().exponential_(3)

    with pipeline.observing() as seen:
        uniform, normal, exponential = fused(fn)(torch.zeros(COUNT))
    assert left_to_aten(seen) == ["aten.randint.low"]
    assert all(distance(each, lambda x: x) < 2 for each in uniform)
    assert all(distance(each, torch.special.ndtr) < 2 for each in normal)
    assert distance(exponential, lambda x: 1 - (-3 * x).exp()) < 2
    neighbours = [each.double().roll(1) for each in (uniform[0], normal[0])]
    correlations = torch.stack([*(each.double() for each in (*uniform, *normal)), *neighbours]).corrcoef()
    assert correlations.fill_diagonal_(0).abs().max() < 4 / math.sqrt(COUNT)


def test_discrete_distributions_and_the_ends_of_ranges():
    def fn(p):
        half = torch.rand(COUNT, dtype=torch.bfloat16), p.half().uniform_(1, 2) - 1
        sure = torch.bernoulli(p * 0), 1 - torch.bernoulli(p * 0 + 1), F.dropout(p, 1.0)
        return torch.randint(-3, 4, (COUNT,)), torch.bernoulli(p), p.bool().bernoulli_(0.8), half, sure

    with pipeline.observing() as seen:
        dice, coins, flags, half, sure = fused(fn)(torch.full((COUNT,), 0.3))
    assert left_to_aten(seen) == ["aten.randint.low"]
    shares = torch.cat([(dice + 3).bincount() / COUNT, coins.mean()[None], flags.float().mean()[None]])
    torch.testing.assert_close(shares, torch.tensor([1 / 7] * 7 + [0.3, 0.8]), rtol=0, atol=0.015)
    assert all(each.min() >= 0 and 0.99 < each.max() < 1 for each in half)
    assert not any(each.any() for each in sure)


def test_numbers_follow_the_seed_and_keep_eagers_strides(device):
    x = torch.zeros(6, 50, device=device).t()
    compiled = fused(lambda x: torch.randn_like(x))
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append([compiled(x), compiled(x)])
    assert torch.equal(torch.stack(runs[0]), torch.stack(runs[1]))
    assert (runs[0][0] != runs[0][1]).all() and (runs[0][0] != runs[2][0]).all()
    assert runs[0][0].stride() == x.stride() and 0.8 < runs[0][0].std() < 1.2


def test_the_backward_computes_the_mask_again(device):
    x = torch.ones(30, 40, device=device, requires_grad=True)
    saved = []
    with pipeline.observing() as seen:
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            y = fused(lambda x: F.dropout(x * 3, 0.25) + 0)(x)
        y.sum().backward()
    assert [each.numel() for each in saved] == [1]
    assert [len(each.kernels) for each in seen] == [1, 1] and left_to_aten(seen) == ["aten.randint.low"]
    assert y.unique().tolist() == [0, 4] and abs(y.mean() - 3) < 0.2
    torch.testing.assert_close(x.grad, y.detach())


def test_checkpointing_and_symbolic_sizes_see_one_mask():
    compiled = fused(lambda x: checkpoint(lambda x: F.dropout(x, 0.5).square(), x, use_reentrant=False), True)
    for rows in (5, 9):
        x = torch.ones(rows, 40, requires_grad=True)
        y = compiled(x)
        y.sum().backward()
        assert y.unique().tolist() == [0, 4]
        torch.testing.assert_close(x.grad, 2 * y.detach())


def test_each_replay_of_a_cuda_graph_draws_afresh(cuda):
    compiled, x = fused(lambda x: x + torch.rand_like(x), cudagraphs="strict"), torch.zeros(64, device=cuda)
    before = stats()["replays"]
    draws = torch.stack([compiled(x) for _ in range(6)])
    assert stats()["replays"] - before >= 3
    assert len(draws.unique(dim=0)) == 6
    torch.manual_seed(7)
    first = compiled(x)
    torch.manual_seed(7)
    assert torch.equal(first, compiled(x))


@pytest.mark.parametrize(
    "fn, match",
    [(lambda x: torch.bernoulli(x + 2), "between 0 and 1"), (lambda x: x.uniform_(3, 1), "from")],
    ids=["probability", "range"],
)
def test_bad_arguments_still_raise(fn, match):
    with pytest.raises(RuntimeError, match=match):
        fused(fn)(torch.zeros(5))
