"""Matmul on the CPU: by our own routine, where the host's BLAS is not faster."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence

import torch

from compilebackend.cpu_kernels.llvm.host import this_host
from compilebackend.cpu_kernels.products import prologue
from compilebackend.cpu_kernels.products.problem import (
    BATCH_DIMS,
    MIN_COLUMNS,
    Batch,
    Form,
    Problem,
    RegisterTile,
    Source,
)
from compilebackend.cpu_kernels.products.product import Attached, Product, ResultType, whole_storage
from compilebackend.cpu_kernels.routes.choice import WIDENED, has_routine, library_is_faster, swapping_pays
from compilebackend.cpu_kernels.routes.operands import Operand, worth_fusing
from compilebackend.passes.freezing.arrange import panels_of
from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.index import Index, axes
from compilebackend.passes.ir.products import Matmul, ProductShape
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.steps import Strided
from compilebackend.passes.ir.values import Expr
from compilebackend.passes.lowering.builder import Builder, Meta
from compilebackend.passes.lowering.layouts import matrix, readable
from compilebackend.passes.lowering.ops.linear import as_reduction, is_by_depth

SHORT_DEPTH = 32  # a kernel spends more on joining the lanes of such a sum than on its terms
MIN_ROWS = 4  # with fewer, packing `b` costs more than multiplying by it


def tile() -> RegisterTile:
    return RegisterTile.of(this_host())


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


def _problem(shape: Sequence[Size], depth: Size, *steps: Sequence[Size]) -> Problem:
    """From the strides of `a`, `b` and the result, which have the same batch dimensions."""
    batches = [Batch(*each) for each in zip(shape[:-2], *steps)]
    padded = (*[Batch()] * (BATCH_DIMS - len(batches)), *batches)
    (a_row, a_channel), (b_channel, b_column), (c_row, _) = (each[-2:] for each in steps)
    return Problem(shape[-2], shape[-1], depth, a_row, a_channel, b_channel, b_column, c_row, padded)


def _by_routine(cx: Builder, a: Array, b: Array, strides: Sequence[Size] | None = None) -> Array:
    """The result's `strides` have to end with 1. Without them, `a` is a weight that comes from afar."""
    left, right, shape = matrix(cx, a), matrix(cx, b), (*a.shape[:-1], b.shape[-1])
    steps = strides or sizes.dense_strides(shape)
    problem = _problem(shape, a.shape[-1], left.final_strides, right.final_strides, steps)
    if strides is None:
        size = a.dtype.itemsize
        problem = problem._replace(source=Source(1, 1, 0, problem.a_row * size, problem.a_channel * size))
    return run(cx, "cb_matmul", problem, left, right, shape, steps)


def by_slabs(cx: Builder, a: Operand, b: Array) -> Array:
    """`a` never reaches memory. A `b` of int16 is multiplied as integers, two steps of its depth at once."""
    shape, pairs = (*a.shape[:-1], b.shape[-1]), b.dtype == torch.int16
    for read in a.reads:
        cx.fix(read.buffer)
    slabs = prologue.over_slabs(a.value, a.shape, b.dtype if pairs else torch.float32, a.origins)
    if order := slabs.order:
        b = b.view(b.shape, lambda at: [*at[:-2], order(at[-2]), at[-1]])
    if pairs:
        right, dtype, depth = dense(cx, swapped(b)), torch.int32, sizes.floor_div(a.shape[-1], 2)
        of_b: Sequence[Size] = (1, depth)
    else:
        right, dtype, depth = matrix(cx, b), b.dtype, a.shape[-1]
        of_b = right.final_strides
    result = ResultType(shape, sizes.dense_strides(shape), values.compute_dtype(dtype))
    of_a = [sizes.floor_div(step, dtype.itemsize) for step in slabs.batch_steps]
    problem = _problem(shape, depth, [*of_a, 0, 0], of_b, result.strides)
    problem = problem._replace(form=Form.COMPUTED_A, source=slabs.source)

    kernel = slabs.kernel
    others = [buffer for buffer in kernel.reads if buffer is not slabs.largest]
    tensors = [whole_storage(slabs.largest), right, *map(whole_storage, others)]
    positions = {each.storage: at for at, each in enumerate(others, 2)} | {slabs.largest.storage: 0}
    slots = (*(positions.get(storage, prologue.SLAB) for storage, _ in kernel.pointers), *kernel.symbols)
    name = f"{kernel.name}_matmul"
    product = Product(name, dtype, tile(), problem, (result,), len(tensors), Attached(kernel, slots))
    return cx.call(product, product.arguments(tensors), Meta(*result, cx.device), absorbed=a.origins)


def swapped(x: Array) -> Array:
    return x.permute([*range(x.rank - 2), x.rank - 1, x.rank - 2])


def dense(cx: Builder, x: Array) -> Strided:
    return readable(cx, x, sizes.dense_strides(x.shape))


def _panels(cx: Builder, b: Array) -> Array | None:
    return panels_of(cx, b.permute([1, 0])) if b.rank == 2 else None


