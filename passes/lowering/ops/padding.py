"""Pads a GPU matmul's odd sizes, such as a vocabulary of 50,257, so that the library's fast kernels apply."""

from __future__ import annotations

from typing import NamedTuple

import torch

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.lowering.builder import Builder

ALIGNMENT = 16  # bytes: tensor cores are fed this much at a time, from the start of every row
# A misaligned matmul takes at least twice as long. A data-centre GPU does about this many half-precision
# products in the time it takes to copy a byte, and this many in that of two more launches.
PRODUCTS_PER_BYTE = 200
LAUNCH_PRODUCTS = 1 << 31


class Padding(NamedTuple):
    rows: int = 0
    depth: int = 0
    columns: int = 0


def padding_for(extent: Size, dtype: torch.dtype) -> int:
    tensor_cores = dtype in (torch.float16, torch.bfloat16) or (
        dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    )
    return -extent % (ALIGNMENT // dtype.itemsize) if tensor_cores and isinstance(extent, int) else 0


def pays(products: int, copied_bytes: int) -> bool:
    return products > PRODUCTS_PER_BYTE * copied_bytes + LAUNCH_PRODUCTS


def _is_transposed(cx: Builder, x: Array) -> bool:
    flexible = x.buffer in cx.graph.flexible
    layout = x.layout(cx.eager_strides.get(x.buffer) if flexible else None)
    return layout is not None and layout[0][0] == 1 != layout[0][1]


def plan_padding(cx: Builder, a: Array, b: Array) -> Padding:
    """Only an extent along which some matrix is contiguous has to be aligned."""
    if cx.device.type != "cuda" or a.rank != 2 or cx.target.invariant:
        return Padding()
    (rows, depth), columns = a.shape, b.shape[1]
    a_by_columns, b_by_columns = _is_transposed(cx, a), _is_transposed(cx, b)
    wanted = Padding(
        padding_for(rows, a.dtype) if a_by_columns else 0,
        padding_for(depth, a.dtype) if b_by_columns or not a_by_columns else 0,
        padding_for(columns, a.dtype),
    )
    # An operand that a kernel has yet to write is written padded. The result may have to be copied.
    copied = [
        rows * depth * (a.buffer not in cx.graph.flexible and bool(wanted.rows or wanted.depth)),
        depth * columns * (b.buffer not in cx.graph.flexible and bool(wanted.depth or wanted.columns)),
        rows * columns * bool(wanted.rows or wanted.columns),
    ]
    worth = pays(sizes.hint(rows * depth * columns), sum(map(sizes.hint, copied)) * a.dtype.itemsize)
    return wanted if worth else Padding()


def padded(cx: Builder, x: Array, down: int, across: int) -> Array:
    """With zeros after its rows and columns. A matrix and its transpose share one copy."""
    if not (down or across):
        return x
    if _is_transposed(cx, x):
        return padded(cx, x.permute([1, 0]), across, down).permute([1, 0])
    if (key := ("padded", x, down, across)) not in cx.memo:
        inside = lambda at: values.in_range(at[0], x.shape[0]) & values.in_range(at[1], x.shape[1])
        cx.memo[key] = cx.compute(
            [x.shape[0] + down, x.shape[1] + across], x.dtype, lambda at: x.at(at, inside(at))
        )
    return cx.memo[key]
