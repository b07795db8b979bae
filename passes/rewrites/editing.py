"""What the rewrites share: defining an operator, adding and replacing nodes, and following views."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg

from compilebackend.torch_private.fakes import detect_fake_mode
from compilebackend.torch_private.operators import OpOverload, name_of

_INHERITED = ("stack_trace", "partitioner_tag", "recompute", "ac_graph_id", "seq_nr", "custom")

LIBRARY = torch.library.Library("cb", "FRAGMENT")


def define(schema: str, kernel: Callable[..., Any], fake: Any = None, tags: Any = ()) -> OpOverload:
    """An operator of our own. With no `fake`, the kernel serves fake tensors too."""
    name = LIBRARY.define(schema, tags=tags)
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    LIBRARY.impl(name, fake or kernel, "Meta")  # `register_fake` takes 0.1 s to look up its caller
    return getattr(torch.ops.cb, name).default


def insert(graph: Graph, like: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """A call at the graph's insertion point, which stands for part of the work of `like`."""
    node = graph.call_function(target, args, kwargs)
    node.meta.update({key: like.meta[key] for key in _INHERITED if key in like.meta})
    fake_args, fake_kwargs = map_arg((args, kwargs), fake)
    with detect_fake_mode([fake(like)]):
        node.meta["val"] = target(*fake_args, **fake_kwargs)
    return node


class Before(NamedTuple):
    """Inserts calls in front of `node`. They stand for its work, or that of `like`."""

    node: Node
    like: Node | None = None

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        with self.node.graph.inserting_before(self.node):
            return insert(self.node.graph, self.like or self.node, target, *args, **kwargs)

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        return x if fake(x).dtype == dtype else self(torch.ops.aten._to_copy.default, x, dtype=dtype)

    def shape(self, x: Node) -> list[Any]:
        sizes = enumerate(fake(x).shape)
        return [n if type(n) is int else self(torch.ops.aten.sym_size.int, x, dim) for dim, n in sizes]


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def calls(graph: Graph, *targets: Any) -> list[Node]:
    return [node for target in targets for node in graph.find_nodes(op="call_function", target=target)]


def fake(node: Node) -> Any:
    return node.meta.get("val")


def items(node: Node, key: Any = None) -> list[Node]:
    """The nodes that take one of its results, or the one at `key`."""
    return [user for user in node.users if user.target is operator.getitem and key in (None, user.args[1])]


def is_static(value: Any) -> bool:
    """Whether it is a strided tensor with no symbol in its layout."""
    strided = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return strided and all(type(number) is int for number in (*value.shape, *value.stride()))


def is_view(node: Node) -> bool:
    target = node.target
    if target is operator.getitem:
        return is_view(node.args[0])
    unsafe = name_of(target).startswith(("_unsafe_view", "unsafe_"))
    return isinstance(target, OpOverload) and (target.is_view or unsafe)


def base_of(node: Node) -> Node:
    while is_view(node):
        node = node.args[0]
    return node


def aliases(node: Node) -> list[Node]:
    """The node and all the views taken of it."""
    found = [node]
    for each in found:
        found += [user for user in each.users if is_view(user) and user.args[0] is each]
    return found


def starts_collective(target: Any) -> bool:
    """It goes on reading its operands and writing its results until `wait_tensor`."""
    namespace = getattr(target, "namespace", "")
    return namespace.startswith(("_c10d_functional", "_dtensor")) and not name_of(target).startswith("wait")


def is_wait(target: Any) -> bool:
    return getattr(target, "namespace", "") == "_c10d_functional" and name_of(target).startswith("wait")
