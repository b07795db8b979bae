"""Keeps log-probabilities out of memory: they are recomputed from the logits and two numbers per row."""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compilebackend.passes.rewrites.editing import Before, calls, define, fake, replace

aten = torch.ops.aten


def _statistics(x: torch.Tensor, dim: int) -> tuple[torch.Tensor, ...]:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    peak = wide.amax(dim, keepdim=True)
    powers = (wide - peak).exp()
    return peak, powers.sum(dim, keepdim=True).log(), powers


def _backward(
    grad: torch.Tensor, x: torch.Tensor, peak: torch.Tensor | None, log_total: torch.Tensor, dim: int
) -> torch.Tensor:
    """With no `peak`, `x` holds the powers and not the logits."""
    shares = x * (-log_total).exp() if peak is None else (x - peak - log_total).exp()
    return (grad - shares * grad.sum(dim, keepdim=True, dtype=log_total.dtype)).to(x.dtype).contiguous()


_STATISTICS = define("log_softmax_statistics(Tensor x, int dim) -> (Tensor, Tensor, Tensor)", _statistics)
_OPERANDS = "Tensor grad, Tensor x, Tensor? peak, Tensor log_total, int dim"
_BACKWARD = define(f"log_softmax_backward({_OPERANDS}) -> Tensor", _backward)


def recompute_log_probabilities(joint: Graph, is_exposed: Callable[[Node], bool]) -> None:
    """Logits that the user may overwrite would be copied. Their powers cost no more, and spare an `exp`."""
    for node in calls(joint, aten.nll_loss_backward.default, aten.nll_loss2d_backward.default):
        add = Before(node)  # it uses only the shape of its input
        node.update_arg(1, add(aten.new_empty.default, node.args[0], add.shape(node.args[1])))
    for node in calls(joint, aten._log_softmax_backward_data.default):
        forward = node.args[1]
        if forward.target is not aten._log_softmax.default or forward.args[1] != node.args[2]:
            continue
        logits = fake(forward.args[0])
        same = logits.dtype == fake(node).dtype == fake(forward).dtype
        if same and logits.dim() and statically_known_true(logits.numel() > 0) and logits.is_contiguous():
            _through_statistics(forward, node, logits.itemsize >= 4 and is_exposed(forward.args[0]))


def _through_statistics(forward: Node, backward: Node, saves_powers: bool) -> None:
    """The forward uses the statistics too, or the partitioner would leave them to the backward."""
    (x, dim), add = forward.args[:2], Before(forward)
    statistics = add(_STATISTICS, x, dim)
    peak, log_total = (add(operator.getitem, statistics, which) for which in range(2))
    saved = (add(operator.getitem, statistics, 2), None) if saves_powers else (x, peak)
    result = add.cast(add(aten.sub.Tensor, add(aten.sub.Tensor, x, peak), log_total), fake(forward).dtype)
    replace(backward, Before(backward)(_BACKWARD, backward.args[0], *saved, log_total, dim))
    replace(forward, result)
