"""`cb bench`."""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib.util
import json
import os
import platform
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

import torch

from compilebackend.tools.bench.compare import ROUNDS, compare, progress_bar
from compilebackend.tools.bench.contenders import CONTENDERS, choose
from compilebackend.tools.bench.results import Record, figures_table, geomeans
from compilebackend.tools.bench.suites import Suites

_CACHES = ("CB_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def main(args: argparse.Namespace, suites: Suites) -> int:
    """The exit status is 1 if cb failed or gave a wrong result."""
    if args.list:
        for suite, workloads in suites.items():
            print(f"{suite:11}", *workloads)
        print("contenders ", *CONTENDERS)
        return 0
    if args.rounds is not None and args.rounds < 1:
        raise ValueError(f"--rounds must be at least 1, and is {args.rounds}")
    if args.chart and args.chart.suffix not in (".png", ".svg", ".pdf"):
        raise ValueError(f"cannot draw {args.chart}: valid suffixes are .png, .svg, .pdf")
    if args.chart and not importlib.util.find_spec("matplotlib"):
        raise ValueError("a chart needs matplotlib: pip install 'compilebackend[bench]'")
    if args.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda was asked for, and torch sees no GPU")
    with empty_caches() if args.cold else contextlib.nullcontext():
        records = _run(args, suites)
    failed = (name for each in records for name, result in each["results"].items() if result["problem"])
    return int(any(name.startswith("cb") for name in failed))


@contextlib.contextmanager
def empty_caches(*others: str) -> Iterator[None]:
    """Points the compilers' environment variables, and any `others`, at one new folder."""
    with (
        tempfile.TemporaryDirectory(prefix="cb-bench-", ignore_cleanup_errors=True) as folder,
        mock.patch.dict(os.environ, dict.fromkeys(_CACHES + others, folder)),
    ):
        yield


def _run(args: argparse.Namespace, suites: Suites) -> list[Record]:
    device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    dtype = args.dtype or ("bfloat16" if device.type == "cuda" else "float32")
    size = args.size or ("large" if device.type == "cuda" else "small")
    workloads, contenders = suites.select(args.workloads), choose(args.contenders, device)
    setup = {"device": device.type, "dtype": dtype, "size": size, "dynamic": args.dynamic, "cold": args.cold}
    setup |= {"torch": torch.__version__, "python": platform.python_version()}
    records = []
    for position, workload in enumerate(workloads):
        with progress_bar(workload.name, position, len(workloads)) as progress:
            case = workload.case(size, device, getattr(torch, dtype))
            found = compare(workload.name, case, contenders, args.rounds or ROUNDS, args.dynamic, progress)
        records.append(found.to_dict())
        save(records, setup, args.json, None)
        print(found, end="\n\n", flush=True)
        del case
        torch.compiler.reset()
        gc.collect()
    if len(records) > 1:
        print(figures_table("geomean", geomeans(records)))
    save(records, setup, None, args.chart)
    return records


def save(records: Sequence[Record], setup: dict, json_path: Path | None, chart: Path | None) -> None:
    if json_path:
        found = {"setup": setup, "geomeans": geomeans(records), "workloads": records}
        json_path.write_text(json.dumps(found, indent=1) + "\n")
    if chart:
        from compilebackend.tools.bench.chart import save_chart

        save_chart(records, chart)
