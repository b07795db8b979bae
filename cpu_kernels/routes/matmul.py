"""Matmul on the CPU: by our own routine, where the host's BLAS is not faster."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from compilebackend.cpu_kernels.llvm.host import this_host
from compilebackend.cpu_kernels.products.problem import BATCH_DIMS, MIN_COLUMNS, Batch, Problem, Tile
from compilebackend.cpu_kernels.products.product import Product, ResultType
from compilebackend.cpu_kernels.routes.choice import Multiplier, multiplier
from compilebackend.passes.freezing.arrange import panels_of
from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.products import Matmul
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.steps import Strided
from compilebackend.passes.lowering.builder import Builder, Meta
from compilebackend.passes.lowering.layouts import matrix, readable
from compilebackend.passes.lowering.ops.linear import as_reduction, is_by_depth

MIN_ROWS = 4  # with fewer, packing `b` costs more than multiplying by it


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


def _by_routine(cx: Builder, a: Array, b: Array, strides: Sequence[Size]) -> Array:
    """Of matrices with the same batch dimensions. The result's `strides` have to end with 1."""
    left, right = matrix(cx, a), matrix(cx, b)
    shape = (*a.shape[:-1], b.shape[-1])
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


def multiply(cx: Builder, matmul: Matmul) -> Array | None:
    """None if the library is faster."""
    a, b = matmul.operands
    if panels := _panels(cx, b):
        return _times_panels(cx, a, panels, b.shape[1])
    if _is_streamed(a, b):
        return as_reduction(cx, a, b)
    shape = matmul.shape
    if shape.rows < MIN_ROWS or shape.columns < MIN_COLUMNS or not sizes.known_le(1, a.shape[-1]):
        return None
    return (
        _by_routine(cx, a, b, matmul.stage.buffer.strides)
        if multiplier(a.dtype) is not Multiplier.BLAS
        else None
    )
