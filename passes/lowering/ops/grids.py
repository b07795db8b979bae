"""Sampling an image or a volume at the positions in a grid."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import Array, identity
from compilebackend.passes.ir.index import Index
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.values import TRUE, Expr, apply, const, where
from compilebackend.passes.lowering.builder import Builder
from compilebackend.passes.lowering.ops import formulas as f
from compilebackend.passes.lowering.ops.scatters import accumulator, scatter_into
from compilebackend.passes.lowering.registry import lowers, require
from compilebackend.torch_private.operators import name_of

LINEAR, NEAREST, CUBIC = range(3)  # ATen's numbers for `interpolation_mode`
ZEROS, BORDER, REFLECTION = range(3)  # and for `padding_mode`


class Tap(NamedTuple):
    """One of the elements, along one dimension, that each sample blends. All channels share it."""

    place: Array  # -1 where it is outside
    weight: Array
    slope: Array  # of the weight, as the grid's value changes


@dataclasses.dataclass(frozen=True)
class Sampler:
    mode: int
    padding: int
    aligned: bool
    nan: int = 0  # where padding puts a NaN position: 0 is the first element, 1 the last, -1 outside

    def _bounded(self, position: Expr, extent: Expr) -> tuple[Expr, Expr]:
        """The position after padding, and its slope."""
        slope = const(1, position.dtype)
        if self.padding == REFLECTION:
            low, span = (0.0, extent - 1) if self.aligned else (-0.5, extent)
            distance = abs(position - low)
            phase = distance - 2 * span * apply("floor", distance / (2 * span))
            slope = where((position < low) ^ (phase >= span), -slope, slope)
            position = f.minimum(phase, 2 * span - phase) + low
        if self.padding != ZEROS:
            slope = where((position > 0) & (position < extent - 1), slope, 0)
            lost = extent - 1 if self.nan > 0 else 2 * self.nan
            position = where(f.isnan(position), lost, f.minimum(f.maximum(position, 0), extent - 1))
        return position, slope

    def taps(self, value: Expr, size: Size) -> list[tuple[Expr, Expr, Expr]]:
        extent = values.as_value(size, value.dtype)
        scale = (extent - 1 if self.aligned else extent) * 0.5
        position = (value + 1) * scale - (0.0 if self.aligned else 0.5)
        if self.mode != CUBIC:  # a cubic pads each tap instead
            position, slope = self._bounded(position, extent)
            scale = scale * slope
        left = apply("floor", position)
        t, one = position - left, const(1, value.dtype)
        if self.mode == NEAREST:
            places, weights, slopes = [apply("rint", position)], [one], [one * 0]
        elif self.mode == LINEAR:
            places, weights, slopes = [left, left + 1], [1 - t, t], [-one, one]
        else:
            places = [self._bounded(left + step, extent)[0] for step in range(-1, 3)]
            weights, slopes = f.cubic_weights(t), f.cubic_slopes(t)
        dtype = f.position_dtype(size)
        whole = lambda place: f.minimum(where((place >= 0) & (place < extent), place, -1).to(dtype), size - 1)
        return [
            (whole(place), weight, slope * scale) for place, weight, slope in zip(places, weights, slopes)
        ]


def _corners(cx: Builder, x: Array, grid: Array, options: Sequence[Any]) -> list[tuple[Tap, ...]]:
    """The input elements behind each sample, as one tap per dimension."""
    require(all(sizes.known_le(1, extent) for extent in x.shape[2:]), "an input that may be empty")
    require(x.dtype == grid.dtype and x.dtype.is_floating_point, "operands of dtypes that eager refuses")
    narrow_on_cpu = cx.device.type == "cpu" and x.dtype in values.NARROW_FLOATS
    require(not narrow_on_cpu, "on a CPU, eager rounds each step of a position to half precision")
    mode, padding, aligned = options or (LINEAR, ZEROS, True)  # the one kind that cuDNN has
    on_cpu, is_backward = cx.device.type == "cpu", "backward" in name_of(cx.op)
    nan = 0 if mode == CUBIC or (on_cpu and x.rank == 4) else -1 if is_backward else int(on_cpu)
    sampler = Sampler(mode, padding, aligned, nan)
    shape = [grid.shape[0], 1, *grid.shape[1:-1]]
    at = identity(shape)

    def stored(value: Expr) -> Array:
        return cx.compute(shape, value.dtype, lambda _: value)

    def along(dim: int) -> list[Tap]:
        value = grid.at([at[0], *at[2:], x.rank - 1 - dim])
        return [Tap(*map(stored, parts)) for parts in sampler.taps(value, x.shape[dim])]

    return list(itertools.product(*map(along, range(2, x.rank))))


def _located(x: Array, corner: Sequence[Tap], at: list[Index]) -> tuple[list[Index], Expr]:
    """A corner's coordinates in the input, and whether it is inside."""
    coords, inside = at[:2], TRUE
    for tap, size in zip(corner, x.shape[2:]):
        coords.append(values.as_coordinate(f.maximum(tap.place.at(at), 0).to(torch.int64), size))
        inside = inside & (tap.place.at(at) >= 0)
    return coords, inside


def _weight(corner: Sequence[Tap], at: list[Index], derived: int | None = None) -> Expr:
    factors = [(tap.slope if dim == derived else tap.weight).at(at) for dim, tap in enumerate(corner)]
    return functools.reduce(Expr.__mul__, factors)


def _blend(x: Array, corners: Sequence[Sequence[Tap]], at: list[Index], derived: int | None = None) -> Expr:
    return f.total([x.at(*_located(x, corner, at)) * _weight(corner, at, derived) for corner in corners])


@lowers("grid_sampler_2d grid_sampler_3d cudnn_grid_sampler")
def grid_sample(cx: Builder, x: Array, grid: Array, *options: Any) -> Array:
    corners = _corners(cx, x, grid, options)
    return cx.result(lambda at: _blend(x, corners, at))


@lowers("grid_sampler_2d_backward grid_sampler_3d_backward")
def grid_sample_backward(cx: Builder, grad: Array, x: Array, grid: Array, *options: Any) -> list[Array]:
    corners = _corners(cx, x, grid, options[:3])

    def write(corner: Sequence[Tap], at: list[Index]) -> tuple:
        coords, inside = _located(x, corner, at)
        return coords, grad.at(at) * _weight(corner, at), inside

    def slope(dim: int, at: list[Index]) -> Expr:
        flat = options[:1] == (NEAREST,)  # even where the input is not finite
        return const(0, x.dtype) if flat else grad.at(at) * _blend(x, corners, at, dim)

    of_input = accumulator(cx, x.shape, x.dtype)
    for corner in corners:
        of_input = scatter_into(cx, of_input, grad.shape, "add", functools.partial(write, corner))
    totals = [cx.sum(grad.shape, [1], functools.partial(slope, dim)) for dim in reversed(range(x.rank - 2))]

    def of_grid(at: list[Index]) -> Expr:
        value, *others = (total.at([at[0], 0, *at[1:-1]]) for total in totals)
        for position, other in enumerate(others, 1):
            value = where(values.nonneg(at[-1] - position), other, value)
        return value

    return [of_input, cx.result(of_grid, 1)]


@lowers("cudnn_grid_sampler_backward")
def cudnn_grid_sample_backward(cx: Builder, x: Array, grid: Array, grad: Array) -> list[Array]:
    return grid_sample_backward(cx, grad, x, grid)
