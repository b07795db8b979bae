"""Decides the comparisons of integers that their ranges settle, such as the check of a clamped index."""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch

from compilebackend.passes.ir import values
from compilebackend.passes.ir.values import Expr, postorder

Range = tuple[int, int]  # both ends included

# Each has its extremes at the corners of its operands' ranges.
_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
    "max": max,
    "min": min,
}


def _chosen(condition: Expr, holds: bool, value: Expr, known: dict[Expr, Range]) -> Range:
    """Of `value` where the condition is `holds`, which bounds it if that compares it, as a clamp does."""
    low, high = known[value]
    if condition.op not in ("lt", "le") or value not in condition.args:
        return low, high
    lesser, greater = condition.args if holds else condition.args[::-1]
    return (low, min(high, known[greater][1])) if value is lesser else (max(low, known[lesser][0]), high)


def _range(value: Expr, known: dict[Expr, Range]) -> Range | None:
    op, (a, b, *_) = value.op, [*map(known.get, value.args), None, None]
    if op == "const":
        return value.number, value.number
    if op == "index":
        low, high = value.index.bounds or (None, None)
        return (low, high) if isinstance(low, int) and isinstance(high, int) else None
    if op in ("cast", "check"):
        return a
    if op == "where":
        condition, *choices = value.args
        lows, highs = zip(*(_chosen(condition, not at, each, known) for at, each in enumerate(choices)))
        return min(lows), max(highs)
    if not (a and b):
        return None
    if op in _MONOTONIC or (op == "shr" and 0 <= b[0] <= b[1] < 64):
        corners = [_MONOTONIC.get(op, operator.rshift)(x, y) for x in a for y in b]
        return min(corners), max(corners)
    if op == "and" and a[0] == a[1] and b[0] == b[1]:
        return a[0] & b[0], a[0] & b[0]
    return (0, b[1]) if op == "and" and b[0] >= 0 else None


def decided(comparison: Expr) -> Expr:
    """For a `Rewriter` to visit with."""
    if comparison.op not in ("lt", "le") or comparison.args[0].dtype not in values.INTEGERS:
        return comparison
    known: dict[Expr, Range] = {}
    for value in postorder(comparison.args):
        if value.dtype in values.INTEGERS:
            limits, found = torch.iinfo(value.dtype), _range(value, known)
            fits = found and limits.min <= found[0] and found[1] <= limits.max  # or else it may wrap
            known[value] = found if found and fits else (limits.min, limits.max)
    a, b = map(known.__getitem__, comparison.args)
    answers = {getattr(operator, comparison.op)(x, y) for x in a for y in b}
    return values.const(answers.pop(), torch.bool) if len(answers) == 1 else comparison
