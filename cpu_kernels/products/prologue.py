"""Recasts the expression of an operand as a kernel that writes any slab of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from compilebackend.cpu_kernels.products.epilogue import BOUNDS
from compilebackend.cpu_kernels.products.problem import MAX_DEPTH, Source
from compilebackend.cpu_kernels.products.tiles import A_PITCH
from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import Index, Var, axes, flatten, unflatten
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.nests import Nest, Origin, Store
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.ir.sizes import Size, Symbol
from compilebackend.passes.ir.values import Expr
from compilebackend.passes.schedule.axes import without_divisions
from compilebackend.passes.schedule.traffic import touched

MAX_ROW_GRAIN = 64

# The routine sets these for each slab: its rectangle in grains, its batch, and its address.
BATCH, SLAB = Symbol("batch", 0, 0), Symbol("slab", 0, 0)
PLACES = (*BOUNDS, BATCH, SLAB)


class Slabs(NamedTuple):
    kernel: Kernel
    largest: Buffer  # of those that it reads
    source: Source  # how it reads that one
    batch_steps: Sequence[Size]  # likewise, in bytes


def over_slabs(value: Expr, shape: Sequence[Size], dtype: torch.dtype, origins: tuple[Origin, ...]) -> Slabs:
    """`value` is on the axes of `shape`, and reads buffers whose layouts are settled."""
    *batch, row, channel = loops = axes(shape)
    pitch, per_word = A_PITCH // dtype.itemsize, 4 // dtype.itemsize
    value = Rewriter(visit=_as_load)(value)
    slab = Buffer("slab", (MAX_ROW_GRAIN, pitch), (pitch, 1), dtype, torch.device("cpu"))
    whole = Nest(loops, (), (Store(slab, row.index * pitch + channel.index, value),), origins)
    cut = {var.slot: var for var in without_divisions(whole).outer}
    down, across = _grain(row, cut, MAX_ROW_GRAIN), _grain(channel, cut, MAX_DEPTH)
    across = across if across % per_word == 0 else per_word

    first_row, height, first_channel, width = (sizes.symbol(*bound) for bound in BOUNDS)
    grains, inside, along, within = fine = axes([height, down, width, across])
    position = grains.index * down + inside.index, along.index * across + within.index
    coords = unflatten(Index((), sizes.symbol(*BATCH)), shape[:-2])
    coords += position[0] + first_row * down, position[1] + first_channel * across
    store = Store(slab, position[0] * pitch + position[1], Rewriter(dict(zip(loops, coords)))(value))
    nest = Nest(tuple(var for var in fine if var.extent != 1), (), (store,), origins)

    largest = max(whole.loads, key=lambda load: touched(load.buffer, loops, load.index.free))
    index, size = largest.index, largest.buffer.dtype.itemsize
    steps = [_step(index, var, by) * size for var, by in zip(loops, [*[1] * len(batch), down, across])]
    source = Source(down, across // per_word, index.offset * size, *steps[-2:])
    return Slabs(Kernel((nest,)), largest.buffer, source, steps[:-2])


def _as_load(value: Expr) -> Expr:
    if value.op != "read":
        return value
    return values.access("load", value.buffer, flatten(value.indices, value.buffer.strides), value.mask)


def _grain(var: Var, cut: dict[int, Var], most: int) -> int:
    """Slabs that start at multiples of it need no division to find their scales and their packed bytes."""
    grain = sizes.exact_div(var.extent, cut[var.slot].extent)
    return grain if isinstance(grain, int) and grain <= most else 1


def _step(index: Index, var: Var, count: int) -> Size:
    """How far the index moves for `count` steps of `var`; 0 if that depends on data, or is backwards."""
    if index.values:
        return 0
    start, end = (index.replace(lambda each: Index((), n * (each is var))) for n in (0, count))  # noqa: B023
    step = (end - start).offset
    return step if sizes.known_nonnegative(step) else 0
