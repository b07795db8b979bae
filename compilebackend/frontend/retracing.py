"""Respells the operators that Dynamo puts in its graphs but cannot trace again."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import checkpoint

from compilebackend.torch_private import precompile
from compilebackend.torch_private.grad_state import DATA_ATTRIBUTE, MANAGERS

Function = Callable[..., Any]


def for_dynamo(module: GraphModule) -> GraphModule:
    """The result also runs eagerly."""
    operators = torch.ops.higher_order
    for child in module.children():
        for_dynamo(child)
    for node in module.graph.nodes:
        name = getattr(node.target, "__name__", "") if node.op == "call_function" else ""
        if name == "tag_activation_checkpoint":
            node.target, node.kwargs = checkpoint, {"use_reentrant": False}
        elif node.target is DATA_ATTRIBUTE:
            node.target, node.args = getattr, (*node.args, "data")
        elif name in ("autograd_function_apply", "invoke_subgraph"):
            fixed = [getattr(module, each.target) if hasattr(each, "op") else each for each in node.args[:2]]
            node.target = _bound(getattr(operators, name), fixed, dict(node.kwargs))
            node.args, node.kwargs = node.args[2:], {}
    for node in reversed([each for each in module.graph.nodes if each.target in MANAGERS]):
        _as_with_statement(module, node)
    module.recompile()
    return module


def _bound(operator: Any, fixed: list[Any], keywords: dict[str, Any]) -> Function:
    def call(*args: Any) -> Any:
        return operator(*fixed, *args, **keywords)

    return precompile.opaque_to_dynamo(call)


def _as_with_statement(module: GraphModule, enter: Node) -> None:
    """What lies between the two ends of a context becomes a function that is called inside it."""
    (leave,), graph, body = enter.users, module.graph, Graph()
    inside = dict.fromkeys(node for node in graph.nodes if enter < node < leave)
    inputs = [*dict.fromkeys(each for node in inside for each in node.all_input_nodes if each not in inside)]
    results = [node for node in inside if any(user not in inside for user in node.users)]
    copies = {node: body.placeholder(node.name) for node in inputs}
    for node in inside:
        copies[node] = body.node_copy(node, copies.__getitem__)
    body.output([copies[node] for node in results])
    manager, arguments, run = MANAGERS[enter.target], enter.args, GraphModule(module, body).forward

    def within(*args: Any) -> Any:
        with manager(*arguments):
            return run(*args)

    with graph.inserting_before(enter):
        call = graph.call_function(within, tuple(inputs))
        for at, node in enumerate(results):
            node.replace_all_uses_with(graph.call_function(operator.getitem, (call, at)))
    for node in (leave, *reversed(inside), enter):
        graph.erase_node(node)
