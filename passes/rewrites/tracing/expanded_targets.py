"""Gives a scatter into an expanded tensor a result with room for every element, as eager does.

The fake kernels of torch 2.11 keep the zero strides, so the scattered values would overwrite each other.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compilebackend.torch_private.operators import OpOverload

aten = torch.ops.aten


def _into_a_copy(op: OpOverload, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    repeats = (
        statically_known_true(step == 0) and statically_known_true(n > 1)
        for n, step in zip(x.shape, x.stride())
    )
    return op(x.clone(), *args, **kwargs) if any(repeats) else NotImplemented


# For AOTAutograd, as decompositions.
INTO_COPIES = {
    op: functools.partial(_into_a_copy, op)
    for op in (aten.slice_scatter.default, aten.select_scatter.default, aten.diagonal_scatter.default)
}
