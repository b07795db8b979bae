"""Finds the functional updates that may overwrite their operand, so that a KV cache is not copied."""

from __future__ import annotations

import operator
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from compilebackend.passes.rewrites.editing import aliases, calls, is_view, items, starts_collective
from compilebackend.torch_private.higher_order import get_mutable_args
from compilebackend.torch_private.operators import OpOverload, schema_of

aten = torch.ops.aten

_SCATTERS = {aten.index_put.default, aten.index_copy.default, aten.index_add.default}
_SCATTERS |= {aten.scatter.src, aten.scatter.value, aten.scatter_add.default}
# Each puts a value in place of the view that the other operator takes with the same arguments.
_WRITE_BACKS = {aten.slice_scatter.default: aten.slice.Tensor, aten.select_scatter.default: aten.select.int}
_UPDATES = _SCATTERS.union(_WRITE_BACKS)
_REORDERINGS = (aten.t.default, aten.transpose.int, aten.permute.default)
_OVERLAPPING = (aten.expand.default, aten.as_strided.default, aten.unfold.default)
_READS_NO_VALUES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default, aten.empty_like.default)

MAX_SELECTED_SLICES = 4  # a few writes to slices fuse as selections; each element pays for all of them

Path = tuple[tuple[Any, ...], ...]  # the views that lead from a whole tensor to a part of it


def mark_updates_in_place(graph: Graph, input_aliases: Container[int]) -> None:
    """Sets `in_place` on ATen's updates, and `overwrites` to operands' names on the calls of users' code.

    `input_aliases` are the positions of the outputs that eager returns as views of an input.
    """
    memories = _Memories(graph, input_aliases)
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if node.target in _UPDATES:
            node.meta["in_place"] = memories.claim(node, node.args[0], [node])
        elif written := list(_written_by(node)):
            claimed = [base.name for base, results in written if memories.claim(node, base, results)]
            node.meta["overwrites"] = claimed


def _written_by(node: Node) -> Iterator[tuple[Node, list[Node]]]:
    """The operands that a functionalized operator or Triton kernel mutates, each with its new value."""
    name, kwargs = getattr(node.target, "__name__", ""), node.kwargs
    operands: dict[Any, Any] = {}
    if name == "triton_kernel_wrapper_functional":
        operands = {key: kwargs["kwargs"][key] for key in kwargs["tensors_to_clone"]}
    elif name.startswith("auto_functionalized") and isinstance(op := node.args[0], OpOverload):
        bases = kwargs["_all_bases"] if name.endswith("v2") else [kwargs[k] for k in get_mutable_args(op)[0]]
        operands = dict(enumerate(bases, start=max(1, len(schema_of(op).returns))))
    for key, operand in operands.items():
        results = items(node, key)
        if isinstance(operand, Node):
            yield operand, results
        elif operand is not None:
            for at, each in enumerate(operand):
                if each is not None:
                    yield each, [item for result in results for item in items(result, at)]


class _Memories:
    """Which nodes share memory, given the updates claimed so far."""

    def __init__(self, graph: Graph, input_aliases: Container[int]) -> None:
        self.order = {node: position for position, node in enumerate(graph.nodes)}
        (output,) = graph.find_nodes(op="output")
        results = output.args[0] if isinstance(output.args[0], (list, tuple)) else output.args
        self.fresh = {n for at, n in enumerate(results) if isinstance(n, Node) and at not in input_aliases}
        copies = calls(graph, aten.copy_.default)
        self.copies = {copy.args[0]: copy for copy in copies}  # which end the mutation of an input
        self.places: dict[Node, tuple[Node, Path]] = {}  # of the claimed updates' results
        self.sharers: dict[Node, list[Node]] = {}  # those that a later node may still read

    def place(self, node: Node) -> tuple[Node, Path]:
        path: Path = ()
        while is_view(node):
            node, path = node.args[0], ((node.target, *node.args[1:]), *path)
        owner, start = self.places.get(node, (node, ()))
        return owner, start + path

    def claim(self, update: Node, base: Node, results: list[Node]) -> bool:
        """Whether `update` may write its `results` over `base`. If so, they share its memory from now on."""
        owner, path = self.place(base)
        if owner.op == "get_attr" or any(view[0] in _OVERLAPPING for view in path):
            return False
        updated = [each for result in results for each in aliases(result)]
        if owner.op == "placeholder":
            if not self._can_live_in_input(owner, update, updated):
                return False
        elif update.target in _UPDATES or self._is_passed_twice(owner, update):
            return False  # the first would rather fuse
        now = self.order[update]
        sharers = self.sharers[owner] if owner in self.sharers else aliases(owner)
        if any(starts_collective(user.target) for sharer in sharers for user in sharer.users):
            return False  # it goes on reading until it is waited for
        later = [(sharer, user) for sharer in sharers for user in sharer.users if self.order[user] > now]
        if any(self._reads(user, sharer, path) for sharer, user in later):
            return False
        self.sharers[owner] = [*dict.fromkeys(sharer for sharer, _ in later), *updated]
        self.places |= dict.fromkeys(results, (owner, path))
        return True

    def _can_live_in_input(self, owner: Node, update: Node, updated: list[Node]) -> bool:
        """The input has to be overwritten in any case, and no earlier than their last use."""
        copy = self.copies.get(owner)
        if copy is None or not self.fresh.isdisjoint(updated):
            return False
        users = (user for each in updated for user in each.users if user.op != "output" and not is_view(user))
        return all(self.order[user] <= self.order[copy] for user in (update, *users))

    def _is_passed_twice(self, owner: Node, update: Node) -> bool:
        """Two tensors of eager's may have become one, as a common subexpression."""
        operands: list[Node] = []
        torch.fx.map_arg((update.args, update.kwargs), operands.append)
        return sum(self.place(operand)[0] is owner for operand in operands) > 1

    def _reads(self, user: Node, sharer: Node, path: Path) -> bool:
        """Whether `user` may see, through its operand `sharer`, the part of their memory at `path`."""
        if is_view(user) or user.target in _READS_NO_VALUES:
            return False
        if user.target is aten.copy_.default:
            return user.args[1] is sharer
        owner, start = self.place(sharer)
        # Whether an intermediate's write-backs run in place is decided later, with no regard to its sharers.
        if owner.op == "placeholder" and user.target in _WRITE_BACKS and user.args[1] is not sharer:
            replaced = (*start, (_WRITE_BACKS[user.target], *user.args[2:]))
            return path[: len(replaced)] != replaced
        return True


def mark_dead_operands(graph: Graph) -> None:
    """Sets `in_place` on updates of a few elements of a dead intermediate, which need not copy the rest."""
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
            if update.target in _SCATTERS or len(chain) > MAX_SELECTED_SLICES:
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
