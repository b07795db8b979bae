"""Random operators: ATen draws as little as keeps eager's stream, and Philox bits are plain arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.index import flatten
from compilebackend.passes.ir.steps import Strided
from compilebackend.passes.lowering.builder import Builder
from compilebackend.passes.lowering.ops import formulas
from compilebackend.passes.lowering.registry import lowers, require
from compilebackend.passes.rewrites.aten.fused_random import philox
from compilebackend.torch_private.operators import as_called, by_name

EAGER_STREAM = "it draws from eager's random stream"


def draw_mask(shape: Sequence[int], strides: Sequence[int], p: float) -> torch.Tensor:
    """Programs call this. Which element gets which number depends on the strides, and not on the dtype."""
    return torch.empty_strided(shape, strides, dtype=torch.bool, device="cpu").bernoulli_(p)


@lowers("native_dropout.default")
def dropout(cx: Builder, x: Array, p: float, train: bool | None) -> list[Array]:
    """On the CPU, eager fills a mask that is laid out like the result. On a GPU it has its own kernel."""
    require(x.dtype.is_floating_point and 0 <= p <= 1, "arguments that eager may reject")
    if train is False or p == 1:  # `dropout` draws nothing for either
        keeps = train is False
        return [cx.result(lambda at: x.at(at) * keeps), cx.result(lambda _: keeps, 1)]
    require(cx.device.type == "cpu", EAGER_STREAM)
    layout = cx.out._replace(dtype=torch.bool)
    mask = cx.call(
        draw_mask, [layout.shape, layout.strides, 1 - p], layout, reason=EAGER_STREAM, ordered=True
    )
    return [cx.result(lambda at: x.at(at) * mask.at(at).to(x.dtype) * (1 / (1 - p))), mask]


@lowers("""rand_like.default randn_like.default randint_like.default randint_like.low_dtype bernoulli.p
    uniform.default normal_functional exponential.default geometric.default cauchy.default
    log_normal.default""")
def like(cx: Builder, x: Array, *rest: Any) -> Array:
    """These read only the layout of `x`, so its values need not be computed or stored."""
    layout = cx.meta(cx.fake_args[0])
    args, kwargs = as_called(cx.op, by_name(cx.op, (Strided(cx.empty(layout), layout.strides), *rest), {}))
    return cx.call(cx.op, args, cx.out, kwargs=kwargs, reason=EAGER_STREAM, ordered=True)


@lowers("cb::philox")
def philox_bits(cx: Builder, seeds: Array, which: int, shape: Any, order: Sequence[int]) -> Array:
    seed, strides = seeds.at([which]), sizes.dense_strides(cx.out.shape, order)
    return cx.result(lambda at: philox(seed, seed + values.index_value(flatten(at, strides))))


@lowers("cb::probability")
def probability(cx: Builder, p: Array) -> Array:
    return cx.result(lambda at: formulas.probability(p.at(at)))
