"""Sorts integers in scratch memory with a bitonic network, whose every exchange puts the lesser first."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import torch

from compilebackend.cpu_kernels.llvm import arithmetic, memory
from compilebackend.cpu_kernels.llvm.code import Code, Int, State, Value, i64
from compilebackend.cpu_kernels.llvm.memory import Place
from compilebackend.passes.ir.reducers import neutral

REGISTERS = 4  # in one vector, within which exchanges need no memory
SPARE_ELEMENTS = 64  # after the last, which `sort` overwrites: one vector at its widest


def _distances(count: int) -> list[int]:
    """In each step, the elements at `i` and `i ^ distance` meet. So those past the end need not exist."""
    merges = range(1, (count - 1).bit_length() + 1)
    return [each for n in merges for each in [(1 << n) - 1, *(1 << bit for bit in reversed(range(n - 1)))]]


def sort(code: Code, scratch: Value, dtype: torch.dtype, count: int, rows: int) -> None:
    """Of `rows` that are interleaved, which is a power of two, and have `count` elements each."""
    total = count * rows
    lanes = min(REGISTERS * code.host.vector_bytes // dtype.itemsize, 1 << (total - 1).bit_length())
    network = _Network(code, scratch, arithmetic.element_of(dtype), lanes, -(-total // lanes))
    if total % lanes:
        memory.store(code, network.place(total), arithmetic.literal(neutral("min", dtype)), None)
    steps = [distance * rows for distance in _distances(count)]
    for within, group in itertools.groupby(steps, lambda distance: distance < lanes):
        if within:
            code.loop(0, network.vectors, 1, [], functools.partial(network.within, [*group]))
        else:
            for distance in group:
                network.between(distance)


class _Network:
    def __init__(self, code: Code, scratch: Value, element: str, lanes: int, vectors: int) -> None:
        self.code, self.scratch, self.lanes, self.vectors = code, scratch, lanes, vectors
        self.element = element

    def place(self, position: Int) -> Place:
        return Place(self.code.offset(self.scratch, self.element, position), self.element, self.lanes, 1)

    def _vector(self, number: Int) -> Place:
        return self.place(self.code.integer("mul", number, self.lanes))

    def _partners(self, value: Value, distance: int) -> Value:
        picks = [lane ^ distance % self.lanes for lane in range(self.lanes)]
        return self.code.shuffle(value, value, picks) if picks[0] else value

    def within(self, distances: Sequence[int], number: Int, state: State) -> State:
        code, lanes = self.code, self.lanes
        value = memory.load(code, self._vector(number), None, pure=False)
        for distance in distances:
            low, high = (code.op(op, value, self._partners(value, distance)) for op in ("@smin", "@smax"))
            value = code.shuffle(low, high, (at + lanes * (at ^ distance < at) for at in range(lanes)))
        memory.store(code, self._vector(number), value, None)
        return state

    def between(self, distance: int) -> None:
        code, apart = self.code, distance // self.lanes
        top = 1 << apart.bit_length() - 1  # the bit that the later vector of each pair has

        def exchange(pair: Int, state: State) -> State:
            later = code.integer("add", code.integer("add", pair, top), code.integer("and", pair, -top))
            places = self._vector(code.op("xor", i64(later), i64(apart))), self._vector(later)
            low, high = (memory.load(code, place, None, pure=False) for place in places)
            high = self._partners(high, distance)
            memory.store(code, places[0], code.op("@smin", low, high), None)
            memory.store(code, places[1], self._partners(code.op("@smax", low, high), distance), None)
            return state

        code.loop(0, sum(bool(number & top) for number in range(self.vectors)), 1, [], exchange)
