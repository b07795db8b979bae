"""Finds the stretches of a nest in which its conditions on positions hold still, so that masks can go.

A padded tensor has one such case, its interior. A concatenation has one for each piece.
"""

from __future__ import annotations

import bisect
import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from compilebackend.passes.ir import values
from compilebackend.passes.ir.index import INNER, Div, Index, Mod, Var
from compilebackend.passes.ir.nests import Nest
from compilebackend.passes.ir.rewrite import rebuild
from compilebackend.passes.ir.sizes import hint
from compilebackend.passes.ir.values import FALSE, TRUE, Expr

SAMPLES = 48  # points of the nest, at its size hints
MIN_SHARE = 1 / 8  # of the points: a rarer case does not repay its own copy of the loop
MAX_COPIED_VALUES = 600  # over all cases, which bounds the compile time
MIN_POINTS = 2048

# True, but only inside a case's loop: it keeps what a condition guarded from being hoisted out of there.
INSIDE = values.scalar("inside the case", torch.bool)

Coordinates = Mapping[Var, int]


@dataclasses.dataclass(frozen=True)
class LoopCase:
    holds: tuple[Index, ...]  # it is wherever none of these is negative
    simpler: Mapping[Expr, Expr]  # what values come to there
    typical: range  # of the vector axis

    def covered(self, width: int, alignment: int) -> int:
        """How much of the typical stretch whole vectors fill."""
        start = -(-self.typical.start // alignment) * alignment
        return max(self.typical.stop - start, 0) // width * width


def cases_of(nest: Nest, axis: Var | None, lanes: int) -> tuple[LoopCase, ...]:
    points = nest.outer_size * nest.inner_size
    if axis is None or hint(points) == 0 or (isinstance(points, int) and points < MIN_POINTS):
        return ()
    if axis.inner and nest.has("scan"):  # the stretches run in any order
        return ()
    conditions = [value for value in nest.values if value.op == "nonneg" and _is_decidable(value.index, axis)]
    if not conditions:
        return ()
    seen: dict[tuple[bool, ...], list[Coordinates]] = defaultdict(list)
    for sample in _samples(nest.outer + nest.inner):
        seen[tuple(_evaluate(each.index, sample) >= 0 for each in conditions)].append(sample)
    found = []
    for truths, samples in sorted(seen.items(), key=lambda item: -len(item[1])):
        if len(samples) >= MIN_SHARE * SAMPLES:
            holds = tuple(c.index if truth else -1 - c.index for c, truth in zip(conditions, truths))
            simpler = _simplified(nest, axis, dict(zip(conditions, truths)))
            found.append(LoopCase(holds, simpler, _stretch(holds, axis, samples[0])))
    useful = [case for case in found if case.covered(lanes, lanes)]
    return tuple(useful[: MAX_COPIED_VALUES // len(nest.values)])


def _is_decidable(index: Index, axis: Var) -> bool:
    """Whether the loop along `axis` can tell beforehand where it changes its sign."""
    return not index.values and isinstance(index.stride(axis), int) and (axis.inner or not index.free & INNER)


def _samples(loops: Sequence[Var]) -> list[Coordinates]:
    """Evenly spread, since the multiples of unrelated irrational numbers are."""
    steps = [math.pi ** (1 + 1 / (2 + position)) for position in range(len(loops))]
    return [
        {var: int((0.5 + n * step) % 1 * hint(var.extent)) for var, step in zip(loops, steps)}
        for n in range(SAMPLES)
    ]


def _evaluate(index: Index, at: Coordinates) -> int:
    total = hint(index.offset)
    for atom, factor in index.terms:
        if isinstance(atom, (Div, Mod)):
            term = divmod(_evaluate(atom.of, at), max(hint(atom.by), 1))[isinstance(atom, Mod)]
        else:
            assert isinstance(atom, Var)
            term = at[atom]
        total += term * hint(factor)
    return total


def _stretch(holds: Sequence[Index], axis: Var, sample: Coordinates) -> range:
    inside = lambda coord: all(_evaluate(index, {**sample, axis: coord}) >= 0 for index in holds)
    line = range(hint(axis.extent))
    start = bisect.bisect_left(line, True, 0, sample[axis], key=inside)
    return range(start, bisect.bisect_left(line, True, sample[axis], key=lambda coord: not inside(coord)))


def _simplified(nest: Nest, axis: Var, truths: Mapping[Expr, bool]) -> dict[Expr, Expr]:
    decided = {condition: TRUE if truth else FALSE for condition, truth in truths.items()}
    simpler = dict(decided)
    checking: set[Expr] = set()
    for value in nest.values:
        if value.op == "check" or not checking.isdisjoint(value.children):
            checking.add(value)
        if value.op in ("reduce", "scan") or decided.keys().isdisjoint(value.args):
            continue
        new = rebuild(value, tuple(decided.get(arg, arg) for arg in value.args), value.indices)
        if any(arg in checking and arg is not new and arg not in new.children for arg in value.args):
            continue  # eager checks the elements that `where` drops
        simpler[value] = new
        if new is TRUE or new is FALSE:
            decided[value] = new
    for value in nest.values:
        if value.op == "check":
            simpler[value] = values.check(value.args[0], value.args[1] | ~INSIDE, value.attr)
        elif value.op == "load" and value.children and value.index.factor(axis) == 0:
            mask = INSIDE if value.mask is None else value.mask & INSIDE
            simpler[value] = values.access("load", value.buffer, value.index, mask)
    return simpler
