"""Merges the nodes of a joint graph that compute the same value, so that it is saved once."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Graph, Node

from compilebackend.passes.rewrites.editing import items, replace
from compilebackend.torch_private.operators import HigherOrderOperator, OpOverload, name_of, schema_of
from compilebackend.torch_private.tensors import storage_id
from compilebackend.torch_private.trees import tree_leaves

# Nodes that differ in these are in different passes, checkpoints or streams.
_PLACE_NOTES = ("partitioner_tag", "recompute", "ac_graph_id", "custom")


def merge_duplicates(graph: Graph) -> None:
    """The partitioner has such a pass too, which imports Inductor's lowerings: a second's work."""
    returned = {storage for node in graph.output_node().all_input_nodes for storage in _storages(node)}
    first: dict[Hashable, Node] = {}
    for node in list(graph.nodes):
        if node.op != "call_function":
            continue
        if _may_write(node.target):
            first.clear()
        elif _is_repeatable(node) and returned.isdisjoint(_storages(node)):
            place = repr([node.meta.get(name) for name in _PLACE_NOTES])
            key = node.target, _frozen(node.args), _frozen(sorted(node.kwargs.items())), place
            if (earlier := first.setdefault(key, node)) is not node:
                replace(node, earlier)


def _may_write(target: Any) -> bool:
    if isinstance(target, OpOverload):
        return schema_of(target).is_mutable
    return isinstance(target, HigherOrderOperator)


def _is_repeatable(node: Node) -> bool:
    """Operands of a higher-order operator stay apart, since it may be allowed to overwrite them."""
    op = node.target
    users = (user for part in (node, *items(node)) for user in part.users)
    if "unbacked_bindings" in node.meta or any(isinstance(u.target, HigherOrderOperator) for u in users):
        return False
    if not isinstance(op, OpOverload):
        return op is operator.getitem
    undetermined = torch.Tag.nondeterministic_seeded in op.tags or "empty" in name_of(op)
    return op.namespace in ("aten", "prims") and not undetermined and not node.is_impure()


def _storages(node: Node) -> list[int]:
    tensors = (leaf for leaf in tree_leaves(node.meta.get("val")) if isinstance(leaf, torch.Tensor))
    return [storage_id(tensor) for tensor in tensors if tensor.layout is torch.strided]


def _frozen(value: Any) -> Hashable:
    """1, 1.0 and True are equal, as are 0.0 and -0.0, and give different results."""
    if isinstance(value, (list, tuple)):
        return tuple(map(_frozen, value))
    return value if isinstance(value, Node) else repr(value)
