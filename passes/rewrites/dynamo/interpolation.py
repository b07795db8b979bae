"""Keeps `interpolate` whole, as an operator with a backward of its own.

Torch would decompose it before autograd, which then scatters once per tap, and rounds otherwise than eager.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compilebackend.passes.rewrites.editing import LIBRARY, define
from compilebackend.torch_private.decompositions import suggest_memory_format, upsample_compute_output_size
from compilebackend.torch_private.operators import OpOverload, name_of
from compilebackend.torch_private.registrations import has_kernel

_RANKS = {
    "nearest": (1, 2, 3),
    "nearest-exact": (1, 2, 3),
    "linear": (1,),
    "bilinear": (2,),
    "bicubic": (2,),
    "trilinear": (3,),
}
_OPTIONS = "SymInt[] size, float[] factors, str mode, bool aligned"  # a factor of 0 follows from the sizes


def _packet(mode: str, rank: int, suffix: str = "") -> Any:
    name = "_upsample_nearest_exact" if mode == "nearest-exact" else f"upsample_{mode}"
    return getattr(torch.ops.aten, f"{name}{rank}d{suffix}")


def _empty(like: Tensor, size: Sequence[int], *_: Any) -> Tensor:
    layout = suggest_memory_format(like)
    return torch.empty([*like.shape[:2], *size], dtype=like.dtype, device=like.device, memory_format=layout)


def _in_aten(suffix: str, x: Tensor, size: Any, factors: Any, mode: str, aligned: bool) -> Tensor:
    shapes = (x.shape[2:], [*x.shape[:2], *size]) if suffix else (size,)
    flags = () if mode.startswith("nearest") else (aligned,)
    result = _packet(mode, len(size), suffix).default(x, *shapes, *flags, *(each or None for each in factors))
    return result.contiguous(memory_format=suggest_memory_format(x))


def _remember(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.size, ctx.options = inputs[0].shape[2:], inputs[2:]


def _gradient(adjoint: str, ctx: Any, grad: Tensor) -> tuple:
    return getattr(torch.ops.cb, f"interpolate{adjoint}")(grad, ctx.size, *ctx.options), *[None] * 4


for _suffix, _adjoint in (("", "_backward"), ("_backward", "")):
    _name, _derivative = f"interpolate{_suffix}", functools.partial(_gradient, _adjoint)
    define(f"{_name}(Tensor x, {_OPTIONS}) -> Tensor", functools.partial(_in_aten, _suffix), _empty)
    torch.library.register_autograd(f"cb::{_name}", _derivative, setup_context=_remember, lib=LIBRARY)


def _as_one_operator(mode: str, exact: OpOverload, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """In place of either overload of an `upsample` operator. `exact` takes the size and each factor."""
    has_tangent = (
        not x.is_inference() and torch.autograd.forward_ad.unpack_dual(x, level=0).tangent is not None
    )
    if kwargs or has_tangent or x.dim() != 2 + int(name_of(exact)[-2]):
        return NotImplemented
    size, aligned, *rest = [args[0], False, *args[1:]] if mode.startswith("nearest") else args
    given = rest[0] if rest and isinstance(rest[0], (list, tuple)) else rest
    factors = [*given, *[None] * (x.dim() - 2 - len(given))]
    size = size or upsample_compute_output_size(x.shape, None, factors)
    kind = x.device.type
    if has_kernel(exact, f"Autocast{kind.upper()}") and torch.is_autocast_enabled(kind):
        x = x.float() if x.dtype in (torch.float16, torch.bfloat16) else x
    return torch.ops.cb.interpolate(x, size, [float(max(each or 0, 0)) for each in factors], mode, aligned)


# In place of torch's Python kernels.
UPSAMPLING = {
    op: functools.partial(_as_one_operator, mode, packet.default)
    for mode, ranks in _RANKS.items()
    for packet in (_packet(mode, rank) for rank in ranks)
    for op in (packet.default, packet.vec)
}
