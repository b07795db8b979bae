"""Softmax and the norms, forward and backward, as reductions and elementwise stages."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.index import Index
from compilebackend.passes.ir.reducers import softmax_shift
from compilebackend.passes.ir.values import Expr, apply, compute_dtype, postorder, where
from compilebackend.passes.lowering.builder import Body, Builder
from compilebackend.passes.lowering.ops import formulas as f
from compilebackend.passes.lowering.ops.reductions import count_of, dims_of, exponentials, moments
from compilebackend.passes.lowering.registry import lowers, require
from compilebackend.passes.rewrites.joint import cross_entropy, wide_products  # noqa: F401  these define the cb:: operators

Optional = Array | None


def _like(cx: Builder, like: Array, body: Body) -> Array:
    return cx.compute(like.shape, compute_dtype(like.dtype), body)


@lowers("cb::softmax_statistics")
def softmax_statistics(cx: Builder, x: Array, dim: int, safe: bool) -> list[Array]:
    peak, total = exponentials(cx, x, dims_of(x, dim))

    def scale(at: list[Index]) -> Expr:
        undefined = where(peak.at(at) < 0, cx.value(0 if safe else math.nan, total.dtype), math.nan)
        return where(f.isinf(peak.at(at)), undefined, 1 / total.at(at))

    finite = lambda at: where(peak.at(at).eq(-math.inf), 0, peak.at(at))
    return [_like(cx, peak, finite) if safe else peak, _like(cx, total, scale)]


@lowers("cb::softmax_from")
def softmax_from(cx: Builder, x: Array, peak: Array, scales: Array) -> Array:
    return cx.result(lambda at: f.exp(x.at(at) - softmax_shift(peak.at(at))) * scales.at(at))


@lowers("_softmax")
def softmax(cx: Builder, x: Array, dim: int, widen: bool, safe: bool = False) -> Array:
    return softmax_from(cx, x, *softmax_statistics(cx, x, dim, safe))


@lowers("_safe_softmax")
def safe_softmax(cx: Builder, x: Array, dim: int, dtype: Any) -> Array:
    return softmax(cx, cx.compute(x.shape, cx.out.dtype, x.at), dim, False, safe=True)


@lowers("cb::log_softmax_statistics")
def log_softmax_statistics(cx: Builder, x: Array, dim: int) -> list[Array]:
    if (key := ("log_softmax", x, *dims_of(x, dim))) not in cx.memo:
        peak, total = exponentials(cx, x, dims_of(x, dim))
        log_total = lambda at: where(f.isinf(peak.at(at)), math.nan, f.log(total.at(at)))
        powers = _like(cx, x, lambda at: f.exp(x.at(at) - softmax_shift(peak.at(at))))
        cx.memo[key] = [peak, _like(cx, total, log_total), powers]
    return cx.memo[key]


@lowers("_log_softmax")
def log_softmax(cx: Builder, x: Array, dim: int, widen: bool) -> Array:
    peak, log_total, _ = log_softmax_statistics(cx, x, dim)
    return cx.result(lambda at: x.at(at) - peak.at(at) - log_total.at(at))


@lowers("_softmax_backward_data")
def softmax_backward(cx: Builder, grad: Array, y: Array, dim: int, dtype: Any) -> Array:
    total = cx.sum(y.shape, dims_of(y, dim), lambda at: grad.at(at) * y.at(at))
    return cx.result(lambda at: y.at(at) * (grad.at(at) - total.at(at)))


@lowers("_log_softmax_backward_data")
def log_softmax_backward(cx: Builder, grad: Array, y: Array, dim: int, dtype: Any) -> Array:
    total = cx.sum(y.shape, dims_of(y, dim), grad.at)
    return cx.result(lambda at: grad.at(at) - f.exp(y.at(at)) * total.at(at))


@lowers("cb::log_softmax_backward")
def log_softmax_backward_from_input(
    cx: Builder, grad: Array, x: Array, peak: Optional, log_total: Array, dim: int
) -> Array:
    if peak is None:
        total = cx.sum(x.shape, dims_of(x, dim), grad.at)
        scale = _like(cx, total, lambda at: f.exp(-log_total.at(at)) * total.at(at))
        return cx.result(lambda at: grad.at(at) - x.at(at) * scale.at(at))
    y = _like(cx, x, lambda at: x.at(at) - peak.at(at) - log_total.at(at))
    return log_softmax_backward(cx, grad, y, dim, None)


def _inverse_deviation(cx: Builder, squares: Array, count: sizes.Size, eps: Any) -> Array:
    floor = cx.value(eps, squares.dtype)
    return _like(cx, squares, lambda at: apply("rsqrt", squares.at(at) / count + floor))


def _scaled(cx: Builder, value: Expr, weight: Optional, at: Sequence[Index]) -> Expr:
    return value if weight is None else value * cx.value(weight, value.dtype, at)


def _normalized(cx: Builder, x: Array, mean: Optional, rstd: Array, at: Sequence[Index]) -> Expr:
    centred = x.at(at) if mean is None else x.at(at) - cx.value(mean, x.dtype, at)
    return _scaled(cx, centred, rstd, at)


def _affine(cx: Builder, x: Array, mean: Optional, rstd: Array, weight: Optional, bias: Optional) -> Array:
    def element(at: list[Index]) -> Expr:
        value = _scaled(cx, _normalized(cx, x, mean, rstd, at), weight, at)
        return value if bias is None else value + cx.value(bias, value.dtype, at)

    return cx.compute(x.shape, cx.out.dtype, element)


def _require_samples(x: Array, dims: Sequence[int]) -> None:
    require(sizes.known_le(1, count_of(x, dims)), "statistics of what may be no elements")


def _standardize(
    cx: Builder, x: Array, dims: Sequence[int], weight: Optional, bias: Optional, eps: Any
) -> list[Array]:
    mean, squares = moments(cx, x, dims)
    rstd = _inverse_deviation(cx, squares, count_of(x, dims), eps)
    return [_affine(cx, x, mean, rstd, weight, bias), mean, rstd, squares]


def _backward(
    cx: Builder,
    grad: Array,
    x: Array,
    mean: Optional,
    rstd: Array,
    weight: Optional,
    dims: Sequence[int],
    shared: Sequence[int],
) -> list[Array]:
    """Of the input, weight and bias. Statistics ran over `dims`, and parameters repeat along `shared`."""
    normal = lambda at: _normalized(cx, x, mean, rstd, at)
    plain = lambda at: cx.value(grad, x.dtype, at)
    of_weight = cx.sum(x.shape, shared, lambda at: plain(at) * normal(at))
    of_bias = cx.sum(x.shape, shared, plain)
    count = count_of(x, dims)
    if list(dims) == list(shared):  # the weight is constant along the sums, so they are the ones above
        inner, outer, along, total = None, weight, of_weight, of_bias
    else:
        inner, outer = weight, None
        along = cx.sum(x.shape, dims, lambda at: _scaled(cx, plain(at), weight, at) * normal(at))
        total = cx.sum(x.shape, dims, lambda at: _scaled(cx, plain(at), weight, at))
    share = 1 / cx.value(count, x.dtype)

    def element(at: list[Index]) -> Expr:
        value = _scaled(cx, plain(at), inner, at) - normal(at) * (along.at(at) * share)
        value = value if mean is None else value - total.at(at) * share
        return _scaled(cx, _scaled(cx, value, rstd, at), outer, at)

    return [cx.compute(x.shape, x.dtype, element), of_weight, of_bias]


def _trailing(x: Array, shape: Sequence[Any]) -> tuple[range, range, list[sizes.Size]]:
    """The normalised dimensions, the others, and the shape of the statistics."""
    first = x.rank - len(shape)
    return range(first, x.rank), range(first), [*x.shape[:first], *[1] * len(shape)]


@lowers("native_layer_norm")
def layer_norm(cx: Builder, x: Array, shape: Any, weight: Optional, bias: Optional, eps: Any) -> list[Array]:
    _require_samples(x, dims := _trailing(x, shape)[0])
    allowed = (x.dtype, compute_dtype(x.dtype))
    require(all(p is None or p.dtype in allowed for p in (weight, bias)), "dtypes that eager refuses")
    return _standardize(cx, x, dims, weight, bias, eps)[:3]


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    cx: Builder, grad: Array, x: Array, shape: Any, mean: Optional, rstd: Array, weight: Optional, *_: Any
) -> list[Array]:
    dims, shared, kept = _trailing(x, shape)
    return _backward(cx, grad, x, mean and mean.reshape(kept), rstd.reshape(kept), weight, dims, shared)


@lowers("_fused_rms_norm")
def rms_norm(cx: Builder, x: Array, shape: Any, weight: Optional, eps: Any) -> list[Array]:
    dims = _trailing(x, shape)[0]
    squares = cx.sum(x.shape, dims, lambda at: x.at(at) * x.at(at))
    eps = torch.finfo(compute_dtype(x.dtype)).eps if eps is None else eps
    rstd = _inverse_deviation(cx, squares, count_of(x, dims), eps)
    return [_affine(cx, x, None, rstd, weight, None), rstd]


@lowers("_fused_rms_norm_backward")
def rms_norm_backward(
    cx: Builder, grad: Array, x: Array, shape: Any, rstd: Array, weight: Optional, *_: Any
) -> list[Array]:
    return layer_norm_backward(cx, grad, x, shape, None, rstd, weight)[:2]


def _grouped(x: Array, batch: Any, channels: Any, area: Any, groups: int, *parameters: Optional) -> list[Any]:
    each = sizes.floor_div(channels, groups)
    return [x.reshape([batch, groups, each, area]), *(p and p.reshape([groups, each, 1]) for p in parameters)]


def _has_adjacent_channels(cx: Builder, x: Array) -> bool:
    """A buffer whose layout is still open will follow that of the operand it is computed from."""
    while x.is_whole and x.buffer in cx.graph.flexible and (stage := cx.producers.get(x.buffer)):
        reads = (value for value in postorder([stage.value]) if value.op == "read")
        source = next((read.buffer for read in reads if read.buffer.shape == x.shape), None)
        if source is None:
            break
        x = Array.of(source)
    layout = x.layout()
    return layout is not None and layout[0][1] == 1 and sizes.product(x.shape[2:]) != 1


def _by_channel(cx: Builder, of_groups: Array, shape: Sequence[sizes.Size]) -> Array:
    """Repeats each group's number in memory, so that a loop over all channels need not divide."""
    repeated = cx.copy(of_groups.expand([*shape[:3], 1]), sizes.dense_strides([*shape[:3], 1]))
    cx.graph.apart.add(repeated.buffer)
    return repeated


