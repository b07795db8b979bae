"""Inference with frozen weights: what depends on them alone is computed once for each set of weights.

The compiled program holds no weight. It takes the derived tensors as further inputs, so modules that share it
never see each other's, and nothing of them can reach the disk cache.
"""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule
from torch.optim.optimizer import register_optimizer_step_post_hook

from compilebackend import pipeline
from compilebackend.frontend import recovery
from compilebackend.passes.context import Context
from compilebackend.passes.diagnostics import warn_once
from compilebackend.passes.freezing.arrange import Panels
from compilebackend.passes.freezing.constants import split, weights_among
from compilebackend.passes.freezing.layers import Layer, fake
from compilebackend.passes.freezing.order import rewrite_frozen
from compilebackend.passes.regions import Region
from compilebackend.program.program import Boxed, kept_once_captured
from compilebackend.torch_private.per_call import version_of
from compilebackend.torch_private.storages import version

_NOT_FINITE = (
    "Folding or transforming a frozen weight gives infinity or NaN, so its graph runs uncompiled. "
    "Turn `freeze` off for this model."
)


def compile_frozen(region: Region, context: Context) -> Boxed | None:
    """None if nothing can be derived from the region's weights. The region itself is left as it is."""
    graph = Graph()
    graph.output(graph.graph_copy(region.module.graph, {}))
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    if not (weights := weights_among(graph, region.static_inputs)):
        return None
    rewrite_frozen(graph, weights, _panels)
    derive, sources = split(graph, weights)
    if not sources:
        return None
    derived = [fake(node) for node in graph.find_nodes(op="placeholder")[len(region.inputs) :]]
    inputs = [*region.inputs, *derived]
    static = region.static_inputs | {*range(len(region.inputs), len(inputs))}
    rest = dataclasses.replace(
        region, module=GraphModule(region.module, graph), inputs=inputs, static_inputs=static
    )
    program = pipeline.compile_region(rest, context).program.load()
    store = _Derived(GraphModule(region.module, derive), [each.stride() for each in derived])

    def call(args: list[Any]) -> Sequence[Any]:
        if (tensors := store.of([args[at] for at in sources])) is None:
            warn_once(__name__, _NOT_FINITE)
            return recovery.as_aten_calls(region.module)(args)
        args += tensors
        return program(args)

    return kept_once_captured(call) if any(each.is_cuda for each in derived) else call


def _panels(layer: Layer) -> Panels | None:
    if not fake(layer.x).is_cpu:
        return None
    from compilebackend.cpu_kernels.routes.packing import panels_for

    return panels_for(layer)


@dataclasses.dataclass
class _Entry:
    tensors: list[Tensor]
    versions: list[int]
    watchers: list[weakref.ref[Any]]
    finite: bool


class _Derived:
    """The derived tensors of each set of weights, for as long as all of those weights' memory lives."""

    def __init__(self, derive: GraphModule, strides: list[tuple[int, ...]]) -> None:
        self.derive, self.strides = derive, strides
        self.entries: dict[tuple[int, ...], _Entry] = {}
        self.lock = threading.Lock()

    def of(self, weights: list[Tensor]) -> list[Tensor] | None:
        """None if a scaled weight is not finite: its infinities would cancel in the sums."""
        key, versions = (*map(id, weights), *map(Tensor.data_ptr, weights)), _versions(weights)
        if (entry := self.entries.get(key)) is None or entry.versions != versions:
            with self.lock, torch.inference_mode(False), torch.no_grad():
                entry = self.entries.get(key) or self._add(key, weights)
                if entry.versions != versions:
                    tensors, entry.finite = self._derived(weights)
                    for kept, fresh in zip(entry.tensors, tensors):  # a CUDA graph may hold their addresses
                        kept.copy_(fresh)
                    entry.versions = versions
        return entry.tensors if entry.finite else None

    def _derived(self, weights: list[Tensor]) -> tuple[list[Tensor], bool]:
        tensors, scaled = self.derive.forward(*weights)
        return tensors, all(each.isfinite().all() for each in scaled)

    def _add(self, key: tuple[int, ...], weights: list[Tensor]) -> _Entry:
        derived, finite = self._derived(weights)
        tensors = [
            each if each.stride() == strides else each.new_empty_strided(each.shape, strides).copy_(each)
            for each, strides in zip(derived, self.strides)
        ]
        owner = weakref.ref(self)

        def forget(_: object) -> None:
            if store := owner():
                store.entries.pop(key, None)

        watchers = [weakref.ref(weight.untyped_storage(), forget) for weight in weights]
        self.entries[key] = entry = _Entry(tensors, _versions(weights), watchers, finite)
        return entry


def _versions(weights: list[Tensor]) -> list[int]:
    try:
        return [*map(version_of, weights)]
    except RuntimeError:  # tensors made under inference mode have no counter
        return [*map(version, weights)]


def _count_fused_writes(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A fused optimizer does not advance its parameters' version counters."""
    fused = [each for group in optimizer.param_groups if group.get("fused") for each in group["params"]]
    if fused:
        _advance([each for each in fused if each.grad is not None])


_advance = torch.compiler.disable(torch.autograd.graph.increment_version)  # a compiled step runs it too
register_optimizer_step_post_hook(_count_fused_writes)
