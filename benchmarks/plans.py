"""Counts launches, bytes and peak memory for cb and Inductor on the simulated H100. It needs no GPU.

Both are counted by one rule, from the outside. Nothing here is a time. The exit status is 1 if cb moves or
holds more than 1.05 times Inductor's bytes on a workload, or more than Inductor in geomean, or if a binary
breaks a rule of `tests.triton_kernels.binaries`.
"""

# ruff: noqa: E402  the simulated device has to be in place before torch is imported
from __future__ import annotations

from tests import simgpu

simgpu.install(compute=False)

import argparse
import gc
import json
import re
import statistics
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._inductor.config

from benchmarks.suites import SUITES
from compilebackend import pipeline
from compilebackend.passes.lowering.ops import padding
from compilebackend.tools.bench.cases import Case, bytes_of
from compilebackend.tools.bench.compare import progress_bar
from compilebackend.tools.bench.contenders import CONTENDERS, Contender
from compilebackend.tools.bench.suites import SIZES, Workload
from compilebackend.tools.text import amount, table
from compilebackend.triton_kernels.runtime.offline import compile_offline
from tests.triton_kernels.binaries import ARCHITECTURE, broken_rules, load_widths

LIBRARY = re.compile(r"_?(add|badd|b)?mm(_activation)?|(add)?mv|dot|\w*convolution\w*|\w*attention\w*")
LIMIT = 1.05
# The disk cache would hide the kernels, and a CUDA graph would hide the allocations.
CB = Contender("cb", options={"cudagraphs": 0, "cache": 0})
# Inductor decides both by timing, which the simulated device cannot do. So cb does not pad either.
UNTIMED = {"shape_padding": False, "triton.autotune_pointwise": False}
LAUNCHES = ("generated_launches", "library_launches")
RATIOS = ("generated_launches", "bytes", "peak_bytes")


def count(case: Case, contender: Contender) -> dict[str, Any]:
    """Of one step, after two that warm up."""
    step = contender.step(case)
    step(), step()
    gc.collect()
    resident = bytes_of(case.tensors + step.seeds + step.state)
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    simgpu.reset_counts()
    simgpu.estimate_traffic(True)
    try:
        step()
    finally:
        simgpu.estimate_traffic(False)
    growth = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    counts = simgpu.counts()
    if counts.faults:
        raise RuntimeError(f"{contender.name}: {counts.faults[0]}")
    library = sum(calls for name, calls in counts.aten_calls.items() if LIBRARY.fullmatch(name))
    traffic = counts.traffic + counts.aten_traffic
    return {
        "generated_launches": counts.triton_launches + counts.aten_calls.total() - library,
        "library_launches": library,
        "bytes": sum(each.loaded + each.stored for each in traffic),
        "library_bytes": sum(each.loaded + each.stored for each in traffic if LIBRARY.fullmatch(each.kernel)),
        "peak_bytes": resident + growth,
        "resident_bytes": resident,
        "launches": [list(each) for each in traffic],
    }


def examine(workload: Workload, size: str, known: dict[str, Any] | None) -> dict[str, Any]:
    torch.compiler.reset()
    case = workload.case(size, torch.device("cuda"), torch.bfloat16)
    with torch.set_grad_enabled(case.trains):
        with pipeline.observing() as seen, mock.patch.object(padding, "pays", return_value=False):
            ours = count(case, CB)
        with torch._inductor.config.patch(UNTIMED):
            theirs = known["inductor"] if known else count(case, CONTENDERS["inductor"])
    kernels = {k.text: k for compiled in seen for k in compiled.kernels if k.device.type == "cuda"}
    binaries = []
    for kernel in kernels.values():
        used = compile_offline(kernel, ARCHITECTURE)
        widths = {pointer: sorted(bits) for pointer, bits in load_widths(used).items()}
        binaries.append(
            used._replace(assembly="")._asdict()
            | {"name": kernel.name, "widths": widths, "broken": broken_rules(kernel, used)}
        )
    return {"size": size, "cb": ours, "inductor": theirs, "binaries": binaries}


def ratio(found: dict[str, Any], key: str) -> float:
    return max(found["cb"][key], 1) / max(found["inductor"][key], 1)


def report(results: dict[str, dict[str, Any]]) -> tuple[str, list[str]]:
    """The table, and the goals that were missed."""
    rows = [["cb / Inductor", "generated", "library", "bytes moved", "ratio", "peak memory", "ratio"]]
    missed = []
    for name, found in results.items():
        pair = found["cb"], found["inductor"]
        row = [name, *(" / ".join(str(each[key]) for each in pair) for key in LAUNCHES)]
        for key in RATIOS[1:]:
            row += [" / ".join(amount(each[key]) for each in pair), f"{ratio(found, key):.3f}"]
            if ratio(found, key) > LIMIT:
                missed.append(f"{name}: {key} is {ratio(found, key):.3f} of Inductor's")
        rows.append(row)
        missed += [f"{name}: {each['name']} {rule}" for each in found["binaries"] for rule in each["broken"]]
    launches, moved, peak = (
        statistics.geometric_mean(ratio(f, key) for f in results.values()) for key in RATIOS
    )
    rows.append(["geomean", f"{launches:.3f}", "", "", f"{moved:.3f}", "", f"{peak:.3f}"])
    missed += ["a geomean is above 1"] * (max(moved, peak) > 1)
    binaries = [each for found in results.values() for each in found["binaries"]]
    broken = sum(bool(each["broken"]) for each in binaries)
    lines = [
        "Counted on a simulated H100, in bfloat16, without padding. No GPU ran.",
        table(rows),
        f"{len(binaries)} kernels for {ARCHITECTURE}: {broken} break a rule, and "
        f"the most registers are {max((each['registers'] for each in binaries), default=0)}",
    ]
    return "\n".join(lines), missed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plans", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["fusion", "latency", "libraries"])
    parser.add_argument("--size", choices=SIZES, help="default: small for fusion, large for the rest")
    parser.add_argument("--json", type=Path, metavar="PATH", help="write every launch and binary here")
    parser.add_argument(
        "--reuse", type=Path, metavar="PATH", help="take Inductor's counts from an earlier --json"
    )
    args = parser.parse_args()
    try:
        workloads = SUITES.select(args.workloads)
        earlier = json.loads(args.reuse.read_text()) if args.reuse else {}
    except (ValueError, OSError) as problem:
        parser.error(str(problem))
    results = {}
    for position, workload in enumerate(workloads):
        size = args.size or ("small" if workload.suite == "fusion" else "large")
        known = earlier.get(workload.name)
        with progress_bar(workload.name, position, len(workloads)) as progress:
            progress(0, "counting")
            results[workload.name] = examine(
                workload, size, known if known and known["size"] == size else None
            )
        if args.json:
            args.json.write_text(json.dumps(earlier | results))
    text, missed = report(results)
    print(text, *missed, sep="\n")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
