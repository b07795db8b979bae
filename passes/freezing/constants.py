"""Finds what depends on weights alone, and splits it off into a graph of its own."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from compilebackend.passes.rewrites.editing import aliases, is_static, is_view
from compilebackend.torch_private.operators import OpOverload, schema_of
from compilebackend.torch_private.trees import tree_leaves

MAX_GROWTH = 2  # a result with more elements than this times its operands' is cheaper to compute than to read
SMALL_ELEMENTS = 1 << 18  # unless it is this small


class Split(NamedTuple):
    derive: Graph  # from some inputs to the tensors that the rest takes after its own, and the scaled weights
    sources: list[int]  # the positions of those inputs


def _is_pure(node: Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload):
        return op is operator.getitem
    builtin = op.namespace in ("aten", "prims")
    return builtin and not schema_of(op).is_mutable and torch.Tag.nondeterministic_seeded not in op.tags


def _is_only_read(node: Node, may_return: bool) -> bool:
    """By operators that keep no hold of it, so that no one can change it."""

    def reads(user: Node) -> bool:
        if isinstance(user.target, OpOverload) and user.target.namespace in ("aten", "cb"):
            return not schema_of(user.target).is_mutable
        return _is_pure(user) or (may_return and user.op == "output")

    return all(reads(user) for alias in aliases(node) for user in alias.users)


def _elements(nodes: Collection[Node]) -> int:
    return sum(fake.numel() for node in nodes for fake in tree_leaves(node.meta["val"]))


def _unpacks(node: Node) -> bool:
    """A product reads quantised weights faster as they are."""
    tensors = [fake for each in node.all_input_nodes for fake in tree_leaves(each.meta["val"])]
    result, codes = node.meta["val"], [each for each in tensors if each.itemsize == 1]
    widens = isinstance(result, torch.Tensor) and any(result.nbytes > each.nbytes for each in codes)
    return widens and all(each.dtype != torch.bool for each in codes)


def weights_among(graph: Graph, positions: Collection[int]) -> set[Node]:
    inputs = graph.find_nodes(op="placeholder")
    chosen = (inputs[at] for at in positions)
    return {node for node in chosen if is_static(node.meta.get("val")) and _is_only_read(node, True)}


def constants(graph: Graph, weights: Collection[Node]) -> dict[Node, bool]:
    """The nodes that are the same in every call, in order, each with whether it depends on a weight."""
    found: dict[Node, bool] = {}
    for node in graph.nodes:
        fakes, operands = tree_leaves(node.meta.get("val")), node.all_input_nodes
        if not (all(each in found for each in operands) and all(map(is_static, fakes))):
            continue
        if node in weights or node.op == "get_attr":
            found[node] = node in weights
        elif _is_pure(node):
            limit = max(MAX_GROWTH * _elements(operands) * (not _unpacks(node)), SMALL_ELEMENTS)
            modest = node.meta.get("arranged") or _elements([node]) <= limit
            if is_view(node) or (modest and _is_only_read(node, False)):
                found[node] = any(found[each] for each in operands)
    return found


def hoist(graph: Graph, known: Collection[Node]) -> None:
    """Moves them to the top, where a rewrite can use any of them."""
    start = next(node for node in graph.nodes if node.op != "placeholder" and node not in known)
    for node in known:
        if node.op != "placeholder":
            start.prepend(node)


def split(graph: Graph, weights: Collection[Node]) -> Split:
    """Views stay behind, since they cost nothing and say how a derived tensor is to be read."""
    known, inputs = constants(graph, weights), list(graph.find_nodes(op="placeholder"))
    derived, needed = [], {node for node in graph.nodes if node not in known}
    for node in reversed(known):
        if node.op == "placeholder" or needed.isdisjoint(node.users):
            continue
        if known[node] and not is_view(node) and isinstance(node.meta["val"], torch.Tensor):
            derived.append(node)
        else:
            needed.add(node)

    derive, ancestors = Graph(), set(derived)
    copies: dict[Node, Node] = {}
    for node in reversed(known):
        ancestors.update(node.all_input_nodes if node in ancestors else ())
    for node in known:
        if node in ancestors:
            copies[node] = derive.node_copy(node, copies.__getitem__)
    scaled = [copy for node, copy in copies.items() if node.meta.get("scaled")]
    derive.output(([copies[node] for node in derived], scaled))

    last = inputs[-1]
    for node in derived:
        with graph.inserting_after(last):
            last = graph.placeholder(f"frozen_{node.name}")
        last.meta["val"] = node.meta["val"]
        node.replace_all_uses_with(last)
    for node in reversed(known):
        if node.op != "placeholder" and not node.users:
            graph.erase_node(node)
    return Split(derive, [at for at, node in enumerate(inputs) if node in ancestors])
