"""What happens after an internal error: it is raised, or it is reported once and ATen does the work."""

from __future__ import annotations

import copy
import dataclasses
import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo import exc, symbolic_convert
from torch.fx import Graph, GraphModule
from torch.utils.checkpoint import checkpoint

from compilebackend.passes import diagnostics
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.nests import Nest, Origin
from compilebackend.passes.ir.steps import Call, Stage
from compilebackend.passes.lowering.graph import origin_of
from compilebackend.program.program import Boxed
from compilebackend.program.runtime import restride


def report(strict: bool, origin: Origin, error: Exception) -> None:
    if isinstance(error, diagnostics.CompilerError) and strict:
        raise error
    cause = f"{type(error).__name__}: {error}".strip()
    message = f"internal error at {origin.operator}{f' ({origin.line})' if origin.line else ''}: {cause}"
    if strict:
        raise diagnostics.CompilerError(f"cb: {message}") from error
    advice = "That region runs as ATen calls, which is right but slower. CB_STRICT=1 raises instead."
    diagnostics.warn_once((origin.operator, type(error)), f"{message}\n{advice}")


def report_tracing(strict: bool, module: GraphModule, error: Exception) -> None:
    """For a failure between Dynamo's graph and its regions. If it returns, that graph runs as it is."""
    if strict or _steers_dynamo(error):
        raise error
    cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    line = next(filter(None, (origin_of(node).line for node in module.graph.nodes)), "")
    message = f"the graph that begins at ({line}) could not be traced: {cause}"
    advice = "It runs uncompiled, which is right but slower. CB_STRICT=1 raises instead."
    diagnostics.warn_once((line, type(error)), f"{message}\n{advice}")


def _steers_dynamo(error: Exception) -> bool:
    """Whether Dynamo answers it by tracing again, or by running the frame itself."""
    if isinstance(error, (exc.RestartAnalysis, exc.SkipFrame)):
        return True
    translator = getattr(symbolic_convert.tls, "current_tx", None)
    breaks_graph = translator is not None and not translator.output.has_user_defined_allowed_in_graph
    return breaks_graph and isinstance(error, exc.exceptions_allowed_to_be_fallback)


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


@dataclasses.dataclass(frozen=True)
class Uncompiled:
    """A graph that runs as it was traced."""

    module: GraphModule

    def load(self) -> Boxed:
        traced = [node.meta.get("val") for node in self.module.graph.find_nodes(op="placeholder")]
        # A compiled forward lays out saved tensors as it likes, and a traced `view` may not hold for them.
        strides = {at: fake.stride() for at, fake in enumerate(traced) if _has_static_strides(fake)}

        def call(args: list[Any]) -> Sequence[Any]:
            for at, wanted in strides.items():
                if args[at].stride() != wanted:
                    args[at] = restride(args[at], args[at].shape, wanted, args[at].dtype)
            return self.module.forward(*args)

        return call


def _has_static_strides(fake: Any) -> bool:
    strided = isinstance(fake, torch.Tensor) and fake.layout == torch.strided
    return strided and all(type(step) is int for step in fake.stride())
