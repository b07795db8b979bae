"""What ATen makes of a part of a graph, and how far from that a correct kernel may be."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from compilebackend.passes.ir.sizes import stride_order
from compilebackend.passes.lowering.symbolic import Symbols
from compilebackend.passes.rewrites.editing import is_view
from compilebackend.torch_private.operators import HigherOrderOperator, OpOverload, schema_of
from compilebackend.torch_private.trees import tree_map_only

aten = torch.ops.aten

# Relative to an element, or to the typical element of its tensor. Other dtypes have to match exactly.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# The relative error that a correct kernel may make in each operator: a few ULP, or one skipped rounding.
NOISE = {torch.float64: 2.0**-49, torch.float32: 2.0**-20, torch.float16: 2.0**-10, torch.bfloat16: 2.0**-7}
NOISY_RUNS = 24  # each flips a comparison that rounding decides about half the time
NOISE_MARGIN = 2  # times the largest change that the noise made to an element

Change = Callable[[Tensor], Tensor]


def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Tensor]:
    both = x.sort(dim=dim, descending=largest, stable=True)
    return [each.narrow(dim, 0, k) if x.dim() else each for each in both]


def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    both = [each.narrow(dim, k - 1, 1) if x.dim() else each for each in x.sort(dim=dim, stable=True)]
    return both if keepdim else [each.squeeze(dim) for each in both]


# ATen may pick any of equal elements, and a kernel picks them in order.
_FIRST_OF_TIES: dict[Any, Any] = {aten.topk.default: _topk, aten.kthvalue.default: _kthvalue}


def as_declared(node: Node, value: Any) -> Any:
    """A result in the order of strides that tracing saw, on which later views rely."""
    fake = node.meta.get("val")
    if isinstance(value, (list, tuple)) or not isinstance(fake, Tensor) or fake.layout != torch.strided:
        return value
    if node.op != "call_function" or is_view(node) or _mutates(node):
        return value
    order = stride_order(Symbols().sizes(fake.stride()))
    if value.permute(order).is_contiguous():
        return value
    return torch.empty_permuted(value.shape, order, dtype=value.dtype, device=value.device).copy_(value)


def _mutates(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable


def _can_repeat(node: Node) -> bool:
    """Whether running it once more gives the same result, and has no other effect."""
    target = node.target
    if node.op != "call_function" or isinstance(target, HigherOrderOperator):
        return False
    if not isinstance(target, OpOverload):
        return True
    draws = torch.Tag.nondeterministic_seeded in target.tags
    return target.namespace in ("aten", "prims", "cb") and not draws


def _dropout_mask(node: Node) -> Node | None:
    """If `node` is the result of a dropout: the mask, from which it can be made without drawing."""
    if node.target is not operator.getitem or node.args[0].target is not aten.native_dropout.default:
        return None
    return next((user for user in node.args[0].users if user.args[1] == 1 and user is not node), None)


@dataclasses.dataclass(frozen=True)
class Excerpt:
    """The operators between some values that are known, the `given`, and one result."""

    given: tuple[Node, ...]
    graph: Graph

    @staticmethod
    def of(result: Node, known: Container[Node], order: Mapping[Node, int]) -> Excerpt | None:
        """None if it would hold an operator that cannot run twice."""
        given: list[Node] = []
        inside: dict[Node, Node | None] = {}  # with the mask, for the result of a dropout
        stack = [result]
        while stack:
            if (node := stack.pop()) in inside or node in given:
                continue
            if node is not result and node in known:
                given.append(node)
            elif not _can_repeat(node):
                return None
            else:
                mask = inside[node] = _dropout_mask(node)
                stack += [node.args[0].args[0], mask] if mask and mask in known else node.all_input_nodes
        graph = Graph()
        copies = {node: graph.placeholder(node.name) for node in given}
        for node in sorted(inside, key=order.__getitem__):
            if (mask := inside[node]) is None:
                copies[node] = graph.node_copy(node, copies.__getitem__)
            else:
                x, p, train = node.args[0].args
                scale = 1.0 if train is False else 0.0 if p == 1 else 1 / (1 - p)
                arguments = (copies[x], copies[mask], scale)
                copies[node] = graph.call_function(aten.native_dropout_backward.default, arguments)
        graph.output(copies[result])
        return Excerpt(tuple(given), graph)

    def run(self, inputs: Sequence[Any], change: Change | None = None) -> Tensor:
        """`change` is applied to each operator's results. The inputs are left as they are."""
        values = dict(zip(self.graph.find_nodes(op="placeholder"), inputs))
        *nodes, output = (node for node in self.graph.nodes if node not in values)
        for node in nodes:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if _mutates(node):
                args = (args[0].clone(), *args[1:])
            # A saved tensor may have come with other strides than were traced.
            reshapes = node.target in (aten.view.default, aten._unsafe_view.default)
            target = _FIRST_OF_TIES.get(node.target, node.target) if change else node.target
            value = (aten.reshape.default if reshapes else target)(*args, **kwargs)
            if "empty" in getattr(node.target, "__name__", ""):
                value.zero_()  # as in a kernel
            if change and not is_view(node):
                value = tree_map_only(Tensor, change, value)
            values[node] = as_declared(node, value)
        return values[output.args[0]]

    def _also_right(self, inputs: Sequence[Any]) -> Iterator[Tensor]:
        """The result with half precision widened, and then with every operator's rounding disturbed."""
        with contextlib.suppress(RuntimeError):  # an operator may insist on the dtypes that were traced
            yield self.run(tree_map_only(Tensor, _widened, inputs), _widened)
        for seed in range(NOISY_RUNS):
            disturb = functools.partial(_disturbed, torch.Generator().manual_seed(seed))
            with contextlib.suppress(RuntimeError, IndexError):  # a value may leave its operator's domain
                yield self.run(tree_map_only(Tensor, disturb, inputs), disturb)

    def wrong_elements(self, inputs: Sequence[Any], actual: Tensor) -> tuple[Tensor, Tensor]:
        """Where `actual` differs by more than rounding explains, and what ATen gives."""
        expected = self.run(inputs)
        want, got = _comparable(expected), _comparable(actual)
        tolerance = TOLERANCES.get(expected.dtype, 0)
        typical = want.abs().nan_to_num(0, 0).mean().item() if tolerance and want.numel() else 0
        differs = lambda other: ~torch.isclose(got, other, tolerance, tolerance * typical, equal_nan=True)
        wrong = differs(want) if want.is_floating_point() else got != want
        others = self._also_right(inputs)
        while wrong.any() and (other := next(others, None)) is not None:
            other = _comparable(other.to(expected.dtype))
            if want.is_floating_point():
                wrong &= differs(other) & ~((got - want).abs() < NOISE_MARGIN * (other - want).abs())
            else:
                wrong &= got != other
        return wrong, expected


def _comparable(x: Tensor) -> Tensor:
    return x.cpu().double() if x.is_floating_point() else x.cpu()


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def _disturbed(generator: torch.Generator, x: Tensor) -> Tensor:
    if x.dtype not in NOISE or x.layout != torch.strided:
        return x
    noise = torch.randn(x.shape, generator=generator, dtype=torch.float64, device="cpu").to(x.device)
    return torch.empty_like(x).copy_(x * (1 + noise * NOISE[x.dtype]))
