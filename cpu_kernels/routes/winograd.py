"""A 3 by 3 convolution of frozen weights in Winograd's form: 16 multiplications for 2 by 2 pixels, not 36.

In one dimension, four pixels `d` become (d0 - d2, d1 + d2, d2 - d1, d3 - d1), and three taps `g` become
(g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g2). Their products `m` give m0 + m1 + m2 and m3 + m1 - m2.
Larger tiles save more, and lose more digits than the direct sum does.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compilebackend.cpu_kernels.products.problem import Batch, Problem
from compilebackend.cpu_kernels.products.product import Product, ResultType
from compilebackend.cpu_kernels.routes.matmul import dense, tile
from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import Array, identity
from compilebackend.passes.ir.index import Index, as_index, axes
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.steps import Routine, Stage, Strided
from compilebackend.passes.ir.values import Expr
from compilebackend.passes.lowering.builder import Builder, Meta
from compilebackend.passes.lowering.layouts import readable
from compilebackend.passes.lowering.ops.linear import channels_last

LARGEST_PIXEL = 2.0**60  # beyond it, a difference of two might overflow in the product where neither would
PLANE_GAP = 16  # elements: keeps the 16 planes in different cache sets
MAX_BYTES = 32 << 20  # of the transformed image and sums, which have to stay in the last cache
# Costs are in multiply-adds of one element.
TRANSFORM_COST = 10  # for each of those elements
FETCH_COST = 40  # for each element of a weight, which comes from memory


def pays(batch: int, plane: Sequence[int], channels: int, outputs: int) -> bool:
    """`plane` is the height and the width of the result."""
    tiles = batch * -(-plane[0] // 2) * -(-plane[1] // 2)
    moved, weights = 16 * tiles * (channels + outputs), channels * outputs
    direct = 9 * weights * max(batch * plane[0] * plane[1], FETCH_COST)
    cost = 16 * weights * max(tiles, FETCH_COST) + TRANSFORM_COST * moved
    return 4 * moved <= MAX_BYTES and 1.2 * cost < direct


@dataclasses.dataclass(frozen=True, eq=False)
class Planes(Routine):
    """The 16 products. It takes the largest pixel, the image, the weight, and then the product's arguments.

    Infinities would cancel in them. The direct results then go to the corners, which each reach one pixel.
    """

    product: Product
    padding: tuple[int, ...]
    name: str = "cb_winograd"

    def built(self) -> Planes:
        return dataclasses.replace(self, product=self.product.built())

    def load(self) -> Callable[..., Any]:
        multiply = self.product.load()

        def call(largest: torch.Tensor, image: torch.Tensor, weight: torch.Tensor, *args: Any) -> Any:
            sums = multiply(*args)
            if not largest.item() < LARGEST_PIXEL:
                direct = torch.nn.functional.conv2d(image, weight, padding=self.padding).permute(0, 2, 3, 1)
                sums.zero_()
                for down, across in itertools.product(range(2), repeat=2):
                    part = direct[:, down::2, across::2]
                    sums[3 * down, 3 * across, :, : part.shape[1], : part.shape[2]] = part
            return sums

        return call


def _planes(tiles: Sequence[Size], channels: Size) -> tuple[tuple[Size, ...], tuple[Size, ...]]:
    """The shape and the strides."""
    step = sizes.product(plane := (*tiles, channels)) + PLANE_GAP
    return (4, 4, *plane), (4 * step, step, *sizes.dense_strides(plane))


def _differences(d: Sequence[Expr]) -> list[Expr]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]]


def _transformed(cx: Builder, x: Array, tiles: Sequence[Size], padding: Sequence[int]) -> Array:
    """One stage for each plane. They fuse, and then share their loads and half of their additions."""
    shape, strides = _planes(tiles, x.shape[1])
    buffer, at = cx.buffer(shape, x.dtype, strides), identity(shape[2:])

    def pixel(down: int, across: int) -> Expr:
        y, z = 2 * at[1] + down - padding[0], 2 * at[2] + across - padding[1]
        return x.at([at[0], at[3], y, z], values.in_range(y, x.shape[2]) & values.in_range(z, x.shape[3]))

    rows = [_differences([pixel(down, across) for across in range(4)]) for down in range(4)]
    for across, column in enumerate(zip(*rows)):
        for down, value in enumerate(_differences(column)):
            coords = (as_index(down), as_index(across), *at)
            cx.add(Stage(buffer, axes(shape[2:]), (), coords, value, (cx.origin,), defines=False))
    cx.fix(buffer)
    return Array.of(buffer)


def correlate(
    cx: Builder, x: Array, weight: Array, panels: Array, grid: Sequence[Size], padding: Sequence[int]
) -> Array:
    """`panels` is the transformed weight, as (plane, panel, channel, output of the panel)."""
    image, (outputs, channels) = readable(cx, x, channels_last(x.shape)), weight.shape[:2]
    x, tiles = image.array, (x.shape[0], *(sizes.ceil_div(extent, 2) for extent in grid))
    pixels = _transformed(cx, x, tiles, padding)
    (largest,) = cx.reduce("max", x.shape, range(4), lambda at: abs(x.at(at)))

    result = ResultType(*_planes(tiles, outputs), torch.float32)
    planes = Batch(16, pixels.buffer.strides[1], sizes.product(panels.shape[1:]), result.strides[1])
    problem = Problem(sizes.product(tiles), outputs, channels, channels, 1, 0, 0, outputs)
    problem = problem._replace(batches=(Batch(), Batch(), planes)).on_panels(tile())
    product = Product("cb_winograd", torch.float32, tile(), problem, (result,))
    args = product.arguments([Strided(pixels), dense(cx, panels)])
    given = dense(cx, largest), image, readable(cx, weight, sizes.dense_strides(weight.shape), lambda _: True)
    sums = cx.call(Planes(product, tuple(padding)), (*given, *args), Meta(*result, cx.device))

    def combined(position: Index, term: Callable[[Any], Expr]) -> Expr:
        sign = values.as_value(1 - position % 2 * 2, torch.float32)
        return term(position % 2 * 3) + (term(1) + sign * term(2))

    def element(at: list[Index]) -> Expr:
        place = at[0], at[2] // 2, at[3] // 2, at[1]
        return combined(at[2], lambda down: combined(at[3], lambda across: sums.at([down, across, *place])))

    y = cx.compute([x.shape[0], outputs, *grid], torch.float32, element)
    y.buffer.strides = channels_last(y.shape)  # unless a reader wants others
    return y
