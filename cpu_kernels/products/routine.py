"""The outer loops of every product: a kernel of a table, `a`, `b`, `c`, counters and more for its callees.

For each block of `b`, packed into the second cache, slabs of `a` are multiplied strip by strip.
Meanwhile the next block is prefetched, so weights are read where they lie and no copy of them is kept.
"""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import torch

from compilebackend.cpu_kernels.llvm.code import Code, Value, i64
from compilebackend.cpu_kernels.llvm.function import Function, Word
from compilebackend.cpu_kernels.llvm.host import Host, host_key, object_code, this_host
from compilebackend.cpu_kernels.llvm.memory import LINE_BYTES, OUT_OF_MEMORY
from compilebackend.cpu_kernels.products.packing import PIXEL_BYTES, Packing
from compilebackend.cpu_kernels.products.problem import (
    MAX_DEPTH,
    TILE_ROWS,
    Blocking,
    Callee,
    Form,
    Problem,
    RegisterTile,
    Table,
    mapped,
)
from compilebackend.cpu_kernels.products.tiles import A_PITCH, AHEAD_BYTES, Operand, define_strips
from compilebackend.cpu_kernels.runtime.runs import Artifact
from compilebackend.passes import context

CLAIMS = 4  # this argument points to zeros: a cache line for each pair of threads to count their units in
OWN_ARGUMENTS = 5
MAX_ARGUMENTS = 160  # of the prologue and the epilogue together
BLANK = Table(Problem(0, 0, 0, 0, 0, 0, 0, 0), Blocking(*[0] * len(Blocking._fields)), Callee(), Callee(), 0)


def routine(dtype: torch.dtype, tile: RegisterTile) -> Artifact:
    """For operands of `dtype`. The result is float32, but for int32, which stands for pairs of int16."""
    build = lambda: Artifact(
        "cb_product", "", object_code(source(dtype, tile, this_host()), this_host()), True
    )
    return context.current().memo.remembered("kernel", ("product", dtype, tile, host_key()), build)


def source(dtype: torch.dtype, tile: RegisterTile, host: Host) -> str:
    f = Function(Code(host))
    define_strips(f, tile, pairs := dtype == torch.int32)
    Packing(f, tile, torch.float32 if pairs else dtype).define()
    _Share(f, tile, dtype.itemsize).run()
    f.code.end_function("i64 @kernel(ptr %arguments, i64 %share, i64 %shares)")
    f.code.write(f"ret {i64(_table(f).blocking.shares.value)}")
    f.code.end_function("i64 @shares(ptr %arguments)")
    return f.code.text()


def _table(f: Function) -> Table:
    address, slots = f.load(f.address(Value("%arguments", "ptr"))), itertools.count()
    return mapped(BLANK, lambda _: f.load(address, next(slots)))


class _Block(NamedTuple):
    """Where one unit of work stands. The addresses are those of its batch's matrices."""

    a: Word
    b: Word
    c: Word
    batch: Word
    row: Word
    row_end: Word
    column: Word
    columns: Word
    channel: Word
    channels: Word


