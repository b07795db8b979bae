"""Which of a tile's totals share a pass, and the rescaling rule that lets one share its maximum's.

The sum of g * exp(x - peak) * h, where h is the same for all terms, can be taken while the peak is still
rising: whenever that moves, multiply the sum so far by exp(old - new), and multiply by h at the end.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from compilebackend.passes.ir import values
from compilebackend.passes.ir.index import INNER
from compilebackend.passes.ir.nests import Store
from compilebackend.passes.ir.reducers import softmax_shift
from compilebackend.passes.ir.tiles import Tile
from compilebackend.passes.ir.values import Expr, apply, postorder

Factor = tuple[str, Expr]  # "mul" or "div", and by what


class _Summand(NamedTuple):
    peak: Expr
    shift: Expr  # what the formula subtracts: the peak, or its `softmax_shift`
    varying: list[Factor]
    common: list[Factor]


def _factors(value: Expr, dtype: torch.dtype | None) -> Iterator[Factor]:
    """Without roundings to `dtype`, since their product is rounded to it anyway."""
    if value.op == "round" and value.attr == dtype:
        yield from _factors(value.args[0], dtype)
    elif value.op in ("mul", "div"):
        yield from _factors(value.args[0], dtype)
        yield from _factors(value.args[1], dtype) if value.op == "mul" else [("div", value.args[1])]
    else:
        yield "mul", value


def _summand(total: Expr) -> _Summand | None:
    if total.attr != ("sum", 0) and (total.op != "dot" or len(total.args) != 2):
        return None
    factors = list(_factors(total.args[0], total.attr.dtype if total.op == "dot" else None))
    for at, (op, power) in enumerate(factors):
        if op == "mul" and power.op == "exp" and power.args[0].op == "sub":
            (x, shift), others = power.args[0].args, factors[:at] + factors[at + 1 :]
            peak, varying = values.reduce("max", [x]), [each for each in others if each[1].free & INNER]
            if shift in (peak, softmax_shift(peak)) and peak not in postorder(each for _, each in varying):
                return _Summand(peak, shift, varying, [each for each in others if each not in varying])
    return None


def _times(value: Expr, factors: Iterable[Factor]) -> Expr:
    return functools.reduce(lambda product, factor: apply(factor[0], product, factor[1]), factors, value)


def rescalable(total: Expr) -> Expr:
    """The same value, in the form that can share a pass with its peak, if it has one."""
    if (summand := _summand(total)) is None:
        return total
    peak, shift, varying, common = summand
    term = _times(apply("exp", peak.args[0] - softmax_shift(peak)), varying)
    if shift is peak:  # this is 1, unless the peak is infinite, and then it brings eager's NaN
        common = [("mul", apply("exp", softmax_shift(peak) - peak)), *common]
    return _times(Expr(total.op, total.dtype, (term, *total.args[1:]), total.attr), common)


class TilePass(NamedTuple):
    totals: dict[Expr, Expr | None]  # each with the peak that rescales it, which comes earlier
    stores: list[Store]  # at each streamed point
    alarms: list[Expr]  # those that are known after it


def tile_passes(tile: Tile) -> list[TilePass]:
    after: dict[Expr, int] = {}  # the number of passes that each value waits for
    peaks: dict[Expr, Expr] = {}
    latest = lambda parts: max((after[each] for each in parts), default=0)
    for value in tile.values:
        after[value] = latest(value.children) + tile.is_total(value)
        found = _summand(value) if tile.is_total(value) else None
        if found and found.shift is not found.peak and not found.common:
            others = [each for each in postorder(f for _, f in found.varying) if each in after]
            if latest([*others, *value.args[1:]]) < after[found.peak]:
                after[value], peaks[value] = after[found.peak], found.peak
    totals = [value for value in tile.values if tile.is_total(value)]
    stores = {store: latest(store.roots) + 1 for store in tile.stores if store.inner}
    return [
        TilePass(
            {total: peaks.get(total) for total in totals if after[total] == number},
            [store for store, own in stores.items() if own == number],
            [alarm for alarm in tile.alarms if after[alarm] <= number],
        )
        for number in range(1, max([latest(totals), *stores.values()]) + 1)
    ]
