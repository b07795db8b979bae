"""ATen's quantised products, spelt as expressions that a product computes slab by slab."""

from __future__ import annotations

import functools
from typing import Any

import torch

from compilebackend.cpu_kernels.routes.choice import WIDENED, has_routine
from compilebackend.cpu_kernels.routes.matmul import by_slabs, has_few_rows, swapped
from compilebackend.cpu_kernels.routes.operands import Operand
from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import Array, identity
from compilebackend.passes.ir.index import Index
from compilebackend.passes.ir.values import Expr
from compilebackend.passes.lowering.builder import Builder
from compilebackend.passes.lowering.ops.linear import is_small
from compilebackend.passes.lowering.registry import overloads, require
from compilebackend.torch_private.fakes import real_tensors

GROUPS = (32, 64, 128, 256)  # of int4 weights that share a scale: ATen takes no other
BLOCKS = (32, 64)  # outputs whose int4 weights ATen interleaves, with AVX2 and with AVX-512

_REFUSED = "operands that eager refuses"


def int_mm(cx: Builder, a: Array, b: Array) -> Array:
    require(a.rank == b.rank == 2 and a.dtype == b.dtype == torch.int8, "operands other than int8 matrices")
    require(has_routine(torch.int8), "oneDNN multiplies bytes as they are")
    shape, depth = (a.shape[0], b.shape[1]), a.shape[1]
    if has_few_rows(a) or is_small(cx, a, b):
        term = lambda at: a.at(at[::2]).to(torch.int32) * b.at(at[:0:-1]).to(torch.int32)
        return cx.sum([*shape, depth], [2], term).reshape(shape)
    require(sizes.exact_div(depth, 2) is not None and sizes.known_le(1, depth), "an odd depth")
    weight = swapped(b)
    widened = Operand(weight.at(identity(weight.shape)).to(torch.int16), weight.shape, (cx.origin,))
    return swapped(by_slabs(cx, widened, swapped(cx.compute(a.shape, torch.int16, a.at))))


def _require_linear(cx: Builder, x: Array, weight: Array, dtype: torch.dtype, scales: Array) -> None:
    require(x.rank == weight.rank == 2 and x.dtype in WIDENED, _REFUSED)
    require(weight.dtype == dtype and scales.dtype == x.dtype, _REFUSED)
    tensors = [each for each in cx.fake_args if isinstance(each, torch.Tensor)]
    layouts = (cx.meta(each)[:2] for each in tensors)
    require(all(sizes.same_strides(n, steps, sizes.dense_strides(n)) for n, steps in layouts), "odd strides")


def int8_weights(cx: Builder, x: Array, weight: Array, scales: Array) -> Array:
    _require_linear(cx, x, weight, torch.int8, scales)
    require(x.shape[1] == weight.shape[1] and scales.shape == weight.shape[:1], _REFUSED)
    sums = cx.matmul(x, swapped(cx.compute(weight.shape, x.dtype, weight.at)), torch.float32)
    return cx.result(lambda at: sums.at(at) * scales.at(at))


def _nibble(output: Any, channel: Any, depth: Any, block: int) -> tuple[Any, Any]:
    """The byte that holds a weight, and which half of it."""
    half = block // 2
    return (output // block * depth + channel) * half + output % half, output % block // half


@functools.cache
def _int4_block() -> int | None:
    """The layout is private to ATen, and varies with the processor, so it is checked against a sample."""
    outputs, depth = 2 * max(BLOCKS), 16
    with real_tensors():
        generator = torch.Generator("cpu").manual_seed(0)
        codes = torch.randint(16, (outputs, depth), generator=generator, dtype=torch.int32, device="cpu")
        packed, at = (
            overloads("_convert_weight_to_int4pack_for_cpu.default")[0](codes, 1).flatten(),
            torch.arange(outputs, device="cpu"),
        )
        places = (_nibble(at[:, None], at[:depth], depth, block) for block in BLOCKS)
        fits = [torch.equal((packed[byte] >> 4 * half & 15).int(), codes) for byte, half in places]
    return BLOCKS[fits.index(True)] if any(fits) else None


def int4_weights(cx: Builder, x: Array, packed: Array, group: int, scales: Array) -> Array:
    _require_linear(cx, x, packed, torch.uint8, scales)
    outputs, depth, block = packed.shape[0], x.shape[1], _int4_block()
    require(group in GROUPS and depth == 2 * packed.shape[1], _REFUSED)
    require(scales.shape == (sizes.exact_div(depth, group), outputs, 2), _REFUSED)
    require(block and sizes.exact_div(outputs, block) is not None, "a layout of ATen's own")
    assert block
    memory = packed.reshape([packed.numel])

    def weight(at: list[Index]) -> Expr:
        position, half = _nibble(at[0], at[1], depth, block)
        byte = memory.at([position]).to(torch.int32)
        code = (byte >> values.as_value(half * 4, torch.int32)) & 15
        scale, zero = (scales.at([at[1] // group, at[0], which]) for which in (0, 1))
        return (code - 8).to(torch.float32) * scale + zero

    return cx.matmul(x, swapped(cx.compute([outputs, depth], x.dtype, weight)), x.dtype)
