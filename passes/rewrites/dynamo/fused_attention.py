"""`cb::attention`: softmax attention by the library's fused kernels, for the operands that they get right.

They differ from the written-out formula for NaN, infinity and very large scores. So each call looks at its
operands, which are small beside the scores, and runs the formula if it finds any of those.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from compilebackend.passes.rewrites.editing import LIBRARY, define
from compilebackend.torch_private.grad_state import autograd_inside_operator

MAX_SCORE = 1e8  # and a quarter of the fill at most, so that a hidden key's weight is exactly 0
MAX_VALUE = 1e18  # of values and gradients: their sums of products stay finite in float32
MAX_BIAS = 256  # at a row's peak: the libraries rescale the biased scores, which would magnify their rounding
SWALLOWING_BIAS = -1e30  # added to this, scores are rounded away

_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# With no `fill`, the mask is added to the scores.
_OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor? mask, float? fill, float scale"


def _written_out(q: Tensor, k: Tensor, v: Tensor, mask: Any, fill: float | None, scale: float) -> Tensor:
    scores = q @ k.mT * scale
    if mask is not None:
        scores = scores + mask if fill is None else scores.masked_fill(mask, fill)
    return scores.softmax(-1) @ v


def _fused(q: Tensor, k: Tensor, v: Tensor, mask: Any, fill: float | None, scale: float) -> Tensor:
    """A row whose keys are all hidden has equal weights, where the library would give it none."""
    if mask is not None:
        peak = mask.amax(-1, keepdim=True) if fill is None else None
        hidden = mask.all(-1, keepdim=True) if peak is None else peak.float() < SWALLOWING_BIAS
        mask = ~mask | hidden if peak is None else torch.where(hidden, mask - peak, mask)
        mask = mask.unsqueeze(-3) if q.dim() == 3 else mask
        q, mask = q.masked_fill(hidden, 0), mask[(None,) * (4 - mask.dim())]
    heads = (x if x.dim() == 4 else x.unsqueeze(1) for x in (q, k, v))
    with sdpa_kernel(_BACKENDS):  # the user's choice is about the user's own calls
        result = torch.nn.functional.scaled_dot_product_attention(*heads, mask, scale=scale)
    return result if q.dim() == 4 else result.squeeze(1)


def _largest(x: Tensor) -> Tensor:
    return torch.maximum(x.amax(), -x.amin()).float()


def _can_fuse(
    q: Tensor, k: Tensor, values: list[Tensor], mask: Any, fill: float | None, scale: float
) -> bool:
    if q.is_cuda and torch.cuda.is_current_stream_capturing():  # the host cannot wait for the answer
        return False
    limit = MAX_SCORE if fill is None else min(MAX_SCORE, -fill / 4)
    ordinary = _largest(q) * _largest(k) * (q.shape[-1] * max(scale, 1)) < limit
    for each in values:
        ordinary &= _largest(each) < MAX_VALUE
    if mask is not None and fill is None:
        peak = mask.amax(-1).float()
        ordinary &= ((peak.abs() < MAX_BIAS) | ((peak < SWALLOWING_BIAS) & peak.isfinite())).all()
    elif fill == -math.inf:
        ordinary &= ~mask.all(-1).any()
    return bool(ordinary)


def _attention(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    return (_fused if _can_fuse(q, k, [v], *options) else _written_out)(q, k, v, *options).contiguous()


def _attention_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, ...]:
    """It runs the forward again, since the gradient has a say in which form is right."""
    form = _fused if _can_fuse(q, k, [v, grad], *options) else _written_out
    with autograd_inside_operator():
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        return tuple(x.contiguous() for x in torch.autograd.grad(form(*leaves, *options), leaves, grad))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.numbers = inputs[4:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *torch.ops.cb.attention_backward(grad, *ctx.saved_tensors, *ctx.numbers), None, None, None


_UNSAFE = [torch.Tag.cudagraph_unsafe]
define(f"attention({_OPERANDS}) -> Tensor", _attention, lambda q, *_: q.new_empty(q.shape), _UNSAFE)
_BACKWARD = f"attention_backward(Tensor grad, {_OPERANDS}) -> (Tensor, Tensor, Tensor)"
define(
    _BACKWARD, _attention_backward, lambda _, *rest: tuple(x.new_empty(x.shape) for x in rest[:3]), _UNSAFE
)
torch.library.register_autograd("cb::attention", _differentiate, setup_context=_remember, lib=LIBRARY)
