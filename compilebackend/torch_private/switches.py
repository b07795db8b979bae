"""The global switches of torch that a CUDA graph freezes, and the hook into `torch.compiler.reset()`.

Every replay reads them, and their public properties take several times as long.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch._dynamo import eval_frame

_C = torch._C


def kernel_choices() -> tuple[Any, ...]:
    """The settings by which an ATen operator picks its kernel."""
    return (
        _C._get_fp32_precision_getter("cuda", "matmul"),
        _C._get_fp32_precision_getter("cuda", "conv"),
        _C._get_cublas_allow_fp16_reduced_precision_reduction(),
        _C._get_cublas_allow_bf16_reduced_precision_reduction(),
        _C._get_cublas_allow_fp16_accumulation(),
        _C._get_deterministic_algorithms(),
        _C._get_cudnn_deterministic(),
        _C._get_cudnn_enabled(),
        torch.is_inference_mode_enabled(),
    )


def operator_choices() -> tuple[Any, ...]:
    """The settings that decide which operators eager code calls. Dynamo guards them for compiled code."""
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.get_default_dtype(),
        _C._cuda_getDevice(),
        _C._get_flash_sdp_enabled(),
        _C._get_mem_efficient_sdp_enabled(),
        _C._get_cudnn_sdp_enabled(),
        _C._get_math_sdp_enabled(),
        _C._len_torch_function_stack(),
    )


def transformed() -> bool:
    """Whether something has to see each operator: a dispatch mode, vmap, forward AD or a trace."""
    return bool(
        _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or _C._is_tracing()
    )


class _ResetListener(weakref.WeakSet):
    """Dynamo calls `reset` on each backend it has seen, and then forgets it. It offers no other hook."""

    def reset(self) -> None:
        for client in list(self):
            client.clear()


def clear_on_reset(client: Any) -> None:
    """Has the next `torch.compiler.reset()` call `client.clear()`."""
    eval_frame.cached_backends.setdefault(id(_ResetListener), _ResetListener()).add(client)
