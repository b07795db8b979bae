"""Adds an embedding's gradient straight into the one it is summed with, as for weights that are tied."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from compilebackend.passes.rewrites.editing import Before, calls, fake, is_static, replace

aten = torch.ops.aten


def add_rows_directly(joint: Graph) -> None:
    """That saves zeroing a whole table and reading it again. Half precision needs its wider sums."""
    for rows in calls(joint, aten.embedding_dense_backward.default):
        grad, index, _, padding, by_frequency = rows.args
        if by_frequency or len(rows.users) != 1:
            continue
        (total,) = rows.users
        if total.target is not aten.add.Tensor or total.kwargs:
            continue
        other = total.args[total.args[0] is rows]
        if other is rows or not _is_like(other, rows) or grad.meta["val"].dtype.itemsize < 4:
            continue
        add = Before(total, rows)
        if padding != -1:
            skipped = add(aten.unsqueeze.default, add(aten.eq.Scalar, index, padding), -1)
            grad = add(aten.masked_fill.Scalar, grad, skipped, 0)
        replace(total, add(aten.index_put.default, other, [index], grad, True))
        joint.erase_node(rows)


def _is_like(other: object, rows: Node) -> bool:
    layout = lambda node: (fake(node).shape, fake(node).stride(), fake(node).dtype)
    return isinstance(other, Node) and is_static(fake(other)) and layout(other) == layout(rows)
