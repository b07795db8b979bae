"""Operators whose only kernel calls others. Under inference mode, a dispatch mode gets them whole."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from compilebackend.torch_private.operators import OpOverload


@functools.cache
def composite_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """Eager's own. The public `decompose` prefers a version in Python, which may call other operators."""
    keys = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CUDA", "CPU")
    if not torch._C._dispatch_has_kernel(op.name()):
        return None
    implicit, *others = (torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)
    kernel = functools.partial(op._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)
    return kernel if implicit and not any(others) else None
