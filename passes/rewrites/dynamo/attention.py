"""Finds attention written as matmul, softmax and matmul, and hands it to `cb::attention`.

It runs on Dynamo's graph, so that autograd derives the fused backward too.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from compilebackend.passes.rewrites.dynamo import fused_attention  # noqa: F401  defines the cb:: operators
from compilebackend.torch_private.fakes import FakeTensor
from compilebackend.torch_private.grad_state import in_dual_level

MAX_HEAD_SIZE = 128  # every fused backend takes this, forward and backward
MIN_KEYS = 32  # the fused kernels' blocks are wider, so shorter rows gain nothing
VANISHING_SCORE = -1e9  # a fill this low leaves a weight of exactly 0
# Fewer scores stay in a CPU's cache, or cost a GPU less than waiting for the check of the operands would.
MIN_SCORE_BYTES = {"cpu": 8 << 20, "cuda": 64 << 20}

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "contiguous", "clone")
# What may stand between the two matmuls: it neither mutates a tensor nor switches a mode.
_HARMLESS = frozenset(
    _CASTS
    + ("getitem", "view", "reshape", "expand", "transpose", "permute", "unsqueeze", "size", "bool", "invert")
    + ("eq", "ne", "lt", "le", "gt", "ge", "logical_not", "ones", "full", "arange", "tril", "triu", "linear")
)


@dataclasses.dataclass
class _Attention:
    steps: list[Node]  # from the last matmul back to the first
    scale: float = 1.0
    mask: Node | None = None
    fill: float | None = None  # None: the mask is added


def recognise_attention(module: GraphModule) -> None:
    if in_dual_level() or any("dual" in getattr(node.target, "__name__", "") for node in module.graph.nodes):
        return  # the fused kernels have no forward derivatives
    changed = False
    for node in list(module.graph.nodes):
        if _is_matmul(node) and (found := _match(node)) and _is_fusable(found):
            _replace(found)
            changed = True
    if changed:
        module.recompile()


def _name(node: Any) -> str:
    """Of a tensor's method, or of a function of torch or of Python's operators."""
    if not isinstance(node, Node) or node.op not in ("call_method", "call_function"):
        return ""
    if node.op == "call_method":
        return node.target if _fake(node.args[0]) is not None else ""
    name = getattr(node.target, "__name__", "")
    homes = (torch, torch.nn.functional, operator)
    return name if any(getattr(home, name, None) is node.target for home in homes) else ""


def _fake(node: Any) -> Any:
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    return value if isinstance(value, FakeTensor) else None


def _argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def _is_matmul(node: Node) -> bool:
    return _name(node) in ("matmul", "bmm") and len(node.args) == 2 and not node.kwargs


def _changes_nothing(node: Node) -> bool:
    if _name(node) == "dropout":
        return _argument(node, 1, "p", 0.5) == 0 or _argument(node, 2, "training", True) is False
    return _name(node) in _CASTS


def _match(last: Node) -> _Attention | None:
    found, node, past_softmax = _Attention([last]), last.args[0], False
    while _fake(node) is not None and len(node.users) == 1 and node.args:
        found.steps.append(node)
        name, source = _name(node), node.args[0]
        other = node.args[1] if len(node.args) == 2 and not node.kwargs else None
        unscaled = past_softmax and found.mask is None and found.scale == 1
        if past_softmax and _is_matmul(node):
            return found
        if name == "softmax" and not past_softmax:
            if _argument(node, 1, "dim") not in (-1, _fake(node).dim() - 1):
                return None
            past_softmax = True
        elif past_softmax and name in ("mul", "div", "truediv") and type(other) in (int, float) and other:
            found.scale *= other if name == "mul" else 1 / other
        elif unscaled and name == "add" and _fake(other) is not None:
            found.mask = other
        elif unscaled and name == "masked_fill" and type(_argument(node, 2, "value")) in (int, float):
            found.mask, found.fill = _argument(node, 1, "mask"), _argument(node, 2, "value")
        elif not _changes_nothing(node):
            return None
        node = source
    return None


def _same(a: Any, b: Any) -> bool:
    return len(a) == len(b) and statically_known_true(sym_eq(tuple(a), tuple(b)))


def _is_fusable(found: _Attention) -> bool:
    last, first = found.steps[0], found.steps[-1]
    q, keys, v, scores, result = fakes = [_fake(x) for x in (*first.args, last.args[1], first, last)]
    if any(x is None or x.dim() != q.dim() or (x.dtype, x.device) != (q.dtype, q.device) for x in fakes):
        return False
    if q.dim() not in (3, 4) or q.dtype not in _DTYPES or q.device.type not in MIN_SCORE_BYTES:
        return False
    head = q.shape[-1]
    if not all(_same(x.shape[:-2], q.shape[:-2]) for x in (keys, v)) or not _same([head], result.shape[-1:]):
        return False
    if type(head) is not int or head % 8 or not 0 < head <= MAX_HEAD_SIZE or not 0 < found.scale < math.inf:
        return False
    if statically_known_true(scores.shape[-1] < MIN_KEYS) or not statically_known_true(scores.numel() > 0):
        return False
    count = scores.numel()
    if (count if type(count) is int else count.node.hint or 0) * q.itemsize < MIN_SCORE_BYTES[q.device.type]:
        return False
    for step in map(_fake, found.steps[1:]):
        if not _same(step.shape, scores.shape) or step.dtype not in (q.dtype, torch.float32):
            return False
        if step.device != q.device:
            return False
    node = first
    while (node := node.next) is not last:
        pure = _name(node) in _HARMLESS and "out" not in node.kwargs
        if not (pure or node in found.steps or node.op in ("placeholder", "get_attr")):
            return False
    return found.mask is None or _takes_mask(found, scores, result)


def _takes_mask(found: _Attention, scores: torch.Tensor, result: torch.Tensor) -> bool:
    mask = _fake(found.mask)
    if mask is None or mask.dim() < 2 or not _same(mask.shape[-1:], scores.shape[-1:]):
        return False
    if found.fill is not None:
        lowest = torch.finfo(scores.dtype).min
        return found.fill == -math.inf or lowest <= found.fill <= max(VANISHING_SCORE, lowest)
    # Where a huge bias swallows a whole row's scores, eager still gives them a gradient; the library cannot.
    return mask.dtype == scores.dtype and not result.requires_grad


def _replace(found: _Attention) -> None:
    last, first = found.steps[0], found.steps[-1]
    with last.graph.inserting_before(last):
        keys = last.graph.call_method("transpose", (first.args[1], -1, -2))
        arguments = (first.args[0], keys, last.args[1], found.mask, found.fill, found.scale)
        result = last.graph.call_function(torch.ops.cb.attention.default, arguments)
    result.meta = dict(last.meta)
    last.replace_all_uses_with(result)
    for step in found.steps:
        last.graph.erase_node(step)
