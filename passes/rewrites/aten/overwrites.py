"""Finds the functional updates that may overwrite their operand, so that a KV cache is not copied."""

from __future__ import annotations

import operator
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import get_mutable_args
from torch.fx import Graph, Node

from compilebackend.passes.rewrites.aten.in_place import SCATTERS
from compilebackend.passes.rewrites.editing import aliases, is_view, starts_collective
from compilebackend.torch_private.operators import OpOverload, schema_of

aten = torch.ops.aten

# Each puts a value in place of the view that the other operator takes with the same arguments.
_WRITE_BACKS = {aten.slice_scatter.default: aten.slice.Tensor, aten.select_scatter.default: aten.select.int}
_UPDATES = SCATTERS.union(_WRITE_BACKS)
_OVERLAPPING = (aten.expand.default, aten.as_strided.default, aten.unfold.default)
_READS_NO_VALUES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default, aten.empty_like.default)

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
        results = _items([node], key)
        if isinstance(operand, Node):
            yield operand, results
        elif operand is not None:
            yield from ((each, _items(results, at)) for at, each in enumerate(operand) if each is not None)


def _items(nodes: list[Node], key: Any) -> list[Node]:
    users = (user for node in nodes for user in node.users)
    return [user for user in users if user.target is operator.getitem and user.args[1] == key]


class _Memories:
    """Which nodes share memory, given the updates claimed so far."""

    def __init__(self, graph: Graph, input_aliases: Container[int]) -> None:
        self.order = {node: position for position, node in enumerate(graph.nodes)}
        (output,) = graph.find_nodes(op="output")
        results = output.args[0] if isinstance(output.args[0], (list, tuple)) else output.args
        self.fresh = {n for at, n in enumerate(results) if isinstance(n, Node) and at not in input_aliases}
        copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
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
        heirs = [each for result in results for each in aliases(result)]
        if owner.op == "placeholder":
            if not self._can_live_in_input(owner, update, heirs):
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
        self.sharers[owner] = [*dict.fromkeys(sharer for sharer, _ in later), *heirs]
        self.places |= dict.fromkeys(results, (owner, path))
        return True

    def _can_live_in_input(self, owner: Node, update: Node, heirs: list[Node]) -> bool:
        """The input has to be overwritten in any case, and no earlier than their last use."""
        copy = self.copies.get(owner)
        if copy is None or not self.fresh.isdisjoint(heirs):
            return False
        users = (user for heir in heirs for user in heir.users if user.op != "output" and not is_view(user))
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
