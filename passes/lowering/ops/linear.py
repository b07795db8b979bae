"""Matmul and convolution: small products become reductions, and the rest go to the library."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.index import Index
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.steps import Strided
from compilebackend.passes.ir.values import NARROW_FLOATS, Expr
from compilebackend.passes.lowering.builder import Builder, Meta
from compilebackend.passes.lowering.layouts import readable
from compilebackend.passes.lowering.ops import stencils
from compilebackend.passes.lowering.ops.padding import padded, plan_padding
from compilebackend.passes.lowering.registry import LibraryWork, lowers, require

aten = torch.ops.aten

# oneDNN reorders a weight whatever its layout. Beyond this many times the image, a further copy of the weight
# costs more than converting the image and the result.
MAX_WEIGHT_SHARE = 4
MIN_CHANNELS_PER_GROUP = 8  # narrower grouped convolutions, depthwise ones apart, are slower channels-last
ONEDNN_BLOCK = 16  # channels, with AVX-512


def is_small(cx: Builder, a: Array, b: Array) -> bool:
    extents = (sizes.product(a.shape[:-2]), a.shape[-2], b.shape[-1], a.shape[-1])
    if a.shape[-1] in (0, 1) or 0 in extents:
        return True
    batch, rows, columns, depth = map(sizes.hint, extents)
    # A symbolic size may turn out far larger than its hint, and a reduction is no match for the library then.
    static = all(isinstance(extent, int) for extent in extents)
    return static and cx.target.inlines_matmul(batch, rows, columns, depth, a.dtype.itemsize)


def is_by_depth(b: Array) -> bool:
    """As a linear layer's weight is: each result is then a sum along one run of memory."""
    return (layout := b.layout()) is not None and layout[0][-2] == 1


def with_addend(cx: Builder, product: Array, addend: Array | None, beta: Any, alpha: Any) -> Array:
    dtype = cx.out.dtype
    # With an `alpha` of 0, some of the library's kernels read neither matrix, and so never meet a NaN.
    known = all(isinstance(factor, (int, float)) for factor in (alpha, beta))
    require(known and 0 < abs(alpha) < math.inf, "a factor that may be zero or infinite")
    fused = product.dtype != torch.float16
    require(alpha == 1 or fused, "a float16 product, which may overflow until it is scaled")

    def element(at: list[Index]) -> Expr:
        value = cx.value(product, dtype, at) * cx.value(alpha, dtype)
        return (
            value
            if addend is None or beta == 0
            else value + cx.value(addend, dtype, at) * cx.value(beta, dtype)
        )

    return product if addend is None and alpha == 1 else cx.compute(product.shape, dtype, element)


def as_reduction(cx: Builder, a: Array, b: Array) -> Array:
    shape = [*a.shape[:-1], b.shape[-1]]
    term = lambda at: a.at([*at[:-2], at[-1]]) * b.at([*at[:-3], at[-1], at[-2]])
    return cx.sum([*shape, a.shape[-1]], [len(shape)], term).reshape(shape)


def _product(cx: Builder, a: Array, b: Array, bias: Array | None = None) -> Array:
    rows, columns = a.shape[-2], b.shape[-1]
    if any(extra := plan_padding(cx, a, b)):
        a, b = padded(cx, a, extra.rows, extra.depth), padded(cx, b, extra.depth, extra.columns)
        result = cx.matmul(a, b, a.dtype).narrow(0, 0, rows).narrow(1, 0, columns)
    elif is_small(cx, a, b):
        result = as_reduction(cx, a, b)
    else:
        return cx.matmul(a, b, a.dtype, bias=bias)
    return with_addend(cx, result, bias, 1, 1) if bias else result


@lowers("mm.default bmm.default")
def matmul(cx: Builder, a: Array, b: Array) -> Array:
    require(a.dtype == b.dtype != torch.bool, "operands of dtypes that eager refuses")
    return _product(cx, a, b)


@lowers("bmm.dtype")
def widening_matmul(cx: Builder, a: Array, b: Array, dtype: torch.dtype) -> Array:
    narrow = a.dtype == b.dtype and a.dtype in NARROW_FLOATS
    require(narrow and dtype == torch.float32 and cx.device.type == "cuda", "not from 16 bits to 32 on a GPU")
    return as_reduction(cx, a, b) if is_small(cx, a, b) else cx.matmul(a, b, dtype)


@lowers("addmm.default baddbmm.default")
def addmm(cx: Builder, addend: Array, a: Array, b: Array, beta: Any, alpha: Any) -> Array:
    require(addend.dtype == a.dtype, "operands of dtypes that eager refuses")
    if cx.target.invariant:  # by its layout, a linear layer's input gets either this or a separate addition
        return with_addend(cx, matmul(cx, a, b), addend, beta, alpha)
    if a.rank == 2 and addend.rank == 1 and (beta, alpha) == (1, 1) and a.dtype == b.dtype != torch.bool:
        return _product(cx, a, b, addend)
    return with_addend(cx, matmul(cx, a, b), addend, beta, alpha)


@lowers("addbmm.default")
def addbmm(cx: Builder, addend: Array, a: Array, b: Array, *factors: Any) -> Array:
    require(a.dtype not in NARROW_FLOATS, "a sum that eager rounds after each matrix")
    depth = a.shape[0] * a.shape[2]
    a, b = a.permute([1, 0, 2]).reshape([a.shape[1], depth]), b.reshape([depth, b.shape[2]])
    return addmm(cx, addend, a, b, *factors)


