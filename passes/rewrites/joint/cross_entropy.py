"""Keeps log-probabilities out of memory: they are recomputed from the logits and two numbers per row."""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compilebackend.passes.rewrites.editing import insert

aten = torch.ops.aten

_library = torch.library.Library("cb", "FRAGMENT")
_library.define("log_softmax_statistics(Tensor x, int dim) -> (Tensor, Tensor, Tensor)")
_library.define(
    "log_softmax_backward(Tensor grad, Tensor x, Tensor? peak, Tensor log_total, int dim) -> Tensor"
)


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


for _key in ("CompositeExplicitAutograd", "Meta"):
    _library.impl("log_softmax_statistics", _statistics, _key)
    _library.impl("log_softmax_backward", _backward, _key)


def recompute_log_probabilities(joint: Graph, is_exposed: Callable[[Node], bool]) -> None:
    """Logits that the user may overwrite would be copied. Their powers cost no more, and spare an `exp`."""
    for target in (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default):
        for node in joint.find_nodes(op="call_function", target=target):
            _use_only_shape(joint, node)
    for node in joint.find_nodes(op="call_function", target=aten._log_softmax_backward_data.default):
        forward = node.args[1]
        if forward.target is not aten._log_softmax.default or forward.args[1] != node.args[2]:
            continue
        logits, gradient = forward.args[0].meta["val"], node.meta["val"]
        same = logits.dtype == gradient.dtype == forward.meta["val"].dtype
        if same and logits.dim() and statically_known_true(logits.numel() > 0) and logits.is_contiguous():
            _through_statistics(joint, forward, node, logits.itemsize >= 4 and is_exposed(forward.args[0]))


def _use_only_shape(joint: Graph, backward: Node) -> None:
    grad, x = backward.args[:2]
    with joint.inserting_before(backward):
        shape = [
            size if type(size) is int else insert(joint, backward, aten.sym_size.int, x, dim)
            for dim, size in enumerate(x.meta["val"].shape)
        ]
        backward.update_arg(1, insert(joint, backward, aten.new_empty.default, grad, shape))


def _through_statistics(joint: Graph, forward: Node, backward: Node, saves_powers: bool) -> None:
    """The forward uses the statistics too, or the partitioner would leave them to the backward."""
    (x, dim), dtype = forward.args[:2], forward.meta["val"].dtype
    with joint.inserting_before(forward):
        statistics = insert(joint, forward, torch.ops.cb.log_softmax_statistics.default, x, dim)
        parts = [insert(joint, forward, operator.getitem, statistics, which) for which in range(2)]
        saved = (
            (insert(joint, forward, operator.getitem, statistics, 2), None) if saves_powers else (x, parts[0])
        )
        result = x
        for part in parts:
            result = insert(joint, forward, aten.sub.Tensor, result, part)
        if result.meta["val"].dtype != dtype:
            result = insert(joint, forward, aten._to_copy.default, result, dtype=dtype)
    with joint.inserting_before(backward):
        arguments = (backward.args[0], *saved, parts[1], dim)
        gradient = insert(joint, backward, torch.ops.cb.log_softmax_backward.default, *arguments)
    for old, new in ((backward, gradient), (forward, result)):
        old.replace_all_uses_with(new)
        joint.erase_node(old)
