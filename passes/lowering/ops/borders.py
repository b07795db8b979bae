"""Padding with a constant, a reflection or the edge. The backward passes gather, so they need no atomics."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import Array, replaced
from compilebackend.passes.ir.index import Index
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.values import Expr, compute_dtype, in_range, nonneg, where
from compilebackend.passes.lowering.builder import Builder
from compilebackend.passes.lowering.ops import formulas as f
from compilebackend.passes.lowering.ops.creation import fill_value
from compilebackend.passes.lowering.registry import lowers, require
from compilebackend.torch_private.operators import name_of


def _padded_dims(x: Array, pads: Sequence[Size]) -> Iterator[tuple[int, Size]]:
    """Each dimension, with the number of elements that are added before it."""
    return zip(reversed(range(x.rank)), pads[::2])


@lowers("constant_pad_nd")
def constant_pad(cx: Builder, x: Array, pads: Sequence[Size], number: Any) -> Array:
    def element(at: list[Index]) -> Expr:
        inside = values.TRUE
        for dim, before in _padded_dims(x, pads):
            at[dim] = at[dim] - before
            inside = inside & in_range(at[dim], x.shape[dim])
        return where(inside, x.at(at, inside), fill_value(cx, number, x.dtype))

    return cx.result(element)


def _from_edges(cx: Builder, x: Array, pads: Sequence[Size], source: Callable[[Expr, Expr], Expr]) -> Array:
    """`source` maps a position, given the last one, to one inside the input."""
    require(all(sizes.known_le(1, extent) for extent in x.shape[1:]), "an input that may be empty")

    def element(at: list[Index]) -> Expr:
        for dim, before in _padded_dims(x, pads):
            coord = source(values.index_value(at[dim] - before), values.index_value(x.shape[dim] - 1))
            at[dim] = values.as_coordinate(coord, x.shape[dim])
        return x.at(at)

    return cx.result(element)


@lowers("reflection_pad1d reflection_pad2d reflection_pad3d")
def reflection_pad(cx: Builder, x: Array, pads: Sequence[Size]) -> Array:
    return _from_edges(cx, x, pads, lambda i, last: last - abs(last - abs(i)))


@lowers("replication_pad1d replication_pad2d replication_pad3d")
def replication_pad(cx: Builder, x: Array, pads: Sequence[Size]) -> Array:
    return _from_edges(cx, x, pads, lambda i, last: f.minimum(f.maximum(i, 0), last))


def _along(grad: Array, at: list[Index], dim: int, coord: Index, wanted: Expr = values.TRUE) -> Expr:
    """Zero beyond the ends, which a negative pad has cut off."""
    return grad.at(replaced(at, dim, coord), wanted & in_range(coord, grad.shape[dim]))


def _without_reflections(cx: Builder, grad: Array, dim: int, before: Size, extent: Size) -> Array:
    def element(at: list[Index]) -> Expr:
        i, last = at[dim], extent - 1
        left = _along(grad, at, dim, before - i, nonneg(i - 1))
        right = _along(grad, at, dim, before + 2 * last - i, nonneg(last - 1 - i))
        return left + _along(grad, at, dim, i + before) + right

    return cx.compute(replaced(grad.shape, dim, extent), compute_dtype(grad.dtype), element)


def _without_replicas(cx: Builder, grad: Array, dim: int, before: Size, extent: Size) -> Array:
    padded = grad.shape[dim]

    def margin(start: Size, length: Size) -> Array:
        shape = replaced(grad.shape, dim, sizes.maximum(length, 0))
        return cx.sum(shape, [dim], lambda at: _along(grad, at, dim, at[dim] + start))

    left, right = margin(0, before), margin(before + extent, padded - before - extent)

    def element(at: list[Index]) -> Expr:
        first, last = nonneg(0 - at[dim]), nonneg(at[dim] + 1 - extent)
        return left.at(at, first) + _along(grad, at, dim, at[dim] + before) + right.at(at, last)

    return cx.compute(replaced(grad.shape, dim, extent), compute_dtype(grad.dtype), element)


@lowers("""reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
    replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward""")
def edge_pad_backward(cx: Builder, grad: Array, x: Array, pads: Sequence[Size]) -> Array:
    fold = _without_reflections if "reflection" in name_of(cx.op) else _without_replicas
    for dim, before in _padded_dims(x, pads):
        grad = fold(cx, grad, dim, before, x.shape[dim])
    return grad