@lowers("_trilinear.default")
def bilinear(cx: Builder, x: Array, weight: Array, y: Array, *dims: Any) -> Array:
    require([*map(list, dims[:4])] == [[1, 3], [0], [1, 2], [2, 3]], "not the forward of a bilinear layer")
    outputs, left, right = weight.shape
    fits = (x.shape, x.dtype) == ((y.shape[0], left), y.dtype) and y.shape[1] == right
    require(fits, "operands that broadcast")
    shape = [x.shape[0], outputs, left]
    halves = matmul(cx, y, weight.reshape([outputs * left, right]).permute([1, 0])).reshape(shape)
    return cx.sum(shape, [2], lambda at: halves.at(at) * x.at([at[0], at[2]]))


@lowers("dot vdot")
def dot(cx: Builder, a: Array, b: Array) -> Array:
    return cx.sum(a.shape, [0], lambda at: a.at(at) * b.at(at))


@lowers("mv")
def mv(cx: Builder, a: Array, b: Array) -> Array:
    return matmul(cx, a, b.reshape([*b.shape, 1])).reshape(a.shape[:1])


@lowers("addmv")
def addmv(cx: Builder, addend: Array, a: Array, b: Array, beta: Any, alpha: Any) -> Array:
    return with_addend(cx, mv(cx, a, b), addend, beta, alpha)


def channels_last(shape: Sequence[Size]) -> tuple[Size, ...]:
    return sizes.dense_strides(shape, [0, *range(2, len(shape)), 1])


def runs_channels_last(
    weight: Sequence[Size], dtype: torch.dtype, device: torch.device, geometry: Sequence[Any]
) -> bool:
    """The libraries' fast kernels are channels-last; any other layout is converted on every call."""
    steps, padding, _, transposed, _, groups = geometry
    per_group = sizes.hint(weight[1])
    wide = groups == 1 or per_group == 1 or per_group >= MIN_CHANNELS_PER_GROUP
    if transposed or len(weight) != 4 or (device.type == "cpu" and _crashes_onednn(weight, steps, padding)):
        return False
    return wide and dtype in (torch.float32, torch.bfloat16, torch.float16)


def _crashes_onednn(weight: Sequence[Size], steps: Sequence[Size], padding: Sequence[Size]) -> bool:
    """Channels-last, a strided convolution leaves its memory if it is 1 by 1 with few channels, or if its
    windows can hold nothing but padding. Eager's usual layout is safe from both."""
    _, channels, *taps = map(sizes.hint, weight)
    hazard = 2 * max(map(sizes.hint, padding)) > min(taps) or (max(taps) == 1 and channels < ONEDNN_BLOCK)
    return hazard and any(step != 1 for step in steps)


def _require_channels_last(cx: Builder, x: Array, weight: Array, geometry: Sequence[Any]) -> None:
    pays = x.rank == 4 and runs_channels_last(weight.shape, x.dtype, cx.device, geometry)
    pays = pays and not stencils.stays_planar(cx, x, weight)
    require(pays and sizes.known_le(1, x.numel), "channels-last would gain nothing", LibraryWork)
    if cx.device.type == "cpu" and sizes.hint(weight.numel) > MAX_WEIGHT_SHARE * sizes.hint(x.numel):
        layout = weight.layout()
        ready = layout and sizes.same_strides(weight.shape, layout[0], channels_last(weight.shape))
        require(ready, "a weight that costs too much to copy", LibraryWork)


def _image(cx: Builder, x: Array) -> Strided:
    return readable(cx, x, channels_last(x.shape))


def _image_result(meta: Meta) -> Meta:
    return meta._replace(strides=channels_last(meta.shape))


@lowers("convolution")
def convolution(cx: Builder, x: Array, weight: Array, bias: Array | None, *geometry: Any) -> Array:
    if stencils.suits(cx, x, weight, geometry) and (bias is None or bias.dtype == x.dtype):
        sums = stencils.Stencil(cx, x, weight, geometry).forward()
        return cx.result(lambda at: sums.at(at) + bias.at([at[1]])) if bias else sums
    _require_channels_last(cx, x, weight, geometry)
    # On a GPU the library adds the bias in a kernel of its own, where ours fuses with what follows.
    inside = bias and cx.device.type == "cpu" and readable(cx, bias, [1])
    args = (_image(cx, x), _image(cx, weight), inside or None, *geometry)
    result = cx.call(aten.convolution.default, args, _image_result(cx.out))
    return result if inside or bias is None else cx.result(lambda at: result.at(at) + bias.at([at[1]]))


@lowers("convolution_backward")
def convolution_backward(
    cx: Builder, grad: Array, x: Array, weight: Array, bias_shape: Any, *args: Any
) -> list[Any]:
    *geometry, wanted = args
    if stencils.suits(cx, x, weight, geometry) and grad.dtype == x.dtype:
        stencil = stencils.Stencil(cx, x, weight, geometry)
        ways: Any = (stencil.input_gradient, stencil.weight_gradient, lambda grad: bias_gradient(cx, grad))
        return [way(grad) if want else None for way, want in zip(ways, wanted)]
    _require_channels_last(cx, x, weight, geometry)
    results: list[Any] = [None, None]
    if any(wanted[:2]):
        metas = [_image_result(meta) if want else None for meta, want in zip(cx.outs[:2], wanted)]
        tensors = (_image(cx, each) for each in (grad, x, weight))
        call = (*tensors, None, *geometry, [*wanted[:2], False])
        results = cx.call(aten.convolution_backward.default, call, [*metas, None])[:2]
    return [*results, bias_gradient(cx, grad) if wanted[2] else None]


def bias_gradient(cx: Builder, grad: Array) -> Array:
    return cx.sum(grad.shape, (0, *range(2, grad.rank)), grad.at)
