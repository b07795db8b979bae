"""Shortens the way from Dynamo to a program, which can cost more than a small model does."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from compilebackend.program.program import Boxed
from compilebackend.torch_private.aot_autograd import versions_to_advance
from compilebackend.torch_private.fakes import FakeTensor
from compilebackend.torch_private.gradients import set_grad_enabled
from compilebackend.torch_private.per_call import advance_versions, autocast_disabled, is_any_autocast_enabled

_PLAIN: tuple[type, ...] = (torch.Tensor, torch.nn.Parameter, FakeTensor, bool, int, float, type(None))
_PLAIN += (torch.SymBool, torch.SymInt, torch.SymFloat)


@dataclasses.dataclass(frozen=True)
class Shortcut:
    """The little that has to be done in place of AOTAutograd's wrappers."""

    written: tuple[int, ...]  # the inputs whose version counters advance
    suspends_modes: bool  # gradients or autocast are on, and the program must see neither


def has_plain_tensors(graph: GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether AOTAutograd has nothing to unwrap on the way in, and nothing to wrap on the way out."""
    results = [node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes]
    return all(type(each) in _PLAIN for each in (*inputs, *results))


def find(graph: GraphModule, inputs: Sequence[Any], modes_are_on: bool) -> Shortcut | None:
    """For the inference graph that is being compiled. None if the wrappers have more work."""
    written = versions_to_advance(graph, len(inputs)) if has_plain_tensors(graph, inputs) else None
    return None if written is None else Shortcut(written, modes_are_on)


def modes_are_on() -> bool:
    """Dynamo guards on both, so each call finds them as the compile did."""
    return torch.is_grad_enabled() or is_any_autocast_enabled()


def call_directly(program: Boxed, shortcut: Shortcut, wrapped: Callable[..., Any]) -> Callable[..., Any]:
    """Without AOTAutograd's wrappers. The first call takes them, as they check custom operators' results."""
    if shortcut.suspends_modes:
        program = _without_gradients(program)
        program = without_autocast(program) if is_any_autocast_enabled() else program
    written, first = shortcut.written, True

    def call(*args: Any) -> Any:
        nonlocal first
        if first:
            first = False
            return wrapped(*args)
        if written:
            advance_versions([args[at] for at in written])
        return program([*args])

    return call


def _without_gradients(program: Boxed) -> Boxed:
    is_enabled = torch.is_grad_enabled

    def call(args: list[Any]) -> Sequence[Any]:
        before = is_enabled()
        set_grad_enabled(False)
        try:
            return program(args)
        finally:
            set_grad_enabled(before)

    return call


def without_autocast(program: Boxed) -> Boxed:
    def call(args: list[Any]) -> Sequence[Any]:
        with autocast_disabled():
            return program(args)

    return call