class _Share:
    """One thread's work."""

    def __init__(self, f: Function, tile: RegisterTile, itemsize: int) -> None:
        self.f, self.code, self.tile, self.itemsize = f, f.code, tile, itemsize
        self.table = _table(f)
        self.problem, self.blocking = self.table.problem, self.table.blocking
        self.arguments = f.address(Value("%arguments", "ptr"))
        self.steps = self.problem.channels.ceil_div(self.blocking.block_channels)
        self.ahead = f.local(AHEAD_BYTES)
        # Bytes in a line of packed `b`. If that is narrower than a tile, its lines leave no gaps.
        self.line = (self.problem.columns.ceil_div(tile.lanes) * tile.lanes).at_most(tile.columns) * 4
        self.pixels, self.status = f.local(PIXEL_BYTES * MAX_DEPTH), f.local(8)
        self.passed_on = f.local(8 * MAX_ARGUMENTS)
        size = self.blocking.block_bytes + self.blocking.slab_rows * A_PITCH + LINE_BYTES
        self.memory = self.code.call("malloc", "ptr", 1, i64(size.value), pure=False)
        self.code.leave_if(f.address(self.memory).test("eq", 0), i64(OUT_OF_MEMORY))
        self.slab = f.address(self.memory).ceil_div(LINE_BYTES) * LINE_BYTES
        self.panels = self.slab + self.blocking.slab_rows * A_PITCH

    def run(self) -> None:
        f, blocking = self.f, self.blocking
        given, own = self.arguments + 8 * OWN_ARGUMENTS, self.passed_on
        f.each(0, self.table.arguments, 1, lambda n: f.store(own + n * 8, 0, f.load(given + n * 8)))
        f.store(self.status, 0, 0)
        share, shares = (f.word(Value(name, "i64")) for name in ("%share", "%shares"))
        # Two threads eat one range of units from its two ends, so the faster does more. Taking turns would
        # even them out too, but costs a tenth: each core prefetches lines of `c` that the other is writing.
        pair, end = share & -2, blocking.units * self.steps
        members = (shares - pair).at_most(2)  # whose first units need no claim
        low, high = (blocking.units * n // shares for n in (pair, pair + members))
        counter = f.load(self.arguments, CLAIMS) + pair * (LINE_BYTES // 2)
        backwards = (share & 1).test("ne", 0)

        def claim(unit: Word) -> Word:
            start = (unit + 1).unless(backwards, unit - 1) * self.steps
            return start.unless((f.increment(counter) + members).test("sge", high - low), end)

        def step(number: Word) -> Word:
            unit, is_last = number // self.steps, ((number + 1) % self.steps).test("eq", 0)
            following = f.choose(is_last, lambda: claim(unit), lambda: number + 1)
            self._multiply(self._block(number), self._block(following), following.test("eq", end))
            return following

        f.walk(low.unless(backwards, high - 1) * self.steps, end, step)
        self.code.call("free", "void", 1, self.memory)
        self.code.write(f"ret {i64(f.load(self.status).value)}")

    def _has(self, form: Form) -> Value:
        return (self.problem.form & int(form)).test("ne", 0)

    def _block(self, number: Word) -> _Block:
        problem, blocking, tile = self.problem, self.blocking, self.tile
        unit, channel = number // self.steps, number % self.steps * blocking.block_channels
        rest, across = unit // blocking.column_parts, unit % blocking.column_parts
        batch, down = rest // blocking.row_parts, rest % blocking.row_parts
        a, b, c = (self.f.load(self.arguments, slot) for slot in (1, 2, 3))
        rest = batch
        for dim in reversed(problem.batches):
            rest, at = rest // dim.extent, rest % dim.extent
            a, b, c = a + at * dim.a * self.itemsize, b + at * dim.b * self.itemsize, c + at * dim.c * 4

        def bounds(extent: Word, grain: Word | int, part: Word, parts: Word) -> list[Word]:
            return [(extent.ceil_div(grain) * n // parts * grain).at_most(extent) for n in (part, part + 1)]

        grain = problem.source.row_grain
        row, row_end = bounds(
            problem.rows, grain.unless(grain.test("eq", 1), TILE_ROWS), down, blocking.row_parts
        )
        column, end = bounds(problem.columns, tile.columns, across, blocking.column_parts)
        channels = (problem.channels - channel).at_most(blocking.block_channels)
        return _Block(a, b, c, batch, row, row_end, column, end - column, channel, channels)

    def _corner_of_b(self, block: _Block) -> Word:
        offset = block.channel * self.problem.b_channel + block.column * self.problem.b_column
        return block.b + offset * self.itemsize

    def _corner_of_source(self, block: _Block, row: Word) -> Word:
        source = self.problem.source
        down, across = row // source.row_grain, block.channel // source.channel_grain
        return block.a + source.offset + down * source.row_step + across * source.channel_step

    def _prefetch(self, start: Word, none: Value) -> None:
        blocking = self.blocking
        idle = self.code.op("or", none, blocking.ahead_step.test("eq", 0))
        start, last = start.unless(idle, self.slab), blocking.ahead_length - 1
        state = (start, start + last, last, blocking.ahead_pitch, blocking.ahead_step.unless(idle, 0))
        for slot, word in enumerate(state):
            self.f.store(self.ahead, slot, word)

    def _multiply(self, block: _Block, following: _Block, is_last: Value) -> None:
        f, panels, source = self.f, self._panels(block), self.problem.source
        ends = (block.channel + block.channels).test("eq", self.problem.channels)
        finishes = self.code.op("and", ends, self.table.epilogue.address.test("ne", 0))
        self._prefetch(self._corner_of_b(following), is_last)

        def prefetch_source(row: Word) -> None:
            done, beyond = row.test("eq", block.row_end), self._corner_of_source(following, following.row)
            start = self._corner_of_source(block, row).unless(done, beyond)
            self._prefetch(start, self.code.op("and", done, is_last))

        def slab(row: Word) -> Word:
            rows = (block.row_end - row).at_most(self.blocking.slab_rows)
            f.when((source.row_step + source.channel_step).test("ne", 0), lambda: prefetch_source(row + rows))
            a = self._slab(block, row, rows)

            def strip(first: Word) -> None:
                c = block.c + ((row + first) * self.problem.c_row + block.column) * 4
                self._strip(block, (rows - first).at_most(TILE_ROWS), a.after(first), panels, c)

            f.each(0, rows, TILE_ROWS, strip)
            f.when(finishes, lambda: self._finish(block, row, rows))
            return row + rows

        f.walk(block.row, block.row_end, slab)

    def _panels(self, block: _Block) -> Operand:
        f, problem, whole = self.f, self.problem, 4 * self.tile.columns
        packed, plain = self._has(Form.PACKED_B), self.blocking.b_in_place.test("ne", 0)
        in_place = self.code.op("or", packed, plain)
        # One more line keeps panels in different cache sets.
        pitch = (block.channels * problem.taps + 1) * self.line
        ways = (functools.partial(pack, block, pitch) for pack in (self._pack_image, self._pack_b))
        f.when(in_place, list, lambda: f.when(self._has(Form.WINDOWS_B), *ways))
        step = self.line.unless(packed, whole).unless(plain, problem.b_channel * 4)
        start = self.panels.unless(in_place, self._corner_of_b(block))
        return Operand(start, pitch.unless(in_place, problem.b_column * whole), step)

    def _slab(self, block: _Block, row: Word, rows: Word) -> Operand:
        f, in_place = self.f, self.blocking.a_in_place.test("ne", 0)
        pitch, step = self.problem.a_row * 4, self.problem.a_channel * 4
        ways = (functools.partial(pack, block, row, rows) for pack in (self._pack_windows, self._pack_a))
        packed = lambda: f.when(self._has(Form.WINDOWS_A), *ways)
        computed = lambda: self._compute_a(block, row, rows)
        f.when(in_place, list, lambda: f.when(self._has(Form.COMPUTED_A), computed, packed))
        start = self.slab.unless(in_place, block.a + row * pitch + block.channel * step)
        return Operand(start, f.word(A_PITCH).unless(in_place, pitch), f.word(4).unless(in_place, step))

    def _strip(self, block: _Block, rows: Word, a: Operand, b: Operand, c: Word) -> None:
        f, width = self.f, self.tile.columns
        whole, rest = block.columns // width, block.columns & (width - 1)
        common = self.problem.c_row * 4, block.channels * self.problem.taps, block.channel, self.ahead
        f.when(whole.test("ne", 0), lambda: f.call("strip", rows, width, whole, *a, *b, c, *common))
        last = *a, *b.after(whole), c + whole * (4 * width), *common
        f.when(rest.test("ne", 0), lambda: f.call("strip", rows, rest, 1, *last))

    def _pack_a(self, block: _Block, row: Word, rows: Word) -> None:
        row_step, step = self.problem.a_row * self.itemsize, self.problem.a_channel * self.itemsize
        corner = block.a + row * row_step + block.channel * step
        self.f.call(
            "pack", corner, step, row_step, block.channels, rows, self.slab, 4 * self.tile.columns, A_PITCH
        )

    def _pack_b(self, block: _Block, pitch: Word) -> None:
        problem, line = self.problem, self.line
        steps = problem.b_column * self.itemsize, problem.b_channel * self.itemsize

        def tap(number: Word) -> None:
            down, across = number // problem.window.taps_across, number % problem.window.taps_across
            offset = (down * problem.b_tap_down + across * problem.b_tap_across) * self.itemsize
            piece = block.columns, block.channels, self.panels + number * block.channels * line, pitch, line
            self.f.call("pack", self._corner_of_b(block) + offset, *steps, *piece)

        self.f.each(0, problem.taps, 1, tap)

    def _list_pixels(self, image: Word, first: Word, count: Word) -> None:
        f, window = self.f, self.problem.window

        def pixel(number: Word) -> None:
            line, column = (first + number) // window.width, (first + number) % window.width
            y = line % window.height * window.y_step - window.y_padding
            x = column * window.x_step - window.x_padding
            offset = line // window.height * window.image_stride + y * window.y_stride + x * window.x_stride
            for slot, word in enumerate((image + offset * self.itemsize, y, x)):
                f.store(self.pixels + number * PIXEL_BYTES, slot, word)

        f.each(0, count, 1, pixel)

    def _pack_tap(self, tap: Word, channel: Word, *piece: Word | int) -> None:
        window = self.problem.window
        down = tap // window.taps_across * window.y_dilation
        across = tap % window.taps_across * window.x_dilation
        offset = (down * window.y_stride + across * window.x_stride + channel) * self.itemsize
        self.f.call(
            "pack_windows", self.pixels, offset, down, across, window.image_height, window.image_width, *piece
        )

    def _pack_windows(self, block: _Block, row: Word, rows: Word) -> None:
        def tap(number: Word) -> None:
            target = self.slab + number * block.channels * 4
            self._pack_tap(
                number, block.channel, block.channels, rows, target, 4 * self.tile.columns, A_PITCH
            )

        self._list_pixels(block.a, row, rows)
        self.f.each(0, self.problem.taps, 1, tap)

    def _pack_image(self, block: _Block, pitch: Word) -> None:
        channels, lanes, width = self.problem.window.image_channels, self.tile.lanes, self.tile.columns
        per_tap = channels.ceil_div(lanes) * lanes

        def piece(column: Word) -> Word:
            """As far as it stays within one tap and one panel."""
            tap, channel = (block.column + column) // per_tap, (block.column + column) % per_tap
            length = (channels - channel).at_most(self.f.word(width) - (column & (width - 1)))
            target = self.panels + column // width * pitch + (column & (width - 1)) * 4
            self._pack_tap(tap, channel, length, block.channels, target, pitch, self.line)
            return column + length.ceil_div(lanes) * lanes

        self._list_pixels(block.b, block.channel, block.channels)
        self.f.walk(self.f.word(0), block.columns, piece)

    def _compute_a(self, block: _Block, row: Word, rows: Word) -> None:
        down, across = self.problem.source[:2]
        bounds = row // down, rows // down, block.channel // across, block.channels // across
        self._run(self.table.prologue, *bounds, block.batch, self.slab)

    def _finish(self, block: _Block, row: Word, rows: Word) -> None:
        first = block.batch * self.problem.rows + row
        self._run(self.table.epilogue, first, rows, block.column, block.columns)

    def _run(self, callee: Callee, *words: Word) -> None:
        f = self.f
        for place, word in zip(callee.places, words):
            f.store(self.passed_on + place * 8, 0, word)
        arguments = f"{f.pointer(self.passed_on + callee.first_argument * 8)}, i64 0, i64 1"
        status = self.code.fresh("i64", 1, f"call i64 {f.pointer(callee.address).text}({arguments})")
        f.when(f.word(status).test("ne", 0), lambda: f.store(self.status, 0, f.word(status)))
