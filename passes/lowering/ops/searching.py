"""Operators that find where a value belongs: in a sorted list, in a set, in a bin or in a run."""

from __future__ import annotations

import math
from typing import Any

import torch

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.index import Index, flatten
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.values import Expr, Fault, where
from compilebackend.passes.lowering.builder import Body, Builder
from compilebackend.passes.lowering.ops import formulas as f
from compilebackend.passes.lowering.ops.indexing import checked
from compilebackend.passes.lowering.ops.pointwise import common_dtype
from compilebackend.passes.lowering.ops.scatters import accumulator, ranks, scatter_into
from compilebackend.passes.lowering.registry import Unsupported, lowers, require

MAX_COMPARED_SET = 64  # elements: beyond this, ATen's sort beats comparing with each


@lowers("searchsorted.Tensor searchsorted.Scalar")
def searchsorted(
    cx: Builder, rows: Array, x: Any, narrow: bool, right: bool, side: str | None, order: Array | None
) -> Array:
    """A binary search, unrolled. It probes as eager does, so it agrees on NaN and on unsorted rows too."""
    length, dtype = rows.shape[-1], common_dtype(cx.fake_args[:2])
    if not isinstance(length, int):
        raise Unsupported("a search among a symbolic number of elements")

    def element(at: list[Index]) -> Expr:
        row, value = at[: rows.rank - 1], values.rounded(cx.value(x, dtype, at), dtype)
        start, end = values.const(0, cx.out.dtype), values.const(length, cx.out.dtype)
        for _ in range(length.bit_length()):
            middle = start + ((end - start) >> 1)
            coord = values.as_coordinate(f.minimum(middle, length - 1).to(torch.int64), length)
            coord = coord if order is None else checked(order.at([*row, coord]), length)[0]
            probe = values.rounded(rows.at([*row, coord]), dtype)
            before = (probe > value if right or side == "right" else probe >= value) | start.eq(end)
            start, end = where(before, start, middle + 1), where(before, middle, end)
        return start

    return cx.result(element)


@lowers("bucketize.Tensor bucketize.Scalar")
def bucketize(cx: Builder, x: Any, boundaries: Array, narrow: bool, right: bool) -> Array:
    require(boundaries.rank == 1, "boundaries of several dimensions")
    return searchsorted(cx, boundaries, x, narrow, right, None, None)


@lowers("isin")
def isin(cx: Builder, x: Any, members: Any, unique: bool, invert: bool) -> Array:
    dtype, count = common_dtype(cx.fake_args[:2]), members.numel if isinstance(members, Array) else 1
    members = members.reshape([count]) if isinstance(members, Array) else members
    require(isinstance(count, int) and count <= MAX_COMPARED_SET, "a set that may be large")
    exactly = lambda operand, at: values.rounded(cx.value(operand, dtype, at), dtype)
    matches = lambda at: exactly(x, at[:-1]).eq(exactly(members, at[-1:]))
    found = cx.reduce("max", [*cx.out.shape, count], [len(cx.out.shape)], matches)[0].reshape(cx.out.shape)
    return cx.result(lambda at: found.at(at) ^ invert)


def run_numbers(cx: Builder, runs: Size, start: Body, length: Size) -> Array:
    """Which run each of `length` elements is in, given where each run starts. The first starts at 0."""

    def mark(at: list[Index]) -> tuple:
        coord, ok = checked(start(at), length + 1, fault=Fault.COUNT)
        return [coord], 1, ok

    marks = scatter_into(cx, accumulator(cx, [length + 1], torch.int64), [runs], "add", mark)
    begun = cx.scan("sum", [length], 0, torch.int64, marks.at)
    return cx.compute([length], torch.int64, lambda at: begun.at(at) - 1)


@lowers("repeat_interleave.Tensor")
def repeat_interleave(cx: Builder, counts: Array, length: Size) -> Array:
    require(counts.rank == 1 and sizes.known_le(1, counts.numel), "counts that may be empty")
    require(counts.dtype in (torch.int32, torch.int64), "counts that are no indices")
    ends = cx.scan("sum", counts.shape, 0, torch.int64, counts.at)

    def start(at: list[Index]) -> Expr:
        ok = (counts.at(at) >= 0) & ends.at([counts.numel - 1]).eq(length)
        return values.check(ends.at(at) - counts.at(at).to(torch.int64), ok, Fault.COUNT)

    return run_numbers(cx, counts.numel, start, length)


@lowers("nonzero_static.default")
def nonzero_static(cx: Builder, x: Array, size: Size, fill: Any) -> Array:
    require(x.rank, "a tensor with no coordinates")
    chosen = cx.compute(x.shape, torch.bool, lambda at: x.at(at).ne(0))
    rank, steps = ranks(cx, chosen, x.shape), sizes.dense_strides(x.shape)

    def write(at: list[Index]) -> tuple:
        kept = chosen.at(at) & (rank(at) < size)
        return [values.as_coordinate(where(kept, rank(at), 0), size)], flatten(at, steps), kept

    places = cx.scatter(cx.compute([size], torch.int64, lambda _: -1), x.shape, "set", write)  # none collide

    def element(at: list[Index]) -> Expr:
        place, result = places.at(at[:1]), cx.value(fill, torch.int64)
        for dim, (step, extent) in enumerate(zip(steps, x.shape)):
            divisor, modulus = (f.maximum(cx.value(each, torch.int64), 1) for each in (step, extent))
            coordinate = values.apply("irem", values.apply("idiv", place, divisor), modulus)
            result = where((place >= 0) & values.index_value(at[1]).eq(dim), coordinate, result)
        return result

    return cx.result(element)


def _range_of(cx: Builder, x: Array) -> list[Expr]:
    """Of a histogram that was given none."""
    require(x.dtype.is_floating_point and sizes.known_le(1, x.numel), "the range of integers, or of nothing")
    low, high = (cx.reduce(op, x.shape, range(x.rank), x.at)[0].at([0] * x.rank) for op in ("min", "max"))
    low = values.check(low, (abs(low) < math.inf) & (abs(high) < math.inf), Fault.RANGE)
    return [where(low.eq(high), end + step, end) for end, step in ((low, -1), (high, 1))]


@lowers("histc.default")
def histc(cx: Builder, x: Array, bins: int, low: Any, high: Any) -> Array:
    given = all(isinstance(end, (int, float)) and math.isfinite(end) for end in (low, high))
    require(given and (low < high or low == high == 0) and bins > 0, "a range that may be empty")
    floats = x.dtype in (torch.float32, torch.float64)
    require(floats or (cx.device.type != "cpu" and x.dtype in values.INTEGERS), f"a histogram of {x.dtype}")
    ends = [values.const(end, x.dtype if floats else torch.int64) for end in (low, high)]
    first, last = ends if low < high else _range_of(cx, x)

    def count(at: list[Index]) -> tuple:
        value = x.at(at).to(first.dtype)
        inside = (value >= first) & (value <= last)
        place = f.divide(where(inside, value - first, 0) * bins, last - first, "trunc").to(torch.int64)
        return [values.as_coordinate(f.minimum(f.maximum(place, 0), bins - 1), bins)], 1, inside

    return scatter_into(cx, accumulator(cx, [bins], torch.int64), x.shape, "add", count)
