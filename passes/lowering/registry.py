"""The table from ATen operator to lowering, and what a lowering may raise."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from compilebackend.torch_private.decompositions import is_dispatched
from compilebackend.torch_private.operators import OpOverload, schema_of

Lowering = Callable[..., Any]
F = TypeVar("F", bound=Lowering)

# A lowering takes the Builder and then every argument of the schema, in order, with defaults filled in.
# Tensors arrive as Arrays, symbolic integers as Sizes, and other run-time numbers as Variables.
LOWERINGS: dict[OpOverload, Lowering] = {}
BY_NAME: dict[str, Lowering] = {}  # for operators that torch defines only when it first needs them


class Unsupported(Exception):
    """These arguments cannot be lowered, so the operator runs as its ATen call. The message says why."""


class LibraryWork(Unsupported):
    """The operator's ATen call is the best way to run it, so that is not reported as a fallback."""


def require(condition: object, reason: str, kind: type[Unsupported] = Unsupported) -> None:
    if not condition:
        raise kind(reason)


def overloads(names: str) -> list[OpOverload]:
    """`add.Tensor` is one overload, and `add` all the functional ones. `prims::` names another namespace.

    Names are separated by spaces. An operator that this torch lacks gives none.
    """
    return [op for name in names.split() for op in _named(name)]


def _named(name: str) -> list[OpOverload]:
    namespace, _, name = name.rpartition("::")
    name, _, overload = name.partition(".")
    packet = getattr(getattr(torch.ops, namespace or "aten"), name, None)
    if packet is None:
        return []
    if overload:
        return [getattr(packet, overload)] if overload in packet.overloads() else []
    found = [getattr(packet, each) for each in packet.overloads()]
    return [op for op in found if not schema_of(op).is_mutable and is_dispatched(op)]


def lowers(names: str) -> Callable[[F], F]:
    """Registers a lowering for operators named as for `overloads`."""

    def register(lowering: F) -> F:
        LOWERINGS.update(dict.fromkeys(overloads(names), lowering))
        return lowering

    return register
