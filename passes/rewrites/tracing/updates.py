"""Respells, as they are traced, the in-place operators whose functional forms compute something else."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from compilebackend.passes.rewrites.editing import define
from compilebackend.torch_private.fakes import real_tensors
from compilebackend.torch_private.grad_state import functional_storage, unwrapped
from compilebackend.torch_private.operators import OpOverload, by_name, name_of, schema_of

aten = torch.ops.aten

_FILLS = "bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_".split()  # noqa: SIM905


def _empty(like: Tensor, strides: Sequence[int], *_: Any) -> Tensor:
    return like.new_empty_strided(like.shape, strides)


def _random_fill(
    like: Tensor, strides: Sequence[int], name: str, numbers: Sequence[Any], p: Any, generator: Any
) -> Tensor:
    packet, overload = name.split(".")
    unbounded = [None] * (name == "random_.from" and len(numbers) == 1)
    operands = [*numbers, *unbounded] if p is None else [p]
    return getattr(getattr(aten, packet), overload)(_empty(like, strides), *operands, generator=generator)


_OPERANDS = "Tensor like, SymInt[] strides, str name, Scalar[] numbers, Tensor? p, Generator? generator"
define(f"random_fill({_OPERANDS}) -> Tensor", _random_fill, _empty, [torch.Tag.nondeterministic_seeded])


def respelling(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    """What to trace in place of this call, if anything."""
    if not isinstance(op, OpOverload) or op.namespace != "aten" or not name_of(op).endswith("_"):
        return None
    if name_of(op) in _FILLS and not _fills_as_its_copy(op, args[0]):
        return lambda: _fill(op, *args, **kwargs)
    if name_of(op).startswith(("_foreach_", "_fused_", "_amp_foreach_")) and isinstance(
        args[0], (list, tuple)
    ):
        runs = _independent_runs(op, args, kwargs)
        if len(runs) > 1:
            return lambda: _in_turn(op, runs, args, kwargs)
        if name_of(op).startswith("_fused_") and any(isinstance(each, list) and not each for each in args):
            return lambda: _assign_results(op, args, kwargs)
    return None


def _fills_as_its_copy(op: OpOverload, x: Tensor) -> bool:
    """Which element gets which number depends on the strides. Torch would fill a dense copy."""
    layout = torch.contiguous_format if op is aten.bernoulli_.float else torch.preserve_format
    with real_tensors():
        dense = torch.empty_like(unwrapped(x), memory_format=layout)
    steps = zip(x.shape, x.stride(), dense.stride())
    return all(statically_known_true(n == 1) or statically_known_true(sym_eq(a, b)) for n, a, b in steps)


def _fill(op: OpOverload, x: Tensor, *operands: Any, generator: Any = None) -> Tensor:
    p = operands[0] if op is aten.bernoulli_.Tensor else None
    numbers = [each for each in operands if each is not None and each is not p]
    like = x.new_empty(x.shape)
    return x.copy_(torch.ops.cb.random_fill(like, x.stride(), op.__name__, numbers, p, generator))


def _independent_runs(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[slice]:
    """Eager goes through the lists in order. In a run, no position touches what an earlier one writes."""
    given = by_name(op, args, kwargs)
    written = [given[each.name] for each in schema_of(op).arguments if each.is_write]

    def memories(operands: Any, at: int) -> set[int]:
        here = (each[at] if isinstance(each, (list, tuple)) and at < len(each) else each for each in operands)
        return {storage for storage in map(functional_storage, here) if storage}

    lists = [each for each in written if isinstance(each, (list, tuple))]
    starts = [0]
    changed: set[int] = set()
    for at in range(len(args[0])):
        if changed & memories(given.values(), at):
            starts.append(at)
            changed.clear()
        changed |= memories(lists, at)
    return [slice(*ends) for ends in zip(starts, [*starts[1:], None])]


def _assign_results(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Torch's own translation fails on the empty list of a state that the optimizer does not keep."""
    results = operator.attrgetter(op.__name__.replace("_.", "."))(aten)(*args, **kwargs)
    for targets, values in zip(args, results):
        for target, value in zip(targets, values):
            target.copy_(value)


def _in_turn(op: OpOverload, runs: list[slice], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    for run in runs:
        op(*(each[run] if isinstance(each, (list, tuple)) else each for each in args), **kwargs)
