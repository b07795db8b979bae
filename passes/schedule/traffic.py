"""Estimates of the points that a loop visits and the bytes that it moves, from size hints."""

from __future__ import annotations

import math
from collections.abc import Iterable

from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import Var
from compilebackend.passes.ir.nests import Nest
from compilebackend.passes.ir.sizes import hint


def points(loops: Iterable[Var], free: int = -1) -> int:
    """Over the loops that are in the set `free`."""
    return math.prod(hint(var.extent) for var in loops if var.free & free)


def touched(buffer: Buffer, loops: Iterable[Var], free: int) -> int:
    """Bytes, for one access that depends on the variables in `free`."""
    return min(points(loops, free) * buffer.dtype.itemsize, buffer.bytes_hint)


def bytes_by_buffer(nest: Nest) -> dict[Buffer, int]:
    """Memory that several accesses share counts once."""
    loops, found = nest.outer + nest.inner, dict.fromkeys(nest.reads + nest.writes, 0)
    for buffer, index in [(each.buffer, each.index) for each in (*nest.loads, *nest.stores)]:  # type: ignore[attr-defined]
        found[buffer] = min(found[buffer] + touched(buffer, loops, index.free), buffer.bytes_hint)
    for store in nest.stores:
        if store.mode == "partial":
            found[store.buffer] = store.buffer.bytes_hint
    return found


def bytes_moved(nest: Nest) -> int:
    return sum(bytes_by_buffer(nest).values())


def by_columns(nest: Nest) -> bool:
    """Whether more of the bytes that it loads are contiguous along an outer axis than along an inner one."""
    loops, balance = nest.outer + nest.inner, 0
    for load in nest.loads:
        if contiguous := next((var for var in loops if load.index.factor(var) == 1), None):
            balance += touched(load.buffer, loops, load.index.free) * (-1 if contiguous.inner else 1)
    return balance > 0
