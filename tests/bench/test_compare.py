import dataclasses
import functools
import json
import math

import pytest
import torch
from torch import nn

import compilebackend
from compilebackend.tools.bench import contenders, meters
from compilebackend.tools.bench.accuracy import relative_error
from compilebackend.tools.bench.cases import Case, Step
from compilebackend.tools.bench.compare import compare
from compilebackend.tools.bench.contenders import CONTENDERS, RIVALS, Contender, choose
from compilebackend.tools.bench.results import Comparison, Result, geomeans
from compilebackend.tools.text import amount, duration, table

CPU = torch.device("cpu")


@dataclasses.dataclass(frozen=True)
class Handmade(Contender):
    """`wrap` stands in for a compiler."""

    wrap: object = None

    def step(self, case, dynamic=False):
        return Step(case, self.wrap)


def against_eager(case, wrap, name="cb:handmade"):
    return compare("case", case, [CONTENDERS["eager"], Handmade(name, wrap=wrap)], rounds=2).results[name]


class Loss(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(x).square().mean()


def test_a_wrong_result_is_reported_and_not_timed():
    result = against_eager(Case(torch.sin, (torch.randn(64),)), lambda fn: lambda x: fn(x) * 1.001)
    assert "wrong output 0" in result.problem and not result.seconds
    assert result.error == pytest.approx(1e-3, rel=0.01)


def test_a_result_that_goes_wrong_only_after_the_first_call_is_caught():
    def replays_nothing(fn):
        calls = []
        return lambda x: calls.append(1) or (fn(x) if len(calls) == 1 else torch.zeros_like(x))

    assert "wrong output" in against_eager(Case(torch.sin, (torch.randn(64),)), replays_nothing).problem


def test_wrong_gradients_are_caught():
    doubles_gradient = lambda fn: lambda x: 2 * fn(x) - fn(x).detach()
    case = Case(torch.sin, (torch.randn(64, requires_grad=True),), backward=True)
    assert "wrong gradients" in against_eager(case, doubles_gradient).problem


def test_a_missing_mutation_or_optimizer_step_is_caught():
    case = Case(lambda x: x.add_(1).sum(), (torch.randn(64),))
    assert against_eager(case, lambda fn: fn).problem is None
    assert "wrong updates" in against_eager(case, lambda fn: lambda x: fn(x.clone())).problem

    case = Case(Loss(), (torch.randn(4, 8),), optimizer=functools.partial(torch.optim.AdamW, lr=1e-5))
    assert against_eager(case, lambda fn: fn).problem is None
    never_updates = lambda fn: fn if isinstance(fn, nn.Module) else lambda: None
    assert "wrong updates" in against_eager(case, never_updates).problem


def test_another_random_stream_passes_only_for_a_contender_that_has_its_own():
    case = Case(lambda x: x * (torch.rand(4096) < 0.9), (torch.randn(4096),))
    skips_ahead = lambda fn: lambda x: (torch.rand(1), fn(x))[1]
    assert "wrong output" in against_eager(case, skips_ahead).problem
    assert against_eager(case, skips_ahead, "inductor").problem is None
    assert "wrong output" in against_eager(case, lambda fn: lambda x: -fn(x), "inductor").problem


def test_a_contender_that_raises_does_not_stop_the_others():
    result = against_eager(Case(torch.sin, (torch.randn(4),)), lambda fn: lambda x: 1 / 0)
    assert result.problem == "failed: ZeroDivisionError: division by zero"


def test_nan_and_infinity_have_to_match():
    exact = torch.tensor([1.0, math.nan, -math.inf])
    assert relative_error([exact.clone()], [exact]) == 0
    assert relative_error([exact.nan_to_num(0, 0, -math.inf)], [exact]) == math.inf
    assert relative_error([exact.nan_to_num(math.nan, 0, 0)], [exact]) == math.inf
    assert relative_error([exact[:2]], [exact]) == math.inf


def test_contenders_take_turns_and_each_round_starts_with_another(monkeypatch):
    order = []
    marking = lambda name: lambda fn: lambda x: (order.append(name), fn(x))[1]
    monkeypatch.setattr(meters, "cpu_memory_growth", lambda step: 0)
    monkeypatch.setattr(meters, "seconds_per_call", lambda step, calls, device: (step(), 1.0)[1])
    compare(
        "case", Case(torch.sin, (torch.randn(4),)), [Handmade(n, wrap=marking(n)) for n in "abc"], rounds=3
    )
    assert "".join(order).endswith("abc" + "bca" + "cab")


def test_peak_memory_on_the_cpu_counts_the_temporaries():
    x = torch.randn(1 << 16)
    found = compare("case", Case(lambda x: x.sin().cos(), (x,)), choose(["cb"], CPU), rounds=1)
    assert [found.results[name].peak_bytes for name in ("eager", "cb")] == [3 * x.nbytes, 2 * x.nbytes]
    assert found.least_bytes == 2 * x.nbytes


def test_the_cuda_path_runs_with_graphs_on_and_off(cuda):
    case = Case(lambda x: x.sin().cos(), (torch.randn(1024, device=cuda),))
    before = compilebackend.stats()["replays"]
    found = compare("case", case, choose(["cb:graphs", "cb:no-graphs"], case.device), rounds=2)
    assert [(result.problem, len(result.seconds)) for result in found.results.values()] == [(None, 2)] * 3
    assert compilebackend.stats()["replays"] > before
    assert [found.results[name].peak_bytes for name in ("eager", "cb:no-graphs")] == [3 * 4096, 2 * 4096]


@pytest.mark.long
def test_inductor_runs_beside_cb(device):
    found = compilebackend.benchmark(nn.LayerNorm(64).to(device), torch.randn(8, 64, device=device))
    assert not any(result.problem for result in found.results.values())
    assert found.speedup("cb", RIVALS) > 0


def test_benchmark_leaves_the_caller_s_state_alone(monkeypatch):
    monkeypatch.setattr(contenders, "_DEFAULTS", ("eager", "cb"))
    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(4)), torch.randn(8, 4)
    kept, random_state = x.clone(), torch.get_rng_state()
    found = compilebackend.benchmark(model, input=x)
    assert found.kind == "forward and backward" and found.results["cb"].error < 1e-5
    assert torch.equal(x, kept) and torch.equal(torch.get_rng_state(), random_state)
    assert model[1].num_batches_tracked == 0 and model[1].weight.grad is None
    with torch.no_grad():
        assert compilebackend.benchmark(model, x).kind == "forward"


