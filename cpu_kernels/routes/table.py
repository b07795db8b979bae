"""The CPU's own routes for matmul, convolution and attention. What one declines goes to ATen's."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from compilebackend.cpu_kernels.routes import attention as library_attention
from compilebackend.cpu_kernels.routes import convolution as library_convolution
from compilebackend.cpu_kernels.routes import matmul as library_matmul
from compilebackend.passes.lowering.registry import Lowering, overloads
from compilebackend.torch_private.operators import OpOverload

_ROUTES: dict[str, Lowering] = {
    "mm": library_matmul.matmul,
    "bmm": library_matmul.matmul,
    "addmm": library_matmul.addmm,
    "baddbmm": library_matmul.addmm,
    "convolution": library_convolution.convolution,
    "convolution_backward": library_convolution.convolution_backward,
    "_scaled_dot_product_flash_attention_for_cpu": library_attention.attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": library_attention.attention_backward,
}


@functools.cache
def routes() -> Mapping[OpOverload, Lowering]:
    return {op: route for name, route in _ROUTES.items() for op in overloads(f"{name}.default")}
