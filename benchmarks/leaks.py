"""Calls compiled workloads 10,000 times, and checks that memory and the number of objects stay level."""

from __future__ import annotations

import argparse
import gc
import itertools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.suites import SUITES
from compilebackend.tools.bench.compare import progress_bar
from compilebackend.tools.bench.contenders import CONTENDERS
from compilebackend.tools.text import table

CALLS = 10_000
SETTLING_CALLS = 200  # allocators, Dynamo and CUDA graphs reach their steady state well within these
# Over all calls. One object or one small tensor that leaks in each call goes far beyond these.
LIMITS = {"objects": 200, "host bytes": 1 << 20, "device bytes": 0}


def _usage() -> dict[str, int]:
    gc.collect()
    statm = Path("/proc/self/statm")
    resident = int(statm.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") if statm.exists() else 0
    on_device = torch.cuda.memory_reserved() if torch.cuda.is_initialized() else 0
    return {"objects": len(gc.get_objects()), "host bytes": resident, "device bytes": on_device}


def growth(step: Callable[[], Any], calls: int = CALLS) -> dict[str, int]:
    """The lesser of two rounds. A leak shows in both, and pages that the system maps in show in one."""
    for _ in range(SETTLING_CALLS):
        step()
    _usage()  # its first call allocates too
    marks = [_usage()]
    for _ in range(2):
        for _ in range(calls):
            step()
        marks.append(_usage())
    return {name: min(b[name] - a[name] for a, b in itertools.pairwise(marks)) for name in LIMITS}


def leaking(grown: dict[str, int]) -> list[str]:
    return [name for name, amount in grown.items() if amount > LIMITS[name]]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.leaks", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["policy_mlp", "llama_decode", "gpt_dropout_step"])
    parser.add_argument("--calls", type=int, default=CALLS)
    args = parser.parse_args()
    try:
        workloads = SUITES.select(args.workloads)
    except ValueError as problem:
        parser.error(str(problem))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    names = ["cb:graphs", "cb:no-graphs"] if device.type == "cuda" else ["cb"]
    rows = [[f"growth in {args.calls} calls on {device.type}", *LIMITS, "leaks"]]
    for position, workload in enumerate(workloads):
        case = workload.case("tiny", device, torch.float32)
        for name in names:
            with (
                progress_bar(workload.name, position, len(workloads)) as progress,
                torch.set_grad_enabled(case.trains),
            ):
                progress(0, name)
                grown = growth(CONTENDERS[name].step(case), args.calls)
            rows.append(
                [f"{workload.name}, {name}", *map(str, grown.values()), ", ".join(leaking(grown)) or "no"]
            )
    print(table(rows))
    return int(any(row[-1] != "no" for row in rows[1:]))


if __name__ == "__main__":
    sys.exit(main())
