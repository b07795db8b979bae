"""What a product computes, and how that is cut into blocks that fit the caches and shared among threads.

Every product is `c[row, column] = sum(a[row, tap, channel] * b[tap, channel, column])`, once for each batch.
A matmul has one tap. A convolution has one for each position in its kernel.
"""

from __future__ import annotations

import enum
import math
from typing import Any, NamedTuple

from compilebackend.cpu_kernels.llvm.host import Host
from compilebackend.cpu_kernels.llvm.memory import LINE_BYTES

BATCH_DIMS = 3
MAX_DEPTH = 512  # taps times channels in a block
DEPTH_PER_LANE = 48  # and the usual number, up to that: a strip of `a` then stays in the first cache
MIN_CHANNELS = 8  # with fewer, a tap is too short a piece to copy
MAX_TAPS = MAX_DEPTH // MIN_CHANNELS
MIN_COLUMNS = 8  # with fewer, most of a tile is padding
TILE_ROWS = 6  # of `a`, read at any pitch: more would exceed the registers, and a cache's ways
SLAB_ROWS = 48  # of `a`, packed together: whole cache lines and whole strips, whichever way `a` is stored
BLOCK_BYTES_PER_LANE = 32 << 10  # half the second cache, which grows with the vectors, holds a block of `b`
# A short `a` that is read in place can be passed over often. Blocks are then this small, so that the next one
# fits beside the current.
SMALL_BLOCK_BYTES_PER_LANE, SHORT_ROWS = 12 << 10, 512
NEAR_BYTES = 512  # an operand whose steps along the depth are this short needs no packing
PRODUCTS_PER_THREAD = 1 << 18  # about 5 us: less does not repay waking one
# Packing an element takes as long as this many vectors of products.
PACKING_COST = 0.8
# Threads even out their speeds a unit at a time, so tall products are cut further, into no fewer rows than
# repay packing `b` again.
UNITS_PER_THREAD, PART_ROWS = 16, 256
STREAMED_ROWS = 512


