"""Marks what feeds a comparison or a selection, so that it has the same bits however often it is computed.

`x == x.amax()` holds somewhere only if both sides see the same `x`, and a kernel or a backward may compute
`x` again. Lowering rounds the result of each marked operator to its dtype, and the emitters neither contract
nor approximate it. That leaves the order of a sum, so a marked sum that runs in both passes is left to ATen.
"""

from __future__ import annotations

import enum
from collections.abc import Collection

import torch
from torch.fx import Graph, Node

from compilebackend.passes.rewrites.editing import items
from compilebackend.torch_private.operators import name_of

_STEPS = """
    eq ne lt le gt ge isin isnan isinf isposinf isneginf signbit logical_and logical_or logical_xor
    logical_not any all count_nonzero nonzero argmax argmin argsort bucketize searchsorted histc
    topk kthvalue nanmedian
    floor ceil trunc round frac frexp sign sgn heaviside remainder fmod floor_divide threshold hardshrink
""".split()  # noqa: SIM905
# These decide only if their second result, the positions, is used, or orders their ties.
_SELECTIONS = """
    max min sort median mode cummax cummin
    max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d
""".split()  # noqa: SIM905
# These decide by their second tensor. The first is the gradient.
_KINKS = """
    threshold_backward leaky_relu_backward hardtanh_backward hardsigmoid_backward hardswish_backward
    hardshrink_backward softshrink_backward elu_backward _prelu_kernel_backward
""".split()  # noqa: SIM905
# Their operands come from memory, and within one pass each result is computed once.
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution")


class Exactness(enum.Enum):
    ROUNDED = enum.auto()
    REPEATED = enum.auto()  # and the forward and the backward both compute it


def mark_decisive(graph: Graph, repeated: Collection[str] = ()) -> None:
    """Extends the marks that are there. `repeated` names the nodes that the other pass computes too."""
    for node in reversed(graph.nodes):
        sources = decided_by(node)
        if "exact" in node.meta and node.name in repeated:
            node.meta["exact"] = Exactness.REPEATED
        if "exact" in node.meta and (node.name in repeated or name_of(node.target) not in _PRODUCTS):
            sources = node.all_input_nodes
        for source in filter(_is_float, sources):
            source.meta.setdefault("exact", Exactness.ROUNDED)


def mark_across(forward: Graph, backward: Graph) -> None:
    """The forward has to compute the very values that the backward decides by."""
    twins = {node.name: node for node in forward.nodes}
    computed = (node.name for node in backward.nodes if node.op == "call_function")
    mark_decisive(backward, twins.keys() & computed)
    for node in backward.nodes:
        if "exact" in node.meta and node.name in twins:
            twins[node.name].meta["exact"] = node.meta["exact"]


def _is_float(node: Node) -> bool:
    fake = node.meta.get("val")
    fakes = fake if isinstance(fake, (list, tuple)) else [fake]
    return any(isinstance(each, torch.Tensor) and each.is_floating_point() for each in fakes)


def decided_by(node: Node) -> list[Node]:
    """The operands in which the node's result jumps."""
    name = name_of(node.target)
    if name in _KINKS:
        return [node.args[5 if name == "elu_backward" else 1]]
    if name in _SELECTIONS:
        decides = bool(items(node, 1) or node.kwargs.get("stable"))
    elif name in ("_to_copy", "copy"):
        decides = not _is_float(node)
    else:
        decides = name in _STEPS or (name == "div" and node.kwargs.get("rounding_mode") is not None)
    return node.all_input_nodes if decides else []
