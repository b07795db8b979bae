"""Times the first call of a compiled workload in a new process: with empty caches, and again after that.

python -m benchmarks.compile_time WORKLOAD_OR_SUITE ... [--backends cb inductor aot_eager] [--simulated]
"""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import subprocess
import sys
import time

STATES = ("cold", "warm")


def first_call(name: str, backend: str, options: argparse.Namespace) -> float:
    """Every backend pays for importing Dynamo, so that is left out."""
    if options.simulated:
        from tests import simgpu

        simgpu.install(compute=False)
    import torch
    import torch._dynamo
    import torch._inductor.config

    from benchmarks.suites import SUITES
    from compilebackend.tools.bench.cases import Step

    if options.simulated:  # Inductor decides both by timing, which the simulated device cannot do
        torch._inductor.config.shape_padding = torch._inductor.config.triton.autotune_pointwise = False
    on_gpu = options.simulated or options.device == "cuda"
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    (workload,) = SUITES.select([name])
    case = workload.case(options.size, torch.device(device), dtype)
    Step(case)()
    start = time.perf_counter()
    Step(case, functools.partial(torch.compile, backend=backend))()
    if on_gpu:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def cold_and_warm(name: str, backend: str, options: argparse.Namespace) -> list[float]:
    from compilebackend.tools.bench.command import empty_caches

    command = [sys.executable, "-m", __spec__.name, name, "--backends", backend, "--in-this-process"]
    command += ["--size", options.size, "--device", options.device] + ["--simulated"] * options.simulated
    with empty_caches("TMPDIR"):
        variables = os.environ | {"CB_CACHE": "1", "CB_STRICT": "1"}
        seconds = []
        for _ in STATES[: 1 if options.cold else None]:
            done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
            if done.returncode:
                sys.exit(f"{backend} failed on {name}:\n{done.stderr[-2000:]}")
            seconds.append(float(done.stdout.split()[-1]))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+", help="see `python -m benchmarks.speed --list`")
    parser.add_argument("--backends", nargs="+", default=["cb", "inductor", "aot_eager"])
    parser.add_argument("--size", choices=("tiny", "small", "large"), default="small")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--simulated", action="store_true", help="compile for the simulated H100")
    parser.add_argument("--cold", action="store_true", help="leave out the second process")
    parser.add_argument("--in-this-process", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.in_this_process:
        print(first_call(options.workloads[0], options.backends[0], options))
        return
    from benchmarks.suites import SUITES

    try:
        workloads = SUITES.select(options.workloads)
    except ValueError as problem:
        parser.error(str(problem))
    times: dict[str, list[list[float]]] = {backend: [] for backend in options.backends}
    for workload in workloads:
        for backend, rows in times.items():
            rows.append(cold_and_warm(workload.name, backend, options))
            cells = (f"{state} {seconds:6.2f} s" for state, seconds in zip(STATES, rows[-1]))
            print(f"{workload.name:20} {backend:10}", *cells, flush=True)
    means = {name: list(map(statistics.geometric_mean, zip(*rows))) for name, rows in times.items()}
    first, *others = means
    for backend in others:
        cells = (f"{state} {a / b:.2f}" for state, a, b in zip(STATES, means[backend], means[first]))
        print(f"{backend}'s time over {first}'s, geomean:", *cells)


if __name__ == "__main__":
    main()
