"""Lookups in a table of rows, alone or pooled in bags, and the gradients of the table."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import Array, identity
from compilebackend.passes.ir.index import Index
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.values import TRUE, Expr, Fault, where
from compilebackend.passes.lowering.builder import Body, Builder
from compilebackend.passes.lowering.ops import formulas as f
from compilebackend.passes.lowering.ops.indexing import checked, gathered
from compilebackend.passes.lowering.ops.reductions import power_sum
from compilebackend.passes.lowering.ops.scatters import accumulator, index_put, scatter_add, scatter_into
from compilebackend.passes.lowering.ops.searching import run_numbers
from compilebackend.passes.lowering.registry import Unsupported, lowers, require

SUM, MEAN, MAX = range(3)  # ATen's numbers for a bag's `mode`
RENORM_SLACK = 1e-7  # as in eager
FEW_ROWS = 4  # table rows per index, from which three passes over the indices beat two over the table


def _entry(table: Array, row: Expr, column: Index) -> Expr:
    coord, ok = checked(row, table.shape[0])
    return gathered(table, [coord, column], ok)


def _is_used(cx: Builder, row: Expr, padding: Size) -> Expr:
    return TRUE if padding == -1 else row.to(torch.int64).ne(cx.value(padding, torch.int64))


@lowers("embedding")
def embedding(cx: Builder, table: Array, index: Array, *_: Any) -> Array:
    return cx.result(lambda at: _entry(table, index.at(at[:-1]), at[-1]))


@lowers("embedding_renorm.default")
def embedding_renorm(cx: Builder, table: Array, index: Array, limit: Any, order: Any) -> Array:
    """A row that is named twice gets the same values twice."""
    require(isinstance(order, (int, float)) and 0 < order < math.inf, "a norm that is no sum of powers")
    require(table.rank == 2 and table.dtype in (torch.float32, torch.float64), "not a matrix of wide floats")
    require(index.dtype in (torch.int32, torch.int64), "positions that are no indices")

    def entry(at: list[Index]) -> Expr:
        coord, ok = checked(index.at(at[:-1]), table.shape[0], True)
        return gathered(table, [coord, at[-1]], ok)

    rows = cx.compute([*index.shape, table.shape[1]], table.dtype, entry)
    sums, limit = power_sum(cx, rows, order, [-1]), cx.value(limit, torch.float64)

    def scaled(at: list[Index]) -> Expr:
        norm = f.power(sums.at(at), values.const(1 / order, table.dtype)).to(torch.float64)
        return rows.at(at) * where(norm > limit, limit / (norm + RENORM_SLACK), 1).to(table.dtype)

    return index_put(cx, table, [index], cx.compute(rows.shape, table.dtype, scaled), False)


def _added_to_rows(cx: Builder, index: Array, padding: Size, term: Body) -> Array:
    """Zeros, with `term` at each position of `index` and each column added to the row that it names."""
    rows, columns = cx.out.shape

    def scatter(into: Array, mode: str, value: Callable[[list[Index], list[Index]], Any]) -> Array:
        def write(at: list[Index]) -> tuple:
            position = index.at(at[:-1])
            used = _is_used(cx, position, padding)
            row, ok = checked(position, rows, skip=~used)
            return [row, at[-1]], value(at, [row, at[-1]]), ok & used

        return scatter_into(cx, into, [*index.shape, columns], mode, write)

    shape, dtype, wide = cx.out.shape, cx.out.dtype, values.compute_dtype(cx.out.dtype)
    few = sizes.known_le(1, index.numel) and sizes.hint(index.numel) * FEW_ROWS <= sizes.hint(rows)
    if wide == dtype or not few:
        return scatter(accumulator(cx, shape, dtype), "add", lambda at, _: term(at))
    # Only the rows in use are cleared, summed and narrowed. Repeated ones write equal values.
    total = scatter(Array.of(cx.buffer(shape, wide, sizes.dense_strides(shape))), "set", lambda *_: 0)
    total = scatter(total, "add", lambda at, _: term(at))
    return scatter(cx.result(lambda _: 0), "set", lambda _, place: total.at(place))


@lowers("embedding_dense_backward")
def embedding_backward(
    cx: Builder, grad: Array, index: Array, rows: Size, padding: Size, by_frequency: bool
) -> Array:
    total = _added_to_rows(cx, index, padding, grad.at)
    if not by_frequency:
        return total
    uses = scatter_add(cx, accumulator(cx, [rows], torch.int32), 0, index.reshape([index.numel]), 1)
    return cx.result(lambda at: total.at(at) / f.maximum(uses.at(at[:1]), 1).to(total.dtype))


def _common_length(cx: Builder, offsets: Array, bags: Size, count: Size) -> Size | None:
    """The length of every bag, if the offsets are an `arange`, as they are for a matrix of indices."""
    stage, length = cx.producers.get(offsets.buffer), sizes.exact_div(count, bags)
    if stage is None or not offsets.is_whole or length is None or not sizes.known_le(1, length):
        return None
    steps = values.index_value(identity(offsets.shape)[0] * length)
    return length if stage.value is values.rounded(steps, offsets.dtype) else None


def _bag_numbers(cx: Builder, offsets: Array, count: Size) -> Array:
    require(sizes.known_le(1, offsets.numel), "there may be no bags")
    if (length := _common_length(cx, offsets, offsets.numel, count)) is not None:
        return cx.compute([count], torch.int64, lambda at: at[0] // length)

    def start(at: list[Index]) -> Expr:
        later = values.nonneg(at[0] - 1)
        here, previous = offsets.at(at), offsets.at([at[0] - 1], later)
        return values.check(here, where(later, here >= previous, here.eq(0)), Fault.COUNT)

    return run_numbers(cx, offsets.numel, start, count)


def _bag(bags: Array, at: list[Index], count: Size) -> tuple[Index, Expr]:
    """An element's bag, and whether it has one: the last offset may end the bags early."""
    return checked(bags.at(at[:1]), count, skip=TRUE)


