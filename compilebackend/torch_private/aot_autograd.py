"""AOTAutograd, which turns Dynamo's graph into graphs of ATen operators, and its facts about those."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch._dynamo.utils import counters, flatten_graph_inputs
from torch._functorch import config
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler, aot_module_simplified
from torch._guards import TracingContext
from torch.fx import GraphModule

with_flat_inputs = flatten_graph_inputs  # compiled autograd passes lists
overlapping = torch._C._dynamo.guards.compute_overlapping_tensors  # its test for merging inputs


def trace(graph: Any, inputs: Sequence[Any], fw_compiler: Any, cached: bool, **stages: Any) -> Any:
    """Not through `aot_autograd`, which imports much of Inductor in order to set up a log."""
    counters["aot_autograd"]["total"] += 1  # by which DDP tells that it ran
    if cached:  # it takes this class as leave to use its cache
        fw_compiler = SerializableAOTDispatchCompiler(object, fw_compiler)
    # `backward()` belongs outside autocast, and torch would take it to be under that of the call.
    chosen = config.backward_pass_autocast
    with config.patch(backward_pass_autocast="off" if chosen == "same_as_forward" else chosen):
        return aot_module_simplified(
            graph, inputs, fw_compiler, keep_inference_input_mutations=True, **stages
        )


def boxed(call: Any) -> Any:
    """Says that it takes one list, which it may empty so that its inputs die early."""
    call._boxed_call = True
    return call


def compiling_backwards_at_once() -> Any:
    return config.patch(force_non_lazy_backward_lowering=True)


def facts() -> Any:
    """On the inputs and results of the forward that is being compiled, or None."""
    return context.fw_metadata if (context := TracingContext.try_get()) else None


def layout_of_results(facts: Any) -> tuple[int, frozenset[int]]:
    """How many a forward returns before those that it saves, and the positions of the views of inputs."""
    kinds = (info.output_type.name for info in facts.output_info)
    placed = enumerate(kinds, facts.num_mutated_inp_runtime_indices + len(facts.tokens))
    aliases = frozenset(at for at, kind in placed if kind in ("alias_of_input", "is_input"))
    return facts.num_forward + len(facts.tokens), aliases


def written_inputs(facts: Any, count: int) -> Collection[int]:
    """Where it has regrouped the `count` inputs, any of them may be written."""
    written = {at for at, each in enumerate(facts.input_info) if each.mutates_data}
    return range(count) if written and len(facts.input_info) != count else written


def versions_to_advance(graph: GraphModule, count: int) -> tuple[int, ...] | None:
    """Positions among the `count` inputs, if that is all that its wrappers do around this inference graph."""
    if (context := TracingContext.try_get()) is None or context.fakify_first_call:
        return None
    facts = context.fw_metadata
    # Inputs that share memory are merged into one, and a module's own parameters come before the others.
    regrouped = len(facts.input_info) != count or [*graph.parameters(), *graph.buffers()]
    rebuilds = (
        facts.num_mutated_inp_runtime_indices + facts.num_outputs_aliased + facts.num_intermediate_bases
    )
    extras = facts.tokens or facts.is_rng_op_functionalized or facts.dynamic_outputs
    if regrouped or rebuilds or extras or facts.grad_enabled_mutation is not None:
        return None
    return tuple(facts.mutated_graph_handled_indices_seen_by_autograd)


def announce_forward(output_strides: Sequence[Any]) -> None:
    """The backward, which is prepared next, receives the saved tensors with these."""
    if (context := TracingContext.try_get()) and context.output_strides is not None:
        context.output_strides.extend(output_strides[len(facts().tokens) :])  # it counts no effect token
        # No backward of cb overwrites them. With any donated, AOTAutograd would refuse `retain_graph`.
        facts().bw_donated_idxs = []
