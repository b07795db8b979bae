"""Adds an embedding's gradient straight into the one it is summed with, as for weights that are tied."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from compilebackend.passes.rewrites.editing import insert

aten = torch.ops.aten


def add_rows_directly(joint: Graph) -> None:
    """That saves zeroing a whole table and reading it again. Half precision needs its wider sums."""
    for rows in joint.find_nodes(op="call_function", target=aten.embedding_dense_backward.default):
        grad, index, _, padding, by_frequency = rows.args
        if by_frequency or len(rows.users) != 1:
            continue
        (total,) = rows.users
        if total.target is not aten.add.Tensor or total.kwargs:
            continue
        other = total.args[total.args[0] is rows]
        if other is rows or not _is_like(other, rows) or grad.meta["val"].dtype.itemsize < 4:
            continue
        with joint.inserting_before(total):
            if padding != -1:
                skipped = insert(joint, rows, aten.eq.Scalar, index, padding)
                skipped = insert(joint, rows, aten.unsqueeze.default, skipped, -1)
                grad = insert(joint, rows, aten.masked_fill.Scalar, grad, skipped, 0)
            added = insert(joint, rows, aten.index_put.default, other, [index], grad, True)
        total.replace_all_uses_with(added)
        joint.erase_node(total)
        joint.erase_node(rows)


def _is_like(other: object, rows: Node) -> bool:
    if not isinstance(other, Node) or not isinstance(fake := other.meta["val"], torch.Tensor):
        return False
    static = fake.layout == torch.strided and all(type(size) is int for size in (*fake.shape, *fake.stride()))
    like = rows.meta["val"]
    return static and (fake.shape, fake.stride(), fake.dtype) == (like.shape, like.stride(), like.dtype)
