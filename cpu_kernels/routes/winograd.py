"""A 3 by 3 convolution in Winograd's form: 16 multiplications for 2 by 2 pixels, not 36.

In one dimension, four pixels `d` become (d0 - d2, d1 + d2, d2 - d1, d3 - d1), and three taps `g` become
(g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g2). Their products `m` give m0 + m1 + m2 and m3 + m1 - m2.
The weight's gradient takes the last two steps backwards. Larger tiles save more, and lose more digits than
the direct sum does.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compilebackend.cpu_kernels.products.problem import Batch, Problem
from compilebackend.cpu_kernels.routes.matmul import dense, run, tile
from compilebackend.passes.freezing.arrange import peaks_of
from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import Array, identity
from compilebackend.passes.ir.index import Index, as_index, axes
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.steps import Routine, Stage, Strided
from compilebackend.passes.ir.values import Expr
from compilebackend.passes.lowering.builder import Builder, Meta
from compilebackend.passes.lowering.layouts import readable
from compilebackend.passes.lowering.ops.linear import channels_last
from compilebackend.torch_private.per_call import empty_cpu

LARGEST = 2.0**48  # beyond it, terms that ought to cancel might overflow
TAP_SPREAD = 64  # a tap this much weaker than another, as a masked one is, would let its pixels leak
MIN_SIDE = 4  # a narrower plane is mostly padding, whose terms cost the direct sum no digits
PLANE_GAP = 16  # elements: keeps the 16 planes in different cache sets
MAX_BYTES = 14 << 20  # of the transformed image and sums, which have to stay in the last cache
# Costs are in multiply-adds of one element.
TRANSFORM_COST = 10  # for each of those elements
FETCH_COST = 40  # for each element of a weight, which comes from memory
WEIGHT_COST = 24  # for each element of a transformed one, unless it is frozen

Line = Callable[[Sequence[Expr]], Sequence[Expr]]  # a step of the form, in one dimension
Pair = Sequence[Any]


def pays(batch: int, plane: Sequence[int], channels: int, outputs: int, frozen: bool) -> bool:
    """`plane` is the height and the width of the result."""
    tiles = batch * -(-plane[0] // 2) * -(-plane[1] // 2)
    moved, weights = 16 * tiles * (channels + outputs), channels * outputs
    direct = 9 * weights * max(batch * plane[0] * plane[1], FETCH_COST)
    cost = 16 * weights * (max(tiles, FETCH_COST) + WEIGHT_COST * (not frozen)) + TRANSFORM_COST * moved
    return min(plane) >= MIN_SIDE and 4 * moved <= MAX_BYTES and 1.2 * cost < direct


@dataclasses.dataclass(frozen=True, eq=False)
class Direct(Routine):
    """The library's result where a flag asks for it, and otherwise memory that no one reads."""

    kind: str
    padding: tuple[int, ...]
    layout: tuple[Any, ...]
    name: str = "cb_unless_winograd"

    def load(self) -> Callable[..., Any]:
        library: Any = {
            "forward": torch.conv2d,
            "transposed": torch.conv_transpose2d,
            "weight": lambda x, grad, padding: torch.nn.grad.conv2d_weight(
                x, self.layout[0], grad, 1, padding
            ),
        }[self.kind]

        def call(flag: torch.Tensor, *operands: torch.Tensor) -> torch.Tensor:
            result = empty_cpu(*self.layout, torch.float32)
            return result.copy_(library(*operands, padding=self.padding)) if flag.item() else result

        return call


def _of_pixels(d: Sequence[Expr]) -> list[Expr]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]]


def _of_taps(g: Sequence[Expr]) -> list[Expr]:
    return [g[0], (g[0] + g[2] + g[1]) * 0.5, (g[0] + g[2] - g[1]) * 0.5, g[2]]


def _of_gradients(y: Sequence[Expr]) -> list[Expr]:
    return [y[0], y[0] + y[1], y[0] - y[1], y[1]]


def _to_taps(m: Sequence[Expr]) -> list[Expr]:
    return [m[0] + (m[1] + m[2]) * 0.5, (m[1] - m[2]) * 0.5, m[3] + (m[1] + m[2]) * 0.5]


def _layout(plane: Sequence[Size], side: int = 4) -> tuple[tuple[Size, ...], tuple[Size, ...]]:
    step = sizes.product(plane) + PLANE_GAP
    return (side, side, *plane), (side * step, step, *sizes.dense_strides(plane))


def _planes(cx: Builder, plane: Sequence[Size], line: Line, side: int, source: Callable[..., Expr]) -> Array:
    """Transforms the square `source(at, down, across)` at each place of a plane.

    There is one stage for each plane. They fuse, and then share their loads and half of their additions.
    """
    at = identity(plane)
    rows = [line([source(at, down, across) for across in range(side)]) for down in range(side)]
    shape, strides = _layout(plane, len(rows[0]))
    buffer = cx.buffer(shape, torch.float32, strides)
    for across, column in enumerate(zip(*rows)):
        for down, value in enumerate(line(column)):
            coords = (as_index(down), as_index(across), *at)
            cx.add(Stage(buffer, axes(plane), (), coords, value, (cx.origin,), defines=False))
    cx.fix(buffer)
    return Array.of(buffer)


def _tiles(cx: Builder, x: Array, grid: Pair, line: Line, side: int, padding: Pair) -> Array:
    """(plane, image, tile's row, tile's column, channel)."""

    def pixel(at: Sequence[Index], down: int, across: int) -> Expr:
        y, z = 2 * at[1] + down - padding[0], 2 * at[2] + across - padding[1]
        return x.at([at[0], at[3], y, z], values.in_range(y, x.shape[2]) & values.in_range(z, x.shape[3]))

    return _planes(cx, (x.shape[0], *(sizes.ceil_div(n, 2) for n in grid), x.shape[1]), line, side, pixel)


