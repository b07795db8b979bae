"""Chooses what a nest prefetches, and which of its stores pass the caches by."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from compilebackend.cpu_kernels.llvm.host import Host
from compilebackend.cpu_kernels.llvm.memory import LINE_BYTES
from compilebackend.cpu_kernels.plan.scratch import computed_in, roots_of
from compilebackend.passes.ir import values
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import Index, Var
from compilebackend.passes.ir.nests import Nest, Pass, Store
from compilebackend.passes.ir.sizes import hint
from compilebackend.passes.schedule.traffic import bytes_moved, touched

FAR_BYTES = 512 << 10  # a smaller operand is likely to be in a core's own cache
MAX_ROW_BYTES = 128 << 10  # a longer row that is fetched ahead would push out the current one
MAX_PREFETCHED = 6  # operands; more would only queue up
NARROW_BYTES = 64 << 10  # a smaller operand of bytes is not worth the instructions
AHEAD_BYTES, AHEAD_ROWS = 4 << 10, 4  # covers the latency of memory, and the rows that run together
STREAMING_SHARE = 1 / 2  # of the last cache, which other cores fill too: moving more evicts the results


class Prefetch(NamedTuple):
    buffer: Buffer
    at: Index


def prefetches(nest: Nest, work: Sequence[Pass], axis: Var | None, width: int) -> list[list[Prefetch]]:
    """For each pass, what the next outer point will load. The processor follows plain streams by itself.

    Only the first pass waits for memory, so the busiest of the others does the fetching.
    """
    chosen: list[list[Prefetch]] = [[] for _ in work]
    if axis is None or not work or not nest.outer:
        return chosen
    loops = nest.outer + nest.inner
    if axis.inner and len(work) == 1:
        return [_narrow_streams(nest, axis)]
    streams = {
        (load.buffer, load.index.terms): load
        for load in nest.loads
        if load.index.is_affine
        and load.index.factor(axis) == 1
        and touched(load.buffer, loops, load.index.free) >= FAR_BYTES
        and touched(load.buffer, nest.inner, load.index.free) * (1 if axis.inner else width) <= MAX_ROW_BYTES
    }
    busy = lambda number: values.cost(computed_in(roots_of(work[number])))
    busiest = max(range(1, len(work)), key=busy, default=0)
    for load in list(streams.values())[:MAX_PREFETCHED]:
        if (ahead := load.index.factor(nest.outer[-1]) if axis.inner else width) != 0:
            chosen[busiest].append(Prefetch(load.buffer, load.index + ahead))
    return chosen


def _narrow_streams(nest: Nest, axis: Var) -> list[Prefetch]:
    """Short rows of bytes, as quantised weights are, take too many instructions for the core to see ahead."""
    found = {}
    for load in nest.loads:
        index, row = load.index, max(hint(load.index.factor(var)) for var in nest.outer)
        plain = load.buffer.dtype.itemsize == 1 and index.is_affine and index.factor(axis) == 1
        large = touched(load.buffer, nest.outer + nest.inner, index.free) >= NARROW_BYTES
        if plain and large and LINE_BYTES <= row <= AHEAD_BYTES:
            found[load.buffer, index.terms] = Prefetch(
                load.buffer, index + max(AHEAD_BYTES, AHEAD_ROWS * row)
            )
    return list(found.values())[:MAX_PREFETCHED]


def streaming_points(nest: Nest, host: Host) -> int | None:
    """From how many points on its results are better written straight to memory. None for never."""
    points = nest.outer_size * nest.inner_size
    if host.is_arm or not hint(points):  # AArch64 cores notice such writes themselves
        return None
    least = int(STREAMING_SHARE * host.cache_bytes * hint(points) / max(bytes_moved(nest), 1)) + 1
    return None if isinstance(points, int) and points < least else least


def can_stream(nest: Nest, store: Store) -> bool:
    """Only whole lines that the nest has not read gain by it."""
    return nest.writes_once(store) and store.inner == bool(nest.inner) and not nest.overwrites(store)
