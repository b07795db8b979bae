"""Operators that move elements to known places: cat, flip, repeat, and writes into a slice."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import Array, identity, replaced
from compilebackend.passes.ir.index import ZERO, Index, axes
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.steps import Stage
from compilebackend.passes.ir.values import Expr, Fault, in_range, nonneg, where
from compilebackend.passes.lowering.builder import Builder, Meta
from compilebackend.passes.lowering.layouts import require_distinct_elements
from compilebackend.passes.lowering.ops import views
from compilebackend.passes.lowering.ops.creation import converted
from compilebackend.passes.lowering.registry import lowers, require
from compilebackend.torch_private.operators import name_of

MAX_SELECTED_PIECES = 4  # a cat that selects computes every piece at each element; more are written in turn
_MISFIT = "a source of another size than its place"


@lowers("cat.default prims::cat")
def cat(cx: Builder, pieces: Sequence[Array], dim: int) -> Array:
    return joined(cx, pieces, views.wrap(dim, len(cx.out.shape)), cx.out)


def joined(cx: Builder, pieces: Sequence[Array], dim: int, meta: Meta) -> Array:
    shape, dtype = meta.shape, meta.dtype
    placed: list[tuple[Array, Size]] = []
    start: Size = 0
    for piece in pieces:
        if piece.rank == len(shape) and piece.shape[dim] != 0:  # a piece of shape [0] may have another rank
            placed.append((piece, start))
            start = start + piece.shape[dim]

    def select(at: list[Index]) -> Expr:
        value = values.const(0, dtype)
        for position, (piece, first) in enumerate(placed):
            own = at[dim] - first
            inside = in_range(own, piece.shape[dim])
            element = converted(cx, piece.at(replaced(at, dim, own), inside), piece.dtype, dtype)
            value = where(nonneg(own), element, value) if position else element
        return value

    if len(placed) <= MAX_SELECTED_PIECES or 0 in shape:
        return cx.compute(shape, dtype, select)
    whole = Array.of(cx.buffer(shape, dtype, meta.strides))
    for piece, first in placed:
        at = identity(piece.shape)
        value = converted(cx, piece.at(at), piece.dtype, dtype)
        coords = whole.narrow(dim, first, piece.shape[dim]).locate(at)
        cx.add(Stage(whole.buffer, axes(piece.shape), (), coords, value, (cx.origin,), defines=False))
    return whole


@lowers("stack.default")
def stack(cx: Builder, pieces: Sequence[Array], dim: int) -> Array:
    dim = views.wrap(dim, len(cx.out.shape))
    return cat(cx, [piece.reshape(replaced(cx.out.shape, dim, 1)) for piece in pieces], dim)


@lowers("pixel_shuffle")
def pixel_shuffle(cx: Builder, x: Array, factor: int) -> Array:
    """Torch's decomposition cannot tell that a symbolic number of channels divides."""
    rest = cx.out.shape[-3] * factor**2 - x.shape[-3]
    require(sizes.hint(rest) == 0, "channels that eager refuses")
    divides = in_range(ZERO + rest, 1)

    def element(at: list[Index]) -> Expr:
        *batch, channel, y, z = at
        source = (channel * factor + y % factor) * factor + z % factor, y // factor, z // factor
        return values.check(x.at([*batch, *source]), divides, Fault.COUNT)

    return cx.result(element)


@lowers("flip prims::rev")
def flip(cx: Builder, x: Array, dims: Sequence[int]) -> Array:
    flipped = {views.wrap(dim, x.rank) for dim in dims}
    return cx.result(lambda at: x.at([x.shape[d] - 1 - i if d in flipped else i for d, i in enumerate(at)]))


@lowers("roll")
def roll(cx: Builder, x: Array, shifts: Sequence[Size], dims: Sequence[int]) -> Array:
    source = x if dims else x.reshape([x.numel])

    def element(at: list[Index]) -> Expr:
        for shift, dim in zip(shifts, dims or [0]):
            extent = source.shape[dim]
            at[dim] = (at[dim] - sizes.remainder(shift, extent)) % extent
        return source.at(at)

    return cx.compute(source.shape, x.dtype, element)


@lowers("repeat")
def repeat(cx: Builder, x: Array, counts: Any) -> Array:
    return cx.result(lambda at: x.at([i % extent for i, extent in zip(at[len(at) - x.rank :], x.shape)]))


