"""Torch's decompositions, and the rules for sizes and layouts that they share with eager's kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._decomp.decompositions import upsample_compute_output_size
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format
from torch.utils._sympy.printers import PythonPrinter

__all__ = ["PythonPrinter", "decomposition_table", "suggest_memory_format", "upsample_compute_output_size"]


def is_dispatched(op: OpOverload) -> bool:
    """`torch.ops` also lists TorchScript's operators on plain numbers, which no graph calls."""
    return torch._C._dispatch_has_kernel(op.name())


def undecomposed(op: OpOverload) -> Callable[..., Any]:
    """Its C++ autograd kernel, past the decomposition that torch registers in Python."""
    return functools.partial(op._op_dk, torch._C.DispatchKey.Autograd)
