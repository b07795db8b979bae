"""Convolution and its gradients as products of our own, on channels-last images and weights as they lie.

An image is (batch, channel, y, x), and a weight (output channel, input channel of its group, y, x).
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from compilebackend.cpu_kernels.products.problem import (
    MAX_TAPS,
    MIN_CHANNELS,
    MIN_COLUMNS,
    Batch,
    Form,
    Problem,
    Window,
)
from compilebackend.cpu_kernels.routes import winograd
from compilebackend.cpu_kernels.routes.choice import has_routine
from compilebackend.cpu_kernels.routes.matmul import dense, run, tile
from compilebackend.passes.freezing.arrange import panels_of
from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.index import Index
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.steps import Strided
from compilebackend.passes.ir.values import Expr
from compilebackend.passes.lowering.builder import Builder
from compilebackend.passes.lowering.layouts import readable
from compilebackend.passes.lowering.ops.linear import bias_gradient, channels_last
from compilebackend.passes.lowering.ops.stencils import stays_planar
from compilebackend.passes.lowering.registry import require

MAX_PHASES = 4  # a strided gradient is one product for each position within a stride

Pair = Sequence[Any]


class Geometry(NamedTuple):
    steps: Pair
    padding: Pair
    dilation: Pair
    groups: int


def convolution(cx: Builder, x: Array, weight: Array, bias: Array | None, *details: Any) -> Array:
    geometry, transposed = _checked(cx, x, weight, cx.out.shape, *details)
    require(bias is None or bias.dtype == x.dtype, "a bias of another dtype")
    forward = _spread if transposed else _correlate
    result = forward(cx, _planar(x), _planar(weight), _plane(cx.out.shape), geometry).reshape(cx.out.shape)
    return result if bias is None else cx.result(lambda at: result.at(at) + bias.at([at[1]]))


def convolution_backward(
    cx: Builder, grad: Array, x: Array, weight: Array, _: Any, *details: Any
) -> list[Any]:
    (geometry, transposed), wanted = _checked(cx, x, weight, grad.shape, *details[:-1]), details[-1]
    require(grad.dtype == x.dtype, "a gradient of another dtype")
    results: list[Any] = [None, None, bias_gradient(cx, grad) if wanted[2] else None]
    if wanted[1]:
        coarse, fine = map(_planar, (x, grad) if transposed else (grad, x))
        results[1] = _weight_gradient(cx, coarse, fine, _plane(weight.shape), geometry).reshape(weight.shape)
    if wanted[0]:
        backward = _correlate if transposed else _spread
        results[0] = backward(cx, _planar(grad), _planar(weight), _plane(x.shape), geometry).reshape(x.shape)
    return results


def _checked(
    cx: Builder, x: Array, weight: Array, result: Sequence[Size],
    steps: Pair, padding: Pair, dilation: Pair, transposed: bool, _: Pair, groups: int,
) -> tuple[Geometry, bool]:  # fmt: skip
    require(
        x.rank in (3, 4) and x.dtype == weight.dtype and len(result) == weight.rank == x.rank, "odd operands"
    )
    require(
        all(isinstance(n, int) for n in (*weight.shape, *steps, *padding, *dilation, groups)), "symbolic taps"
    )
    require(all(sizes.known_le(1, n) for n in (*x.shape, *weight.shape, *result[:2])), "it may be empty")
    outputs, channels = map(sizes.hint, weight.shape[:2])
    require(outputs >= MIN_COLUMNS * groups and (groups == 1 or channels >= MIN_CHANNELS), "few channels")
    require(has_routine(x.dtype) and (transposed or not stays_planar(cx, x, weight)), "a library is faster")

    def pair(numbers: Pair, neutral: int) -> Pair:
        return (neutral, numbers[0]) if x.rank == 3 else (numbers[0], numbers[-1])

    return Geometry(pair(steps, 1), pair(padding, 0), pair(dilation, 1), groups), transposed


def _plane(shape: Sequence[Size]) -> Pair:
    return (1, *shape[2:])[-2:]


def _planar(x: Array) -> Array:
    """A sequence is an image of one row."""
    return x.reshape([*x.shape[:2], *_plane(x.shape)])


def _image(cx: Builder, x: Array) -> Strided:
    return readable(cx, x, channels_last(x.shape), lambda strides: strides[1] == 1)


def _window(image: Strided, grid: Pair, taps: Pair, geometry: Geometry) -> Window:
    (_, channels, *plane), (per_image, _, *strides) = image.array.shape, image.final_strides
    channels = sizes.floor_div(channels, geometry.groups)
    moves = (*geometry.steps, *geometry.dilation, *geometry.padding)
    return Window._make((*grid, *plane, channels, per_image, *strides, *moves, taps[1]))


def _is_pointwise(x: Array, grid: Pair, taps: Pair, geometry: Geometry) -> bool:
    return (*taps, *geometry.steps, *geometry.padding, *grid) == (1, 1, 1, 1, 0, 0, *x.shape[2:])


def _is_narrow(channels: Size, taps: Pair, geometry: Geometry) -> bool:
    """Then a row of taps is taken as one, since its channels are adjacent in memory."""
    return (
        sizes.hint(channels) < MIN_CHANNELS and taps[1] > 1 and geometry.dilation[1] == geometry.groups == 1
    )


def _by_rows_of_taps(
    cx: Builder, x: Array, grid: Pair, taps: Pair, geometry: Geometry
) -> tuple[Strided, Window]:
    padding, (*rest, width) = geometry.padding[1], x.shape

    def padded(at: list[Index]) -> Expr:
        return x.at([*at[:3], at[3] - padding], values.in_range(at[3] - padding, width))

    wide = cx.compute([*rest, width + 2 * padding], x.dtype, padded) if padding else x
    image = readable(cx, wide, channels_last(wide.shape))
    window = _window(image, grid, (taps[0], 1), geometry._replace(padding=(geometry.padding[0], 0)))
    return image, window._replace(image_channels=x.shape[1] * taps[1])


def _groups(count: Size, a: Size, b: Size, c: Size) -> tuple[Batch, ...]:
    return Batch(), Batch(), Batch(count, a, b, c)


def _by_groups(weight: Array, groups: int) -> Array:
    return weight.reshape([groups, sizes.floor_div(weight.shape[0], groups), *weight.shape[1:]])


def _suits_winograd(x: Array, outputs: Size, grid: Pair, taps: Pair, geometry: Geometry) -> bool:
    numbers: Any = (x.shape[0], x.shape[1], outputs, *grid)
    plain = (*taps, *geometry.steps, *geometry.dilation, geometry.groups) == (3, 3, 1, 1, 1, 1, 1)
    static = all(isinstance(n, int) for n in (*numbers, *x.shape))
    fits = plain and static and x.dtype == torch.float32 and max(geometry.padding) <= 2
    return fits and winograd.pays(numbers[0], grid, numbers[1], numbers[2], frozen=False)


def _correlate(cx: Builder, x: Array, weight: Array, grid: Pair, geometry: Geometry) -> Array:
    panels = panels_of(cx, weight)
    if panels.rank == 4 if panels else _suits_winograd(x, weight.shape[0], grid, weight.shape[2:], geometry):
        return winograd.convolve(cx, x, weight, grid, geometry.padding, False, panels)
    return _grouped(cx, x, _by_groups(weight, geometry.groups), grid, geometry, panels)


def _grouped(
    cx: Builder, x: Array, weight: Array, grid: Pair, geometry: Geometry, panels: Array | None = None
) -> Array:
    """`weight` is (group, output channel, input channel, y, x)."""
    groups, outputs, channels, *taps = weight.shape
    form, strides = Form.WINDOWS_A, None
    if _is_pointwise(x, grid, taps, geometry):
        image, form = readable(cx, x, channels_last(x.shape)), Form.STRIDED
        window = _window(image, grid, taps, geometry)
    elif _is_narrow(channels, taps, geometry):
        image, window = _by_rows_of_taps(cx, x, grid, taps, geometry)
        strides = sizes.dense_strides(weight.shape, (0, 1, 3, 4, 2))
    else:
        require(sizes.hint(channels) >= MIN_CHANNELS, "few channels")
        window = _window(image := _image(cx, x), grid, taps, geometry)
    require(taps[0] * window.taps_across <= MAX_TAPS, "too many taps")

    shape = (x.shape[0], groups * outputs, *grid)
    extents = x.shape[0] * grid[0] * grid[1], outputs, window.image_channels
    problem = Problem(*extents, x.shape[1], 1, 0, 0, shape[1], form=form, window=window)
    problem = problem._replace(taps=taps[0] * window.taps_across)
    if panels:
        b, problem = dense(cx, panels), problem.on_panels(tile())
    else:
        anyhow = None if strides else lambda _: True
        b = readable(cx, weight, strides or sizes.dense_strides(weight.shape), anyhow, natural=True)
        per_group, *steps = b.final_strides
        named: dict[str, Any] = dict(zip(("b_column", "b_channel", "b_tap_down", "b_tap_across"), steps))
        problem = problem._replace(batches=_groups(groups, channels, per_group, outputs), **named)
    return run(cx, "cb_convolution", problem, image, b, shape, channels_last(shape))


def _spread(cx: Builder, x: Array, weight: Array, plane: Pair, geometry: Geometry) -> Array:
    """The transpose of `_correlate`. Pixels at one position within a stride all meet the same taps."""
    steps, padding, dilation, groups = geometry
    if _suits_winograd(x, weight.shape[1], plane, weight.shape[2:], geometry):
        return winograd.convolve(cx, x, weight, plane, padding, True, None)
    require(
        math.prod(steps) <= MAX_PHASES and all(1 in pair for pair in zip(steps, dilation)), "long strides"
    )
    require(sizes.hint(weight.shape[1]) >= MIN_COLUMNS, "few channels")
    swapped = _by_groups(weight, groups).permute([0, 2, 1, 3, 4])
    grid = [sizes.ceil_div(extent, step) for extent, step in zip(plane, steps)]
    parts = {}
    for phase in itertools.product(*map(range, steps)):
        taps, reach = swapped, []
        for dim, (at, step, margin) in enumerate(zip(phase, steps, padding), 3):
            first = (at + margin) % step
            taps = taps.narrow(dim, first, len(range(first, sizes.hint(taps.shape[dim]), step)), step)
            reach.append(-((at + margin) // step))
        if 0 not in taps.shape:
            backwards = Geometry((1, 1), reach, [-each for each in dilation], groups)
            parts[phase] = _grouped(cx, x, taps, grid, backwards)
    if math.prod(steps) == 1:
        return parts[0, 0]

    def interleaved(at: list[Index]) -> Expr:
        value = values.const(0, values.compute_dtype(x.dtype))
        for phase, part in parts.items():
            here = [values.index_value(n % step).eq(each) for n, step, each in zip(at[2:], steps, phase)]
            element = part.at([*at[:2], *(n // step for n, step in zip(at[2:], steps))])
            value = values.where(here[0] & here[1], element, value)
        return value

    return cx.compute([x.shape[0], groups * weight.shape[1], *plane], x.dtype, interleaved)


def _weight_gradient(cx: Builder, grad: Array, x: Array, taps: Pair, geometry: Geometry) -> Array:
    if _suits_winograd(x, grad.shape[1], grad.shape[2:], taps, geometry):
        return winograd.weight_gradient(cx, grad, x, geometry.padding)
    groups, grid, width = geometry.groups, grad.shape[2:], tile().lanes
    outputs, channels = (sizes.floor_div(each.shape[1], groups) for each in (grad, x))
    a, pixels = readable(cx, grad, channels_last(grad.shape)), grad.shape[0] * grid[0] * grid[1]
    if _is_pointwise(x, grid, taps, geometry):
        batches = _groups(groups, outputs, channels, outputs * channels)
        problem = Problem(outputs, channels, pixels, 1, grad.shape[1], x.shape[1], 1, channels, batches)
        shape: Sequence[Size] = (grad.shape[1], channels, 1, 1)
        image = readable(cx, x, channels_last(x.shape))
        return run(cx, "cb_weight_gradient", problem, a, image, shape, sizes.dense_strides(shape))
    if narrow := _is_narrow(channels, taps, geometry):
        image, window = _by_rows_of_taps(cx, x, grid, taps, geometry)
    else:
        require(sizes.hint(channels) >= MIN_CHANNELS, "few channels")
        window = _window(image := _image(cx, x), grid, taps, geometry)
    shape = (grad.shape[1], taps[0], window.taps_across, sizes.ceil_div(window.image_channels, width) * width)
    columns = sizes.product(shape[1:])
    batches = _groups(groups, outputs, channels, outputs * columns)
    problem = Problem(
        outputs, columns, pixels, 1, grad.shape[1], 0, 0, columns, batches, Form.WINDOWS_B, window=window
    )
    sums = run(cx, "cb_weight_gradient", problem, a, image, shape, sizes.dense_strides(shape))
    source = lambda at: [at[0], at[2], *((0, at[3] * channels + at[1]) if narrow else (at[3], at[1]))]
    return sums.view([grad.shape[1], channels, *taps], source)
