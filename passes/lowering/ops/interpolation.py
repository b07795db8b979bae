"""Resizing, one dimension at a time. The backward pass gathers, so it needs no atomics."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import Array, replaced
from compilebackend.passes.ir.index import ZERO, Index
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.values import Expr, apply, as_value, compute_dtype, const, where
from compilebackend.passes.lowering.builder import Builder
from compilebackend.passes.lowering.ops import formulas as f
from compilebackend.passes.lowering.ops.linear import channels_last
from compilebackend.passes.lowering.registry import LibraryWork, lowers, require
from compilebackend.passes.rewrites.dynamo import interpolation  # noqa: F401  defines the cb:: operators

EXACT_POSITIONS = 2**22  # outputs: float32 positions drift by less than one in this many
SPARSE_FACTOR, MIN_SPARSE = 64, 1 << 16  # how much a resize shrinks, and its input's elements
SMALL_IMAGE = 128  # height plus width of a result, up to which eager's CPU kernel works channels-last


@dataclasses.dataclass(frozen=True)
class Resampled:
    """Output `o` samples the inputs at `scale * o + shift`."""

    dim: int
    inputs: Size
    outputs: Size
    factor: float | None
    mode: str
    aligned: bool
    scale: Expr
    separable: Expr  # see `_is_separable`
    on_cpu: bool

    @property
    def is_nearest(self) -> bool:
        return self.mode.startswith("nearest")

    @property
    def repeats(self) -> int | None:
        """How often each input is repeated, where no rounding can make that uneven."""
        count = sizes.exact_div(self.outputs, self.inputs)
        even = isinstance(count, int) and count.bit_count() == 1 and self.factor in (None, count)
        return count if even and self.is_nearest else None  # type: ignore[return-value]

    def position(self, output: Expr) -> Expr:
        if self.aligned or self.mode == "nearest":
            return self.scale * output
        return self.scale * (output + 0.5) - (0.0 if self.is_nearest else 0.5)

    def _nearest(self, output: Expr) -> Expr:
        """Eager's kernels round a position in two ways, and the least difference may cross an element."""
        single = dataclasses.replace(self, scale=self.scale.to(torch.float32))
        general = self.scale * output
        if self.mode == "nearest-exact":
            general = f.maximum(apply("fma", self.scale, output + 0.5, -0.5), 0) + 0.5
        return where(self.separable, general.to(torch.float32), single.position(output.to(torch.float32)))

    def taps(self, output: Expr) -> list[tuple[Expr, Expr]]:
        """The inputs that an output blends, with their weights."""
        position = (self._nearest if self.is_nearest else self.position)(output.to(self.scale.dtype))
        position = position if self.mode == "bicubic" else f.maximum(position, 0)
        left = f.minimum(apply("floor", position).to(torch.int64), self.inputs - 1)
        if self.is_nearest:
            return [(left, const(1, self.scale.dtype))]
        t = f.minimum(position - left.to(position.dtype), 1)
        if self.mode != "bicubic":
            # A CPU does not read the neighbour along a size that it keeps, so an infinity does not spread.
            kept = values.index_value(self.outputs - self.inputs).eq(0) & self.on_cpu
            return [(left, 1 - t), (where(kept, left, f.minimum(left + 1, self.inputs - 1)), t)]
        places = [f.minimum(f.maximum(left + step, 0), self.inputs - 1) for step in range(-1, 3)]
        return list(zip(places, f.cubic_weights(t)))

    def window(self, slack: Size) -> tuple[int, Size]:
        """How far before an input the positions that use it begin, and how many outputs can have those."""
        reach = 0 if self.is_nearest else 2 if self.mode == "bicubic" else 1
        width = 2 * reach or 1
        if self.aligned:
            count = sizes.ceil_div(width * (self.outputs - 1), sizes.maximum(self.inputs - 1, 1))
        elif self.factor is None:
            count = sizes.ceil_div(width * self.outputs, self.inputs)
        else:
            count = math.ceil(width * self.factor)
        return reach, count + 2 + 2 * slack


def _is_separable(cx: Builder, x: Sequence[Size], y: Sequence[Size]) -> Expr:
    """Whether eager takes its general CPU kernel, and not the one for small or channels-last images."""
    if len(x) == 3:
        return values.TRUE
    last = sizes.same_strides(x, cx.meta(cx.fake_args[0]).strides, channels_last(x))
    few_channels = values.nonneg(ZERO + 3 - x[1]) if last else values.TRUE
    return (
        few_channels & values.nonneg(ZERO + sum(y[2:]) - (SMALL_IMAGE + 1)) if len(x) == 4 else few_channels
    )


def _require_no_shortcut(inputs: Size, outputs: Size, factor: float) -> None:
    """Where a size stays the same or doubles, some of eager's kernels disregard the factor."""
    (whole, fraction), before, after = divmod(factor, 1), sizes.hint(inputs), sizes.hint(outputs)
    plain = after == before * factor or after not in (before, 2 * before)
    if isinstance(inputs, sizes.Poly) and whole in (1, 2) and fraction:
        plain = sizes.known_le(math.ceil(1 / fraction), inputs)
    require(plain, "a fraction in the factor that may add no element")


