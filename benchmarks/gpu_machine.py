"""Runs the CUDA tests and the benchmarks on a GPU machine that has only torch, Triton, rich and pytest.

It needs no network and installs nothing. Each stage stops within ten minutes, and leaves STAGE.log, and for
a benchmark STAGE.json and STAGE.png, in the output folder.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.suites import SUITES
from compilebackend.tools.bench.command import save
from compilebackend.tools.bench.results import Record, figures_table, geomeans

ROOT = Path(__file__).resolve().parent.parent
STAGE_SECONDS = 540  # leaves a minute to start and to write the results
TEST_PROCESSES = 8  # each holds a CUDA context
NO_TESTS = 5  # pytest's exit status for a file without CUDA tests


class Stage(NamedTuple):
    workloads: tuple[str, ...] = ()
    options: tuple[str, ...] = ()


# Inductor's two modes take about a minute for a whole model, and several for a training step.
STAGES = {
    "tests": Stage(),
    "leaks": Stage(),
    "fusion": Stage(("fusion",)),
    "latency": Stage(("latency", "decode")),
    "inference": Stage(("inference",)),
    "training": Stage(("gpt_step", "llama_step")),
    "training-2": Stage(("gpt_dropout_step", "resnet_step")),
    "autotune": Stage(
        ("llama_decode", "llama_decode_4_rows", "fusion"), ("--contenders", "cb", "cb:max-autotune")
    ),
}


class Runner:
    """Runs Python in processes of their own, so that a fault on the device spoils one result only."""

    def __init__(self, log: Path, environment: dict[str, str], seconds: float) -> None:
        self.log, self.environment, self.deadline = log, environment, time.monotonic() + seconds
        self.failures: list[str] = []
        log.write_text("")

    def say(self, text: str) -> None:
        print(text, flush=True)
        with self.log.open("a") as file:
            print(text, file=file)

    def run(self, label: str, arguments: Sequence[str], fine: Sequence[int] = (0,)) -> None:
        if (left := self.deadline - time.monotonic()) <= 0:
            self.failures.append(f"{label}: not started, for lack of time")
            return
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            process = subprocess.Popen(
                [sys.executable, "-u", *arguments],
                cwd=ROOT,
                env=self.environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                if (status := process.wait(left)) not in fine:
                    self.failures.append(f"{label}: exit status {status}")
            except subprocess.TimeoutExpired:
                self.failures.append(f"{label}: stopped, for lack of time")
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)  # with its compile workers
                    process.wait()
            output.seek(0)
            self.say(f"== {label}\n{output.read().rstrip()}")


@contextlib.contextmanager
def as_if_installed() -> Iterator[dict[str, str]]:
    """An environment in which `backend="cb"` finds this checkout, by the metadata that pip would write."""
    with tempfile.TemporaryDirectory(prefix="cb-site-") as site:
        (info := Path(site, "compilebackend-0.dist-info")).mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: compilebackend\nVersion: 0\n")
        (info / "entry_points.txt").write_text(
            "[torch_dynamo_backends]\ncb = compilebackend.backend:backend\n"
        )
        paths = [str(ROOT), site, *filter(None, [os.environ.get("PYTHONPATH")])]
        yield os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}


def run_tests(runner: Runner, paths: Sequence[str]) -> None:
    """One process for each file, which needs no pytest-xdist."""
    found = [path.relative_to(ROOT) for path in sorted(ROOT.glob("tests/**/test_*.py"))]
    files = [str(path) for path in found if not paths or any(map(path.is_relative_to, paths))]
    on_cuda = [f for f in files if any(word in (ROOT / f).read_text() for word in ("cuda", "device"))]
    if not importlib.util.find_spec("llvmlite"):
        on_cuda = [file for file in on_cuda if not file.startswith("tests/cpu_kernels")]
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-p", "tests.cuda_only"]
    with ThreadPoolExecutor(min(TEST_PROCESSES, os.cpu_count() or 1)) as pool:
        list(pool.map(lambda file: runner.run(file, [*pytest, file], (0, NO_TESTS)), on_cuda))


def run_benchmarks(runner: Runner, stage: Stage, extra: Sequence[str]) -> None:
    records: list[Record] = []
    chart = runner.log.with_suffix(".png") if importlib.util.find_spec("matplotlib") else None
    for workload in SUITES.select(stage.workloads):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "result.json")
            options = ["--device", "cuda", "--json", str(path), *stage.options, *extra]
            runner.run(workload.name, ["-m", "benchmarks.speed", workload.name, *options])
            if path.exists():
                found = json.loads(path.read_text())
                records += found["workloads"]
                save(records, found["setup"], runner.log.with_suffix(".json"), chart)
    if records:
        runner.say(figures_table("geomean", geomeans(records)))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_machine", description=__doc__)
    parser.add_argument("stage", choices=[*STAGES, "all"])
    parser.add_argument("folder", type=Path, help="for the results")
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help="these workloads or test paths")
    parser.add_argument("--seconds", type=float, default=STAGE_SECONDS, help="the limit of each stage")
    args, extra = parser.parse_known_args(argv)  # the rest are options of `cb bench`
    args.folder.mkdir(parents=True, exist_ok=True)
    failed = False
    with as_if_installed() as environment:
        for name in STAGES if args.stage == "all" else [args.stage]:
            runner = Runner(args.folder.resolve() / f"{name}.log", environment, args.seconds)
            runner.run("machine", ["-c", _DESCRIBE])
            if runner.failures:
                runner.say("This needs a GPU that torch can use.")
                return 1
            if name == "tests":
                run_tests(runner, args.only)
            elif name == "leaks":
                runner.run(name, ["-m", "benchmarks.leaks", *args.only])
            else:
                stage = STAGES[name]
                run_benchmarks(runner, stage._replace(workloads=args.only or stage.workloads), extra)
            runner.say(
                "\n".join([f"== {name}: {'FAILED' if runner.failures else 'passed'}", *runner.failures])
            )
            failed |= bool(runner.failures)
    return int(failed)


_DESCRIBE = """import sys, torch, triton
print(torch.cuda.get_device_name())
print(f"torch {torch.__version__}, Triton {triton.__version__}, Python {sys.version.split()[0]}")
"""

if __name__ == "__main__":
    sys.exit(main())
