"""Copies a piece of an operand, as float32, into the order in which the innermost loops read it.

A piece is `lines` lines of `length` elements. Element `u` of line `v` goes to
`target + v * line_pitch + u // panel * panel_pitch + u % panel`, where `panel` is a tile's width. Lines are
filled up to whole vectors, with zeros or with copies. Steps and pitches are in bytes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from compilebackend.cpu_kernels.llvm import memory
from compilebackend.cpu_kernels.llvm.arithmetic import stored_as
from compilebackend.cpu_kernels.llvm.code import Value, constant
from compilebackend.cpu_kernels.llvm.function import Function, Word
from compilebackend.cpu_kernels.llvm.memory import Place
from compilebackend.cpu_kernels.products.problem import RegisterTile

PIXEL_BYTES = 24  # a pixel's window: its first tap's address, row and column
LINES_AHEAD = 8  # short lines far apart defeat the processor's own prefetcher


class Packing:
    def __init__(self, f: Function, tile: RegisterTile, dtype: torch.dtype) -> None:
        self.f, self.code, self.tile, self.dtype = f, f.code, tile, dtype
        self.element, self.size = stored_as(dtype), dtype.itemsize

    def define(self) -> None:
        f, piece = self.f, "length lines target panel_pitch line_pitch"
        f.define("copy", f"source line_step {piece}", self._copy)
        f.define("transpose", f"source step line_step {piece}", self._transpose)
        f.define("pack", f"source step line_step {piece}", self._pack)
        f.define("pack_windows", f"pixels offset down across height width {piece}", self._windows)

    def _pack(self, source: Word, step: Word, *rest: Word) -> None:
        f = self.f
        f.when(
            step.test("eq", self.size),
            lambda: f.call("copy", source, *rest),
            lambda: f.call("transpose", source, step, *rest),
        )

    def _widened(self, raw: Value) -> Value:
        code = self.code
        if self.dtype == torch.bfloat16:
            return code.convert(
                "bitcast", code.op("shl", code.convert("zext", raw, "i32"), constant(16, "i32")), "float"
            )
        if self.dtype == torch.float16:
            return code.convert("fpext", code.convert("bitcast", raw, "half"), "float")
        return raw

    def _load(self, address: Word, offset: int, lanes: int, mask: Value | None = None) -> Value:
        place = Place(self.f.pointer(address, offset * self.size), self.element, lanes, 1)
        return memory.load(self.code, place, mask, pure=False)

    def _store(self, address: Word, offset: int, value: Value) -> None:
        memory.store(
            self.code, Place(self.f.pointer(address, 4 * offset), "float", value.lanes, 1), value, None
        )

    def _move(self, source: Word, target: Word, count: Word | None) -> None:
        """One line of a panel: all of it, or `count` elements."""
        f, lanes = self.f, self.tile.lanes

        def last(first: Word, mask: Value) -> None:
            self._store(
                target + first * 4, 0, self._widened(self._load(source + first * self.size, 0, lanes, mask))
            )

        if count is not None:
            return f.each(0, count, lanes, lambda first: last(first, f.first_lanes(count - first, lanes)))
        for first in range(0, self.tile.columns, lanes):
            self._store(target, first, self._widened(self._load(source, first, lanes)))

    def _panels(self, length: Word, body: Callable[[Word, Word | None], None]) -> None:
        whole, rest = length // self.tile.columns, length & (self.tile.columns - 1)
        self.f.each(0, whole, 1, lambda panel: body(panel, None))
        self.f.when(rest.test("ne", 0), lambda: body(whole, rest))

    def _copy(
        self, source: Word, line_step: Word,
        length: Word, lines: Word, target: Word, panel_pitch: Word, line_pitch: Word,
    ) -> None:  # fmt: skip
        f, width = self.f, self.tile.columns * self.size

        def move(line: Word, panel: Word, count: Word | None) -> None:
            part = source + line * line_step + panel * width
            memory.prefetch(self.code, f.pointer(part + line_step * LINES_AHEAD), width)
            self._move(part, target + line * line_pitch + panel * panel_pitch, count)

        f.each(0, lines, 1, lambda line: self._panels(length, functools.partial(move, line)))

    def _windows(
        self, pixels: Word, offset: Word, down: Word, across: Word, height: Word, width: Word,
        length: Word, lines: Word, target: Word, panel_pitch: Word, line_pitch: Word,
    ) -> None:  # fmt: skip
        """Each line is one tap of a pixel. Lines are short and many, so they are the inner loop."""
        f, code = self.f, self.code
        code.declarations[f"@outside = private constant [{self.tile.columns} x float] zeroinitializer"] = None

        def move(panel: Word, count: Word | None, line: Word) -> None:
            address, y, x = (f.load(pixels + line * PIXEL_BYTES, slot) for slot in range(3))
            inside = code.op("and", (y + down).test("ult", height), (x + across).test("ult", width))
            part = address + (offset + panel * (self.tile.columns * self.size))
            source = f.address(Value("@outside", "ptr")).unless(inside, part)
            self._move(source, target + panel * panel_pitch + line * line_pitch, count)

        self._panels(length, lambda *panel: f.each(0, lines, 1, functools.partial(move, *panel)))

    def _transpose(
        self, source: Word, step: Word, line_step: Word,
        length: Word, lines: Word, target: Word, panel_pitch: Word, line_pitch: Word,
    ) -> None:  # fmt: skip
        """Eight elements of a line at a time: of four lines at once where those are adjacent."""
        f, code, width = self.f, self.code, self.tile.columns
        adjacent = (lines & -4).unless(line_step.test("ne", self.size), 0)

        def eight(first: Word) -> None:
            starts = [source + (first + n).at_most(length - 1) * step for n in range(8)]
            into = target + first // width * panel_pitch + (first & (width - 1)) * 4

            def four_lines(line: Word) -> None:
                quarters = [self._load(start + line * self.size, 0, 4) for start in starts]
                rows = [self._widened(code.shuffle(quarters[n], quarters[n + 4], range(8))) for n in range(4)]
                for n, column in enumerate(self._transposed(rows)):
                    self._store(into + line * line_pitch + line_pitch * n, 0, column)

            def one_line(line: Word) -> None:
                scalars = [self._load(start + line * line_step, 0, 1) for start in starts]
                self._store(into + line * line_pitch, 0, self._widened(code.pack(scalars)))

            def sixteen_lines(line: Word) -> None:
                for start in starts:
                    memory.prefetch(code, f.pointer(start + step * LINES_AHEAD + line * self.size), 1)
                f.each(line, (line + 16).at_most(adjacent), 4, four_lines)

            f.each(0, adjacent, 16, sixteen_lines)
            f.each(adjacent, lines, 1, one_line)

        f.each(0, length.ceil_div(self.tile.lanes) * self.tile.lanes, 8, eight)

    def _transposed(self, rows: list[Value]) -> list[Value]:
        """Two 4 by 4 squares, side by side."""

        def mixed(pair: list[Value], picks: tuple[int, ...]) -> Value:
            return self.code.shuffle(pair[0], pair[1], [pick + half for half in (0, 4) for pick in picks])

        pairs = [[mixed(rows[:2], picks), mixed(rows[2:], picks)] for picks in ((0, 8, 1, 9), (2, 10, 3, 11))]
        return [mixed(pair, picks) for pair in pairs for picks in ((0, 1, 8, 9), (2, 3, 10, 11))]