def _axes(
    cx: Builder, x: Sequence[Size], y: Sequence[Size], separable: Expr, factors: Any, mode: str, aligned: bool
) -> Iterator[Resampled]:
    """From the last dimension to the first, which is the order of eager's sums."""
    require(all(sizes.known_le(1, extent) for extent in (*x[1:], *y[2:])), "an input that may be empty")
    nearest = mode.startswith("nearest")
    require(
        cx.out.dtype.is_floating_point or (nearest and cx.out.dtype == torch.uint8), "a blend of integers"
    )
    dtype = torch.float64 if cx.out.dtype == torch.float64 else torch.float32
    for dim in reversed(range(2, len(x))):
        factor = factors[dim - 2] or None
        inputs, outputs = as_value(x[dim], dtype), as_value(y[dim], dtype)
        if aligned:
            scale = where(outputs > 1, (inputs - 1) / f.maximum(outputs - 1, 1), 0)
        elif factor is None:
            scale = inputs / outputs
        else:
            require(sizes.hint(y[dim]) <= sizes.hint(x[dim]) * factor, "a size beyond what the factor gives")
            scale = const(1 / factor, dtype)
            same = values.index_value(y[dim] - x[dim]).eq(0)
            if "linear" in mode and cx.device.type == "cpu":
                scale = where(same, 1, scale)
            else:
                _require_no_shortcut(x[dim], y[dim], factor)
        yield Resampled(dim, x[dim], y[dim], factor, mode, aligned, scale, separable, cx.device.type == "cpu")


def _resized(cx: Builder, x: Array, axis: Resampled) -> Array:
    def element(at: list[Index]) -> Expr:
        if axis.repeats:
            return x.at(replaced(at, axis.dim, at[axis.dim] // axis.repeats))
        read = lambda place: x.at(replaced(at, axis.dim, values.as_coordinate(place, axis.inputs)))
        taps = axis.taps(values.index_value(at[axis.dim]))
        return f.total([read(place) * weight.to(x.dtype) for place, weight in taps])

    return cx.compute(replaced(x.shape, axis.dim, axis.outputs), compute_dtype(x.dtype), element)


@lowers("cb::interpolate")
def interpolate(cx: Builder, x: Array, size: Any, factors: Any, mode: str, aligned: bool) -> Array:
    on_cpu = cx.device.type == "cpu"
    separable = _is_separable(cx, x.shape, cx.out.shape) & on_cpu
    axes = list(_axes(cx, x.shape, cx.out.shape, separable, factors, mode, aligned))
    for axis in axes if on_cpu or x.shape != cx.out.shape else ():  # a GPU only copies
        x = _resized(cx, x, axis)
    return x


def _shares(cx: Builder, axis: Resampled, slack: Size) -> tuple[Array, Array]:
    """For each input, the first output that may use it, and its weight in that one and the next few.

    The weight is NaN in an output that does not use it.
    """
    reach, count = axis.window(slack)

    def first(at: list[Index]) -> Expr:
        origin = axis.position(const(0, axis.scale.dtype))
        output = (as_value(at[0] - reach, origin.dtype) - origin) / axis.scale
        output = where(output > 0, f.minimum(output, axis.outputs), 0)  # the scale may be 0
        return f.maximum(f.minimum(output.to(torch.int64), axis.outputs - 1) - slack, 0)

    firsts = cx.compute([axis.inputs], torch.int64, first)

    def weight(at: list[Index]) -> Expr:
        output = firsts.at(at[:1]) + at[1]
        taps = [(place.eq(at[0]), weight) for place, weight in axis.taps(output)]
        used = functools.reduce(operator.or_, [hits for hits, _ in taps]) & (output < axis.outputs)
        return where(used, f.total([where(hits, weight, 0) for hits, weight in taps]), math.nan)

    return firsts, cx.compute([axis.inputs, count], axis.scale.dtype, weight)


def _gathered_back(cx: Builder, grad: Array, axis: Resampled) -> Array:
    dim, shape = axis.dim, replaced(grad.shape, axis.dim, axis.inputs)
    if count := axis.repeats:
        copy = lambda at: grad.at(replaced(at[:-1], dim, at[dim] * count + at[-1]))
        return cx.sum([*shape, count], [grad.rank], copy).reshape(shape)
    slack = sizes.floor_div(axis.outputs, EXACT_POSITIONS) if grad.rank == 3 else 0  # no image is that wide
    firsts, weights = _shares(cx, axis, slack)

    def term(at: list[Index]) -> Expr:
        output = f.minimum(firsts.at([at[dim]]) + at[-1], axis.outputs - 1)
        weight = weights.at([at[dim], at[-1]]).to(grad.dtype)
        value = grad.at(replaced(at[:-1], dim, values.as_coordinate(output, axis.outputs)))
        return where(f.isnan(weight), 0, weight * value)  # an infinite gradient stays in its own window

    return cx.sum([*shape, weights.shape[1]], [grad.rank], term).reshape(shape)


@lowers("cb::interpolate_backward")
def interpolate_backward(cx: Builder, grad: Array, size: Any, *options: Any) -> Array:
    elements = sizes.hint(sizes.product(cx.out.shape))
    sparse = cx.device.type == "cpu" and elements >= max(MIN_SPARSE, SPARSE_FACTOR * sizes.hint(grad.numel))
    require(not sparse, "a gradient that is nearly all zeros, which ATen never computes", LibraryWork)
    axes = list(_axes(cx, cx.out.shape, grad.shape, values.FALSE, *options))
    if grad.shape == cx.out.shape and (cx.device.type != "cpu" or axes[0].mode == "bicubic"):
        return grad
    # The last dimension is the costly one to gather along: after the others shrink, and before they grow.
    grows = lambda axis: sizes.hint(axis.inputs) > sizes.hint(axis.outputs)
    for axis in sorted(reversed(axes), key=lambda axis: 1 if axis is axes[0] else 2 * grows(axis)):
        grad = _gathered_back(cx, grad, axis)
    return grad
