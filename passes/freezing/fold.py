"""Folds batch norm, and any other scale or shift by channel, into the weights of the layer before it."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch
from torch.fx import Graph, Node

from compilebackend.passes.freezing.layers import Layer, aten, fake, layers

_BATCH_NORM = aten._native_batch_norm_legit_no_training.default
_SCALES = (aten.mul.Tensor, aten.div.Tensor)
_SHIFTS = (aten.add.Tensor, aten.sub.Tensor)


def fold_affine(graph: Graph, known: Container[Node]) -> None:
    for layer in layers(list(graph.nodes), known):
        (layer,) = layers([layer.node], known)  # its input may have been folded away
        folding = _Folding(layer)
        while len(layer.node.users) == 1 and folding.take(next(iter(layer.node.users)), known):
            pass
        folding.finish()


class _Folding:
    """The layer's weights are to be multiplied by `scale`, and its bias is `shift`. Both are wide vectors."""

    def __init__(self, layer: Layer) -> None:
        self.layer, self.call, self.dtype = layer, layer.call, fake(layer.node).dtype
        self.scale: Node | None = None
        self.shift = layer.bias and self._wide(layer.bias)
        self.changed = False

    def _wide(self, node: Node) -> Node:
        return self.call.cast(node, torch.promote_types(self.dtype, torch.float32))

    def take(self, user: Node, known: Container[Node]) -> bool:
        node = self.layer.node
        is_norm = user.target is _BATCH_NORM and [each.args[1:] for each in user.users] == [(0,)]
        if not (is_norm or user.target in _SCALES + _SHIFTS) or user.kwargs or user.args[0] is not node:
            return False
        result = next(iter(user.users)) if is_norm else user
        operands: list[Any] = [each for each in user.args[1:5] if each is not None]
        if not all(each in known and fake(each).device == fake(node).device for each in operands):
            return False
        if _layout(fake(result)) != _layout(fake(node)) or not (is_norm or self._is_by_channel(operands[0])):
            return False
        if is_norm:
            self._normalise(*user.args[1:])
        else:
            vector = self.call(aten.reshape.default, operands[0], [-1])
            self._apply(user.target, self.call(aten.expand.default, vector, [self.layer.outputs]))
        result.replace_all_uses_with(node)
        for each in dict.fromkeys((result, user)):
            node.graph.erase_node(each)
        self.changed = True
        return True

    def _is_by_channel(self, operand: Node) -> bool:
        channel = fake(operand).dim() + 1 - fake(self.layer.node).dim()
        return all(extent == 1 or dim == channel for dim, extent in enumerate(fake(operand).shape))

    def _apply(self, op: Any, vector: Node) -> None:
        vector = self._wide(vector)
        if op in _SCALES:
            self.scale = self.call(op, self.scale or self.call(aten.ones_like.default, vector), vector)
        if self.shift or op in _SHIFTS:
            self.shift = self.call(op, self.shift or self.call(aten.zeros_like.default, vector), vector)

    def _normalise(self, weight: Any, bias: Any, mean: Any, variance: Any, _: Any, eps: Any) -> None:
        deviation = self.call(aten.sqrt.default, self.call(aten.add.Tensor, self._wide(variance), eps))
        steps = (aten.sub.Tensor, aten.div.Tensor, aten.mul.Tensor, aten.add.Tensor)
        for op, vector in zip(steps, (mean, deviation, weight, bias)):
            if vector is not None:
                self._apply(op, vector)

    def finish(self) -> None:
        if not self.changed:
            return
        weight = self.layer.weight()
        if self.scale:
            column = self.call(aten.reshape.default, self.scale, [-1, *[1] * (fake(weight).dim() - 1)])
            weight = self.call.cast(self.call(aten.mul.Tensor, weight, column), self.dtype)
            weight.meta["scaled"] = True  # sound only if it stays finite
        self.layer.set(weight, self.shift and self.call.cast(self.shift, self.dtype))


def _layout(tensor: torch.Tensor) -> str:
    """As text, since comparing symbolic sizes would add guards."""
    steps = [step for extent, step in zip(tensor.shape, tensor.stride()) if str(extent) != "1"]
    return f"{tensor.dtype} {tensor.shape} {steps}"
