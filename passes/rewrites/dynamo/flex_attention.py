"""Spells `flex_attention` out as two products and a softmax, which then run in blocks like any others.

It runs on Dynamo's graph, so autograd derives the backward. As in eager, a `BlockMask` means what its
`mask_mod` says: its lists of blocks may disagree with that, so they are never read.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from compilebackend.torch_private.fakes import is_traceable_wrapper_subclass

aten = torch.ops.aten

Mod = tuple[Callable[..., Tensor], Sequence[Any]]  # a function of single elements, and what it captured


def spell_out_flex_attention(root: GraphModule) -> None:
    for module in (each for each in root.modules() if isinstance(each, GraphModule)):
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.flex_attention):
            q, k, v, score_mod, block_mask, scale, _, for_score, for_mask = node.args
            if any(is_traceable_wrapper_subclass(x.meta["example_value"]) for x in (q, k, v)):
                continue  # such as a DTensor, which has a rule of its own
            result = node.meta["example_value"][0]
            mods = (score_mod, for_score), (block_mask[-1], for_mask)
            node.target, node.args = (
                flex_as_products,
                (q, k, v, *mods, scale, result.dtype, result.dim_order()),
            )
            module.recompile()


def flex_as_products(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score: Mod,
    mask: Mod,
    scale: float,
    dtype: torch.dtype,
    order: Sequence[int],
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, laid out in `order`, and each row's log-sum-exp and peak, to base 2."""
    with torch.autocast(q.device.type, enabled=False):  # it has had its say in `dtype`
        q, k, v = q.to(dtype), *(x.to(dtype).expand(q.shape[0], -1, -1, -1) for x in (k, v))
        scores = _grouped(_Scores.apply, q, k) * scale
        positions = [torch.arange(size, device=q.device) for size in scores.shape]
        visible = _everywhere(mask, positions)
        if scores.requires_grad:  # a hidden score gets none, even where the derivative of `score` is NaN
            scores = torch.where(visible, scores, scores.detach())
        scores = torch.where(visible, _everywhere(score, positions, scores), -math.inf)
        weights = aten._safe_softmax(scores, -1)
        result = _grouped(torch.matmul, weights.to(dtype), v)
        result = result.permute(*order).contiguous().permute(*map(order.index, range(4)))
        logarithms = _LogSumExp.apply(scores, weights, v), scores.detach().amax(-1)
        return result, logarithms[0] / math.log(2), logarithms[1] / math.log(2)


def _grouped(multiply: Callable[..., Tensor], a: Tensor, b: Tensor) -> Tensor:
    """Each head of `b` serves several of `a`. With few queries, a copy would cost more than the product."""
    (batch, heads, rows, _), group = a.shape, a.shape[1] // b.shape[1]
    if group == 1:
        return multiply(a, b)
    if type(rows) is int and group * rows < b.shape[-1]:
        return multiply(a.reshape(batch, -1, group * rows, a.shape[-1]), b).view(batch, heads, rows, -1)
    return multiply(a, b.repeat_interleave(group, 1))


def _everywhere(mod: Mod, positions: Sequence[Tensor], *scores: Tensor) -> Tensor:
    function = lambda *elements: mod[0](*elements, *mod[1])
    for dim in reversed(range(4)):
        function = torch.vmap(function, (*[0] * len(scores), *(0 if at == dim else None for at in range(4))))
    with _Gathering():
        return function(*scores, *positions)


class _Gathering(TorchFunctionMode):
    """A subscript would take the one number out of a position, which stands for many."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__:
            x, items = args[0], args[1] if isinstance(args[1], (tuple, list)) else [args[1]]
            if items and all(isinstance(item, (Tensor, int, torch.SymInt)) for item in items):
                index = functools.partial(torch.full, (), dtype=torch.int64, device=x.device)
                return aten.index(x, [item if isinstance(item, Tensor) else index(item) for item in items])
        return function(*args, **kwargs or {})


class _Scores(torch.autograd.Function):
    """In float32 at least. The gradients are products of narrow operands again, as eager's are."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor) -> Tensor:
        ctx.save_for_backward(q, k)
        wide = torch.promote_types(q.dtype, torch.float32)
        if wide != q.dtype and _has_tensor_cores(q.device):  # which the widened operands would go without
            return torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT, wide).unflatten(0, q.shape[:2])
        return q.to(wide) @ k.to(wide).mT

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        q, k = ctx.saved_tensors
        grad = grad.to(q.dtype)
        return grad @ k, grad.mT @ q


def _has_tensor_cores(device: torch.device) -> bool:
    """For both 16-bit floats, and cuBLAS to give their products in float32."""
    return (
        device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)
    )


class _LogSumExp(torch.autograd.Function):
    """Its derivative is the weights. Autograd's own would be NaN in a row that sees nothing."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, weights: Tensor, v: Tensor) -> Tensor:
        ctx.save_for_backward(weights, v)
        return scores.logsumexp(-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
        weights, v = ctx.saved_tensors
        return grad[..., None] * weights, None, v.new_zeros(v.shape)  # eager's `v` always has a gradient