@lowers("native_group_norm")
def group_norm(cx: Builder, x: Array, weight: Optional, bias: Optional, *layout: Any) -> list[Array]:
    _require_samples(x, range(1, x.rank))
    channels_last = _has_adjacent_channels(cx, x) and not cx.target.invariant  # a batch of one has either
    x, weight, bias = _grouped(x, *layout[:4], weight, bias)
    if not channels_last:
        return _standardize(cx, x, (2, 3), weight, bias, layout[4])[:3]
    # A group is only a few adjacent elements, so the long loops run along all channels instead.
    parts, area = moments(cx, x, [3]), cx.value(x.shape[3], x.dtype)
    state = lambda at: [area, *(part.at(at) for part in parts)]
    _, mean, squares = cx.reduce("welford", parts[0].shape, [2], state)
    rstd = _inverse_deviation(cx, squares, count_of(x, (2, 3)), layout[4])
    centre, scale = (_by_channel(cx, each, x.shape) for each in (mean, rstd))
    return [_affine(cx, x, centre, scale, weight, bias), mean, rstd]


def _backward_by_channel(
    cx: Builder, grad: Array, x: Array, mean: Array, rstd: Array, weight: Optional
) -> list[Array]:
    """One pass sums over each channel's pixels, and every other sum follows from those."""
    mean, rstd = (_by_channel(cx, each, x.shape) for each in (mean, rstd))
    normal = lambda at: _normalized(cx, x, mean, rstd, at)
    sums = [cx.sum(x.shape, [3], term) for term in (lambda at: grad.at(at) * normal(at), grad.at)]

    def group_mean(part: Array) -> Array:
        term = lambda at: _scaled(cx, part.at(at), weight, at) / count_of(x, (2, 3))
        return _by_channel(cx, cx.sum(part.shape, [2], term), x.shape)

    along, total = map(group_mean, sums)
    centred = lambda at: _scaled(cx, grad.at(at), weight, at) - normal(at) * along.at(at) - total.at(at)
    of_input = cx.compute(x.shape, x.dtype, lambda at: _scaled(cx, centred(at), rstd, at))
    return [of_input, *(cx.sum(part.shape, [0], part.at) for part in sums)]


