"""Convolutions with few channels on a CPU, as sums that fuse. Libraries pad the channels to whole vectors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.index import Index
from compilebackend.passes.ir.values import TRUE, Expr, in_range
from compilebackend.passes.lowering.builder import Builder
from compilebackend.passes.lowering.ops.pooling import MAX_UNROLLED_WINDOW
from compilebackend.passes.rewrites.editing import calls

MAX_OUTPUTS = 2  # of a group
TILE, MAX_TILED = 4, 32  # more outputs share their loads in fours, which keeps up for so many products each
MIN_ROW = 16  # elements: vectors lie along it
MAX_SHALLOW = 160  # products for each result: so few do not repay converting an image there and back
MIN_CONVERTED = 1 << 16  # elements: a smaller image is converted within the second cache


def _is_alone(cx: Builder) -> bool:
    """On a CPU, with planes for channels, and with no other convolution to share a conversion with."""
    first = int(cx.op is not torch.ops.aten.convolution.default)  # a gradient comes before the image
    planar = all(cx.meta(each).strides[-1] == 1 for each in cx.fake_args[first : first + 2])
    return (
        cx.device.type == "cpu" and planar and cx.node is not None and len(calls(cx.node.graph, cx.op)) == 1
    )


def stays_planar(cx: Builder, x: Array, weight: Array) -> bool:
    """Whether the library is faster on the image as it lies than anything on a channels-last copy."""
    shallow = sizes.hint(sizes.product(weight.shape[1:])) <= MAX_SHALLOW
    return shallow and sizes.hint(x.numel) >= MIN_CONVERTED and _is_alone(cx)


def suits(cx: Builder, x: Array, weight: Array, geometry: Sequence[Any]) -> bool:
    steps, padding, dilation, transposed, _, groups = geometry
    known = all(isinstance(n, int) and n > 0 for n in (*weight.shape, *dilation, groups))
    if not known or transposed or any(step != 1 for step in steps) or cx.device.type != "cpu":
        return False
    floats = x.dtype == weight.dtype and x.dtype.is_floating_point and x.rank == weight.rank
    if not floats or sizes.hint(x.shape[-1]) < MIN_ROW or not all(isinstance(n, int) for n in padding):
        return False
    outputs, depth = sizes.hint(weight.shape[0]) // groups, sizes.hint(sizes.product(weight.shape[1:]))
    if outputs <= MAX_OUTPUTS:
        return x.rank == 3 or _is_alone(cx)
    tiles = outputs % TILE == 0 and depth <= MAX_TILED and x.dtype == torch.float32 and groups == 1
    return tiles and cx.op is torch.ops.aten.convolution.default and stays_planar(cx, x, weight)


class Stencil:
    """A position is (image, channel, *place), and a weight's (output channel, channel of its group, *tap)."""

    def __init__(self, cx: Builder, x: Array, weight: Array, geometry: Sequence[Any]) -> None:
        self.cx, self.x, self.weight, self.rank = cx, x, weight, x.rank
        self.padding, self.dilation = (each * ((x.rank - 2) // len(each)) for each in geometry[1:3])
        self.inputs, self.outputs = weight.shape[1], sizes.floor_div(weight.shape[0], geometry[5])
        self.unroll = MAX_UNROLLED_WINDOW if sizes.hint(self.outputs) <= MAX_OUTPUTS else 0

    def _padded(self, image: Array, margins: Sequence[int]) -> Array:
        """A loop over the taps is faster on a copy than with masks."""
        if not any(margins):
            return image

        def element(at: list[Index]) -> Expr:
            place = [coord - margin for coord, margin in zip(at[2:], margins)]
            inside = functools.reduce(Expr.__and__, map(in_range, place, image.shape[2:]), TRUE)
            return image.at([*at[:2], *place], inside)

        shape = [*image.shape[:2], *(extent + 2 * margin for extent, margin in zip(image.shape[2:], margins))]
        padded = self.cx.compute(shape, image.dtype, element)
        if sizes.hint(sizes.product(self.weight.shape[1:])) > self.unroll:
            self.cx.graph.apart.add(padded.buffer)
        return padded

    def _moved(self, place: Sequence[Index], tap: Sequence[Index]) -> list[Index]:
        return [coord + offset * step for coord, offset, step in zip(place, tap, self.dilation)]

    def _input(self, x: Array, result: Sequence[Index], channel: Index, tap: Sequence[Index]) -> Expr:
        first = result[1] // self.outputs * self.inputs
        return x.at([result[0], first + channel, *self._moved(result[2:], tap)])

    def _sum(self, shape: Sequence[Any], over: Sequence[Any], term: Any) -> Array:
        rank, body = self.rank, lambda at: term(at[: self.rank], *at[self.rank :])
        dims = range(rank, rank + len(over))
        return self.cx.reduce("sum", [*shape, *over], dims, body, self.unroll)[0].reshape(shape)

    def forward(self) -> Array:
        x = self._padded(self.x, self.padding)

        def term(at: list[Index], channel: Index, *tap: Index) -> Expr:
            return self._input(x, at, channel, tap) * self.weight.at([at[1], channel, *tap])

        return self._sum(self.cx.out.shape, self.weight.shape[1:], term)

    def input_gradient(self, grad: Array) -> Array:
        lasts = [sizes.hint(taps) - 1 for taps in self.weight.shape[2:]]
        grad = self._padded(
            grad, [n * step - pad for n, step, pad in zip(lasts, self.dilation, self.padding)]
        )

        def term(at: list[Index], member: Index, *tap: Index) -> Expr:
            output = at[1] // self.inputs * self.outputs + member
            place = self._moved(at[2:], [last - offset for last, offset in zip(lasts, tap)])
            return grad.at([at[0], output, *place]) * self.weight.at([output, at[1] % self.inputs, *tap])

        return self._sum(self.x.shape, [self.outputs, *self.weight.shape[2:]], term)

    def weight_gradient(self, grad: Array) -> Array:
        x = self._padded(self.x, self.padding)

        def term(at: list[Index], image: Index, *place: Index) -> Expr:
            return grad.at([image, at[0], *place]) * self._input(x, [image, at[0], *place], at[1], at[2:])

        return self._sum(self.weight.shape, [grad.shape[0], *grad.shape[2:]], term)
