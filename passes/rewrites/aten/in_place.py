"""Finds updates of a few elements of an intermediate that is dead, which need not copy the rest."""

from __future__ import annotations

import operator

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from compilebackend.passes.rewrites.editing import aliases, is_view, starts_collective
from compilebackend.torch_private.operators import OpOverload, schema_of

aten = torch.ops.aten

SCATTERS = frozenset(
    (
        aten.index_put.default,
        aten.index_copy.default,
        aten.index_add.default,
        aten.scatter.src,
        aten.scatter.value,
        aten.scatter_add.default,
    )
)
_SLICES = frozenset((aten.slice_scatter.default, aten.select_scatter.default))
_UPDATES = SCATTERS | _SLICES
_REORDERINGS = (aten.t.default, aten.transpose.int, aten.permute.default)
MAX_SELECTED_SLICES = 4  # a few writes to slices fuse as selections; each element pays for all of them


def mark_dead_operands(graph: Graph) -> None:
    order = {node: position for position, node in enumerate(graph.nodes)}
    chains: dict[Node, list[Node]] = {}  # by their last update
    for update in graph.nodes:
        if update.target not in _UPDATES or update.meta.get("in_place"):
            continue
        base = update.args[0]
        while base.target in _REORDERINGS:
            base = base.args[0]
        if _is_fresh(base) and _same_layout(update.args[0], update) and _is_last_use(base, update, order):
            chains[update] = chains.pop(base, [])
            chains[update].append(update)
    for chain in chains.values():
        for update in chain:
            if update.target in SCATTERS or len(chain) > MAX_SELECTED_SLICES:
                update.meta["in_place"] = True


def _is_last_use(base: Node, update: Node, order: dict[Node, int]) -> bool:
    users = (user for view in aliases(base) for user in view.users)
    return all(order[user] <= order[update] and not starts_collective(user.target) for user in users)


def _is_fresh(node: Node) -> bool:
    """Whether its memory is new and dense. A custom operator may return what it keeps."""
    maker = node.args[0].target if node.target is operator.getitem else node.target
    if not isinstance(maker, OpOverload) or maker.namespace != "aten" or schema_of(maker).is_mutable:
        return False
    fake = node.meta["val"]
    overlaps = fake.layout != torch.strided or any(type(step) is int and step == 0 for step in fake.stride())
    return not (is_view(node) or overlaps or node.meta.get("in_place"))


def _same_layout(first: Node, second: Node) -> bool:
    a, b = first.meta["val"], second.meta["val"]
    return statically_known_true(sym_eq((*a.stride(), a.storage_offset()), (*b.stride(), b.storage_offset())))
