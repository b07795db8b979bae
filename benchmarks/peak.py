"""Measures the processor's peak with a loop of multiply-adds, and the share of it that products reach.

python -m benchmarks.peak [ROWSxCOLUMNSxDEPTH ...] [--threads 1] [--seconds 0.5] [--layout linear]
"""

from __future__ import annotations

import argparse
import ctypes
import functools
import math
import time
from collections.abc import Callable, Sequence

import torch

from compilebackend.cpu_kernels.llvm.code import Code, Value, constant
from compilebackend.cpu_kernels.llvm.host import link, object_code, this_host

SHAPES = (
    *("2048x2048x2048", "512x3072x768", "128x3072x768", "32x1536x576", "16x8192x2048"),  # layers
    *("256x2048x16", "256x2048x32", "256x2048x64", "256x2048x128", "256x64x2048"),  # blocks of a wide product
)
CHAINS = 12  # independent sums: more than the multipliers times their latency, and fewer than the registers
TRIPS = 50_000


def peak_loop() -> tuple[Callable[[], object], int]:
    """A function that does nothing but multiply and add in registers, and its floating-point operations."""
    host = this_host()
    code, lanes = Code(host), host.vector_bytes // 4
    x = code.splat(Value("%x", "float"), lanes)
    start = [code.splat(constant(n, "float"), lanes) for n in range(CHAINS)]
    sums = code.loop(0, TRIPS, 1, start, lambda _, state: [code.op("@fmuladd", s, x, x) for s in state])
    total = functools.reduce(functools.partial(code.op, "fadd"), sums)
    code.write(f"ret {code.call(f'llvm.vector.reduce.fmax.v{lanes}f32', 'float', 1, total)}")
    code.end_function("float @loop(float %x)")
    linked = link(object_code(code.text(), host), ["loop"], {})
    signature = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)
    return lambda: signature(linked.addresses[0])(0.5), 2 * lanes * CHAINS * TRIPS


def best_seconds(functions: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """They take turns, so that all see the same clock speed."""
    best, end = [math.inf] * len(functions), time.perf_counter() + seconds
    while math.inf in best or time.perf_counter() < end:
        for at, function in enumerate(functions):
            start = time.perf_counter()
            function()
            best[at] = min(best[at], time.perf_counter() - start)
    return best


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="each on its own core")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each shape")
    parser.add_argument(
        "--layout", choices=("linear", "matmul"), default="linear", help="of the second operand"
    )
    options = parser.parse_args(arguments)
    torch.set_num_threads(options.threads)
    loop, operations = peak_loop()
    print(f"{this_host().cpu}, {options.threads} threads; the peak is that many times one core's")
    print(f"{'rows x columns x depth':24}{'peak GFLOP/s':>14}{'cb':>8}{'eager':>8}")
    for text in options.shapes:
        rows, columns, depth = map(int, text.split("x"))
        a = torch.randn(rows, depth)
        b = torch.randn(columns, depth).T if options.layout == "linear" else torch.randn(depth, columns)
        torch.compiler.reset()
        products = [functools.partial(f, a, b) for f in (torch.compile(torch.mm, backend="cb"), torch.mm)]
        torch.testing.assert_close(products[0](), products[1](), atol=1e-3, rtol=1e-3)
        alone, *times = best_seconds([loop, *products], options.seconds)
        peak = options.threads * operations / alone
        shares = "".join(f"{2 * rows * columns * depth / each / peak:8.0%}" for each in times)
        print(f"{text:24}{peak / 1e9:14.1f}{shares}")


if __name__ == "__main__":
    main()
