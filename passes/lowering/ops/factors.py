"""The parts of a matrix that the library has factorised."""

from __future__ import annotations

import torch

from compilebackend.passes.ir import values
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.index import Index
from compilebackend.passes.ir.values import Expr, Fault, where
from compilebackend.passes.lowering.builder import Builder
from compilebackend.passes.lowering.registry import lowers, require

MAX_SWAPS = 32  # they are unrolled


@lowers("lu_unpack.default")
def lu_unpack(cx: Builder, both: Array, pivots: Array, wants_data: bool, wants_pivots: bool) -> list[Array]:
    rows, swaps = both.shape[-2], cx.outs[1].shape[-1]
    require(wants_data and wants_pivots, "only some of its results")
    require(isinstance(swaps, int) and swaps <= MAX_SWAPS, "a matrix that may be large")
    require(pivots.shape == (*both.shape[:-2], swaps), "pivots of another shape")

    def destination(at: list[Index]) -> Expr:
        row = values.index_value(at[-2])
        for step in range(swaps):
            other = pivots.at([*at[:-2], step]).to(row.dtype) - 1
            other = values.check(other, (other >= 0) & (other < rows), Fault.PIVOT)
            row = where(row.eq(step), other, where(row.eq(other), step, row))
        return row

    moved = cx.compute([*both.shape[:-1], 1], torch.int64, destination)
    is_upper = lambda at: values.nonneg(at[-1] - at[-2])
    return [
        cx.result(lambda at: moved.at(at).eq(values.index_value(at[-1]))),
        cx.result(
            lambda at: where(is_upper(at), values.nonneg(at[-2] - at[-1]).to(both.dtype), both.at(at)), 1
        ),
        cx.result(lambda at: where(is_upper(at), both.at(at), 0), 2),
    ]
