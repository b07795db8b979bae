"""Compiles a built-in transformer, on the GPU if there is one, and compares it with eager."""

from __future__ import annotations

import sys

import torch

import compilebackend
from benchmarks.suites import SUITES
from compilebackend.tools.bench.compare import compare, progress_bar
from compilebackend.tools.bench.contenders import choose
from compilebackend.tools.text import duration


def main(size: str = "small") -> int:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    (workload,) = SUITES.select(["llama_forward"])
    case = workload.case(size, device, torch.bfloat16 if device.type == "cuda" else torch.float32)
    before = compilebackend.stats()["kernels"]
    with progress_bar("demo") as progress:
        found = compare(workload.name, case, choose(["cb"], device), progress=progress)
    eager, cb = found.results["eager"], found.results["cb"]
    if cb.problem:
        print(f"cb {cb.problem}", file=sys.stderr)
        return 1
    weights = sum(parameter.numel() for parameter in case.parameters)
    print(f"A Llama of {weights / 1e6:.1f} M weights, {case.inputs[0].numel()} tokens, on {found.hardware}")
    print(f"eager    {duration(eager.median)}")
    print(f"cb       {duration(cb.median)}, {found.speedup('cb'):.2f} times as fast")
    print(f"error    {cb.error:.1e} against a higher precision, where eager's is {eager.error:.1e}")
    print(f"kernels  {compilebackend.stats()['kernels'] - before}")
    print(f"compile  {cb.first_call_seconds:.1f} s")
    return 0


if __name__ == "__main__":
    sys.exit(main())
