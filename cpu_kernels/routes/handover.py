"""Cases in which ATen's kernel beats ours by more than any fusion would gain: see `benchmarks.operators`.

Each test takes the operator's arguments. Small tensors stay with our kernels, where a call costs most.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.lowering.builder import Builder
from compilebackend.passes.lowering.registry import LibraryWork, Lowering, Unsupported

MIN_ELEMENTS = 1 << 16  # of the first operand or the result
LONG_ROW = 16


def _uneven(large: Sequence[Size], small: Sequence[Size]) -> list[bool]:
    return [sizes.exact_div(a, b) is None for a, b in zip(large, small)]


def _scatters_columns(cx: Builder, x: Array, dim: int, index: Array, *_: Any) -> bool:
    """Each element goes to a row of its own, so our threads would walk down the columns."""
    layout = index.layout() if index.rank > 1 else None
    return layout is not None and dim % x.rank != x.rank - 1 and 0 not in layout[0] and _is_large(index.shape)


def _pools_unevenly(cx: Builder, x: Array, _: Any) -> bool:
    return any(_uneven(x.shape, cx.out.shape))


def _spreads_a_row_unevenly(cx: Builder, grad: Array, x: Array) -> bool:
    return x.shape[-2] == 1 and _uneven(x.shape, grad.shape)[-1]


def _is_double(cx: Builder, *_: Any) -> bool:
    return cx.out.dtype == torch.float64


def _has_cheap_long_rows(cx: Builder, x: Array, order: Any) -> bool:
    return order in (1, 2, math.inf) and sizes.hint(x.shape[1]) >= LONG_ROW


def _is_large(shape: Sequence[Size]) -> bool:
    return sizes.hint(sizes.product(shape)) >= MIN_ELEMENTS


SLOWER: dict[str, Callable[..., Any]] = {
    "_adaptive_avg_pool2d.default": _pools_unevenly,
    "_adaptive_avg_pool2d_backward.default": _spreads_a_row_unevenly,
    "_adaptive_avg_pool3d.default": _pools_unevenly,
    "cumprod.default": lambda cx, x, dim, *_: dim % x.rank == x.rank - 1,  # no vector may scan a product
    "erfinv.default": _is_double,
    "grid_sampler_3d.default": lambda *_: True,
    "grid_sampler_3d_backward.default": lambda *_: True,
    "lgamma.default": _is_double,
    "max_unpool2d.default": lambda cx, *_: cx.out.strides[-1] != 1,
    "nonzero_static.default": lambda *_: True,
    "_pdist_forward.default": _has_cheap_long_rows,
    "pow.Tensor_Scalar": lambda cx, x, power: _is_double(cx) and isinstance(power, float) and power % 0.5,
    "pow.Tensor_Tensor": _is_double,
    "repeat_interleave.Tensor": lambda *_: True,  # it fills each run, where we scan twice
    "scatter.src": _scatters_columns,
    "scatter_add.default": _scatters_columns,
    "scatter_reduce.two": _scatters_columns,
}


def handing_over(is_slower: Callable[..., Any]) -> Lowering:
    def route(cx: Builder, x: Array, *args: Any) -> Any:
        if (_is_large(x.shape) or _is_large(cx.out.shape)) and is_slower(cx, x, *args):
            raise LibraryWork("ATen's kernel is faster")
        raise Unsupported("the usual lowering suits it")

    return route
