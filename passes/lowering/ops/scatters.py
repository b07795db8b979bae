"""Writes through tensors of indices, with eager's range checks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import Array, replaced
from compilebackend.passes.ir.index import ZERO, Index, flatten
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.values import Expr, Fault, where
from compilebackend.passes.lowering.builder import Body, Builder
from compilebackend.passes.lowering.ops import formulas as f
from compilebackend.passes.lowering.ops import indexing
from compilebackend.passes.lowering.ops.creation import converted, fill_value
from compilebackend.passes.lowering.ops.indexing import at_least_1d, checked, spread
from compilebackend.passes.lowering.ops.views import wrap
from compilebackend.passes.lowering.registry import lowers, require

_ATOMIC_INTEGERS = (torch.int32, torch.int64)
_ATOMIC_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)  # these can only add
_MODES = {"sum": "add", "mean": "add", "amax": "max", "amin": "min", "prod": "mul"}


def scatter_into(cx: Builder, into: Array, shape: Sequence[Size], mode: str, body: Body) -> Array:
    """At each position of `shape`, `body` gives coordinates in `into`, a value and a mask."""
    if cx.device.type != "cpu":  # on a CPU, writes that may collide keep their order
        in_any_order = mode not in ("set", "mul") and into.dtype in _ATOMIC_INTEGERS
        racing = not in_any_order and torch.are_deterministic_algorithms_enabled()
        require(not racing, "deterministic mode rules out racing writes")
        atomic = in_any_order or (mode == "add" and into.dtype in _ATOMIC_FLOATS)
        require(mode == "set" or atomic, f"no atomic {mode} for {into.dtype}")
    return cx.scatter(into, shape, mode, body)


def accumulator(cx: Builder, shape: Sequence[Size], dtype: torch.dtype) -> Array:
    """Zeros to add into. Sums of many half-precision terms need more digits."""
    return cx.compute(shape, values.compute_dtype(dtype), lambda _: 0)


def _scattered(cx: Builder, x: Array, shape: Sequence[Size], mode: str, body: Body) -> Array:
    """A copy of `x` into which `body` scatters, or `x` itself where that may be overwritten."""
    if mode == "add" and cx.device.type == "cpu" and x.dtype in values.NARROW_FLOATS:
        # Eager adds in float32 too, though not on a GPU.
        sums = scatter_into(cx, cx.compute(x.shape, torch.float32, x.at), shape, mode, body)
        return cx.compute(x.shape, x.dtype, sums.at)
    if cx.in_place and not cx.decomposing:
        return scatter_into(cx, x, shape, mode, body)
    into = cx.copy(x)
    if x.shape == cx.out.shape:
        cx.fix(into.buffer, cx.out.strides if sizes.is_dense(x.shape, cx.out.strides) else None)
    return scatter_into(cx, into, shape, mode, body)


def _element(cx: Builder, source: Any, dtype: torch.dtype, at: Sequence[Index]) -> Expr:
    if isinstance(source, Array):
        return converted(cx, source.at(at), source.dtype, dtype)
    return fill_value(cx, source, dtype)


def _put_under_mask(cx: Builder, x: Array, dim: int, mask: Array, source: Array, accumulate: bool) -> Array:
    """`source` is the same for every chosen element, so their number does not matter."""
    end = dim + mask.rank
    require(mask.shape == x.shape[dim:end], "a mask of another shape")
    kept = min(source.rank, x.rank - end)
    require(sizes.product(source.shape[: source.rank - kept]) == 1, "values for each element under a mask")
    source = source.reshape(source.shape[source.rank - kept :])
    _require_broadcast(source, x.shape)

    def element(at: list[Index]) -> Expr:
        new = _element(cx, source, x.dtype, at)
        return where(mask.at(at[dim:end]), x.at(at) + new if accumulate else new, x.at(at))

    return cx.result(element)


def _require_broadcast(source: Array, shape: Sequence[Size]) -> None:
    require(all(n in (1, m) for n, m in zip(source.shape[::-1], shape[::-1])), "values of another shape")


@lowers("index_put.default _unsafe_index_put _index_put_impl")
def index_put(
    cx: Builder, x: Array, indices: Sequence[Array | None], source: Array, accumulate: bool, *_: Any
) -> Array:
    require(source.dtype == x.dtype or not source.rank, "values of another dtype")
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype == torch.bool:
        return _put_under_mask(cx, x, *given[0], source, accumulate)
    shape, target = indexing.advanced(x, indices)
    if source.rank > len(shape):
        require(sizes.product(source.shape[: source.rank - len(shape)]) == 1, "values of another shape")
        source = source.reshape(source.shape[source.rank - len(shape) :])
    _require_broadcast(source, shape)

    def write(at: list[Index]) -> tuple:
        coords, ok = target(at)
        return coords, _element(cx, source, x.dtype, at), ok

    return _scattered(cx, x, shape, "add" if accumulate else "set", write)


def _require_nondeterminism() -> None:
    require(not torch.are_deterministic_algorithms_enabled(), "eager refuses it in deterministic mode")


@lowers("put.default")
def put(cx: Builder, x: Array, index: Array, source: Array, accumulate: bool) -> Array:
    if not accumulate:
        _require_nondeterminism()
    require(index.numel == source.numel and x.dtype == source.dtype, "values that do not match the indices")
    return index_put(cx, x.reshape([x.numel]), [index], source.reshape(index.shape), accumulate)


def _along(
    cx: Builder, x: Array, dim: int, index: Array, mode: str, value: Body, wraps: bool = False
) -> Array:
    indexing.require_positions(index)
    x, index = at_least_1d(x), at_least_1d(index)
    dim = wrap(dim, x.rank)

    def write(at: list[Index]) -> tuple:
        coord, ok = checked(index.at(at), x.shape[dim], wraps)
        return replaced(at, dim, coord), value(at), ok

    def element(at: list[Index]) -> Expr:
        coords, term, _ = write(replaced(at, dim, ZERO))
        return x.at(at) + where(values.index_value(at[dim]).eq(values.index_value(coords[dim])), term, 0)

    # One term for each row of zeros, as in the gradient of a `gather`, needs no memory.
    blank = x.buffer in cx.producers and cx.producers[x.buffer].value.attr == "0.0" and not x.buffer.version
    if (
        mode == "add"
        and blank
        and list(index.shape) == replaced(x.shape, dim, 1)
        and sizes.known_le(1, x.shape[dim])
    ):
        return cx.compute(x.shape, x.dtype, element)
    return _scattered(cx, x, index.shape, mode, write)


@lowers("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def scatter(cx: Builder, x: Array, dim: int, index: Array, source: Any, reduce: str = "set") -> Array:
    mode = "mul" if reduce == "multiply" else reduce
    require(mode != "mul" or x.dtype.itemsize >= 4, "a scatter that multiplies narrow numbers")
    return _along(cx, x, dim, index, mode, lambda at: _element(cx, source, x.dtype, at))


@lowers("scatter_add.default")
def scatter_add(cx: Builder, x: Array, dim: int, index: Array, source: Array | int) -> Array:
    return scatter(cx, x, dim, index, source, "add")


@lowers("scatter_reduce.two")
def scatter_reduce(
    cx: Builder, x: Array, dim: int, index: Array, source: Array, reduce: str, include_self: bool
) -> Array:
    require(reduce in _MODES, f"a scatter that takes the {reduce}")
    mode = _MODES[reduce]
    if not include_self:  # any of the new values can stand in for the old one, in an extreme
        x = scatter(cx, x, dim, index, {"add": 0, "mul": 1}.get(mode, source))
    result = scatter(cx, x, dim, index, source, mode)
    if reduce != "mean":
        return result
    require(x.dtype != torch.bool, "a mean of booleans")
    counts = scatter_add(cx, cx.compute(result.shape, torch.int32, lambda _: include_self), dim, index, 1)
    count = lambda at: f.maximum(counts.at(at), 1).to(x.dtype)
    rounding = None if x.dtype.is_floating_point else "floor"
    return cx.compute(result.shape, x.dtype, lambda at: f.divide(result.at(at), count(at), rounding))


def _spread_over(x: Array, dim: int, index: Array, source: Array) -> tuple[Array, int, Array]:
    x, dim, index = spread(x, dim, index)
    matches = at_least_1d(source).shape == index.shape and source.dtype == x.dtype
    require(matches, "values that do not match the indices")
    return x, dim, index


@lowers("index_reduce.default")
def index_reduce(cx: Builder, x: Array, dim: int, index: Array, source: Array, *how: Any) -> Array:
    return scatter_reduce(cx, *_spread_over(x, dim, index, source), source, *how)


@lowers("index_add.default")
def index_add(cx: Builder, x: Array, dim: int, index: Array, source: Array, alpha: Any) -> Array:
    term = lambda at: source.at(at) * cx.value(alpha, x.dtype)
    return _along(cx, *_spread_over(x, dim, index, source), "add", term)


@lowers("index_copy.default")
def index_copy(cx: Builder, x: Array, dim: int, index: Array, source: Array) -> Array:
    return _along(cx, *_spread_over(x, dim, index, source), "set", source.at)


@lowers("index_fill.int_Scalar index_fill.int_Tensor")
def index_fill(cx: Builder, x: Array, dim: int, index: Array, number: Any) -> Array:
    return _along(cx, *spread(x, dim, index), "set", lambda _: _element(cx, number, x.dtype, ()), wraps=True)


@lowers("max_unpool2d max_unpool3d")
def max_unpool(cx: Builder, x: Array, index: Array, area: Sequence[Size], *_: Any) -> Array:
    _require_nondeterminism()
    planes = x.shape[: -len(area)]
    flat = [*planes, sizes.product(x.shape[-len(area) :])]
    zeros = cx.compute([*planes, sizes.product(area)], x.dtype, lambda _: 0)
    return scatter(cx, zeros, -1, index.reshape(flat), x.reshape(flat))


def ranks(cx: Builder, mask: Array, shape: Sequence[Size]) -> Callable[[list[Index]], Expr]:
    """For a chosen element, how many were chosen before it."""
    flat = mask.expand(shape).reshape([sizes.product(shape)])
    counts = cx.scan("sum", flat.shape, 0, torch.int64, flat.at)
    return lambda at: counts.at([flatten(at, sizes.dense_strides(shape))]) - 1


@lowers("masked_scatter.default")
def masked_scatter(cx: Builder, x: Array, mask: Array, source: Array) -> Array:
    rank, source = ranks(cx, mask, cx.out.shape), source.reshape([source.numel])

    def element(at: list[Index]) -> Expr:
        position, ok = checked(rank(at), source.numel, skip=~mask.at(at), fault=Fault.COUNT)
        return where(mask.at(at), indexing.gathered(source, [position], ok), x.at(at))

    return cx.result(element)


@lowers("masked_scatter_backward")
def masked_scatter_backward(cx: Builder, grad: Array, mask: Array, shape: Any) -> Array:
    rank, count = ranks(cx, mask, grad.shape), sizes.product(cx.out.shape)

    def write(at: list[Index]) -> tuple:
        position, ok = checked(rank(at), count, skip=~mask.at(at))
        return [position], grad.at(at), ok & mask.at(at)

    return cx.scatter(cx.compute([count], grad.dtype, lambda _: 0), grad.shape, "set", write)  # none collide
