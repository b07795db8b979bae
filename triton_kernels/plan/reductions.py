"""Chooses the blocks of a nest with inner axes."""

from __future__ import annotations

from compilebackend.passes.ir.index import INNER, ZERO, Var, linear
from compilebackend.passes.ir.nests import Nest, passes, with_primitive_reductions
from compilebackend.passes.ir.reducers import PRIMITIVES
from compilebackend.passes.ir.sizes import hint
from compilebackend.passes.ir.values import Expr
from compilebackend.triton_kernels.plan.access import accesses, held_registers, registers
from compilebackend.triton_kernels.plan.blocks import (
    MAX_THREADS,
    BlockedAxis,
    NestPlan,
    Rotation,
    Traversal,
    power_of_two,
)
from compilebackend.triton_kernels.plan.shapes import Shape, clamp, flattened, power_of_two_within

LINE_BYTES = 128  # a cache line: what a tile should span along each contiguous axis
SECTOR_BYTES = 32  # the least that memory delivers
HELD_REGISTERS = 64  # per thread, for a row's data; the other half of 128 is for addresses and temporaries
SINGLE_PASS_WIDTH = 4096  # elements: a wider row that is read only once gains nothing from staying whole
UNKNOWN_ROW = 1024  # elements: the least block for rows that outgrew their hint
VECTOR_ROWS = 4  # of a matrix, which share one reading and one preparation of the vector that it meets
FEW = 8  # at most so many vectors meet a matrix in one program, which then reads it once for all
MATRIX_BYTES = 1 << 20  # reading a smaller one several times from the L2 cache costs less than a launch
COLUMN_WAVES = 8  # programs per multiprocessor: with fewer, the last wave is a large share of the time
GROUPED_THREADS = 256  # two such programs share a multiprocessor, so that one loads while the other reduces
SORTED_ELEMENTS, SORTED_PER_THREAD = 512, 4  # of a program: an exchange within a thread needs no shuffle
MAX_STAGES = 4
STAGED_BYTES = 48 << 10  # of shared memory for each program: two fit on any GPU that copies asynchronously


def reduces(nest: Nest) -> bool:
    return nest.has("reduce") or nest.has("scan")


def plan_reduction(shape: Shape) -> NestPlan:
    flat = flattened(shape.nest, [shape.outer], [shape.inner])
    if flat.parts:
        return _grouped(shape, flat)
    if not shape.by_columns and (few := _few_vectors(shape)):
        return _matrix_by_few_vectors(shape, few)
    if any(value.sorts for value in flat.values):
        blocks = _sorted_rows(shape, flat)
    elif shape.by_columns:
        blocks = _columns(shape, flat)
    else:
        blocks = _matrix_by_vector(shape, flat) or _rows(shape, flat)
    form, rows, inner, threads = blocks
    nest = flattened(shape.nest, shape.outer_groups(rows), [shape.inner])
    axes = (*(BlockedAxis(var, 1) for var in nest.outer[:-1]), BlockedAxis(nest.outer[-1], rows), inner)
    if form is Traversal.PERSISTENT:
        return NestPlan(with_primitive_reductions(nest), form, axes, threads)
    if not shape.by_columns:
        return NestPlan(nest, form, axes, threads, merges_blocks=True, rotation=_rotation(shape, nest, axes))
    # Accumulators fill the registers, which leaves room for few loads.
    return NestPlan(
        nest, form, axes, threads, stages=_stages(shape, flat, rows * inner.block, hint(inner.blocks))
    )


