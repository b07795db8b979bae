"""Writes Dynamo's graph as JSON that names nothing of cb's, and reads it back. See docs/shipping.md."""

from __future__ import annotations

import contextlib
import enum
import functools
import operator
import pkgutil
import struct
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from compilebackend.torch_private.operators import HigherOrderOperator, OpOverload, OpOverloadPacket

_CONTAINERS: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "list": list}  # a size is a tuple too


class Unportable(Exception):
    """Says what another process could not find again."""


def encode(module: GraphModule) -> list[Any]:
    positions = {node: at for at, node in enumerate(module.graph.nodes)}

    def row(node: Node) -> list[Any]:
        if node.op == "call_module" or node.meta.get("custom", {}).get("stream") is not None:
            raise Unportable(
                f"it {'holds a module' if node.op == 'call_module' else 'switches streams'} at {node.name}"
            )
        target = operator.attrgetter(node.target)(module) if node.op == "get_attr" else node.target
        return [node.op, *(_encoded(each, positions) for each in (target, node.args, node.kwargs))]

    return list(map(row, module.graph.nodes))


def _encoded(value: Any, positions: dict[Node, int]) -> Any:
    each = functools.partial(_encoded, positions=positions)
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, Node):
        return ["node", positions[value]]
    if type(value) is float:
        return ["float", struct.pack(">d", value).hex()]
    if type(value) is complex:
        return ["complex", each(value.real), each(value.imag)]
    if type(value) is slice:
        return ["slice", each(value.start), each(value.stop), each(value.step)]
    if isinstance(value, dict):
        return ["dict", *map(each, value.items())]
    for tag, kind in _CONTAINERS.items():
        if isinstance(value, kind):
            return [tag, *map(each, value)]
    if isinstance(value, torch.device):
        return ["device", str(value)]
    if isinstance(value, GraphModule):
        return ["graph", *encode(value)]
    return ["name", _name(value)]


def _name(value: Any) -> str:
    if isinstance(value, HigherOrderOperator) and "triton" in value.name():
        raise Unportable("it calls a Triton kernel directly. Wrap that in `torch.library.triton_op`")
    if isinstance(value, (OpOverload, OpOverloadPacket, HigherOrderOperator)):
        names = [f"torch:ops.{value}", f"torch:ops.higher_order.{value}"]
    elif value is Ellipsis:
        names = ["builtins:Ellipsis"]
    elif isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        names = [str(value).replace(".", ":")]
    elif isinstance(value, enum.Enum) or hasattr(type(value), "__members__"):  # the second is pybind's
        names = [f"{type(value).__module__}:{type(value).__qualname__}.{value.name}"]
    else:
        home, short, full = (getattr(value, f"__{part}__", "") for part in ("module", "name", "qualname"))
        names = [f"{home}:{short}", f"{home}:{full}", f"torch:Tensor.{short}"]
    for name in names:
        with contextlib.suppress(ImportError, AttributeError, ValueError):
            if (found := pkgutil.resolve_name(name)) is value or (
                type(found) is type(value) and found == value
            ):
                return name
    what = getattr(value, "__qualname__", None) or f"a {type(value).__name__}"
    raise Unportable(f"it refers to {what}, which another process cannot import")


def decode(rows: list[Any]) -> GraphModule:
    graph, attributes = Graph(), {}
    nodes: list[Node] = []
    for at, (op, *parts) in enumerate(rows):
        target, args, kwargs = (_decoded(part, nodes) for part in parts)
        if op == "get_attr":
            attributes[f"attribute{at}"], target = target, f"attribute{at}"
        nodes.append(graph.create_node(op, f"input{at}" if op == "placeholder" else target, args, kwargs))
    return GraphModule(attributes, graph)


def _decoded(value: Any, nodes: list[Node]) -> Any:
    if not isinstance(value, list):
        return value
    tag, *parts = value
    if tag == "graph":
        return decode(parts)
    parts = [_decoded(part, nodes) for part in parts]
    if tag in _CONTAINERS or tag == "dict":
        return _CONTAINERS.get(tag, dict)(parts)
    makers: dict[str, Any] = {
        "node": nodes.__getitem__,
        "float": lambda text: struct.unpack(">d", bytes.fromhex(text))[0],
        "complex": complex,
        "slice": slice,
        "device": torch.device,
        "name": _resolved,
    }
    return makers[tag](*parts)


def _resolved(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise RuntimeError(
            f"cb: the saved graph calls {name.replace(':', '.')}, which this process lacks. "
            "Import the module that defines it before the first call."
        ) from None
