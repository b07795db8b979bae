"""Chooses the blocks of a nest without reductions."""

from __future__ import annotations

import math

from compilebackend.passes.ir.index import Var
from compilebackend.passes.ir.nests import Nest
from compilebackend.passes.ir.sizes import hint
from compilebackend.passes.ir.values import cost
from compilebackend.triton_kernels.plan.access import accesses, step
from compilebackend.triton_kernels.plan.blocks import NestPlan, Traversal, power_of_two
from compilebackend.triton_kernels.plan.shapes import Shape, flattened, power_of_two_within

THREADS = 128
LARGE = 1 << 18  # elements: two waves of programs, so that a thread may take on more
VERY_LARGE = 1 << 22
HEAVY_LOADS, HEAVY_INSTRUCTIONS = 8, 200  # beyond either, a thread has registers for one vector only
NARROW_LOAD_INSTRUCTIONS = 4  # with its address
SHARED_INSTRUCTIONS = 16  # per element, of about 40 that its bytes leave time for
SHARING_ROWS = 4  # per thread
LONG_ROW_BLOCKS = 8  # then a partly idle block in each row costs less than finding each element's row


def plan_pointwise(shape: Shape) -> NestPlan:
    nest = shape.nest
    heavy = len(nest.loads) > HEAVY_LOADS or cost(nest.values) > HEAVY_INSTRUCTIONS
    ranked = sorted(shape.outer, key=lambda var: -shape.contiguous[var])
    if len(ranked) > 1 and shape.contiguous[ranked[1]] * 8 >= shape.contiguous[ranked[0]] > 0:
        written = max(nest.stores, key=lambda store: store.buffer.bytes_hint).index
        order = sorted(nest.outer, key=lambda var: -abs(step(written, var)) or -math.inf)
        if order[-1] in ranked[:2] and hint(order[-1].extent) < shape.vector:
            # No tile has whole vectors along so short a side, as an image's three channels.
            return _flat(shape.in_order(order), heavy)
        return _transposing(shape, sorted(ranked[:2], key=nest.outer.index), heavy)
    if len(ranked) > 1 and shape.rows >= 4 * LARGE and not heavy and (plan := _sharing(shape)):
        return plan
    return _flat(shape, heavy)


def _per_thread(shape: Shape, heavy: bool) -> int:
    if heavy or shape.rows < LARGE:
        return shape.vector
    # With one stream, a single vector for each thread keeps too few bytes in flight to cover the latency.
    streams = sum(load.index.free == sum(var.free for var in shape.outer) for load in shape.nest.loads)
    lone = streams == 1 and len(shape.nest.loads) <= 2 and shape.rows >= VERY_LARGE and shape.itemsize > 1
    return max(shape.vector * (2 if lone else 1), 8)


def _flat(shape: Shape, heavy: bool) -> NestPlan:
    nest, order = shape.nest, shape.outer
    per_thread = shape.scaled(_per_thread(shape, heavy))
    static = isinstance(nest.outer_size, int)
    threads = shape.threads(min(THREADS, power_of_two(shape.rows / per_thread)) if static else THREADS)
    block = threads * per_thread
    last = hint(order[-1].extent) if order else 1
    long_rows = len(order) > 1 and last >= LONG_ROW_BLOCKS * block and last % shape.vector == 0
    flat = flattened(nest, [order[:-1], order[-1:]] if long_rows else shape.outer_groups(block))
    if last % shape.vector and last >= 256 and len(order) > 1 and _mostly_divided(flat):
        # Vectors would straddle the ends of rows.
        flat = flattened(nest, [order[:-1], order[-1:]])
        across = shape.axis(flat.outer[1], min(block, power_of_two(last) // 4), contiguous=True)
        axes = [shape.axis(flat.outer[0], block // across.block), across]
    else:
        axes = [shape.axis(var, 1) for var in flat.outer[:-1]]
        axes.append(shape.axis(flat.outer[-1], block, contiguous=True))
    return NestPlan(flat, Traversal.POINTWISE, tuple(axes), threads)


def _mostly_divided(flat: Nest) -> bool:
    found = accesses(flat)
    divided = sum(access.bytes for access in found if not access.position.is_affine)
    return divided * 4 > sum(access.bytes for access in found)


def _sharing(shape: Shape) -> NestPlan | None:
    """A thread takes the same columns of several rows, if much of its work depends on the column alone."""
    nest, column = shape.nest, shape.outer[-1]
    shared = [value for value in nest.values if value.free == column.free]
    narrow = sum(value.op == "load" and step(value.index, column) != 1 for value in shared)
    if cost(shared) + NARROW_LOAD_INSTRUCTIONS * narrow < SHARED_INSTRUCTIONS:
        return None
    columns = hint(column.extent)
    # The widest tile that wastes at most an eighth of its lanes.
    widths = [shape.vector << doublings for doublings in range(5, 1, -1)]
    width = next((width for width in widths if -columns % width * 8 <= columns), None)
    if width is None or columns % shape.vector:
        return None
    flat, threads = flattened(nest, [shape.outer[:-1], [column]]), shape.threads(THREADS)
    area = threads * shape.scaled(shape.vector * SHARING_ROWS)
    down = shape.axis(flat.outer[0], power_of_two_within(area // width))
    if down.block * width < area:
        return None
    return NestPlan(flat, Traversal.POINTWISE, (down, shape.axis(flat.outer[1], width)), threads)


def _transposing(shape: Shape, fastest: list[Var], heavy: bool) -> NestPlan:
    """A tile that is contiguous for some accesses along one side, and for the rest along the other."""
    outer = shape.nest.outer
    cut = outer.index(fastest[0]) + 1
    flat = flattened(shape.nest, [outer[:cut], sorted(outer[cut:], key=lambda var: var is fastest[1])])
    per_thread = shape.scaled(shape.vector if heavy else max(16, shape.vector))
    busy = power_of_two(shape.rows / per_thread / shape.gpu.multiprocessors)
    threads = shape.threads(max(min(2 * THREADS, busy), THREADS))
    area = threads * per_thread
    side = min(power_of_two(area**0.5), power_of_two(hint(fastest[1].extent)))
    down = shape.axis(flat.outer[0], area // side)
    return NestPlan(flat, Traversal.POINTWISE, (down, shape.axis(flat.outer[1], area // down.block)), threads)