def _largest_in_bags(cx: Builder, table: Array, index: Array) -> list[Array]:
    """Each maximum and its row. As in eager, a NaN counts only at the head of a bag."""
    (count, length), columns = index.shape, table.shape[1]

    def state(at: list[Index]) -> list[Expr]:
        value = values.rounded(_entry(table, index.at(at[:2]), at[2]), table.dtype)
        return [where(f.isnan(value) & values.nonneg(at[1] - 1), -math.inf, value), values.index_value(at[1])]

    best, place = (a.reshape(cx.out.shape) for a in cx.reduce("argmax", [count, length, columns], [1], state))
    return [best, cx.result(lambda at: index.at([at[0], values.as_coordinate(place.at(at), length)]), 3)]


@lowers("_embedding_bag.default _embedding_bag_forward_only.default")
def embedding_bag(cx: Builder, table: Array, index: Array, offsets: Array, *options: Any) -> list[Array]:
    """Gives the result, each element's bag, each bag's size and the rows of the maxima."""
    _, mode, _, scales, _, padding = options
    require(index.rank == offsets.rank == 1, "indices or offsets that are no lists")
    count, columns = cx.out.shape
    if (length := _common_length(cx, offsets, count, index.numel)) is None:
        raise Unsupported("bags of different lengths, which ATen sums faster than a scatter would")
    index, scales = index.reshape([count, length]), scales and scales.reshape([count, length])
    used = lambda at: _is_used(cx, index.at(at[:2]), padding)

    def term(at: list[Index]) -> Expr:
        value = _entry(table, index.at(at[:2]), at[2])
        return where(used(at), value if scales is None else value * scales.at(at[:2]), 0)

    if padding == -1:
        members = cx.compute([count, 1], torch.int64, lambda _: length)
    else:
        members = cx.sum(index.shape, [1], lambda at: used(at).to(torch.int64))
    if mode == MAX:
        require(padding == -1, "a maximum that skips padding")
        result, rows = _largest_in_bags(cx, table, index)
    else:
        total = cx.sum([count, length, columns], [1], term).reshape(cx.out.shape)
        divisor = lambda at: f.maximum(members.at(at), 1).to(table.dtype) if mode == MEAN else 1
        result, rows = cx.result(lambda at: total.at(at) / divisor(at)), cx.result(lambda _: 0, 3)
    bag_sizes = cx.result(lambda at: members.at([at[0], 0], values.in_range(at[0], count)), 2)
    return [result, cx.result(lambda at: at[0] // length, 1), bag_sizes, rows]


def _known_bags(cx: Builder, bags: Array, offsets: Array, index: Array) -> Array:
    """On a CPU, the forward pass leaves them out of a plain sum."""
    return bags if bags.shape == index.shape else _bag_numbers(cx, offsets, index.numel)


@lowers("_embedding_bag_backward")
def embedding_bag_backward(
    cx: Builder, grad: Array, index: Array, offsets: Array, bags: Array, members: Array, *args: Any
) -> Array:
    largest, rows, by_frequency, mode, _, scales, padding = args
    require(not by_frequency, "scaling by frequency")
    if mode == MAX:

        def write(at: list[Index]) -> tuple:
            filled = members.at(at[:1]) > 0
            row, ok = checked(largest.at(at), rows, skip=~filled)
            return [row, at[1]], grad.at(at), ok & filled

        return scatter_into(cx, accumulator(cx, cx.out.shape, grad.dtype), grad.shape, "add", write)
    bags = _known_bags(cx, bags, offsets, index)

    def term(at: list[Index]) -> Expr:
        bag, ok = _bag(bags, at, grad.shape[0])
        value = grad.at([bag, at[1]], ok)
        if mode == MEAN:
            return value / f.maximum(members.at([bag], ok), 1).to(grad.dtype)
        return value if scales is None else value * scales.at(at[:1])

    return _added_to_rows(cx, index, padding, term)


@lowers("_embedding_bag_per_sample_weights_backward")
def embedding_bag_scales_backward(
    cx: Builder, grad: Array, table: Array, index: Array, offsets: Array, bags: Array, mode: int, padding: int
) -> Array:
    bags = _known_bags(cx, bags, offsets, index)

    def term(at: list[Index]) -> Expr:
        row, (bag, ok) = index.at(at[:1]), _bag(bags, at, grad.shape[0])
        product = grad.at([bag, at[1]], ok) * _entry(table, row, at[1])
        return where(ok & _is_used(cx, row, padding), product, 0)

    return cx.sum([index.numel, table.shape[1]], [1], term)