def test_benchmark_names_what_it_cannot_take():
    with pytest.raises(TypeError, match="a function or a module first, and got Tensor"):
        compilebackend.benchmark(torch.ones(1))
    with pytest.raises(ValueError, match="the tensors are on meta"):
        compilebackend.benchmark(torch.sin, torch.ones(1, device="meta"))


def test_speedups_pair_the_rounds_and_take_the_faster_inductor():
    times = {
        "eager": [8, 16, 8],
        "inductor": [6, 12, 6],
        "inductor:reduce-overhead": [3, 6, 3],
        "cb": [2, 4, 2],
    }
    results = {name: Result(seconds=seconds) for name, seconds in times.items()}
    found = Comparison("w", "forward", "a machine", results | {"cb:x": Result("wrong", math.inf)}, 100, 100.0)
    assert (found.speedup("cb"), found.speedup("cb", RIVALS), found.speedup("cb:x")) == (4, 1.5, None)
    assert found.to_dict()["results"]["cb"]["bandwidth_share"] == 0.5 and results["cb"].spread == 0.5
    assert geomeans([found.to_dict()] * 2)["cb"]["speedup_over_inductor"] == pytest.approx(1.5)
    assert "cb:x: not timed, wrong" in str(found) and "launches" not in str(found)
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False)) == found.to_dict()


def test_numbers_have_three_digits_and_a_unit():
    assert [duration(s) for s in (3.21e-6, 9.996e-4, 0.0456, 12)] == [
        "3.21 us",
        "1.00 ms",
        "45.6 ms",
        "12.0 s",
    ]
    assert amount(123_456_789) == "123 MB"


def test_a_table_is_aligned_plain_text_without_its_empty_columns():
    rows = [["", "time", "none"], ["  [b]cb:x:", "1 s", ""], ["  eager", "100 ms", ""]]
    assert table(rows).splitlines() == ["              time", "  [b]cb:x:     1 s", "  eager     100 ms"]
