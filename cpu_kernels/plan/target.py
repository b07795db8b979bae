"""The scheduler's costs and limits for a CPU."""

from __future__ import annotations

import functools

from compilebackend.cpu_kernels.plan.costs import vector_axis
from compilebackend.passes.ir.nests import Nest
from compilebackend.passes.ir.sizes import hint
from compilebackend.passes.schedule.traffic import touched
from compilebackend.passes.target import Target

INSTRUCTIONS_PER_BYTE = 2.0  # a core runs about 60 lanes of arithmetic while its outer caches give 30 bytes
MAX_VALUES = 400  # per nest: beyond this, registers spill and LLVM slows down
MAX_POINTERS = 48
TYPICAL_LANES = 16
INLINE_MATMUL_PRODUCTS = 1 << 19  # about 10 us, a few times what a library call costs before it starts
SERIAL_ELEMENTS = 1 << 16  # threads gain too little on fewer to repay a second kernel
FEW_ROWS = 64  # fewer may not keep the threads busy; their real number must not decide the order of a sum
ROW_CHUNK = 1 << 14  # elements: stays in the second cache between the passes over it
COLUMN_CHUNK = 128  # rows: a strip of them, one vector wide, stays in the first cache
SHARED_BYTES = 192  # rows that lie closer than this waste much of each cache line that they load
INTERLEAVED_CHUNK = 512  # elements: the lines of such a row stay in cache for the next one
GROUP_ROWS = 32  # the least for a group of partial sums, which is written and read once more
WIDE_BYTES = 8 << 20  # a smaller product stays in the last cache
BLOCK_BYTES = 256 << 10  # a few tensors of this size stay in one core's own cache
MAX_SORTED = 4096  # elements: their keys fit the first cache
MAX_GROUPS = 64
MAX_GROUPED_WIDTH = 1 << 15  # elements: a row of partial sums has to stay in cache


@functools.cache
def target_for() -> Target:
    return Target(
        instructions_per_byte=INSTRUCTIONS_PER_BYTE,
        max_values=MAX_VALUES,
        max_pointers=MAX_POINTERS,
        max_nests=1,
        inlines_matmul=_inlines_matmul,
        split_length=_split_length,
        partial_groups=_partial_groups,
        wide_bytes=WIDE_BYTES,
        block_bytes=BLOCK_BYTES,
        max_sorted=MAX_SORTED,
    )


def _inlines_matmul(batch: int, rows: int, columns: int, depth: int, itemsize: int) -> bool:
    return batch * rows * columns * depth <= INLINE_MATMUL_PRODUCTS


def _vectors_cross_rows(nest: Nest) -> bool:
    axis = vector_axis(nest, TYPICAL_LANES)
    return axis is not None and not axis.inner


def _shares_lines(nest: Nest) -> bool:
    """Whether its rows interleave in memory, as the groups of channels-last pixels do."""
    loops = nest.outer + nest.inner
    load = max(nest.loads, key=lambda load: touched(load.buffer, loops, load.index.free), default=None)
    if load is None:
        return False
    steps = lambda group: [abs(hint(load.index.factor(var))) * load.buffer.dtype.itemsize for var in group]
    return any(0 < step < min(SHARED_BYTES, max(steps(nest.inner))) for step in steps(nest.outer))


def _split_length(nest: Nest) -> int | None:
    rows, width = hint(nest.outer_size), hint(nest.inner_size)
    if nest.parts or nest.has("scan") or not nest.has("reduce") or rows * width <= SERIAL_ELEMENTS:
        return None
    if _vectors_cross_rows(nest):
        length = max(COLUMN_CHUNK, 1 << (ROW_CHUNK // rows).bit_length() >> 1)
        return length if width > 4 * length else None
    if width > 4 * INTERLEAVED_CHUNK and _shares_lines(nest):
        return INTERLEAVED_CHUNK
    return ROW_CHUNK if rows < FEW_ROWS and width > 2 * ROW_CHUNK else None


def _partial_groups(nest: Nest) -> int | None:
    rows, width = hint(nest.outer_size), hint(nest.inner_size)
    if not nest.inner or width > MAX_GROUPED_WIDTH or _vectors_cross_rows(nest):
        return None
    groups = min(max(rows // GROUP_ROWS, 1), MAX_GROUPS)
    return 1 << groups.bit_length() >> 1
