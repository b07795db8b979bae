"""Pooling over windows. The backward passes gather, so they need no atomics."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compilebackend.passes.ir import reducers, sizes, values
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.index import Index, flatten
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.values import TRUE, Expr, in_range, nonneg, where
from compilebackend.passes.lowering.builder import Builder
from compilebackend.passes.lowering.ops import formulas as f
from compilebackend.passes.lowering.registry import lowers, require
from compilebackend.torch_private.operators import name_of

MAX_UNROLLED_WINDOW = 27  # elements: 3x3x3 and 5x5 are straight-line code, and larger windows are loops


@dataclasses.dataclass(frozen=True)
class Sliding:
    """Windows of one size along one dimension."""

    inputs: Size
    outputs: Size
    longest: Size
    stride: Size
    padding: Size
    dilation: Size

    def source(self, output: Index, offset: Index) -> tuple[Index, Expr]:
        """The input at `offset` in an output's window, and whether there is one."""
        coord = output * self.stride + offset * self.dilation - self.padding
        return coord, in_range(coord, self.inputs)

    def reversed(self) -> Spanning:
        return Spanning(self, (self.longest - 1) * self.dilation + 1)

    def count(self, output: Index, with_padding: bool) -> Expr:
        start, margin = output * self.stride - self.padding, self.padding if with_padding else 0
        if (start + margin).within(self.inputs + 2 * margin - self.longest + 1):
            return values.as_value(self.longest, torch.int32)
        first = values.as_value(start, torch.int32)
        return f.minimum(first + self.longest, self.inputs + margin) - f.maximum(first, -margin)


@dataclasses.dataclass(frozen=True)
class Spanning:
    """For each input of `windows`, the outputs whose windows span it."""

    windows: Sliding
    span: Size

    @property
    def longest(self) -> Size:
        return sizes.ceil_div(self.span, self.windows.stride)

    def source(self, position: Index, back: Index) -> tuple[Index, Expr]:
        padded, stride = position + self.windows.padding, self.windows.stride
        output = padded // stride - back
        reaches = nonneg(self.span - 1 - back * stride - padded % stride)
        return output, in_range(output, self.windows.outputs) & reaches