def _with_slice(
    cx: Builder,
    x: Array | None,
    piece: Array,
    dim: int,
    start: Size,
    step: Size,
    guard: Callable[[Expr], Expr],
) -> Array:
    """`x`, or zeros, with `piece` in place of a slice. `guard` adds the checks that tracing leaves out."""
    dtype = cx.out.dtype
    require_distinct_elements(cx.out)
    require(list(piece.shape) == replaced(cx.out.shape, dim, piece.shape[dim]), _MISFIT)
    if x is not None and cx.in_place:
        into = x.narrow(dim, start, piece.shape[dim], step)
        cx.write(into, lambda at: guard(converted(cx, piece.at(at), piece.dtype, dtype)))
        return cx.current(x)

    def element(at: list[Index]) -> Expr:
        own = at[dim] - start
        inside = in_range(own, (piece.shape[dim] - 1) * step + 1) & nonneg(own % step * -1)
        value = converted(cx, piece.at(replaced(at, dim, own // step), inside), piece.dtype, dtype)
        return where(inside, value, 0) if x is None else guard(where(inside, value, x.at(at)))

    return cx.result(element)


@lowers("slice_scatter")
def slice_scatter(
    cx: Builder, x: Array | None, piece: Array, dim: int, start: Any, end: Any, step: Size
) -> Array:
    require(piece.rank == len(cx.out.shape), _MISFIT)
    dim = views.wrap(dim, piece.rank)
    extent = cx.out.shape[dim]
    first = views.slice_start(start, extent)
    stop = extent if end is None or end == sys.maxsize else views.slice_start(end, extent)
    excess = piece.shape[dim] - sizes.ceil_div(sizes.maximum(stop - first, 0), step)
    require(x is None or not isinstance(excess, int) or excess == 0, _MISFIT)
    fits = in_range(ZERO + excess, 1)
    return _with_slice(cx, x, piece, dim, first, step, lambda value: values.check(value, fits, Fault.SIZE))


@lowers("select_scatter")
def select_scatter(cx: Builder, x: Array | None, piece: Array, dim: int, position: Size) -> Array:
    shape = cx.out.shape
    dim = views.wrap(dim, len(shape))
    require(piece.shape == (*shape[:dim], *shape[dim + 1 :]), _MISFIT)
    start = views.from_end(position, shape[dim])
    require(0 <= sizes.hint(start) < sizes.hint(shape[dim]), "a position out of range")
    cx.in_place = cx.in_place and sizes.known_nonnegative(start) and sizes.known_le(start + 1, shape[dim])
    inside = in_range(ZERO + position + shape[dim], 2 * shape[dim])
    guard = lambda value: values.check(value, inside, Fault.INDEX)
    return _with_slice(cx, x, piece.reshape(replaced(shape, dim, 1)), dim, start, 1, guard)


@lowers("slice_backward")
def slice_backward(cx: Builder, grad: Array, shape: Any, *slice_: Any) -> Array:
    return slice_scatter(cx, None, grad, *slice_)


@lowers("select_backward")
def select_backward(cx: Builder, grad: Array, shape: Any, dim: int, position: Size) -> Array:
    return select_scatter(cx, None, grad, dim, position)


@lowers("diagonal_scatter")
def diagonal_scatter(cx: Builder, x: Array, piece: Array, offset: int, first: int, second: int) -> Array:
    require_distinct_elements(cx.out)
    result = cx.copy(x)
    rows, columns = x.shape[first] - max(-offset, 0), x.shape[second] - max(offset, 0)
    length = sizes.maximum(sizes.minimum(rows, columns), 0)
    require(piece.rank == x.rank - 1, _MISFIT)
    into = views.diagonal_of(result, piece.shape[-1], offset, first, second)
    whole = name_of(cx.op) == "diagonal_backward" or length == piece.shape[-1]
    require(into.shape == piece.shape and whole, _MISFIT)
    cx.write(into, lambda at: converted(cx, piece.at(at), piece.dtype, x.dtype))
    return cx.current(result)


@lowers("diagonal_backward")
def diagonal_backward(cx: Builder, grad: Array, shape: Any, *diagonal: int) -> Array:
    return diagonal_scatter(cx, cx.result(lambda _: values.const(0, torch.float32)), grad, *diagonal)


@lowers("as_strided_scatter.default")
def as_strided_scatter(
    cx: Builder, x: Array, piece: Array, shape: Any, strides: Sequence[Size], offset: Size | None
) -> Array:
    whole = sizes.is_dense(x.shape, cx.out.strides) and cx.symbols.size(cx.fake_args[0].storage_offset()) == 0
    require(whole and (offset is None or views.is_allocated_here(cx, x.buffer)), "a part of a larger storage")
    require(tuple(shape) == piece.shape, _MISFIT)
    require(not sizes.may_overlap(shape, strides), "elements that may overlap")
    last = sum(((n - 1) * step for n, step in zip(shape, strides)), 0 if offset is None else offset)
    require(0 in shape or sizes.hint(last) < sizes.hint(x.numel), "a place beyond the storage")
    result = cx.copy(x, cx.out.strides)
    into = views.strided_view(cx, result.buffer, piece.shape, strides, 0 if offset is None else offset)
    cx.write(into, lambda at: converted(cx, piece.at(at), piece.dtype, x.dtype))
    return cx.current(result)
