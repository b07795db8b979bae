"""One rectangle of an elementwise nest: its transposed and common values go to scratch memory first."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from compilebackend.cpu_kernels.emit.loops import Body, Loops, Points
from compilebackend.cpu_kernels.emit.points import Point
from compilebackend.cpu_kernels.llvm import memory
from compilebackend.cpu_kernels.llvm.code import Code, Int, State, Value, i64
from compilebackend.passes.ir.index import Var
from compilebackend.passes.ir.values import Expr

ROWS_AHEAD = 4  # a rectangle's short runs, far apart, defeat the processor's own prefetcher
SHUFFLE_BITS = 128  # shuffles within parts of a register this wide are the cheapest


class Rectangle:
    """It begins at `corner`."""

    def __init__(self, loops: Loops, corner: Point) -> None:
        plan = loops.plan
        assert plan.blocks is not None and plan.axis is not None
        self.loops, self.code, self.corner = loops, loops.code, corner
        self.blocks, self.lanes = plan.blocks, plan.lanes
        self.axis, self.across = plan.axis, plan.blocks.across
        self.start = {var: corner.coords[var] for var in (self.across, self.axis)}
        self.stop: dict[Var, Int] = {}
        for var, length in ((self.across, self.blocks.rows), (self.axis, self.blocks.columns)):
            end = self.code.integer("add", self.start[var], length)
            even = isinstance(var.extent, int) and var.extent % length == 0
            self.stop[var] = end if even else self.code.integer("@smin", end, loops.frame.size(var.extent))

    def run(self, body: Body) -> None:
        loops, blocks = self.loops, self.blocks
        rows, columns = ((self.start[var], self.stop[var]) for var in (self.across, self.axis))
        places = {value: loops.frame.scratch(value, blocks.columns) for value in blocks.common}
        if places:
            keep = functools.partial(self._keep_common, places)
            self.code.loop(*columns, self.lanes, [], keep)
        for load in blocks.transposed:
            places[load] = loops.frame.scratch(load, blocks.rows * blocks.columns)
            self._transpose(load, places[load])
        self.corner.sources = {v: functools.partial(self._recall, v, place) for v, place in places.items()}
        straight = [each for each in loops.nest.loads if blocks.transposed and self._is_straight(each)]

        def row(tile: Points, _: State) -> State:
            below = self.code.integer("add", tile[0].coords[self.across], ROWS_AHEAD)
            for load in straight:
                start = self.corner.at(self.across, below).place(load.buffer, load.index).pointer
                memory.prefetch(self.code, start, blocks.columns * load.buffer.dtype.itemsize)
            return loops.span(tile, self.axis, *columns, [], body, cases=loops.plan.cases)

        loops.span([self.corner], self.across, *rows, [], row)

    def _is_straight(self, load: Expr) -> bool:
        return (
            load.index.is_affine and load.index.factor(self.axis) == 1 and bool(load.free & self.across.free)
        )

    def _position(self, row: Int | None, column: Int) -> Int:
        integer = self.code.integer
        above = 0 if row is None else integer("sub", row, self.start[self.across])
        origin = integer("sub", integer("mul", above, self.blocks.columns), self.start[self.axis])
        return integer("add", origin, column)

    def _keep_common(self, places: dict[Expr, Value], column: Int, state: State) -> State:
        point = self.loops.register(self.corner, self.axis, column, self.stop[self.axis])
        for value, place in places.items():
            point.keep(place, self._position(None, column), value.dtype, point.value(value))
        return state

    def _recall(self, value: Expr, place: Value, point: Point) -> Value:
        moved = value in self.blocks.transposed
        row, dtype = (point.coords[self.across], value.buffer.dtype) if moved else (None, value.dtype)
        return point.recall(place, self._position(row, point.coords[self.axis]), dtype)

    def _transpose(self, load: Expr, place: Value) -> None:
        code, lanes, integer = self.code, self.lanes, self.code.integer
        stop, dtype = self.stop[self.axis], load.buffer.dtype
        even = all(isinstance(var.extent, int) and var.extent % lanes == 0 for var in self.start)

        def move(down: Point, columns: Sequence[Int]) -> State:
            loaded = (down.at(self.axis, each).value(load) for each in columns)
            registers = [code.splat(down.encoded(each, dtype), lanes) for each in loaded]
            first = self._position(down.coords[self.across], columns[0])
            for n, register in enumerate(transposed(code, registers, 8 * dtype.itemsize)):
                target = down.in_scratch(place, integer("add", first, n * self.blocks.columns), dtype)
                memory.store(code, target, register, None)
            return []

        def inside(column: Int, row: Int) -> State:
            down = self.corner.at(self.across, row, lanes)
            for n in range(lanes, 2 * lanes):
                ahead = self.corner.at(self.across, row).at(self.axis, integer("add", column, n))
                memory.prefetch(code, ahead.place(load.buffer, load.index).pointer, 1, cache=2)
            return move(down, [integer("add", column, n) for n in range(lanes)])

        def at_edge(column: Int, row: Int) -> State:
            down = self.loops.register(self.corner, self.across, row, self.stop[self.across])
            last = integer("sub", stop, 1)  # it repeats beyond the edge
            return move(down, [integer("@smin", integer("add", column, n), last) for n in range(lanes)])

        def square(column: Int, row: Int, state: State) -> State:
            if even:
                return inside(column, row)
            room = integer("@smin", integer("sub", stop, column), integer("sub", self.stop[self.across], row))
            fits = code.op("icmp sge", i64(room), i64(lanes))
            return code.branch(
                fits, lambda: inside(code.pinned(column), row), lambda: at_edge(code.pinned(column), row)
            )

        rows = self.start[self.across], self.stop[self.across]
        strip = lambda column, state: code.loop(*rows, lanes, state, functools.partial(square, column))
        code.loop(self.start[self.axis], stop, lanes, [], strip)


def transposed(code: Code, rows: Sequence[Value], bits: int) -> list[Value]:
    """A square of registers whose elements have `bits`: first its small squares, then their places."""
    lanes = len(rows)
    side = min(lanes, SHUFFLE_BITS // bits)
    half = side // 2
    zips = [
        [n // side * side + n % side // 2 + upper * half + n % 2 * lanes for n in range(lanes)]
        for upper in (0, 1)
    ]
    result = list(rows)
    for _ in range(side.bit_length() - 1):
        pairs = [(at + n, at + n + half) for at in range(0, lanes, side) for n in range(half)]
        result = [code.shuffle(result[a], result[b], picks) for a, b in pairs for picks in zips]
    while side < lanes:
        low = [n + lanes - side if n & side else n for n in range(lanes)]
        result = [
            code.shuffle(result[n & ~side], result[n | side], [pick + (n & side) for pick in low])
            for n in range(lanes)
        ]
        side *= 2
    return result