@dataclasses.dataclass(frozen=True)
class Adaptive:
    """Windows that divide one dimension as evenly as they can."""

    inputs: Size
    outputs: Size

    @property
    def longest(self) -> Size:
        n, m = self.inputs, self.outputs
        if isinstance(n, int) and isinstance(m, int):
            return max(-(-(i + 1) * n // m) - i * n // m for i in range(m))
        return sizes.ceil_div(n, m) + (sizes.exact_div(n, m) is None)

    def _ends(self, output: Index) -> tuple[Index, Index]:
        scaled = output * self.inputs
        return scaled // self.outputs, (scaled + self.inputs + self.outputs - 1) // self.outputs

    def source(self, output: Index, offset: Index) -> tuple[Index, Expr]:
        start, end = self._ends(output)
        return start + offset, nonneg(end - start - offset - 1)

    def reversed(self) -> Adaptive:
        """The outputs that cover an input are its window when the two sizes swap roles."""
        return Adaptive(self.outputs, self.inputs)

    def count(self, output: Index, with_padding: bool) -> Expr:
        start, end = self._ends(output)
        return values.as_value(end - start, torch.int32)


Windows = Sequence[Sliding | Adaptive]  # one for each of the last dimensions
Element = Callable[[list[Index], list[Index], Expr], Expr]  # of a result, a member, and whether that exists


def _windows(cx: Builder, inputs: Sequence[Size], outputs: Sequence[Size], geometry: Any) -> Windows:
    """`geometry` has the size, stride, padding and dilation, unless the operator is adaptive."""
    rank = 3 if "3d" in name_of(cx.op) else 2
    extents = list(zip(inputs[-rank:], outputs[-rank:]))
    if "adaptive" in name_of(cx.op):
        require(all(sizes.known_le(1, n) for pair in extents for n in pair), "windows that may be empty")
        return [Adaptive(*pair) for pair in extents]
    size, stride, padding = geometry[:3]
    dilation = geometry[3] if "max" in name_of(cx.op) else 1
    lists = [each if isinstance(each, list) else [each] for each in (size, stride or size, padding, dilation)]
    per_dim = zip(*(each * (rank // len(each)) for each in lists))
    return [Sliding(*pair, *numbers) for pair, numbers in zip(extents, per_dim)]


def _over(cx: Builder, reducer: str, windows: Sequence[Any], element: Element, shape: Any = None) -> Array:
    """Reduces `element` over the window of each position in `shape`, or of each of the operator's results."""
    rank = len(shape := shape or cx.out.shape)
    batch = rank - len(windows)

    def state(at: list[Index]) -> Expr:
        coords, exist = zip(*(each.source(*pair) for each, *pair in zip(windows, at[batch:], at[rank:])))
        return element(at[:rank], [*at[:batch], *coords], functools.reduce(Expr.__and__, exist, TRUE))

    domain = [*shape, *(each.longest for each in windows)]
    return cx.reduce(reducer, domain, range(rank, len(domain)), state, MAX_UNROLLED_WINDOW)[0].reshape(shape)


def _sums(cx: Builder, x: Array, windows: Sequence[Any]) -> Array:
    """Uneven windows gather along the last dimension, so a CPU sums those where there are fewest."""
    *others, last = windows
    read = lambda source: lambda _, coords, inside: source.at(coords, inside)
    uneven = isinstance(last, Adaptive) and sizes.exact_div(last.inputs, last.outputs) is None
    if not uneven or cx.device.type != "cpu":
        return _over(cx, "sum", windows, read(x))
    kept = lambda extent: Sliding(extent, extent, 1, 1, 0, 1)
    if sizes.hint(x.numel) > sizes.hint(sizes.product(cx.out.shape)):
        first, shape, second = [*others, kept(last.inputs)], [*cx.out.shape[:-1], last.inputs], [last]
    else:
        first, shape, second = [last], [*x.shape[:-1], last.outputs], [*others, kept(last.outputs)]
    partial = _over(cx, "sum", first, read(x), shape)
    cx.graph.apart.add(partial.buffer)
    return _over(cx, "sum", second, read(partial))


def _position(coords: Sequence[Index], windows: Windows) -> Expr:
    """Within the plane, as eager numbers the chosen elements."""
    strides = sizes.dense_strides([each.inputs for each in windows])
    return values.index_value(flatten(coords[-len(windows) :], strides))


@lowers("max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d")
def max_pool(cx: Builder, x: Array, *geometry: Any) -> list[Array]:
    windows = _windows(cx, x.shape, cx.out.shape, geometry)
    area = sizes.product(each.inputs for each in windows)
    narrow = torch.int32 if isinstance(area, int) and area < 2**30 else torch.int64
    lowest = reducers.neutral("max", values.compute_dtype(x.dtype))

    def value(at: list[Index], coords: list[Index], inside: Expr) -> Expr:
        return where(inside, values.rounded(x.at(coords, inside), x.dtype), lowest)

    best = _over(cx, "max", windows, value)

    def rank(at: list[Index], coords: list[Index], inside: Expr) -> Expr:
        """Eager picks the last NaN, or else the first maximum. A NaN at `p` ranks as `-1 - p`."""
        here, position = value(at, coords, inside), _position(coords, windows).to(narrow)
        tie = where(inside & here.eq(best.at(at)), position, reducers.neutral("min", narrow))
        return where(f.isnan(here), ~position, tie)

    ranks = _over(cx, "min", windows, rank)
    return [best, cx.result(lambda at: where(ranks.at(at) < 0, ~ranks.at(at), ranks.at(at)), 1)]


@lowers("""max_pool2d_with_indices_backward max_pool3d_with_indices_backward adaptive_max_pool2d_backward
    adaptive_max_pool3d_backward""")
def max_pool_backward(cx: Builder, grad: Array, x: Array, *args: Any) -> Array:
    windows, chosen = _windows(cx, x.shape, grad.shape, args), args[-1]

    def share(at: list[Index], output: list[Index], covers: Expr) -> Expr:
        return where(chosen.at(output, covers).eq(_position(at, windows)), grad.at(output, covers), 0)

    return _over(cx, "sum", [each.reversed() for each in windows], share)


def _divisor(at: Sequence[Index], windows: Windows, geometry: Sequence[Any]) -> Expr:
    with_padding, fixed = geometry[4:] or (False, None)
    if fixed is not None:
        require(fixed != 0, "a divisor of zero")
        return values.as_value(fixed, torch.int64)
    counts = [each.count(i, with_padding) for each, i in zip(windows, at[-len(windows) :])]
    return functools.reduce(Expr.__mul__, counts)


@lowers("avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d")
def avg_pool(cx: Builder, x: Array, *geometry: Any) -> Array:
    windows = _windows(cx, x.shape, cx.out.shape, geometry)
    total = _sums(cx, x, windows)
    rounding = None if x.dtype.is_floating_point else "trunc"
    return cx.result(lambda at: f.divide(total.at(at), _divisor(at, windows, geometry).to(x.dtype), rounding))


@lowers("avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
def avg_pool_backward(cx: Builder, grad: Array, x: Array, *geometry: Any) -> Array:
    windows, dtype = _windows(cx, x.shape, grad.shape, geometry), values.compute_dtype(x.dtype)
    shares = cx.compute(grad.shape, dtype, lambda at: grad.at(at) / _divisor(at, windows, geometry).to(dtype))
    return _sums(cx, shares, [each.reversed() for each in windows])
