"""What the rewrites share: adding a node with its fake value, and finding a tensor's aliases."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from compilebackend.torch_private.fakes import detect_fake_mode
from compilebackend.torch_private.operators import OpOverload, name_of

_INHERITED = ("stack_trace", "partitioner_tag", "recompute", "ac_graph_id", "seq_nr", "custom")


def insert(graph: Graph, like: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """A call at the graph's insertion point, which stands for part of the work of `like`."""
    node = graph.call_function(target, args, kwargs)
    node.meta.update({key: like.meta[key] for key in _INHERITED if key in like.meta})
    fake_args, fake_kwargs = map_arg((args, kwargs), lambda each: each.meta["val"])
    with detect_fake_mode([like.meta["val"]]):
        node.meta["val"] = target(*fake_args, **fake_kwargs)
    return node


def is_view(node: Node) -> bool:
    target = node.target
    if target is operator.getitem:
        return is_view(node.args[0])
    return isinstance(target, OpOverload) and (
        target.is_view or name_of(target).startswith(("_unsafe_view", "unsafe_"))
    )


def starts_collective(target: Any) -> bool:
    """It goes on reading its operands and writing its results until `wait_tensor`."""
    namespace = getattr(target, "namespace", "")
    return namespace.startswith(("_c10d_functional", "_dtensor")) and not name_of(target).startswith("wait")


def aliases(node: Node) -> list[Node]:
    """The node and all the views taken of it."""
    found = [node]
    for each in found:
        found += [user for user in each.users if is_view(user) and user.args[0] is each]
    return found


def has_forward_derivatives(module: GraphModule) -> bool:
    names = (getattr(node.target, "__name__", "") for node in module.graph.nodes)
    return torch.autograd.forward_ad._current_level >= 0 or any("dual" in name for name in names)
