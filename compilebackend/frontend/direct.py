"""Shortens the way from Dynamo to a program, which can cost more than a small model does."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo import symbolic_convert
from torch.fx import GraphModule

from compilebackend.program.program import Boxed
from compilebackend.torch_private.fakes import FakeTensor

_PLAIN: tuple[type, ...] = (torch.Tensor, torch.nn.Parameter, FakeTensor, bool, int, float, type(None))
_PLAIN += (torch.SymBool, torch.SymInt, torch.SymFloat)


@dataclasses.dataclass(frozen=True)
class Chores:
    """The little that the wrappers would do for this program."""

    written: tuple[int, ...]  # the inputs whose version counters advance
    suspends_modes: bool  # gradients or autocast are on, and the program must see neither


def omit_profiler_marks() -> None:
    """Dynamo would mark where the frame gathers the graph's arguments, for 4 us a call with no profiler on.

    It writes that code after the backend returns, and runs its cleanup hooks after that.
    """
    if (translator := getattr(symbolic_convert.tls, "current_tx", None)) is not None:
        unmarked = contextlib.ExitStack()
        translator.output.add_cleanup_hook(unmarked.close)
        unmarked.enter_context(torch._dynamo.config.patch(record_runtime_overhead=False))


def has_plain_tensors(graph: GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether AOTAutograd has nothing to unwrap on the way in, and nothing to wrap on the way out."""
    results = [node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes]
    return all(type(each) in _PLAIN for each in (*inputs, *results))


def chores_for(graph: GraphModule, inputs: Sequence[Any], modes_are_on: bool) -> Chores | None:
    """Reads the metadata of the inference graph that is being compiled. None if the wrappers have work."""
    context = torch._guards.TracingContext.try_get()
    if context is None or context.fakify_first_call or not has_plain_tensors(graph, inputs):
        return None
    facts = context.fw_metadata
    # Inputs that share memory are merged into one, and a module's own parameters come before the others.
    regrouped = len(facts.input_info) != len(inputs) or any(True for _ in graph.parameters())
    regrouped = regrouped or any(True for _ in graph.buffers())
    rebuilds = (
        facts.num_mutated_inp_runtime_indices or facts.num_outputs_aliased or facts.num_intermediate_bases
    )
    extras = facts.tokens or facts.is_rng_op_functionalized or facts.dynamic_outputs
    if regrouped or rebuilds or extras or facts.grad_enabled_mutation is not None:
        return None
    return Chores(tuple(facts.mutated_graph_handled_indices_seen_by_autograd), modes_are_on)


def modes_are_on() -> bool:
    """Dynamo guards on both, so each call finds them as the compile did."""
    return torch.is_grad_enabled() or torch._C._is_any_autocast_enabled()


def call_directly(program: Boxed, chores: Chores, wrapped: Callable[..., Any]) -> Callable[..., Any]:
    """Without AOTAutograd's wrappers. The first call takes them, as they check custom operators' results."""
    run = _with_modes_suspended(program) if chores.suspends_modes else program
    written, advance = chores.written, torch._C._increment_version
    first = True

    def call(*args: Any) -> Any:
        nonlocal first
        if first:
            first = False
            return wrapped(*args)
        if written:
            advance([args[at] for at in written])
        return run([*args])

    return call


def _with_modes_suspended(program: Boxed) -> Boxed:
    is_enabled, enable = torch.is_grad_enabled, torch._C._set_grad_enabled

    def without_gradients(args: list[Any]) -> Sequence[Any]:
        before = is_enabled()
        enable(False)
        try:
            return program(args)
        finally:
            enable(before)

    def without_either(args: list[Any]) -> Sequence[Any]:
        with torch._C._DisableAutocast():
            return without_gradients(args)

    return without_either if torch._C._is_any_autocast_enabled() else without_gradients