def _multiplied(cx: Builder, problem: Problem, a: Array, b: Strided, b_step: Size, plane: Pair) -> Array:
    shape, strides = _layout(plane)
    batches = Batch(), Batch(), Batch(16, a.buffer.strides[1], b_step, strides[1])
    return run(cx, "cb_winograd", problem._replace(batches=batches), Strided(a), b, shape, strides)


def _largest(cx: Builder, x: Array, dims: Sequence[int] = range(4)) -> Array:
    return cx.reduce("max", x.shape, dims, lambda at: abs(x.at(at)))[0]


def _is_huge(largest: Array) -> Expr:
    return ~(largest.at([0] * 4) < LARGEST)


def _has_odd_taps(cx: Builder, peaks: Array) -> Expr:
    """Whether some channel has a huge or a masked tap. `peaks` is (channel, y, x)."""
    (weakest,), (strongest,) = (cx.reduce(op, peaks.shape, (1, 2), peaks.at) for op in ("min", "max"))

    def odd(at: list[Index]) -> Expr:
        return ~(strongest.at(at) < LARGEST) | (weakest.at(at) * TAP_SPREAD < strongest.at(at))

    return cx.reduce("max", weakest.shape, range(3), odd)[0].at([0] * 3)


def _unless(
    cx: Builder, unusual: Expr, direct: Direct, operands: Sequence[Strided], element: Callable[..., Expr]
) -> Array:
    """Infinities would cancel in Winograd's form, so the library computes what is `unusual`."""
    flag, (shape, strides) = cx.compute((), torch.bool, lambda _: unusual), direct.layout
    exact = cx.call(direct, (dense(cx, flag), *operands), Meta(shape, strides, torch.float32, cx.device))
    y = cx.compute(
        shape, torch.float32, lambda at: values.where(flag.at(()), exact.at(at, flag.at(())), element(at))
    )
    y.buffer.strides = strides  # unless a reader wants others
    return y


def _image(cx: Builder, x: Array) -> Strided:
    return readable(cx, x, channels_last(x.shape))


def convolve(
    cx: Builder, x: Array, weight: Array, grid: Pair, padding: Pair, transposed: bool, panels: Array | None
) -> Array:
    """`panels` is a frozen weight that is transformed already, as (plane, panel, channel, panel's output)."""
    image, outputs, channels = _image(cx, x), weight.shape[transposed], x.shape[1]
    given = readable(cx, weight, sizes.dense_strides(weight.shape), lambda _: True, natural=True)
    pixels = _tiles(cx, image.array, grid, _of_pixels, 4, [2 - n for n in padding] if transposed else padding)
    tiles, unusual = pixels.shape[2:5], _is_huge(_largest(cx, image.array))
    problem = Problem(sizes.product(tiles), outputs, channels, channels, 1, 0, 0, outputs)
    if panels:
        b, step, problem = dense(cx, panels), sizes.product(panels.shape[1:]), problem.on_panels(tile())
        unusual |= _has_odd_taps(cx, peaks_of(cx, weight))
    else:
        w = readable(cx, weight, sizes.dense_strides(weight.shape, (1, 2, 3, 0))).array
        tap = lambda at, *place: w.at([at[1], at[0], *(2 - n if transposed else n for n in place)])
        b = Strided(planes := _planes(cx, (w.shape[1], w.shape[0]), _of_taps, 3, tap))
        step, steps = planes.buffer.strides[1], (1, channels) if transposed else (outputs, 1)
        problem = problem._replace(b_channel=steps[0], b_column=steps[1])
        for dim in (0, 1):
            unusual |= _has_odd_taps(cx, _largest(cx, w, [dim]).reshape([w.shape[1 - dim], 3, 3]))
    sums = _multiplied(cx, problem, pixels, b, step, (*tiles, outputs))

    def combined(position: Index, term: Callable[[Any], Expr]) -> Expr:
        sign = values.as_value(1 - position % 2 * 2, torch.float32)
        return term(position % 2 * 3) + (term(1) + sign * term(2))

    def element(at: list[Index]) -> Expr:
        place = at[0], at[2] // 2, at[3] // 2, at[1]
        return combined(at[2], lambda down: combined(at[3], lambda across: sums.at([down, across, *place])))

    shape = (x.shape[0], outputs, *grid)
    direct = Direct("transposed" if transposed else "forward", tuple(padding), (shape, channels_last(shape)))
    return _unless(cx, unusual, direct, (image, given), element)


def weight_gradient(cx: Builder, grad: Array, x: Array, padding: Pair) -> Array:
    images, (_, outputs, *grid), channels = [_image(cx, each) for each in (x, grad)], grad.shape, x.shape[1]
    pixels = _tiles(cx, images[0].array, grid, _of_pixels, 4, padding)
    gradients = _tiles(cx, images[1].array, grid, _of_gradients, 2, (0, 0))
    problem = Problem(outputs, channels, sizes.product(pixels.shape[2:5]), 1, outputs, channels, 1, channels)
    sums = _multiplied(cx, problem, gradients, Strided(pixels), pixels.buffer.strides[1], (outputs, channels))
    taps = _planes(cx, (outputs, channels), _to_taps, 4, lambda at, *place: sums.at([*place, *at]))
    unusual = _is_huge(_largest(cx, images[0].array)) | _is_huge(_largest(cx, images[1].array))
    shape = (outputs, channels, 3, 3)
    direct = Direct("weight", tuple(padding), (shape, channels_last(shape)))
    return _unless(cx, unusual, direct, images, taps.permute([2, 3, 0, 1]).at)