@lowers("native_group_norm_backward")
def group_norm_backward(
    cx: Builder, grad: Array, x: Array, mean: Array, rstd: Array, weight: Optional, *layout: Any
) -> list[Array]:
    channels_last = _has_adjacent_channels(cx, x)
    x, weight = _grouped(x, *layout[:4], weight)
    mean, rstd = (each.reshape([*x.shape[:2], 1, 1]) for each in (mean, rstd))
    if channels_last:
        return _backward_by_channel(cx, grad.reshape(x.shape), x, mean, rstd, weight)
    return _backward(cx, grad.reshape(x.shape), x, mean, rstd, weight, (2, 3), (0, 3))


def _per_channel(x: Array, *arrays: Optional) -> list[Any]:
    return [array and array.reshape([1, x.shape[1], *[1] * (x.rank - 2)]) for array in arrays]


@lowers("_native_batch_norm_legit_functional")
def batch_norm(cx: Builder, x: Array, *args: Any) -> list[Any]:
    """Gives the result, the saved mean and inverse deviation, and the new running statistics."""
    (weight, bias, old_mean, old_variance), (training, momentum, eps) = _per_channel(x, *args[:4]), args[4:]
    tiny = isinstance(eps, float) and 0 < eps < torch.finfo(compute_dtype(x.dtype)).tiny
    require(not tiny, "an `eps` that only a wider dtype holds")
    if not training:
        rstd = _inverse_deviation(cx, old_variance, 1, eps)
        saved = [old_mean, rstd] if 0 not in cx.outs[1].shape else [cx.result(lambda _: 0, n) for n in (1, 2)]
        return [_affine(cx, x, old_mean, rstd, weight, bias), *saved, old_mean, old_variance]
    dims = [dim for dim in range(x.rank) if dim != 1]
    _require_samples(x, dims)
    result, mean, rstd, squares = _standardize(cx, x, dims, weight, bias, eps)
    rate = cx.value(momentum, mean.dtype)

    def running(old: Optional, new: Body) -> Optional:
        return old and _like(cx, mean, lambda at: rate * new(at) + (1 - rate) * cx.value(old, mean.dtype, at))

    unbiased = lambda at: squares.at(at) / (count_of(x, dims) - 1)
    return [result, mean, rstd, running(old_mean, mean.at), running(old_variance, unbiased)]


