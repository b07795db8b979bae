"""Plans a kernel: each nest by its kind, and all of them with one number of threads."""

from __future__ import annotations

from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.tiles import Tile
from compilebackend.triton_kernels.plan.access import accesses
from compilebackend.triton_kernels.plan.blocks import Choice, KernelPlan, NestPlan, Traversal
from compilebackend.triton_kernels.plan.gpu import Gpu
from compilebackend.triton_kernels.plan.masks import without_needless_masks
from compilebackend.triton_kernels.plan.pointwise import plan_pointwise
from compilebackend.triton_kernels.plan.reductions import plan_reduction, reduces
from compilebackend.triton_kernels.plan.shapes import Shape
from compilebackend.triton_kernels.plan.tiles import plan_tile


def _plan_nest(shape: Shape) -> NestPlan:
    nest = shape.nest
    has_rows = nest.parts or reduces(nest) or any(store.inner for store in nest.stores)
    return (plan_reduction if has_rows else plan_pointwise)(shape)


def plan_kernel(kernel: Kernel, gpu: Gpu, choice: Choice = Choice()) -> KernelPlan:  # noqa: B008
    if isinstance(kernel.nests[0], Tile):
        tiled = plan_tile(kernel.nests[0], gpu, choice)
        return KernelPlan((tiled,), tiled.threads // gpu.warp_size)
    shapes = [Shape(without_needless_masks(nest), gpu, choice) for nest in kernel.nests]
    plans = [_plan_nest(shape) for shape in shapes]
    # Wide rows cannot do with fewer threads. Otherwise the largest nest decides.
    largest = max(plans, key=lambda plan: sum(access.bytes for access in accesses(plan.nest)))
    whole_rows = [
        p for p, shape in zip(plans, shapes) if p.form is Traversal.PERSISTENT and not shape.by_columns
    ]
    threads = max(plan.threads for plan in [largest, *whole_rows])
    shared = choice._replace(warps=threads // gpu.warp_size)
    plans = [
        plan if plan.threads == threads else _plan_nest(Shape(shape.nest, gpu, shared))
        for plan, shape in zip(plans, shapes)
    ]
    # Programs start in order, so the long-running ones go first.
    plans.sort(key=lambda plan: plan.form is not Traversal.LOOPED and not plan.nest.parts)
    return KernelPlan(tuple(plans), threads // gpu.warp_size)
