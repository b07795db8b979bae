"""Recasts the expression of an operand as a kernel that writes any slab of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from compilebackend.cpu_kernels.products.epilogue import BOUNDS
from compilebackend.cpu_kernels.products.problem import MAX_DEPTH, Source
from compilebackend.cpu_kernels.products.tiles import A_PITCH
from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import Index, Mod, Var, axes, flatten, unflatten
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.nests import Nest, Origin, Store
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.ir.sizes import Size, Symbol
from compilebackend.passes.ir.values import Expr, postorder
from compilebackend.passes.schedule.axes import without_divisions
from compilebackend.passes.schedule.traffic import touched

MAX_ROW_GRAIN = 64
MIN_RUN = 16  # elements: the widest vector

# The routine sets these for each slab: its rectangle in grains, its batch, and its address.
BATCH, SLAB = Symbol("batch", 0, 0), Symbol("slab", 0, 0)
PLACES = (*BOUNDS, BATCH, SLAB)


class Slabs(NamedTuple):
    kernel: Kernel
    largest: Buffer  # of those that it reads
    source: Source  # how it reads that one
    batch_steps: Sequence[Size]  # likewise, in bytes
    # The channel at each place in a slab's row. Those that share a byte lie apart, to save shuffles.
    order: Callable[[Index], Index] | None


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

    codes = codes_per_byte(value, channel)
    codes = codes if across % (codes * MIN_RUN) == 0 and per_word == 1 else 1
    first_row, height, first_channel, width = (sizes.symbol(*bound) for bound in BOUNDS)
    grains, inside, along, within = fine = axes([height, down, width, run := across // codes])
    line, start = grains.index * down + inside.index, along.index * across
    coords = (*unflatten(Index((), sizes.symbol(*BATCH)), shape[:-2]), line + first_row * down)

    # Divisions fold on a variable, and not on an offset that is partly symbolic.
    any_grain = Var(len(fine), sizes.floor_div(channel.extent, across), False)
    shifted = Rewriter({any_grain: along.index + first_channel})

    def store(code: int) -> Store:
        depth = any_grain.index * across + within.index * codes + code
        element = Rewriter(dict(zip(loops, (*coords, depth))))(value)
        return Store(slab, line * pitch + start + code * run + within.index, shifted(element))

    nest = Nest(tuple(var for var in fine if var.extent != 1), (), tuple(map(store, range(codes))), origins)
    order = lambda at: at // across * across + at % run * codes + at % across // run

    largest = max(whole.loads, key=lambda load: touched(load.buffer, loops, load.index.free))
    index, size = largest.index, largest.buffer.dtype.itemsize
    steps = [_step(index, var, by) * size for var, by in zip(loops, [*[1] * len(batch), down, across])]
    source = Source(down, across // per_word, index.offset * size, *steps[-2:])
    return Slabs(Kernel((nest,)), largest.buffer, source, steps[:-2], order if codes > 1 else None)


def codes_per_byte(value: Expr, depth: Var) -> int:
    """How many neighbours along the depth it unpacks from one place."""
    forms = (form for part in postorder([value]) for index in part.indices for form in index.forms())
    found = {
        atom.by
        for form in forms
        for atom, _ in form.terms
        if isinstance(atom, Mod) and atom.of is depth.index
    }
    return next((n for n in (2, 4) if n in found and sizes.exact_div(depth.extent, n) is not None), 1)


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
