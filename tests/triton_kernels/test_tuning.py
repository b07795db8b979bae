import dataclasses

import pytest
import torch
import torch.nn.functional as F

from compilebackend.passes import memo
from compilebackend.passes.diagnostics import CompilerWarning, counters
from compilebackend.triton_kernels.plan import target
from compilebackend.triton_kernels.plan.blocks import Choice
from compilebackend.triton_kernels.runtime import trials, tuning
from tests.checking import check

TUNED = {"autotune": 1}


@pytest.fixture(autouse=True)
def small_kernels_matter(monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "WORTHWHILE_BYTES", 1 << 12)
    monkeypatch.setitem(memo.held, "tuning", {})
    monkeypatch.setenv("CB_CACHE", "1")
    monkeypatch.setenv("CB_CACHE_DIR", str(tmp_path))


def clock(monkeypatch, times):
    """`times` takes the number of candidates, and stands in for the device's timer."""
    monkeypatch.setattr(trials, "seconds", lambda runs, device: times(len(runs)))


def last_is_fastest(count):
    return [2e-5] * (count - 1) + [1e-5]


def code(seen):
    ((artifact,),) = (compiled.artifacts.values() for compiled in seen)
    return artifact.recipe.codes[0]


def centred(x):
    return x.sub_(x.mean(1, keepdim=True))


def test_tuning_touches_neither_a_mutated_input_nor_the_random_stream(cuda):
    before = counters["tunings"]
    check(
        lambda x: centred(x) + torch.rand(256, device=cuda),
        torch.randn(8, 256, device=cuda),
        options=TUNED,
        fallbacks=["rand"],
    )
    assert counters["tunings"] > before


def test_the_fastest_plan_is_used_and_remembered_on_disk(cuda, monkeypatch):
    x = torch.randn(8, 256, device=cuda)
    default = code(check(centred, x))
    clock(monkeypatch, last_is_fastest)
    tuned = code(check(centred, x, options=TUNED))
    assert tuned.warps == 2 * default.warps

    torch.compiler.reset()
    memo.held["tuning"].clear()
    clock(monkeypatch, lambda count: pytest.fail("it was timed again"))
    assert code(check(centred, x, options=TUNED)) == tuned


def test_a_gain_within_the_noise_keeps_the_default(cuda, monkeypatch):
    x = torch.randn(8, 256, device=cuda)
    clock(monkeypatch, lambda count: [1.0] + [0.99] * (count - 1))
    assert code(check(centred, x, options=TUNED)) == code(check(centred, x))


def test_a_plan_with_other_results_is_never_chosen(cuda, monkeypatch):
    honest = tuning.candidates

    def with_a_wrong_one(kernel):
        right = honest(kernel)[Choice()]
        wrong = right.codes[0]._replace(source=right.codes[0].source.replace(" - ", " + "))
        return {Choice(): right, Choice(warps=1): dataclasses.replace(right, codes=(wrong,))}

    monkeypatch.setattr(tuning, "candidates", with_a_wrong_one)
    clock(monkeypatch, last_is_fastest)
    check(centred, torch.randn(8, 256, device=cuda), options=TUNED)
    assert list(memo.held["tuning"].values()) == [Choice()]


def test_random_data_trips_no_range_check_and_the_tuned_kernel_keeps_it(cuda, monkeypatch):
    clock(monkeypatch, last_is_fastest)
    table, ids = torch.randn(4, 256, device=cuda), torch.tensor([5, 8, 6, 7], device=cuda)
    (compiled,) = check(lambda table, ids: F.embedding(ids - 5, table), table, ids, options=TUNED)
    assert memo.held["tuning"] and {bool(each.recipe.checks) for each in compiled.artifacts.values()} == {
        True
    }


def test_without_memory_for_trials_the_default_plan_serves(cuda, monkeypatch):
    def no_room(kernels):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(trials, "Scratch", no_room)
    with pytest.warns(CompilerWarning, match="lack of GPU memory"):
        check(centred, torch.randn(8, 256, device=cuda), options=TUNED)
    assert not memo.held["tuning"]


@pytest.mark.parametrize(
    ("rows", "ours", "kernels", "library_calls"), [(2, 1e-5, 1, 0), (2, 3e-5, 2, 1), (16, 1e-5, 2, 0)]
)
def test_a_plain_matmul_fuses_only_if_it_outruns_the_library(
    cuda, monkeypatch, rows, ours, kernels, library_calls
):
    monkeypatch.setattr(target, "LIBRARY_OPERAND_BYTES", 0)
    monkeypatch.setattr(tuning, "WORTHWHILE_BYTES", 1 << 30)
    clock(monkeypatch, lambda count: [ours, 2e-5])
    x, weight = torch.randn(rows, 256, device=cuda), torch.randn(48, 256, device=cuda) / 16
    layer = lambda x, weight: F.linear(F.rms_norm(x, (256,)), weight).sin()
    (compiled,) = check(layer, x, weight, options=TUNED, kernels=kernels)
    assert len(compiled.graph.steps) == kernels + library_calls
