"""`cb run` and `replace_inductor` serve the compiles that name no backend."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import compilebackend
from compilebackend import pipeline
from compilebackend.tools import cli

TRAINERS = Path(__file__).with_name("trainers.py")


@pytest.fixture(autouse=True)
def inductor_put_back(monkeypatch):
    monkeypatch.setattr(torch, "_TorchCompileInductorWrapper", torch._TorchCompileInductorWrapper)


class Softplus(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.softplus(x)


def test_only_what_would_have_used_inductor_is_served():
    imported_earlier, x, layer = torch.compile, torch.randn(4), Softplus()
    compilebackend.replace_inductor()
    compilebackend.replace_inductor()
    layer.compile()
    with pipeline.observing() as seen:
        torch.testing.assert_close(imported_earlier(lambda x: x.sin(), mode="max-autotune")(x), x.sin())
        torch.compile(backend="inductor", options={"freezing": True})(lambda x: x.cos())(x)
        torch.compile(lambda x: x.tan(), backend="eager")(x)
        layer(x)
    chosen = [(each.settings.autotune, each.settings.freeze) for each in seen]
    assert chosen == [(True, False), (False, True), (False, False)]


@pytest.mark.parametrize("named", [["job.py"], ["-m", "job"]])
def test_a_script_gets_its_arguments_and_gives_its_status(named, tmp_path, monkeypatch, capsys):
    lines = ["import sys, torch", "torch.compile(lambda x: x + 1)(torch.ones(2))", "print(sys.argv[1:])"]
    (tmp_path / "job.py").write_text("\n".join([*lines, "sys.exit(3)"]))
    monkeypatch.chdir(tmp_path)
    with pipeline.observing() as seen:
        assert cli.main(["run", *named, "--lr", "1", "-m", "-h"]) == 3
    assert len(seen) == 1 and capsys.readouterr().out == "['--lr', '1', '-m', '-h']\n"


def test_a_missing_script_is_named(capsys):
    assert cli.main(["run", "missing.py"]) == 2
    assert "there is no script missing.py" in capsys.readouterr().err


@pytest.mark.long
@pytest.mark.parametrize("library", ["transformers", "lightning"])
def test_an_unchanged_trainer_trains_through_cb_with_eagers_losses(library, tmp_path):
    command = [sys.executable, "-m", "compilebackend", "run", TRAINERS, library, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "CB_LOG": "time"})
    assert done.returncode == 0, done.stderr
    eager, compiled = json.loads((tmp_path / "losses.json").read_text())
    assert len(set(eager)) == 4 and compiled == pytest.approx(eager, rel=1e-4)
    assert done.stderr.count("[cb time] build") >= 2


RECOMPILING = """
import torch

@torch.compile
def step(x, power):
    y = torch.fft.rfft(x).real ** power
    return y if y.sum() > 0 else y.sin()

for rows, power in [(2, 2), (3, 2), (3, 2.5)]:
    step(torch.ones(rows, 4), power)
"""


def test_explain_opens_with_one_screen_of_causes_and_remedies(tmp_path, capsys):
    (script := tmp_path / "job.py").write_text(RECOMPILING)
    assert cli.main(["explain", "--no-full", "--replace-inductor", str(script)]) == 0
    text = capsys.readouterr().out
    for wanted in (
        r"Recompiles:\n  step \(job.py:4\): tensor 'x' size mismatch at index 0. expected 2, actual 3",
        r"Graph breaks:\n  job.py:7: Data-dependent branching",
        r"Unfused:\n  3 x job.py:6: aten._fft_r2c",
        r"Compiling took .*: Dynamo .*, building kernels",
        r"What to change:\n  Sizes vary.*\n  Pass a number.*\n  Replace a branch",
    ):
        assert re.search(wanted, text), text
    assert len(text.splitlines()) <= 24
