"""The CPU's own routes for convolution, attention and quantised products. ATen gets what they decline."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from compilebackend.cpu_kernels.routes import attention, convolution, handover, quantised
from compilebackend.passes.lowering.registry import Lowering, overloads
from compilebackend.torch_private.operators import OpOverload

_ROUTES: dict[str, Lowering] = {
    "convolution": convolution.convolution,
    "convolution_backward": convolution.convolution_backward,
    "_scaled_dot_product_flash_attention_for_cpu": attention.attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": attention.attention_backward,
    "_int_mm": quantised.int_mm,
    "_weight_int8pack_mm": quantised.int8_weights,
    "_weight_int4pack_mm_for_cpu": quantised.int4_weights,
}


@functools.cache
def routes() -> Mapping[OpOverload, Lowering]:
    own = {op: route for name, route in _ROUTES.items() for op in overloads(f"{name}.default")}
    return own | {
        op: handover.handing_over(test) for name, test in handover.SLOWER.items() for op in overloads(name)
    }
