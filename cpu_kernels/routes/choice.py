"""Who multiplies matrices on this host, by a model of their costs: nothing is timed, so no bits vary."""

from __future__ import annotations

import torch

from compilebackend.cpu_kernels.llvm.host import this_host
from compilebackend.cpu_kernels.products.problem import PACKING_COST, RegisterTile, ceil_div
from compilebackend.passes.ir.products import ProductShape

WIDENED = (torch.float32, torch.bfloat16, torch.float16)  # the routine multiplies these as float32
# With these instructions oneDNN multiplies the dtype as it is, where ours would widen it.
_NATIVE = {
    torch.float32: set(),
    torch.bfloat16: {"avx512bf16", "amx-bf16"},
    torch.float16: {"avx512fp16", "amx-fp16"},
    torch.int8: {"avx512vnni", "amx-int8"},
}

# Costs are in multiply-adds of one element. MKL runs its tuned code only on Intel's processors.
MKL_LEAD = 0.05  # of the multiplications
MKL_PACKING = 16  # for each element of an operand, beyond ours, which is overlapped with its prefetching
MKL_RESULT = 32  # for each of the result: the pass over it that an epilogue saves
MIN_SWAPPED_ELEMENTS = 1 << 16  # a smaller weight is packed from the cache, at little cost
SWAPPED_RESULT = 48  # for each element of a result that has to be transposed
SWAP_MARGIN = 1.05  # what the epilogue is worth that such a result may lose


def has_routine(dtype: torch.dtype) -> bool:
    """Whether ours is at least a match for the library, on some products of the dtype."""
    features = this_host().features
    return dtype in _NATIVE and {"avx2", "fma", "f16c"} <= features and features.isdisjoint(_NATIVE[dtype])


def library_is_faster(shape: ProductShape, dtype: torch.dtype) -> bool:
    if dtype != torch.float32 or not torch.backends.mkl.is_available():
        return False
    rows, columns, depth = shape.rows, shape.columns, shape.depth
    loss = MKL_PACKING * (rows + columns) * depth + MKL_RESULT * rows * columns
    return not this_host().cpu.startswith(("znver", "bdver")) and MKL_LEAD * rows * columns * depth > loss


def swapping_pays(shape: ProductShape, tile: RegisterTile) -> bool:
    """Whether a weight is better read in place as the first operand, with a few rows packed as the second."""
    padded = ceil_div(shape.rows, tile.lanes) * tile.lanes
    swapped = padded + SWAPPED_RESULT * shape.rows / shape.depth
    usual = shape.rows + PACKING_COST * tile.lanes
    return shape.columns * shape.depth >= MIN_SWAPPED_ELEMENTS and SWAP_MARGIN * swapped < usual
