"""The scheduler's costs and limits for a GPU."""

from __future__ import annotations

import functools

import torch

from compilebackend.passes.ir.nests import Nest
from compilebackend.passes.target import Target
from compilebackend.triton_kernels.plan.blocks import MAX_THREADS, power_of_two
from compilebackend.triton_kernels.plan.gpu import Gpu, gpu_of
from compilebackend.triton_kernels.plan.reductions import (
    COLUMN_WAVES,
    column_block,
    grouped_per_thread,
    grouped_width,
    needs_whole_rows,
)
from compilebackend.triton_kernels.plan.shapes import Shape

INSTRUCTIONS_PER_BYTE = 6  # an H100 issues about 9 for each byte it moves; indexing takes the rest
MAX_VALUES = 600  # per nest: Triton's compile time grows faster than linearly beyond this
MAX_POINTERS = 160  # well within the 4 KB of a launch's parameters
MAX_NESTS = 32
LAUNCH_INSTRUCTIONS = 1 << 24  # a microsecond of a whole GPU, and half of what a kernel costs in a graph
LIBRARY_OPERAND_BYTES = 1 << 20  # a larger operand stays with the library
INLINE_MATMUL_ROWS = 8  # from 16 rows on, tensor cores win
INLINE_MATMUL_PRODUCTS = 1 << 21  # about a microsecond without tensor cores
LARGE_ELEMENTS = 1 << 20  # a kernel of this size has to fill the GPU
SERIAL_ELEMENTS = 1 << 15  # one program streams this many in about the time of another launch
SPLIT_WAVES = 4  # programs per multiprocessor after a split: enough loads in flight to cover latency
WIDE_BYTES = 4 << 20  # writing a smaller product and reading it again takes no longer than the launches
LOOP_BYTES, BLOCK_BYTES = 512 << 20, 128 << 20  # a block this large keeps the GPU busy for many launches
MIN_CHUNK = 128  # elements: a chunk's result costs 8 bytes to write and read, which is then a few percent
MAX_SORTED = 1024  # elements: a row is sorted in registers, by code that grows faster than the row
GROUP_ROWS = 16  # the least for a group of partial sums, which cost 8 bytes a column


def target_for(device: torch.device | str) -> Target:
    """For a device, or for an architecture such as "sm_90"."""
    return _target(gpu_of(device))


@functools.cache
def _target(gpu: Gpu) -> Target:
    return Target(
        instructions_per_byte=INSTRUCTIONS_PER_BYTE,
        max_values=MAX_VALUES,
        max_pointers=MAX_POINTERS,
        max_nests=MAX_NESTS,
        inlines_matmul=_inlines_matmul,
        split_length=functools.partial(_split_length, gpu),
        partial_groups=functools.partial(_partial_groups, gpu),
        wide_bytes=WIDE_BYTES,
        block_bytes=BLOCK_BYTES,
        max_sorted=MAX_SORTED,
        loop_bytes=LOOP_BYTES,
        launch_instructions=LAUNCH_INSTRUCTIONS,
    )


def _inlines_matmul(batch: int, rows: int, columns: int, depth: int, itemsize: int) -> bool:
    return (
        min(rows, columns) <= INLINE_MATMUL_ROWS
        and batch * max(rows, columns) * depth * itemsize <= LIBRARY_OPERAND_BYTES
        and batch * rows * columns * depth <= INLINE_MATMUL_PRODUCTS
    )


def _split_length(gpu: Gpu, nest: Nest) -> int | None:
    if nest.parts or nest.has("scan") or not nest.has("reduce"):
        return None
    shape = Shape(nest, gpu)
    block = column_block(shape) if shape.by_columns else 1
    programs = max(-(-shape.rows // block), 1)
    # Unsplit columns are read in narrower blocks, by more programs.
    if programs >= gpu.multiprocessors * (1 if shape.by_columns else 2 / 3):
        return None
    serial = shape.width * max(block // 4, 1)
    if serial <= SERIAL_ELEMENTS and shape.rows * shape.width < LARGE_ELEMENTS:
        return None
    # With few columns, few programs join the chunks, so there must not be many.
    waves = min(2 * COLUMN_WAVES, SPLIT_WAVES * programs) if shape.by_columns else SPLIT_WAVES
    length = power_of_two(shape.width * programs / (waves * gpu.multiprocessors))
    length = max(length, 4096 // block, MIN_CHUNK)
    return length if length < shape.width else None


def _partial_groups(gpu: Gpu, nest: Nest) -> int | None:
    shape = Shape(nest, gpu)
    width = grouped_width(shape)
    if shape.by_columns or not shape.width:
        return None
    fits = isinstance(nest.inner_size, int) and width <= MAX_THREADS * grouped_per_thread(nest)
    if needs_whole_rows(nest) and not fits:
        return None
    across = -(-shape.width // width)
    waves = 2 if needs_whole_rows(nest) else SPLIT_WAVES
    groups = min(-(-waves * gpu.multiprocessors // across), -(-shape.rows // max(GROUP_ROWS, 4096 // width)))
    if not isinstance(nest.outer_size, int):
        groups = max(groups, -(-gpu.multiprocessors // across))
    starved = groups * across < gpu.multiprocessors // 2
    return None if starved and shape.rows * shape.width >= LARGE_ELEMENTS else max(groups, 1)
