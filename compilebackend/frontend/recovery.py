"""What happens after an internal error: it is raised, or it is reported once and ATen does the work."""

from __future__ import annotations

import copy
import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule
from torch.utils.checkpoint import checkpoint

from compilebackend.passes import diagnostics
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.nests import Nest, Origin
from compilebackend.passes.ir.steps import Call, Stage
from compilebackend.passes.lowering.graph import origin_of
from compilebackend.passes.rewrites.dynamo.custom_backward import leave_grad_mode_to_caller
from compilebackend.program.program import Boxed
from compilebackend.program.runtime import restride
from compilebackend.torch_private import dynamo


def report_tracing(strict: bool, module: GraphModule, error: Exception) -> None:
    """For a failure between Dynamo's graph and its regions. If it returns, that graph runs as it is."""
    if strict or dynamo.is_steered_by(error):
        raise error
    cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    line = next(filter(None, (origin_of(node).line for node in module.graph.nodes)), "")
    message = f"the graph that begins at ({line}) could not be traced: {cause}"
    advice = "It runs uncompiled, which is right but slower. CB_STRICT=1 raises instead."
    diagnostics.warn_once((line, type(error)), f"{message}\n{advice}")


def as_dynamo_traced(owner: GraphModule, graph: Graph) -> Callable[..., Any]:
    """Runs a graph from Dynamo with eager's operators. Its code is written when it first runs."""
    module = functools.cache(lambda: _with_eager_checkpoints(owner, graph))
    return lambda *args: module().forward(*args)


def _with_eager_checkpoints(owner: GraphModule, graph: Graph) -> GraphModule:
    """Dynamo's operator leaves it to AOTAutograd to draw the same random numbers again."""
    graph = copy.deepcopy(graph)
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.tag_activation_checkpoint):
        node.target, node.kwargs = checkpoint, {"use_reentrant": False}
    module = GraphModule(owner, graph)
    for name, child in module.named_children():
        if isinstance(child, GraphModule):
            setattr(module, name, _with_eager_checkpoints(child, child.graph))
    leave_grad_mode_to_caller(module)
    return module


def blame(error: Exception, module: GraphModule) -> Origin:
    """The operator that the innermost frame was working on, or else the graph's last."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        for value in frame.f_locals.values():
            if type(value) is Call:
                return value.origin
            if type(value) in (Stage, Nest, Kernel) and value.origins:
                return value.origins[-1]
    nodes = list(module.graph.nodes)
    return origin_of(next((node for node in reversed(nodes) if node.op == "call_function"), nodes[-1]))


def as_aten_calls(module: GraphModule) -> Boxed:
    """Runs a region as it was traced."""
    traced = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    # A compiled forward lays out saved tensors as it likes, and a traced `view` may not hold for them.
    strides = {at: fake.stride() for at, fake in enumerate(traced) if _has_static_strides(fake)}

    def call(args: list[Any]) -> Sequence[Any]:
        for at, wanted in strides.items():
            if args[at].stride() != wanted:
                args[at] = restride(args[at], args[at].shape, wanted, args[at].dtype)
        return module.forward(*args)

    return call


def _has_static_strides(fake: Any) -> bool:
    strided = isinstance(fake, torch.Tensor) and fake.layout == torch.strided
    return strided and all(type(step) is int for step in fake.stride())
