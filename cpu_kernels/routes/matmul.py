"""Matmul on the CPU: by our own routine or by oneDNN, where the host's BLAS is not the fastest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from compilebackend.cpu_kernels.llvm.host import this_host
from compilebackend.cpu_kernels.products.problem import BATCH_DIMS, MIN_COLUMNS, Batch, Problem, Tile
from compilebackend.cpu_kernels.products.product import Product, ResultType
from compilebackend.cpu_kernels.routes.choice import Multiplier, multiplier
from compilebackend.passes.freezing.arrange import panels_of
from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.steps import Strided
from compilebackend.passes.lowering.builder import Builder, Meta
from compilebackend.passes.lowering.layouts import readable
from compilebackend.passes.lowering.ops.linear import (
    as_reduction,
    dense_result,
    is_by_depth,
    is_small,
    matrix,
    with_addend,
)
from compilebackend.passes.lowering.registry import require

MIN_ROWS = 4  # with fewer, packing `b` costs more than multiplying by it
MIN_ONEDNN_ROWS = 16  # its start-up outweighs its speed on fewer


def tile() -> Tile:
    return Tile.of(this_host())


def run(
    cx: Builder,
    name: str,
    problem: Problem,
    a: Strided,
    b: Strided,
    shape: Sequence[Size],
    strides: Sequence[Size],
) -> Array:
    """The sums, in float32."""
    result = ResultType(tuple(shape), tuple(strides), torch.float32)
    product = Product(name, a.array.dtype, tile(), problem, (result,))
    return cx.call(product, product.arguments([a, b]), Meta(*result, cx.device))


def multiply(cx: Builder, a: Array, b: Array, strides: Sequence[Size] | None = None) -> Array:
    """Of matrices with the same batch dimensions. The result's `strides` have to end with 1."""
    left, right = matrix(cx, a), matrix(cx, b)
    shape = (*a.shape[:-1], b.shape[-1])
    strides = strides or sizes.dense_strides(shape)
    steps = left.final_strides, right.final_strides, strides
    batches = [Batch(*each) for each in zip(shape[:-2], *steps)]
    padded = (*[Batch()] * (BATCH_DIMS - len(batches)), *batches)
    (a_row, a_channel), (b_channel, b_column) = steps[0][-2:], steps[1][-2:]
    extents = shape[-2], shape[-1], a.shape[-1]
    problem = Problem(*extents, a_row, a_channel, b_channel, b_column, strides[-2], padded)
    return run(cx, "cb_matmul", problem, left, right, shape, strides)


def dense(cx: Builder, x: Array) -> Strided:
    return readable(cx, x, sizes.dense_strides(x.shape))


def _panels(cx: Builder, b: Array) -> Array | None:
    return panels_of(cx, b.permute([1, 0])) if b.rank == 2 else None


def _times_panels(cx: Builder, a: Array, panels: Array, columns: Size) -> Array:
    left, shape = matrix(cx, a), (a.shape[0], columns)
    a_row, a_channel = left.final_strides
    problem = Problem(*shape, a.shape[1], a_row, a_channel, 0, 0, columns).on_panels(tile())
    return run(cx, "cb_matmul", problem, left, dense(cx, panels), shape, (columns, 1))


def _is_streamed(a: Array, b: Array) -> bool:
    """A few rows only wait for the weights, which a kernel reads as fast as BLAS, and it fuses besides."""
    few = isinstance(rows := a.shape[-2], int) and rows < MIN_ROWS
    return few and a.dtype == b.dtype and a.dtype.is_floating_point and is_by_depth(b)


def _route(cx: Builder, a: Array, b: Array) -> Multiplier:
    require(
        a.dtype == b.dtype and sizes.known_le(1, a.shape[-1]) and not is_small(cx, a, b), "small or mixed"
    )
    require(
        sizes.hint(a.shape[-2]) >= MIN_ROWS and sizes.hint(b.shape[-1]) >= MIN_COLUMNS,
        "too narrow for a tile",
    )
    return multiplier(a.dtype)


def _onednn_linear(cx: Builder, a: Array, b: Array, bias: Array | None) -> Array:
    require(
        a.rank == 2 and sizes.hint(a.shape[0]) >= MIN_ONEDNN_ROWS and sizes.known_le(1, a.numel), "few rows"
    )
    weight = b.permute([1, 0])
    layout = weight.layout()
    require(layout and sizes.is_dense(weight.shape, layout[0]), "a weight that oneDNN would copy")
    args: tuple[Any, ...] = (dense(cx, a), matrix(cx, weight), bias and dense(cx, bias), "none", [], "")
    return cx.call(torch.ops.mkldnn._linear_pointwise.default, args, dense_result(cx.out.shape, cx.out))


def matmul(cx: Builder, a: Array, b: Array) -> Array:
    if a.dtype == b.dtype and (panels := _panels(cx, b)):
        return _times_panels(cx, a, panels, b.shape[1])
    if _is_streamed(a, b):
        return as_reduction(cx, a, b)
    route = _route(cx, a, b)
    require(route is not Multiplier.BLAS, "BLAS is faster")
    return multiply(cx, a, b) if route is Multiplier.OWN else _onednn_linear(cx, a, b, None)


def addmm(cx: Builder, addend: Array, a: Array, b: Array, beta: Any, alpha: Any) -> Array:
    require(addend.dtype == a.dtype, "an addend of another dtype")
    is_bias = addend.shape == b.shape[1:] == b.shape[-1:] and (beta, alpha) == (1, 1)
    if is_bias and not (_panels(cx, b) or _is_streamed(a, b)) and _route(cx, a, b) is Multiplier.ONEDNN:
        return _onednn_linear(cx, a, b, addend)
    return with_addend(cx, matmul(cx, a, b), addend, beta, alpha)
