"""The objects that ATen graphs call. Torch documents `torch.ops`, but not their classes or schemas."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket", "by_name", "name_of", "schema_of"]


def name_of(target: object) -> str:
    """`add` for `aten.add.Tensor`, and empty for anything but an overload."""
    return target._opname if isinstance(target, OpOverload) else ""


def schema_of(op: OpOverload) -> Any:
    return op._schema


def by_name(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of the schema, in order, with defaults filled in."""
    return {
        argument.name: args[at] if at < len(args) else kwargs.get(argument.name, argument.default_value)
        for at, argument in enumerate(op._schema.arguments)
    }


@functools.cache
def composite_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """Its only kernel, if that calls other operators. The public `decompose` prefers versions in Python."""
    keys = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CUDA", "CPU")
    if not torch._C._dispatch_has_kernel(op.name()):
        return None
    implicit, *others = (torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)
    kernel = functools.partial(op._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)
    return kernel if implicit and not any(others) else None


def as_called(op: OpOverload, named: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The `args` and `kwargs` that `by_name` would bind to `named`."""
    schema = op._schema.arguments
    keywords = {a.name: named[a.name] for a in schema if a.kwarg_only and named[a.name] is not None}
    return tuple(named[a.name] for a in schema if not a.kwarg_only), keywords
