"""Reads through tensors of indices, with eager's range checks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import Array, replaced
from compilebackend.passes.ir.index import Index
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.values import TRUE, Expr, Fault, where
from compilebackend.passes.lowering.builder import Builder
from compilebackend.passes.lowering.ops.views import wrap
from compilebackend.passes.lowering.registry import lowers, require


def checked(
    position: Expr, extent: Size, wraps: bool = False, skip: Expr = values.FALSE, fault: Fault = Fault.INDEX
) -> tuple[Index, Expr]:
    """A coordinate that is always in range, and whether `position` was. Where not, the kernel raises."""
    require(extent != 0, "an index into an empty dimension")
    position, limit = position.to(torch.int64), values.index_value(extent)
    if wraps:
        position = where(position < 0, position + limit, position)
    ok = (position >= 0) & (position < limit)
    return values.as_coordinate(values.check(where(ok, position, 0), ok | skip, fault), extent), ok


def gathered(x: Array, coords: Sequence[Index], ok: Expr) -> Expr:
    """Coordinate 0 stands in for a bad one, unless the input may have no elements at all."""
    return x.at(coords, None if sizes.known_le(1, x.numel) else ok)


def require_positions(index: Array) -> None:
    """Tracing accepts a mask or floats where eager raises."""
    require(
        index.dtype in (torch.int64, torch.int32) or index.numel == 0, "indices of a dtype that eager refuses"
    )


def at_least_1d(x: Array) -> Array:
    return x if x.rank else x.reshape([1])


@lowers("gather.default")
def gather(cx: Builder, x: Array, dim: int, index: Array, *_: Any) -> Array:
    require_positions(index)
    x, index = at_least_1d(x), at_least_1d(index)
    dim = wrap(dim, x.rank)

    def element(at: list[Index]) -> Expr:
        coord, ok = checked(index.at(at), x.shape[dim])
        return gathered(x, replaced(at, dim, coord), ok)

    return cx.compute(index.shape, x.dtype, element)


def spread(x: Array, dim: int, index: Array) -> tuple[Array, int, Array]:
    """A list of indices along `dim`, repeated over the other dimensions of `x`."""
    require(index.rank <= 1, "indices that are no list")
    x = at_least_1d(x)
    dim = wrap(dim, x.rank)
    line = index.reshape(replaced([1] * x.rank, dim, index.numel))
    return x, dim, line.expand(replaced(x.shape, dim, index.numel))


@lowers("index_select.default")
def index_select(cx: Builder, x: Array, dim: int, index: Array) -> Array:
    return gather(cx, *spread(x, dim, index))


def advanced(
    x: Array, indices: Sequence[Array | None]
) -> tuple[list[Size], Callable[[list[Index]], tuple[list[Index], Expr]]]:
    """The shape of `x[indices]`, and the map from its coordinates to those of `x`."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    integers = all(index.dtype in (torch.int64, torch.int32) for index in given.values())
    require(given and integers, "a mask as an index")
    rank = max(index.rank for index in given.values())
    padded = [(*[1] * (rank - index.rank), *index.shape) for index in given.values()]
    common = [next((extent for extent in column if extent != 1), 1) for column in zip(*padded)]
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0  # scattered indices go in front
    others = [extent for dim, extent in enumerate(x.shape) if dim not in given]

    def source(at: list[Index]) -> tuple[list[Index], Expr]:
        rest, coords, valid = iter(at[:first] + at[first + rank :]), [], TRUE
        for dim, extent in enumerate(x.shape):
            if dim in given:
                coord, ok = checked(given[dim].at(at[first : first + rank]), extent, wraps=True)
                valid = valid & ok
            coords.append(coord if dim in given else next(rest))
        return coords, valid

    return [*others[:first], *common, *others[first:]], source


@lowers("index.Tensor _unsafe_index.Tensor")
def index(cx: Builder, x: Array, indices: Sequence[Array | None]) -> Array:
    source = advanced(x, indices)[1]
    return cx.result(lambda at: gathered(x, *source(at)))


@lowers("take")
def take(cx: Builder, x: Array, positions: Array) -> Array:
    return index(cx, x.reshape([x.numel]), [positions])
