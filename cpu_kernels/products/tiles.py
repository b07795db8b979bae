"""The innermost loops: a strip of `a` times panels of packed `b`, one tile of registers at a time."""

from __future__ import annotations

import functools

from compilebackend.cpu_kernels.llvm import memory
from compilebackend.cpu_kernels.llvm.code import Code, Int, State, Value, constant, i64
from compilebackend.cpu_kernels.llvm.function import Function, Word
from compilebackend.cpu_kernels.llvm.memory import Place
from compilebackend.cpu_kernels.products.problem import MAX_DEPTH, RegisterTile

# Bytes between rows of packed `a`. Copies overshoot by up to a panel, and an odd number of cache lines puts
# the rows in different sets.
A_PITCH = 4 * (MAX_DEPTH + 48)
AHEAD_BYTES = 40  # the prefetcher's state: its address, its line's end, and the length, pitch and step


def define_strips(f: Function, tile: RegisterTile, pairs: bool) -> None:
    """`strip(rows, ...)` sets, or adds to, `panels` tiles of `c`. The pitches are in bytes.

    With `pairs`, each element of an operand is two int16, and the sums are int32.
    """
    parameters = "a a_pitch b b_pitch c c_pitch depth panels adds ahead"
    for rows in range(1, tile.rows + 1):
        f.define(f"strip{rows}", parameters, functools.partial(_strip, f, tile, rows, pairs))

    def dispatch(rows: Word, *args: Word, most: int = tile.rows) -> None:
        fewer = lambda: dispatch(rows, *args, most=most - 1) if most > 1 else None
        f.when(rows.test("eq", most), lambda: f.call(f"strip{most}", *args), fewer)

    f.define("strip", f"rows {parameters}", dispatch)


def _add_pairs(code: Code, a: Value, b: Value, total: Value) -> Value:
    """LLVM makes this a `pmaddwd` and an addition, or with VNNI one `vpdpwssd`."""
    lanes = 2 * total.lanes
    halves = (code.pure("i16", lanes, f"bitcast {x} to <{lanes} x i16>", x) for x in code.alike(a, b))
    terms = code.op("mul", *(code.convert("sext", each, "i32") for each in halves))
    return code.op(
        "add", total, code.op("add", *(code.shuffle(terms, terms, range(n, lanes, 2)) for n in (0, 1)))
    )


def _strip(
    f: Function, tile: RegisterTile, rows: int, pairs: bool,
    a: Word, a_pitch: Word, b: Word, b_pitch: Word, c: Word, c_pitch: Word,
    depth: Word, panels: Word, adds: Word, ahead: Word,
) -> None:  # fmt: skip
    code, lanes, element = f.code, tile.lanes, "i32" if pairs else "float"
    multiply_add = functools.partial(_add_pairs, code) if pairs else functools.partial(code.op, "@fmuladd")
    length, pitch, step = (f.load(ahead, slot) for slot in (2, 3, 4))

    def load(pointer: Value, count: int) -> Value:
        return memory.load(code, Place(pointer, element, count, 1), None, pure=False)

    def multiply(panel: Word, at: Word, offset: int, sums: State) -> State:
        of_b = panel + at * (4 * tile.columns)
        vectors = [load(f.pointer(of_b, 4 * (offset * tile.columns + n * lanes)), lanes) for n in range(2)]
        after: State = []
        for row in range(rows):
            start, further = (a + a_pitch * row, 0) if tile.reads_in_place else (a, row * A_PITCH)
            factor = load(f.pointer(start + at * 4, further + 4 * offset), 1)
            after += [multiply_add(factor, vectors[n], sums[2 * row + n]) for n in range(2)]
        return after

    def one_tile(number: Word) -> None:
        panel, corner = b + number * b_pitch, c + number * (4 * tile.columns)
        for row in range(rows):
            memory.prefetch(code, f.pointer(corner + c_pitch * row), 4 * tile.columns)

        def several(at: Int, state: State) -> State:
            position, end, sums = f.word(state[0]), f.word(state[1]), state[2:]
            memory.prefetch(code, f.pointer(position), 1, cache=2)  # the first is busy with this block
            for offset in range(tile.unrolled):
                sums = multiply(panel, f.word(at), offset, sums)
            done = position.test("sge", end)
            position = (position + step).at_most(end).unless(done, end + pitch - length)
            return [i64(position.value), i64(end.unless(done, end + pitch).value), *sums]

        zeros = [code.splat(constant(0, element), lanes)] * (2 * rows)
        start, whole = [i64(f.load(ahead, slot).value) for slot in range(2)], depth & -tile.unrolled
        position, end, *sums = code.loop(0, whole.value, tile.unrolled, [*start, *zeros], several)
        f.store(ahead, 0, f.word(position))
        f.store(ahead, 1, f.word(end))
        sums = code.loop(whole.value, depth.value, 1, sums, lambda at, s: multiply(panel, f.word(at), 0, s))
        targets = [f.pointer(corner + c_pitch * row, 4 * n * lanes) for row in range(rows) for n in range(2)]
        added = lambda: [
            code.op("add" if pairs else "fadd", each, load(at, lanes)) for each, at in zip(sums, targets)
        ]
        for total, target in zip(code.branch(adds.test("ne", 0), added, lambda: sums), targets):
            memory.store(code, Place(target, element, lanes, 1), total, None)

    f.each(0, panels, 1, one_tile)
