"""Reductions and scans over any dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import Array, replaced
from compilebackend.passes.ir.index import ZERO, Index, flatten
from compilebackend.passes.ir.reducers import softmax_shift
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.values import Expr, apply, const, where
from compilebackend.passes.lowering.builder import Body, Builder
from compilebackend.passes.lowering.ops import formulas as f
from compilebackend.passes.lowering.ops.creation import converted
from compilebackend.passes.lowering.ops.views import wrap
from compilebackend.passes.lowering.registry import lowers, require
from compilebackend.torch_private.operators import name_of


def dims_of(x: Array, dims: int | Sequence[int] | None) -> list[int]:
    """None and an empty list both mean all."""
    chosen = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted({wrap(dim, x.rank) for dim in chosen}) if x.rank else []


def count_of(x: Array, dims: Sequence[int]) -> Size:
    return sizes.product(x.shape[dim] for dim in dims)


def finished(cx: Builder, formula: Callable[..., Any], *parts: Array, result: int = 0) -> Array:
    """One of the operator's results, from reductions that kept their dimensions."""
    shaped = [part.reshape(cx.outs[result].shape) for part in parts]
    return cx.result(lambda at: formula(*(part.at(at) for part in shaped)), result)


def _elements(cx: Builder, x: Array) -> Body:
    """As eager reduces them: converted to the result's dtype first."""
    return lambda at: converted(cx, x.at(at), x.dtype, cx.out.dtype)


def _require_elements(x: Array, dims: Sequence[int]) -> None:
    require(sizes.known_le(1, count_of(x, dims)), "it has no identity, and the input may be empty")


def _require_floats(x: Array) -> None:
    require(x.dtype.is_floating_point, "integers, which eager rejects unless there are none")


@lowers("sum.default sum.dim_IntList prims::sum prod.default prod.dim_int prims::prod")
def accumulate(cx: Builder, x: Array, dims: Any = None, *_: Any) -> Array:
    dims = None if isinstance(dims, torch.dtype) else dims
    return cx.reduce(name_of(cx.op), x.shape, dims_of(x, dims), _elements(cx, x))[0]


@lowers("nansum")
def nansum(cx: Builder, x: Array, dims: Any, *_: Any) -> Array:
    element = lambda at: converted(cx, where(f.isnan(x.at(at)), 0, x.at(at)), x.dtype, cx.out.dtype)
    return cx.sum(x.shape, dims_of(x, dims), element)


@lowers("mean.default mean.dim")
def mean(cx: Builder, x: Array, dims: Any, *_: Any) -> Array:
    dims = dims_of(x, None if isinstance(dims, torch.dtype) else dims)
    return finished(cx, lambda total: total / count_of(x, dims), cx.sum(x.shape, dims, _elements(cx, x)))


@lowers("amax max.default prims::amax amin min.default prims::amin")
def extreme(cx: Builder, x: Array, dims: Any = None, *_: Any, reducer: str = "") -> Array:
    _require_elements(x, dims_of(x, dims))
    return cx.reduce(reducer or name_of(cx.op)[-3:], x.shape, dims_of(x, dims), x.at)[0]


@lowers("aminmax")
def aminmax(cx: Builder, x: Array, dim: Any, keep: bool) -> list[Array]:
    return [extreme(cx, x, dim, reducer=reducer) for reducer in ("min", "max")]


@lowers("any.default any.dim any.dims all.default all.dim all.dims")
def logical(cx: Builder, x: Array, dims: Any = None, *_: Any) -> Array:
    reducer, chosen = "max" if name_of(cx.op) == "any" else "min", [] if dims == [] else dims_of(x, dims)
    return cx.reduce(reducer, x.shape, chosen, lambda at: x.at(at).to(torch.bool))[0]


@lowers("count_nonzero")
def count_nonzero(cx: Builder, x: Array, dims: Any) -> Array:
    return cx.sum(x.shape, dims_of(x, dims), lambda at: x.at(at).to(torch.bool).to(torch.int64))


@lowers("argmax argmin max.dim min.dim")
def position_of_extreme(cx: Builder, x: Array, dim: int | None, keep: bool) -> Any:
    with_value, dims = len(cx.outs) == 2, dims_of(x, dim)
    require(with_value or x.dtype != torch.bool, "booleans, which eager refuses")
    _require_elements(x, dims)
    dtype, steps = f.position_dtype(count_of(x, dims)), sizes.dense_strides([x.shape[each] for each in dims])

    def state(at: list[Index]) -> list[Expr]:
        position = flatten([at[each] for each in dims], steps)
        return [values.rounded(x.at(at), x.dtype), cx.value(position, dtype)]

    both = cx.reduce(f"arg{name_of(cx.op)[-3:]}", x.shape, dims, state)
    return both if with_value else both[1]


def moments(cx: Builder, x: Array, dims: Sequence[int]) -> list[Array]:
    """The mean and the sum of squared deviations from it."""
    _require_floats(x)
    one, zero = const(1, x.dtype), const(-0.0, x.dtype)
    return cx.reduce("welford", x.shape, dims, lambda at: [one, x.at(at), zero])[1:]


def _wide_moments(cx: Builder, x: Array, dims: Sequence[int]) -> list[Array]:
    """In float64, as in eager on a CPU, where no square leaves the range.

    One pass is enough: about the first element, cancellation costs at most the digits of the count.
    """
    present = values.nonneg(ZERO + count_of(x, dims) - 1)
    first = lambda at: x.at([0 if dim in dims else i for dim, i in enumerate(at)], present).to(torch.float64)
    offset = lambda at: x.at(at).to(torch.float64) - first(at)
    total, squares = (cx.sum(x.shape, dims, term) for term in (offset, lambda at: offset(at) * offset(at)))
    shift = lambda at: total.at(at) / count_of(x, dims)
    mean = lambda at: first(at) + where(f.isinf(first(at)), 0, shift(at))
    centred = lambda at: f.maximum(squares.at(at) - total.at(at) * shift(at), 0)
    return [cx.compute(total.shape, torch.float64, body) for body in (mean, centred)]