class RegisterTile(NamedTuple):
    """The part of `c` that stays in registers: `TILE_ROWS` high, and three quarters of them in all."""

    vectors: int
    lanes: int

    @staticmethod
    def of(host: Host) -> RegisterTile:
        return RegisterTile(host.registers // 8, host.vector_bytes // 4)

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def unrolled(self) -> int:
        """Steps along the depth between two prefetches."""
        return 8 // self.vectors


class Form(enum.IntEnum):
    """How the operands are stored."""

    STRIDED = 0
    PACKED_B = 1  # in panels already: see `Problem.on_panels`
    WINDOWS_A = 2  # `a` is a channels-last image: a row is a pixel, and its taps are the pixels around
    WINDOWS_B = 4  # `b` is one: a channel is a pixel, and the columns are its taps, each in whole vectors
    COMPUTED_A = 8  # a kernel computes each slab of `a`, from its `Source`


class Source(NamedTuple):
    """The memory behind an `a` that outweighs `b`, and so is the one to prefetch. Its steps are in bytes.

    Rows, or channels, that are stored or scaled together are a grain, which no slab divides.
    """

    row_grain: Any = 1
    channel_grain: Any = 1
    offset: Any = 0
    row_step: Any = 0  # from one grain to the next
    channel_step: Any = 0


class Window(NamedTuple):
    """Pixel (n, y, x) of a `height` by `width` grid has tap (i, j) at row `y * step + i * dilation - padding`
    of image n, and likewise across. Outside the image are zeros."""

    height: Any = 1
    width: Any = 1
    image_height: Any = 1
    image_width: Any = 1
    image_channels: Any = 1
    image_stride: Any = 0
    y_stride: Any = 0
    x_stride: Any = 0
    y_step: Any = 1
    x_step: Any = 1
    y_dilation: Any = 1
    x_dilation: Any = 1
    y_padding: Any = 0
    x_padding: Any = 0
    taps_across: Any = 1


class Batch(NamedTuple):
    """One batch dimension, with each matrix's stride along it."""

    extent: Any = 1
    a: Any = 0
    b: Any = 0
    c: Any = 0


class Problem(NamedTuple):
    """Sizes, and strides in elements. They are symbolic while compiling, and registers in the routine."""

    rows: Any
    columns: Any
    channels: Any
    a_row: Any
    a_channel: Any
    b_channel: Any
    b_column: Any
    c_row: Any
    batches: tuple[Batch, ...] = (Batch(),) * BATCH_DIMS
    form: Any = 0
    taps: Any = 1
    b_tap_down: Any = 0
    b_tap_across: Any = 0
    window: Window = Window()
    source: Source = Source()

    def on_panels(self, tile: RegisterTile) -> Problem:
        """With `b` as (panel, block, tap, channel of the block, column of the panel)."""
        steps = {"b_channel": self.taps * tile.columns, "b_column": self.taps * self.channels}
        return self._replace(form=self.form | Form.PACKED_B, **steps)


class Blocking(NamedTuple):
    """A unit of work is one batch, one of `row_parts` and one of `column_parts`, through the whole depth."""

    shares: Any
    units: Any
    row_parts: Any
    column_parts: Any
    a_in_place: Any  # it needs no packing
    b_in_place: Any
    slab_rows: Any
    block_channels: Any
    block_bytes: Any  # of packed `b`
    # The next block, or the next slab's source, is prefetched: lines of this length and pitch, at this rate.
    ahead_length: Any
    ahead_pitch: Any
    ahead_step: Any


class Callee(NamedTuple):
    """A kernel that the routine runs on rectangles. Its arguments are among those after the routine's own."""

    address: Any = 0
    first_argument: Any = 0
    places: tuple[Any, ...] = (0,) * 6  # of the arguments that are set for each rectangle


class Table(NamedTuple):
    """What the routine reads, as 8-byte words."""

    problem: Problem
    blocking: Blocking
    prologue: Callee
    epilogue: Callee
    arguments: Any  # of both


def words(tree: Any) -> list[Any]:
    return [word for item in tree for word in words(item)] if isinstance(tree, tuple) else [tree]


def mapped(tree: Any, convert: Any) -> Any:
    if not isinstance(tree, tuple):
        return convert(tree)
    items = [mapped(item, convert) for item in tree]
    return tuple(items) if type(tree) is tuple else type(tree)(*items)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def blocking(problem: Problem, tile: RegisterTile, itemsize: int, threads: int) -> Blocking:
    """The order of each sum depends on the sizes alone, so no result changes with the number of threads."""
    batch = math.prod(each.extent for each in problem.batches)
    if not (results := batch * problem.rows * problem.columns):
        return Blocking(1, 0, 1, 1, 0, 0, 1, 1, 0, 0, 0, 0)
    source, streams = problem.source, bool(problem.source.row_step or problem.source.channel_step)
    deepest = bool(problem.form & Form.COMPUTED_A)
    channels = block_channels(problem.channels, problem.taps, tile, source.channel_grain, deepest)
    depth, panels = channels * problem.taps, ceil_div(problem.columns, tile.columns)
    near = lambda step: itemsize == 4 and 4 * step <= NEAR_BYTES
    in_place = near(problem.a_channel) and not problem.form & (Form.WINDOWS_A | Form.COMPUTED_A)
    in_vectors = problem.b_column == problem.taps == 1 and not problem.columns % tile.lanes
    b_in_place = (
        near(problem.b_channel) and in_vectors and not problem.form & (Form.WINDOWS_B | Form.PACKED_B)
    )
    small = in_place and problem.rows <= SHORT_ROWS
    budget = (SMALL_BLOCK_BYTES_PER_LANE if small else BLOCK_BYTES_PER_LANE) * tile.lanes
    fewest = ceil_div(panels, max(budget // (4 * depth * tile.columns), 1))
    shares = max(min(threads, results * problem.channels * problem.taps // PRODUCTS_PER_THREAD), 1)

    def slowest_share(parts: tuple[int, int]) -> float:
        rows, columns = ceil_div(problem.rows, parts[0]), panels / parts[1] * tile.columns
        each = rows * columns / tile.lanes + PACKING_COST * (rows * (not in_place) + columns)
        uneven = ceil_div(panels, parts[1]) * parts[1] / panels if parts[1] <= shares else 1
        return ceil_div(batch * parts[0] * parts[1], shares) * each * uneven

    options = [
        (row_parts, min(ceil_div(fewest, across) * across, panels))
        for row_parts in range(1, min(shares, ceil_div(problem.rows, TILE_ROWS)) + 1)
        for across in (1, shares // row_parts)
    ]
    row_parts, column_parts = min(options, key=slowest_share)
    if streams:  # a unit's sums, and the pages of its source, are still at hand for its next block
        row_parts *= max(problem.rows // (row_parts * STREAMED_ROWS), 1)
    if shares > 1:
        least = SLAB_ROWS if b_in_place or problem.form & Form.PACKED_B else PART_ROWS
        least = min(least, STREAMED_ROWS // 4) if streams else least
        wanted = ceil_div(UNITS_PER_THREAD * shares, batch * row_parts * column_parts)
        row_parts *= max(min(wanted, problem.rows // (row_parts * least)), 1)
    units, columns = batch * row_parts * column_parts, ceil_div(panels, column_parts) * tile.columns
    slab = ceil_div(SLAB_ROWS, source.row_grain) * source.row_grain
    if problem.form & Form.COMPUTED_A and source.row_grain == 1 and source.channel_step < source.row_step:
        slab = TILE_ROWS  # computed row by row, it can be low enough to stay in the first cache
    if streams:
        ahead = _source_ahead(source, tile, slab, channels, columns)
    else:
        strips = ceil_div(problem.rows, row_parts * TILE_ROWS)
        ahead = _ahead(problem, tile, itemsize, channels, columns, strips)
    parts = (min(shares, units), units, row_parts, column_parts)
    return Blocking(*parts, in_place, b_in_place, slab, channels, 4 * (depth + 1) * columns, *ahead)


def _ahead(
    problem: Problem, tile: RegisterTile, itemsize: int, channels: int, columns: int, strips: int
) -> tuple[int, int, int]:
    """How to prefetch a block of `b` in the time that `strips` take to pass over another."""
    (adjacent, length), (pitch, _) = sorted([(problem.b_channel, channels), (problem.b_column, columns)])
    if problem.form & Form.PACKED_B:
        pitch *= tile.columns
    # A little faster than needed, so that the last line has arrived when packing starts.
    step = min(ceil_div(9 * tile.unrolled * tile.columns * itemsize, 8 * strips), 2 * LINE_BYTES)
    return adjacent * length * itemsize, pitch * itemsize, 0 if problem.form & Form.WINDOWS_B else step


def _source_ahead(
    source: Source, tile: RegisterTile, rows: int, channels: int, columns: int
) -> tuple[int, int, int]:
    """How to prefetch the source of one slab while another is multiplied."""
    grains = rows // source.row_grain, channels // source.channel_grain
    (adjacent, length), (pitch, lines) = sorted(zip((source.row_step, source.channel_step), grains))
    chances = ceil_div(rows, TILE_ROWS) * (columns // tile.columns) * ceil_div(channels, tile.unrolled)
    step = ceil_div(9 * lines * (adjacent * length + LINE_BYTES // 2), 8 * chances)
    return adjacent * length, pitch, min(step, 2 * LINE_BYTES)


def block_channels(
    channels: int, taps: int, tile: RegisterTile, together: int = 1, deepest: bool = False
) -> int:
    """Even blocks of about the usual depth, in multiples of what one copy moves, as far as that fits."""
    depth = MAX_DEPTH if deepest else min(DEPTH_PER_LANE * tile.lanes, MAX_DEPTH)
    grain = min(2 * tile.lanes, 1 << (MAX_DEPTH // taps).bit_length() - 1)
    grain = ceil_div(grain, together) * together
    usual = max(depth // taps // grain, 1) * grain
    most = MAX_DEPTH // taps // grain * grain
    blocks = max(round(channels / usual), ceil_div(channels, most))
    return min(ceil_div(channels, blocks * grain) * grain, channels)
