"""What `tensor.data` does in Dynamo's graph that AOTAutograd would get wrong."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from compilebackend.passes.rewrites.editing import replace
from compilebackend.torch_private.grad_state import DATA_ATTRIBUTE, is_written, versions_kept

# The method, and what `tensor.data = value` becomes in older and newer versions of torch.
_ASSIGNMENTS = ("set_", torch.Tensor.set_, getattr(torch.ops.aten, "shallow_copy_data_", "set_"))
_AUGMENTED = "iadd isub imul itruediv ifloordiv imod ipow iand ior ixor ilshift irshift"
_OPERATORS = [getattr(operator, name) for name in _AUGMENTED.split()]


def drop_self_assignments(module: GraphModule) -> None:
    """`weight.data *= mask` ends in one, which would pass for a swap of storages and lose the write."""
    for node in filter(_is_own_data, _assignments(module)):
        for each in (*_undoing(node), node):
            replace(each, node.args[0])
        module.recompile()


def respell_assignments(module: GraphModule) -> None:
    """Torch 2.11 spells one as `set_`, which cuts a weight off from its gradient."""
    for node in _assignments(module):
        if (undoing := _undoing(node)) and node.args[0].meta["example_value"].requires_grad:
            node.target = _assign_data
            for each in undoing:
                replace(each, node)
            module.recompile()


def _assign_data(owner: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    owner.data = value
    return owner


def untraceable_assignment(module: GraphModule) -> Node | None:
    """A respelled one, or one that replaces memory which the graph also writes, or has saved."""
    if respelled := next((node for node in module.graph.nodes if node.target is _assign_data), None):
        return respelled
    for node in _assignments(module):
        for user in node.args[0].users:
            if _is_written_data(user) or (user < node and _may_save_or_write(user)):
                return node
    return None


def _may_save_or_write(node: Node) -> bool:
    fake = node.meta.get("example_value")
    if not isinstance(fake, torch.Tensor):
        return node.target is operator.setitem
    return node.target not in _ASSIGNMENTS and (fake.requires_grad or _is_written(node))


def hidden_writes(graph: Graph) -> list[int]:
    """The positions of the inputs that are written only through `.data`."""
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    return [at for at, node in inputs if any(map(_is_written_data, node.users)) and not _is_written(node)]


def keeping_versions(compiled: Callable[..., Any], graph: Graph) -> Callable[..., Any]:
    """A write through `.data` advances no version counter, so an earlier backward does not object to it."""
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    assigned = [at for at, node in inputs if any(map(_undoing, node.users)) and not _is_written(node)]
    if not (hidden := hidden_writes(graph) + assigned):
        return compiled

    def call(*args: Any) -> Any:
        tensors = tuple(args[at] for at in hidden if not args[at].is_inference())
        with versions_kept(tensors):
            return compiled(*args)

    return call


def _assignments(module: GraphModule) -> list[Node]:
    return [node for node in module.graph.nodes if node.op.startswith("call") and node.target in _ASSIGNMENTS]


def _undoing(assignment: Node) -> list[Node]:
    """Older versions of torch follow it with a node that undoes its step of the version counter."""
    return [user for user in assignment.users if user.name.startswith("_lower_version_count")]


def _is_written(node: Node) -> bool:
    return is_written(node.meta["example_value"])


def _is_written_data(node: Node) -> bool:
    return node.target is DATA_ATTRIBUTE and _is_written(node)


def _is_own_data(assignment: Node) -> bool:
    if len(assignment.args) != 2:
        return False
    owner, value = assignment.args
    while isinstance(value, Node) and _updates_values(value):
        value = value.args[0]
    if not isinstance(value, Node) or value.target is not DATA_ATTRIBUTE or value.args[0] is not owner:
        return False
    others = (user for user in owner.users if user.target in _ASSIGNMENTS and user is not assignment)
    return not any(value < other < assignment for other in others)


def _updates_values(node: Node) -> bool:
    """And returns its first operand, with the sizes and strides that it had."""
    name: Any = node.target
    if node.op != "call_method":
        return name in _OPERATORS
    packet = getattr(torch.ops.aten, name, None) if name.endswith("_") else None
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return bool(overloads) and not any(torch.Tag.inplace_view in op.tags for op in overloads)
