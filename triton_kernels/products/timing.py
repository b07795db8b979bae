"""Times a plain matmul as generated code, which can fuse with its neighbours, against the library."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from compilebackend.passes.diagnostics import log
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.products import Matmul
from compilebackend.passes.ir.steps import Strided
from compilebackend.passes.lowering.builder import Builder
from compilebackend.passes.lowering.layouts import matrix
from compilebackend.passes.schedule.scheduler import schedule
from compilebackend.triton_kernels.build import build
from compilebackend.triton_kernels.plan.gpu import gpu_of
from compilebackend.triton_kernels.plan.target import INLINE_MATMUL_ROWS
from compilebackend.triton_kernels.products import matmuls, tiling
from compilebackend.triton_kernels.runtime import trials
from compilebackend.triton_kernels.runtime.tuning import remembered

FUSION_SECONDS = 1e-6  # what generated code may lose to the library, since it saves a neighbour's launch

Route = Callable[[matmuls.Operands], Array]


def multiply(cx: Builder, matmul: Matmul) -> Array | None:
    """What `matmuls.multiply` leaves to the library has to win a trial."""
    gpu = gpu_of(cx.device)
    if (sums := matmuls.multiply(gpu, cx, matmul)) is not None:
        return sums
    a, b = matmul.operands
    if a.rank != 2 or a.dtype not in tiling.DTYPES or not all(type(n) is int for n in (*a.shape, *b.shape)):
        return None
    if matmul.shape.rows <= INLINE_MATMUL_ROWS:
        name, route = "a reduction", matmuls.as_stream
    elif tiling.has_tiles(gpu):
        name, route = "a tile", functools.partial(matmuls.as_tile, gpu)
    else:
        return None
    layouts = tuple((x.shape, matrix(cx, x).final_strides) for x in (a, b))
    if not all(type(step) is int for _, strides in layouts for step in strides):
        return None
    question = ("matmul", layouts, a.dtype, tiling.follows_tf32(gpu), torch.version.cuda or torch.version.hip)
    buffers = [Buffer("operand", *layout, a.dtype, cx.device) for layout in layouts]
    wins = remembered(question, cx.device, lambda: _wins(cx, name, route, *buffers), False)
    return route(matmuls.Operands(cx, matmul)) if wins else None


def _kernels(outside: Builder, route: Route, a: Buffer, b: Buffer) -> tuple[list[Kernel], Buffer]:
    cx = Builder(outside.options)
    cx.device, cx.origin = outside.device, outside.origin
    cx.matmul(Array.of(a), Array.of(b), a.dtype)
    matmul = Matmul.of(cx.graph.steps.pop())
    assert matmul is not None
    sums = route(matmuls.Operands(cx, matmul))
    result = cx.compute(sums.shape, a.dtype, sums.at)
    cx.fix(result.buffer)
    cx.graph.inputs.extend([a, b])
    cx.graph.outputs.append(Strided(result))
    graph, _ = schedule(cx.graph, cx.options.target)  # type: ignore[arg-type]
    return [step for step in graph.steps if isinstance(step, Kernel)], graph.returned[0]


def _wins(cx: Builder, name: str, route: Route, a: Buffer, b: Buffer) -> bool:
    kernels, out = _kernels(cx, route, a, b)
    artifacts = build(kernels, out.device, autotune=True)
    scratch = trials.Scratch(kernels)
    launches = list(map(scratch.bound, kernels, artifacts))
    left, right, result = (scratch.memory[x.storage].as_strided(x.shape, x.strides) for x in (a, b, out))
    expected = torch.empty_like(result)
    runs = [lambda: [launch() for launch in launches], lambda: torch.mm(left, right, out=expected)]
    for run in runs:
        run()
    subject = f"matmul of {a.shape} and {b.shape}"
    if not trials.agree(result, expected):
        log("autotune", f"{subject}: {name} gives other results than the library, and is left out")
        return False
    ours, theirs = trials.seconds(runs, out.device)
    log("autotune", f"{subject}: {ours * 1e6:.1f} us as {name}, {theirs * 1e6:.1f} us in the library")
    return ours <= theirs + FUSION_SECONDS