def _rotation(shape: Shape, nest: Nest, axes: tuple[BlockedAxis, ...]) -> Rotation | None:
    """For a program with one row, if all that streams along it is equally far from being aligned."""
    row, vector = axes[-1], shape.vector
    has_room = isinstance(row.var.extent, int) and row.var.extent % row.block >= vector - 1
    if not (row.peeled and has_room) or axes[-2].block > 1 or row.block < vector or nest.has("scan"):
        return None
    indices = [*(load.index for load in nest.loads), *(store.index for store in nest.stores)]
    streams = frozenset(index for index in indices if index.free & INNER)
    known = all(isinstance(size, int) for index in streams for size in index.sizes())
    if not known or not all(index.is_affine and index.factor(row.var) == 1 for index in streams):
        return None
    starts = (index - row.var.index for index in streams)
    heads = {
        linear([(v, -hint(n) % vector) for v, n in at.terms], -hint(at.offset) % vector) for at in starts
    }
    return Rotation(heads.pop() % vector, vector, streams) if len(heads) == 1 and ZERO not in heads else None


def _stages(shape: Shape, flat: Nest, area: int, turns: int) -> int:
    """For a loop that takes `area` elements in each turn."""
    staged = area * sum(load.buffer.dtype.itemsize for load in _streams(flat) if load.free & ~INNER)
    return 1 if shape.gpu.is_amd else clamp(1 + STAGED_BYTES // max(staged, 1), 1, min(MAX_STAGES, turns))


Blocks = tuple[
    Traversal, int, BlockedAxis, int
]  # the form, the rows of a program, the inner axis, and the threads


def _held(shape: Shape, flat: Nest) -> int | None:
    """Registers per element under a persistent plan, unless the choice rules that out."""
    symbolic = not isinstance(flat.inner_size, int)
    if shape.choice.looped or shape.width == 0 or (symbolic and shape.choice.any_size):
        return None
    return held_registers(with_primitive_reductions(flat))


def _row_block(shape: Shape, wanted: int) -> int:
    """Fewer rows to a program where that leaves multiprocessors idle."""
    if not isinstance(shape.nest.outer_size, int):
        return max(wanted, 1)
    few = shape.rows * shape.width <= 1 << 14  # one launch's latency is all that it costs
    most = power_of_two(shape.rows) if few else power_of_two_within(shape.rows // shape.gpu.multiprocessors)
    return clamp(wanted, 1, most)


def _sorted_rows(shape: Shape, flat: Nest) -> Blocks:
    """A sort cannot stream."""
    width = power_of_two(shape.width)
    rows = shape.axis(flat.outer[0], _row_block(shape, SORTED_ELEMENTS // width)).block
    threads = shape.threads(rows * width // SORTED_PER_THREAD)
    return Traversal.PERSISTENT, rows, BlockedAxis(flat.inner[0], width), threads


def _streams(flat: Nest) -> list[Expr]:
    return [load for load in flat.loads if load.free & INNER]


def _matrix_by_vector(shape: Shape, flat: Nest) -> Blocks | None:
    """Threads lie along the depth only, so each prepares its part of the vector once for several rows."""
    (inner,) = flat.inner
    stored = any(store.inner and store.index.free & ~INNER for store in flat.stores)
    vectors = [load for load in _streams(flat) if not load.free & ~INNER]
    matrices = len(_streams(flat)) - len(vectors)
    threads = shape.threads(min(256, power_of_two(shape.width) // shape.vector))
    rows = _row_block(shape, shape.scaled(power_of_two_within(VECTOR_ROWS // max(matrices, 1))))
    block = threads * shape.vector
    if stored or shape.mixed or not (vectors and matrices) or rows == 1 or block > power_of_two(shape.width):
        return None
    rows = shape.axis(flat.outer[0], rows).block
    if block >= shape.width and _held(shape, flat):
        return Traversal.PERSISTENT, rows, BlockedAxis(inner, block), threads
    return Traversal.LOOPED, rows, shape.axis(inner, block, contiguous=True), threads


def _rows(shape: Shape, flat: Nest) -> Blocks:
    """Reductions whose rows are contiguous."""
    (outer,), (inner,) = flat.outer, flat.inner
    width, least_rows = power_of_two(shape.width), SECTOR_BYTES // shape.itemsize if shape.mixed else 1
    busy = shape.rows * width >= shape.gpu.multiprocessors * 8192
    per_thread = shape.scaled(max(shape.vector, 16 if busy else 4))
    if held := _held(shape, flat):
        most = power_of_two_within(HELD_REGISTERS // held)
        each = clamp(most // 2, min(shape.vector, per_thread), per_thread)
        rows = shape.axis(outer, max(_row_block(shape, max(1024, 64 * each) // width), least_rows)).block
        threads = shape.threads(rows * width // each)
        if shape.choice.warps:
            rows = shape.axis(outer, max(_row_block(shape, threads * each // width), least_rows)).block
        # A mask that splits a vector makes every access narrow, and only a loop can be peeled.
        ragged = shape.width % shape.vector != 0 and shape.axis(inner, 2048, contiguous=True).peeled
        worthwhile = width <= SINGLE_PASS_WIDTH or (len(passes(flat)) > 1 and not ragged)
        if worthwhile and rows * width <= threads * most:
            return Traversal.PERSISTENT, rows, BlockedAxis(inner, width), threads
    if shape.choice.any_size and not isinstance(inner.extent, int):
        width = max(width, UNKNOWN_ROW)
    # Each turn of a loop that merges blocks waits for all its warps, so it should have much in flight.
    merges = any(value.op == "reduce" and value.attr[0] not in PRIMITIVES for value in flat.values)
    per_thread = _streamed_per_thread(shape, flat, max(shape.vector * (4 if merges else 1), 16), merges=True)
    crowded = shape.rows >= 4 * shape.gpu.multiprocessors * least_rows
    threads = shape.threads(min(256 if crowded else MAX_THREADS, width * least_rows // per_thread))
    block = clamp(threads * per_thread // least_rows, 1, width)
    while block > threads * shape.vector and -shape.width % block * 4 > shape.width:
        block //= 2  # or the last turn would be mostly idle
    rows = max(_row_block(shape, threads * per_thread // block) if block == width else 1, least_rows)
    return Traversal.LOOPED, shape.axis(outer, rows).block, shape.axis(inner, block, contiguous=True), threads


def _state_registers(flat: Nest, merges: bool) -> int:
    """Per lane, in the pass that has most."""

    def of(reductions: tuple[Expr, ...]) -> int:
        states = {value.args: merges and value.attr[0] not in PRIMITIVES for value in reductions}
        return sum(1 if merged else sum(map(registers, args)) for args, merged in states.items())

    return max((of(each.reductions) for each in passes(flat)), default=0)


def _streamed_per_thread(shape: Shape, flat: Nest, preferred: int, merges: bool) -> int:
    """Elements per thread and turn of a loop, such that the accumulators and the loads fit."""
    each = _state_registers(flat, merges) + sum(map(registers, _streams(flat)))
    return shape.scaled(clamp(power_of_two_within(HELD_REGISTERS // max(each, 1)), 2, preferred))


def _few_vectors(shape: Shape) -> Var | None:
    """A short outer axis along which the large operand stays the same: the rows of a decode step's matmul."""
    largest = max(accesses(shape.nest), key=lambda access: access.bytes)
    if largest.bytes < MATRIX_BYTES or shape.nest.has("scan") or not largest.position.free & INNER:
        return None
    short = [var for var in shape.outer if isinstance(var.extent, int) and var.extent <= FEW]
    lacking = [var for var in short if not var.free & largest.position.free]
    return lacking[0] if lacking and len(shape.outer) > 1 else None


def _matrix_by_few_vectors(shape: Shape, few: Var) -> NestPlan:
    """Threads lie along the depth only, so both operands have one layout and meet in registers."""
    nest = flattened(shape.nest, [[var for var in shape.outer if var is not few], [few]], [shape.inner])
    threads = shape.threads(min(128, power_of_two_within(shape.width // shape.vector)))
    vectors = shape.axis(nest.outer[1], FEW)
    each = vectors.block * shape.vector * max(_state_registers(nest, merges=True), 1)
    rows = shape.axis(nest.outer[0], shape.scaled(power_of_two_within(HELD_REGISTERS // each)))
    depth = shape.axis(nest.inner[0], threads * shape.vector, contiguous=True)
    return NestPlan(nest, Traversal.LOOPED, (rows, vectors, depth), threads, merges_blocks=True)


def column_block(shape: Shape) -> int:
    """Adjacent columns that one program should take, where there is enough work for all."""
    return min(LINE_BYTES // shape.itemsize, power_of_two(shape.rows))


def _columns(shape: Shape, flat: Nest) -> Blocks:
    """Reductions in which neighbouring rows, not a row's elements, are adjacent in memory."""
    (outer,), (inner,) = flat.outer, flat.inner
    height = power_of_two(shape.width)
    if shape.choice.any_size and not isinstance(inner.extent, int):
        height = max(height, UNKNOWN_ROW)
    preferred = 16 if len(_streams(flat)) == 1 else shape.vector
    per_thread = max(_streamed_per_thread(shape, flat, preferred, merges=False), shape.vector)
    # Wide blocks keep a column within one thread, so that no lanes have to be joined. But first every
    # multiprocessor needs a program, then a block needs whole cache lines, and then there must be waves.
    share = power_of_two_within(shape.rows // shape.gpu.multiprocessors)
    columns = clamp(share // COLUMN_WAVES, min(share, column_block(shape)), 128 * shape.vector)
    columns = shape.axis(outer, max(columns, SECTOR_BYTES // shape.itemsize)).block
    lonely = shape.rows < 2 * columns * shape.gpu.multiprocessors
    threads = shape.threads(min(MAX_THREADS if lonely else 256, columns * height // per_thread))
    if shape.choice.warps:  # each of those threads should still have a whole vector
        columns = shape.axis(outer, max(columns, threads * shape.vector // height)).block
    columns = min(columns, threads * per_thread)
    if held := _held(shape, flat):
        # A loop needs fewer registers, and overlaps its loads with other programs' arithmetic.
        again = len(passes(with_primitive_reductions(flat))) > 1
        if columns * height <= threads * max(per_thread, again * HELD_REGISTERS // 2 // held):
            return Traversal.PERSISTENT, columns, BlockedAxis(inner, height), threads
    return Traversal.LOOPED, columns, shape.axis(inner, min(threads * per_thread // columns, height)), threads


def needs_whole_rows(nest: Nest) -> bool:
    return reduces(nest) or not all(store.inner for store in nest.stores)


def grouped_width(shape: Shape) -> int:
    """The block along the inner axes of a nest that also sums along its outer ones."""
    return power_of_two(shape.width) if needs_whole_rows(shape.nest) else min(power_of_two(shape.width), 256)


def grouped_per_thread(nest: Nest) -> int:
    """The most elements that a thread of such a nest can hold."""
    sums = sum(registers(store.value) for store in nest.stores if store.mode == "partial")
    held = held_registers(with_primitive_reductions(nest)) + max(sums, 1)
    return power_of_two_within(HELD_REGISTERS // held)


def _grouped(shape: Shape, flat: Nest) -> NestPlan:
    (outer,), (inner,) = flat.outer, flat.inner
    width = grouped_width(shape)
    per_thread = shape.scaled(clamp(grouped_per_thread(shape.nest), min(shape.vector, 8), 16))
    share = -(-shape.rows // flat.parts)
    most = power_of_two(share) if isinstance(outer.extent, int) else 4096
    rows = clamp(GROUPED_THREADS * per_thread // width, 1, most)
    threads = shape.threads(rows * width // per_thread)
    rows = clamp(threads * per_thread // width, 1, rows)
    return NestPlan(
        with_primitive_reductions(flat),
        Traversal.PERSISTENT if needs_whole_rows(flat) else Traversal.POINTWISE,
        (BlockedAxis(outer, rows), BlockedAxis(inner, width)),
        threads,
        # There are few programs, and each waits at every reduction, so the next rows have to be on their way.
        stages=_stages(shape, flat, rows * width, -(-share // rows)),
    )
