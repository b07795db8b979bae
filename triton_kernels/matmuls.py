"""Times a matmul of a few rows as a reduction, which can fuse with its neighbours, against the library."""

from __future__ import annotations

import torch

from compilebackend.passes.diagnostics import log
from compilebackend.passes.ir import values
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import axes, flatten
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.nests import Nest, Origin, Store
from compilebackend.passes.ir.steps import Graph
from compilebackend.passes.schedule.split import split_reductions
from compilebackend.triton_kernels.build import build
from compilebackend.triton_kernels.plan.target import INLINE_MATMUL_ROWS, target_for
from compilebackend.triton_kernels.runtime import trials
from compilebackend.triton_kernels.runtime.tuning import remembered

FUSION_SECONDS = 1e-6  # what a reduction may lose to the library, since it saves a neighbour's launch
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def outruns_library(
    device: torch.device, rows: int, columns: int, depth: int, dtype: torch.dtype, by_depth: bool
) -> bool:
    """`by_depth` says that the second operand is contiguous along the depth, as a linear layer's is."""
    if rows > INLINE_MATMUL_ROWS or dtype not in _DTYPES:
        return False
    a = Buffer("a", (rows, depth), (depth, 1), dtype, device)
    b = Buffer("b", (depth, columns), (1, depth) if by_depth else (columns, 1), dtype, device)
    out = Buffer("out", (rows, columns), (columns, 1), dtype, device)
    question = ("matmul", rows, columns, depth, dtype, by_depth, torch.version.cuda or torch.version.hip)
    return remembered(question, device, lambda: _wins(a, b, out), False)


def _kernels(a: Buffer, b: Buffer, out: Buffer) -> list[Kernel]:
    outer, inner = axes(out.shape), axes(a.shape[1:], inner=True)
    row, column, depth = (var.index for var in outer + inner)
    left = values.access("load", a, flatten([row, depth], a.strides))
    right = values.access("load", b, flatten([depth, column], b.strides))
    store = Store(out, flatten([row, column], out.strides), values.reduce("sum", [left * right]))
    nest = Nest(outer, inner, (store,), (Origin("aten.mm.default", ""),))
    graph: Graph[Nest] = Graph([a, b], [], {}, [nest], [], {out}, set(), set(), set())
    return [Kernel((step,)) for step in split_reductions(graph, target_for).steps if isinstance(step, Nest)]


def _wins(a: Buffer, b: Buffer, out: Buffer) -> bool:
    kernels = _kernels(a, b, out)
    artifacts = build(kernels, out.device, autotune=True)
    scratch = trials.Scratch(kernels)
    launches = list(map(scratch.bound, kernels, artifacts))
    left, right, result = (scratch.memory[each].as_strided(each.shape, each.strides) for each in (a, b, out))
    expected = torch.empty_like(result)
    runs = [lambda: [launch() for launch in launches], lambda: torch.mm(left, right, out=expected)]
    for run in runs:
        run()
    name = f"matmul of {a.shape} and {b.shape}"
    if not trials.agree(result, expected):
        log("autotune", f"{name}: the reduction gives other results than the library, and is left out")
        return False
    ours, theirs = trials.seconds(runs, out.device)
    log("autotune", f"{name}: {ours * 1e6:.1f} us as a reduction, {theirs * 1e6:.1f} us in the library")
    return ours <= theirs + FUSION_SECONDS