@lowers("var.correction std.correction var_mean.correction std_mean.correction")
def variance(cx: Builder, x: Array, dims: Any, correction: Any, *_: Any) -> Any:
    dims, root = dims_of(x, dims), name_of(cx.op).startswith("std")
    wide = cx.device.type == "cpu" and x.dtype in (torch.float32, torch.bfloat16)
    average, squares = (_wide_moments if wide else moments)(cx, x, dims)
    count = cx.value(count_of(x, dims), squares.dtype)
    degrees = f.maximum(count - cx.value(1 if correction is None else correction, count.dtype), 0)
    spread = lambda total: where(count > 0, total / degrees, math.nan)
    result = finished(cx, lambda total: apply("sqrt", spread(total)) if root else spread(total), squares)
    # Eager's running mean is lost at the first element after an infinite one.
    defined = lambda mean: where(count.eq(1) | ((count > 0) & ~f.isinf(mean)), mean, math.nan)
    return [result, finished(cx, defined, average, result=1)] if len(cx.outs) == 2 else result


def power_sum(cx: Builder, x: Array, order: Any, dims: Any) -> Array:
    size = lambda at: abs(cx.value(x, cx.out.dtype, at))
    return cx.sum(x.shape, dims_of(x, dims), lambda at: f.power(size(at), cx.value(order, cx.out.dtype)))


@lowers("linalg_vector_norm")
def vector_norm(cx: Builder, x: Array, order: Any, dims: Any, *_: Any) -> Array:
    require(isinstance(order, (int, float)), "an order known only at run time")
    dims, size = dims_of(x, dims), lambda at: abs(cx.value(x, cx.out.dtype, at))
    if order < 0 or order == math.inf:
        _require_elements(x, dims)
    if abs(order) == math.inf or (order and count_of(x, dims) == 1):
        return cx.reduce("max" if order > 0 else "min", x.shape, dims, size)[0]
    if order == 0:
        return cx.sum(x.shape, dims, lambda at: size(at).ne(0).to(cx.out.dtype))
    total, root = power_sum(cx, x, order, dims), const(1 / order, cx.out.dtype)
    return cx.compute(total.shape, cx.out.dtype, lambda at: f.power(total.at(at), root))


def exponentials(cx: Builder, x: Array, dims: Sequence[int]) -> list[Array]:
    """The maximum, and the sum of `exp(x - softmax_shift(maximum))`."""
    _require_floats(x)
    return cx.reduce("softmax", x.shape, dims, lambda at: [x.at(at), const(1, x.dtype)])


@lowers("logsumexp.default")
def logsumexp(cx: Builder, x: Array, dims: Any, keep: bool) -> Array:
    parts = exponentials(cx, cx.compute(x.shape, cx.out.dtype, x.at), dims_of(x, dims))
    return finished(cx, lambda peak, total: f.log(total) + softmax_shift(peak), *parts)


@lowers("cumsum.default cumprod.default")
def cumulative(cx: Builder, x: Array, dim: int, *_: Any) -> Array:
    require(cx.out.dtype != torch.bool, "a scan of booleans")
    reducer = name_of(cx.op).removeprefix("cum")
    return cx.scan(reducer, x.shape, wrap(dim, x.rank), cx.out.dtype, _elements(cx, x))


def _running_logaddexp(cx: Builder, x: Array, dim: int) -> Array:
    """Scans the sums of pairs, and then fills in the elements between them."""
    if (length := sizes.hint(x.shape[dim])) < 2:
        return x
    member = lambda at, n: x.at(replaced(at, dim, 2 * at[dim] + n))
    pair = lambda at: f.logaddexp(member(at, 0), member(at, 1))
    pairs = cx.compute(replaced(x.shape, dim, length // 2), values.compute_dtype(x.dtype), pair)
    sums = _running_logaddexp(cx, pairs, dim)

    def element(at: list[Index]) -> Expr:
        later = values.nonneg(at[dim] - 1)
        before = sums.at(replaced(at, dim, (at[dim] - 1) // 2), later)
        is_odd = values.index_value(at[dim] % 2).eq(1)
        return where(is_odd, before, where(later, f.logaddexp(before, x.at(at)), x.at(at)))

    return cx.compute(x.shape, pairs.dtype, element)


@lowers("logcumsumexp.default _logcumsumexp.default")
def logcumsumexp(cx: Builder, x: Array, dim: int) -> Array:
    _require_floats(x)
    x = x if x.rank else x.reshape([1])
    require(isinstance(x.shape[dim], int), "a symbolic length")
    return cx.compute(x.shape, x.dtype, _running_logaddexp(cx, x, wrap(dim, x.rank)).at)


@lowers("cummax.default cummin.default")
def running_extreme(cx: Builder, x: Array, dim: int) -> list[Array]:
    dim, element = wrap(dim, x.rank), lambda at: values.rounded(x.at(at), x.dtype)
    best = cx.scan(name_of(cx.op).removeprefix("cum"), x.shape, dim, x.dtype, element)

    def position(at: list[Index]) -> Expr:
        here = element(at).eq(best.at(at)) | f.isnan(element(at))
        return where(here, values.index_value(at[dim] if at else 0), 0)

    return [best, cx.scan("max", x.shape, dim, torch.int64, position)]
