"""How a graph spells the user's mutating operators, Triton kernels and scans. None of it is documented."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch._higher_order_ops.associative_scan import associative_scan_op
from torch._higher_order_ops.auto_functionalize import (
    AsStridedViewInfo,
    SliceViewInfo,
    get_mutable_args,
    read_view_information_from_args,
)
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._library.utils import get_layout_constraint_tag
from torch._ops import OpOverload

__all__ = ["AsStridedViewInfo", "SliceViewInfo", "associative_scan_op", "get_mutable_args"]
__all__ += ["kernel_side_table", "read_view_information_from_args"]


def wants_contiguous(op: OpOverload) -> bool:
    """By its own tag, or by torch's default for operators that have none."""
    return get_layout_constraint_tag(op).name == "needs_contiguous_strides"


def tensor_descriptor(tensor: Any, block: Sequence[int]) -> Any:
    """A TMA argument of a user's kernel. Triton keeps the class among its tools."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor.from_tensor(tensor, list(block))
