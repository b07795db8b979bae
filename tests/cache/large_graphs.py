"""ATen graphs of any size, in three shapes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from compilebackend.passes.regions import Region, Role

aten = torch.ops.aten


class Builder:
    """Makes an ATen graph directly, since tracing one would take far longer than compiling it."""

    def __init__(self, device: str, rows: int, width: int) -> None:
        self.graph, self.mode, self.device = Graph(), FakeTensorMode(), device
        self.rows, self.width = rows, width
        self.inputs: list[Node] = []

    def __len__(self) -> int:
        return len(self.graph.nodes)

    def input(self, *shape: int) -> Node:
        place = self.graph.inserting_after(self.inputs[-1]) if self.inputs else self.graph.inserting_before()
        with place, self.mode:
            node = self.graph.placeholder(f"input{len(self.inputs)}")
            node.meta["val"] = torch.empty(shape, device=self.device)
        self.inputs.append(node)
        return node

    def __call__(self, op: Any, *args: Any) -> Node:
        node = self.graph.call_function(op, args)
        with self.mode:
            node.meta["val"] = op(*map_arg(args, lambda each: each.meta["val"]))
        return node


def chain(add: Builder, nodes: int) -> list[Node]:
    """Each operator needs the one before it."""
    x = value = add.input(add.rows, add.width)
    while len(add) < nodes:
        value = add(aten.add.Tensor, add(aten.tanh.default, add(aten.mul.Tensor, value, 0.5)), x)
    return [value]


def fan_out(add: Builder, nodes: int) -> list[Node]:
    """Every result depends on one value, and on nothing else."""
    shared = add(aten.exp.default, add.input(add.rows, add.width))
    results = []
    while len(add) < nodes:
        results.append(add(aten.relu.default, add(aten.sub.Tensor, shared, 2.0)))
    return results


def layers(add: Builder, nodes: int) -> list[Node]:
    """Normalisation, a matmul, an activation and a residual, with new weights each time."""
    value = add.input(add.rows, add.width)
    while len(add) < nodes:
        square = add(aten.mean.dim, add(aten.mul.Tensor, value, value), [-1], True)
        normal = add(aten.mul.Tensor, value, add(aten.rsqrt.default, add(aten.add.Tensor, square, 1e-5)))
        product = add(aten.mm.default, normal, add(aten.t.default, add.input(add.width, add.width)))
        value = add(aten.add.Tensor, value, add(aten.silu.default, product))
    return [value]


SHAPES: dict[str, Callable[[Builder, int], list[Node]]] = {f.__name__: f for f in (chain, fan_out, layers)}


def region_of(shape: str, nodes: int, device: str = "cpu", rows: int = 128, width: int = 256) -> Region:
    add = Builder(device, rows, width)
    add.graph.output(tuple(SHAPES[shape](add, nodes)))
    return Region(Role.INFERENCE, GraphModule({}, add.graph), [node.meta["val"] for node in add.inputs])
