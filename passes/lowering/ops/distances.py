"""Distances between the rows of matrices."""

from __future__ import annotations

import math
from typing import Any

import torch

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.index import Index
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.values import Expr, apply, const, where
from compilebackend.passes.lowering.builder import Body, Builder
from compilebackend.passes.lowering.ops import formulas as f
from compilebackend.passes.lowering.registry import lowers, require


def _norms(cx: Builder, width: Size, difference: Body, order: Any, skips_nan: bool) -> Array:
    """Of `difference(position in the result, column)`. Only an infinite order `skips_nan`."""
    require(cx.out.dtype in (torch.float32, torch.float64), "a dtype that eager refuses")
    require(isinstance(order, (int, float)) and order >= 0, "an order that may be negative")
    require(sizes.known_le(1, width), "rows that may be empty")

    def term(at: list[Index]) -> Expr:
        size = abs(difference(at))
        if order == math.inf:
            return where(f.isnan(size), 0, size) if skips_nan else size
        return f.power(size, const(order, size.dtype)) if order else where(size > 0, 1, size)

    shape, reducer = cx.out.shape, "max" if order == math.inf else "sum"
    totals = cx.reduce(reducer, [*shape, width], [len(shape)], term)[0].reshape(shape)
    root = const(1 / order if 0 < order < math.inf else 1, cx.out.dtype)
    return cx.result(lambda at: f.power(totals.at(at), root))


@lowers("_cdist_forward")
def cdist(cx: Builder, a: Array, b: Array, order: Any, mode: Any) -> Array:
    require(a.dtype == b.dtype, "operands of dtypes that eager refuses")
    difference = lambda at: a.at([*at[:-2], at[-1]]) - b.at([*at[:-3], *at[-2:]])
    return _norms(cx, a.shape[-1], difference, order, skips_nan=True)


@lowers("_pdist_forward")
def pdist(cx: Builder, x: Array, order: Any) -> Array:
    """Its results are the upper triangle of `cdist`, row by row."""
    count, layout = x.shape[0], x.layout()
    require(layout is None or layout[0][-1] == 1, "columns with gaps, which eager refuses")

    def first_row(at: list[Index]) -> Expr:
        middle = cx.value(count, torch.float64) - 0.5
        rest = middle * middle - 2 * cx.value(at[0], torch.float64) - 1
        return (middle - apply("sqrt", rest)).to(torch.int64)

    firsts = cx.compute(cx.out.shape, torch.int64, first_row)

    def difference(at: list[Index]) -> Expr:
        first = firsts.at(at[:1])
        second = values.index_value(at[0]) + ((first * (first + 3)) >> 1) + 1 - first * count
        a, b = (x.at([values.as_coordinate(each, count), at[1]]) for each in (first, second))
        return a - b

    return _norms(cx, x.shape[1], difference, order, skips_nan=cx.device.type != "cpu")
