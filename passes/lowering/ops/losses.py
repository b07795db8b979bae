"""Losses whose decompositions drop eager's checks, or scatter where a comparison does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.index import Index
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.values import Expr, apply, where
from compilebackend.passes.lowering.builder import Body, Builder
from compilebackend.passes.lowering.ops import formulas as f
from compilebackend.passes.lowering.ops.indexing import checked
from compilebackend.passes.lowering.registry import lowers, require

NONE, MEAN, SUM = range(3)  # ATen's numbers for `reduction`


def _label(
    cx: Builder, x: Array, target: Array, weight: Array | None, ignored: Size, at: Sequence[Index]
) -> tuple[Index, Expr, Expr]:
    """A sample's class, whether it counts, and its weight."""
    label = target.at(at).to(torch.int64)
    skip = label.eq(cx.value(ignored, torch.int64))
    coord, _ = checked(label, x.shape[min(x.rank - 1, 1)], skip=skip)
    return coord, ~skip, values.const(1, x.dtype) if weight is None else weight.at([coord])


@lowers("nll_loss_forward nll_loss2d_forward")
def nll_loss(
    cx: Builder, x: Array, target: Array, weight: Array | None, reduction: int, ignored: Size
) -> list[Array]:
    require(target.dtype in (torch.int64, torch.uint8), "labels of a dtype that eager refuses")
    target = target.reshape([]) if x.rank == 1 else target

    def term(at: list[Index], with_loss: bool = True) -> Expr:
        label, counts, scale = _label(cx, x, target, weight, ignored, at)
        return where(counts, -x.at([*at[:1], label, *at[1:]]) * scale if with_loss else scale, 0)

    # A buffer of their own lets the terms join the kernel that reads each row.
    terms = cx.compute(target.shape, values.compute_dtype(x.dtype), term)
    if reduction == NONE and x.rank > 1:
        return [terms, cx.result(lambda _: 0, 1)]
    cx.graph.apart.add(terms.buffer)
    everything = range(target.rank)
    total = cx.sum(target.shape, everything, terms.at).reshape([])
    weights = cx.sum(target.shape, everything, lambda at: term(at, False)).reshape([])
    return [cx.result(lambda _: total.at(()) / (weights.at(()) if reduction == MEAN else 1)), weights]


@lowers("nll_loss_backward nll_loss2d_backward")
def nll_loss_backward(
    cx: Builder,
    grad: Array,
    x: Array,
    target: Array,
    weight: Array | None,
    reduction: int,
    ignored: Size,
    total: Array,
) -> Array:
    target = target.reshape([]) if x.rank == 1 else target
    grad = grad if grad.shape == target.shape else grad.reshape([])
    narrow = f.position_dtype(x.shape[min(x.rank - 1, 1)])

    def element(at: list[Index]) -> Expr:
        position = at.pop(min(x.rank - 1, 1))
        _, counts, scale = _label(cx, x, target, weight, ignored, at)
        scale = -grad.at(at) * scale / (total.reshape([]).at(()) if reduction == MEAN else 1)
        chosen = where(counts, target.at(at).to(narrow), -1)
        return where(cx.value(position, narrow).eq(chosen), scale, 0)

    return cx.result(element)


def _reduced(cx: Builder, shape: Sequence[Size], reduction: int, term: Body) -> Array:
    if reduction == NONE:
        return cx.compute(shape, cx.out.dtype, term)
    total = cx.sum(shape, range(len(shape)), term).reshape([])
    return cx.result(lambda _: total.at(()) / (sizes.product(shape) if reduction == MEAN else 1))


@lowers("binary_cross_entropy")
def binary_cross_entropy(cx: Builder, x: Array, target: Array, weight: Array | None, reduction: int) -> Array:
    require(x.dtype == target.dtype, "operands of dtypes that eager refuses")

    def term(at: list[Index]) -> Expr:
        p, y = f.probability(x.at(at)), f.probability(target.reshape(x.shape).at(at))
        loss = (y - 1) * f.maximum(apply("log1p", -p), -100) - y * f.maximum(f.log(p), -100)
        return loss if weight is None else loss * cx.value(weight, x.dtype, at)

    return _reduced(cx, x.shape, reduction, term)


