"""Lets the backward of a convolutional network read less: narrow pooling indices, and recomputed masks."""

from __future__ import annotations

import math
import operator

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from compilebackend.passes.rewrites.aten.decisions import Exactness
from compilebackend.passes.rewrites.editing import Before, calls, fake, is_static, items

aten = torch.ops.aten

_POOLS = {aten.max_pool2d_with_indices_backward.default: 2, aten.max_pool3d_with_indices_backward.default: 3}


def save_less(joint: Graph) -> None:
    for node in calls(joint, *_POOLS):
        _narrow_pooling(node, _POOLS[node.target])
    for node in calls(joint, aten.threshold_backward.default):
        _recompute_normalized(node)


def _narrow_pooling(backward: Node, rank: int) -> None:
    """It needs only the layout of its input, and indices only as wide as one image."""
    grad, indices, add = backward.args[0], backward.args[-1], Before(backward)
    if not is_static(x := fake(backward.args[1])):
        return
    area = math.prod(x.shape[-rank:])
    dtype = next(each for each in (torch.int16, torch.int32, torch.int64) if area <= torch.iinfo(each).max)
    narrow = Before(indices.next, indices)(aten._to_copy.default, indices, dtype=dtype)
    narrow.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
    like = add(aten.new_empty_strided.default, grad, list(x.shape), list(x.stride()))
    backward.args = (grad, like, *backward.args[2:-1], add.cast(narrow, torch.int64))


def _recompute_normalized(backward: Node) -> None:
    """The backward of a ReLU fuses with that of the batch norm before it, which reads the same operands."""
    _, relu, threshold = backward.args
    if relu.target is not aten.relu.default or threshold != 0 or relu.args[0].target is not operator.getitem:
        return
    norm, position = relu.args[0].args
    if norm.target is not aten._native_batch_norm_legit_functional.default or position or not norm.args[5]:
        return
    (x, weight, bias), means, scales = norm.args[:3], items(norm, 1), items(norm, 2)
    if not (means and scales) or fake(means[0]).dtype.itemsize < 4:  # the forward did not round them
        return
    shape, add = [-1, *[1] * (fake(x).dim() - 2)], Before(backward)
    steps = aten.sub.Tensor, aten.mul.Tensor, aten.mul.Tensor, aten.add.Tensor
    for target, operand in zip(steps, (means[0], scales[0], weight, bias)):
        if operand is not None:
            x = add(target, x, add(aten.view.default, operand, shape))
    backward.update_arg(1, add.cast(x, fake(relu).dtype))
    norm.meta["exact"] = Exactness.ROUNDED  # it takes the same steps
