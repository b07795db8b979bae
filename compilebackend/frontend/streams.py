"""Graphs in which the user's code switches streams. A program has one stream, so ATen runs these."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule, Node

from compilebackend.passes import diagnostics
from compilebackend.passes.lowering.graph import origin_of
from compilebackend.torch_private.dynamo import users_stream


def with_streams_applied(module: GraphModule) -> GraphModule | None:
    """None if it has only one. Dynamo leaves each operator's stream as a note, which a graph would ignore."""
    if all(_stream_of(node) is None for node in module.graph.nodes):
        return None
    graph = copy.deepcopy(module.graph)
    moved = [node for node in graph.nodes if _stream_of(node) is not None]
    line = origin_of(moved[0]).line
    diagnostics.warn_once(
        __name__,
        f"a graph that switches streams ({line}) runs as ATen calls, on those streams. To get generated "
        "kernels, switch streams outside the compiled function: it runs on the stream that is current.",
    )
    for node in moved:
        node.target, node.args = call_on_stream, (_stream_of(node), node.target, *node.args)
    return GraphModule(module, graph)


def call_on_stream(index: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with users_stream(index):
        return function(*args, **kwargs)


def _stream_of(node: Node) -> int | None:
    launches = node.op == "call_function" and hasattr(node.target, "namespace")
    return node.meta.get("custom", {}).get("stream") if launches else None
