"""The command `cb`."""

import json
import subprocess
import sys

import pytest
import torch

from compilebackend.cache.folder import Folder
from compilebackend.tools import doctor
from compilebackend.tools.cli import main

SCRIPT = """
import sys
import torch
from neighbour import SIZE

if __name__ == "__main__":
    print("arguments:", sys.argv[1:])
    torch.compile(lambda x: x.sin() + 1, backend="cb")(torch.ones(SIZE))
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "neighbour", raising=False)
    (tmp_path / "neighbour.py").write_text("SIZE = 1000\n")
    (path := tmp_path / "train.py").write_text(SCRIPT)
    return path


def test_explain_runs_a_script_as_python_would(script, capsys):
    before = sys.argv[:], sys.path[:]
    assert main(["explain", str(script), "--html", "mine"]) == 0
    printed = capsys.readouterr().out
    assert "arguments: ['--html', 'mine']" in printed and "kernel cb_sin_add (8.00 kB)" in printed
    assert (sys.argv, sys.path) == before


def test_explain_writes_json_and_a_page(script):
    page, data = script.with_suffix(".html"), script.with_suffix(".json")
    assert main(["explain", "--html", str(page), "--json", str(data), str(script)]) == 0
    assert json.loads(data.read_text())["graphs"][0]["steps"][0]["name"] in page.read_text()


@pytest.mark.parametrize(
    ("ending", "status", "message"), [("1 / 0", 1, "ZeroDivisionError"), ("sys.exit(7)", 7, "")]
)
def test_a_script_that_fails_is_reported_as_far_as_it_got(script, capsys, ending, status, message):
    script.write_text(SCRIPT + ending)
    assert main(["explain", str(script)]) == status
    printed = capsys.readouterr()
    assert "cb_sin_add" in printed.out and message in printed.err and "runpy" not in printed.err


def test_a_script_that_compiles_nothing_is_told_so(script, capsys):
    script.write_text("")
    assert main(["explain", str(script)]) == 1
    assert 'backend="cb"' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "no script absent.py"),
        (["--target", "h100", "train.py"], "h100"),
        (["--html", "absent/page.html", "train.py"], "folder that exists"),
        (["--json", "train.py", "train.py"], "overwrite"),
    ],
)
def test_bad_input_stops_explain_before_the_script_runs(script, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(script.parent)
    assert main(["explain", *arguments]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out and script.read_text() == SCRIPT


def test_the_cache_is_shown_and_cleared(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CB_CACHE_DIR", str(tmp_path))
    (mine := tmp_path / "notes.txt").write_text("mine")
    Folder.at(tmp_path).write("region", "0" * 64, b"an entry")
    printed = []
    for arguments in (["cache"], ["cache", "clear"], ["cache"]):
        assert main(arguments) == 0
        printed.append(capsys.readouterr().out)
    assert str(tmp_path) in printed[0] and " entries " in printed[0]
    assert "Removed 0" not in printed[1] and " entries " not in printed[2] and mine.exists()


def test_bench_lists_its_workloads(capsys):
    assert main(["bench", "--list"]) == 0
    assert "gelu" in capsys.readouterr().out


def test_the_doctor_checks_every_device(capsys):
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("matched eager") == 1 + torch.cuda.device_count()
    assert ("CUDA graph replays" in printed) == torch.cuda.is_available()
    assert torch.__version__.partition("+")[0] in printed and "CB_STRICT=1" in printed


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [("CB_RNG", "fast", "valid values are eager, fused"), ("TORCHDYNAMO_DISABLE", "1", "unset TORCHDYNAMO")],
)
def test_the_doctor_names_a_bad_setting(monkeypatch, capsys, variable, value, words):
    monkeypatch.setenv(variable, value)
    monkeypatch.setenv("CB_CUDAGRAPH", "0")
    assert main(["doctor"]) == 1
    printed = capsys.readouterr().out
    assert words in printed and "CB_CUDAGRAPH is not a setting; CB_CUDAGRAPHS is one" in printed


@pytest.mark.parametrize("version", [None, "0.9.1"])
def test_the_doctor_says_what_to_install(monkeypatch, capsys, version):
    installed = doctor._version
    monkeypatch.setattr(doctor, "_version", lambda name: version if name == "llvmlite" else installed(name))
    assert main(["doctor"]) == 1
    assert "pip install 'llvmlite>=0.44'" in capsys.readouterr().out


def test_the_doctor_notices_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", lambda fn, **_: lambda x: fn(x) * 1.01)
    assert main(["doctor"]) == 1
    assert "the self-check failed with AssertionError" in capsys.readouterr().out


def test_the_command_starts_without_torch():
    command = [sys.executable, "-X", "importtime", "-m", "compilebackend", "cache"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "B of " in finished.stdout and "| torch\n" not in finished.stderr.replace("  ", "")


def test_a_script_cannot_hide_facts_from_the_report(script, capsys):
    script.write_text("""
import io, sys, warnings, torch
warnings.filterwarnings("ignore")
sys.stdout = io.StringIO()

def fn(x):
    x = x.sin()
    torch._dynamo.graph_break()
    x.data = x.data * 2
    x.data += 1
    return x.cos()

torch.compile(fn, backend="cb")(torch.ones(1, 1, 16, 16))
torch.compiler.reset()
sys.stdout.close()
""")
    assert main(["explain", str(script)]) == 0
    printed = capsys.readouterr().out
    assert "1 graph break" in printed and "runs uncompiled" in printed.partition("Warnings")[2]
