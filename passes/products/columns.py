"""Computes, before a loop over blocks, the first and the last column that each row can see."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence

import torch

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import Div, Index, Var, as_index
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.steps import Strided
from compilebackend.passes.ir.values import Expr, postorder, where
from compilebackend.passes.lowering.builder import Builder
from compilebackend.passes.products.hidden import LIMIT

MAX_FOLDED = 1 << 30  # a larger constant might make an index wrap where the value did not


def on_positions(value: Expr) -> Expr:
    """Turns arithmetic and comparisons on positions into indices, which the emitters can reason about."""
    if value.op not in ("add", "sub", "lt", "le") or value.args[0].dtype != torch.int64:
        return value
    if not all(
        arg.op == "index" or (arg.op == "const" and abs(arg.number) < MAX_FOLDED) for arg in value.args
    ):
        return value
    a, b = (arg.index if arg.op == "index" else as_index(arg.number) for arg in value.args)
    if value.op in ("add", "sub"):
        return values.index_value(a + b if value.op == "add" else a - b)
    return values.nonneg(b - a - int(value.op == "lt"))


def is_unusual(value: Expr) -> Expr:
    return ~(abs(value) < LIMIT)


def _has_unusual(cx: Builder, x: Array) -> Expr:
    (found,) = cx.reduce("max", x.shape, range(x.rank), lambda at: is_unusual(x.at(at)).to(torch.int32))
    return found.reshape([]).at(()).ne(0)


def _conditions(value: Expr, holds: bool = True) -> Iterator[Index | None]:
    """Forms that are all at least 0 just where `value` is `holds`. None stands for any other condition."""
    if value.op == "nonneg":
        yield value.index if holds else -1 - value.index
    elif value.op == "xor" and value.args[1] is values.TRUE:
        yield from _conditions(value.args[0], not holds)
    elif value.op == ("and" if holds else "or"):
        for arg in value.args:
            yield from _conditions(arg, holds)
    elif value is not values.const(holds, torch.bool):
        yield None


def _by_formula(visible: Expr, column: Var) -> tuple[Expr, Expr] | None:
    """For a mask that is linear in the positions, at no cost for each column."""
    first, last = [values.index_value(0)], [values.index_value(column.extent - 1)]
    for form in _conditions(visible):
        if form is None or (slope := form.stride(column)) not in (1, -1):
            return None
        rest = form - column.index * slope  # type: ignore[operator]
        (first if slope == 1 else last).append(values.index_value(rest * -slope))  # type: ignore[operator]
    fold = lambda op, items: functools.reduce(functools.partial(values.apply, op), items)
    return fold("max", first), fold("min", last)


def _matrices_alike(visible: Expr, batch: Var) -> Size:
    """How many in a row have the same mask, as the heads of one sequence do. It divides the batch."""
    terms = (term for value in postorder([visible]) for index in value.indices for term in index.terms)
    atoms = {atom for atom, _ in terms if atom.free & batch.free and not atom.values}
    steps = {atom.by if isinstance(atom, Div) and atom.of is batch.index else 1 for atom in atoms}
    step = batch.extent if not visible.free & batch.free else steps.pop() if len(steps) == 1 else 1
    return 1 if sizes.exact_div(batch.extent, step) is None else step


def visible_columns(
    cx: Builder, visible: Expr, over: Sequence[Var], trusted: Sequence[Buffer], by_batch: bool = False
) -> list[Strided]:
    """A row that sees none gets them all, and so does every row if a `trusted` buffer is unusual.

    The bounds hold for the whole batch, or with `by_batch` there is a row of them for each equal part of it.
    """
    (batch, row, column), visible = over, Rewriter(visit=on_positions)(visible)
    step, end = _matrices_alike(visible, batch), column.extent - 1
    shape = [sizes.ceil_div(batch.extent, step), row.extent, column.extent]
    placed = lambda value, at: Rewriter({batch: at[0] * step, row: at[1], column: at[2]})(value)
    if formulas := _by_formula(visible, column):
        first, last = (
            cx.compute([*shape[:2], 1], torch.int64, functools.partial(placed, f)) for f in formulas
        )
    else:
        position = values.index_value(column.index).to(torch.int32 if isinstance(end, int) else torch.int64)
        first, last = (
            cx.reduce(how, shape, [2], functools.partial(placed, where(visible, position, none)))[0]
            for how, none in (("min", end), ("max", -1))
        )
    odd = functools.reduce(operator.or_, (_has_unusual(cx, Array.of(each)) for each in trusted), values.FALSE)
    ends = []
    for how, x, limit in (("min", first, 0), ("max", last, end)):
        own = lambda at, x=x, limit=limit: where((last.at(at) < first.at(at)) | odd, limit, x.at(at))
        result = cx.compute(x.shape, x.dtype, own) if by_batch else cx.reduce(how, x.shape, [0], own)[0]
        cx.fix(result.buffer)
        ends.append(Strided(result.reshape(shape[not by_batch : 2])))
    return ends