@lowers("_native_batch_norm_legit_no_training")
def batch_norm_inference(cx: Builder, x: Array, *args: Any) -> list[Any]:
    return batch_norm(cx, x, *args[:4], False, *args[4:])[:3]


@lowers("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(
    cx: Builder, x: Array, weight: Optional, bias: Optional, *args: Any
) -> list[Any]:
    require(args[0], "no statistics to normalise with")
    return batch_norm(cx, x, weight, bias, None, None, *args)[:3]


@lowers("native_batch_norm_backward")
def batch_norm_backward(cx: Builder, grad: Array, x: Array, *args: Any) -> list[Array]:
    training, eps = args[5:7]
    dims = [dim for dim in range(x.rank) if dim != 1]
    if training:
        weight, mean, rstd = _per_channel(x, args[0], *args[3:5])
        return _backward(cx, grad, x, mean, rstd, weight, dims, dims)
    weight, mean, variance = _per_channel(x, *args[:3])
    rstd = _inverse_deviation(cx, variance, 1, eps)
    of_input = _like(cx, x, lambda at: _scaled(cx, _scaled(cx, grad.at(at), rstd, at), weight, at))
    return [of_input, *_backward(cx, grad, x, mean, rstd, weight, dims, dims)[1:]]


@lowers("cudnn_batch_norm_backward")
def cudnn_batch_norm_backward(cx: Builder, x: Array, grad: Array, *args: Any) -> list[Array]:
    return batch_norm_backward(cx, grad, x, *args[:5], True, args[5])


@lowers("_weight_norm_interface_backward")
def weight_norm_backward(cx: Builder, grad: Array, v: Array, g: Array, norms: Array, dim: int) -> list[Array]:
    along = cx.sum(v.shape, [d for d in range(v.rank) if d != dim], lambda at: grad.at(at) * v.at(at))
    g, norms = g.reshape(along.shape), norms.reshape(along.shape)
    of_g = _like(cx, along, lambda at: along.at(at) / norms.at(at))
    across = lambda at: grad.at(at) - v.at(at) * (of_g.at(at) / norms.at(at))
    return [cx.result(lambda at: across(at) * (g.at(at) / norms.at(at))), of_g]
