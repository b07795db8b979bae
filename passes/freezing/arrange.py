"""Stores each weight in the form that its device multiplies fastest."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from compilebackend.passes.freezing.layers import Layer, aten, fake, layers, replace_with_columns
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.lowering.builder import Builder
from compilebackend.passes.lowering.ops.linear import runs_channels_last
from compilebackend.passes.lowering.ops.padding import padding_for, pays
from compilebackend.passes.lowering.registry import lowers
from compilebackend.passes.rewrites.editing import define


class Panels(NamedTuple):
    """A weight (output, channel, *taps) is stored as (panel, block, tap, block's channel, panel's output)."""

    outputs: int
    channels: int
    winograd: bool = False  # then it is (plane, panel, channel, panel's output): see the CPU's route


def _unpack(packed: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    weight = packed.permute(0, 4, 1, 3, 2).flatten(0, 1)[: shape[0]]
    return weight.reshape(shape).clone(memory_format=torch.contiguous_format)


define("unpack(Tensor packed, int[] shape) -> Tensor", _unpack)


@lowers("cb::unpack")
def unpack(cx: Builder, packed: Array, shape: Sequence[int]) -> Array:
    """A route that can read the panels asks `panels_of`, and then this copy is never made."""
    panels, blocks, taps, channels, width = packed.shape
    rows = packed.permute([0, 4, 1, 3, 2]).reshape([panels * width, blocks * channels * taps])
    weight = cx.copy(rows.narrow(0, 0, shape[0]).reshape(shape))
    cx.graph.packed[weight] = (packed,)
    return weight


define("beside(Tensor weight, Tensor transformed, Tensor peaks) -> Tensor", lambda weight, *_: weight.clone())


@lowers("cb::beside")
def beside(cx: Builder, weight: Array, transformed: Array, peaks: Array) -> Array:
    """The weight, for a route that reads it in another form too."""
    cx.graph.packed[weight := cx.copy(weight)] = transformed, peaks
    return weight


def panels_of(cx: Builder, weight: Array) -> Array | None:
    return cx.graph.packed.get(weight, (None,))[0]


def peaks_of(cx: Builder, weight: Array) -> Array:
    """Of a weight in Winograd's form: each tap's largest magnitude, for each output and then each channel."""
    return cx.graph.packed[weight][1]


def arrange_weights(graph: Graph, known: Container[Node], panels: Callable[[Layer], Panels | None]) -> None:
    for layer in layers(list(graph.nodes), known):
        (layer,) = layers([layer.node], known)  # its input may have been replaced
        if chosen := panels(layer):
            (_transform if chosen.winograd else _pack)(layer, chosen)
        elif layer.is_linear:
            _pad(layer)
        else:
            _to_channels_last(layer)


def _to_channels_last(layer: Layer) -> None:
    weight, layout = fake(layer.operand), torch.channels_last
    pays = runs_channels_last(weight.shape, weight.dtype, weight.device, layer.node.args[3:])
    if pays and not weight.is_contiguous(memory_format=layout):
        layer.set(layer.call(aten.clone.default, layer.operand, memory_format=layout), layer.bias)


def _padded(layer: Layer, node: Node, count: int) -> Node:
    """With that many more outputs."""
    padded = layer.call(aten.constant_pad_nd.default, node, [*[0] * (2 * fake(node).dim() - 1), count])
    padded.meta["arranged"] = True  # so it is folded whatever its size
    return padded


def _pack(layer: Layer, panels: Panels) -> None:
    weight = layer.weight()
    outputs, channels, *_ = shape = [*fake(weight).shape]
    blocks = [-(-outputs // panels.outputs), panels.outputs, channels // panels.channels, panels.channels, -1]
    padded = _padded(layer, weight, -outputs % panels.outputs)
    dense = layer.call(aten.clone.default, padded, memory_format=torch.contiguous_format)
    order = layer.call(aten.permute.default, layer.call(aten.view.default, dense, blocks), [0, 2, 4, 3, 1])
    packed = layer.call(aten.clone.default, order, memory_format=torch.contiguous_format)
    layer.set(layer.call(torch.ops.cb.unpack.default, packed, shape), layer.bias)


def _transform(layer: Layer, panels: Panels) -> None:
    call, outputs = layer.call, layer.outputs
    weight = call.cast(_padded(layer, layer.operand, -outputs % panels.outputs), torch.float64)
    for dim in (2, 3):
        first, middle, last = (call(aten.select.int, weight, dim, at) for at in range(3))
        ends = call(aten.add.Tensor, first, last)
        means = (
            call(aten.mul.Tensor, call(op, ends, middle), 0.5) for op in (aten.add.Tensor, aten.sub.Tensor)
        )
        weight = call(aten.stack.default, [first, *means, last], dim)
    blocks = call(
        aten.reshape.default, call.cast(weight, torch.float32), [-1, panels.outputs, panels.channels, 16]
    )
    order = call(aten.permute.default, blocks, [3, 0, 2, 1])
    packed = call(aten.clone.default, order, memory_format=torch.contiguous_format)
    packed.meta["scaled"] = True  # sound only if it stays finite
    magnitudes = call(aten.abs.default, layer.operand)
    peaks = call(aten.cat.default, [call(aten.amax.default, magnitudes, [dim]) for dim in (1, 0)])
    layer.set(call(torch.ops.cb.beside.default, layer.operand, packed, peaks), layer.bias)


def _pad(layer: Layer) -> None:
    x, (depth, outputs) = fake(layer.x), fake(layer.operand).shape
    rows = x.shape[0] if isinstance(x.shape[0], int) else x.shape[0].node.hint or 0
    count = padding_for(outputs, x.dtype) if x.is_cuda else 0
    if count and pays(rows * depth * outputs, rows * outputs * x.itemsize):
        bias = layer.bias and _padded(layer, layer.bias, count)
        replace_with_columns([layer], _padded(layer, layer.weight(), count), bias)
