"""Lets the backward of a convolutional network read less: narrow pooling indices, and recomputed masks."""

from __future__ import annotations

import math
import operator

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from compilebackend.passes.rewrites.aten.decisions import Exactness
from compilebackend.passes.rewrites.editing import insert

aten = torch.ops.aten

_POOLS = {aten.max_pool2d_with_indices_backward.default: 2, aten.max_pool3d_with_indices_backward.default: 3}


def save_less(joint: Graph) -> None:
    for target, rank in _POOLS.items():
        for node in joint.find_nodes(op="call_function", target=target):
            _narrow_pooling(joint, node, rank)
    for node in joint.find_nodes(op="call_function", target=aten.threshold_backward.default):
        _recompute_normalized(joint, node)


def _narrow_pooling(joint: Graph, backward: Node, rank: int) -> None:
    """It needs only the layout of its input, and indices only as wide as one image."""
    grad, indices, x = backward.args[0], backward.args[-1], backward.args[1].meta["val"]
    if not all(type(number) is int for number in (*x.shape, *x.stride())):
        return
    area = math.prod(x.shape[-rank:])
    dtype = next(each for each in (torch.int16, torch.int32, torch.int64) if area <= torch.iinfo(each).max)
    with joint.inserting_after(indices):
        narrow = insert(joint, indices, aten._to_copy.default, indices, dtype=dtype)
    narrow.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
    with joint.inserting_before(backward):
        like = insert(joint, backward, aten.new_empty_strided.default, grad, list(x.shape), list(x.stride()))
        wide = insert(joint, backward, aten._to_copy.default, narrow, dtype=torch.int64)
    backward.args = (grad, like, *backward.args[2:-1], wide)


def _item(node: Node, position: int) -> Node | None:
    return next(
        (each for each in node.users if each.target is operator.getitem and each.args[1] == position), None
    )


def _recompute_normalized(joint: Graph, backward: Node) -> None:
    """The backward of a ReLU fuses with that of the batch norm before it, which reads the same operands."""
    _, relu, threshold = backward.args
    if relu.target is not aten.relu.default or threshold != 0 or relu.args[0].target is not operator.getitem:
        return
    norm, position = relu.args[0].args
    if norm.target is not aten._native_batch_norm_legit_functional.default or position or not norm.args[5]:
        return
    (x, weight, bias), mean, scale = norm.args[:3], _item(norm, 1), _item(norm, 2)
    if mean is None or scale is None or mean.meta["val"].dtype.itemsize < 4:  # the forward did not round them
        return
    shape, dtype = [-1, *[1] * (x.meta["val"].dim() - 2)], relu.meta["val"].dtype
    steps = (
        (aten.sub.Tensor, mean),
        (aten.mul.Tensor, scale),
        (aten.mul.Tensor, weight),
        (aten.add.Tensor, bias),
    )
    with joint.inserting_before(backward):
        for target, operand in steps:
            if operand is not None:
                x = insert(
                    joint, backward, target, x, insert(joint, backward, aten.view.default, operand, shape)
                )
        if x.meta["val"].dtype != dtype:
            x = insert(joint, backward, aten._to_copy.default, x, dtype=dtype)
    backward.update_arg(1, x)
    norm.meta["exact"] = Exactness.ROUNDED  # it takes the same steps
