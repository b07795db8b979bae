"""Recurrent networks, layer by layer, since torch's decomposition forgets the dropout between the layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule

from compilebackend.passes.rewrites.editing import calls

_KINDS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
MAX_UNROLLED = 64  # steps: without gradients the library takes a longer sequence, which compiles in no time


def split_layers(module: GraphModule) -> None:
    for graph in (each for each in module.modules() if isinstance(each, GraphModule)):
        for kind in _KINDS:
            for node in calls(graph.graph, getattr(torch, kind)):
                if isinstance(node.args[3], bool):  # not the form for packed sequences
                    node.target, node.args = by_layers, (kind, *node.args)
                    graph.recompile()


def batch_weight_gradients(module: GraphModule) -> None:
    """Only in a graph that is differentiated once."""
    names = (getattr(node.target, "__name__", "") for node in module.graph.nodes)
    if any(name == "grad" or name.endswith("_increment_nesting") for name in names):  # as `torch.func` leaves
        return
    for node in calls(module.graph, by_layers):
        node.update_kwarg("once", True)
        module.recompile()


def by_layers(
    kind: str, x: Tensor, state: Any, weights: Sequence[Tensor], *form: Any, once: bool = False
) -> Any:
    has_bias, layers, dropout, training, both_ways, batch_first = form
    x, ways, finals = x.transpose(0, 1) if batch_first else x, 1 + both_ways, []
    count = len(weights) // (layers * ways)
    for layer in range(layers):
        x = torch.dropout(x.contiguous(), dropout, training) if layer and dropout else x
        outputs = []
        for at in range(layer * ways, (layer + 1) * ways):
            own, steps = weights[at * count : (at + 1) * count], x.flip(0) if at % ways else x
            if kind == "lstm":
                y, *final = _lstm(steps, state[0][at], state[1][at], own, has_bias, training, once)
            else:
                y, h = getattr(torch, kind)(
                    steps, state[at : at + 1], own, has_bias, 1, 0, training, False, False
                )
                final = [h[0]]
            outputs.append(y.flip(0) if at % ways else y)
            finals.append(final)
        x = torch.cat(outputs, 2) if both_ways else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals))


def _lstm(
    x: Tensor, h: Tensor, c: Tensor, weights: Sequence[Tensor], has_bias: bool, training: bool, once: bool
) -> tuple[Tensor, Tensor, Tensor]:
    learns = torch.is_grad_enabled() and any(each.requires_grad for each in (x, h, c, *weights))
    if not learns and not (isinstance(x.shape[0], int) and x.shape[0] <= MAX_UNROLLED):
        y, h, c = torch.lstm(x, (h[None], c[None]), weights, has_bias, 1, 0, training, False, False)
        return y, h[0], c[0]
    given = F.linear(x.contiguous(), weights[0], weights[2] + weights[3] if has_bias else None)
    h, c = h.to(given.dtype), c.to(given.dtype)  # under autocast
    recurrent, states = weights[1], [h]
    if once and learns:
        given, recurrent = _WeightGradient.apply(given, recurrent, states), recurrent.detach()
    for step in given.unbind():
        admit, forget, cell, output = (step + h @ recurrent.t()).chunk(4, 1)
        c = forget.sigmoid() * c + admit.sigmoid() * cell.tanh()
        h = output.sigmoid() * c.tanh()
        states.append(h := h @ weights[-1].t() if len(weights) % 2 else h)
    return torch.stack(states[1:]), h, c


class _WeightGradient(torch.autograd.Function):
    """That of the recurrent weight as one product over all steps, and not a product and a sum for each."""

    @staticmethod
    def forward(ctx: Any, gates: Tensor, weight: Tensor, states: list[Tensor]) -> Tensor:
        ctx.states = states  # which the steps have yet to fill
        return gates.view_as(gates)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        states = torch.cat(ctx.states[:-1])
        return gradient, gradient.flatten(0, 1).t() @ states if ctx.needs_input_grad[1] else None, None
