"""Operators that make a tensor from nothing, or copy or convert one."""

from __future__ import annotations

import math
from typing import Any

import torch

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.index import Index
from compilebackend.passes.ir.values import Expr, Fault, where
from compilebackend.passes.lowering.builder import Builder
from compilebackend.passes.lowering.layouts import require_distinct_elements
from compilebackend.passes.lowering.registry import lowers, require
from compilebackend.torch_private.operators import by_name, name_of

_SHORT_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32)


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return -limits.max if dtype == torch.uint8 else limits.min, limits.max


def require_fit(number: Any, dtype: torch.dtype) -> None:
    """A number that does not fit is left to ATen, which raises."""
    if isinstance(number, (int, float)) and dtype != torch.bool:
        lowest, highest = _limits(dtype)
        fits = lowest <= number <= highest or (dtype.is_floating_point and not math.isfinite(number))
        require(fits, "a value that overflows the dtype")


def fill_value(cx: Builder, number: Any, dtype: torch.dtype) -> Expr:
    require_fit(number, dtype)
    value = values.rounded(cx.value(number, dtype), dtype)
    if isinstance(number, sizes.Poly) and dtype in _SHORT_INTEGERS:
        wide, (lowest, highest) = cx.value(number, torch.int64), _limits(dtype)
        return values.check(value, (wide >= lowest) & (wide <= highest), Fault.OVERFLOW)
    return value


def _filled(cx: Builder, number: Any) -> Array:
    require(not by_name(cx.op, cx.fake_args, {}).get("pin_memory"), "pinned memory")
    return cx.result(lambda _: fill_value(cx, number, cx.out.dtype))


@lowers("""empty.memory_format empty_like new_empty empty_strided new_empty_strided empty_permuted
    prims::empty_strided prims::empty_permuted""")
def empty(cx: Builder, *_: Any) -> Array:
    """Any values will do, and zeros vanish where they are overwritten."""
    require(not torch.are_deterministic_algorithms_enabled(), "deterministic mode fills empty tensors")
    return _filled(cx, 0)


zeros = lowers("zeros.default zeros_like new_zeros zero")(lambda cx, *_: _filled(cx, 0))
lowers("ones.default ones_like new_ones")(lambda cx, *_: _filled(cx, 1))
lowers("scalar_tensor")(lambda cx, number, *_: _filled(cx, number))
lowers("full.default full_like fill.Scalar fill.Tensor prims::fill")(lambda cx, like, n, *_: _filled(cx, n))
lowers("new_full")(lambda cx, like, shape, number, *_: _filled(cx, number))


@lowers("arange.start_step")
def arange(cx: Builder, start: Any, end: Any, step: Any, *_: Any) -> Array:
    dtype = cx.out.dtype
    if all(isinstance(number, (int, sizes.Poly)) for number in (start, step)):
        small = all(abs(sizes.hint(number)) < 2**16 for number in (start, step))
        wide = torch.int64
    else:
        require(dtype.is_floating_point, "a fractional step for integers")
        small, wide = False, torch.float64 if cx.device.type == "cpu" else values.compute_dtype(dtype)

    def element(at: Any) -> Expr:
        if small:  # as an index, it folds into the accesses that use it
            return values.rounded(values.index_value(at[0] * step + start), dtype)
        return values.rounded(cx.value(at[0], wide) * cx.value(step, wide) + cx.value(start, wide), dtype)

    return cx.result(element)


lowers("arange.default")(lambda cx, end, *_: arange(cx, 0, end, 1))
lowers("arange.start")(lambda cx, start, end, *_: arange(cx, start, end, 1))
lowers("prims::iota")(lambda cx, length, start, step, *_: arange(cx, start, None, step))


def _evenly_spaced(cx: Builder, start: Any, end: Any, position: Index) -> Expr:
    """Each half counts from its own end, so that both ends are exact."""
    require(cx.out.dtype.is_floating_point, "integers, which the least rounding error would move by one")
    require(all(not isinstance(each, Array) or not each.rank for each in (start, end)), "ends that are lists")
    dtype = torch.float64 if cx.device.type == "cpu" else values.compute_dtype(cx.out.dtype)
    first, last, gaps = cx.value(start, dtype), cx.value(end, dtype), cx.out.shape[0] - 1
    step = (last - first) / sizes.maximum(gaps, 1)
    rising, falling = first + step * position, last - step * (gaps - position)
    return where(values.nonneg(sizes.maximum(gaps, 1) - 1 - 2 * position), rising, falling)


@lowers("linspace")
def linspace(cx: Builder, start: Any, end: Any, *_: Any) -> Array:
    return cx.result(lambda at: values.rounded(_evenly_spaced(cx, start, end, at[0]), cx.out.dtype))


@lowers("logspace")
def logspace(cx: Builder, start: Any, end: Any, count: Any, base: float, *_: Any) -> Array:
    power = lambda at: values.apply("pow", base, _evenly_spaced(cx, start, end, at[0]))
    return cx.result(lambda at: values.rounded(power(at), cx.out.dtype))


@lowers("eye")
def eye(cx: Builder, *_: Any) -> Array:
    return cx.result(lambda at: values.in_range(at[0] - at[1], 1))


@lowers("clone lift_fresh_copy prims::clone")
def clone(cx: Builder, x: Array, *_: Any) -> Array:
    return cx.result(x.at)


def converted(cx: Builder, value: Expr, source: torch.dtype, dtype: torch.dtype) -> Expr:
    """A cast that the user wrote rounds on both sides; one inside a decomposition is only bookkeeping."""
    if source == dtype or (cx.decomposing and source.is_floating_point and dtype.is_floating_point):
        return values.cast(value, dtype)
    if not dtype.is_floating_point:
        value = values.rounded(value, source)
    if source.is_floating_point and dtype in (torch.uint8, torch.int8, torch.int16):
        value = values.cast(value, torch.int64 if dtype == torch.uint8 else torch.int32)  # so that it wraps
    return values.rounded(value, dtype)


@lowers("_to_copy prims::convert_element_type")
def to_copy(cx: Builder, x: Any, *options: Any) -> Array:
    require(len(options) < 4 or not options[3], "pinned memory")
    if not isinstance(x, Array):  # `vmap` promotes a number in this way
        return _filled(cx, x)
    return cx.result(lambda at: converted(cx, x.at(at), x.dtype, cx.out.dtype))


@lowers("copy.default")
def copy(cx: Builder, like: Array, x: Any, *_: Any) -> Array:
    return to_copy(cx, x)


@lowers("copy_.default")
def copy_(cx: Builder, into: Array, x: Any, *_: Any) -> Array:
    if x == into:
        return into
    require(isinstance(x, Array), "a number as the source")
    require_distinct_elements(cx.out)
    return cx.write(into, lambda at: converted(cx, x.at(at), x.dtype, into.dtype))


@lowers("tril triu")
def triangle(cx: Builder, x: Array, diagonal: Any) -> Array:
    """A diagonal beyond the matrix is moved to its edge, since an index near the largest would overflow."""
    diagonal = sizes.minimum(sizes.maximum(diagonal, -x.shape[-2]), x.shape[-1])
    side = 1 if name_of(cx.op) == "tril" else -1
    return cx.result(lambda at: where(values.nonneg((at[-2] - at[-1] + diagonal) * side), x.at(at), 0))