@lowers("soft_margin_loss")
def soft_margin_loss(cx: Builder, x: Array, target: Array, reduction: int) -> Array:
    """Eager keeps the exponential in the input's dtype, where it may overflow."""
    require((x.shape, x.dtype) == (target.shape, target.dtype), "a target unlike the input")
    term = lambda at: apply("log1p", values.rounded(f.exp(-x.at(at) * target.at(at)), x.dtype))
    return _reduced(cx, x.shape, reduction, term)


def _slopes(cx: Builder, grad: Array, x: Array, target: Array, reduction: int, slope: Any) -> Array:
    count = cx.value(x.numel if reduction == MEAN else 1, cx.out.dtype)
    operands = lambda at: (cx.value(each, cx.out.dtype, at) for each in (x, target, grad))
    return cx.result(lambda at: slope(*operands(at)) / count)


@lowers("soft_margin_loss_backward")
def soft_margin_backward(cx: Builder, grad: Array, x: Array, target: Array, reduction: int) -> Array:
    def slope(x: Expr, y: Expr, grad: Expr) -> Expr:
        z = values.rounded(f.exp(-x * y), cx.out.dtype)
        return -y * z / (1 + z) * grad

    return _slopes(cx, grad, x, target, reduction, slope)


@lowers("smooth_l1_loss_backward.default")
def smooth_l1_backward(cx: Builder, grad: Array, x: Array, target: Array, reduction: int, beta: Any) -> Array:
    """Its decomposition takes a NaN for a difference of zero."""

    def slope(x: Expr, y: Expr, grad: Expr) -> Expr:
        width = cx.value(beta, x.dtype)
        return where(abs(x - y) >= width, f.sign(x - y), (x - y) / width) * grad

    return _slopes(cx, grad, x, target, reduction, slope)


def _margins(
    cx: Builder, x: Array, target: Array, power: Any, margin: Any, weight: Array | None
) -> tuple[list[Size], Body]:
    """For each sample and class: how far it is inside the margin, whether it is the label, and its weight."""
    require(power in (1, 2) and sizes.known_le(1, x.numel), "a power or a shape that eager may refuse")
    x = x.reshape([1, 1, *x.shape][-2:])
    target = target.reshape(x.shape[:1])

    def element(at: list[Index]) -> tuple[Expr, Expr, Expr]:
        label, _ = checked(target.at(at[:1]), x.shape[1])
        gap = cx.value(margin, x.dtype) - x.at([at[0], label]) + x.at(at)
        is_label = values.index_value(at[1]).eq(values.index_value(label))
        scale = (values.const(1, x.dtype) if weight is None else weight.at([label])) / x.shape[1]
        return where((gap > 0) & ~is_label, gap, 0), is_label, scale

    return list(x.shape), element


@lowers("multi_margin_loss")
def multi_margin_loss(cx: Builder, x: Array, target: Array, power: Any, *options: Any) -> Array:
    shape, margins = _margins(cx, x, target, power, *options[:2])

    def term(at: list[Index]) -> Expr:
        gap, _, scale = margins(at)
        return (gap if power == 1 else gap * gap) * scale

    return _reduced(cx, [shape[0], 1], options[2], cx.sum(shape, [1], term).at)


@lowers("multi_margin_loss_backward")
def multi_margin_backward(cx: Builder, grad: Array, x: Array, target: Array, power: Any, *rest: Any) -> Array:
    shape, margins = _margins(cx, x, target, power, *rest[:2])
    grad = grad.reshape([grad.numel, 1])

    def slope(at: list[Index]) -> Expr:
        gap, _, scale = margins(at)
        scale = scale * grad.at(at) / (shape[0] if rest[2] == MEAN else 1)
        return ((gap > 0).to(x.dtype) if power == 1 else 2 * gap) * scale

    total = cx.sum(shape, [1], slope)
    return cx.compute(shape, x.dtype, lambda at: where(margins(at)[1], -total.at(at), slope(at)))
