import json
import os

import pytest
import torch

from compilebackend.passes.propagation.signature import tensors_in
from compilebackend.tools import cli
from compilebackend.tools.bench.cases import Step, bytes_of
from compilebackend.tools.bench.contenders import choose
from compilebackend.tools.bench.models import Config, Transformer
from compilebackend.tools.bench.workloads import SUITES

BUILT_IN = [suite for suite in SUITES if suite != "libraries"]


def bench(*words):
    return cli.main(["bench", *map(str, words)])


def test_it_prints_a_table_and_writes_json_and_a_chart(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    options = ["--device", "cpu", "--size", "tiny", "--contenders", "cb", "--rounds", 3, "--cold"]
    cache = os.environ["CB_CACHE_DIR"]
    assert not bench(
        "bias_gelu", "gpt_decode", *options, "--json", tmp_path / "a.json", "--chart", tmp_path / "a.svg"
    )
    assert os.environ["CB_CACHE_DIR"] == cache
    found = json.loads((tmp_path / "a.json").read_text())
    assert [len(each["results"]["cb"]["seconds"]) for each in found["workloads"]] == [3, 3]
    assert found["geomeans"]["cb"]["workloads"] == 2
    assert "gpt_decode" in (tmp_path / "a.svg").read_text()
    assert "geomean" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["gelu"], "no workload or suite 'gelu'; valid ones are bias_gelu"),
        (["--contenders", "tvm"], "no contender 'tvm'; valid ones are eager"),
        (["--device", "cpu", "--contenders", "cb:graphs"], "needs a GPU"),
        (["--rounds", 0], "at least 1"),
        (["--json", "no/such/folder/a.json"], "a folder that exists"),
        (["--chart", "a.txt"], "valid suffixes"),
    ],
)
def test_bad_input_is_named_before_any_work(words, message, capsys):
    assert bench(*words) == 2
    assert message in capsys.readouterr().err


def test_a_plus_adds_to_the_default_contenders():
    names = [each.name for each in choose(["+inductor:freezing"], torch.device("cpu"))]
    assert names == ["eager", "inductor", "cb", "inductor:freezing"]


@pytest.mark.parametrize("workload", SUITES.select(BUILT_IN), ids=lambda workload: workload.name)
def test_every_workload_gives_finite_results(workload):
    case = workload.case("tiny", torch.device("cpu"), torch.float32)
    outputs, gradients = Step(case)()
    assert {bool(tensor.isfinite().all()) for tensor in tensors_in((outputs, gradients))} == {True}
    assert bool(gradients) == case.trains


@pytest.mark.parametrize("workload", SUITES.select(["fusion"]), ids=lambda workload: workload.name)
def test_large_fused_kernels_outgrow_the_l2_cache(workload):
    case = workload.case("large", torch.device("meta"), torch.bfloat16)
    assert bytes_of(case.tensors + tensors_in(case.fn(*case.args))) >= 256e6


@pytest.mark.parametrize("llama", [False, True])
def test_decoding_from_the_cache_gives_the_logits_of_the_whole_sequence(llama):
    model = Transformer(Config(2, 32, 4, 64, 50, 8, 2, llama), cached_rows=3).eval()
    ids = torch.randint(50, (3, 5))
    with torch.no_grad():
        tokens = [model(ids[:, [at]], torch.tensor([at])) for at in range(5)]
        torch.testing.assert_close(torch.cat(tokens, 1), model(ids))


def test_a_training_step_with_dropout_is_scored_under_both_random_streams(tmp_path):
    options = ["--device", "cpu", "--size", "tiny", "--contenders", "cb", "--rounds", 1]
    assert not bench("gpt_dropout_step", *options, "--json", tmp_path / "a.json")
    (found,) = json.loads((tmp_path / "a.json").read_text())["workloads"]
    assert [name for name, result in found["results"].items() if result["seconds"]] == [
        "eager",
        "cb",
        "cb:fused-rng",
    ]
