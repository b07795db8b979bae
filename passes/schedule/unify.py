"""Lines up the loops of two nests, so that both can be written over the same axes.

Any pairing of axes computes the same values. The one sought makes the nests' accesses to shared buffers
equal, and legality is checked on the result.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import NamedTuple

from compilebackend.passes.ir.index import ZERO, Index, Var
from compilebackend.passes.ir.nests import Nest
from compilebackend.passes.ir.sizes import Size, exact_div, hint, known_le, product
from compilebackend.passes.schedule.legality import Refusal, Refused


class _Digit(NamedTuple):
    """A part of a variable: `var // unit % extent`."""

    var: Var
    unit: Size
    extent: Size


Pair = tuple[_Digit | None, _Digit | None]


class Unified(NamedTuple):
    first: Nest
    second: Nest
    repeats: tuple[Size, Size]  # how many times each now does its work


class _Pairing:
    def __init__(self, first: Nest, second: Nest) -> None:
        self.free = tuple([_Digit(var, 1, var.extent) for var in n.outer + n.inner] for n in (first, second))
        self.pairs: list[Pair] = []

    def _cut(self, side: int, digit: _Digit, fine: Size | None) -> bool:
        """Makes two digits of one, if `fine` is a proper factor of its extent."""
        coarse = None if fine is None or not known_le(2, fine) else exact_div(digit.extent, fine)
        if fine is None or coarse is None or coarse == 1:
            return False
        at = self.free[side].index(digit)
        self.free[side][at : at + 1] = (
            _Digit(digit.var, digit.unit * fine, coarse),
            digit._replace(extent=fine),
        )
        return True

    def _join(self, a: _Digit, b: _Digit) -> bool:
        """Pairs two digits whose fastest ends meet, or cuts the longer. False if neither can be done."""
        if a.extent != b.extent:
            return self._cut(0, a, b.extent) or self._cut(1, b, a.extent)
        self.free[0].remove(a)
        self.free[1].remove(b)
        self.pairs.append((a, b))
        return True

    def _by_stride_once(self, first: Index, second: Index) -> bool:
        for a in self.free[0]:
            if (step := first.factor(a.var) * a.unit) == 0:
                continue
            for b in self.free[1]:
                if (other := second.factor(b.var) * b.unit) == 0:
                    continue
                if step == other and self._join(a, b):
                    return True
                if self._cut(0, a, exact_div(other, step)) or self._cut(1, b, exact_div(step, other)):
                    return True
        return False

    def by_stride(self, first: Index, second: Index) -> None:
        while self._by_stride_once(first, second):
            pass

    def by_order(self, first: Callable[[_Digit], bool], second: Callable[[_Digit], bool]) -> None:
        """Pairs all the chosen digits, if both sides have as many points."""
        while True:
            a, b = list(filter(first, self.free[0])), list(filter(second, self.free[1]))
            if not (a and b) or product(d.extent for d in a) != product(d.extent for d in b):
                return
            if not self._join(a[-1], b[-1]):
                return


def unify(first: Nest, second: Nest, anchors: Iterable[tuple[Index, Index]]) -> Unified:
    """`anchors` are indices at which the two access one buffer, the most important first."""
    pairing = _Pairing(first, second)
    for anchor in anchors:
        if all(pairing.free):
            pairing.by_stride(*anchor)
    outer, inner = (lambda digit: not digit.var.inner), (lambda digit: digit.var.inner)
    pairing.by_order(inner, inner)
    pairing.by_order(outer, outer)
    if bool(first.inner) != bool(second.inner):
        pairing.by_order(*((inner, outer) if first.inner else (outer, inner)))

    nests = (first, second)
    pairs = [*pairing.pairs, *((a, None) for a in pairing.free[0]), *((None, b) for b in pairing.free[1])]
    host = int(not first.inner and bool(second.inner))
    rank = {var: position for position, var in enumerate(nests[host].outer + nests[host].inner)}
    pairs.sort(key=lambda pair: _place(pair[host], rank))
    loops: tuple[list[Var], list[Var]] = ([], [])
    mappings: tuple[dict[Var, Index], dict[Var, Index]] = ({}, {})
    missed: tuple[list[Var], list[Var]] = ([], [])
    for pair in pairs:
        kinds = {bool(digit and digit.var.inner) for digit, nest in zip(pair, nests) if nest.inner}
        if len(kinds) > 1:
            raise Refused(Refusal.AXES)
        is_inner = True in kinds
        var = Var(len(loops[is_inner]), next(digit.extent for digit in pair if digit), is_inner)
        loops[is_inner].append(var)
        for digit, mapping, absent in zip(pair, mappings, missed):
            if digit is None:
                absent.append(var)
            else:
                mapping[digit.var] = mapping.get(digit.var, ZERO) + var.index * digit.unit
    if len(loops[1]) > 1 and (first.has("scan") or second.has("scan")):
        raise Refused(Refusal.SCAN)

    enters = [not n.inner and any(var not in absent for var in loops[1]) for n, absent in zip(nests, missed)]
    repeats = [product(v.extent for v in absent if e or not v.inner) for e, absent in zip(enters, missed)]
    if 1 not in repeats or not all(isinstance(count, int) for count in repeats):
        raise Refused(Refusal.AXES)
    first, second = (_moved(*details, *loops) for details in zip(nests, mappings, enters))
    return Unified(first, second, (repeats[0], repeats[1]))


def _place(digit: _Digit | None, rank: dict[Var, int]) -> tuple[int, int]:
    return (-1, 0) if digit is None else (rank[digit.var], -hint(digit.unit))


def _moved(nest: Nest, mapping: dict[Var, Index], enters: bool, outer: list[Var], inner: list[Var]) -> Nest:
    nest = nest.over(outer, inner, mapping)
    if not enters:
        return nest
    return dataclasses.replace(nest, stores=tuple(dataclasses.replace(s, inner=True) for s in nest.stores))
