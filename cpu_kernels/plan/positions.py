"""Makes arithmetic on positions cheap: in 32 bits, a register holds twice as many."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Callable
from typing import NamedTuple

import torch

from compilebackend.passes.ir import values
from compilebackend.passes.ir.index import Index, as_index
from compilebackend.passes.ir.nests import Nest, Store
from compilebackend.passes.ir.rewrite import rebuild
from compilebackend.passes.ir.values import Expr

INT32_MAX = 2**31 - 1

# The extremes of these lie at the extremes of their operands.
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": min,
    "max": max,
}


class _Small(NamedTuple):
    value: Expr  # an int32
    low: int
    high: int


def int32_bounds(index: Index) -> tuple[int, int] | None:
    """None unless it is sure to fit."""
    low, high = index.bounds or (None, None)
    fits = isinstance(low, int) and isinstance(high, int) and max(abs(low), abs(high)) < INT32_MAX
    return (low, high) if fits else None  # type: ignore[return-value]


def with_cheap_positions(nest: Nest) -> Nest:
    """Comparisons of positions become conditions, and what fits 32 bits is computed in them."""
    widened: dict[Expr, _Small] = {}

    def small(value: Expr) -> _Small | None:
        bounds = None if (index := _as_index(value)) is None else int32_bounds(index)
        return _Small(value.to(torch.int32), *bounds) if bounds else widened.get(value)

    def visit(value: Expr) -> Expr:
        op, args = value.op, value.args
        operands = args[1:] if op == "where" else args
        if not operands or operands[0].dtype != torch.int64:
            return value
        if op in ("lt", "le") and (a := _as_index(args[0])) and (b := _as_index(args[1])):
            return values.nonneg(b - a - int(op == "lt"))
        found = [each for each in map(small, operands) if each]
        if len(found) < len(operands) or (op, value.dtype) == ("cast", torch.int32):
            return value
        narrow = (*args[: -len(found)], *(each.value for each in found))
        if op in ("lt", "le", "eq", "ne", "cast"):
            return rebuild(value, narrow, ())
        if op in _ARITHMETIC:
            ends = list(itertools.starmap(_ARITHMETIC[op], itertools.product(*(each[1:] for each in found))))
        else:
            ends = [end for each in found for end in each[1:]] if op == "where" else [INT32_MAX]
        if max(map(abs, ends)) >= INT32_MAX:
            return value
        result = _Small(rebuild(value, narrow, ()), min(ends), max(ends))
        widened[wide := result.value.to(torch.int64)] = result
        return wide

    return nest.visited(visit) if nest.has("index") else nest


def without_stand_ins(nest: Nest) -> Nest:
    """Scalar code returns at a bad position before it uses it. A stand-in would delay each address."""

    def visit(value: Expr) -> Expr:
        if value.op != "check" or value.args[0].op != "where" or value.args[0].args[0] is not value.args[1]:
            return value
        return values.check(value.args[0].args[1], value.args[1], value.attr)

    def unmasked(store: Store) -> Store:
        checked = any(value.op == "check" and value.args[1] is store.mask for value in store.index.values)
        return dataclasses.replace(store, mask=None) if checked else store

    nest = nest.visited(visit)
    return dataclasses.replace(nest, stores=tuple(map(unmasked, nest.stores)))


def _as_index(value: Expr) -> Index | None:
    if value.op == "const" and abs(value.number) < INT32_MAX:
        return as_index(value.number)
    return value.index if value.op == "index" else None
