import json
import os
import subprocess
import sys

import pytest
import torch

from benchmarks import demo, derivatives, gpu_machine, leaks, operators, peak, products
from benchmarks.suites import SUITES
from compilebackend.tools import cli
from compilebackend.tools.bench.accuracy import Judge
from compilebackend.tools.bench.cases import Step
from compilebackend.tools.bench.contenders import CONTENDERS
from tests.bench.test_command import BUILT_IN
from tests.conftest import SIMULATED


@pytest.mark.parametrize("workload", SUITES.select(list(products.SUITES)), ids=lambda workload: workload.name)
def test_a_product_workload_agrees_with_itself_in_a_higher_precision(workload):
    case = workload.case("tiny", torch.device("cpu"), torch.float32)
    with torch.set_grad_enabled(case.trains), torch.compiler.set_stance("force_eager"):
        error, problem = Judge(case).verdict(Step(case), own_random_stream=False)
    assert problem is None and error < 1e-5


def test_the_harness_runs_the_suites_of_this_folder(capsys):
    options = ["--device", "cpu", "--size", "tiny", "--contenders", "cb", "--rounds", "1"]
    assert not cli.main(["bench", "int4_one_token", *options], SUITES)
    assert "int4_one_token: forward" in capsys.readouterr().out


@pytest.mark.long
def test_a_pretrained_model_is_timed_cold_and_warm():
    command = [sys.executable, "-m", "benchmarks.compile_time", "minilm", "--backends", "cb", "aot_eager"]
    assert "aot_eager's time over cb's, geomean: cold" in subprocess.check_output(command, text=True)


@pytest.mark.long
def test_an_operator_is_timed_on_a_sample_that_has_grown():
    (op,) = operators.operators(sweep := operators.Sweep(grad=True), ["tanh"])
    (x,), _ = next(operators._calls(op, sweep, 5000, False))
    assert x.numel() >= 5000 and x.requires_grad
    ratio, seconds = operators.compare(op, sweep, 5000, False)
    assert ratio > 0 and seconds > 0


def test_the_demo_prints_times_error_and_kernels(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert not demo.main("tiny")
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert {"eager", "cb"} <= lines.keys() and int(lines["kernels"]) > 0
    assert float(lines["error"].split()[0]) < 1e-5


def test_a_product_is_reported_as_a_share_of_the_peak(capsys):
    peak.main(["64x96x128", "--seconds", "0"])
    shape, speed, *shares = capsys.readouterr().out.splitlines()[-1].split()
    assert shape == "64x96x128" and float(speed) > 0 and [each[-1] for each in shares] == ["%", "%"]


def test_ten_thousand_calls_leak_nothing_and_a_leak_would_show():
    (workload,) = SUITES.select(["policy_mlp"])
    step, kept = CONTENDERS["cb"].step(workload.case("tiny", torch.device("cpu"), torch.float32)), []
    with torch.no_grad():
        assert not leaks.leaking(leaks.growth(step))
        assert "objects" in leaks.leaking(leaks.growth(lambda: kept.append(step()), 1000))


def test_a_checkout_is_found_by_name_without_being_installed():
    script = """import importlib.metadata as m
print(*(each.value for each in m.entry_points(group="torch_dynamo_backends", name="cb")))"""
    with gpu_machine.as_if_installed() as environment:
        # Without the checkout itself, where an editable install leaves its metadata.
        environment["PYTHONPATH"] = environment["PYTHONPATH"].split(os.pathsep)[1]
        found = subprocess.check_output(
            [sys.executable, "-S", "-c", script], env=environment, cwd="/", text=True
        )
    assert found.split() == ["compilebackend.backend:backend"]


def test_a_stage_stops_at_its_deadline_and_keeps_the_output(tmp_path):
    runner = gpu_machine.Runner(tmp_path / "stage.log", dict(os.environ), seconds=3)
    runner.run("fails", ["-S", "-c", "raise SystemExit(3)"])
    runner.run("hangs", ["-S", "-c", "import time; print('so far'); time.sleep(600)"])
    runner.run("late", ["-S", "-c", "pass"])
    assert [failure.split(",")[0] for failure in runner.failures] == [
        "fails: exit status 3",
        "hangs: stopped",
        "late: not started",
    ]
    assert "so far" in runner.log.read_text()


def test_the_stages_cover_every_built_in_workload():
    staged = {
        workload for stage in gpu_machine.STAGES.values() for workload in SUITES.select(stage.workloads)
    }
    assert staged == set(SUITES.select(BUILT_IN))


@pytest.mark.long
def test_a_stage_runs_on_a_machine_without_llvmlite(cuda, tmp_path, monkeypatch):
    simulate = "from tests import simgpu; simgpu.install()" * SIMULATED
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules['llvmlite'] = None\n{simulate}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    options = ["--only", "tiny_pointwise", "--contenders", "cb", "--rounds", "2"]
    assert not gpu_machine.main(["latency", str(tmp_path), *options])
    assert json.loads((tmp_path / "latency.json").read_text())["geomeans"]["cb"]["workloads"] == 1
    assert "latency: passed" in (tmp_path / "latency.log").read_text()


@pytest.mark.long
def test_the_report_counts_both_compilers_by_one_rule(simulator, tmp_path):
    command = [sys.executable, "-m", "benchmarks.plans", "add_layernorm", "--json", tmp_path / "plans.json"]
    assert "No GPU ran" in subprocess.check_output(command, text=True)
    found = json.loads((tmp_path / "plans.json").read_text())["add_layernorm"]
    least = 2 * (3 * 4096 * 768 + 2 * 768)
    assert [(found[name]["bytes"], found[name]["peak_bytes"]) for name in ("cb", "inductor")] == [
        (least, least)
    ] * 2


@pytest.mark.long
@pytest.mark.parametrize("problem", [derivatives.critic, derivatives.physics])
def test_a_loss_with_derivatives_trains_as_in_eager(problem):
    found = derivatives.train(lambda: problem(4, 4), 50, float)
    assert all(difference < derivatives.MIN_TOLERANCE for _, difference in found)
