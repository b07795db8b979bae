"""Linear and convolution layers whose weights are constants, as the rewrites see them."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch.fx import Node

from compilebackend.passes.rewrites.editing import Before, fake

aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class Layer:
    """Its result has the outputs along dimension 1."""

    node: Node
    x: Node
    operand: Node  # a convolution's weight, or the transpose of a linear layer's
    bias: Node | None

    @staticmethod
    def at(node: Node, known: Container[Node]) -> Layer | None:
        args: Any = node.args
        if node.target is aten.mm.default:
            layer = Layer(node, args[0], args[1], None)
        elif (
            node.target is aten.addmm.default
            and not node.kwargs
            and fake(args[0]).shape == fake(node).shape[1:]
        ):
            layer = Layer(node, args[1], args[2], args[0])
        elif node.target is aten.convolution.default and not args[6]:
            layer = Layer(node, *args[:3])
        else:
            return None
        fixed = layer.operand in known and (layer.bias is None or layer.bias in known) and node not in known
        return layer if fixed and fake(node).is_floating_point() and fake(layer.operand).numel() else None

    @property
    def is_linear(self) -> bool:
        return self.node.target is not aten.convolution.default

    @property
    def outputs(self) -> int:
        return fake(self.operand).shape[self.is_linear]

    @property
    def call(self) -> Before:
        return Before(self.node)

    def weight(self) -> Node:
        """With the outputs along dimension 0."""
        return self.call(aten.t.default, self.operand) if self.is_linear else self.operand

    def set(self, weight: Node, bias: Node | None) -> None:
        """The result keeps its fake value, and so eager's strides."""
        node = self.node
        if not self.is_linear:
            node.args = (self.x, weight, bias, *node.args[3:])
            return
        operands = (self.x, self.call(aten.t.default, weight))
        node.target, node.args = (
            (aten.addmm.default, (bias, *operands)) if bias else (aten.mm.default, operands)
        )


def layers(nodes: Sequence[Node], known: Container[Node]) -> list[Layer]:
    return [layer for node in nodes if (layer := Layer.at(node, known))]


def replace_with_columns(parts: Sequence[Layer], weight: Node, bias: Node | None) -> None:
    """Linear layers become consecutive columns of one product, which runs where the first did."""
    call = parts[0].call
    operands = (parts[0].x, call(aten.t.default, weight))
    product = call(aten.addmm.default, bias, *operands) if bias else call(aten.mm.default, *operands)
    start = 0
    for layer in parts:
        columns = layer.call(aten.slice.Tensor, product, 1, start, start := start + layer.outputs)
        # Later views rely on eager's strides. Readers see through the copy, so it is seldom made.
        dense = layer.call(aten.clone.default, columns, memory_format=torch.contiguous_format)
        layer.node.replace_all_uses_with(dense)
    for layer in parts:
        layer.node.graph.erase_node(layer.node)
