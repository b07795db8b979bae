"""Gives the backward a copy of each saved tensor that eager lets the user or the forward overwrite."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from compilebackend.passes.rewrites.editing import Before, aliases, base_of, calls, is_view
from compilebackend.torch_private.tensors import storage_id
from compilebackend.torch_private.trees import tree_leaves

aten = torch.ops.aten

_NO_TRUE_VIEWS = (aten._unsafe_view.default, aten.detach.default, aten.alias.default)
_CHECKPOINTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def memory(node: Any) -> int | None:
    """The same number for all the nodes that share a storage."""
    fake = node.meta.get("val") if isinstance(node, Node) else None
    if not isinstance(fake, torch.Tensor) or fake.layout != torch.strided:
        return None
    return storage_id(fake)


def read_by_eager(joint: Graph, first_gradient: int) -> set[int | None]:
    """The memory that eager's backward reads, and the user therefore has to leave alone until then.

    What it passes on counts too, since a jagged tensor is known by the identity of its offsets. So does what
    `as_strided` reaches, which may lie outside the tensor that a copy would hold.
    """
    results = tree_leaves(joint.output_node().args)
    found: set[int | None] = {None, *map(memory, results[first_gradient:])}
    in_forward = set(results[:first_gradient])
    for node in reversed(joint.nodes):
        # The nodes of an `autograd.Function` have no tag.
        tag = node.meta.get("partitioner_tag", "forward" if node in in_forward or node.op == "output" else "")
        if "forward" in tag and node.op != "output":
            in_forward.update(node.all_input_nodes)
        reads = "forward" not in tag
        if reads or node.meta.get("recompute") in _CHECKPOINTED or node.target is aten.as_strided.default:
            found.update(map(memory, node.all_input_nodes))
    return found


def exposure(joint: Graph, protected: set[int | None]) -> Callable[[Node], bool]:
    """Whether the user may overwrite a node's memory before the backward runs."""
    visible = [*joint.find_nodes(op="placeholder"), *tree_leaves(joint.output_node().args)]
    exposed = set(map(memory, visible)) - protected
    return lambda node: memory(node) in exposed


def copy_exposed_activations(
    forward: GraphModule, backward: GraphModule, first_saved: int, protected: set[int | None]
) -> None:
    """`protected` is what `read_by_eager` found."""
    graph = forward.graph
    output = graph.output_node()
    results = list(output.args[0])
    reachable = {*map(memory, [*graph.find_nodes(op="placeholder"), *results[:first_saved]])} - protected
    exposed = _overwritten_inputs(graph, backward.graph) | _behind_returned_views(results[:first_saved])
    exposed.update(saved for saved in results[first_saved:] if memory(saved) in reachable)
    if exposed.isdisjoint(results[first_saved:]):
        return
    for position, saved in enumerate(results):
        if position >= first_saved and saved in exposed:
            after = graph.find_nodes(op="placeholder")[-1] if saved.op == "placeholder" else saved
            results[position] = Before(after.next, saved)(aten.clone.default, saved)
    output.args = (tuple(results),)
    forward.recompile()


def _overwritten_inputs(forward: Graph, backward: Graph) -> set[Node]:
    """With their views. One that the backward writes too has to be passed on itself."""
    ours, theirs = (
        [copy.args[0] for copy in calls(graph, aten.copy_.default)] for graph in (forward, backward)
    )
    names = {node.name for node in theirs}
    return {view for node in ours if node.name not in names for view in aliases(node)}


def _behind_returned_views(results: Sequence[Any]) -> set[Node]:
    """AOTAutograd gives such a view a version counter of its own, so a write to it would go unnoticed."""
    views = (n for n in results if isinstance(n, Node) and is_view(n) and n.target not in _NO_TRUE_VIEWS)
    return {view for base in map(base_of, views) if base.op != "placeholder" for view in aliases(base)}
