"""The entry point that Dynamo calls with each graph."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from compilebackend.frontend import hook, packing, recovery
from compilebackend.frontend.collector import full_collections_postponed
from compilebackend.frontend.compilation import Compilation
from compilebackend.frontend.current_gpu import spell_out_current_gpu
from compilebackend.frontend.derivatives import allowing_higher_derivatives
from compilebackend.frontend.inductor import settings_for
from compilebackend.frontend.overlap import guarding_overlaps
from compilebackend.passes.diagnostics import warn_once
from compilebackend.passes.lowering.graph import origin_of
from compilebackend.passes.rewrites.dynamo import data_attribute
from compilebackend.passes.rewrites.dynamo.plain_attention import attention_spelled_out
from compilebackend.passes.rewrites.order import rewrite_received
from compilebackend.settings import Settings
from compilebackend.torch_private import dynamo
from compilebackend.torch_private.tensors import is_zero_tensor


def backend(
    graph: GraphModule,
    inputs: list[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    settings, ignored = settings_for(mode, options)
    if ignored:
        warn_once(
            tuple(ignored), f"ignoring Inductor's options that have no equivalent: {', '.join(ignored)}."
        )
    hook.instrument_backend(settings)
    dynamo.omit_profiler_marks()
    if packing.is_wanted(graph):
        return packing.packed(graph, inputs, settings, _in_its_modes)
    with full_collections_postponed():
        return _in_its_modes(graph, inputs, settings)


def _in_its_modes(graph: GraphModule, inputs: list[Any], settings: Settings) -> Callable[..., Any]:
    spell_out_current_gpu(graph)
    if rewrite_received(graph):
        with torch.no_grad():
            return torch.inference_mode()(_compiled_or_not(graph, inputs, settings))
    return _compiled_or_not(graph, inputs, settings)


def _compiled_or_not(graph: GraphModule, inputs: list[Any], settings: Settings) -> Callable[..., Any]:
    original = copy.deepcopy(graph.graph)  # the rewrites change it
    uncompiled = recovery.as_dynamo_traced(graph, original)
    if assignment := data_attribute.untraceable_assignment(graph):
        line = origin_of(assignment).line
        warn_once(
            line, f"a graph that replaces `.data` in a way that tracing loses ({line}) runs uncompiled."
        )
        return uncompiled
    try:
        with (
            allowing_higher_derivatives(graph, original, uncompiled, inputs, settings, backend),
            attention_spelled_out(graph) if settings.batch_invariant else contextlib.nullcontext(),
        ):
            compiled, written = Compilation(settings).run(graph, inputs)
        compiled = data_attribute.keeping_versions(compiled, original)
    except Exception as error:
        recovery.report_tracing(settings.strict, graph, error)
        return uncompiled
    return _with_zeros_filled(guarding_overlaps(compiled, uncompiled, original, inputs, written), inputs)


def _with_zeros_filled(compiled: Callable[..., Any], inputs: Sequence[Any]) -> Callable[..., Any]:
    """A ZeroTensor has sizes but no memory. Dynamo guards on which inputs are such."""
    zeros = {at for at, each in enumerate(inputs) if isinstance(each, torch.Tensor) and is_zero_tensor(each)}
    if not zeros:
        return compiled
    return lambda *args: compiled(*(each.clone() if at in zeros else each for at, each in enumerate(args)))


hook.install(backend)
