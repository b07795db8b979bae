"""`one_hot` as eager has it. Torch traces one with the labels' strides, and torch 2.11 checks no label."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _one_hot(labels: Tensor, num_classes: Any = -1) -> Any:
    if labels.dtype != torch.int64:
        return NotImplemented
    if isinstance(num_classes, int) and num_classes == -1:
        num_classes = labels.max().item() + 1
    aten._assert_async.msg((labels >= 0).all(), "Class values must be non-negative.")
    aten._assert_async.msg((labels < num_classes).all(), "Class values must be smaller than num_classes.")
    return (labels.unsqueeze(-1) == torch.arange(num_classes, device=labels.device)).long().contiguous()


ONE_HOT = {aten.one_hot.default: _one_hot}
