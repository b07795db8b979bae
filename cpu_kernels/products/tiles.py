"""The innermost loops: a strip of `a` times panels of `b`, one tile of registers at a time."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from compilebackend.cpu_kernels.llvm import memory
from compilebackend.cpu_kernels.llvm.code import Code, Int, State, Value, constant, i64
from compilebackend.cpu_kernels.llvm.function import Function, Word
from compilebackend.cpu_kernels.llvm.memory import Place
from compilebackend.cpu_kernels.products.problem import MAX_DEPTH, TILE_ROWS, RegisterTile

# Bytes between rows of packed `a`. Copies overshoot by up to a vector, and an odd number of cache lines puts
# the rows in different sets.
A_PITCH = 4 * (MAX_DEPTH + 48)
AHEAD_BYTES = 40  # the prefetcher's state: its address, its line's end, and the length, pitch and step
HEIGHTS = (2, 4, TILE_ROWS)  # a strip between two of them does its last row twice


class Operand(NamedTuple):
    """Rows of `a`, or panels of `b`. The distances are in bytes."""

    start: Word
    pitch: Word  # from one to the next
    step: Word  # along the depth

    def after(self, count: Word) -> Operand:
        return self._replace(start=self.start + count * self.pitch)


def define_strips(f: Function, tile: RegisterTile, pairs: bool) -> None:
    """`strip` sets, or adds to, `rows` of `panels` tiles of `c`, which are each `width` columns wide.

    With `pairs`, each element of an operand is two int16, and the sums are int32.
    """
    parameters = "rows width panels a a_pitch a_step b b_pitch b_step c c_pitch depth adds ahead"
    shapes = list(itertools.product(range(1, tile.vectors + 1), HEIGHTS))
    for vectors, height in shapes:
        body = functools.partial(_strip, f, tile._replace(vectors=vectors), tile.unrolled, height, pairs)
        f.define(f"strip{height}x{vectors}", parameters, body)

    def dispatch(rows: Word, width: Word, *args: Word, at: int = len(shapes) - 1) -> None:
        vectors, height = shapes[at]
        fits = rows.test("sgt", height - 2), width.test("sgt", (vectors - 1) * tile.lanes)
        smaller = lambda: dispatch(rows, width, *args, at=at - 1) if at else None
        f.when(
            f.code.op("and", *fits), lambda: f.call(f"strip{height}x{vectors}", rows, width, *args), smaller
        )

    f.define("strip", parameters, dispatch)


def _add_pairs(code: Code, a: Value, b: Value, total: Value) -> Value:
    """LLVM makes this a `pmaddwd` and an addition, or with VNNI one `vpdpwssd`."""
    lanes = 2 * total.lanes
    halves = (code.pure("i16", lanes, f"bitcast {x} to <{lanes} x i16>", x) for x in code.alike(a, b))
    terms = code.op("mul", *(code.convert("sext", each, "i32") for each in halves))
    return code.op(
        "add", total, code.op("add", *(code.shuffle(terms, terms, range(n, lanes, 2)) for n in (0, 1)))
    )


def _strip(
    f: Function, tile: RegisterTile, unrolled: int, height: int, pairs: bool,
    rows: Word, width: Word, panels: Word,
    a: Word, a_pitch: Word, a_step: Word, b: Word, b_pitch: Word, b_step: Word, c: Word, c_pitch: Word,
    depth: Word, adds: Word, ahead: Word,
) -> None:  # fmt: skip
    code, lanes, element = f.code, tile.lanes, "i32" if pairs else "float"
    multiply_add = functools.partial(_add_pairs, code) if pairs else functools.partial(code.op, "@fmuladd")
    length, pitch, step = (f.load(ahead, slot) for slot in (2, 3, 4))
    lines = [*map(f.word, range(height - 1)), rows - 1]
    masks = [*[None] * (tile.vectors - 1), f.first_lanes(width - (tile.columns - lanes), lanes)]

    def load(pointer: Value, count: int, mask: Value | None = None) -> Value:
        return memory.load(code, Place(pointer, element, count, 1), mask, pure=False)

    def multiply(state: State) -> State:
        """One step along the depth. The state is the place in a row of `a`, that in `b`, and the sums."""
        along, line, sums = f.word(state[0]), f.word(state[1]), iter(state[2:])
        vectors = [load(f.pointer(line, 4 * n * lanes), lanes) for n in range(tile.vectors)]
        after: State = []
        for row in lines:
            factor = load(f.pointer(a + a_pitch * row + along), 1)
            after += map(code.settled, [multiply_add(factor, vector, next(sums)) for vector in vectors])
        return [*(code.settled(i64(each.value)) for each in (along + a_step, line + b_step)), *after]

    def several(_: Int, state: State) -> State:
        position, end, rest = f.word(state[0]), f.word(state[1]), state[2:]
        memory.prefetch(code, f.pointer(position), 1, cache=2)  # the first is busy with this block
        for _ in range(unrolled):
            rest = multiply(rest)
        done = position.test("sge", end)
        position = (position + step).at_most(end).unless(done, end + pitch - length)
        return [i64(position.value), i64(end.unless(done, end + pitch).value), *rest]

    def one_tile(number: Word) -> None:
        corners = [c + number * (4 * tile.columns) + c_pitch * row for row in lines]
        for corner in corners:
            memory.prefetch(code, f.pointer(corner), 4 * tile.columns)
        state = [
            i64(each.value) for each in (f.load(ahead), f.load(ahead, 1), f.word(0), b + number * b_pitch)
        ]
        state += [code.splat(constant(0, element), lanes)] * (tile.vectors * height)
        whole = depth & -unrolled
        position, end, *state = code.loop(0, whole.value, unrolled, state, several)
        f.store(ahead, 0, f.word(position))
        f.store(ahead, 1, f.word(end))
        sums = code.loop(whole.value, depth.value, 1, state, lambda _, rest: multiply(rest))[2:]
        targets = [(f.pointer(at, 4 * n * lanes), mask) for at in corners for n, mask in enumerate(masks)]
        added = lambda: [
            code.op("add" if pairs else "fadd", each, load(at, lanes, mask))
            for each, (at, mask) in zip(sums, targets)
        ]
        for total, (at, mask) in zip(code.branch(adds.test("ne", 0), added, lambda: sums), targets):
            memory.store(code, Place(at, element, lanes, 1), total, mask)

    f.each(0, panels, 1, one_tile)