def _times_panels(cx: Builder, a: Array, panels: Array, columns: Size) -> Array:
    left, shape = matrix(cx, a), (a.shape[0], columns)
    a_row, a_channel = left.final_strides
    problem = Problem(*shape, a.shape[1], a_row, a_channel, 0, 0, columns).on_panels(tile())
    return run(cx, "cb_matmul", problem, left, dense(cx, panels), shape, (columns, 1))


def has_few_rows(a: Array) -> bool:
    """They only wait for the weights, which a kernel reads as fast as BLAS, and it fuses besides."""
    return isinstance(rows := a.shape[-2], int) and rows < MIN_ROWS


def _as_reduction(cx: Builder, a: Array, weight: Operand) -> Array:
    """Each step takes all the codes of one byte."""
    shape, depth = [*a.shape[:-1], weight.shape[-2]], axes(weight.shape)[-1]
    codes = prologue.codes_per_byte(weight.value, depth)
    steps = sizes.floor_div(depth.extent, codes)
    parts = swapped(a.reshape([*a.shape[:-1], steps, codes]))
    parts = dense(cx, parts).array if codes > 1 else parts

    def term(at: list[Index]) -> Expr:
        *batch, row, column, step = at
        each = (
            parts.at([*batch, row, n, step]) * weight.at([*batch, column, step * codes + n])
            for n in range(codes)
        )
        return functools.reduce(operator.add, each)

    sums = cx.sum([*shape, steps], [len(shape)], term)
    cx.graph.steps.pop()  # it is added again, as the work of the weight's operators too
    stage = dataclasses.replace(cx.producers[sums.buffer], origins=(*weight.origins, cx.origin))
    return cx.add(stage).reshape(shape)


def _with_computed_operand(cx: Builder, a: Array, b: Array) -> Array | None:
    """The computed one becomes the routine's first, as (a b)' = b' a'."""
    if weight := worth_fusing(cx, swapped(b), a.shape[-2]):
        return _as_reduction(cx, a, weight) if has_few_rows(a) else swapped(by_slabs(cx, weight, swapped(a)))
    if first := worth_fusing(cx, a, b.shape[-1]):
        few = has_few_rows(other := swapped(b))
        return swapped(_as_reduction(cx, other, first)) if few else by_slabs(cx, first, b)
    return None


def _reduces_faster(a: Array, b: Array, shape: ProductShape) -> bool:
    """A product with few rows or columns only waits for its larger operand. BLAS has no integers."""
    few_columns = isinstance(b.shape[-1], int) and shape.columns < MIN_COLUMNS
    large, other = (b, shape.rows) if has_few_rows(a) else (swapped(a), shape.columns)
    # Across the rows of a matrix that comes from memory, a kernel's strips lose to BLAS's whole rows.
    far = shape.rows * shape.columns * shape.depth * a.dtype.itemsize > this_host().cache_bytes
    if other == 1 and far and a.dtype.itemsize >= 4 and (not is_by_depth(large) or shape.depth < SHORT_DEPTH):
        return False
    return has_few_rows(a) or few_columns or not a.dtype.is_floating_point


def needs_library(dtype: torch.dtype) -> bool:
    return dtype not in WIDENED or not has_routine(dtype)


def multiply(cx: Builder, matmul: Matmul) -> Array | None:
    """None if the library is faster."""
    (a, b), shape = matmul.operands, matmul.shape
    if panels := _panels(cx, b):
        return _times_panels(cx, a, panels, b.shape[1])
    if a.dtype in WIDENED and sizes.known_le(1, a.shape[-1]) and (sums := _with_computed_operand(cx, a, b)):
        return sums
    if a.dtype == b.dtype and _reduces_faster(a, b, shape):
        return as_reduction(cx, a, b)
    if shape.rows < MIN_ROWS or shape.columns < MIN_COLUMNS or not sizes.known_le(1, a.shape[-1]):
        return None
    if needs_library(a.dtype) or library_is_faster(shape, a.dtype):
        return None
    return _either_way_round(cx, matmul)


def multiply_invariantly(cx: Builder, matmul: Matmul) -> Array | None:
    """The routine adds the terms of each result in an order that the depth alone decides."""
    a, b = matmul.operands
    if panels := _panels(cx, b):
        return _times_panels(cx, a, panels, b.shape[1])
    if a.dtype in WIDENED and has_routine(torch.float32) and sizes.known_le(1, a.shape[-1]):
        return _either_way_round(cx, matmul)
    return as_reduction(cx, a, b) if a.dtype.is_floating_point else None


def _either_way_round(cx: Builder, matmul: Matmul) -> Array:
    (a, b), shape = matmul.operands, matmul.shape
    if a.rank == 2 and isinstance(a.shape[0], int) and is_by_depth(b) and swapping_pays(shape, tile()):
        return swapped(_by_routine(cx, swapped(b), swapped(a)))
    return _by_routine(cx, a, b, matmul.stage.buffer.strides)
